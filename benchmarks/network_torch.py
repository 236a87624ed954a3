"""The PyTorch peer of network.py: one rank, in a process of its own so that it needs no JAX.

Takes a rank, rank 0's address and a JSON list of shapes. For each line "HOOK BUCKET_MIB" on
standard input it runs that DDP communication hook over all buckets, then prints a line.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

RANK, ADDRESS, SHAPES = int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
HOOKS = {
    # Only the all-reduce, without the division that DDP's own hook adds.
    "all-reduce": lambda _, bucket: dist.all_reduce(bucket.buffer(), async_op=True),
    "fp16": default_hooks.fp16_compress_hook,
    "powersgd": powerSGD_hook.powerSGD_hook,
}


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(shape) for shape in SHAPES)

    def forward(self) -> torch.Tensor:
        return sum((weight * torch.randn_like(weight)).sum() for weight in self.weights)


def filled_buckets(mebibytes: int) -> list[dist.GradBucket]:
    """The buckets that DDP hands to a hook, so that the hook can be timed with no backward pass."""
    model = torch.nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=mebibytes)
    buckets = []

    def keep(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buckets.append(bucket)
        return default_hooks.allreduce_hook(None, bucket)

    model.register_comm_hook(None, keep)
    for _ in range(2):  # DDP lays its buckets out anew after the first step
        buckets.clear()
        model().backward()
    return buckets


@functools.cache
def exchange(hook: str, mebibytes: int) -> Callable[[], object]:
    buckets, state = filled_buckets(mebibytes), None
    if hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        state.iter = 2
    return lambda: [work.wait() for work in [HOOKS[hook](state, bucket) for bucket in buckets]]


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://{ADDRESS}:29600", rank=RANK, world_size=2)
    for line in sys.stdin:
        hook, mebibytes = line.split()
        exchange(hook, int(mebibytes))()
        print(flush=True)
    os._exit(0)  # DDP's threads abort an orderly exit


if __name__ == "__main__":
    main()
