"""Choices by the platform that a program is lowered for, and every compiler fence.

Each choice is a primitive that lowers one way only, so nothing that XLA:CPU needs is left in an
accelerator's program, whatever the default backend is.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.custom_batching import sequential_vmap
from jax.extend.backend import get_default_device
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from gradreduce.core.varying import explicit_sharding, vary_over, varying_axes

_MOST_UNROLLED = 8

Result = TypeVar("Result")
Kernel = Callable[..., Sequence[Array]]

_CPU_KEEPS_BARRIERS = jax.__version_info__ >= (0, 12)
_OLDEST_MOSAIC_GPU = 8 if jax.__version_info__ >= (0, 12) else 9  # Ampere, or Hopper


def by_platform(
    *operands: Any, cpu: Callable[..., Result], default: Callable[..., Result]
) -> Result:
    """`cpu(*operands)` on a CPU and `default(*operands)` elsewhere, which must give equal types.

    Both are traced, and may hold collectives. Unlike `lax.platform_dependent` it lowers to no
    branch, inside which each result would seem to depend on every operand.
    """
    (for_cpu, types), (for_others, _) = (
        jax.make_jaxpr(function, return_shape=True)(*operands) for function in (cpu, default)
    )
    leaves = jax.tree.leaves(operands)
    results = _choice.bind(
        *for_cpu.consts, *for_others.consts, *leaves, jaxpr=for_cpu.jaxpr, other=for_others.jaxpr
    )
    result: Result = jax.tree.unflatten(jax.tree.structure(types), results)
    return result


def kernel_by_platform(
    name: str,
    results: Callable[..., Sequence[tuple[tuple[int, ...], Any]]],
    *,
    default: Kernel,
    **kernels: Kernel,
) -> Kernel:
    """An operation that traces and runs only the kernel named after the platform.

    The kernels do not see the varying types of checked shard_map, which Pallas refuses. `results`
    gives the shape and dtype of each result from the operands' shapes. There is no derivative,
    and under vmap the kernel runs once for each member of the batch.
    """

    def result_types(*operands: Any) -> list[Any]:
        shapes = (x.shape for x in operands)
        return [operands[0].update(shape=shape, dtype=dtype) for shape, dtype in results(*shapes)]

    primitive = _primitive(name)
    primitive.def_abstract_eval(result_types)
    for platform, kernel in [(None, default), *kernels.items()]:
        mlir.register_lowering(primitive, _untyped_lowering(kernel, x64=False), platform=platform)
    batchable = sequential_vmap(primitive.bind)

    def call(*operands: Array) -> Any:
        axes = frozenset().union(*map(varying_axes, operands))
        return batchable(*(vary_over(x, axes) for x in operands))

    return call


def stored_on_cpu(x: Array) -> Array:
    """Returns `x`, which XLA:CPU then writes out rather than recomputing it for each consumer."""
    result: Array = _store.bind(x)[0]
    return result


def sequenced_on_cpu(x: Array, after: Array) -> tuple[Array, Array]:
    """Returns both. On a CPU the first waits for the second, so their makers are not merged."""
    x, after = _sequence.bind(x, after)
    return x, after


def stored(tree: Result, on: Literal["all", "cpu", "accelerators"] = "all") -> Result:
    """Returns the arrays, which XLA then writes out, as it does their tangents and cotangents."""
    result: Result = jax.tree.map(lambda x: _write[on].bind(x)[0], tree)
    return result


def branch_by_platform(
    *, default: Callable[[], Result], **branches: Callable[[], Result]
) -> Result:
    """Runs the branch named after the platform. Unlike `by_platform` it has every derivative."""
    result: Result = lax.platform_dependent(default=default, **branches)
    return result


def has_mosaic_gpu() -> bool:
    """False if the default device is a card that this JAX's Mosaic GPU does not compile for.

    Any other device passes, so that a program can be lowered for CUDA without a card.
    """
    major = getattr(get_default_device(), "compute_capability", "").partition(".")[0]
    return not major.isdigit() or int(major) >= _OLDEST_MOSAIC_GPU


def split(x: Array, sizes: Sequence[int], dimension: int) -> list[Array]:
    """`lax.split`. XLA:CPU is kept from seeing the offsets, so that like parts share their code."""

    def at_hidden_offsets(x: Array) -> list[Array]:
        starts = lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.uint32)))
        return [
            lax.dynamic_slice_in_dim(x, i, size, dimension)
            for i, size in zip(starts, sizes, strict=True)
        ]

    if len(sizes) == 1:
        return [x]
    return by_platform(
        x, cpu=at_hidden_offsets, default=lambda x: list(lax.split(x, sizes, dimension))
    )


def sum_senders(decode: Callable[[Any], Result], stacked: Any) -> Result:
    """Adds up each sender's decoded payload, in an order that is the same on all replicas."""

    def reduced(stacked: Any) -> Result:
        total: Result = jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), jax.vmap(decode)(stacked))
        return total

    def unrolled(stacked: Any) -> Any:
        # XLA:CPU would write out every decoded payload before it reduces them.
        parts = [decode(jax.tree.map(operator.itemgetter(i), stacked)) for i in range(senders)]
        return jax.tree.map(lambda *xs: functools.reduce(operator.add, xs), *parts)

    senders = len(jax.tree.leaves(stacked)[0])
    if senders > _MOST_UNROLLED:
        return reduced(stacked)
    return by_platform(stacked, cpu=unrolled, default=reduced)


def _primitive(name: str) -> Any:
    def run_eagerly(*operands: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **params))(*operands)

    primitive: Any = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(run_eagerly)
    return primitive


