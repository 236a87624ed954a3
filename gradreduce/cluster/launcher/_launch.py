"""Runs a job to its end, restarts included."""

import secrets
import signal

from gradreduce.cluster import _network
from gradreduce.cluster.launcher._attempt import Assignment, Attempt, LaunchPlan, Signals, say
from gradreduce.cluster.launcher._elastic import run_elastic


def launch(plan: LaunchPlan) -> int:
    """Returns the launcher's exit status."""
    with Signals().caught() as signals:
        status = (run_elastic if plan.most_nodes else _run_fixed)(plan, signals)
    if signals.stops:
        say(f"stopped by {signal.Signals(signals.stops[0]).name}")
        return 128 + signals.stops[0]
    return status


def _run_fixed(plan: LaunchPlan, signals: Signals) -> int:
    """Each machine's launcher acts alone: it learns of a failure elsewhere from its own ranks."""
    first_rank, size = (plan.node_rank or 0) * plan.processes, plan.nodes * plan.processes
    restarts = 0
    while True:
        secret = secrets.token_hex(32) if plan.nodes == 1 else None
        with _network.reserved_loopback_address() as free:
            assignment = Assignment(plan.coordinator or free, first_rank, size, restarts, secret)
            failure = Attempt(plan, signals).run(assignment)
        if failure is None:
            return 0
        say(str(failure))
        if signals.stops or restarts == plan.max_restarts:
            return failure.status
        restarts += 1
        say(f"restart {restarts} of {plan.max_restarts}")
