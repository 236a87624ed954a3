"""Carries out exchanges, fusing their requests into buckets."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.core.axis import Axis
from gradreduce.core.backend import by_platform, sequenced_on_cpu, split
from gradreduce.core.dtypes import from_bits, to_bits
from gradreduce.core.varying import explicit_sharding, varying_axes
from gradreduce.exchange import _gloo
from gradreduce.exchange._requests import AllToAll, Exchange, Request, Result, nbytes_of, together


class _PlatformDefault(int):
    """A CPU's bucket size, which stands for each platform's own."""


# On a CPU, fusing large operands only copies them. Elsewhere a copy is cheap beside the latency
# of a collective, so a whole group is fused; its size is that of PyTorch DDP's buckets.
DEFAULT_BUCKET_BYTES: int = _PlatformDefault(256 * 1024)
_DEFAULT_GROUP_BYTES = 25 * 2**20


class _Call(NamedTuple):
    kind: type[Request]
    axis: Axis


def fill(keys: Sequence[Any], sizes: Sequence[float], limit: int) -> list[list[int]]:
    """Deals positions, in order, into bins of one key and at most `limit` bytes.

    What is larger goes alone. The default bucket size gives the bins of a group.
    """
    limit = _DEFAULT_GROUP_BYTES if isinstance(limit, _PlatformDefault) else limit
    bins: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], float]] = {}
    for position, (key, size) in enumerate(zip(keys, sizes, strict=True)):
        if size >= limit:
            bins.append([position])
            continue
        members, used = filling.get(key, ([], 0))
        if not members or used + size > limit:
            members, used = [], 0
            bins.append(members)
        members.append(position)
        filling[key] = members, used + size
    return bins


def run(exchanges: Sequence[Exchange[Result]], axis: Axis) -> list[Result]:
    """Carries out the exchanges, one round of requests at a time, and returns their results."""
    return run_groups([exchanges], axis, DEFAULT_BUCKET_BYTES)[0]


def run_groups(
    groups: Sequence[Sequence[Exchange[Result]]], axis: Axis, bucket_bytes: int
) -> list[list[Result]]:
    """`run` for each group. On an accelerator no group waits for another, so they can overlap."""
    turns = _gloo.Turns()
    exchange, replies = together([together(list(map(turns.take, x))) for x in groups]), None
    while True:
        try:
            requests = exchange.send(replies)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        with jax.named_scope("exchange"):
            replies = _serve(requests, axis, bucket_bytes)


def _serve(requests: dict[int, Any], axis: Axis, bucket_bytes: int) -> Any:
    """Replaces each request in each group's pytree with its result."""
    calls, groups, given = [], [], []
    for group, own in requests.items():
        for request in jax.tree.leaves(own):
            for x in jax.tree.leaves(request.arrays):
                calls.append(_Call(type(request), request.axis or axis))
                groups.append(group)
                given.append(calls[-1].axis.vary(x))
    # As bits, values of one width can share a bucket.
    arrays = [to_bits(x) if c.kind.only_moves else x for c, x in zip(calls, given, strict=True)]
    # Joining arrays joins their varying types, and one that Explicit axes split cannot be joined.
    keys = [
        position if explicit_sharding(x) else (call, x.dtype, varying_axes(x))
        for position, (call, x) in enumerate(zip(calls, arrays, strict=True))
    ]
    sizes = [nbytes_of(x) for x in arrays]
    buckets = fill(list(zip(groups, keys, strict=True)), sizes, bucket_bytes)
    # A CPU copies the parts of an all-to-all out one by one, so fusing those costs it nothing.
    loads = [
        x / axis.size**2 if c.kind is AllToAll else x for c, x in zip(calls, sizes, strict=True)
    ]
    cpu_buckets = fill(keys, loads, int(bucket_bytes))
    on_cpu = functools.partial(_serve_buckets, cpu_buckets, calls, True)
    if axis.spans_devices:
        elsewhere = functools.partial(_serve_buckets, buckets, calls, False)
        served = by_platform(arrays, cpu=on_cpu, default=elsewhere)
    else:
        served = on_cpu(arrays)  # Under vmap nothing is sent, and this way is the exact one.
    answers = (
        from_bits(result, x.dtype) if call.kind.only_moves else result
        for call, x, result in zip(calls, given, served, strict=True)
    )
    structure = jax.tree.structure(jax.tree.map(lambda request: request.arrays, requests))
    return jax.tree.unflatten(structure, answers)


def _serve_buckets(
    buckets: list[list[int]], calls: list[_Call], on_cpu: bool, arrays: list[Array]
) -> list[Array]:
    served: dict[int, Array] = {}
    last_alone = None
    for bucket in buckets:
        call, members = calls[bucket[0]], [arrays[position] for position in bucket]
        if on_cpu and _gloo.is_best_alone(nbytes_of(members), call.axis):
            if last_alone is not None:
                members[0], served[last_alone] = sequenced_on_cpu(members[0], served[last_alone])
            last_alone = bucket[0]
        served.update(zip(bucket, _fused(call, on_cpu, members), strict=True))
    return [served[position] for position in range(len(arrays))]


def _fused(call: _Call, on_cpu: bool, arrays: list[Array]) -> list[Array]:
    if len(arrays) == 1:
        return [_collective(call, on_cpu, arrays[0])]
    kept = (call.axis.size,) if call.kind.has_parts else ()
    shapes = [x.shape[len(kept) :] for x in arrays]
    sizes = [math.prod(shape) for shape in shapes]
    flat = [x.reshape(*kept, size) for x, size in zip(arrays, sizes, strict=True)]
    joined = _collective(call, on_cpu, jnp.concatenate(flat, axis=-1))
    parts = split(joined, sizes, joined.ndim - 1)
    return [x.reshape(joined.shape[:-1] + shape) for x, shape in zip(parts, shapes, strict=True)]


def _collective(call: _Call, on_cpu: bool, x: Array) -> Array:
    if x.size == 0:
        # Not every backend takes an empty operand, and there is nothing to send.
        like = jax.eval_shape(lambda: call.kind.serve(x, call.axis))
        return jnp.zeros(like.shape, like.dtype)
    return _gloo.serve(call.kind, x, call.axis) if on_cpu else call.kind.serve(x, call.axis)
