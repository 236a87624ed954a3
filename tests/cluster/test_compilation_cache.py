"""A job that is started again with JAX's compilation cache gets the same sums."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import gradreduce as gr
from gradreduce.core import compilation_cache, jax_private

SCRIPT = Path(__file__).parent / "scripts" / "cached_collectives.py"
IS_CACHE_SAFE = jax.__version_info__ >= (0, 12, 2)
WARNING = "gradreduce has turned off JAX's compilation cache"


@pytest.mark.slow
@pytest.mark.parametrize("start", ["gr.init", "jax"])
def test_a_restarted_job_loads_its_programs_only_where_that_is_safe(fork, tmp_path, start):
    for is_restart in (False, True):
        for rank in fork.ranks(SCRIPT, args=[tmp_path, start]):
            result = rank.wait()
            assert result.status == 0, result
            report = json.loads(result.stdout.splitlines()[-1])
            assert report["sums"] == [[4], [200]], result
            assert result.stderr.count(WARNING) == (not IS_CACHE_SAFE), result
            assert report["is_loaded"] == (is_restart and IS_CACHE_SAFE), result


@pytest.mark.slow
@pytest.mark.skipif(IS_CACHE_SAFE, reason="gradreduce leaves the cache alone")
def test_a_cache_that_is_still_open_with_its_option_off_is_closed(fork, tmp_path):
    for _ in range(2):
        for rank in fork.ranks(SCRIPT, args=[tmp_path, "jax, turning the cache off too late"]):
            result = rank.wait()
            assert result.status == 0 and WARNING not in result.stderr, result
            report = json.loads(result.stdout.splitlines()[-1])
            assert report == {"sums": [[4], [200]], "is_loaded": False}, result


@pytest.mark.filterwarnings(f"ignore:{WARNING}")
@pytest.mark.parametrize(
    ("processes", "platform", "stays_on"),
    [(2, "cpu", False), (1, "cpu", True), (2, "gpu", True), (2, "tpu", True)],
)
def test_only_jobs_of_several_cpu_processes_lose_the_cache(
    monkeypatch, processes, platform, stays_on
):
    monkeypatch.setattr(compilation_cache, "_CPU_JOBS_CAN_USE_CACHE", False)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax_private, "process_id_and_count", lambda: (0, processes))
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    before = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    try:
        jax.eval_shape(jax.vmap(gr.DistributedGradReducer(), axis_name="data"), jnp.ones(2))
        assert jax.config.jax_enable_compilation_cache == stays_on
    finally:
        jax.config.update("jax_enable_compilation_cache", before)
        reset_cache()
