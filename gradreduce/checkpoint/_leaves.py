"""A state's leaves as arrays of the whole job, each with the placement that it declares."""

import functools
import gc
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from gradreduce.checkpoint._stored import Box, box_of
from gradreduce.core.dtypes import is_key
from gradreduce.core.placement import Held, Placement, declare, nodes, placements
from gradreduce.reducer import ReducerState

NUMBERS = bool, int, float, complex


class Leaf(NamedTuple):
    value: Any  # an array, a ShapeDtypeStruct or a Python number
    placement: Placement | None = None

    @property
    def is_number(self) -> bool:
        return type(self.value) in NUMBERS

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.shape(self.value))

    @property
    def dtype(self) -> Any:
        return np.dtype(type(self.value)) if self.is_number else self.value.dtype

    @property
    def sharding(self) -> Any:
        """`jax.eval_shape` names a mesh's axes and not its devices. Those are the context's."""
        sharding = getattr(self.value, "sharding", None)
        if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return sharding
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else jax.NamedSharding(mesh, sharding.spec)  # type: ignore[union-attr]

    @property
    def declares_rows(self) -> bool:
        return self.placement is not None and self.placement.held is not Held.SHARDED

    @property
    def is_by_site(self) -> bool:
        return self.placement is not None and self.placement.by_site

    @property
    def is_local(self) -> bool:
        """Whether it is this process's own, as pmap's arrays are, and not the job's."""
        return self.sharding is None or bool(self.sharding.is_fully_addressable)

    @property
    def replicas(self) -> int:
        """How many the job has, if the leading axis is a replica axis."""
        return self.shape[0] * (jax.process_count() if self.is_local else 1)

    def job_box(self, index: tuple[slice, ...], has_rows: bool) -> Box:
        """Where `value[index]` lies. pmap counts replicas by JAX's process index, not by rank."""
        box = box_of(index, self.shape)
        if not (has_rows and self.is_local):
            return box
        first = jax.process_index() * self.shape[0]
        return ((box[0][0] + first, box[0][1] + first), *box[1:])


def leaves_of(state: Any) -> dict[str, Leaf]:
    """By path. Functions, which an Equinox model has among its leaves, are left out."""
    declared = placements(state)
    for prefix, node in nodes(state, _is_flattened_reducer):
        fields = declare(_unflattened(node))._asdict()
        paths = [f"{prefix}[{name!r}]{x}" for name in node for x in paths_of(node[name])]
        declared |= zip(paths, jax.tree.leaves([fields[name] for name in node]), strict=True)
    leaves = {}
    for path, value in paths_of(state).items():
        if not callable(value):
            leaves[path] = Leaf(value, declared.get(path))
            _check(path, leaves[path])
        elif _holds_arrays(value):
            raise TypeError(
                f"state{path} is a {type(value).__name__} that holds arrays but is not a pytree, "
                f"so a checkpoint would lose them. Put the arrays themselves in the state, or use "
                f"a pytree such as jax.tree_util.Partial."
            )
    if not leaves:
        raise ValueError("The state holds no arrays.")
    rows: dict[bool, tuple[int, ...]] = {}  # how many the replicas have, and how many the sites
    for path, leaf in leaves.items():
        if not leaf.declares_rows:
            continue
        if not leaf.shape or leaf.shape[:1] != rows.setdefault(leaf.is_by_site, leaf.shape[:1]):
            raise without_replica_axis(path, leaf)
    return leaves


def with_one_leading_axis(leaves: dict[str, Leaf]) -> dict[str, Leaf]:
    """The arrays that declare nothing, if they could all have a replica axis. Otherwise none."""
    arrays = {path: x for path, x in leaves.items() if x.placement is None and not x.is_number}
    declared = [x for x in leaves.values() if x.declares_rows and not x.is_by_site]
    leading = {x.shape[:1] for x in (*arrays.values(), *declared)}
    return arrays if len(leading) == 1 and () not in leading else {}


def looks_mapped(leaves: dict[str, Leaf]) -> bool | None:
    """Whether the arrays that declare nothing lie a row on each device, as under pmap.

    Arrays that are not on a mesh show nothing. Beside a state that declares a replica axis they are
    taken to have one too, and otherwise the answer is None.
    """
    signs = {
        any(x.sharding.spec[:1]) and x.sharding.shard_shape(x.shape)[0] == 1
        for x in leaves.values()
        if x.placement is None and isinstance(x.sharding, jax.NamedSharding) and 0 not in x.shape
    }
    return all(signs) if signs else any(x.declares_rows for x in leaves.values()) or None


def paths_of(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def reducer_states(state: Any) -> Iterator[tuple[ReducerState, ReducerState]]:
    """Each reducer's state within `state`, and the same with the leaves' paths for leaves."""

    def is_one(node: Any) -> bool:
        return isinstance(node, ReducerState) or _is_flattened_reducer(node)

    for prefix, node in nodes(state, is_one):
        named = jax.tree.unflatten(jax.tree.structure(node), [prefix + x for x in paths_of(node)])
        yield _unflattened(node), _unflattened(named)


def without_replica_axis(path: str, leaf: Leaf) -> ValueError:
    return ValueError(
        f"The leaves of this state have a leading replica axis, but state{path} has shape "
        f"{leaf.shape}. Give shared arrays one with gr.replicate, and pass numbers such as a "
        f"position in the data as metadata=."
    )


def data_type(dtype: Any) -> jax.ShapeDtypeStruct:
    """How NumPy holds one element: a random key is several words."""
    element = jax.ShapeDtypeStruct((), dtype)
    return jax.eval_shape(jax.random.key_data, element) if is_key(dtype) else element


def _check(path: str, leaf: Leaf) -> None:
    value = leaf.value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"state{path} is traced. Save and restore outside jit and pmap.")
    is_host = isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSUMm"
    if not (is_host or leaf.is_number or isinstance(value, Array | jax.ShapeDtypeStruct)):
        raise TypeError(
            f"state{path} is {type(value).__name__}, but a checkpoint holds arrays of numbers. "
            f"Pass anything else that JSON can hold as metadata=."
        )
    if is_host and value.dtype != (narrowed := jax.dtypes.canonicalize_dtype(value.dtype)):
        raise ValueError(
            f"state{path} is {value.dtype}, which JAX would narrow to {narrowed}. Cast it "
            f"yourself, or turn on jax_enable_x64."
        )


def _holds_arrays(function: Any) -> bool:
    """In its attributes, bound arguments or closure, at any depth. Globals are not its own."""
    pending, seen = [function], {}
    while pending:
        node = pending.pop()
        if id(node) in seen or isinstance(node, type | ModuleType):
            continue
        seen[id(node)] = node  # Kept alive, so that its id is not used again.
        if isinstance(node, Array | np.ndarray):
            return True
        if isinstance(node, FunctionType):
            pending += [node.__closure__, node.__defaults__, node.__kwdefaults__]
        elif isinstance(node, dict | list | tuple | functools.partial | MethodType | CellType):
            pending += gc.get_referents(node)
        else:
            pending.append(object.__getstate__(node))  # its attributes, slots included
    return False


def _is_flattened_reducer(node: Any) -> bool:
    """`nnx.state` turns a ReducerState into a mapping of those fields that hold arrays."""
    fields = set(ReducerState._fields)
    return isinstance(node, Mapping) and {"windows", "micro_step"} <= set(node) <= fields


def _unflattened(node: Any) -> ReducerState:
    if isinstance(node, ReducerState):
        return node
    return ReducerState._make(node.get(name) for name in ReducerState._fields)
