"""What rank 0 concludes from the ranks' accounts of their progress."""

import pytest

from gradreduce.cluster import _lockstep, _progress
from gradreduce.cluster._progress import END, Progress, diagnose, diagnose_standstill

STUCK = {"is_idle": True, "is_in_program": True}
FINISHED = Progress(calls=1, waits_in=END, is_idle=True)


@pytest.mark.parametrize(
    "ranks",
    [
        [Progress(steps=5, calls=3, waits_in="barrier()"), Progress(steps=5, calls=2)],
        [Progress(steps=5, calls=3, waits_in="barrier()"), Progress(steps=2, calls=2)],
        [Progress(steps=5, calls=3, waits_in="barrier()"), Progress(steps=6, calls=3)],
        [FINISHED, Progress(is_idle=True)],
        [FINISHED, Progress(**STUCK), Progress()],
        [Progress(calls=1, waits_in=END), Progress(**STUCK)],
        [Progress(**STUCK), Progress(**STUCK)],
    ],
    ids=["late", "behind", "released", "asleep", "one works", "still computing", "slow link"],
)
def test_a_job_that_can_go_on_is_left_alone(ranks):
    assert diagnose(ranks) is None and diagnose_standstill(ranks) is None


def test_ranks_that_are_stuck_on_different_known_shapes_are_named():
    ranks = [Progress(steps=9, batch=shape, **STUCK) for shape in ("(8,)", "(8,)", "(4,)")]
    assert str(diagnose_standstill(ranks)).startswith(
        "rank 2 has the batch (4,) at step 9, and rank 0 (8,). All ranks need"
    )


def seconds_to_find_a_deadlock(monkeypatch, cpu_seconds_in_tick):
    """Rank 0 has finished and rank 1 waits in a program. Both tick five times a second."""
    used = [0.0]
    monkeypatch.setattr(_lockstep.time, "process_time", lambda: used[0])
    monkeypatch.setattr(_lockstep.time, "thread_time", lambda: 0.0)
    ranks = [
        _lockstep.Lockstep(rank, 2, 600, lambda to, by=rank, **text: ranks[to].receive(by, text))
        for rank in range(2)
    ]
    own = [Progress(calls=1, waits_in=END), Progress()]
    monkeypatch.setattr(_progress, "is_in_program", iter([False, True] * 50).__next__)
    for tick in range(1, 50):
        used[0] += cpu_seconds_in_tick(tick)
        for rank in (1, 0):
            ranks[rank].runs_on_cpu = True
            monkeypatch.setattr(_progress, "own", own[rank])
            if ranks[rank].tick(tick / 5):
                return tick / 5
    return None


def test_a_burst_of_housekeeping_does_not_delay_finding_a_deadlock(monkeypatch):
    assert 2 <= seconds_to_find_a_deadlock(monkeypatch, lambda tick: 0.001) < 3
    assert 2 <= seconds_to_find_a_deadlock(monkeypatch, lambda tick: 0.02 * (tick == 10)) < 3
    assert seconds_to_find_a_deadlock(monkeypatch, lambda tick: 0.02) is None
