"""Joins the kernels for several platforms into one operation.

`lax.platform_dependent` would show Pallas the varying types of checked shard_map, which its
interpreter and Mosaic GPU's in-place operands refuse. A primitive of our own carries those types
around the kernel, and traces only the kernel that the platform needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.custom_batching import sequential_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir

from gradreduce.axis import vary_over, varying_axes

Kernel = Callable[..., Sequence[Array]]


def by_platform(
    name: str,
    results: Callable[..., Sequence[tuple[tuple[int, ...], Any]]],
    *,
    default: Kernel,
    **kernels: Kernel,
) -> Kernel:
    """An operation that runs the kernel named after the platform.

    `results` gives the shape and dtype of each result from the operands' shapes. Under
    vmap the kernel runs once for each member of the batch.
    """
    primitive: Any = Primitive(name)
    primitive.multiple_results = True

    def result_types(*operands: Any) -> list[Any]:
        shapes = (x.shape for x in operands)
        return [operands[0].update(shape=shape, dtype=dtype) for shape, dtype in results(*shapes)]

    def run_eagerly(*operands: Array) -> Any:
        with jax.disable_jit(False):
            return jax.jit(primitive.bind)(*operands)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, _lowering(default))
    for platform, kernel in kernels.items():
        mlir.register_lowering(primitive, _lowering(kernel), platform=platform)

    batchable = sequential_vmap(primitive.bind)

    def call(*operands: Array) -> Any:
        axes = frozenset().union(*map(varying_axes, operands))
        return batchable(*(vary_over(x, axes) for x in operands))

    return call


def _lowering(kernel: Kernel) -> Callable[..., Any]:
    def unvarying(types: Sequence[Any]) -> list[ShapedArray]:
        return [ShapedArray(x.shape, x.dtype) for x in types]

    def lower(context: Any, *operands: Any) -> Any:
        context = context.replace(
            avals_in=unvarying(context.avals_in), avals_out=unvarying(context.avals_out)
        )
        with jax.enable_x64(False):  # Mosaic's loop and block indices must be 32-bit
            return mlir.lower_fun(kernel, multiple_results=True)(context, *operands)

    return lower
