"""Object collectives, in real jobs."""

import json
import zlib
from pathlib import Path

import jobs
import numpy as np
import pytest

from gradreduce.cluster._network import reserved_loopback_address

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("objects")


@pytest.fixture(scope="module")
def case(scratch, module_fork):
    """Looks up what a case of scripts/objects.py gave on each of three ranks."""
    with reserved_loopback_address() as nobody:  # A proxy that is down must not matter.
        proxy = {"http_proxy": f"http://{nobody}", "no_proxy": ""}
        ranks = module_fork.ranks(SCRIPTS / "objects.py", 3, args=[scratch], env=proxy)
        results = [last_line(rank) for rank in ranks]
    return lambda name: [json.loads(result)[name] for result in results]


def last_line(rank):
    result = rank.wait(jobs.LIMIT_SECONDS)
    assert result.status == 0, result
    return result.stdout.splitlines()[-1]


def test_ranks_count_processes(case):
    assert case("place") == [[rank, 3, rank, rank, 3] for rank in range(3)]


def test_objects_may_differ_in_type(case):
    assert case("mixed_types") == [repr([None, {"a": (1, b"\n")}, "ééé"])] * 3
    assert case("text") == [["", "a\nb", "ü" * 40_000]] * 3


def test_a_closure_is_sent_from_inside_a_branch(case):
    assert case("closure_from_a_branch") == [42] * 3
    assert case("unpicklable_off_the_root") == ["fine"] * 3


def test_a_class_of_the_script_arrives_as_the_same_class(case):
    assert case("script_classes") == [[True, True, 42]] * 3


def test_objects_may_differ_in_size_and_compile_nothing(case):
    expected = [
        [zlib.crc32(np.random.default_rng(rank).bytes(n)) for rank, n in enumerate(lengths)]
        for lengths in [(0, 1, 2), (32750, 32768, 32769), (5, 9_000_001, 3_000_000)]
    ]
    assert case("sizes") == [expected] * 3
    assert case("compiled") == [[0, True]] * 3


def test_barrier_waits_for_the_last_rank(case):
    assert case("barrier_holds") == [True] * 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cannot_pickle", "rank 1 cannot pickle its data: TypeError"),
        ("root_cannot_pickle", "rank 2 cannot pickle its data: TypeError"),
        ("different_calls", "ranks 0, 1 called allgather_object(); rank 2 called barrier()"),
        ("different_roots", "rank 1 called broadcast_object(root_rank=1)"),
        ("different_names", "rank 0 called allgather_object(name='accuracy')"),
        ("different_secrets", "GRADREDUCE_SECRET differs"),
    ],
)
def test_every_rank_gets_the_error_and_can_carry_on(case, name, message):
    for outcome in case(name):
        assert outcome.startswith("RuntimeError") and message in outcome
    assert case("still_in_step") == [[0, 10, 20]] * 3


def test_an_object_that_cannot_be_loaded_names_its_sender(case):
    for outcome in case("cannot_unpickle")[1:]:
        assert "from rank 0 cannot be unpickled here: ModuleNotFoundError" in outcome


@pytest.mark.parametrize("name", ["altered_payload", "replayed_payload"])
def test_foreign_bytes_are_never_unpickled(case, scratch, name):
    for outcome in case(name)[::2]:
        assert "data from rank 1 failed authentication" in outcome
    assert not (scratch / "unpickled").exists()


def test_the_store_keeps_nothing_of_earlier_calls(case):
    for keys, stored_bytes in case("left_in_store"):
        assert 0 < keys <= 10 and stored_bytes < 1000


@pytest.mark.slow
def test_an_object_above_2_gib_arrives_whole(fork):
    script = """
        import numpy as np
        import gradreduce as gr
        gr.init()
        count = 2**28 + 1001
        got = gr.broadcast_object(np.arange(count) if gr.rank() == 1 else None, root_rank=1)
        starts = range(0, count, 2**20)
        print(got.nbytes, all(
            np.array_equal(got[i : i + 2**20], np.arange(i, min(i + 2**20, count))) for i in starts
        ))
    """
    assert list(map(last_line, fork.ranks(script))) == [f"{2**31 + 8008} True"] * 2


@pytest.mark.slow
def test_many_calls_leave_no_memory_behind(fork):
    script = """
        import resource
        import gradreduce as gr
        gr.init()

        def peak_kib_after(calls):
            for i in range(calls):
                assert gr.allgather_object((i, bytes(28_000 + i)))[1 - gr.rank()][0] == i
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        warm = peak_kib_after(300)
        print(peak_kib_after(700) - warm)
    """
    assert max(map(int, map(last_line, fork.ranks(script)))) < 4096  # 40 MB went through rank 0.
