"""Training on top of the reducer: the step, optimizers, loss scaling and checkpoints."""

from gradreduce.training._agreement import check_agreement
from gradreduce.training._checkpoint import latest_checkpoint, restore_checkpoint, save_checkpoint
from gradreduce.training._loss_scale import DynamicLossScale, FixedLossScale
from gradreduce.training._optimizer import DistributedOptimizer
from gradreduce.training._replicas import replicate, unreplicate
from gradreduce.training._rowwise import apply_updates, rowwise_adagrad, rowwise_sgd
from gradreduce.training._train_step import TrainStep

__all__ = [
    "DistributedOptimizer",
    "DynamicLossScale",
    "FixedLossScale",
    "TrainStep",
    "apply_updates",
    "check_agreement",
    "latest_checkpoint",
    "replicate",
    "restore_checkpoint",
    "rowwise_adagrad",
    "rowwise_sgd",
    "save_checkpoint",
    "unreplicate",
]
