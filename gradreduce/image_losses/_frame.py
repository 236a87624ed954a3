"""The units that SSIM is computed in, chosen so that float32 neither cancels nor overflows."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradreduce.image_losses._window import Window

_SAMPLES_PER_SIDE = 4
_LARGEST_SAMPLE = 2.0**20
# Within these two bounds, no product or quotient in the kernel overflows.
_LARGEST_PIXEL = 2.0**50
_SMALLEST_CONSTANT = 2.0**-70
_SAFE_OFFSET = 1e30  # Taking this from any float32 cannot overflow.


class Frame(NamedTuple):
    """For each plane, the kernel works on `(x - x_offset) * scale`, and likewise for y.

    Adding the centres to those gives back the scaled images. `c1` and `c2` are scaled too.
    """

    scale: jax.Array
    x_offset: jax.Array
    y_offset: jax.Array
    x_centre: jax.Array
    y_centre: jax.Array
    c1: jax.Array
    c2: jax.Array

    def convert(self, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Both images, scaled and centred."""
        return _convert(x, self.scale, self.x_offset), _convert(y, self.scale, self.y_offset)

    def take_offsets(self, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array, "Frame"]:
        """The images without their offsets, which pooling would round, and the frame for them."""
        dx, dy = (jnp.clip(v, -_SAFE_OFFSET, _SAFE_OFFSET) for v in (self.x_offset, self.y_offset))
        rest = self._replace(x_offset=self.x_offset - dx, y_offset=self.y_offset - dy)
        return x - dx, y - dy, rest


def choose_frame(x: jax.Array, y: jax.Array, max_val: float | jax.Array, window: Window) -> Frame:
    """Looks at a few pixels only: in exact arithmetic, every frame gives the same score."""
    (x_offset, x_peak), (y_offset, y_peak) = _survey(x), _survey(y)
    max_val = jnp.asarray(max_val, x.dtype)
    unit = jnp.maximum(max_val, jnp.maximum(x_peak, y_peak) / _LARGEST_SAMPLE)
    # A power of two scales without rounding, so equal pixels stay equal in fused arithmetic.
    scale = lax.reduce_precision(1 / unit, int(np.finfo(x.dtype).nexp), mantissa_bits=0)
    c1, c2 = (
        jnp.maximum(jnp.square(k * (max_val * scale)), _SMALLEST_CONSTANT)
        for k in (window.k1, window.k2)
    )
    return Frame(scale, x_offset, y_offset, x_offset * scale, y_offset * scale, c1, c2)


def _survey(planes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The offset that a grid of samples shares, which no outlier can inflate, and their peak."""
    down, across = (math.ceil(side / _SAMPLES_PER_SIDE) for side in planes.shape[-2:])
    samples = lax.stop_gradient(planes[..., ::down, ::across])
    samples = jnp.where(jnp.isfinite(samples), samples, 0)
    low, high = samples.min((-2, -1), keepdims=True), samples.max((-2, -1), keepdims=True)
    return jnp.clip(0, low, high), jnp.maximum(high, -low)


def _convert(pixels: jax.Array, scale: jax.Array, offset: jax.Array) -> jax.Array:
    bounded = jnp.clip(pixels * scale - offset * scale, -_LARGEST_PIXEL, _LARGEST_PIXEL)
    return bounded + 0 * pixels  # An infinite pixel must give NaN, not pass for a large one.
