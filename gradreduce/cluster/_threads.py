"""Threads whose work a failing rank finishes first, or else reports as lost."""

import sys
import threading


class AwaitedThread(threading.Thread):
    """Its name says what it does, as in "the background save of checkpoint 5".

    Python waits for any thread that is not a daemon. But a rank that fails ends without Python's
    shutdown, so it waits for these itself.
    """


def wait_for_threads() -> None:
    for thread in _running():
        print(f"gradreduce: waiting for {thread.name} before exiting.", file=sys.stderr, flush=True)
        thread.join()


def report_interrupted_threads() -> None:
    for thread in _running():
        print(f"gradreduce: {thread.name} was interrupted.", file=sys.stderr)


def _running() -> list[AwaitedThread]:
    return [thread for thread in threading.enumerate() if isinstance(thread, AwaitedThread)]
