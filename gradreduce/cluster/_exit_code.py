"""Learns the code of the `SystemExit` that ends the program.

Python shows that code neither to `sys.excepthook` nor to `atexit`. Recording calls of `sys.exit`
would miss `raise SystemExit` and would mistake an exit that the script catches.
"""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from gradreduce.cluster._detect import has_launcher


def _is_outermost(frame: FrameType) -> bool:
    return frame.f_back is None and threading.current_thread() is threading.main_thread()


if sys.version_info >= (3, 12):

    def watch_exit_code(callback: Callable[[object], None]) -> None:
        """Calls back when a `SystemExit` leaves the outermost frame."""

        def on_unwind(code: object, offset: int, error: BaseException) -> None:
            if isinstance(error, SystemExit) and _is_outermost(sys._getframe(1)):
                callback(error.code)

        monitoring = sys.monitoring
        # 3 and 4 are the identifiers that Python sets aside for no other kind of tool.
        tool = next((tool for tool in (4, 3) if monitoring.get_tool(tool) is None), None)
        if tool is not None:
            monitoring.use_tool_id(tool, "gradreduce")
            monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
            monitoring.set_events(tool, monitoring.events.PY_UNWIND)

else:
    _builtin_exit = sys.exit

    def watch_exit_code(callback: Callable[[object], None]) -> None:
        """Python 3.11 has no `sys.monitoring`, but as it exits it reads the exception's `code`."""
        slot = vars(SystemExit)["code"]

        def read_code(error: SystemExit) -> object:
            code = slot.__get__(error)
            if _is_outermost(sys._getframe()):
                callback(code)
            return code

        (attributes,) = gc.get_referents(vars(SystemExit))
        attributes["code"] = property(read_code, slot.__set__, slot.__delete__)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
        _replace_builtin_exit()

    def _exit(status: object = None, /) -> NoReturn:
        """Like the built-in `sys.exit`, which may end the program without making an exception."""
        try:
            _builtin_exit(status)  # type: ignore[arg-type]
        except SystemExit:
            raise  # Catching it has made the exception object.

    def _replace_builtin_exit() -> None:
        for module in (sys, sys.modules.get("__main__")):
            if getattr(module, "exit", None) is _builtin_exit:
                vars(module)["exit"] = _exit

    # `sys.exit(main())` looks `exit` up before `main` can call `gr.init()`.
    if has_launcher():
        _replace_builtin_exit()
