"""Collectives as a CPU needs them. Gloo carries those between processes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.core.axis import Axis
from gradreduce.core.backend import sequenced_on_cpu, stored_on_cpu, sum_senders
from gradreduce.core.dtypes import from_bits, to_bits
from gradreduce.exchange._requests import Exchange, Gather, HalfSum, Request, Result
from gradreduce.exchange._routes import in_parts

_SMALLEST_ALONE = 128 * 1024


def is_best_alone(nbytes: int, axis: Axis) -> bool:
    """Whether to keep XLA from merging this all-reduce with others, which copies it twice."""
    return nbytes >= _SMALLEST_ALONE and _uses_gloo(axis)


class Turns:
    """Has a CPU finish one large leaf's payload before it starts on the next.

    XLA would run each pass over all leaves before the next pass, by when none is in the cache.
    """

    def __init__(self) -> None:
        self._last_payload: Array | None = None

    def take(self, exchange: Exchange[Result]) -> Exchange[Result]:
        reply = None
        while True:
            answers = jax.tree.leaves(reply)
            is_single = len(answers) == 1 and answers[0].dtype == jnp.float32
            has_scales = is_single and 0 < answers[0].nbytes < _SMALLEST_ALONE
            if has_scales and self._last_payload is not None:
                later, _ = sequenced_on_cpu(answers[0], after=self._last_payload)
                reply = jax.tree.unflatten(jax.tree.structure(reply), [later])
            try:
                requests = exchange.send(reply)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            for x in jax.tree.leaves([own.arrays for own in jax.tree.leaves(requests)]):
                if has_scales and x.dtype == jnp.uint8 and x.nbytes >= _SMALLEST_ALONE // 4:
                    self._last_payload = x
            reply = yield requests


def serve(kind: type[Request], x: Array, axis: Axis) -> Array:
    if kind is HalfSum:
        return _sum_halves(x, axis)
    return _gather(x, axis) if kind is Gather else kind.serve(x, axis)


def _sum_halves(x: Array, axis: Axis) -> Array:
    """A CPU's own all-reduce widens bfloat16 on the wire, and is slow in float16."""

    def widened(bits: Array) -> Array:
        return from_bits(bits, x.dtype).astype(jnp.float32)

    if axis.size <= 2:
        return sum_senders(widened, _gather(to_bits(x), axis))
    own = sum_senders(widened, axis.all_to_all(in_parts(to_bits(x).ravel(), axis.size)))
    return widened(axis.gather(to_bits(own.astype(x.dtype)))).ravel()[: x.size].reshape(x.shape)


def _gather(x: Array, axis: Axis) -> Array:
    """Two ranks all-reduce unsigned integers: the sum wraps, so theirs is it minus ours.

    Gloo's all-gather posts its send before its receive. Two ranks share one connection, so the
    notice that one is ready to receive queues behind its own data, and the directions take turns.
    Its all-reduce uses both directions at once, and between two ranks it sends as many bytes.
    """
    if not (axis.size == 2 and jnp.issubdtype(x.dtype, jnp.unsignedinteger) and _uses_gloo(axis)):
        return axis.gather(x)
    ours = stored_on_cpu(x)
    theirs = axis.sum(ours) - ours
    is_ours = lax.broadcasted_iota(jnp.int32, (2, *x.shape), 0) == axis.index()
    return jnp.where(is_ours, ours, theirs)


def _uses_gloo(axis: Axis) -> bool:
    # Checked shard_map would lose track of which results are equal on all replicas.
    return axis.spans_devices and not axis.checked and jax.process_count() > 1
