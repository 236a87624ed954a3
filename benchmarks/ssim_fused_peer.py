"""The fused-ssim peer of ssim.py's `accelerator` section. Takes a .npy file of two NCHW batches."""

import importlib.util
import statistics
import sys
import time

import numpy as np

WARMUP, ROUNDS = 5, 30


def main() -> None:
    if importlib.util.find_spec("fused_ssim") is None:
        print("  fused-ssim is not installed. Name a Python that has it with --torch-python.")
        return
    import torch
    from fused_ssim import fused_ssim

    x, y = torch.from_numpy(np.load(sys.argv[1])).cuda()
    x = x.clone().requires_grad_()
    # "valid" is our score; "same" is its default, and faster.
    for padding in ("valid", "same"):
        times = []
        for _ in range(WARMUP + ROUNDS):
            start = time.perf_counter()
            score = fused_ssim(x, y, padding)
            torch.autograd.grad(score, x)
            torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - start))
        name, ms = f"fused-ssim, {padding} padding", statistics.median(times[WARMUP:])
        print(f"  {name:46}{ms:9.2f}{'':13}{1 - score.item():10.6f}")


if __name__ == "__main__":
    main()
