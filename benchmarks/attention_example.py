"""The attention example beside PyTorch's flash attention: bf16, 4 x 16 heads of size 128, sequence 4,096.

Bounds checks are on. With --sweep, other block sizes are timed too.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from timing import card, gpu_times, headline
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import vyre_py as vy

EXAMPLE = Path(__file__).parent.parent / "examples" / "attention.vyre"
BATCH, HEADS, LENGTH, HEAD = 4, 16, 4096, 128
QUERIES = 128


def variants():
    yield "vyre, exact exp2", {}, 0
    yield "vyre, ulp_budget=3", {}, 3
    if "--sweep" in sys.argv:
        for queries, keys, bands in [(128, 64, 2), (64, 64, 1)]:
            constants = {"QUERIES": queries, "KEYS": keys, "BANDS": bands}
            yield f"{queries} x {keys}, {bands} bands", constants, 0


def compare(q, k, v, causal):
    flash = partial(scaled_dot_product_attention, q, k, v, is_causal=causal)
    expected, o = flash(), torch.empty_like(q)
    contenders = {"PyTorch flash": flash}
    for label, constants, budget in variants():
        config = vy.DispatchConfig(constants={"CAUSAL": causal, **constants}, ulp_budget=budget)
        kernel = vy.compile(EXAMPLE, config, device="cuda")["attention"]
        grid = (LENGTH // constants.get("QUERIES", QUERIES), BATCH * HEADS)
        contenders[label] = kernel.bind(LENGTH, HEAD**-0.5, q, k, v, o, grid=grid)
        o.fill_(torch.nan)
        contenders[label]()
        torch.testing.assert_close(o, expected, rtol=2**-6, atol=2**-8)
    operations = 4 * BATCH * HEADS * LENGTH**2 * HEAD / (2 if causal else 1)
    times = gpu_times(contenders)
    for label, seconds in times.items():
        rate, ratio = operations / seconds / 1e12, times["PyTorch flash"] / seconds
        print(f"{'causal' if causal else 'full':7} {label:20} {rate:5.0f} TFLOP/s  {ratio:.3f}")
    if not causal:
        headline(
            "examples/attention.vyre / PyTorch's flash attention",
            times["PyTorch flash"] / times["vyre, exact exp2"],
        )


if __name__ == "__main__":
    print(card())
    q, k, v = torch.randn(3, BATCH, HEADS, LENGTH, HEAD, dtype=torch.bfloat16, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for causal in (False, True):
            compare(q, k, v, causal)
