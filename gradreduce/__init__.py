"""Gradient reduction, compression and image losses for data-parallel JAX."""

from gradreduce import bprop, checkpoint, cluster, compression, image_losses, training
from gradreduce.checkpoint import *  # noqa: F403
from gradreduce.cluster import *  # noqa: F403
from gradreduce.compression import Compression, Compressor
from gradreduce.core.axis import per_replica
from gradreduce.core.row_tensor import RowTensor
from gradreduce.reducer import DistributedGradReducer
from gradreduce.sparse import (
    apply_updates,
    embedding_lookup,
    rowwise_adagrad,
    rowwise_sgd,
    sparse_value_and_grad,
)
from gradreduce.training import *  # noqa: F403

__all__ = [
    "Compression",
    "Compressor",
    "DistributedGradReducer",
    "RowTensor",
    "apply_updates",
    "bprop",
    "compression",
    "embedding_lookup",
    "image_losses",
    "per_replica",
    "rowwise_adagrad",
    "rowwise_sgd",
    "sparse_value_and_grad",
]
__all__ += checkpoint.__all__
__all__ += cluster.__all__
__all__ += training.__all__
