"""SSIM and MS-SSIM of whole images, from the dissimilarity of their planes.

Everything is averaged as 1 - SSIM, so equal images score exactly 1 and small losses keep
their precision.
"""

import functools

import jax
import jax.numpy as jnp

from gradreduce.image_losses._images import ImagePair
from gradreduce.image_losses._planes import dissimilarity_map, mean_dissimilarity
from gradreduce.image_losses._window import Window

# Below this, a level's power is too steep to train on, and at 0 it silences every other level.
_LOSS_FLOOR = 0.01


@functools.partial(jax.jit, static_argnames="window")
def local_scores(pair: ImagePair, window: Window) -> jax.Array:
    """SSIM at each position of the window, in the images' layout."""
    window.check_fits(*pair.size)
    x, y = pair.planes()
    return pair.in_own_layout(
        1 - dissimilarity_map(x, y, jnp.asarray(pair.max_val, x.dtype), window)
    )


@functools.partial(jax.jit, static_argnames="window")
def scores(pair: ImagePair, window: Window) -> jax.Array:
    """SSIM for each image."""
    return 1 - _levels(pair, window, 1)[0].mean(-1)


@functools.partial(jax.jit, static_argnames="window")
def loss(pair: ImagePair, window: Window) -> jax.Array:
    """One minus the mean SSIM."""
    return _levels(pair, window, 1)[0].mean()


@functools.partial(jax.jit, static_argnames=("window", "powers"))
def multiscale_scores(pair: ImagePair, window: Window, powers: tuple[float, ...]) -> jax.Array:
    """MS-SSIM for each image."""
    log_product = jnp.zeros(())
    for power, level in zip(powers, _levels(pair, window, len(powers)), strict=True):
        if power:
            clipped = level >= 1
            log_level = jnp.log1p(-jnp.where(clipped, 0, level))
            log_product = jnp.where(clipped, -jnp.inf, power * log_level) + log_product
    return jnp.maximum(1 + jnp.expm1(log_product).mean(-1), 0)


@functools.partial(jax.jit, static_argnames=("window", "powers"))
def multiscale_loss(pair: ImagePair, window: Window, powers: tuple[float, ...]) -> jax.Array:
    """One minus the mean MS-SSIM, continued linearly in each level that is below the floor."""
    levels = jnp.stack(_levels(pair, window, len(powers)), axis=-1)
    weights = jnp.asarray(powers, levels.dtype).reshape((1,) * (levels.ndim - 1) + (-1,))
    floored = jnp.minimum(levels, 1 - _LOSS_FLOOR)
    log_product = (weights * jnp.log1p(-floored)).sum(-1)
    shortfall = (weights * (levels - floored)).sum(-1)
    return (shortfall - jnp.expm1(log_product)).mean()


def _levels(pair: ImagePair, window: Window, count: int) -> list[jax.Array]:
    """Each channel's dissimilarity, finest level first. Only the last level sees luminance."""
    window.check_fits(*pair.size, levels=count)
    x, y = pair.planes()
    max_val = jnp.asarray(pair.max_val, x.dtype)
    levels = []
    for _ in range(count - 1):
        levels.append(mean_dissimilarity(x, y, max_val, window, False))
        x, y = _halve(x), _halve(y)
    return [*levels, mean_dissimilarity(x, y, max_val, window, True)]


def _halve(planes: jax.Array) -> jax.Array:
    """Averages 2x2 blocks, dropping an odd last row or column."""
    *batch, height, width = planes.shape
    even = planes[..., : height // 2 * 2, : width // 2 * 2]
    return (even / 4).reshape(*batch, height // 2, 2, width // 2, 2).sum((-3, -1))
