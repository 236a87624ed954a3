"""The parameters come out of a checkpoint with no optimizer, reducer or job."""

import enum
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from frameworks import nnx_or_skip
from replicas import assert_same_bits, normal, several_devices

import gradreduce as gr

HERE = Path(__file__).parent


def save(folder, params, **options):
    step = gr.TrainStep(lambda *_: 0.0, optax.adam(0.1), gr.DistributedGradReducer(**options))
    state = step.init(params)
    gr.save_checkpoint(folder, state, 1)
    return step.params(state)


def test_plain_containers_come_back_as_they_were(tmp_path):
    params = {
        "layers": [(normal(0, 2, 3), normal(1, 3)), (), {"ids": np.int32([4, 5]), "bias": None}],
        'it\'s ["odd"].params': {0: jnp.bfloat16(2), 1: {}, 2: []},
        "params": jax.random.key(3),
    }
    save(tmp_path, params)
    assert_same_bits(gr.restore_params(tmp_path), params)
    assert_same_bits(gr.restore_params(tmp_path, like=jax.eval_shape(lambda: params)), params)


def test_a_lone_array_and_no_job(tmp_path, monkeypatch):
    save(tmp_path, normal(0, 3))
    monkeypatch.setenv("GRADREDUCE_SIZE", "2")  # launched, and not yet joined
    assert_same_bits(gr.restore_params(tmp_path), normal(0, 3))
    assert (gr.latest_checkpoint(tmp_path), gr.checkpoint_metadata(tmp_path)) == (1, [None])


@several_devices
def test_local_parameters_are_stacked_by_replica(tmp_path):
    params = {"own": normal(0, 2), "shared": normal(1, 2)}
    expected = save(tmp_path, params, allreduce_filter=lambda path, _: "shared" in path)
    assert expected["own"].shape == (8, 2)
    for like in (None, params):
        assert_same_bits(gr.restore_params(tmp_path, like=like), expected)


def test_the_first_format():
    expected = {"w": np.float32([-0.25, 0.25]), "ids": np.int32([7])}
    assert_same_bits(gr.restore_params(HERE / "version_1"), expected)
    with np.load(HERE / "release_0_1" / "compressors" / "saved.npz") as saved:
        for name, x in gr.restore_params(HERE / "release_0_1" / "compressors", 3).items():
            assert_same_bits(x, saved[f".params['{name}']"][0])


def test_an_equinox_model_takes_its_class_from_like(tmp_path):
    import equinox

    saved, like = (equinox.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)) for seed in (0, 1))
    save(tmp_path, saved)
    assert equinox.tree_equal(gr.restore_params(tmp_path, like=like), saved)
    assert_same_bits(gr.restore_params(tmp_path)["layers"][1]["bias"], saved.layers[1].bias)


def test_nnx_parameters_are_a_pure_dict_or_a_state(tmp_path):
    nnx = nnx_or_skip()
    saved, like = (nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(x)))) for x in (0, 1))
    save(tmp_path, saved)
    assert_same_bits(gr.restore_params(tmp_path), nnx.to_pure_dict(saved))
    assert_same_bits(gr.restore_params(tmp_path, like=like), saved)


def test_an_axis_of_the_model_is_kept_though_all_leaves_share_it(tmp_path):
    params = {"w": jnp.ones((4, 3)), "b": jnp.zeros(4)}
    gr.save_checkpoint(tmp_path, {"params": params}, 1)
    for like in (None, params):
        assert_same_bits(gr.restore_params(tmp_path, like=like), params)


class Part(enum.IntEnum):
    HEAD = 0


@pytest.mark.parametrize(
    ("state", "like", "message"),
    [
        (lambda x: (x, 1), None, "no field named params"),
        (lambda x: {"g": {"params": x}, "d": {"params": x}}, None, r"\['d'\].* and .*\['g'\]"),
        (lambda x: {"params": {Part.HEAD: x}}, None, "not plain values"),
        (lambda x: {"params": x}, {"w": np.ones(2, "f")}, r"params\['w'\] is float32\[\] in the"),
        (lambda x: {"params": x | {"v": x["w"]}}, {"w": np.float32(0)}, r"\['v'\].* and missing"),
        (lambda x: (x, 1), {"other": np.float32(0)}, "no field named params"),
    ],
)
def test_what_cannot_be_told_is_refused(state, like, message, tmp_path):
    gr.save_checkpoint(tmp_path, state({"w": np.float32(1)}), 1)
    with pytest.raises(ValueError, match=message):
        gr.restore_params(tmp_path, like=like)


class Net:
    __slots__ = ("layers",)

    def __init__(self, w):
        self.layers = [{"w": w, "owner": self}]

    def __call__(self, x):
        return self.layers[0]["w"] * x


