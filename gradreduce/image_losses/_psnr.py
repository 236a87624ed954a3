"""Peak signal-to-noise ratio."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from gradreduce.image_losses._images import ImagePair
from gradreduce.image_losses._jit import jit

_IMAGE_AXES = (-3, -2, -1)
_DECIBELS_PER_LOG = 10 / math.log(10)
_LOSS_CEILING_DB = 120


@jit()
def scores(pair: ImagePair) -> jax.Array:
    """Decibels for each image; inf, with a zero gradient, where the images are equal."""
    x, y = pair.planes()
    # Halving and dividing by the largest error keep every square within floating-point range.
    half_error = x / 2 - y / 2
    largest = lax.stop_gradient(jnp.abs(half_error)).max(_IMAGE_AXES)
    unit = jnp.clip(largest, 1e-30, 1e30)
    mean_square = jnp.square(half_error / unit[..., None, None, None]).mean(_IMAGE_AXES)
    equal = mean_square == 0
    log_range = jnp.log(jnp.asarray(pair.max_val, x.dtype) / 2) - jnp.log(unit)
    decibels = _DECIBELS_PER_LOG * (2 * log_range - jnp.log(jnp.where(equal, 1, mean_square)))
    return jnp.where(equal, jnp.inf, decibels)


@jit()
def loss(pair: ImagePair) -> jax.Array:
    """Minus the mean PSNR, with 1e-12 of `max_val ** 2` added to each mean squared error."""
    log_error = -scores(pair) / _DECIBELS_PER_LOG
    return (
        _DECIBELS_PER_LOG * jnp.logaddexp(log_error, -_LOSS_CEILING_DB / _DECIBELS_PER_LOG).mean()
    )
