"""Calls gr.init(disable=...) with the JSON in argv[1], and prints which changes it then sees."""

import atexit
import ctypes
import json
import os
import signal
import sys
import threading

import jax
import numpy as np
from jax._src import distributed
from jaxlib import _jax

import gradreduce as gr

seen = {}
make_client, make_gloo = _jax.get_distributed_runtime_client, _jax.make_gloo_tcp_collectives


def observed_client(*args, **options):
    seen["uncompressed_store"] = not options["use_compression"]
    seen["heartbeat_timeout"] = options["heartbeat_timeout"]
    return make_client(*args, **options)


def observed_gloo(distributed_client, hostname=None):
    seen["gloo_binding"] = hostname is not None
    seen["batch_scheduling"] = os.sched_getscheduler(0) == os.SCHED_BATCH
    return make_gloo(distributed_client, hostname="127.0.0.1")  # Tests stay on loopback.


def keeps_freed_memory():
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    # A large block comes from the heap, below the program break, unless malloc maps it by itself.
    return libc.malloc(2**28) < libc.sbrk(0)


def catches_sigterm():
    with open("/proc/self/status") as status:
        mask = next(line.split()[1] for line in status if line.startswith("SigCgt"))
    return bool(int(mask, 16) >> (signal.SIGTERM - 1) & 1)


def recording_register(function):
    exit_handlers.append(function.__module__)
    return register(function)


_jax.get_distributed_runtime_client = observed_client
_jax.make_gloo_tcp_collectives = observed_gloo
exit_handlers, register, atexit.register = [], atexit.register, recording_register
environment, options, hook = dict(os.environ), dict(jax.config.values), sys.excepthook

for _ in range(2):
    gr.init(disable=json.loads(sys.argv[1]))

variables = {name for name, value in os.environ.items() if environment.get(name) != value}
flags = {name for name, value in jax.config.values.items() if options.get(name, value) != value}
service = distributed.global_state.preemption_sync_manager
# Each change has one or more signs, which must all be there or all be missing.
signs = {
    "watchdog": [
        any(thread.name == "gradreduce-watchdog" for thread in threading.enumerate()),
        sys.excepthook is not hook,
        any(module.startswith("gradreduce") for module in exit_handlers),
        seen.pop("heartbeat_timeout") != 100,
    ],
    "sigterm": [not catches_sigterm(), type(service).__module__.startswith("gradreduce")],
    "gpu_sharing": ["jax_cuda_visible_devices" in flags, "jax_rocm_visible_devices" in flags],
    "child_marker": ["GRADREDUCE_PARENT" in variables],
    "proxy_bypass": ["no_grpc_proxy" in variables],
    "collective_timeout": ["XLA_FLAGS" in variables],
    "no_source_locations": ["jax_traceback_in_locations_limit" in flags],
    "no_unsafe_cache": ["jax_enable_compilation_cache" in flags],
    "allocator": [keeps_freed_memory()],
    **{name: [is_made] for name, is_made in seen.items()},
}
assert all(len(set(found)) == 1 for found in signs.values()), signs
assert list(gr.together(range(1 + gr.rank()))) == [0] and gr.local_size() == 2
assert jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(1)).item() == 2
made = [name for name, found in signs.items() if found[0]]
print(json.dumps({"made": made, "variables_and_flags": sorted(variables | flags)}))
