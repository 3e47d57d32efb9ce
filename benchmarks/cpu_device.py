"""Device "cpu" beside the simulator and beside Numba's parallel loops. It needs no GPU.

    python benchmarks/cpu_device.py [simulator] [numba] [threads]

Each figure is the best of several runs, and leaves out compiling.
"""

import math
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import vyre_py as vy
from vyre_py.kernels import gemm

EXAMPLES = Path(__file__).parent.parent / "examples"
SIMULATOR = "sim:sm_90a"
BF16 = ml_dtypes.bfloat16
STENCIL = """kernel stencil(width: u64, x: in f32[], y: out f32[]) workgroup(256) {
    let i = (global_id.y + 1) * width + global_id.x + 1;
    if global_id.x + 2 < width { y[i] = 0.25 * (x[i - 1] + x[i + 1] + x[i - width] + x[i + width]); }
}"""


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def best(run, clock, seconds=1.0):
    run()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = clock()
        run()
        times.append(clock() - start)
    return min(times)


def example(name, kernel, grid, *arguments):
    """Gives, for a device, a launch on its own copy of the arguments, and the last of those."""

    def on(device):
        own = [np.copy(value) if isinstance(value, np.ndarray) else value for value in arguments]
        return partial(vy.compile(EXAMPLES / f"{name}.vyre", device=device)[kernel], *own, grid=grid), own[-1]

    return on


def product(size, dtype):
    def on(device):
        x, w, y = (
            floats(size, size, dtype=dtype),
            floats(size, size, dtype=dtype).T.copy(),
            np.zeros((size, size), dtype),
        )
        return partial(gemm.forward, x, w, out=y, tensor_cores=dtype is BF16, device=device), y

    return on


def workloads():
    n, x, row = 1 << 20, floats(256, 4096), floats(4096)
    words, heads = np.arange(n, dtype=np.uint32), floats(2, 256, 128, dtype=BF16)
    square, half = floats(256, 256), floats(512, 512, dtype=BF16)
    return {
        "saxpy": example("saxpy", "saxpy", None, 0.0, x, x),
        "reduction": example("reduction", "sum", 32, floats(4 * n), np.zeros(32, np.float32)),
        "scan": example("scan", "scan_blocks", n // 256, words, words, words[: n // 256]),
        "histogram": example(
            "histogram", "histogram", 32, words.view(np.uint8)[:n], np.zeros(256, np.uint32)
        ),
        "transpose": example("transpose", "transpose", (64, 4), 256, 4096, x, x),
        "softmax": example("softmax", "softmax", 256, 4096, x, x),
        "layer_norm": example("layer_norm", "layer_norm", 256, 4096, 1e-5, x, row, row, x),
        "matmul": example("matmul", "matmul", (16, 16), 256, 256, 256, square, square, square),
        "attention": example("attention", "attention", (2, 2), 256, 0.088, heads, heads, heads, heads),
        "hopper_gemm": example("hopper_gemm", "gemm", 8, 512, 512, 512, half, half, half),
        "f32 GEMM": product(512, np.float32),
        "bf16 GEMM": product(512, BF16),
    }


def beside_the_simulator(names):
    os.environ["VYRE_CPU_THREADS"] = "1"
    print("| kernel | simulator | cpu | ratio |\n|---|---|---|---|")
    ratios = {}
    for name, on in workloads().items():
        if name in names or not names:
            (slow, expected), (fast, result) = on(SIMULATOR), on("cpu")
            slow(), fast()
            assert result.tobytes() == expected.tobytes(), name
            simulated, native = (best(run, time.process_time) for run in (slow, fast))
            ratios[name] = simulated / native
            print(
                f"| {name} | {simulated * 1e3:.0f} ms | {native * 1e3:.2f} ms | {ratios[name]:.0f} |",
                flush=True,
            )
    ratios.pop("bf16 GEMM", None)
    if ratios:
        print(f"geometric mean, without the bf16 GEMM: {statistics.geometric_mean(ratios.values()):.0f}")
    del os.environ["VYRE_CPU_THREADS"]


def beside_numba():
    import numba

    @numba.njit(parallel=True)
    def saxpy(a, x, y):
        for i in numba.prange(y.size):
            y[i] = a * x[i] + y[i]

    @numba.njit(parallel=True)
    def softmax(x, y):
        for row in numba.prange(len(x)):
            top, total = x[row].max(), np.float32(0)
            for col in range(x.shape[1]):
                y[row, col] = math.exp(x[row, col] - top)
                total += y[row, col]
            scale = np.float32(1) / total
            for col in range(x.shape[1]):
                y[row, col] *= scale

    @numba.njit(parallel=True)
    def stencil(x, y):
        for i in numba.prange(1, len(x) - 1):
            for j in range(1, x.shape[1] - 1):
                y[i, j] = np.float32(0.25) * (x[i, j - 1] + x[i, j + 1] + x[i - 1, j] + x[i + 1, j])

    x, y = floats(4096, 4096), np.zeros((4096, 4096), np.float32)
    ours = {
        **{name: vy.compile(EXAMPLES / f"{name}.vyre", device="cpu")[name] for name in ("saxpy", "softmax")},
        "stencil": vy.compile(vy.parse(STENCIL), device="cpu")["stencil"],
    }
    pairs = {
        "saxpy": (partial(saxpy, np.float32(2), x.ravel(), y.ravel()), partial(ours["saxpy"], 2.0, x, y)),
        "softmax": (partial(softmax, x, y), partial(ours["softmax"], 4096, x, y, grid=4096)),
        "stencil": (partial(stencil, x, y), partial(ours["stencil"], 4096, x, y, grid=(16, 4094))),
    }
    print(f"| {numba.get_num_threads()} threads | Numba | cpu | of Numba's speed |\n|---|---|---|---|")
    for name, runs in pairs.items():
        results = []
        for run in runs:
            y[:] = 1
            run()
            results.append(y.copy())
        np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-6)
        theirs, native = (best(run, time.perf_counter) for run in runs)
        print(f"| {name} | {theirs * 1e3:.1f} ms | {native * 1e3:.1f} ms | {theirs / native:.2f} |")


def two_threads():
    x = floats(4096, 4096)
    runs = {
        "softmax": example("softmax", "softmax", 4096, 4096, x, x),
        "f32 GEMM": product(1024, np.float32),
        "bf16 GEMM": product(1024, BF16),
    }
    for name, on in runs.items():
        times = []
        for threads in "12":
            os.environ["VYRE_CPU_THREADS"] = threads
            times.append(best(on("cpu")[0], time.perf_counter))
        print(
            f"{name}: {times[0] * 1e3:.0f} ms on one thread, {times[0] / times[1]:.2f} times as fast on two"
        )
    del os.environ["VYRE_CPU_THREADS"]


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["simulator", "numba", "threads"]
    if "simulator" in chosen:
        beside_the_simulator({*chosen} & {*workloads()})
    if "numba" in chosen:
        beside_numba()
    if "threads" in chosen:
        two_threads()
