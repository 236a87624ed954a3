"""Runs a rank's Python program, and tells gradreduce of the `SystemExit` that ends it.

Python 3.11 shows that exception only to a caller, so there the launcher runs this file as a script.
"""

import os
import re
import runpy
import shutil
import sys
import types


def wrapped(command: list[str]) -> list[str]:
    """`command` by way of this file, if it has this Python 3.11 run a script or a module."""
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
    sys.argv.pop(0)
    if not sys.flags.safe_path:
        folder = os.path.dirname(os.path.realpath(program))
        sys.path[0] = {"-c": "", "-m": os.getcwd()}.get(program, folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if program == "-m":
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    elif program == "-c":
        exec(sys.argv.pop(1), vars(main))
    else:
        main.__file__ = os.path.abspath(program)
        with open(program, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    try:
        _run(sys.argv[1])
    except SystemExit as error:
        if hook := getattr(sys.modules.get("gradreduce.cluster._exit"), "on_system_exit", None):
            hook(error.code)
        raise
