"""Times the 2-bit kernels on the default device, beside an in-place `residual + grad`.

python benchmarks/kernels.py
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.stages import Compiled

from gradreduce.cli._measure import describe_setup, median_ms
from gradreduce.compression import TwoBit

BASELINE = "residual + grad"
Implementation = Literal["xla", "pallas"]


def updating(step: Compiled, grad: Array) -> Callable[[], object]:
    """Feeds each call the residual, `step`'s last result, that the call before it left."""
    residual = jnp.zeros_like(grad)

    def run() -> object:
        nonlocal residual
        results = step(grad, residual)
        residual = results[-1]
        return results

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2**24, help="float32 values in the gradient")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()

    grad = jax.random.normal(jax.random.key(0), (options.size,))
    packed, _ = jax.jit(TwoBit().quantize)(grad, jnp.zeros_like(grad))
    has_kernels = jax.default_backend() in ("gpu", "tpu")  # elsewhere Pallas only interprets
    implementations: list[Implementation] = ["xla", "pallas"] if has_kernels else ["xla"]

    def in_place(step: Callable[[Array, Array], object]) -> Compiled:
        return jax.jit(step, donate_argnums=1).lower(grad, grad).compile()

    programs = {BASELINE: in_place(lambda grad, residual: (residual + grad,))}
    for name in implementations:
        programs[f"quantize, {name}"] = in_place(TwoBit(implementation=name).quantize)
    contenders = {name: updating(program, grad) for name, program in programs.items()}

    # Dequantize has no operand to write over, so its peer also fills a new array.
    fill = jax.jit(lambda value: jnp.full(grad.shape, value)).lower(grad[0]).compile()
    programs["fill a new array"] = fill
    contenders["fill a new array"] = partial(fill, grad[0])
    for name in implementations:
        dequantize = partial(TwoBit(implementation=name).dequantize, shape=grad.shape)
        programs[f"dequantize, {name}"] = program = jax.jit(dequantize).lower(packed).compile()
        contenders[f"dequantize, {name}"] = partial(program, packed)

    times = median_ms(contenders, rounds=options.rounds)
    print(f"{describe_setup()}; {options.size} floats ({grad.nbytes / 2**20:.1f} MiB)\n")
    print(f"{'':20}{'ms':>9}{'ratio':>8}{'temporary MiB':>15}")
    for name, ms in times.items():
        temporary = programs[name].memory_analysis().temp_size_in_bytes / 2**20
        print(f"{name:20}{ms:9.3f}{ms / times[BASELINE]:7.2f}x{temporary:15.1f}")


if __name__ == "__main__":
    main()
