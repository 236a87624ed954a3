"""Restores a synchronous `TrainStep`'s checkpoint into one with local steps, and back."""

import dataclasses
from typing import Any, NamedTuple

import jax

from gradreduce.checkpoint._leaves import paths_of
from gradreduce.core.placement import Merge, nodes
from gradreduce.training._mesh import Layout
from gradreduce.training._state import COPIES, TrainState, site_placement

# Residuals of gradients and residuals of a round's changes have different units.
_RESIDUALS = ".opt_state.reducer.compressor"
_SITE_COPIES = [field for field in COPIES if field.startswith(".site_")]


class Switch(NamedTuple):
    sources: dict[str, str]  # the saved path to read for each path
    fresh: set[str]  # the paths that keep the values of the state given
    merged: dict[str, Merge]  # the paths whose saved rows, one for each site, must become one


def plan_switch(like: Any, sources: dict[str, str]) -> Switch:
    """`sources` is how `like` would be read if it took the same kind of steps as were saved."""
    switch = Switch(dict(sources), set(), {})
    for prefix, state in nodes(like, lambda node: isinstance(node, TrainState)):
        had_local_steps = f"{prefix}.round.steps" in sources
        if state.round is not None and not had_local_steps:
            _to_local_steps(switch, prefix, state)
        elif state.round is None and had_local_steps:
            _to_synchronous(switch, prefix, state)
    wanted = paths_of(like)
    for path in switch.fresh:
        if isinstance(wanted[path], jax.ShapeDtypeStruct):
            raise ValueError(
                f"Only one of the checkpoint and the state given has local steps, so state{path} "
                f"must come from the latter, but has no values. Pass a fresh step.init(params)."
            )
    return switch


def _to_local_steps(switch: Switch, prefix: str, state: TrainState) -> None:
    """Each site starts a round from the saved parameters."""
    for field in _SITE_COPIES:
        for path in paths_of(getattr(state, field[1:])):
            if source := switch.sources.get(prefix + COPIES[field] + path):
                switch.sources[prefix + field + path] = source
    drop(switch, prefix + _RESIDUALS)
    switch.fresh.update(f"{prefix}.round{path}" for path in paths_of(state.round))


def _to_synchronous(switch: Switch, prefix: str, state: TrainState) -> None:
    """The replicas go on from the mean of the sites, so the round's steps so far are kept."""
    # Which leaves belonged to a site does not depend on what the sites' axes were called.
    saved_as = dataclasses.replace(state.layout or Layout(), sites=("site",))
    for path, leaf in paths_of(state).items():
        own = (field + path.removeprefix(COPIES[field]) for field in _SITE_COPIES)
        source = next((x for x in (*own, path) if prefix + x in switch.sources), None)
        if source is not None and saved_as.is_per_site(source):
            switch.sources[prefix + path] = switch.sources[prefix + source]
            switch.merged[prefix + path] = site_placement(path, leaf).merge
    unused = [*_SITE_COPIES, ".round"] + [".window_start"] * (state.window_start is None)
    drop(switch, *(prefix + field for field in unused))
    switch.fresh.update(prefix + x for x in paths_of(state) if x.startswith(_RESIDUALS))


def drop(switch: Switch, *prefixes: str) -> None:
    """Leaves unread whatever was saved under these prefixes."""
    for path in [path for path in switch.sources if path.startswith(prefixes)]:
        del switch.sources[path]
