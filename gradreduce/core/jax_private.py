"""Every use of private JAX API in gradreduce."""

import contextlib
import datetime
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import jax
from jax._src import cloud_tpu_init, compiler, distributed, xla_bridge
from jax._src.interpreters.batching import BatchTracer
from jax._src.interpreters.partial_eval import DynamicJaxprTracer
from jaxlib import _jax


def process_id_and_count() -> tuple[int, int]:
    """Like `jax.process_index` and `jax.process_count`, but starts no backend."""
    return distributed.global_state.process_id, distributed.global_state.num_processes


def coordinator_address() -> str:
    """The "host:port" that `jax.distributed.initialize` was given or found."""
    return str(distributed.global_state.coordinator_address)


def will_run_on_tpu() -> bool:
    """Whether this machine has TPU chips and JAX may use them. It starts no backend."""
    platforms = jax.config.values["jax_platforms"] or "tpu"
    return cloud_tpu_init.running_in_cloud_tpu_vm and platforms.startswith("tpu")


def backend_has_started() -> bool:
    """Whether a device has been used, after which a process can no longer join a job."""
    return xla_bridge.backends_are_initialized()


@contextlib.contextmanager
def uncompressed_store() -> Iterator[None]:
    """Keeps `jax.distributed.initialize` from turning on gzip, which is slow on array data."""
    make_client = _jax.get_distributed_runtime_client

    def make_uncompressed_client(*args: Any, **options: Any) -> Any:
        return make_client(*args, **{**options, "use_compression": False})

    _jax.get_distributed_runtime_client = make_uncompressed_client
    try:
        yield
    finally:
        _jax.get_distributed_runtime_client = make_client


def bind_gloo(interface: str | None, address: str | None, around: Callable[[], Any]) -> None:
    """Makes CPU collectives listen on `interface`, or else on `address`.

    Call it between `jax.distributed.initialize` and the first use of a device. Gloo starts its
    threads inside the context `around()`.
    """
    if jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
        return
    where = {"interface": interface} if interface else {"hostname": address}

    def make_backend() -> Any:
        with around():
            collectives = _jax.make_gloo_tcp_collectives(_client(), **where)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", make_backend, priority=0, fail_quietly=False)


def cache_compilations_on_every_rank() -> None:
    """Lets this process write to the compilation cache, which JAX leaves to process 0.

    That serves accelerators. On the CPU each process has keys of its own, and would never hit.
    """
    write = compiler._cache_write
    as_first = SimpleNamespace(global_state=SimpleNamespace(process_id=0))
    scope = {**write.__globals__, "distributed": as_first}
    compiler._cache_write = FunctionType(write.__code__, scope, argdefs=write.__defaults__)


def _client() -> Any:
    # Looked up on each use: a reference held here would outlive `jax.distributed.shutdown`.
    client = distributed.global_state.client
    if client is None:
        raise RuntimeError("This process has left its job: jax.distributed.shutdown() was called.")
    return client


def store_put(key: str, value: bytes) -> None:
    """Writes a new key to the key-value store that rank 0 serves."""
    _client().key_value_set_bytes(key, value)


def store_increment(key: str) -> int:
    """Adds one to a counter, atomically, and returns its new value."""
    return int(_client().key_value_increment(key, 1))


def store_wait(key: str, seconds: float) -> bool:
    """Waits for a key and returns whether it came."""
    try:
        _client().blocking_key_value_get_bytes(key, max(1, round(seconds * 1000)))
    except jax.errors.JaxRuntimeError as error:
        if "DEADLINE_EXCEEDED" in str(error):
            return False
        raise
    return True


def store_list(directory: str) -> dict[str, bytes]:
    """The values in a directory, by the last part of their keys."""
    entries = _client().key_value_dir_get_bytes(directory)
    return {key.rpartition("/")[2]: value for key, value in entries}


def store_delete(directory: str) -> None:
    """Deletes a directory with everything in it."""
    _client().key_value_delete(directory)


def intercept_preemption_queries(has_notice: Callable[[], bool]) -> None:
    """Calls `has_notice` whenever JAX's pre-emption service is asked, and passes a notice on."""
    service = distributed.global_state.preemption_sync_manager
    if service is not None:
        distributed.global_state.preemption_sync_manager = _Intercepted(service, has_notice)


class _Intercepted:
    def __init__(self, service: Any, has_notice: Callable[[], bool]) -> None:
        self._service, self._has_notice, self._has_told = service, has_notice, False
        self.shutdown = service.shutdown

    def reached_sync_point(self, step: int) -> bool:
        if self._has_notice() and not self._has_told:
            self._has_told = True
            # What the service's own signal handler writes: the time at which the process will die.
            now = datetime.datetime.now(datetime.UTC).isoformat()
            _client().key_value_set("RECEIVED_PREEMPTION_NOTICE", now, allow_overwrite=True)
        return bool(self._service.reached_sync_point(step))


def is_jitted(function: object) -> bool:
    """Whether `function` came from `jax.jit`."""
    return isinstance(function, _jax.PjitFunction)


def runs_a_program(frame: FrameType) -> bool:
    """Whether a thread whose innermost frame is `frame` is in a compiled program."""
    modules = ("jax._src.pmap", "jax._src.interpreters.pxla", "jax._src.stages")
    return frame.f_globals.get("__name__") in (*modules, "jax.experimental.multihost_utils")


def is_in_host_callback() -> bool:
    """Whether a compiled program has called back into Python, on any thread."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    modules = {frame.f_globals.get("__name__") for stack in stacks for frame, _ in stack}
    return bool(modules & {"jax._src.callback", "jax._src.debugging"})


def traced_origin(x: Any) -> tuple[Any, Any]:
    """The variable that `x` is in the program being traced, and what lists its equations.

    Both are None where nothing is being traced.
    """
    while isinstance(x, BatchTracer):
        x = x.val
    if not isinstance(x, DynamicJaxprTracer):
        return None, None
    return x.val, x._trace.frame.get_eqns
