"""Runs a save in a thread of its own, and makes sure that its failure is never lost."""

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable

import jax

from gradreduce.cluster import AwaitedThread, report_interrupted_threads


class BackgroundSave:
    """A save under way, which `gr.save_checkpoint(..., wait=False)` returns."""

    def __init__(self, name: str, write: Callable[[], None]) -> None:
        self._name = name
        self._ended = threading.Event()
        self._error: BaseException | None = None
        _unreported.append(self)
        # Python waits for a thread that is not a daemon before it runs any exit handler, and so
        # before this rank leaves its job. One that starts in an exit handler would be cut off.
        thread = AwaitedThread(
            target=self._run, args=(write,), name=f"the background save of {name}", daemon=False
        )
        if threading.main_thread().is_alive():
            with contextlib.suppress(RuntimeError):  # The system has no thread to give.
                thread.start()
                return
        self._run(write)

    def wait(self) -> None:
        """Returns once the checkpoint is whole, or raises the error that the save met.

        Any rank may call it, any number of times, whether or not the others do.

        >>> import tempfile
        >>> run = tempfile.TemporaryDirectory()
        >>> gr.save_checkpoint(run.name, {"w": jnp.ones(3)}, 1, wait=False).wait()
        """
        self._ended.wait()
        with contextlib.suppress(ValueError):
            _unreported.remove(self)
        if self._error is not None:
            raise self._error

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except BaseException as error:
            error.add_note(f"This error ended the background save of {self._name}.")
            self._error = error
            # The script may not ask for hours, or may fail for another reason before it does.
            print(
                f"gradreduce: the background save of {self._name} failed: {error}", file=sys.stderr
            )
        finally:
            self._ended.set()


# The saves whose outcome the program has not been told yet.
_unreported: list[BackgroundSave] = []


def wait_before_saving() -> None:
    """Waits for any save under way, and raises its error unless `wait` already has."""
    for save in list(_unreported):
        try:
            save.wait()
        except Exception as error:
            error.add_note("The save that raises it has written nothing either. Call it again.")
            raise


def wait_before_reading() -> None:
    """Waits for any save under way, since it changes which checkpoints there are.

    Its error is left for `wait` or the next save, because one rank may be reading alone.
    """
    for save in list(_unreported):
        save._ended.wait()
        if save._error is not None:
            message = f"The background save of {save._name} has failed: {save._error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)


# Handlers run in reverse order. So this one, registered on import, follows the script's own and the
# one in which the rank leaves its job, and comes before JAX's.
@atexit.register
def _fail_if_a_save_was_lost() -> None:
    # A save has not ended by now only if Ctrl-C interrupted Python's wait for its thread.
    lost = [save for save in _unreported if save._error is not None or not save._ended.is_set()]
    if not lost:
        return
    try:
        for save in lost:
            if save._error is not None:
                traceback.print_exception(save._error)
        report_interrupted_threads()
        logging.shutdown()
        # Python would have flushed the script's open files later in its shutdown.
        for file in (x for x in gc.get_objects() if issubclass(type(x), io.IOBase)):
            with contextlib.suppress(Exception):
                file.flush()
        jax.distributed.shutdown()  # Otherwise the other ranks would take this exit for a crash.
    finally:
        os._exit(1)  # An exit handler has no other way to set the status.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unreported.clear)  # A child has none of the threads.
