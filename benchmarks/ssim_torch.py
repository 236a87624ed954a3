"""The pytorch-msssim peer of ssim.py, in a process of its own so that it needs no JAX.

Takes a .npy file of two NCHW batches. For each line "ACTION METRIC LAYOUT GRADIENT" on standard
input it makes one call, and prints the mean score, or the peak memory if ACTION is "memory".
"""

import functools
import sys

import numpy as np
import pytorch_msssim
import torch
from ssim_memory import peak_mib

LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def score(metric: str, x: torch.Tensor, y: torch.Tensor, gradient: bool) -> float:
    x = x.detach().requires_grad_(gradient)
    value = getattr(pytorch_msssim, metric)(x, y, data_range=1.0)
    if gradient:
        value.backward()
    return value.item()


def main() -> None:
    images = [torch.from_numpy(batch) for batch in np.load(sys.argv[1])]
    arranged = {
        name: [image.contiguous(memory_format=layout) for image in images]
        for name, layout in LAYOUTS.items()
    }
    for line in sys.stdin:
        action, metric, layout, gradient = line.split()
        run = functools.partial(score, metric, *arranged[layout], gradient == "True")
        print(peak_mib(run) if action == "memory" else run(), flush=True)


if __name__ == "__main__":
    main()
