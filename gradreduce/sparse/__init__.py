"""Embedding lookups with sparse gradients, and optimizers that keep them sparse."""

from gradreduce.sparse._lookup import Rows, embedding_lookup, sparse_value_and_grad
from gradreduce.sparse._rowwise import (
    RowwiseTransformation,
    apply_updates,
    rowwise_adagrad,
    rowwise_sgd,
)

__all__ = [
    "Rows",
    "RowwiseTransformation",
    "apply_updates",
    "embedding_lookup",
    "rowwise_adagrad",
    "rowwise_sgd",
    "sparse_value_and_grad",
]
