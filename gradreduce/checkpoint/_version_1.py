"""What a checkpoint holds, and how it maps onto a state with some number of replicas.

Version 1 is a manifest and a flat dict of arrays. The manifest has `version`, `replicas`, and
for each leaf's path its `dtype`, one replica's `shape`, the name of its `array` (None if it is
empty) and `per_replica`. A leaf that is equal on all replicas is stored once, and any other with
its leading replica axis. Random keys are stored as their data.
"""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding
from numpy.typing import NDArray

from gradreduce import cluster
from gradreduce.checkpoint._resizing import empty_rows, merge_rules, merged, refitted_rows
from gradreduce.core.dtypes import is_key
from gradreduce.core.placement import Merge
from gradreduce.core.varying import Tree
from gradreduce.training._agreement import check_agreement
from gradreduce.training._replicas import along_devices, dtype_of, local_rows, stack_on

VERSION = 1


def encode(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the arrays for `state`."""
    check_agreement(state, name="state")
    leaves = _leaves(state)
    rows = {path: list(local_rows(leaf).values()) for path, leaf in leaves.items()}
    own = {path: sorted({_digest(row) for row in held}) for path, held in rows.items()}
    digests = [json.loads(text) for text in cluster.allgather_text(json.dumps(own), "save")]
    entries, arrays = {}, {}
    for position, (path, leaf) in enumerate(leaves.items()):
        per_replica = len({digest for found in digests for digest in found[path]}) > 1
        name = str(position) if leaf.size else None
        entries[path] = {**_type_of(leaf), "array": name, "per_replica": per_replica}
        if name is not None:
            arrays[name] = _across_processes(leaf) if per_replica else np.asarray(rows[path][0])
    return {"version": VERSION, "replicas": _replica_count(leaves), "leaves": entries}, arrays


def shardings_to_read(manifest: dict[str, Any], like: Any) -> dict[str, Sharding | None]:
    """Checks that the checkpoint fits `like`. None marks an array to be read whole."""
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"The checkpoint has format version {manifest.get('version')!r}, and this gradreduce "
            f"reads up to {VERSION}. Upgrade gradreduce."
        )
    leaves, entries = _leaves(like), manifest["leaves"]
    refitted = refitted_rows(entries, like)
    for path in [*leaves, *entries]:
        saved = _described(entries.get(path))
        wanted = _described(_type_of(leaves[path]) if path in leaves else None)
        if saved != wanted and path not in refitted:
            raise ValueError(
                f"state{path} is {saved} in the checkpoint and {wanted} in the state given. Pass "
                f"a whole state, built with the model, optimizer and reducer that were saved."
            )
    in_parts = cluster.size() > 1 and _replica_count(leaves) == manifest["replicas"]
    return {
        entry["array"]: _job_sharding(leaves[path]) if in_parts and entry["per_replica"] else None
        for path, entry in entries.items()
        if entry["array"] is not None
    }


def decode(manifest: dict[str, Any], arrays: dict[str, Any], like: Tree) -> Tree:
    count = _replica_count(_leaves(like))
    is_resized = count != manifest["replicas"]
    rules = merge_rules(manifest["leaves"], arrays, like) if is_resized else {}
    fillers = empty_rows(manifest["leaves"], arrays, like)

    def restored(path: Any, leaf: Any) -> Any:
        key = jax.tree_util.keystr(path)
        entry = manifest["leaves"][key]
        if not leaf.size:
            return jnp.copy(leaf)
        if key in fillers:
            data = np.full(leaf.shape[1:], fillers[key], leaf.dtype)
        else:
            data = arrays[entry["array"]]
        if entry["per_replica"] and not is_resized:
            offset = cluster.rank() * len(leaf) if _is_local(leaf) else 0
            rows = {index - offset: row for index, row in local_rows(data).items()}
        else:
            rule = rules.get(key, Merge.EQUAL)
            row = merged(key, data, rule) if entry["per_replica"] else np.asarray(data)
            if rule is Merge.TOTAL:
                row = np.asarray(row * (manifest["replicas"] / count), row.dtype)
            rows = dict.fromkeys(range(len(leaf)), row)
        if not isinstance(leaf, Array):
            return np.stack([rows[index] for index in range(len(leaf))])
        return stack_on(
            leaf.sharding, len(leaf), rows.__getitem__, next(iter(rows.values())), leaf.dtype
        )

    state: Tree = jax.tree.map_with_path(restored, like)
    return state


def _leaves(state: Any) -> dict[str, Any]:
    leaves = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(state)}
    if not leaves:
        raise ValueError("The state holds no arrays.")
    first = np.shape(next(iter(leaves.values())))[:1]
    for path, leaf in leaves.items():
        if not np.shape(leaf) or np.shape(leaf)[:1] != first:
            raise ValueError(
                f"Every leaf of a checkpoint needs the same leading replica axis, but state{path} "
                f"has shape {np.shape(leaf)}. Give shared values one with gr.replicate."
            )
        if leaf.dtype != dtype_of(leaf):
            raise ValueError(
                f"state{path} is {leaf.dtype}, which JAX would narrow to {dtype_of(leaf)}. Cast "
                f"it yourself, or turn on jax_enable_x64."
            )
    return leaves


def _type_of(leaf: Any) -> dict[str, Any]:
    return {"dtype": str(dtype_of(leaf)), "shape": list(leaf.shape[1:])}


def _described(entry: dict[str, Any] | None) -> str:
    return "missing" if entry is None else f"{entry['dtype']}{entry['shape']}"


def _digest(row: NDArray[Any]) -> str:
    return hashlib.sha256(np.ascontiguousarray(row).reshape(-1).view(np.uint8).data).hexdigest()


def _is_local(leaf: Any) -> bool:
    """Whether `leaf` holds only this process's replicas, as pmap's arrays do."""
    return not isinstance(leaf, Array) or leaf.is_fully_addressable


def _replica_count(leaves: dict[str, Any]) -> int:
    leaf = next(iter(leaves.values()))
    return len(leaf) * (cluster.size() if _is_local(leaf) else 1)


def _job_sharding(leaf: Any) -> Sharding:
    if not _is_local(leaf):
        sharding: Sharding = leaf.sharding
        return sharding
    return along_devices(sorted(jax.devices(), key=lambda device: device.process_index))


def _across_processes(leaf: Any) -> Any:
    """Orbax would take an array that one process holds whole for rank 0's."""
    leaf = jax.random.key_data(leaf) if is_key(dtype_of(leaf)) else leaf
    if cluster.size() == 1 or not _is_local(leaf):
        return leaf
    return jax.make_array_from_process_local_data(_job_sharding(leaf), np.asarray(leaf))
