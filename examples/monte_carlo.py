"""Pi from random points in a square. The estimate has the same bits on every device."""

import numpy as np

import vyre_py as vy

rng = vy.library("std.random")


@vy.kernel(workgroup=64)
def estimate_pi(seed: int, points: int, out: vy.Out[vy.f32]) -> None:
    thread, inside = vy.global_id.x, 0
    for k in range(points):
        p = rng.uniform(vy.f32x2, seed, thread, k)
        if p[0] ** 2 + p[1] ** 2 <= 1.0:
            inside += 1
    out[thread] = 4.0 * vy.f32(inside) / vy.f32(points)


out = np.zeros(24 * 64, np.float32)
estimate_pi(1, 1000, out, grid=24)
print("pi is about", out.mean())
