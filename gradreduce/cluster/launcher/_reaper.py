"""Leaves no process of a job behind, even if the launcher is killed.

The launcher runs this file as a script, so it imports only the standard library. It reads
"+group" and "-group" lines. When its input closes, which the launcher's death also causes, it
kills those process groups and every process that inherited the job's mark.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path


def marked_processes(mark: bytes) -> list[int]:
    """Processes with `mark` in their environment. This finds those that left their group."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            ours = process.stat().st_uid == os.getuid()
            if ours and mark in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found


def main(variable: str, directory: str) -> None:
    """Waits for the launcher to finish or die, then cleans up."""
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + 2
    mark = os.fsencode(f"{variable}={directory}")
    while time.monotonic() < deadline and (survivors := marked_processes(mark)):
        for pid in survivors:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
