"""Runs a benchmark as two ranks, one core each, in two network namespaces. It needs root."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator

import gradreduce as gr

INTERFACE = "v0"
ADDRESSES = ("10.213.0.1", "10.213.0.2")
UNSHAPED = "unshaped"
_RANK = "BENCHMARK_RANK"


def on_two_ranks(work: Callable[[], None]) -> None:
    """Starts this script again in each namespace, where this call joins the job and runs `work`."""
    if _RANK in os.environ:
        gr.init(f"{ADDRESSES[0]}:29500", 2, int(os.environ[_RANK]), interface=INTERFACE)
        work()
        return
    if os.geteuid() != 0:
        sys.exit("This benchmark makes network namespaces, so run it as root.")
    cores = sorted(os.sched_getaffinity(0))
    settings = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with _joined_namespaces() as names:
        ranks = [
            subprocess.Popen(
                [*f"ip netns exec {name} taskset -c {core}".split(), sys.executable, *sys.argv],
                env={**settings, _RANK: str(rank)},
                stdout=subprocess.DEVNULL if rank else None,
            )
            for rank, (name, core) in enumerate(zip(names, (cores[0], cores[-1]), strict=True))
        ]
        statuses = [rank.wait() for rank in ranks]
    sys.exit(any(statuses))


def cap(rate: str, burst: str = "256kb") -> None:
    """Limits what each rank sends to a rate such as "1gbit". Both ranks call it.

    After a pause, the first `burst` bytes pass at once.
    """
    discipline = "pfifo" if rate == UNSHAPED else f"tbf rate {rate} burst {burst} latency 50ms"
    _run(f"tc qdisc replace dev {INTERFACE} root {discipline}")
    gr.barrier()


@contextlib.contextmanager
def _joined_namespaces() -> Iterator[list[str]]:
    names = [f"gradreduce-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        ends = [f"{INTERFACE} netns {name}" for name in names]
        _run(f"ip link add {ends[0]} type veth peer name {ends[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _run(f"ip -n {name} link set {INTERFACE} up")
            _run(f"ip -n {name} link set lo up")
        yield names


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
