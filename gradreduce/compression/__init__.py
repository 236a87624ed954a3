"""Gradient compressors, for the `compression` argument of `DistributedGradReducer`."""

from gradreduce.compression._custom import Compressor, StatefulCompressor
from gradreduce.compression._power_sgd import PowerSGD
from gradreduce.compression._quantized import Int8, OneBit, Quantized
from gradreduce.compression._registry import Compression
from gradreduce.compression._top_k import TopK
from gradreduce.compression._two_bit import TwoBit

__all__ = [
    "Compression",
    "Compressor",
    "Int8",
    "OneBit",
    "PowerSGD",
    "Quantized",
    "StatefulCompressor",
    "TopK",
    "TwoBit",
]
