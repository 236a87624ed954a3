"""Ranks meet at the coordinator's port before JAX takes it over.

JAX aborts the process when a rank is missing and does not say which. The roll call names it,
and leaves every rank with a connection to rank 0 that breaks the moment either dies.
"""

import dataclasses
import errno
import selectors
import socket
import time
from typing import Any

from gradreduce.cluster._failure import name_ranks
from gradreduce.cluster._network import Link, is_loopback, join_address

_ERRORS = {error.__name__: error for error in (TimeoutError, ValueError)}
# Rank 0 knows who is missing, so the others wait a little longer than it does.
_VERDICT_MARGIN = 2.0


@dataclasses.dataclass(frozen=True)
class Attendance:
    """What a rank learns at the roll call."""

    links: dict[int, Link]  # Rank 0 has one to every rank; the others have one, to rank 0.
    local_rank: int
    local_size: int
    address: str  # An IP address of this machine at which the other ranks can reach it.


def listening_host(host: str) -> str:
    """Where rank 0 listens for those who know it as `host`: on loopback, or everywhere."""
    if is_loopback(host):
        return host
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def attend(host: str, port: int, rank: int, size: int, timeout: float) -> Attendance:
    """Returns once all ranks have arrived, and raises on all of them otherwise."""
    if rank == 0:
        with _listen(listening_host(host), port, size) as listener:
            arrivals = _await_ranks(listener, size, timeout)
        return _welcome(arrivals)
    return _answer(host, port, rank, size, timeout)


def _listen(host: str, port: int, size: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=max(size, 128), dualstack_ipv6=host == "::"
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise OSError(
            error.errno,
            f"Rank 0 cannot listen on port {port}, which is in use. End the job that holds it, "
            "or give this one another port.",
        ) from None


def _await_ranks(listener: socket.socket, size: int, timeout: float) -> dict[int, tuple[Link, str]]:
    """The link to each other rank, and the name of its machine."""
    deadline = time.monotonic() + timeout
    arrivals: dict[int, tuple[Link, str]] = {}
    strangers: set[Link] = set()
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        try:
            while len(arrivals) < size - 1:
                if time.monotonic() > deadline:
                    missing = name_ranks(set(range(1, size)) - arrivals.keys())
                    raise TimeoutError(f"{missing} did not call gr.init() within {timeout:g} s.")
                for key, _ in selector.select(0.2):
                    link = key.fileobj
                    if not isinstance(link, Link):
                        link = Link(listener.accept()[0])
                        selector.register(link, selectors.EVENT_READ)
                        strangers.add(link)
                    elif not link.receive():  # A rank that left may be restarted in time.
                        selector.unregister(link)
                        link.close()
                        arrivals = {r: entry for r, entry in arrivals.items() if entry[0] != link}
                    elif link.inbox and _is_greeting(greeting := link.inbox.pop()):
                        _check_greeting(greeting, size, {0, *arrivals})
                        arrivals[greeting["rank"]] = link, greeting["machine"]
                        strangers.discard(link)
        except (TimeoutError, ValueError) as error:
            strangers.update(link for link, _ in arrivals.values())
            for link in strangers:
                link.send(error=type(error).__name__, text=str(error))
            raise
        finally:
            for link in strangers:
                link.close()
    return arrivals


def _is_greeting(message: dict[str, Any]) -> bool:
    kinds = {name: type(value) for name, value in message.items()}
    valid = kinds == {"rank": int, "size": int, "machine": str}
    return valid and 0 <= message["rank"] < message["size"]


def _check_greeting(greeting: dict[str, Any], size: int, present: set[int]) -> None:
    if greeting["size"] != size:
        raise ValueError(
            f"rank {greeting['rank']} expects {greeting['size']} processes and rank 0 expects "
            f"{size}. Give every machine the same -np and --nnodes, or num_processes."
        )
    if greeting["rank"] in present:
        raise ValueError(
            f"Two processes claim to be rank {greeting['rank']}. Give each machine its own "
            "--node-rank, or each process its own process_id."
        )


def _welcome(arrivals: dict[int, tuple[Link, str]]) -> Attendance:
    links = {rank: link for rank, (link, _) in sorted(arrivals.items())}
    machines = [socket.gethostname(), *(arrivals[rank][1] for rank in links)]
    address = min((link.local_address for link in links.values()), key=is_loopback)
    for rank, link in links.items():
        link.send(
            local_rank=machines[:rank].count(machines[rank]),
            local_size=machines.count(machines[rank]),
            address=address,
        )
    return Attendance(links, 0, machines.count(machines[0]), address)


def _answer(host: str, port: int, rank: int, size: int, timeout: float) -> Attendance:
    deadline = time.monotonic() + timeout
    problem = "no answer"
    while time.monotonic() < deadline:
        try:
            link = Link(socket.create_connection((host, port), timeout=min(timeout, 5.0)))
        except OSError as error:
            problem = error.strerror or str(error)
        else:
            link.send(rank=rank, size=size, machine=socket.gethostname())
            verdict_deadline = time.monotonic() + timeout + _VERDICT_MARGIN
            while not link.inbox and time.monotonic() < verdict_deadline and link.receive():
                pass
            verdict = link.inbox.pop(0) if link.inbox else {}
            if "local_rank" in verdict:
                # A rank that came by loopback shares rank 0's machine, and so its address.
                own = link.local_address
                address = verdict["address"] if is_loopback(own) else own
                return Attendance({0: link}, verdict["local_rank"], verdict["local_size"], address)
            link.close()
            if verdict.get("error") in _ERRORS:
                raise _ERRORS[verdict["error"]](verdict["text"])
            problem = "what listens there is not waiting in gr.init()"
        time.sleep(0.05)
    raise TimeoutError(
        f"rank 0 did not answer at {join_address(host, port)} within {timeout:g} s ({problem}). "
        "Check that it has started and that this is its address."
    )
