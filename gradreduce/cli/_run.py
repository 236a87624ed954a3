"""The options of `gradreduce run`."""

import argparse
import os
import sys

from gradreduce.cli._options import integer_from, positive_seconds
from gradreduce.cluster import _network, _variables
from gradreduce.cluster.launcher import LaunchPlan, launch

_RUN_DESCRIPTION = """\
Start several copies of a command as one job. Each copy joins by calling gr.init().
Output is tagged with the rank. When a rank fails, the others are ended, the rank
and the cause are named, and its exit status becomes this command's."""

_RUN_EXAMPLES = f"""\
examples:
  four processes on this machine:
    gradreduce run -np 4 python train.py --epochs 3

  eight processes on two machines, each with the same {_variables.SECRET} exported:
    gradreduce run -np 4 --nnodes 2 --node-rank 0 --master-addr node0 python train.py
    gradreduce run -np 4 --nnodes 2 --node-rank 1 --master-addr node0 python train.py"""


def define_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -np N [options] command ..."
    parser.description = _RUN_DESCRIPTION
    parser.epilog = _RUN_EXAMPLES
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(handler=lambda arguments: launch(_plan(parser, arguments)))
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="what each rank runs, with its arguments"
    )

    add = parser.add_argument_group("this machine").add_argument
    add(
        "-np",
        "--nproc-per-node",
        type=integer_from(1),
        required=True,
        metavar="N",
        help="processes on this machine, which share its cores and GPUs equally",
    )
    add(
        "--cpu-devices",
        type=integer_from(1),
        metavar="N",
        help="run on the CPU, with N JAX devices in each process",
    )
    add("--no-pin", action="store_true", help="let every process use every core")

    add = parser.add_argument_group("several machines (run the command on each)").add_argument
    add("--nnodes", type=integer_from(1), default=1, metavar="N", help="machines (default: 1)")
    add("--node-rank", type=integer_from(0), metavar="I", help="this machine's number, from 0")
    add("--master-addr", metavar="HOST", help="the name or address of machine 0")
    add(
        "--master-port",
        type=integer_from(1),
        default=29500,
        metavar="PORT",
        help="a free port on machine 0 (default: %(default)s)",
    )
    add(
        "--interface",
        metavar="NAME",
        help="the network interface for CPU collectives (default: the one that leads to machine 0)",
    )

    add = parser.add_argument_group("failures").add_argument
    add(
        "--max-restarts",
        type=integer_from(0),
        default=0,
        metavar="N",
        help="start all ranks again after a failure, up to N times (default: 0)",
    )
    add(
        "--timeout",
        type=positive_seconds,
        metavar="SECONDS",
        help=f"how long a rank waits for another (default: {_variables.DEFAULT_TIMEOUT:g})",
    )
    add(
        "--grace",
        type=positive_seconds,
        default=2.0,
        metavar="SECONDS",
        help="how long a rank that is told to stop has before SIGKILL (default: %(default)g)",
    )


def _plan(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> LaunchPlan:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("say what to run, as in: gradreduce run -np 2 python train.py")
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        command = [sys.executable, *command]
    if (arguments.node_rank or 0) >= arguments.nnodes:
        parser.error(f"--node-rank counts from 0, so it must be below --nnodes={arguments.nnodes}")
    coordinator = None
    try:
        if arguments.nnodes > 1:
            if arguments.master_addr is None or arguments.node_rank is None:
                parser.error("a job on several machines needs --master-addr and --node-rank")
            if arguments.master_addr.count(":") == 1:
                parser.error("--master-addr takes a host alone; give the port as --master-port")
            coordinator = _network.join_address(
                arguments.master_addr.strip("[]"), arguments.master_port
            )
            _network.split_address(coordinator)
        if arguments.interface:
            _network.check_interface(arguments.interface)
    except ValueError as error:
        parser.error(str(error))
    return LaunchPlan(
        command=command,
        processes=arguments.nproc_per_node,
        nodes=arguments.nnodes,
        node_rank=arguments.node_rank or 0,
        coordinator=coordinator,
        max_restarts=arguments.max_restarts,
        timeout=arguments.timeout,
        grace=arguments.grace,
        interface=arguments.interface,
        cpu_devices=arguments.cpu_devices,
        pin=not arguments.no_pin,
    )
