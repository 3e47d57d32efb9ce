"""What a launch costs the host, and how soon a cached kernel runs in a new process, each beside its peers.

Run `python benchmarks/launch.py`. It needs a GPU, PyTorch and Triton, and includes CuPy if it is there.
"""

import argparse
import ctypes
import importlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import headline, host_times

ELEMENTS, THREADS = 1024, 256
LAUNCHES, ROUNDS = 500, 41
OTHER_ARRAYS = 1000
"""More than a kernel remembers having checked."""

VYRE = """
kernel saxpy(a: f32, x: in f32[], y: inout f32[]) workgroup(256) {
    let i = global_id.x;
    y[i] = fma(a, x[i], y[i]);
}
"""
VYRE_2D = """
kernel saxpy(a: f32, x: in f32[rows, cols], y: inout f32[rows, cols]) workgroup(256) {
    y[global_id.y, global_id.x] = fma(a, x[global_id.y, global_id.x], y[global_id.y, global_id.x]);
}
"""
TRITON = """
import triton
import triton.language as tl

@triton.jit
def saxpy(a, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, a * tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)
"""
CUDA = """
extern "C" __global__ void saxpy(float a, const float *x, float *y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = fmaf(a, x[i], y[i]);
}
"""


def vyre_saxpy(folder):
    import vyre_py as vy

    return vy.compile(folder / "saxpy.vyre", device="cuda")


def vyre_launch(folder, x, y):
    saxpy = vyre_saxpy(folder)["saxpy"]
    return lambda: saxpy(2.0, x, y)


