"""Eight bits a value, with a scale for each block."""

from dataclasses import dataclass

from gradreduce.compression._rounding import Rounding
from gradreduce.compression._scaled_blocks import ScaledBlocks


@dataclass(frozen=True)
class Int8(ScaledBlocks):
    """Rounds each block of 256 values to 255 levels, with error feedback. Named "int8"."""

    _codec = _return_codec = Rounding(bits=8)
