"""A low-rank approximation, refined by one power iteration a step."""

import functools
import operator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from gradreduce.compression._base import Algorithm, Leaf, Outcome, Shape, all_finite
from gradreduce.compression._layout import squarest
from gradreduce.core.axis import Axis
from gradreduce.core.backend import stored_on_cpu
from gradreduce.core.checks import whole_number
from gradreduce.exchange import Exchange, Sum

_LEAST_SAVING = 2
_MOST_UNROLLED_RANK = 8


@dataclass(frozen=True)
class PowerSGD(Algorithm):
    """Sends two thin factors of each matrix (Vogels et al., 2019). Named "powersgd".

    It starts from the last step's factor and uses error feedback. Leaves of more than two axes
    are folded into the squarest matrix. Vectors, and matrices whose factors would not halve the
    bytes, go uncompressed.

    Example:
        >>> reducer = gr.DistributedGradReducer(compression=gr.compression.PowerSGD(2))
        >>> round(reducer.traffic(jnp.zeros((1024, 1024)), replicas=8).saving)
        256
    """

    rank: int = 4

    def __post_init__(self) -> None:
        whole_number("rank", self.rank)

    @property
    def _stateful(self) -> bool:
        return True

    @property
    def _remedy_for_delay(self) -> str:
        return 'Raise its rank, or use compression="int2", which sends every value each time.'

    def _applies_to(self, shape: Shape) -> bool:
        rows, columns = squarest(shape or (1,))
        return _LEAST_SAVING * self.rank * (rows + columns) <= rows * columns

    def _disturbs_zero_rows(self, leaf: Leaf, axis: Axis) -> bool:
        return squarest(leaf.grad.shape)[1] > leaf.grad.shape[-1]

    def _init_state(self, shape: Shape) -> dict[str, Array]:
        # One fixed key, as every replica must start from the same factor.
        start = jax.random.normal(jax.random.key(0), (squarest(shape)[1], self.rank), jnp.float32)
        return {**super()._init_state(shape), "warm_start": start}

    def _sum(self, grad: Array, state: dict[str, Array], axis: Axis) -> Exchange[Outcome]:
        with jax.named_scope("encode"):
            matrix = (grad + state["residual"]).reshape(squarest(grad.shape))
            # The factors are sums along the matrix. Shrunk by a power of two, they cannot overflow.
            shrink = 2.0 ** -(4 * max(matrix.shape)).bit_length()
            sketch = _product(matrix, shrink * state["warm_start"])
        sketch = yield Sum(sketch)
        with jax.named_scope("encode"):
            # Householder QR stays orthonormal where the gradient's rank is lower than ours.
            basis = jnp.linalg.qr(_unit_columns(sketch, fallback=sketch))[0]
            left = stored_on_cpu(jnp.where(all_finite(sketch), basis.T, jnp.nan))
            own_right = _product(shrink * left, matrix)
        right = stored_on_cpu((yield Sum(own_right)))
        with jax.named_scope("decode"):
            # QR leaves rounding errors, or arbitrary directions, in rows that were zero.
            left = stored_on_cpu(jnp.where((sketch != 0).any(1), left / shrink, 0))
            state = {
                "residual": (matrix - _outer(left, own_right)).reshape(grad.shape),
                # A zero column could never recover, so it keeps its last direction.
                "warm_start": _unit_columns(right.T, fallback=state["warm_start"]),
            }
            return Outcome(_outer(left, right).reshape(grad.shape), state, all_finite(right))


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")  # A GPU's default keeps only ten bits.


def _unit_columns(x: Array, fallback: Array) -> Array:
    largest = jnp.max(jnp.abs(x), axis=0)
    return jnp.where(largest > 0, x / largest, fallback)


def _outer(left: Array, right: Array) -> Array:
    """`left.T @ right` at full precision, which error feedback relies on."""
    rank = len(left)
    if rank > _MOST_UNROLLED_RANK:
        return _product(left.T, right)
    # Written out, it fuses with its consumer instead of filling a temporary.
    return functools.reduce(operator.add, [left[k, :, None] * right[k] for k in range(rank)])
