"""Error feedback around a compressor that only encodes and decodes rows."""

import functools
import math
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradreduce.compression._base import Algorithm, Leaf, Outcome, Shape
from gradreduce.compression._layout import Fold, Layout, as_matrices, as_runs
from gradreduce.core.axis import Axis
from gradreduce.core.backend import split, sum_senders
from gradreduce.exchange import Exchange, Sum, Verdict, choose_route, scatter_encoded, together

_LARGEST_JOINED = 2**16


class Codec(Algorithm):
    """A subclass writes `_encode` and `_decode`; the rest are refinements.

    Small leaves are joined, payloads take the cheapest route, and what is lost either way stays
    in the residual. Each array of a payload must have a row for each row of values.
    """

    _padding: ClassVar[str] = "constant"
    _always_encodes: ClassVar[bool] = False  # even where exact values would cost no more

    @abstractmethod
    def _encode(self, rows: Array) -> Any:
        """The payload for a float32 matrix."""

    @abstractmethod
    def _decode(self, payload: Any, width: int) -> Array:
        """The float32 matrix, of that width, that a payload stands for."""

    def _encode_scaled(self, x: Array, layout: Layout) -> Exchange[tuple[Any, Array | None]]:
        """The payload for `x` over scales on which the replicas agree, and those scales."""
        yield from ()
        with jax.named_scope("encode"):
            return self._encode(lax.collapse(x, 0, 3)), None

    def _faults(self, payload: Any, width: int) -> Array:
        """A column that holds NaN for each row that was not finite, and zero for the others."""
        return (0 * self._decode(payload, width)).sum(-1, keepdims=True)

    def _add(self, stacked: Any, width: int) -> Array:
        total: Array = sum_senders(lambda payload: self._decode(payload, width), stacked)
        return total

    def _reply(self, stacked: Any, width: int, senders: int) -> tuple[Any, Array | None]:
        total = self._add(stacked, width)
        reply = self._return_codec._encode(total)
        lost = total - self._read_reply(reply, width, senders)
        return reply, jnp.where(jnp.isfinite(lost), lost, 0)

    def _read_reply(self, reply: Any, width: int, senders: int) -> Array:
        return self._return_codec._decode(reply, width)

    @property
    def _return_codec(self) -> "Codec":
        return self

    def _as_matrices(self, shape: Shape) -> Fold | None:
        return as_matrices(shape)

    def _turn(self, shape: Shape, replicas: int) -> tuple[int, ...]:
        """An axis and the place to move it to before the leaf is laid out, if any."""
        return ()

    @property
    def _stateful(self) -> bool:
        return True

    @property
    def _takes_parts(self) -> bool:
        return True

    def _join_key(self, shape: Shape) -> Hashable | None:
        size = math.prod(shape)
        return None if size > _LARGEST_JOINED else self._fold(shape, 1)[1:]

    def _fold(self, shape: Shape, parts: int) -> Fold:
        """How one of the equal parts of a leaf's first axis is laid out."""
        layers, rows, width = self._as_matrices(shape) or (0, 0, 0)
        if layers and layers % parts == 0:
            return layers // parts, rows, width
        if layers == 1 and rows % parts == 0:
            return 1, rows // parts, width
        return as_runs(math.prod(shape) // parts)

    def _axis_to_move(self, leaf: Leaf, axis: Axis) -> tuple[int, ...]:
        """The axis that the replicas split must come first."""
        return self._turn(leaf.grad.shape, axis.size) if leaf.split is None else (leaf.split, 0)

    def _sum_leaves(self, leaves: list[Leaf], axis: Axis) -> Exchange[list[Outcome]]:
        parts = 1 if leaves[0].split is None else axis.size
        turns = [self._axis_to_move(x, axis) for x in leaves]
        wanted = [
            _moved(x.grad + x.state["residual"] if self._stateful else x.grad, turn)
            for x, turn in zip(leaves, turns, strict=True)
        ]
        # Cut into parts, leaves that were joined may no longer share a width.
        alike: dict[Shape, list[int]] = {}
        for position, x in enumerate(wanted):
            alike.setdefault(self._fold(x.shape, parts)[1:], []).append(position)
        sums = [self._sum_alike([wanted[i] for i in own], parts, axis) for own in alike.values()]
        outcomes = {}
        for own, results in zip(alike.values(), (yield from together(sums)), strict=True):
            for position, (total, unsent, finite) in zip(own, results, strict=True):
                back = turns[position][::-1]
                state = {"residual": _moved(unsent, back)} if self._stateful else None
                outcomes[position] = Outcome(_moved(total, back), state, finite)
        return [outcomes[position] for position in range(len(leaves))]

    def _sum_alike(self, wanted: list[Array], parts: int, axis: Axis) -> Exchange[list[Any]]:
        """For each leaf the sum, what this replica has yet to send, and whether all is finite."""
        shapes = tuple(x.shape for x in wanted)
        layout = Layout(shapes, tuple(self._fold(x, parts) for x in shapes), parts, self._padding)
        shape, width = layout.shape, layout.shape[-1]
        codec = _Bound(self, width, axis.size)
        rows = jax.ShapeDtypeStruct((math.prod(shape[:3]), width), jnp.float32)
        route, cost = choose_route(jax.eval_shape(self._encode, rows), codec, axis.size)
        # Among many replicas, the shares of a few small leaves would be mostly padding.
        pays = parts > 1 or cost <= Sum.cost(4 * sum(x.size for x in wanted), axis.size)
        if not pays and not self._always_encodes:
            return (yield from _sum_plainly(wanted, wanted))

        x = layout.join(wanted)
        payload, scales = yield from self._encode_scaled(x, layout)
        scales = jnp.ones((1, 1, 1, 1), jnp.float32) if scales is None else scales
        sent, faults = codec.read_own(payload)
        faults = faults.reshape(*shape[:3], 1)
        if not pays:
            sent = sent.reshape(shape) * scales + faults
            return (yield from _sum_plainly(layout.split(sent), wanted))

        verdict = _ask(Verdict(layout.sum_by_leaf(faults) + layout.sum_by_leaf(0 * scales)))
        if parts > 1:
            received, faults = yield from together([scatter_encoded(payload, axis), verdict])
            total = codec.add(received).reshape(1, *shape[1:]) * scales
        else:
            (total, lost), faults = yield from together([route(payload, codec, axis), verdict])
            total, sent = total.reshape(shape) * scales, sent if lost is None else sent - lost
        finite = [own[0] == 0 for own in split(faults, [1] * len(wanted), 0)]
        unsent = x - sent.reshape(shape) * scales
        # What a reply lost of a sum can overflow although the reply did not, and would never leave.
        unsent = jnp.where(jnp.isfinite(unsent), unsent, 0)
        return list(zip(layout.split(total), layout.split(unsent), finite, strict=True))


@dataclass(frozen=True)
class _Bound:
    """A codec as a route uses it. Models repeat their shapes, so jit saves most of the tracing."""

    codec: Codec
    width: int
    senders: int

    @functools.partial(jax.jit, static_argnums=0)
    @jax.named_scope("encode")
    def read_own(self, payload: Any) -> tuple[Array, Array]:
        return self.codec._decode(payload, self.width), self.codec._faults(payload, self.width)

    @functools.partial(jax.jit, static_argnums=0)
    @jax.named_scope("decode")
    def add(self, stacked: Any) -> Array:
        return self.codec._add(stacked, self.width)

    @functools.partial(jax.jit, static_argnums=0)
    @jax.named_scope("encode")
    def reply(self, stacked: Any) -> tuple[Any, Array | None]:
        return self.codec._reply(stacked, self.width, self.senders)

    @functools.partial(jax.jit, static_argnums=0)
    @jax.named_scope("decode")
    def read_reply(self, reply: Any) -> Array:
        return self.codec._read_reply(reply, self.width, self.senders)


def _sum_plainly(sent: list[Array], wanted: list[Array]) -> Exchange[list[Any]]:
    totals = yield Sum(sent)
    return [
        (total, x - own, jnp.isfinite(total).all())
        for total, x, own in zip(totals, wanted, sent, strict=True)
    ]


def _ask(request: Any) -> Exchange[Any]:
    return (yield request)


def _moved(x: Array, turn: tuple[int, ...]) -> Array:
    return jnp.moveaxis(x, *turn) if turn else x
