"""One collective call: ranks check that they mean the same call, then swap bytes of any size."""

import hashlib
import hmac
import json
import secrets
from collections.abc import Callable
from typing import Any

from gradreduce.cluster import _variables
from gradreduce.cluster._failure import name_ranks
from gradreduce.cluster._job import Job

# The start of a payload travels with its header, so that small ones take no further round.
_INLINE_BYTES = 1 << 15
# What all ranks together post in each further round. Rank 0's store holds two rounds at most.
_ROUND_BYTES = 1 << 22

Payload = bytes | bytearray


def exchange(
    job: Job, call: str, make_payload: Callable[[], Payload], *, authenticate: bool
) -> list[Payload]:
    """Every rank's payload, in rank order.

    All ranks raise if `call` differs among them, if `make_payload` raises on any, or, with
    `authenticate`, if any does not hold the job's secret. They are then still in step.
    """
    payload: Payload = b""
    problem = cause = None
    secret = job.secret
    if authenticate and secret is None:
        problem = (
            "has no secret with which to authenticate pickles. Set the environment variable "
            f"{_variables.SECRET} to the same random value for every rank, such as the output of "
            "`openssl rand -hex 32`."
        )
    else:
        try:
            payload = make_payload()
        except Exception as error:
            problem, cause = f"cannot pickle its data: {type(error).__name__}: {error}", error
    header = {"call": call, "problem": problem, "bytes": len(payload)}
    own_line = json.dumps({**header, "nonce": secrets.token_hex(16)}).encode()

    with job.lock:
        posts = job.rounds.gather(own_line + b"\n" + payload[:_INLINE_BYTES], call)
        lines, _, starts = zip(*(post.partition(b"\n") for post in posts), strict=True)
        headers = [json.loads(line) for line in lines]
        _check_headers(headers, cause)
        lengths = [header["bytes"] for header in headers]
        payloads = _gather_rest(job, call, payload, list(starts), lengths)
        if authenticate:
            assert secret is not None
            # With its own nonce in what is signed, a rank accepts nothing recorded earlier.
            transcript = b"\n".join([*lines[: job.rank], own_line, *lines[job.rank + 1 :]])
            _authenticate(job, call, hmac.digest(secret, transcript, "sha256"), payloads)
        elif max(lengths) > _INLINE_BYTES:
            job.rounds.gather(b"", call)  # Clears the last piece from the store.
    return payloads


def _check_headers(headers: list[dict[str, Any]], cause: Exception | None) -> None:
    calls = _ranks_by_value(headers, "call")
    if len(calls) > 1:
        sides = "; ".join(f"{name_ranks(ranks)} called {call}" for call, ranks in calls.items())
        raise RuntimeError(
            f"The ranks called different collectives: {sides}. Every rank must make the same "
            "calls in the same order."
        )
    for problem, ranks in _ranks_by_value(headers, "problem").items():
        if problem is not None:
            raise RuntimeError(f"In {headers[0]['call']}, rank {ranks[0]} {problem}") from cause


def _ranks_by_value(headers: list[dict[str, Any]], field: str) -> dict[Any, list[int]]:
    groups: dict[Any, list[int]] = {}
    for rank, header in enumerate(headers):
        groups.setdefault(header[field], []).append(rank)
    return groups


def _gather_rest(
    job: Job, call: str, own: Payload, starts: list[bytes], lengths: list[int]
) -> list[Payload]:
    received = [bytearray(start) for start in starts]
    offset = _INLINE_BYTES
    while senders := sum(length > offset for length in lengths):
        step = max(_INLINE_BYTES, _ROUND_BYTES // senders)
        pieces = job.rounds.gather(bytes(own[offset : offset + step]), call)
        for rank, piece in enumerate(pieces):
            if rank != job.rank:
                received[rank] += piece
        offset += step
    return [own if rank == job.rank else data for rank, data in enumerate(received)]


def _authenticate(job: Job, call: str, key: bytes, payloads: list[Payload]) -> None:
    expected = []
    for rank, payload in enumerate(payloads):
        signature = hmac.new(key, f"{rank}\n".encode(), hashlib.sha256)
        signature.update(payload)
        expected.append(signature.digest())
    signatures = job.rounds.gather(expected[job.rank], call)
    forged = [r for r in range(job.size) if not hmac.compare_digest(signatures[r], expected[r])]
    if forged:
        raise RuntimeError(
            f"In {call}, data from {name_ranks(forged)} failed authentication and was not "
            f"unpickled. Either {_variables.SECRET} differs between ranks, or something outside "
            "the job is writing to the coordinator's port."
        )
