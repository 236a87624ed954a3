"""Joins a job, with JAX set up so that no fault can hang it."""

import math
import os
import socket

import jax

from gradreduce.cluster import _detect, _devices, _network, _roll_call, _variables
from gradreduce.cluster._exit import install_exit_hooks
from gradreduce.cluster._job import Job, current_job, joined_job, local_rank
from gradreduce.cluster._lifeline import Lifeline
from gradreduce.cluster._objects import allgather_text
from gradreduce.core import jax_private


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
    if job is None:
        place = _detect.find_place(coordinator_address, num_processes, process_id)
        if place.size > 1:
            _join(place, coordinator_address, interface, timeout)
    elif job.size > 1 and job.lifeline is None:  # The script called jax.distributed.initialize.
        interface = _choose_interface(interface)
        if interface and jax_private.backend_has_started():
            raise RuntimeError(
                f"It is too late to choose the interface {interface!r}: JAX has already started "
                "its devices. Call gr.init() right after jax.distributed.initialize()."
            )
        _watch(job, Lifeline(job.rank, {}, timeout))
        _devices.start(interface, None, timeout)


def _join(place: _detect.Place, address: str | None, interface: str | None, timeout: float) -> None:
    if jax_private.backend_has_started():
        raise RuntimeError(
            "gr.init() came too late: JAX has already started its devices. Call it before "
            "jax.devices() and before making any array, at import time too."
        )
    interface = _choose_interface(interface)
    if _devices.will_run_on_cpu():
        _devices.keep_freed_memory()
    with _detect.meeting_point(place, address, timeout) as (address, secret):
        host, port = _network.split_address(address)
        links, own_address = _roll_call.attend(host, port, place.rank, place.size, timeout)
        lifeline = Lifeline(place.rank, links, timeout)
        _start_jax(host, port, place, timeout)
    job = current_job()
    job.local_rank, job.own_secret = place.local_rank, secret
    _watch(job, lifeline)
    _devices.take_gpus(local_rank(), job.local_size)
    _devices.start(interface, own_address, timeout)


def _choose_interface(interface: str | None) -> str | None:
    # PyTorch allows a list in this variable; JAX's Gloo takes one interface.
    interface = interface or os.environ.get(_variables.INTERFACE, "").partition(",")[0]
    if interface:
        _network.check_interface(interface)
    return interface or None


def _start_jax(host: str, port: int, place: _detect.Place, timeout: float) -> None:
    backstop = math.ceil(timeout) + 10  # The lifeline acts first.
    _bypass_proxy(host)
    # The preemption service swallows SIGTERM.
    if _devices.will_run_on_cpu() and "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:
        jax.config.update("jax_enable_preemption_service", False)
    with jax_private.uncompressed_store():
        jax.distributed.initialize(
            _network.join_address(host, port),
            place.size,
            place.rank,
            cluster_detection_method="deactivate",
            initialization_timeout=backstop,
            heartbeat_timeout_seconds=backstop,
            shutdown_timeout_seconds=backstop,
            coordinator_bind_address=_network.join_address(_network.listening_host(host), port),
        )


def _bypass_proxy(host: str) -> None:
    """The roll call reached rank 0 directly, so keep gRPC from trying through a proxy."""
    if any(name in os.environ for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
        os.environ["no_grpc_proxy"] = f"{exempt},{host}" if exempt else host  # noqa: SIM112


def _watch(job: Job, lifeline: Lifeline) -> None:
    job.lifeline, job.store.timeout = lifeline, lifeline.timeout
    install_exit_hooks(job, lifeline)
    machines = allgather_text(socket.gethostname(), "gr.init()")
    job.local_size = machines.count(machines[job.rank])
    if job.local_rank is None:
        job.local_rank = machines[: job.rank].count(machines[job.rank])
