"""Runs a rank's Python program, and tells gradreduce of the `SystemExit` that ends it.

Python 3.11 shows that exception only to a caller, so there the launcher runs this file as a script.
"""

import builtins
import os
import pkgutil
import re
import runpy
import sys
import types
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader


def wrapped(command: list[str]) -> list[str]:
    """`command` by way of this file, if it has this Python 3.11 run a script or a module."""
    import shutil  # Imported by a rank, it would hide a program's own module such as fnmatch.

    python = os.path.realpath(shutil.which(command[0]) or command[0])
    if sys.version_info >= (3, 12) or python != os.path.realpath(sys.executable):
        return command
    at = 1
    while at < len(command) and re.fullmatch(r"-[bBEIOPqsuv]+|-[WX].*", command[at]):
        at += 2 if command[at] in ("-W", "-X") else 1
    program = "".join(command[at : at + 1])
    is_known = os.path.isfile(program) or (program in ("-c", "-m") and command[at + 1 :])
    return [*command[:at], __file__, *command[at:]] if is_known else command


def _run(program: str) -> None:
    """Sets `__main__` and `sys.path` up as Python itself would for `program`, and runs it."""
    sys.argv.pop(0)
    path, main = os.path.abspath(program), types.ModuleType("__main__")
    vars(main).update(__annotations__={}, __builtins__=builtins, __loader__=BuiltinImporter)
    sys.modules["__main__"] = main
    if not sys.flags.safe_path:
        folder = os.path.dirname(os.path.realpath(program))
        sys.path[0] = {"-c": "", "-m": os.getcwd()}.get(program, folder)
    # The interpreter calls this too. Unlike runpy's public functions, it keeps our `__main__`.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if program == "-m":
        run_module(sys.argv.pop(1))
    elif program == "-c":
        exec(sys.argv.pop(1), vars(main))
    elif pkgutil.get_importer(path) is not None:  # a zip archive
        sys.path[: 0 if sys.flags.safe_path else 1] = [path]
        run_module("__main__", alter_argv=False)
    else:
        with open(path, "rb") as file:
            compiled = pkgutil.read_code(file)
            file.seek(0)
            code = compiled or compile(file.read(), path, "exec")
        loader = (SourcelessFileLoader if compiled else SourceFileLoader)("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(code, vars(main))


if __name__ == "__main__":
    try:
        _run(sys.argv[1])
    except SystemExit as error:
        if hook := getattr(sys.modules.get("gradreduce.cluster._exit"), "on_system_exit", None):
            hook(error.code)
        raise
