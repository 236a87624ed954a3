"""Tells a rank that fails from one that has finished, and ends each in its own way."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

import jax

from gradreduce.cluster._failure import Failure
from gradreduce.cluster._job import Job
from gradreduce.cluster._lifeline import Lifeline


def install_exit_hooks(job: Job, lifeline: Lifeline) -> None:
    """Makes an uncaught exception or a non-zero `sys.exit` end the whole job at once."""
    pid = os.getpid()
    previous_hook = sys.excepthook
    exited_on_purpose = False

    def is_rank_process() -> bool:
        return os.getpid() == pid and not sys.flags.inspect and not hasattr(sys, "ps1")

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            previous_hook(kind, error, trace)
        finally:
            if is_rank_process() and threading.current_thread() is threading.main_thread():
                announce_exception(error)

    def announce_exception(error: BaseException) -> None:
        if isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error):
            time.sleep(0.2)  # If a rank's death caused this, let the lifeline name that rank.
        lifeline.announce(_failure_of(job.rank, error))

    def on_system_exit(code: object) -> None:
        nonlocal exited_on_purpose
        exited_on_purpose = True
        status = (code & 0xFF) if isinstance(code, int) else int(code is not None)
        if status and is_rank_process():
            reason = "" if isinstance(code, int) else f": {str(code)[:500]}"
            lifeline.announce(Failure(job.rank, f"exited with status {status}{reason}", status))

    def on_exit() -> None:
        if os.getpid() != pid:
            return
        # Python keeps the uncaught exception here even if the script has replaced our hook.
        uncaught = getattr(sys, "last_value", None)
        if uncaught is not None and not exited_on_purpose and is_rank_process():
            lifeline.announce(_failure_of(job.rank, uncaught))
        if lifeline.failure is None and jax.distributed.is_initialized():
            try:
                job.rounds.finish()
            except (Exception, KeyboardInterrupt) as error:
                print(f"gradreduce: {error}", file=sys.stderr)
                announce_exception(error)
        if lifeline.failure is not None:
            lifeline.end_process()
        lifeline.leave()

    sys.excepthook = on_exception
    _watch_system_exit(on_system_exit)
    atexit.register(on_exit)  # The last one registered runs first, so this precedes JAX's.


def _failure_of(rank: int, error: BaseException) -> Failure:
    summary = str(error).strip().partition("\n")[0][:500]
    cause = f"raised {type(error).__name__}" + (f": {summary}" if summary else "")
    return Failure(rank, cause, 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _watch_system_exit(callback: Callable[[object], None]) -> None:
    """Calls back with the code of the `SystemExit` that ends the program, and of no other.

    Python shows that code neither to `sys.excepthook` nor to `atexit`, and wrapping `sys.exit`
    would miss `raise SystemExit` and mistake an exit that the script catches.
    """

    def notify_if_outermost(code: object, depth: int) -> None:
        outermost = sys._getframe(depth).f_back is None
        if outermost and threading.current_thread() is threading.main_thread():
            callback(code)

    if sys.version_info >= (3, 12):

        def on_unwind(code: object, offset: int, error: BaseException) -> None:
            if isinstance(error, SystemExit):
                notify_if_outermost(error.code, depth=2)

        monitoring = sys.monitoring
        # 3 and 4 are the identifiers that Python sets aside for no other kind of tool.
        tool = next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)
        if tool is not None:
            monitoring.use_tool_id(tool, "gradreduce")
            monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
            monitoring.set_events(tool, monitoring.events.PY_UNWIND)
    else:
        # Python 3.11 has no such event, but as it exits it reads `code` with no frame running.
        slot = vars(SystemExit)["code"]

        def read_code(error: SystemExit) -> object:
            code = slot.__get__(error)
            notify_if_outermost(code, depth=1)
            return code

        (attributes,) = gc.get_referents(vars(SystemExit))
        attributes["code"] = property(read_code, slot.__set__, slot.__delete__)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
