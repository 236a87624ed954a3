"""Steps many exchanges together, fusing their small requests into buckets."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.axis import Axis
from gradreduce.core.backend import sequenced_on_cpu
from gradreduce.core.dtypes import from_bits, to_bits
from gradreduce.core.varying import explicit_sharding, varying_axes
from gradreduce.exchange import _gloo
from gradreduce.exchange._requests import (
    Exchange,
    Gather,
    Max,
    Request,
    Result,
    Shuffle,
    Sum,
    nbytes_of,
)

DEFAULT_BUCKET_BYTES = 256 * 1024

Operand = tuple[type[Request], Array]


def run(
    exchanges: Sequence[Exchange[Result]], axis: Axis, bucket_bytes: int = DEFAULT_BUCKET_BYTES
) -> list[Result]:
    """Carries out the exchanges, one round of requests at a time, and returns their results."""
    results: dict[int, Result] = {}
    replies: dict[int, Any] = dict.fromkeys(range(len(exchanges)))
    while replies:
        requests = {}
        for position, reply in replies.items():
            try:
                requests[position] = exchanges[position].send(reply)
            except StopIteration as finished:
                results[position] = finished.value
        replies = _serve(requests, axis, bucket_bytes)
    return [results[position] for position in range(len(exchanges))]


def _serve(requests: Any, axis: Axis, bucket_bytes: int) -> Any:
    """Replaces each request in a pytree with its result."""
    operands = [
        (type(request), axis.vary(array))
        for request in jax.tree.leaves(requests)
        for array in jax.tree.leaves(request.arrays)
    ]
    # As bits, values of one width can share a bucket.
    on_wire = [(kind, to_bits(x) if kind in (Gather, Shuffle) else x) for kind, x in operands]
    served: dict[int, Array] = {}
    last_large = None
    for bucket in plan_buckets(on_wire, bucket_bytes):
        kind, arrays = on_wire[bucket[0]][0], [on_wire[position][1] for position in bucket]
        if _gloo.is_best_alone(nbytes_of(arrays), axis):
            if last_large is not None:
                arrays[0], served[last_large] = sequenced_on_cpu(
                    arrays[0], after=served[last_large]
                )
            last_large = bucket[0]
        served.update(zip(bucket, _fused(kind, arrays, axis), strict=True))
    answers = (from_bits(served[i], x.dtype) for i, (_, x) in enumerate(operands))
    structure = jax.tree.structure(jax.tree.map(lambda request: request.arrays, requests))
    return jax.tree.unflatten(structure, answers)


def plan_buckets(operands: Sequence[Operand], bucket_bytes: int) -> list[list[int]]:
    """Groups positions into buckets of at most `bucket_bytes`. A larger operand goes alone."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for position, (kind, x) in enumerate(operands):
        size = nbytes_of(x)
        # An array that Explicit axes split cannot be flattened in place.
        if size >= bucket_bytes or explicit_sharding(x) is not None:
            buckets.append([position])
            continue
        # Joining arrays joins their varying types, so those must match too.
        key = kind, x.dtype, varying_axes(x)
        bucket, used = filling.get(key, ([], 0))
        if not bucket or used + size > bucket_bytes:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(position)
        filling[key] = bucket, used + size
    return buckets


def _fused(kind: type[Request], arrays: list[Array], axis: Axis) -> list[Array]:
    if len(arrays) == 1:
        return [_collective(kind, arrays[0], axis)]
    kept = (axis.size,) if kind is Shuffle else ()
    shapes = [x.shape[len(kept) :] for x in arrays]
    sizes = [math.prod(shape) for shape in shapes]
    flat = [x.reshape(*kept, size) for x, size in zip(arrays, sizes, strict=True)]
    joined = _collective(kind, jnp.concatenate(flat, axis=-1), axis)
    parts = lax.split(joined, sizes, axis=joined.ndim - 1)
    return [x.reshape(joined.shape[:-1] + shape) for x, shape in zip(parts, shapes, strict=True)]


def _collective(kind: type[Request], x: Array, axis: Axis) -> Array:
    if x.size == 0:
        # Not every backend takes an empty operand, and there is nothing to send.
        shape = (axis.size, *x.shape) if kind is Gather else x.shape
        return jnp.zeros(shape, x.dtype)
    if kind is Sum:
        return axis.sum(x)
    if kind is Max:
        return axis.max(x)
    if kind is Shuffle:
        return axis.all_to_all(x)
    return _gloo.gather_pair(x, axis) if _gloo.is_pair(x, axis) else axis.gather(x)
