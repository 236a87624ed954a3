"""Gradient reduction, compression and image losses for data-parallel JAX."""

from gradreduce import bprop, compression, image_losses
from gradreduce.axis import per_replica
from gradreduce.bprop._sparse import embedding_lookup, sparse_value_and_grad
from gradreduce.cluster import (
    allgather_object,
    barrier,
    broadcast_object,
    broadcast_parameters,
    init,
    local_rank,
    rank,
    size,
)
from gradreduce.compression import Compression, Compressor
from gradreduce.reducer import DistributedGradReducer
from gradreduce.row_tensor import RowTensor
from gradreduce.training import (
    DistributedOptimizer,
    DynamicLossScale,
    FixedLossScale,
    TrainStep,
    apply_updates,
    check_agreement,
    latest_checkpoint,
    replicate,
    restore_checkpoint,
    rowwise_adagrad,
    rowwise_sgd,
    save_checkpoint,
    unreplicate,
)

__all__ = [
    "Compression",
    "Compressor",
    "DistributedGradReducer",
    "DistributedOptimizer",
    "DynamicLossScale",
    "FixedLossScale",
    "RowTensor",
    "TrainStep",
    "allgather_object",
    "apply_updates",
    "barrier",
    "bprop",
    "broadcast_object",
    "broadcast_parameters",
    "check_agreement",
    "compression",
    "embedding_lookup",
    "image_losses",
    "init",
    "latest_checkpoint",
    "local_rank",
    "per_replica",
    "rank",
    "replicate",
    "restore_checkpoint",
    "rowwise_adagrad",
    "rowwise_sgd",
    "save_checkpoint",
    "size",
    "sparse_value_and_grad",
    "unreplicate",
]
