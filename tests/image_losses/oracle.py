"""The textbook formulas in float64, sharing no code or rearrangement with the package."""

import jax
import jax.numpy as jnp
import numpy as np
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
