"""Dtypes for adding values up, and for moving them unchanged."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def summing_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype in which values of `dtype` are added up: at least 32 bits wide."""
    own: np.dtype[Any] = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if own.itemsize >= 4:
        return own
    return np.dtype(np.float32 if jnp.issubdtype(own, jnp.floating) else np.int32)


def widen(x: Array) -> Array:
    return x.astype(summing_dtype(x.dtype))


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def to_bits(x: Array) -> Array:
    """`x` as unsigned integers. Gloo would widen bfloat16 and float8 on the way."""
    if is_key(x.dtype):
        return jax.random.key_data(x)
    if jnp.iscomplexobj(x) or jax.dtypes.itemsize_bits(x.dtype) < 8:
        return x
    if x.dtype == bool:
        return x.astype(jnp.uint8)
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def from_bits(bits: Array, dtype: Any) -> Array:
    """Undoes `to_bits`."""
    if is_key(dtype):
        keys: Array = jax.random.wrap_key_data(bits, dtype=dtype)
        return keys
    if dtype in (bool, bits.dtype):
        return bits.astype(dtype)
    return lax.bitcast_convert_type(bits, dtype)
