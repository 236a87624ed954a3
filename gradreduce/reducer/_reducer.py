"""`DistributedGradReducer`: its options, their checks, and its public methods.

A call takes three steps, all while JAX traces the caller's function:

1. `_plan.py` gives each leaf a rule, which says whether it is summed and how it is compressed.
2. The gradients and the state are checked against that plan.
3. `_update.py` weighs, accumulates and exchanges the leaves.

A "window" is the `accumulation_steps` updates whose gradients are exchanged together.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradreduce.bprop._mirrors import is_differentiable, with_backward_rule
from gradreduce.compression._registry import Compression, is_chooser, resolve
from gradreduce.core.axis import Axis, AxisName, axis_names, some_axes
from gradreduce.core.checks import refuse_replicated, refuse_summed, whole_number
from gradreduce.core.paths import PyTree
from gradreduce.core.varying import Tree, sharded_like
from gradreduce.exchange import DEFAULT_BUCKET_BYTES
from gradreduce.reducer._exchanges import SparseAsDense, Summing, plan_groups
from gradreduce.reducer._masks import checked_mask
from gradreduce.reducer._plan import Plan, plan_tree
from gradreduce.reducer._state import (
    ReducerState,
    check_state,
    initial_state,
    typed_for,
    weight_dtype,
)
from gradreduce.reducer._traffic import Traffic, count_traffic, device_shards
from gradreduce.reducer._update import Reduction, Update

# Every collective of a reducer is traced under this named scope. TrainStep looks for it in a jaxpr,
# to refuse gradients that would be reduced twice.
SCOPE = "gradreduce.reduce"

LossFn = TypeVar("LossFn", bound=Callable[..., Any])


@dataclass(frozen=True, repr=False)
class DistributedGradReducer:
    """Sums or averages a pytree of dense and `RowTensor` gradients over the replicas.

    It works inside pmap, `shard_map` and vmap, and every replica gets the same bits.

    Args:
        axis_name: The mapped axis, or a tuple of them.
        mean: Whether to divide the sum by `degree`.
        degree: The divisor; by default the replica count.
        allreduce_filter: False marks a leaf that stays local, neither summed nor divided. A
            pytree of bools, a prefix of one, or a function `(path, leaf) -> bool`.
        ps_parameters: True marks a leaf that a parameter server owns, which stays local too.
            It takes the same forms.
        compression: A compressor, a name such as "2bit", a dict such as
            `{"type": "2bit", "threshold": 0.5}`, or a function `(path, leaf)` returning one.
        bucket_bytes: Smaller leaves and messages are fused, up to this size. 0 turns fusion off.
            Unless it is given, accelerators fuse up to 25 MiB.
        accumulation_steps: The number of updates whose gradients are added up before they are
            exchanged. These updates make a window, and only the last one communicates.
        sparse_as_dense: True sums RowTensors as whole tables. "auto" does so if that sends less.
        warmup_steps: The number of windows to send uncompressed at the start.
        compress_over: The mapped axis or axes to compress over, such as the one between hosts.
            The gradients are first summed exactly over the other axes, and each device then
            compresses its part of that sum.

    Example:
        >>> reducer = gr.DistributedGradReducer("data")
        >>> jax.vmap(reducer, axis_name="data")(jnp.array([1.0, 3.0])).tolist()
        [2.0, 2.0]
    """

    axis_name: AxisName = "data"
    _: KW_ONLY
    mean: bool = True
    degree: int | None = None
    allreduce_filter: Any = field(default=None, hash=False)
    ps_parameters: Any = field(default=None, hash=False)
    compression: Any = field(default=Compression.none, hash=False)
    bucket_bytes: int = DEFAULT_BUCKET_BYTES
    accumulation_steps: int = 1
    sparse_as_dense: SparseAsDense = False
    warmup_steps: int = 0
    compress_over: AxisName = None

    def __post_init__(self) -> None:
        names = axis_names(self.axis_name)
        if not isinstance(self.mean, bool | np.bool_):
            raise TypeError(f"mean must be True or False; got {self.mean!r}.")
        if self.sparse_as_dense not in (True, False, "auto"):
            raise ValueError(
                f"sparse_as_dense must be True, False or 'auto'; got {self.sparse_as_dense!r}."
            )
        compressed_axes = self.compress_over
        compressed_axes = (
            tuple(compressed_axes) if isinstance(compressed_axes, list) else compressed_axes
        )
        if compressed_axes is not None:
            some_axes("compress_over", compressed_axes, names)
        compression = self.compression
        checked = {
            "compress_over": compressed_axes,
            "axis_name": names if isinstance(self.axis_name, list) else self.axis_name,
            "degree": None if self.degree is None else whole_number("degree", self.degree),
            "allreduce_filter": checked_mask("allreduce_filter", self.allreduce_filter),
            "ps_parameters": checked_mask("ps_parameters", self.ps_parameters),
            "compression": compression if is_chooser(compression) else resolve(compression),
            "bucket_bytes": whole_number("bucket_bytes", self.bucket_bytes, minimum=0),
            "accumulation_steps": whole_number("accumulation_steps", self.accumulation_steps),
            "warmup_steps": whole_number("warmup_steps", self.warmup_steps, minimum=0),
        }
        if self._has_default_buckets:
            del checked["bucket_bytes"]  # As a plain int it would hold on every platform.
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def __call__(self, grads: Tree, weight: ArrayLike | None = None) -> Tree:
        """Reduces `grads`. Settings that keep state need `init` and `update` instead.

        With `weight`, a scalar on each replica, the result is `sum(weight * grads) / sum(weight)`.
        """
        if callable(grads) and jax.tree_util.all_leaves([grads]):
            raise TypeError(
                "A reducer is called on gradients. For a loss function use reducer.wrap(loss_fn)."
            )
        self._refuse_state("reducer(grads)")
        plan = self._plan(grads)
        self._refuse_state("reducer(grads)", plan)
        return cast(Tree, self._reduce(plan, initial_state(plan, 1), weight).grads)

    def wrap(self, loss_fn: LossFn) -> LossFn:
        """Returns a loss whose gradient with respect to argument 0 is reduced. Also a decorator.

        Its value is still the replica's own loss. Differentiate it inside the mapped function.
        """
        if not callable(loss_fn):
            raise TypeError("wrap takes a loss function. To reduce gradients call reducer(grads).")
        self._refuse_state("wrap")

        @functools.wraps(loss_fn)
        def wrapped(params: Any, /, *args: Any, **kwargs: Any) -> Any:
            axis = Axis.bind(self.axis_name)
            mirrored = with_backward_rule(params, axis, lambda grads, _: self(grads))
            plan = self._plan(jax.tree.map(lambda x: x if is_differentiable(x) else None, params))
            self._refuse_state("wrap", plan)
            for rule, leaf in zip(plan.rules, plan.leaves, strict=True):
                if not rule.is_shared:
                    refuse_replicated(leaf, f"params{rule.key}", axis)
            result = loss_fn(mirrored, *args, **kwargs)
            loss = result[0] if isinstance(result, tuple | list) and result else result
            if isinstance(loss, Array) and axis.is_replicated(loss):
                raise ValueError(
                    "The wrapped loss is already averaged over the replicas, so its gradient "
                    "would be too small. Return each replica's own loss, and apply lax.pmean "
                    "after jax.value_and_grad."
                )
            return result

        return cast(LossFn, wrapped)

    def init(self, grads_like: PyTree) -> ReducerState:
        """One replica's first state, inside or outside the mapped function.

        `grads_like` is shaped like the gradients; the parameters will do where all are dense.
        """
        plan = self._plan(grads_like)
        state = initial_state(plan, self.accumulation_steps)
        axis = Axis.find(self.axis_name)
        return state if axis is None else typed_for(state, plan, axis)

    def update(
        self, grads: Tree, state: ReducerState, weight: ArrayLike | None = None
    ) -> tuple[Tree, ReducerState]:
        """Reduces `grads` under any settings, and returns the next state.

        Until a window ends the gradients are zeros, and the optimizer must not run on them: see
        `is_boundary`. The state may keep the leading axis of length 1 that `shard_map` leaves.
        """
        result = self._on_state(grads, state, lambda plan, own: self._reduce(plan, own, weight))
        return result.grads, result.state

    def is_boundary(self, state: ReducerState) -> Array:
        """Whether the last update ended a window, so that the optimizer may run."""
        ended = jnp.all((state.micro_step == 0) & (state.windows > 0))
        axis = Axis.find(self.axis_name)
        return ended if axis is None else axis.agree(ended.astype(jnp.int32)) > 0

    def traffic(self, grads_like: PyTree, replicas: int | Mapping[Any, int]) -> Traffic:
        """The bytes of gradients that one device would send. Nothing is run.

        A sharded step also gathers parameters. `TrainStep.traffic` counts those too.

        Args:
            grads_like: Arrays or `jax.ShapeDtypeStruct`s. One that is sharded over a mesh counts
                as a device's shard, as `gr.value_and_grad` and `TrainStep` send it.
            replicas: Their number, or the size of each axis, such as `mesh.shape`.

        Example:
            >>> gr.DistributedGradReducer(compression="bf16").traffic(jnp.zeros(1000), 2).by_axis
            {'data': 2000}
        """
        names = axis_names(self.axis_name)
        if not isinstance(replicas, Mapping):
            if self.compress_over is not None and len(names) > 1:
                raise ValueError(
                    f"With compress_over, replicas must give the size of each of the axes {names}."
                )
            replicas = {**dict.fromkeys(names, 1), names[0]: whole_number("replicas", replicas)}
        sizes = {name: whole_number(f"replicas[{name!r}]", replicas.get(name)) for name in names}
        shards, splits = device_shards(grads_like, names, replicas)
        plan = self._plan(shards).scattered(splits)
        return count_traffic(plan, sizes, functools.partial(self._bind, plan))

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        names = [option.name for option in dataclasses.fields(DistributedGradReducer)]
        settings = operator.attrgetter(*names, "_has_default_buckets")
        return settings(self) == settings(other)

    def __repr__(self) -> str:
        changed = [
            f"{option.name}={getattr(self, option.name)!r}"
            for option in dataclasses.fields(self)[1:]
            if getattr(self, option.name) != option.default
            or (option.name == "bucket_bytes" and not self._has_default_buckets)
        ]
        return f"DistributedGradReducer({', '.join([repr(self.axis_name), *changed])})"

    @property
    def _has_default_buckets(self) -> bool:
        """The default `bucket_bytes` equals 262144, but means each platform's own size."""
        return isinstance(self.bucket_bytes, type(DEFAULT_BUCKET_BYTES))

    def _plan(self, tree: PyTree) -> Plan:
        return plan_tree(tree, self.allreduce_filter, self.ps_parameters, self.compression)

    def _on_state(
        self, grads: PyTree, state: ReducerState, work: Callable[[Plan, ReducerState], Reduction]
    ) -> Reduction:
        """Plans for `grads`, checks that `state` fits the plan, and returns `work(plan, state)`.

        shard_map leaves a leading axis of length 1 on the state. That is taken off for `work`, and
        put back on the state that it returns.
        """
        if not isinstance(state, ReducerState):
            raise TypeError(
                f"state must come from reducer.init(grads_like); got {type(state).__name__}."
            )
        if jnp.shape(state.windows) == (1,):
            result = self._on_state(grads, jax.tree.map(lambda x: x[0], state), work)
            return result._replace(state=jax.tree.map(lambda x: x[None], result.state))
        plan = self._plan(grads).keyed_like({*state.compressor, *state.accumulated})
        check_state(state, plan, self.accumulation_steps)
        return work(plan, state)

    def _bind(
        self, plan: Plan, axis: Axis, overflow_axes: tuple[Hashable, ...] | None = None
    ) -> Update:
        """Combines the options with one tree's plan and the mapped axis, into a callable update.

        If `overflow_axes` is given, a window whose result is not finite on any device along those
        axes is thrown away.
        """
        steps = self.accumulation_steps
        divisor = (self.degree or axis.size) if self.mean else 1
        compressed_axes = (
            axis.names if self.compress_over is None else axis_names(self.compress_over)
        )
        return Update(
            plan.rules,
            plan_groups(plan, self.bucket_bytes),
            Summing(
                axis,
                Axis.over(tuple(name for name in axis.names if name in compressed_axes)),
                divisor,
                divisor * steps if self.mean else 1,
                self.sparse_as_dense,
            ),
            mean=self.mean,
            steps=steps,
            warmup_steps=self.warmup_steps,
            bucket_bytes=self.bucket_bytes,
            overflow_axes=overflow_axes,
        )

    @jax.named_scope(SCOPE)
    def _reduce(
        self,
        plan: Plan,
        state: ReducerState,
        weight: ArrayLike | None,
        overflow_axes: tuple[Hashable, ...] | None = None,
    ) -> Reduction:
        """Checks the plan's leaves and the weight, runs one update, and rebuilds the tree."""
        axis = Axis.bind(self.axis_name)
        leaves = [
            # Joining and scattering a RowTensor's rows fails if Explicit mesh axes shard them.
            jax.tree.map(lambda x: sharded_like(x, None), leaf) if rule.is_sparse else leaf
            for rule, leaf in zip(plan.rules, jax.tree.map(jnp.asarray, plan.leaves), strict=True)
        ]
        for rule, leaf in zip(plan.rules, leaves, strict=True):
            if rule.is_float:
                refuse_summed(leaf, rule.name, axis)
        if weight is not None:
            weight = axis.vary(self._checked_weight(weight, plan))
        result = self._bind(plan, axis, overflow_axes)(leaves, typed_for(state, plan, axis), weight)
        return result._replace(grads=plan.rebuild(result.grads))

    def _checked_weight(self, weight: ArrayLike, plan: Plan) -> Array:
        """`weight` as a float scalar, after checking that a weighted mean is possible."""
        if not self.mean or self.degree is not None:
            raise ValueError("weight gives a weighted mean, so it needs mean=True and no degree.")
        if jnp.ndim(weight) != 0:
            raise ValueError(
                f"weight must be one number for each replica; got shape {jnp.shape(weight)}. "
                f"Pass its sum, such as the number of real examples."
            )
        for rule in plan.rules:
            if rule.is_shared and not rule.is_float:
                raise TypeError(
                    f"weight needs float leaves, but {rule.name} is {rule.dtype}. Cast it, or "
                    f"reduce it without a weight."
                )
        return jnp.asarray(weight, weight_dtype(plan.rules))

    def _refuse_state(self, call: str, plan: Plan | None = None) -> None:
        """Refuses settings that keep state, which the stateless `call` has nowhere to put.

        Without a plan it checks the options. With one it checks each leaf's compressor, which a
        function may have chosen.
        """
        if plan is not None:
            causes = [repr(rule.algorithm) for rule in plan.rules if rule.has_state]
        else:
            keeps_state = not is_chooser(self.compression) and self.compression._stateful
            causes = [repr(self.compression)] if keeps_state else []
            causes += ["accumulation_steps"] if self.accumulation_steps > 1 else []
            causes += ["warmup_steps"] if self.warmup_steps else []
        if causes:
            raise ValueError(
                f"{causes[0]} keeps state from step to step, which {call} cannot carry. Use "
                f"state = reducer.init(params) and reducer.update(grads, state), or gr.TrainStep."
            )
