"""A job that is started again with JAX's compilation cache gets the same sums."""

import json
from pathlib import Path

import jax
import pytest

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
