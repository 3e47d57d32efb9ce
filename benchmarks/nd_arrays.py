"""Kernels on contiguous N-d arrays beside their flat twins, on 2^26 f32 with bounds checks on.

With `cpu` as the argument, on the cpu device and 2^22 elements.
"""

import sys
import time
from pathlib import Path

import torch
from timing import card, gpu_times

import vyre_py as vy

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda"
ROWS, COLS = (16384, 4096) if DEVICE == "cuda" else (1024, 4096)


def cases():
    """The name, the inputs, the sizes that the flat twin is told, the grid, and PyTorch's result."""
    x, w = torch.randn(ROWS, COLS, device=DEVICE), torch.randn(COLS, device=DEVICE)
    yield "saxpy", [x.view(-1)], [], None, 2 * x.view(-1) + 1
    yield "bias", [x, w], [COLS], (COLS // 256, ROWS), x + w
    yield "scale4", [x], [COLS], ROWS, 2 * x
    yield "matvec", [x, w], [COLS], ROWS, (x.double() @ w.double()).float()
    yield "transpose", [x], [ROWS, COLS], (COLS // 32, ROWS // 32), x.T.contiguous()
    u = x.view(-1, 256, 512)
    around = sum(u.roll(step, axis) for axis in range(3) for step in (1, -1)) - 6 * u
    inner = torch.nn.functional.pad(around[1:-1, 1:-1, 1:-1], (1,) * 6)
    yield "stencil", [u], u.shape, (512 // 64, 256 // 4, len(u)), inner


def cpu_times(contenders, rounds=15):
    """The least processor time of each."""
    times = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.process_time()
            run()
            times[name] = min(times[name], time.process_time() - start)
    return times


if __name__ == "__main__":
    print(card() if DEVICE == "cuda" else DEVICE)
    module = vy.compile(vy.load(Path(__file__).with_suffix(".vyre")), device=DEVICE)
    for name, inputs, sizes, grid, expected in cases():
        y = torch.zeros_like(expected)
        contenders = {
            "flat": module[f"{name}_flat"].bind(*sizes, *inputs, y, grid=grid),
            "N-d": module[name].bind(*inputs, y, grid=grid),
        }
        for run in contenders.values():
            y.zero_()
            run()
            torch.testing.assert_close(y, expected, atol=1e-3, rtol=1e-4)
        flat, nd = (gpu_times(contenders, 41) if DEVICE == "cuda" else cpu_times(contenders)).values()
        print(
            f"{name:10} flat {flat * 1e6:8.1f} us   N-d {nd * 1e6:8.1f} us   speed over flat {flat / nd:.3f}"
        )
