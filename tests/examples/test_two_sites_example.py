import re
import signal
import time
from pathlib import Path

import jobs
import pytest
import two_sites

SCRIPT = Path(__file__).parents[2] / "examples" / "two_sites.py"


@pytest.mark.slow
def test_two_processes_stop_between_rounds_and_one_goes_on(tmp_path, capsys):
    arguments = ["--checkpoints", str(tmp_path)]
    with jobs.start(SCRIPT, 2, 1, args=[*arguments, "--steps", 1000]) as job:
        # The bar moves on once the first round has ended, and signals are caught from then on.
        while not re.search(r"\b[1-9]\d+/1000", (so_far := job.so_far()).stderr):
            assert so_far.status is None, so_far
            time.sleep(0.05)
        job.popen.send_signal(signal.SIGUSR1)
        stopped = job.wait()
    assert stopped.status == 0, stopped
    done = int(re.search(r"Stopped after step (\d+)", stopped.stdout)[1])
    assert done % 8 == 0 and "Sites: 2" in stopped.stdout

    two_sites.main([*arguments, "--steps", str(done + 60)])
    output, progress = capsys.readouterr()
    assert f"Resuming from step {done}." in output and "Training: 100%" in progress
    before, after = map(float, re.search(r"SSIM went from (\S+) to (\d\.\d+)", output).groups())
    assert after > before + 0.02
