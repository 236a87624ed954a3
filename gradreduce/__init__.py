"""Gradient reduction, compression and image losses for data-parallel JAX."""

from gradreduce import bprop, compression, image_losses
from gradreduce.checkpoint import (
    checkpoint_metadata,
    latest_checkpoint,
    restore_checkpoint,
    restore_params,
    save_checkpoint,
)
from gradreduce.cluster import (
    allgather_object,
    allreduce,
    barrier,
    broadcast_object,
    broadcast_parameters,
    init,
    local_rank,
    local_size,
    rank,
    size,
    stop_requested,
    together,
)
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
from gradreduce.training import (
    DistributedOptimizer,
    DynamicLossScale,
    FixedLossScale,
    LocalSteps,
    TrainStep,
    check_agreement,
    replicate,
    unreplicate,
    value_and_grad,
)

__all__ = [
    "Compression",
    "Compressor",
    "DistributedGradReducer",
    "DistributedOptimizer",
    "DynamicLossScale",
    "FixedLossScale",
    "LocalSteps",
    "RowTensor",
    "TrainStep",
    "allgather_object",
    "allreduce",
    "apply_updates",
    "barrier",
    "bprop",
    "broadcast_object",
    "broadcast_parameters",
    "check_agreement",
    "checkpoint_metadata",
    "compression",
    "embedding_lookup",
    "image_losses",
    "init",
    "latest_checkpoint",
    "local_rank",
    "local_size",
    "per_replica",
    "rank",
    "replicate",
    "restore_checkpoint",
    "restore_params",
    "rowwise_adagrad",
    "rowwise_sgd",
    "save_checkpoint",
    "size",
    "sparse_value_and_grad",
    "stop_requested",
    "together",
    "unreplicate",
    "value_and_grad",
]
