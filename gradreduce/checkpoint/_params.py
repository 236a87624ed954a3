"""Finds the parameters among a checkpoint's leaves, and puts their tree together again."""

import ast
import functools
import re
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from gradreduce.checkpoint._leaves import Leaf, data_type, paths_of
from gradreduce.checkpoint._restoring import built, has_dtype, mismatch
from gradreduce.checkpoint._stored import Stored, whole

_NAMED_PARAMS = re.compile(r"""[^"]*?(\.params\b|\['params'\])""")
_KEY_KINDS = "threefry2x32", "rbg", "unsafe_rbg", "threefry4x32", "philox2x32", "philox4x32"
# What a TrainStep and Flax Linen call the state that a model needs beside its parameters.
_MODEL_STATE_NAMES = "model_state", "batch_stats"


def params_as_saved(stored: Stored) -> Any:
    prefix = _only(_named_prefixes(stored))
    leaves = _under(stored, prefix)
    is_nnx = _is_nnx(leaves)
    kinds = {
        _keys(path.removeprefix(prefix)): kind
        for path, kind in stored.containers.items()
        if _is_under(path, prefix) and not is_nnx
    }
    root: dict[Any, Any] = {}

    def node_at(keys: tuple[Any, ...]) -> dict[Any, Any]:
        return functools.reduce(lambda node, key: node.setdefault(key, {}), keys, root)

    for keys in kinds:
        node_at(("root", *keys))
    for source, keys in _keys_by_source(leaves).items():
        *parents, last = "root", *keys
        node_at(tuple(parents))[last] = _on_host(stored, source)

    def shaped(node: Any, keys: tuple[Any, ...]) -> Any:
        if not isinstance(node, dict):
            return node
        children = {key: shaped(child, (*keys, key)) for key, child in node.items()}
        is_sequence = children.keys() == set(range(len(children))) and not is_nnx
        kind = kinds.get(keys, "list" if is_sequence else "dict")
        if kind == "dict":
            return children
        items = [children.get(index) for index in range(1 + max(children, default=-1))]
        return {"list": items, "tuple": tuple(items), "none": None}[kind]

    return shaped(root["root"], ())


def model_leaves(stored: Stored) -> dict[str, tuple[Any, ...]]:
    """The keys that lead to each parameter, and to any model state beside them, by stored path.

    A parameter's keys are those of `params_as_saved`. Model state has its field's name in front.
    """
    prefix = _only(_named_prefixes(stored))
    found = _keys_by_source(_under(stored, prefix))
    before, _, after = prefix.rpartition("params")
    for name in _MODEL_STATE_NAMES:
        state = _keys_by_source(_under(stored, before + name + after))
        found |= {source: (name, *keys) for source, keys in state.items()}
    return found


def params_like(stored: Stored, like: Any) -> Any:
    sources = _under(stored, _prefix_like(stored, like))

    def rebuilt(keys: Any, value: Any) -> Any:
        source, leaf = sources.get(jax.tree_util.keystr(keys)), Leaf(value)
        if source is None:
            return value
        entry, fill = stored.entries[source], functools.partial(stored.read, source)
        if len(leaf.shape) < len(entry.stored_shape):  # Each replica has its own.
            return _on_host(stored, source)
        # If `like` has an axis more, the save took that for a replica axis and kept one row.
        return built(leaf, entry, fill, copies_rows=leaf.shape != entry.stored_shape)

    return jax.tree.map_with_path(rebuilt, like)


def _prefix_like(stored: Stored, like: Any) -> str:
    """Where the parameters are. An optimizer's state may fit `like` even if they do not."""
    first = next((path for path, x in paths_of(like).items() if hasattr(x, "shape")), "")
    others = sorted({path.removesuffix(first) for path in stored.entries if path.endswith(first)})
    named = _named_prefixes(stored)
    alike = [x for x in sorted({*named, *others}) if not _misfit(stored, x, like, False)]
    likeliest = _nearest([*filter(_NAMED_PARAMS.fullmatch, alike)] or alike)
    # The state of an optimizer that trains only some parameters has just that part's shapes.
    supersets = [
        prefix
        for prefix in filter(_NAMED_PARAMS.fullmatch, others)
        for part in likeliest
        if _depth(prefix) < _depth(part) and _shapes(stored, part) < _shapes(stored, prefix)
    ]
    candidates = supersets[:1] or likeliest or [_only(named or others)]
    misfits = {x: error for x in candidates if (error := _misfit(stored, x, like))}
    if len(misfits) == len(candidates):
        raise misfits[candidates[0]]
    chosen = _only([x for x in candidates if x not in misfits])
    if misfits:
        warnings.warn(
            f"Reading state{chosen} as the parameters, since it has the dtypes of like. If they "
            f"are state{min(misfits)}, which has the same shapes, give like its dtypes.",
            RuntimeWarning,
            stacklevel=2,
        )
    return chosen


def _shapes(stored: Stored, prefix: str) -> set[tuple[str, tuple[int, ...]]]:
    return {(path, stored.entries[x].shape) for path, x in _under(stored, prefix).items()}


