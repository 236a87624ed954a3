"""Error feedback around a codec that sends integer codes and one scale for each block."""

import math
from abc import abstractmethod
from typing import ClassVar

from jax import Array

from gradreduce.axis import Axis
from gradreduce.compression._algorithm import ErrorFeedback, Outcome, all_finite
from gradreduce.compression._patterns import (
    BlockCodec,
    block_layout,
    block_sum_cost,
    sum_blocks,
)
from gradreduce.exchange import Exchange, Sum

_SMALLEST_LEAF = 32


class ScaledBlocks(ErrorFeedback):
    _bits: ClassVar[int]
    _block_length: ClassVar[int]

    @abstractmethod
    def _codec(self) -> BlockCodec:
        """Its payload is `(codes, scales)`; a block that is not finite has such a scale."""

    def _applies_to(self, shape: tuple[int, ...]) -> bool:
        return math.prod(shape) >= _SMALLEST_LEAF

    def _send(self, grad: Array, state: dict[str, Array], axis: Axis) -> Exchange[Outcome]:
        corrected = grad + state["residual"]
        count, length = block_layout(grad.size, axis.size, self._block_length, multiple=32)
        payload_bytes = count * (length * self._bits // 8 + 4)
        if block_sum_cost(payload_bytes, axis.size) > Sum.cost(4 * grad.size, axis.size):
            # Among many replicas, a small leaf's shards would be mostly padding.
            total = yield Sum(corrected)
            return Outcome(total, {"residual": corrected * 0}, all_finite(total))
        total, error, (_, scales) = yield from sum_blocks(
            corrected, self._codec(), (count, length), axis
        )
        return Outcome(total, {"residual": error}, all_finite(scales))
