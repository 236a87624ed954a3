"""The textbook formulas in float64, sharing no code or rearrangement with the package."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal.windows import gaussian


def noisy_pair(shape, seed=0, noise=0.1):
    """A random float32 image from 0 to 1, and a noisy copy."""
    rng = np.random.default_rng(seed)
    x = rng.random(shape, np.float32)
    return x, np.clip(x + noise * rng.standard_normal(shape, np.float32), 0, 1)


def factors(x, y, max_val=1.0, filter_size=11, filter_sigma=1.5, k1=0.01, k2=0.03):
    """Maps of the luminance term, and of the contrast and structure term, of ...HW images."""
    taps = gaussian(filter_size, filter_sigma)
    down, across = (
        sum(
            tap * np.eye(side - filter_size + 1, side, k) for k, tap in enumerate(taps / taps.sum())
        )
        for side in x.shape[-2:]
    )
    x, y = x.astype(np.float64), y.astype(np.float64)
    mx, my, xx, yy, xy = (down @ v @ across.T for v in (x, y, x * x, y * y, x * y))
    c1, c2 = (k1 * max_val) ** 2, (k2 * max_val) ** 2
    return (
        (2 * mx * my + c1) / (mx**2 + my**2 + c1),
        (2 * (xy - mx * my) + c2) / (xx - mx**2 + yy - my**2 + c2),
    )


def ssim_map(x, y, **options):
    luminance, structure = factors(x, y, **options)
    return luminance * structure


def ssim(x, y, **options):
    return ssim_map(x, y, **options).mean((-3, -2, -1))


def ms_ssim(x, y, power_factors, **options):
    x, y = x.astype(np.float64), y.astype(np.float64)
    product = 1
    for power in power_factors[:-1]:
        product *= factors(x, y, **options)[1].mean((-2, -1)).clip(0) ** power
        x, y = _pool(x), _pool(y)
    last = ssim_map(x, y, **options).mean((-2, -1)).clip(0) ** power_factors[-1]
    return (product * last).mean(-1)


def psnr(x, y, max_val=1.0):
    error = ((x.astype(np.float64) - y.astype(np.float64)) ** 2).mean((-3, -2, -1))
    return 10 * (jnp if isinstance(error, jax.Array) else np).log10(max_val**2 / error)


def masked_levels(x, y, valid=True, rank=2, levels=1, filter_size=11, repeat_edge=False):
    """For each level, the map of its term over `rank` axes: NaN at windows that do not count."""
    axes = tuple(range(-rank, 0))
    window = functools.reduce(np.multiply.outer, [gaussian(filter_size, 1.5)] * rank)

    def mean(v):
        return np.tensordot(sliding_window_view(v, window.shape, axes), window / window.sum(), rank)

    def pool(v):
        odd = [(0, 0)] * (v.ndim - rank) + [(0, n % 2 * repeat_edge) for n in v.shape[-rank:]]
        blocks = sliding_window_view(np.pad(v, odd, "edge"), (2,) * rank, axes)
        return blocks.mean(axes)[..., *[slice(None, None, 2)] * rank]

    # A NaN spreads to every window and block that holds it.
    x, y = (np.where(valid, np.float64(v), np.nan) for v in (x, y))
    for level in range(levels):
        mx, my = mean(x), mean(y)
        term = (2 * (mean(x * y) - mx * my) + 9e-4) / (mean(x * x + y * y) - mx**2 - my**2 + 9e-4)
        if level == levels - 1:
            term *= (2 * mx * my + 1e-4) / (mx**2 + my**2 + 1e-4)
        yield term
        x, y = pool(x), pool(y)


def masked_score(x, y, valid=True, rank=2, power_factors=(1,), **options):
    """SSIM or MS-SSIM of each image. A channel weighs as much as it has windows."""
    axes = tuple(range(-rank, 0))
    maps = list(masked_levels(x, y, valid, rank, len(power_factors), **options))
    terms = [np.nanmean(m, axes) ** power for m, power in zip(maps, power_factors, strict=True)]
    return np.average(np.prod(terms, 0), -1, np.isfinite(maps[0]).sum(axes))


def assert_is_gradient(gradient, total, x, tolerance=1e-4):
    """Compares with central differences of a float64 function, along and across the gradient."""
    gradient, rng = np.float64(gradient), np.random.default_rng(0)
    for direction in (np.sign(gradient), rng.standard_normal(x.shape)):
        slope = (total(x + 1e-6 * direction) - total(x - 1e-6 * direction)) / 2e-6
        size = max(abs(slope), np.linalg.norm(gradient))
        assert abs(np.vdot(gradient, direction) - slope) <= tolerance * size


def with_gradients(metric, argnums=0):
    """A compiled function that gives the scores and the gradient of their sum."""

    def total(*args, **kwargs):
        scores = metric(*args, **kwargs)
        return jnp.nansum(scores), scores

    both = jax.jit(jax.grad(total, argnums, has_aux=True))
    return lambda *args, **kwargs: both(*args, **kwargs)[::-1]


def gradients(metric, x, y, **options):
    """The gradients of the summed scores for both images, by automatic differentiation."""
    with jax.enable_x64(True):
        both = jax.jit(jax.grad(lambda x, y: metric(x, y, **options).sum(), (0, 1)))
        return [np.asarray(g) for g in both(np.float64(x), np.float64(y))]


def assert_close_to_peak(got, want, tolerance=1e-4):
    """Gradients cross zero, so they are compared against their largest entry."""
    want = np.asarray(want)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


def _pool(v):
    *batch, height, width = v.shape
    v = v[..., : height - height % 2, : width - width % 2]
    return v.reshape(*batch, height // 2, 2, width // 2, 2).mean((-3, -1))
