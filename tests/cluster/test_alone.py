"""A process that runs alone, and input that is refused before any job is joined."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradreduce.cluster as gr


def test_init_does_nothing():
    limit = jax.config.jax_traceback_in_locations_limit
    gr.init()
    gr.init("127.0.0.1:1", 1, 0)
    gr.barrier()
    assert (gr.rank(), gr.size(), gr.local_rank()) == (0, 1, 0)
    assert not jax.distributed.is_initialized()
    assert jax.config.jax_traceback_in_locations_limit == limit


def test_collectives_return_what_they_were_given():
    tree = {"step": 3, "name": "a", "none": None, "w": jnp.ones(2), "key": jax.random.key(0)}
    assert gr.allgather_object({"a": 1}) == [{"a": 1}]
    assert gr.allgather_text("a", "text") == ["a"]
    assert gr.broadcast_object(tree) is tree
    assert all(value is tree[name] for name, value in gr.broadcast_parameters(tree).items())
    (array,) = gr.broadcast_arrays([jnp.arange(3)])
    assert type(array) is np.ndarray and array.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "call", [gr.broadcast_object, gr.broadcast_parameters, gr.broadcast_arrays]
)
@pytest.mark.parametrize("root", [1, -1, 0.0, "0"])
def test_the_root_must_be_a_rank(call, root):
    with pytest.raises(ValueError, match="root_rank must be a rank of this job, from 0 to 0"):
        call([], root)


def test_traced_parameters_are_refused():
    with pytest.raises(TypeError, match=r"traced value at tree\['w'\]"):
        jax.jit(gr.broadcast_parameters)({"w": 1.0})


def test_arrays_of_objects_are_refused():
    with pytest.raises(TypeError, match="Array 1 holds Python objects"):
        gr.broadcast_arrays([1.0, None])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"coordinator_address": "127.0.0.1:1"}, ValueError, "needs num_processes too"),
        ({"num_processes": 2}, ValueError, "needs process_id too"),
        ({"num_processes": 2, "process_id": 2}, ValueError, "below size=2, not 2"),
        ({"num_processes": "2", "process_id": 0}, TypeError, "must be integers"),
        ({"timeout": 0}, ValueError, "timeout must be a positive number of seconds"),
        ({"num_processes": 2, "process_id": 0}, RuntimeError, "came too late"),
    ],
)
def test_init_explains_bad_calls(arguments, error, message):
    jax.devices()
    with pytest.raises(error, match=message):
        gr.init(**arguments)


def test_a_launched_rank_that_forgot_init_does_not_train_alone(monkeypatch):
    monkeypatch.setenv("GRADREDUCE_SIZE", "4")
    with pytest.raises(RuntimeError, match=r"one of 4 processes.*gr\.init\(\)"):
        gr.size()
