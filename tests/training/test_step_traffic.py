"""`TrainStep.traffic` against counts by hand. Real jobs compare it with the kernel's counters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from replicas import cases, devices, mesh_of

import gradreduce as gr
from gradreduce.training._hlo import find_collectives
from gradreduce.training._traffic import count_traffic

SITES = Mesh(np.reshape(devices(8), (2, 4)), ("site", "chip"))
WEIGHTS = np.ones((3, 64, 64), np.float32)
MODEL, BATCH = WEIGHTS.nbytes, np.ones((512, 64), np.float32)
SGD = optax.sgd(0.1, 0.5)


def loss(weights, x):
    return jnp.mean(jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, weights)[0])


def traffic(optimizer=SGD, weights=WEIGHTS, mesh=None, shard_optimizer=False, **options):
    mesh = mesh or mesh_of(4)
    reducer = gr.DistributedGradReducer(mesh.axis_names, **options)
    step = gr.TrainStep(loss, optimizer, reducer, mesh=mesh, shard_optimizer=shard_optimizer)
    state = step.init(weights)
    report = step.traffic(state, BATCH)
    assert not state.step.is_deleted()
    return report


# A ring of four sends 3/4 of the model to scatter it or to gather it, and twice that to sum it.
@pytest.mark.parametrize(
    ("options", "models"),
    cases(
        ({}, 1.5),
        ({"compression": "bf16", "warmup_steps": 5}, 0.75),
        ({"accumulation_steps": 3}, 0.5),
        ({"shard_optimizer": True, "compression": "bf16"}, 0.375 + 0.75),
        ({"shard_optimizer": True, "accumulation_steps": 3}, 0.5),
        ({"optimizer": gr.LocalSteps(SGD, 4), "accumulation_steps": 2}, 1.5 / 8),
        quick=[({"accumulation_steps": 3}, 0.5)],
    ),
)
def test_it_averages_over_windows_and_rounds_and_counts_gathered_parameters(options, models):
    report = traffic(**options)
    assert report.bytes_per_step == pytest.approx(models * MODEL, rel=0.01)
    assert report.by_axis == {"data": report.bytes_per_step}


def test_local_steps_cross_between_sites_only_once_a_round():
    report = traffic(gr.LocalSteps(SGD, 10, over="site"), mesh=SITES)
    # Each device sums a quarter of the change with its partner, and the site gathers the result.
    assert report.by_axis["site"] == pytest.approx(MODEL / 4 / 10, rel=0.01)
    assert report.by_axis["chip"] == pytest.approx(MODEL * (1.5 + 0.75 / 10), rel=0.01)
    assert 0 < report.rounds_by_axis["site"] <= 0.5 and report.rounds_per_step > 1
    lines = [line.split() for line in str(report).splitlines()]
    assert lines[1][:2] == ["'chip'", "all-reduce"]
    assert lines[-1][:2] == ["total", f"{report.bytes_per_step:,}"]
    assert "<td>all-reduce</td>" in report._repr_html_()


@pytest.mark.slow
def test_fsdp_gathers_each_layer_for_both_passes():
    weights = jax.device_put(WEIGHTS, NamedSharding(mesh_of(4), P(None, "data")))
    report = traffic(weights=weights, compression="bf16")
    assert report.bytes_per_step == pytest.approx(MODEL * (2 * 0.75 + 0.375), rel=0.01)
    assert report.rounds_per_step >= 3 * 3


@pytest.mark.slow
def test_one_device_sends_nothing_and_a_line_search_is_flagged():
    report = traffic(mesh=mesh_of(1))
    assert (report.bytes_per_step, report.by_axis, report.rounds_per_step) == (0, {"data": 0}, 0)
    search = optax.chain(optax.sgd(1), optax.scale_by_backtracking_linesearch(5))
    with pytest.warns(UserWarning, match="counts one turn"):
        traffic(search)


@pytest.mark.slow
def test_a_program_without_its_scopes_is_refused(monkeypatch):
    """Without full tracebacks, JAX 0.10 lists the scopes apart from the operations."""
    as_text = jax.stages.Compiled.as_text
    monkeypatch.setattr(
        jax.stages.Compiled, "as_text", lambda x: as_text(x).replace("_ends/", '_ends"')
    )
    with pytest.raises(RuntimeError, match="lost the named scopes"):
        traffic(accumulation_steps=3)


def program(*instructions):
    lines = ["%x = bf16[8,10]{1,0:T(8,128)(2,1)} parameter(0)", *instructions]
    return "HloModule m\n\nENTRY %main (x: bf16[8,10]) -> f32[] {\n  " + "\n  ".join(lines) + "\n}"


@pytest.mark.parametrize(
    ("written", "groups"),
    [
        ("{}", [[0, 1, 2, 3, 4, 5, 6, 7]]),
        ("{{0,2,4,6},{1,3,5,7}}", [[0, 2, 4, 6], [1, 3, 5, 7]]),
        ("[4,2]<=[2,4]T(1,0)", [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("mesh['a'=2,'b'=4] {'b','a'}", [[0, 4, 1, 5, 2, 6, 3, 7]]),
        ("mesh['a'=2,'b'=4] {'b':(1)2}", [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("mesh['a'=2,'b'=4], device_ids=(7,6,5,4,3,2,1,0) {'b'}", [[7, 6, 5, 4], [3, 2, 1, 0]]),
    ],
)
def test_every_notation_for_groups_is_read(written, groups):
    line = f"ROOT %y = bf16[8,10]{{1,0}} all-reduce(%x), replica_groups={written}, to_apply=%add"
    assert find_collectives(program(line), 8, {}) == [("all-reduce", 160, groups, 1, False)]


def test_an_accelerators_asynchronous_collectives_count_once():
    text = program(
        "%s = (bf16[8,10], bf16[16,10]) all-gather-start(%x), replica_groups=[4,2]<=[2,4]T(1,0)",
        "%d = bf16[16,10]{1,0} all-gather-done(%s)",
        "%p = bf16[16,10]{1,0} collective-permute(%d), source_target_pairs={{0,1},{2,2}}",
        "%a = ((bf16[8,10]), bf16[2,10]) async-start(%x), calls=%scatter",
        "%b = bf16[2,10] async-done(%a), calls=%scatter",
    )
    text += (
        "\n\n%scatter (z: bf16[8,10]) -> bf16[2,10] {\n  %z = bf16[8,10] parameter(0)\n"
        "  ROOT %r = bf16[2,10] reduce-scatter(%z), replica_groups=[2,4]<=[8]\n}"
    )
    report = count_traffic(find_collectives(text, 8, {}), SITES, ())
    assert (report.by_axis, report.rounds_per_step) == ({"site": 160, "chip": 320 / 8 + 120}, 3)


def test_an_unknown_notation_is_refused():
    with pytest.raises(NotImplementedError, match=r"reducer\.traffic"):
        find_collectives(program("%y = f32[] all-reduce(%x), replica_groups=new"), 8, {})
