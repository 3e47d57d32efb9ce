"""The two kernels of examples/rms_norm.py beside Triton, in rows of 4,096, and the host's time for a call.

The math is exact and bounds checks are on. Triton gets the best of its numbers of warps. With --sweep,
other workgroup sizes and lengths of rows are timed too.
"""

import runpy
import sys
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from timing import card, gpu_times, headline, host_times

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "rms_norm.py"))
PLAIN, FAST = EXAMPLE["rms_norm"], EXAMPLE["fast_rms_norm"]
ELEMENTS, EPS = 1 << 28, 1e-5
SWEEP = "--sweep" in sys.argv


@triton.jit
def triton_rms_norm(x, w, y, x_stride, y_stride, cols, eps, block: tl.constexpr):
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    v = tl.load(x + row * x_stride + c, mask=c < cols, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(v * v, axis=0) / cols + eps)
    gain = tl.load(w + c, mask=c < cols).to(tl.float32)
    tl.store(y + row * y_stride + c, (v * scale * gain).to(y.dtype.element_ty), mask=c < cols)


def peer(x, w, y, warps=4):
    (rows, cols), strides = x.shape, (x.stride(0), y.stride(0))
    triton_rms_norm[(rows,)](x, w, y, *strides, cols, EPS, triton.next_power_of_2(cols), num_warps=warps)


def compare(dtype, cols):
    x = torch.randn(ELEMENTS // cols, cols, device="cuda", dtype=dtype)
    w, y = torch.rand(cols, device="cuda", dtype=dtype), torch.empty_like(x)
    contenders = {f"Triton, {warps} warps": partial(peer, x, w, y, warps) for warps in (4, 8, 16)}
    contenders["rms_norm"] = partial(PLAIN, x, w, y, EPS, grid=len(x))
    contenders["fast_rms_norm"] = partial(FAST, x, w, y, EPS, cols, grid=len(x))
    for threads in (128, 512, 1024) if SWEEP else ():
        contenders[f"{threads} threads"] = partial(
            FAST.with_constants(THREADS=threads), x, w, y, EPS, cols, grid=len(x)
        )
    expected = torch.nn.functional.rms_norm(x.float(), [cols], w.float(), EPS).to(dtype)
    for run in contenders.values():
        y.fill_(torch.nan)
        run()
        torch.testing.assert_close(y, expected)
    times = gpu_times(contenders)
    best = min(seconds for label, seconds in times.items() if label.startswith("Triton"))
    name = str(dtype).removeprefix("torch.")
    for label, seconds in times.items():
        print(f"{name:9} {cols:5} {label:17} {2 * x.nbytes / seconds / 1e9:6.0f} GB/s  {best / seconds:.3f}")
    if cols == 4096:
        for label in ("rms_norm", "fast_rms_norm"):
            headline(f"{label}, {name} / Triton", best / times[label])


def calls():
    x, y = torch.randn(2, 4, 4096, device="cuda", dtype=torch.bfloat16)
    w = torch.ones(4096, device="cuda", dtype=torch.bfloat16)
    (loaded,) = PLAIN.specialize(x, w, y, EPS).module("cuda").values()
    contenders = {
        "Triton": lambda: peer(x, w, y),
        "its module's kernel": lambda: loaded(x, w, y, EPS, grid=4),
        "rms_norm": lambda: PLAIN(x, w, y, EPS, grid=4),
        "fast_rms_norm": lambda: FAST(x, w, y, EPS, 4096, grid=4),
        "with_constants": lambda: FAST.with_constants(THREADS=128)(x, w, y, EPS, 4096, grid=4),
    }
    for label, seconds in host_times(contenders, calls=200).items():
        print(f"a call of {label:20} {seconds * 1e6:6.2f} us")


if __name__ == "__main__":
    print(card())
    for dtype in (torch.float32, torch.bfloat16):
        for cols in (4096, 1024, 8192) if SWEEP else (4096,):
            compare(dtype, cols)
    calls()
