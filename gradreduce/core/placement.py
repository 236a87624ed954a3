"""Where each leaf of a state lives, and what becomes of it on another number of replicas."""

import enum
import functools
from dataclasses import dataclass
from typing import Any

import jax


class Held(enum.Enum):
    REPLICATED = "replicated"  # with a leading replica axis, whose rows are equal
    PER_REPLICA = "per replica"  # with a leading replica axis, whose rows differ
    SHARDED = "sharded"  # one global array with no replica axis


class Merge(enum.Enum):
    EQUAL = "equal"  # only rows that are equal can be merged
    MEAN = "mean"  # each new replica gets the mean of the old
    TOTAL = "total"  # the new replicas share the sum of the old
    WINDOW = "window"  # TOTAL if the saved window holds weights, and otherwise MEAN


@dataclass(frozen=True)
class Placement:
    held: Held
    merge: Merge = Merge.EQUAL


@functools.singledispatch
def declare(node: Any) -> Any:
    """`node` with a Placement for each leaf. Each kind of state registers its own rule."""
    raise NotImplementedError


def placements(tree: Any) -> dict[str, Placement]:
    """What the states within `tree` declare, by the leaf's path. Other leaves are left out."""

    def declares(node: Any) -> bool:
        return declare.dispatch(type(node)) is not declare.dispatch(object)

    declared = jax.tree.map(lambda x: declare(x) if declares(x) else None, tree, is_leaf=declares)
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(declared)}
