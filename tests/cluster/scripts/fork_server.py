"""Imports gradreduce once, then forks a process for each request on stdin.

The process runs its script from this module's top level, so it ends as a program of its own would.
"""

import json
import os
import sys
import types
from pathlib import Path

import gradreduce.cli  # noqa: F401

monitors = []
for line in sys.stdin:
    if pid := os.fork():
        monitors.append(pid)
        continue
    request = json.loads(line)
    directory = Path(request["directory"])
    if pid := os.fork():
        (directory / "pid").write_text(f"{pid}\n")
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        (directory / "status").write_text(f"{status}\n")
        os._exit(0)
    os.setsid()
    for descriptor, path in enumerate([os.devnull, directory / "stdout", directory / "stderr"]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(Path(sys.argv[0]).read_text(), sys.argv[0], "exec"), vars(main))
    break
else:
    for pid in monitors:
        os.waitpid(pid, 0)
