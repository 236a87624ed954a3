"""Where each leaf of a state lives, and what becomes of it on another number of replicas."""

import enum
import functools
import weakref
from collections.abc import Callable, Iterator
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
    SITE_MEAN = "site mean"  # likewise, leaving out the sites of local steps that have overflowed
    FIRST = "first"  # each new replica gets what the first of the old had
    TOTAL = "total"  # the new replicas share the sum of the old
    WINDOW = "window"  # TOTAL if the saved window holds weights, and otherwise MEAN


@dataclass(frozen=True)
class Placement:
    held: Held
    merge: Merge = Merge.EQUAL
    is_guess: bool = False  # Any value serves, so where the saved one does not fit it is dropped.
    by_site: bool = False  # Its leading axis has a row for each site of local steps, not replica.


@functools.singledispatch
def declare(node: Any) -> Any:
    """`node` with a Placement, or None, for each leaf. Each kind of state registers its rule."""
    raise NotImplementedError


def placements(tree: Any) -> dict[str, Placement]:
    """What the states within `tree` declare, by the leaf's path. Other leaves are left out."""

    def declares(node: Any) -> bool:
        return declare.dispatch(type(node)) is not declare.dispatch(object)

    return {
        prefix + jax.tree_util.keystr(path): placement
        for prefix, node in nodes(tree, declares)
        for path, placement in jax.tree.leaves_with_path(declare(node))
    }


# Four values split over four replicas look just like one value for each. Once an array has been
# taken out of its state, only this record tells `gr.unreplicate` which it is.
_sharded_arrays: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def note_as_sharded(x: jax.Array) -> None:
    """Records, for as long as `x` lives, that it has no replica axis."""
    _sharded_arrays[id(x)] = x


def is_noted_as_sharded(x: object) -> bool:
    return id(x) in _sharded_arrays


def nodes(tree: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """The outermost nodes of `tree` that are wanted, with their paths."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_wanted):
        if is_wanted(node):
            yield jax.tree_util.keystr(path), node