@pytest.mark.parametrize(
    "holding",
    [Net, lambda w: Net(w).__call__, lambda w: functools.partial(np.dot, w), lambda w: lambda: w],
    ids=["object", "method", "partial", "closure"],
)
def test_a_callable_is_refused_if_its_arrays_would_be_lost(holding, tmp_path):
    with pytest.raises(TypeError, match=r"state\['model'\] is a \w+ that holds arrays"):
        gr.save_checkpoint(tmp_path, {"model": holding(np.ones(2)), "params": 1.0}, 1)
    functions = [holding(2.0), jax.nn.relu, jax.nn.gelu, jax.nn.silu, jnp.tanh, jnp.add, np.tanh]
    gr.save_checkpoint(tmp_path, {"model": functions, "params": 1.0}, 1)
    restored = gr.restore_checkpoint(tmp_path, {"model": functions, "params": 0.0})
    assert restored == {"model": functions, "params": 1.0}


@pytest.mark.parametrize("kind", ["named", "flat", "tuple"])
def test_momentum_is_not_taken_for_parameters_of_another_dtype(kind, tmp_path):
    params, like = {"w": jnp.ones(3, jnp.bfloat16)}, {"w": jnp.zeros(3)}
    momentum = optax.sgd(1, 0.9, accumulator_dtype=jnp.float32).init(params)
    states = {
        "named": {"params": params, "optimizer": momentum},
        "flat": {"params": params, "momentum": like},
        "tuple": (params, momentum),
    }
    gr.save_checkpoint(tmp_path, states[kind], 1)
    with pytest.raises(ValueError, match=r"bfloat16\[3\] in the checkpoint and float32\[3\]"):
        gr.restore_params(tmp_path, like=like)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_inner_tree_of_flax_variables_is_not_read_from_the_momentum(dtype, tmp_path):
    optimizer = optax.sgd(1, 0.9, accumulator_dtype=jnp.float32)
    step = gr.TrainStep(lambda variables, x: variables["params"]["w"].sum(), optimizer)
    gr.save_checkpoint(tmp_path, step.init({"params": {"w": jnp.full(3, 5, dtype)}}), 1)
    assert gr.restore_params(tmp_path, like={"w": jnp.zeros(3, dtype)})["w"].tolist() == [5] * 3
    if dtype == jnp.bfloat16:
        with pytest.raises(ValueError, match=r"bfloat16\[3\] in the checkpoint and float32"):
            gr.restore_params(tmp_path, like={"w": jnp.zeros(3)})


def test_the_trainable_part_is_not_read_from_the_momentum(tmp_path):
    rules = {"trained": optax.sgd(1, 0.9), "frozen": optax.set_to_zero()}
    optimizer = optax.multi_transform(rules, {"adapter": "trained", "base": "frozen"})
    step = gr.TrainStep(lambda params, x: params["adapter"].sum(), optimizer)
    gr.save_checkpoint(tmp_path, step.init({"adapter": jnp.full(3, 5.0), "base": jnp.ones(2)}), 1)
    with pytest.raises(ValueError, match=r"params\['base'\] is float32\[2\] in the checkpoint"):
        gr.restore_params(tmp_path, like={"adapter": jnp.zeros(3)})


def test_a_part_that_only_its_dtype_singles_out_is_named(tmp_path):
    state = {"model": {"w": jnp.ones(3, jnp.bfloat16)}, "momentum": {"w": jnp.full(3, 2.0)}}
    gr.save_checkpoint(tmp_path, state, 1)
    with pytest.warns(RuntimeWarning, match=r"Reading state\['momentum'\].*state\['model'\]"):
        assert gr.restore_params(tmp_path, like={"w": jnp.zeros(3)})["w"].tolist() == [2] * 3


def test_parameters_that_are_named_and_fit_come_before_an_average_nearer_the_root(tmp_path):
    state = {"model": {"params": {"w": jnp.ones(3)}}, "ema": {"w": jnp.zeros(3, jnp.bfloat16)}}
    gr.save_checkpoint(tmp_path, state, 1)
    assert gr.restore_params(tmp_path, like={"w": jnp.zeros(3)})["w"].tolist() == [1, 1, 1]


def test_a_steps_parameters_are_not_repeated_to_fit_a_longer_shape(tmp_path):
    step = gr.TrainStep(lambda params, x: params["w"].sum(), optax.sgd(1))
    gr.save_checkpoint(tmp_path, step.init({"w": jnp.ones(3)}), 1)
    with pytest.raises(ValueError, match=r"float32\[3\] in the checkpoint and float32\[8, 3\]"):
        gr.restore_params(tmp_path, like={"w": jnp.zeros((8, 3))})
