"""saxpy, SwiGLU and dropout, written one element a thread, beside Triton: 4096 x 14336 f32 and bf16.

Triton's time is that of its best block size. Its exp and its division are approximate, so SwiGLU has a ULP
budget. With --sweep, other ways to write each kernel and to widen it are timed too.
"""

import sys

import torch
import triton
import triton.language as tl
from timing import card, gpu_times, headline

import vyre_py as vy
from vyre_py.ir.widening import Widening
from vyre_py.runtime.compiling.compiler import Compilation
from vyre_py.runtime.devices import find_device

COUNT = 4096 * 14336
BLOCKS = (1024, 2048)
THREADS, T = 256, vy.f32
BUDGET = vy.DispatchConfig(ulp_budget=128)
random = vy.library("std.random")


@vy.kernel(workgroup=THREADS)
def saxpy(a: vy.f32, x: vy.In[T], y: vy.InOut[T], n: int):
    i = vy.global_id.x
    if i < n:
        y[i] = T(vy.fma(a, vy.f32(x[i]), vy.f32(y[i])))


@vy.kernel(workgroup=THREADS, config=BUDGET)
def swiglu(gate: vy.In[T], up: vy.In[T], y: vy.Out[T], n: int):
    i = vy.global_id.x
    if i < n:
        g = vy.f32(gate[i])
        y[i] = T(g * vy.sigmoid(g) * vy.f32(up[i]))


@vy.kernel(workgroup=THREADS, config=BUDGET)
def swiglu_dividing(gate: vy.In[T], up: vy.In[T], y: vy.Out[T], n: int):
    i = vy.global_id.x
    if i < n:
        g = vy.f32(gate[i])
        y[i] = T(g / (1 + vy.exp(-g)) * vy.f32(up[i]))


@vy.kernel(workgroup=THREADS)
def dropout(p: vy.f32, seed: vy.u32, x: vy.In[T], y: vy.Out[T], n: int):
    i = vy.global_id.x
    if i < n:
        if random.uniform(vy.f32, seed, 0, i) >= p:
            y[i] = T(vy.f32(x[i]) * (1 / (1 - p)))
        else:
            y[i] = 0


@triton.jit
def peer_saxpy(a, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    result = tl.fma(a, tl.load(x + i, i < n).to(tl.float32), tl.load(y + i, i < n).to(tl.float32))
    tl.store(y + i, result, i < n)


@triton.jit
def peer_swiglu(gate, up, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g, u = tl.load(gate + i, i < n).to(tl.float32), tl.load(up + i, i < n).to(tl.float32)
    tl.store(y + i, g * tl.sigmoid(g) * u, i < n)


@triton.jit
def peer_dropout(p, seed, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < n).to(tl.float32)
    # The same Philox as ours. Unlike `tl.rand`, this also makes the same float of it.
    uniform = (tl.randint(seed, i).to(tl.uint32, bitcast=True) >> 8).to(tl.float32) * (1.0 / 16777216)
    tl.store(y + i, tl.where(uniform >= p, value * (1 / (1 - p)), 0.0), i < n)


def by_hand(kernel, arguments, lanes, vectors, resident=None):
    """A launch with a widening of our own choice, or with none for 0 lanes."""
    (name,), groups = kernel.program.kernel_names, -(-COUNT // THREADS)
    code = Compilation(kernel.program, kernel.config, find_device("cuda").target, 32)
    if not lanes:
        return vy.load_ptx(code.ptx(), "cuda")[name].bind(*arguments)
    buffers = tuple(k for k, argument in enumerate(arguments) if torch.is_tensor(argument))
    widening = Widening(lanes, vectors, True, buffers, resident)
    wide = vy.load_ptx(code.specialised(name, {}, widening).ptx(), "cuda")
    return wide[name].bind(*arguments, groups, grid=-(-groups // widening.factor))


def compare(name, kernel, peer, *inputs):
    """The last of `inputs` is written."""
    y, arguments = inputs[-1], (*inputs, COUNT)
    type, lanes = {torch.float32: "f32", torch.bfloat16: "bf16"}[y.dtype], 16 // y.element_size()
    kernel = kernel.with_constants(T=getattr(vy, type))
    contenders = {f"Triton {n}": lambda n=n: peer[(-(-COUNT // n),)](*arguments, BLOCK=n) for n in BLOCKS}
    contenders["vyre"] = kernel.bind(*arguments)
    contenders["not widened"] = by_hand(kernel, arguments, 0, 0)
    if "--sweep" in sys.argv:
        contenders["128 threads"] = kernel.with_constants(THREADS=128).bind(*arguments)
        contenders["any registers"] = by_hand(kernel, arguments, lanes, 1)
        contenders["32 registers"] = by_hand(kernel, arguments, lanes, 1, 2048 // THREADS)
        contenders["2 vectors"] = by_hand(kernel, arguments, lanes, 2)
        contenders["unaligned form"] = by_hand(kernel, arguments, 1, 4)
        if name == "SwiGLU":
            contenders["exact division"] = swiglu_dividing.with_constants(T=getattr(vy, type)).bind(
                *arguments
            )
            contenders["no budget"] = vy.compile(kernel.program, device="cuda")["swiglu"].bind(*arguments)

    before, results = y.clone(), {}
    for label, run in contenders.items():
        y.copy_(before)
        run()
        results[label] = y.clone()
    for label, result in results.items():
        torch.testing.assert_close(
            result, results[f"Triton {BLOCKS[0]}"], rtol=1e-5 if lanes == 4 else 2**-7, atol=0
        )
        if not label.startswith(("Triton", "exact", "no budget")):
            assert torch.equal(result, results["not widened"]), label

    times = gpu_times(contenders)
    best = min(times[f"Triton {n}"] for n in BLOCKS)
    for label, seconds in times.items():
        print(f"{name:8} {type:5} {label:15} {seconds * 1e6:7.1f} us  {best / seconds:.3f}")
    headline(f"{name}, {type}, one element a thread / Triton", best / times["vyre"])


if __name__ == "__main__":
    print(card())
    for dtype in (torch.float32, torch.bfloat16):
        x, up, y = torch.randn(3, COUNT, device="cuda", dtype=dtype)
        compare("saxpy", saxpy, peer_saxpy, 0.5, x, y)
        compare("SwiGLU", swiglu, peer_swiglu, x, up, y)
        compare("dropout", dropout, peer_dropout, 0.125, 1234, x, y)
