"""What rank 0 concludes from the ranks' accounts of their progress."""

import pytest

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
