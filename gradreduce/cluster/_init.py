"""Joins a job, with JAX set up so that no fault can hang it."""

import math
import os
import socket

import jax
import numpy as np

from gradreduce.cluster import _detect, _network, _resources, _roll_call, _variables
from gradreduce.cluster._cpu_tuning import (
    keep_freed_memory,
    new_threads_do_not_preempt,
    will_run_on_cpu,
)
from gradreduce.cluster._exit import install_exit_hooks
from gradreduce.cluster._job import Job, joined_job
from gradreduce.cluster._lifeline import Lifeline
from gradreduce.cluster._objects import allgather_text
from gradreduce.core import jax_private

_COLLECTIVE_TIMEOUT_FLAG = "--xla_cpu_collective_timeout_seconds"


def init(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    interface: str | None = None,
    timeout: float | None = None,
) -> None:
    """Joins the job that the arguments, `gradreduce run`, Open MPI or Slurm describe.

    Call it before the first use of a JAX device. It does nothing in a process that runs alone,
    or when called again. From here on, a rank that fails ends the whole job.

    Args:
        coordinator_address: "host:port" of rank 0.
        num_processes: The number of processes on all machines together.
        process_id: This process's rank.
        interface: The network interface for collectives between CPU devices. The default is
            `GLOO_SOCKET_IFNAME`, or else the one that leads to rank 0.
        timeout: How many seconds a rank waits for another, at the start, in a collective or at
            the end. The default is `GRADREDUCE_TIMEOUT`, or else 600.
    """
    timeout = _variables.timeout_seconds(timeout)
    job = joined_job()
    if job is not None:
        if job.size > 1 and not job.is_watched:
            _adopt(job, interface, timeout)
        return
    place = _detect.find_place(coordinator_address, num_processes, process_id)
    if place.size == 1:
        return
    if jax_private.backend_has_started():
        raise RuntimeError(
            "gr.init() came too late: JAX has already started its devices. Call it before "
            "jax.devices() and before making any array, at import time too."
        )
    interface = _choose_interface(interface)
    if will_run_on_cpu():
        keep_freed_memory()
    with _detect.meeting_point(place, coordinator_address, timeout) as (address, secret):
        host, port = _network.split_address(address)
        attendance = _roll_call.attend(host, port, place.rank, place.size, timeout)
        lifeline = Lifeline(place.rank, attendance.links, timeout)
        local_rank = attendance.local_rank if place.local_rank is None else place.local_rank
        _configure_jax(timeout)
        _start_jax(
            host, port, place, _resources.gpu_share(local_rank, attendance.local_size), timeout
        )
    job = joined_job()
    assert job is not None
    job.local_rank, job.own_secret = local_rank, secret
    _watch(job, lifeline, timeout)
    jax_private.bind_gloo(
        interface=interface, address=attendance.address, around=new_threads_do_not_preempt
    )
    _connect_cpu_devices()


def _adopt(job: Job, interface: str | None, timeout: float) -> None:
    """Does what still can be done after the script's own `jax.distributed.initialize`."""
    interface = _choose_interface(interface)
    if interface and jax_private.backend_has_started():
        raise RuntimeError(
            f"It is too late to choose the interface {interface!r}: JAX has already started its "
            "devices. Call gr.init() right after jax.distributed.initialize()."
        )
    _configure_jax(timeout)
    _watch(job, Lifeline(job.rank, {}, timeout), timeout)
    machines = allgather_text(socket.gethostname(), "gr.init()")
    job.local_rank = machines[: job.rank].count(machines[job.rank])
    if interface:
        jax_private.bind_gloo(interface=interface, address="", around=new_threads_do_not_preempt)
    _connect_cpu_devices()


def _choose_interface(interface: str | None) -> str | None:
    # PyTorch allows a list in this variable; JAX's Gloo takes one interface.
    interface = interface or os.environ.get(_variables.INTERFACE, "").partition(",")[0]
    if interface:
        _network.check_interface(interface)
    return interface or None


def _configure_jax(timeout: float) -> None:
    # Source locations are compiled into programs, and ranks whose programs differ can deadlock.
    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)
    # The preemption service swallows SIGTERM.
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        jax.config.update("jax_enable_preemption_service", False)
    flags = os.environ.get("XLA_FLAGS", "")
    # A value that is no flag names a file of flags, to which nothing can be appended.
    if _COLLECTIVE_TIMEOUT_FLAG not in flags and flags.strip()[:1] in ("", "-"):
        # A little later than our own timeouts, whose errors name the rank.
        seconds = math.ceil(timeout) + 2
        os.environ["XLA_FLAGS"] = f"{flags} {_COLLECTIVE_TIMEOUT_FLAG}={seconds}".strip()


def _start_jax(
    host: str, port: int, place: _detect.Place, gpus: list[int] | None, timeout: float
) -> None:
    backstop = math.ceil(timeout) + 10  # The lifeline acts first.
    _bypass_proxy(host)
    with jax_private.uncompressed_store():
        jax.distributed.initialize(
            _network.join_address(host, port),
            place.size,
            place.rank,
            local_device_ids=gpus,
            cluster_detection_method="deactivate",
            initialization_timeout=backstop,
            heartbeat_timeout_seconds=backstop,
            shutdown_timeout_seconds=backstop,
            coordinator_bind_address=_network.join_address(_roll_call.listening_host(host), port),
        )


def _bypass_proxy(host: str) -> None:
    """The roll call reached rank 0 directly, so keep gRPC from trying through a proxy."""
    if any(name in os.environ for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = f"{exempt},{host}" if exempt else host  # noqa: SIM112


def _watch(job: Job, lifeline: Lifeline, timeout: float) -> None:
    job.rounds.timeout = timeout
    job.is_watched = True
    install_exit_hooks(job, lifeline)


def _connect_cpu_devices() -> None:
    """Gloo connects at the first collective and waits only 30 s, so run one while all are here."""
    if jax.default_backend() == "cpu":
        ones = np.ones(jax.local_device_count(), np.float32)
        jax.pmap(lambda x: jax.lax.psum(x, "devices"), "devices")(ones).block_until_ready()
