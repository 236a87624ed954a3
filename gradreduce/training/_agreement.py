"""Checks that all processes of a job are about to run the same program on matching inputs.

Each rank describes what it has as text, and every rank reads all the descriptions. So all of them
raise the same error, and none is left waiting in a collective.
"""

import dataclasses
import hashlib
import json
from typing import NamedTuple

import jax
import numpy as np

from gradreduce import cluster
from gradreduce.core.paths import PyTree, by_path, shown
from gradreduce.reducer import DistributedGradReducer, treatments
from gradreduce.training._mesh import ReplicaMesh
from gradreduce.training._replicas import to_host

# These options of a reducer may be functions, so they are compared by their effect on each leaf.
_PER_LEAF_OPTIONS = ("allreduce_filter", "ps_parameters", "compression")


def check_agreement(
    tree: PyTree, reducer: DistributedGradReducer | None = None, *, name: str = "tree"
) -> None:
    """Raises on every process unless all have the same paths, shapes, dtypes and settings.

    Processes that differ can hang or return garbage, so call this on all of them before the
    first step of your own. `TrainStep` does so itself. Array values are not compared.

    Args:
        tree: The parameters, or any other pytree.
        reducer: If given, its options and how it would treat each leaf are compared too.
        name: What to call `tree` in the error.

    >>> gr.check_agreement({"w": jnp.ones(3)}, gr.DistributedGradReducer(), name="params")
    """
    facts = {shown(path, name): _described(x) for path, x in jax.tree.leaves_with_path(tree)}
    facts[f"the order of the leaves of {name}"] = ", ".join(facts)
    if reducer is not None:
        for option in dataclasses.fields(reducer):
            if option.name not in _PER_LEAF_OPTIONS:
                facts[f"the reducer's {option.name}"] = repr(getattr(reducer, option.name))
        if reducer._has_default_buckets:
            facts["the reducer's bucket_bytes"] = "the platform's default"
        numbers = jax.tree.map(lambda x: x if _is_number(x) else None, tree)
        for key, treatment in treatments(reducer, numbers).items():
            facts[f"the compression or filter for {name}{key}"] = treatment or "local"
    if found := _first_disagreement(facts, f"check_agreement({name})"):
        raise ValueError(
            f"The processes disagree on {found.subject}: rank {found.rank} has {found.value} and "
            f"rank 0 has {found.expected}. All ranks must use the same model, settings and batch "
            f"shapes."
        )


def check_same_examples(batch: PyTree, replica_mesh: ReplicaMesh) -> None:
    """Raises if processes that hold parts of the same replica gave it different examples.

    That can happen where a model axis of the mesh spans processes. Each leaf of `batch` has one row
    for each replica.
    """
    if not replica_mesh.model_axes:
        return
    shards = sorted(
        (shard.index[0].start or 0, f"{path} {shard.index}", _digest(shard.data))
        for path, x in by_path(batch).items()
        for shard in x.addressable_shards
    )
    seen: dict[str, tuple[int, str]] = {}
    for rank, text in enumerate(
        cluster.allgather_text(json.dumps(shards), "check_agreement(batch)")
    ):
        for replica, shard_name, digest in json.loads(text):
            first_rank, expected = seen.setdefault(shard_name, (rank, digest))
            if digest != expected:
                raise ValueError(
                    f"Ranks {first_rank} and {rank} both hold part of replica {replica}, but "
                    f"gave it different examples. Give them the same batch, or lay out the mesh so "
                    f"that its axes {replica_mesh.model_axes} stay within a process."
                )


def check_same_params(params: PyTree) -> None:
    """Raises on every process if they gave `evaluate` different parameters.

    Arrays that span processes are skipped, because they have only one value.
    """
    digests = {
        path: _digest(x)
        for path, x in by_path(params).items()
        if hasattr(x, "dtype") and getattr(x, "is_fully_addressable", True)
    }
    if found := _first_disagreement(digests, "evaluate(params=)"):
        raise ValueError(
            f"Ranks 0 and {found.rank} gave evaluate different values for params{found.subject}, "
            f"so the score would mix two models. Update an average on every rank, or pass "
            f"gr.broadcast_parameters(params)."
        )


class _Disagreement(NamedTuple):
    subject: str
    rank: int
    value: str  # what that rank has
    expected: str  # what rank 0 has


def _first_disagreement(facts: dict[str, str], call: str) -> _Disagreement | None:
    """Compares every rank's `facts` with rank 0's. `call` names the caller if a rank is late."""
    first, *others = map(json.loads, cluster.allgather_text(json.dumps(facts), call))
    for rank, theirs in enumerate(others, start=1):
        # An extra leaf also changes the order of the leaves. Naming the leaf is more helpful, so
        # subjects that rank 0 lacks are compared first.
        for subject in [*(key for key in theirs if key not in first), *first]:
            if first.get(subject) != theirs.get(subject):
                value, expected = theirs.get(subject, "nothing"), first.get(subject, "nothing")
                return _Disagreement(subject, rank, value, expected)
    return None


def _digest(x: jax.Array) -> str:
    return hashlib.sha256(to_host(x).tobytes()).hexdigest()


def _is_number(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jax.numpy.issubdtype(leaf.dtype, np.number)


def _described(leaf: object) -> str:
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return f"{dtype}{list(leaf.shape)}"
    return leaf if isinstance(leaf, str) else type(leaf).__name__
