"""The PyTorch side of transformer_runs.py: one rank, in its own process so that it needs no JAX.

Takes a rank, rank 0's address and a folder that holds weights.npz and batches.npy. Each line on
standard input is a JSON list: a run's name, "start", "step" or "save", and the start's options.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

RANK, ADDRESS, FOLDER = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
BATCHES = torch.from_numpy(np.load(FOLDER / "batches.npy")).long()
MATRICES = ("qkv", "mix", "up", "down")
HEADS = 4


class Transformer(torch.nn.Module):
    """The loss of `quality_tasks.text`, from the same weights."""

    def __init__(self) -> None:
        super().__init__()
        stored = np.load(FOLDER / "weights.npz")
        self.layers = sum(name.endswith("/qkv") for name in stored)
        blocks = [f"blocks/{layer}/{name}" for layer in range(self.layers) for name in MATRICES]
        # DDP fills its first buckets in the reverse of this order, that of the forward pass.
        self.weights = torch.nn.ParameterDict(
            [(name, torch.from_numpy(stored[name])) for name in ("bytes", "places", *blocks, "out")]
        )

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        def normed(x: torch.Tensor) -> torch.Tensor:
            return functional.layer_norm(x, x.shape[-1:])

        x = functional.embedding(windows[:, :-1], self.weights["bytes"]) + self.weights["places"]
        for layer in range(self.layers):
            qkv, mix, up, down = (self.weights[f"blocks/{layer}/{name}"] for name in MATRICES)
            heads = (normed(x) @ qkv).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2)
            attended = functional.scaled_dot_product_attention(*heads.chunk(3, 1), is_causal=True)
            x = x + attended.transpose(1, 2).flatten(2) @ mix
            x = x + functional.relu(normed(x) @ up) @ down
        logits = normed(x) @ self.weights["out"]
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Run:
    def __init__(
        self,
        learning_rates: list[float],
        b1: float,
        b2: float,
        weight_decay: float,
        exchange: str,
        rank: int = 1,
        every: int = 1,
        **ddp: object,
    ) -> None:
        self.model = DistributedDataParallel(Transformer(), **ddp)
        if exchange == "fp16":
            self.model.register_comm_hook(None, fp16_compress_hook)
        elif exchange == "powersgd":  # It cannot start before DDP has laid out its buckets.
            state = PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
            self.model.register_comm_hook(state, powerSGD_hook)
        # It averages after its warm-up, and from then on at the end of each period.
        self.averager = PeriodicModelAverager(every, every - 1) if exchange == "averaging" else None
        is_apart = exchange in ("nothing", "averaging")
        self.context = self.model.no_sync if is_apart else contextlib.nullcontext
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=(b1, b2), weight_decay=weight_decay, fused=True
        )
        self.learning_rates, self.count = learning_rates, 0

    def step(self) -> None:
        position = self.count % len(self.learning_rates)
        self.optimizer.zero_grad()
        with self.context():
            self.model(BATCHES[position]).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.param_groups[0]["lr"] = self.learning_rates[position]
        self.optimizer.step()
        if self.averager is not None:
            self.averager.average_parameters(self.model.parameters())
        self.count += 1

    def save(self) -> None:
        weights = self.model.module.weights.items()
        np.savez(FOLDER / "trained.npz", **{name: x.detach().numpy() for name, x in weights})


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as XLA does; arithmetic on them is slow
    dist.init_process_group("gloo", f"tcp://{ADDRESS}:29600", rank=RANK, world_size=2)
    runs = {}
    for line in sys.stdin:
        name, action, options = json.loads(line)
        if action == "start":
            runs[name] = Run(**options)
        else:
            getattr(runs[name], action)()
        print(flush=True)
    os._exit(0)  # DDP's threads abort an orderly exit


if __name__ == "__main__":
    main()
