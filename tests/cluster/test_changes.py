"""Each change that gr.init() makes to a process is documented, and can be turned off."""

import json
import platform
import re
from pathlib import Path

import jax
import pytest

from gradreduce.cluster._changes import ALL_CHANGES
from gradreduce.cluster._network import reserved_loopback_address

SCRIPT = Path(__file__).parent / "scripts" / "changes.py"
SOME = ["watchdog", "gpu_sharing", "proxy_bypass", "batch_scheduling", "no_source_locations"]
NOT_NEEDED = {"no_unsafe_cache"} if jax.__version_info__ >= (0, 12, 2) else set()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads Linux's and glibc's state")
@pytest.mark.parametrize(
    "disable",
    [
        "all",
        pytest.param(SOME, marks=pytest.mark.slow, id="some"),
        # Batch scheduling is set while Gloo is bound, so it can be seen only with the binding.
        pytest.param(
            sorted(ALL_CHANGES - {*SOME, "gloo_binding"}), marks=pytest.mark.slow, id="the others"
        ),
    ],
)
def test_init_makes_only_the_changes_that_are_not_disabled(fork, disable):
    with reserved_loopback_address() as nobody:
        env = {"http_proxy": f"http://{nobody}", "no_proxy": "127.0.0.1"}
        env["CUDA_VISIBLE_DEVICES"] = "0,1"
        results = [rank.wait() for rank in fork.ranks(SCRIPT, env=env, args=[json.dumps(disable)])]
    for result in results:
        assert result.status == 0, result
        report = json.loads(result.stdout.splitlines()[-1])
        if disable == "all":
            assert report == {"made": [], "variables_and_flags": []}
        else:
            assert set(report["made"]) == ALL_CHANGES - NOT_NEEDED - set(disable)


@pytest.mark.slow
def test_ranks_that_disable_different_changes_are_refused(fork):
    source = """
        import sys
        import gradreduce as gr
        gr.init(disable=["watchdog"] * int(sys.argv[2]))
    """
    result = fork.ranks(source)[0].wait()
    assert result.status == 1, result
    assert "rank 0 called gr.init(); rank 1 called gr.init(disable=['watchdog'])" in result.stderr


def test_the_manual_has_a_row_for_each_change():
    page = (Path(__file__).parents[2] / "docs" / "processes.md").read_text(encoding="utf-8")
    section = page.partition("## What `gr.init()` changes")[2].partition("\n## ")[0]
    assert set(re.findall(r'^\| `"(\w+)"`', section, re.MULTILINE)) == ALL_CHANGES