def _misfit(stored: Stored, prefix: str, like: Any, checks_dtype: bool = True) -> ValueError | None:
    sources, values = _under(stored, prefix), paths_of(like)
    # A TrainState declares its replica axis, so that cannot have been one of the model's.
    is_declared = f"{prefix.removesuffix('.params')}.opt_state.reducer.windows" in stored.entries
    for path in [*values, *sources]:
        entry = stored.entries[sources[path]] if path in sources else None
        leaf = Leaf(values.get(path))
        is_array = hasattr(leaf.value, "shape")
        if entry is None and not is_array:
            continue  # A setting or a function, which `like` supplies.
        if not (is_array or leaf.is_number):
            return mismatch(f"params{path}", entry, None)
        if entry and is_declared and not entry.per_replica:
            entry = entry._replace(replicas=None)
        shapes = (entry.shape, (entry.replicas, *entry.shape)) if entry else ()
        if not (entry and (has_dtype(entry, leaf) or not checks_dtype) and leaf.shape in shapes):
            if entry:  # It is shown with as many axes as the leaf given has.
                has_axis = entry.replicas is not None and len(leaf.shape) > len(entry.shape)
                shape = (entry.replicas or 0, *entry.shape) if has_axis else entry.shape
                entry = entry._replace(shape=shape, replicas=None)
            return mismatch(f"params{path}", entry, leaf)
    return None


def _named_prefixes(stored: Stored) -> list[str]:
    return sorted({match[0] for path in stored.entries if (match := _NAMED_PARAMS.match(path))})


def _nearest(prefixes: list[str]) -> list[str]:
    """Those nearest the root. Any further in are an optimizer's, shaped like the parameters."""
    least = min(map(_depth, prefixes), default=0)
    return [prefix for prefix in prefixes if _depth(prefix) == least]


def _only(prefixes: list[str]) -> str:
    nearest = _nearest(prefixes)
    if len(nearest) != 1:
        found = " and ".join(f"state{prefix}" for prefix in nearest) or "no field named params"
        raise ValueError(
            f"Cannot tell which leaves are the parameters: the checkpoint has {found}. Call "
            f"gr.restore_params with like= shaped as only they are, or save them under the key "
            f"'params'."
        )
    return nearest[0]


def _depth(prefix: str) -> int:
    return len(re.findall(r"[.\[]", prefix))


def _under(stored: Stored, prefix: str) -> dict[str, str]:
    """The stored path of each leaf below `prefix`, by its path from there."""
    found = {x.removeprefix(prefix): x for x in stored.entries if _is_under(x, prefix)}
    if prefix.endswith(".params"):  # A TrainState holds the leaves that it does not train apart.
        frozen = prefix.removesuffix(".params") + ".frozen.arrays"
        found |= {
            _keys(x.removeprefix(frozen))[0]: x for x in stored.entries if _is_under(x, frozen)
        }
    return found


def _is_under(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and path[len(prefix) :][:1] in ("", ".", "[")


def _is_nnx(leaves: dict[str, str]) -> bool:
    """Flax NNX keeps every array in a variable, under the attribute `value`."""
    return all(path.endswith(".value") for path in leaves)


def _keys_by_source(leaves: dict[str, str]) -> dict[str, tuple[Any, ...]]:
    """For what `_under` returns, the keys of each leaf by its stored path."""
    suffix = ".value" if _is_nnx(leaves) else ""
    return {source: _keys(path.removesuffix(suffix)) for path, source in leaves.items()}


def _keys(path: str) -> tuple[Any, ...]:
    """Undoes `jax.tree_util.keystr`, whose result reads as Python."""

    def keys(node: ast.expr) -> tuple[Any, ...]:
        if isinstance(node, ast.Attribute):
            return *keys(node.value), node.attr
        if isinstance(node, ast.Subscript):
            return *keys(node.value), ast.literal_eval(node.slice)
        return ()

    try:
        return keys(
            ast.parse("_" + re.sub(r"\[<flat index (\d+)>\]", r"[\1]", path), mode="eval").body
        )
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f"The path {path} has keys that are not plain values. Call gr.restore_params with "
            f"like=."
        ) from error


def read_data(stored: Stored, path: str) -> NDArray[Any]:
    """A whole leaf, with random keys as their data. It needs no device."""
    entry = stored.entries[path]
    element = data_type(_key_dtype(stored, path) or jnp.dtype(entry.dtype))
    out = np.empty(entry.stored_shape + element.shape, element.dtype)
    stored.read(path, whole(entry.stored_shape), out)
    return out


def _on_host(stored: Stored, path: str) -> Any:
    data, key = read_data(stored, path), _key_dtype(stored, path)
    return data if key is None else jax.random.wrap_key_data(jnp.asarray(data), dtype=key)


def _key_dtype(stored: Stored, path: str) -> Any:
    """The leaf's dtype if it holds random keys, and otherwise None."""
    name = stored.entries[path].dtype
    if not name.startswith("key"):
        return None
    for dtype in map(jax.random.key_dtype, _KEY_KINDS):
        if str(dtype) == name:
            return dtype
    raise ValueError(
        f"state{path} holds random keys of the unknown kind {name}. Call gr.restore_params with "
        f"like=."
    )