def _untyped_lowering(function: Kernel, x64: bool, sharded: bool = False) -> Callable[..., Any]:
    """Unless the types stay `sharded`, an array that Explicit axes split is gathered."""

    def unvarying(types: Sequence[Any]) -> list[ShapedArray]:
        return [
            ShapedArray(x.shape, x.dtype, sharding=x.sharding if sharded else None) for x in types
        ]

    def lower(context: Any, *operands: Any) -> Any:
        context = context.replace(
            avals_in=unvarying(context.avals_in), avals_out=unvarying(context.avals_out)
        )
        # Mosaic's loop and block indices must be 32-bit.
        with jax.enable_x64(x64 and jax.config.values["jax_enable_x64"]):
            return mlir.lower_fun(function, multiple_results=True)(context, *operands)

    return lower


def _cpu_detour(name: str, fence: Kernel) -> Any:
    """The identity on every platform, which on a CPU takes the detour `fence`."""
    primitive = _primitive(name)
    primitive.def_abstract_eval(lambda *types: types)
    mlir.register_lowering(primitive, lambda _, *operands: operands)
    mlir.register_lowering(primitive, _untyped_lowering(fence, x64=True), platform="cpu")
    batching.primitive_batchers[primitive] = lambda args, dims: (primitive.bind(*args), dims)
    ad.primitive_jvps[primitive] = lambda primals, tangents: (primitive.bind(*primals), tangents)
    return primitive


def _scattered(x: Array, beyond: Array | int = 0) -> Array:
    # JAX 0.10 drops an optimization_barrier before it fuses. No version sees through a scatter,
    # and one that is out of bounds works in place and changes nothing.
    table = jnp.atleast_1d(x)
    nowhere = tuple(jnp.full(2, size + beyond, jnp.int32) for size in table.shape)
    split = explicit_sharding(table)
    add: Callable[..., Array] = table.at[nowhere].max if x.dtype == bool else table.at[nowhere].add
    return add(x.dtype.type(0), mode="drop", out_sharding=split).reshape(x.shape)


def _waiting(x: Array, after: Array) -> Sequence[Array]:
    # The scatter may copy `x`, unless it is a payload, which is sure to be a temporary.
    is_payload = [jnp.issubdtype(y.dtype, jnp.unsignedinteger) for y in (x, after)]
    if is_payload[1] and (is_payload[0] or x.size < 2**15):
        return _scattered(x, (after.ravel()[0] & 1).astype(jnp.int32)), after
    both: Sequence[Array] = lax.optimization_barrier((x, after))
    return both


def _linear_fence(name: str, on_cpu: bool, elsewhere: bool) -> Any:
    def lowering(is_wanted: bool, fence: Callable[[Array], Array]) -> Callable[..., Any]:
        if not is_wanted:
            return lambda _, *operands: operands
        return _untyped_lowering(lambda x: [fence(x)], x64=True, sharded=True)

    primitive = _primitive(name)
    primitive.def_abstract_eval(lambda *types: types)
    # A barrier compiles faster than a scatter.
    for_cpu = lax.optimization_barrier if _CPU_KEEPS_BARRIERS else _scattered
    mlir.register_lowering(primitive, lowering(on_cpu, for_cpu), platform="cpu")
    mlir.register_lowering(primitive, lowering(elsewhere, lax.optimization_barrier))
    batching.primitive_batchers[primitive] = lambda args, dims: (primitive.bind(*args), dims)
    ad.deflinear2(primitive, lambda cts, _: primitive.bind(*map(ad.instantiate_zeros, cts)))
    return primitive


_store = _cpu_detour("stored_on_cpu", lambda x: [_scattered(x)])
_sequence = _cpu_detour("sequenced_on_cpu", _waiting)
_write = {
    on: _linear_fence(f"stored_{on}", on != "accelerators", on != "cpu")
    for on in ("all", "cpu", "accelerators")
}


def _evaluate(*args: Any, jaxpr: Any, other: Any, on_cpu: bool) -> Any:
    first = len(jaxpr.constvars)
    second = first + len(other.constvars)
    chosen, consts = (jaxpr, args[:first]) if on_cpu else (other, args[first:second])
    return jaxpr_as_fun(ClosedJaxpr(chosen, consts))(*args[second:])


def _as_branch(**jaxprs: Any) -> Callable[..., Any]:
    """The choice as JAX's own branch, which knows how to be batched and differentiated."""
    cpu, default = (functools.partial(_evaluate, **jaxprs, on_cpu=flag) for flag in (True, False))
    return lambda *args: lax.platform_dependent(*args, cpu=cpu, default=default)


def _batch_choice(axis: Any, args: Any, dims: Any, **jaxprs: Any) -> Any:
    names = {getattr(x, "name", None) for jaxpr in jaxprs.values() for x in jaxpr.effects}
    if all(dim is None for dim in dims) and axis.name not in names:
        results = _choice.bind(*args, **jaxprs)
        return results, [None] * len(results)
    mapped = jax.vmap(_as_branch(**jaxprs), tuple(dims), axis_name=axis.name, axis_size=axis.size)
    results = mapped(*args)
    return results, [0] * len(results)


_choice = _primitive("by_platform")
_choice.def_effectful_abstract_eval(
    lambda *_, jaxpr, other: ([x.aval for x in jaxpr.outvars], jaxpr.effects | other.effects)
)
for _platform in (None, "cpu"):
    _lowering = mlir.lower_fun(functools.partial(_evaluate, on_cpu=_platform == "cpu"))
    mlir.register_lowering(_choice, _lowering, platform=_platform)
batching.fancy_primitive_batchers[_choice] = _batch_choice
ad.primitive_jvps[_choice] = lambda primals, tangents, **jaxprs: jax.jvp(
    _as_branch(**jaxprs), tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
)
