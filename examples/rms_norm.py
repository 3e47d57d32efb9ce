"""RMS normalization of rows, for any float type and any strides: plainly, and with 16-byte accesses."""

import math
from typing import Annotated

import numpy as np

import vyre_py as vy

THREADS = 256


@vy.function
def square(v):
    return v * v


@vy.kernel(workgroup=256)
def rms_norm(x: vy.In, w: vy.In, y: vy.Out, eps: vy.f32):
    row, cols = vy.workgroup_id.x, x.shape[1]
    total = 0.0
    for c in range(vy.local_id.x, cols, 256):
        total += square(vy.f32(x[row, c]))
    scale = vy.rsqrt(vy.workgroup_add(total) / vy.f32(cols) + eps)
    for c in range(vy.local_id.x, cols, 256):
        y[row, c] = y.dtype(vy.f32(x[row, c]) * scale * vy.f32(w[c]))


@vy.kernel(workgroup=THREADS)
def fast_rms_norm(x: vy.In, w: Annotated[vy.In, vy.shape("cols")], y: vy.Out, eps: vy.f32, cols: vy.Const):
    row, lanes = vy.workgroup_id.x, 16 // x.dtype.itemsize
    held = vy.private(vy.f32, (math.ceil(cols / (THREADS * lanes)), lanes))
    total = 0.0
    for k in vy.unroll(range(len(held))):
        v = vy.f32(vy.load_vector(x[row], (k * THREADS + vy.local_id.x) * lanes, lanes))
        vy.store(held[k], 0, v)
        total += v @ v
    scale = vy.rsqrt(vy.workgroup_add(total) / cols + eps)
    for k in vy.unroll(range(len(held))):
        c = (k * THREADS + vy.local_id.x) * lanes
        v = vy.load_vector(held[k], 0, lanes) * scale * vy.f32(vy.load_vector(w, c, lanes))
        vy.store(y[row], c, y.dtype(v))


def expected(x, w, eps):
    x, w = x.astype(np.float64), w.astype(np.float64)
    return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * w


def main(device="auto"):
    random = np.random.default_rng(0)
    for dtype, tolerance in [(np.float32, 1e-6), (vy.bf16, 2**-8)]:
        x, w = random.standard_normal((3, 2100)).astype(dtype), random.random(2100).astype(dtype)
        y, z = np.zeros((2, *x.shape), dtype)
        rms_norm(x, w, y, 1e-5, grid=len(x), device=device)
        fast_rms_norm(x, w, z, 1e-5, len(w), grid=len(x), device=device)
        for result in (y, z):
            np.testing.assert_allclose(result.astype(np.float64), expected(x, w, 1e-5), rtol=tolerance)
    print("Both match NumPy.")


if __name__ == "__main__":
    main()
