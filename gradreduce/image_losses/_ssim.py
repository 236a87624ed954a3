"""SSIM and MS-SSIM of whole images, from the dissimilarity of their planes.

Everything is averaged as 1 - SSIM, so equal images score exactly 1 and small losses keep
their precision.
"""

import jax
import jax.numpy as jnp

from gradreduce.image_losses._frame import choose_frame
from gradreduce.image_losses._images import ImagePair
from gradreduce.image_losses._jit import jit
from gradreduce.image_losses._planes import Means, dissimilarity_map, plane_means
from gradreduce.image_losses._window import Window

# Below this, a level's power is too steep to train on, and at 0 it silences every other level.
_LOSS_FLOOR = 0.01


@jit("window")
def local_scores(pair: ImagePair, window: Window) -> jax.Array:
    """SSIM at each position of the window, in the images' layout."""
    window.check_fits(*pair.size)
    x, y = pair.planes()
    frame = choose_frame(x, y, pair.max_val, window)
    return pair.in_own_layout(1 - dissimilarity_map(x, y, frame, window))


@jit("window")
def scores(pair: ImagePair, window: Window) -> jax.Array:
    """SSIM for each image."""
    return 1 - _levels(pair, window, 1)[0].dissimilarity.mean(-1)


@jit("window")
def loss(pair: ImagePair, window: Window) -> jax.Array:
    """One minus the mean SSIM."""
    return _levels(pair, window, 1)[0].dissimilarity.mean()


@jit("window", "powers")
def multiscale_scores(pair: ImagePair, window: Window, powers: tuple[float, ...]) -> jax.Array:
    """MS-SSIM for each image."""
    log_product: jax.Array | float = 0.0
    for power, level in zip(powers, _levels(pair, window, len(powers)), strict=True):
        if power:
            log_product += power * _log_score(level)
    return jnp.maximum(1 + jnp.expm1(log_product).mean(-1), 0)


@jit("window", "powers")
def multiscale_loss(pair: ImagePair, window: Window, powers: tuple[float, ...]) -> jax.Array:
    """One minus the mean MS-SSIM, continued linearly in each level that is below the floor."""
    levels = jnp.stack([level.dissimilarity for level in _levels(pair, window, len(powers))], -1)
    weights = jnp.asarray(powers, levels.dtype).reshape((1,) * (levels.ndim - 1) + (-1,))
    floored = jnp.minimum(levels, 1 - _LOSS_FLOOR)
    log_product = (weights * jnp.log1p(-floored)).sum(-1)
    shortfall = (weights * (levels - floored)).sum(-1)
    return (shortfall - jnp.expm1(log_product)).mean()


def _log_score(level: Means) -> jax.Array:
    """The log of max(similarity, 0). A small power magnifies any error in a score near 0."""
    near_one, clipped = level.dissimilarity < 0.5, level.similarity <= 0
    from_above = jnp.log1p(-jnp.where(near_one, level.dissimilarity, 0))
    from_below = jnp.log(jnp.where(clipped, 1, level.similarity))
    return jnp.where(clipped, -jnp.inf, jnp.where(near_one, from_above, from_below))


def _levels(pair: ImagePair, window: Window, count: int) -> list[Means]:
    """Each channel's means, finest level first. Only the last level sees luminance."""
    window.check_fits(*pair.size, levels=count)
    x, y = pair.planes()
    frame = choose_frame(x, y, pair.max_val, window)
    levels = []
    for level in range(count - 1):
        levels.append(plane_means(x, y, frame, window, False))
        if level == 0:
            x, y, frame = frame.take_offsets(x, y)
        x, y = _halve(x), _halve(y)
    return [*levels, plane_means(x, y, frame, window, True)]


@jax.custom_jvp
def _halve(planes: jax.Array) -> jax.Array:
    """Averages 2x2 blocks, dropping an odd last row or column."""
    rows, columns = (side // 2 * 2 for side in planes.shape[-2:])
    a, b, c, d = (planes[..., i:rows:2, j:columns:2] / 4 for i in (0, 1) for j in (0, 1))
    return (a + b) + (c + d)


@_halve.defjvp
def _halve_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Strided slices are the fast way forward, but this form transposes to broadcasts.
    *batch, height, width = tangents[0].shape
    even = tangents[0][..., : height // 2 * 2, : width // 2 * 2]
    # One axis at a time, because explicit sharding follows no other reshape.
    narrow = even.reshape(*batch, height // 2 * 2, width // 2, 2).sum(-1)
    return _halve(*primals), narrow.reshape(*batch, height // 2, 2, width // 2).sum(-2) / 4
