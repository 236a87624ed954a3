"""Error feedback around a codec that sends integer codes and one scale for each block."""

import math
from typing import ClassVar

from jax import Array

from gradreduce.compression._algorithm import ErrorFeedback, Outcome, all_finite
from gradreduce.compression._block_sums import (
    SLABS,
    BlockCodec,
    block_layout,
    block_sum_cost,
    sum_blocks,
)
from gradreduce.core.axis import Axis
from gradreduce.exchange import Exchange, Sum

_BLOCK_LENGTH = 256
_SMALLEST_LEAF = 32


class ScaledBlocks(ErrorFeedback):
    """Payloads are `(codes, scales)`, and a block that is not finite has such a scale."""

    _codec: ClassVar[BlockCodec]
    _return_codec: ClassVar[BlockCodec]

    def _applies_to(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) >= _SMALLEST_LEAF

    def _send(self, grad: Array, state: dict[str, Array], axis: Axis) -> Exchange[Outcome]:
        terms, codecs = (grad, state["residual"]), (self._codec, self._return_codec)
        layout = block_layout(grad.size, axis.size, _BLOCK_LENGTH, multiple=SLABS)
        there, back = (layout.blocks * (layout.length * codec.bits // 8 + 4) for codec in codecs)
        if block_sum_cost(there, back, axis.size) > Sum.cost(4 * grad.size, axis.size):
            # Among many replicas, a small leaf's shards would be mostly padding.
            total = yield Sum(sum(terms))
            return Outcome(total, lambda: {"residual": grad * 0}, all_finite(total))
        total, passed_on, (_, scales) = yield from sum_blocks(terms, *codecs, layout, axis)
        return Outcome(total, lambda: {"residual": sum(terms) - passed_on()}, all_finite(scales))