def triton_launch(folder, x, y):
    sys.path.insert(0, str(folder))
    saxpy = importlib.import_module("triton_saxpy").saxpy
    grid = (ELEMENTS // THREADS,)
    return lambda: saxpy[grid](2.0, x, y, ELEMENTS, BLOCK=THREADS)


def bare_launch(folder, x, y):
    """cuLaunchKernel on the same PTX, with its arguments packed and its stream object made beforehand."""
    from cuda.bindings import driver

    _, module = driver.cuModuleLoadData(vyre_saxpy(folder).ptx.encode() + b"\0")
    _, function = driver.cuModuleGetFunction(module, b"saxpy")
    values = [ctypes.c_float(2.0), *map(ctypes.c_uint64, (x.data_ptr(), ELEMENTS, y.data_ptr(), ELEMENTS))]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    address, stream, grid = ctypes.addressof(pointers), driver.CUstream(0), ELEMENTS // THREADS
    launch_kernel = driver.cuLaunchKernel

    def launch():
        launch_kernel(function, grid, 1, 1, THREADS, 1, 1, 0, stream, address, 0)

    launch.keeps_alive = values, pointers
    return launch


def cupy_launches(folder, x, y):
    try:
        import cupy
    except ImportError:
        return {}
    raw, saxpy = cupy.RawKernel(CUDA, "saxpy"), vyre_saxpy(folder)["saxpy"]
    x, y, a, n = cupy.from_dlpack(x), cupy.from_dlpack(y), cupy.float32(2), cupy.int32(ELEMENTS)
    grid, block = (ELEMENTS // THREADS,), (THREADS,)
    others = itertools.cycle([x.copy() for _ in range(OTHER_ARRAYS)])
    return {
        "CuPy RawKernel": lambda: raw(grid, block, (a, x, y, n)),
        "CuPy, new arrays": lambda: raw(grid, block, (a, next(others), y, n)),
        "vyre checked, CuPy": lambda: saxpy(2.0, x, y),
    }


def nd_launches(x, y):
    import vyre_py as vy

    saxpy = vy.compile(vy.parse(VYRE_2D), device="cuda")["saxpy"]
    x, y = x.view(-1, THREADS), y.view(-1, THREADS)
    others, view = itertools.cycle([x.clone() for _ in range(OTHER_ARRAYS)]), x.repeat(1, 3)[:, ::3]
    rotating = vy.compile(vy.parse(VYRE_2D), device="cuda")["saxpy"]
    return {
        "vyre 2-D, torch": lambda: saxpy(2.0, x, y),
        "vyre 2-D, strided": lambda: saxpy(2.0, view, y),
        "vyre 2-D, new arrays": lambda: rotating(2.0, next(others), y),
    }


def tensors():
    x, y = torch.ones(ELEMENTS, device="cuda"), torch.zeros(ELEMENTS, device="cuda")
    torch.cuda.synchronize()
    return x, y


def host_microseconds(folder):
    x, y = tensors()
    saxpy, others = vyre_saxpy(folder)["saxpy"], itertools.cycle([x.clone() for _ in range(OTHER_ARRAYS)])
    launches = {
        "bare cuLaunchKernel": bare_launch(folder, x, y),
        "vyre bound, torch": vyre_saxpy(folder)["saxpy"].bind(2.0, x, y),
        "vyre checked, torch": vyre_launch(folder, x, y),
        "vyre, new arrays": lambda: saxpy(2.0, next(others), y),
        **nd_launches(x, y),
        "Triton": triton_launch(folder, x, y),
        **cupy_launches(folder, x, y),
    }
    times = host_times(launches, LAUNCHES, ROUNDS)
    if y.unique().tolist() != [2 * ROUNDS * LAUNCHES * len(launches)]:
        sys.exit("some launches did not run")
    return {name: seconds * 1e6 for name, seconds in times.items()}


def first_launch(who, folder):
    """Runs in a new process. The clock starts with torch imported and a context ready."""
    x, y = tensors()
    start = time.perf_counter()
    {"vyre": vyre_launch, "Triton": triton_launch}[who](folder, x, y)()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    if y.unique().tolist() != [2] or (who == "vyre" and "llvmlite" in sys.modules):
        sys.exit("the cached kernel did not run, or it imported LLVM")
    print(elapsed * 1e3)


def cached_milliseconds(folder, processes):
    times = {"vyre": [], "Triton": []}
    for _ in range(processes):
        for who, samples in times.items():
            command = [sys.executable, __file__, "--first-launch", who, str(folder)]
            samples.append(float(subprocess.check_output(command)))
    return {who: statistics.median(samples) for who, samples in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=5, help="new processes to time, for each compiler")
    parser.add_argument("--first-launch", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_launch:
        return first_launch(options.first_launch[0], Path(options.first_launch[1]))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "saxpy.vyre").write_text(VYRE)
        (folder / "triton_saxpy.py").write_text(TRITON)
        os.environ.update(VYRE_CACHE=str(folder / "vyre"), TRITON_CACHE_DIR=str(folder / "triton"))
        print(torch.cuda.get_device_name())
        host = host_microseconds(folder)
        for who, microseconds in host.items():
            print(f"{who:<22}{microseconds:7.2f} us a launch")
        print(f"bound / bare          {host['vyre bound, torch'] / host['bare cuLaunchKernel']:7.2f}")
        print(f"2-D / flat            {host['vyre 2-D, torch'] / host['vyre checked, torch']:7.2f}")
        print(f"2-D / flat, new arrays{host['vyre 2-D, new arrays'] / host['vyre, new arrays']:7.2f}")
        for peer in ("Triton", "CuPy RawKernel"):
            if peer in host:
                print(f"checked / {peer.split()[0]:<12}{host['vyre checked, torch'] / host[peer]:7.2f}")
        cached = cached_milliseconds(folder, options.processes)
    for who, milliseconds in cached.items():
        print(f"{who + ' cached':<22}{milliseconds:7.1f} ms to the first launch, imports included")
    print(f"Triton / vyre         {cached['Triton'] / cached['vyre']:7.1f}")
    peer = "CuPy RawKernel" if "CuPy RawKernel" in host else "Triton"
    headline(f"a checked launch / {peer.split()[0]}", host[peer] / host["vyre checked, torch"])
    headline("a cached kernel in a new process / Triton", cached["Triton"] / cached["vyre"])


if __name__ == "__main__":
    main()
