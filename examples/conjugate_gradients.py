"""Conjugate gradients for a sparse matrix, with every iteration in one launch."""

import numpy as np

import vyre_py as vy
from vyre_py.runtime import find_device

THREADS = 128


@vy.function
def grid_add(value: vy.f64, partial: vy.InOut[vy.f64]) -> vy.f64:
    """Every thread gets the same bits, so all workgroups agree about when to stop."""
    value = vy.workgroup_add(value)
    if vy.local_id.x == 0:
        partial[vy.workgroup_id.x] = value
    vy.grid_barrier()
    total = vy.f64(0)
    for k in range(vy.local_id.x, vy.num_workgroups.x, THREADS):
        total += partial[k]
    vy.grid_barrier()
    return vy.workgroup_add(total)


@vy.kernel(workgroup=THREADS)
def solve(
    starts: vy.In[vy.u32],
    columns: vy.In[vy.u32],
    values: vy.In[vy.f64],
    x: vy.InOut[vy.f64],
    r: vy.InOut[vy.f64],
    p: vy.InOut[vy.f64],
    ap: vy.InOut[vy.f64],
    partial: vy.InOut[vy.f64],
    tolerance: vy.f64,
) -> None:
    """The matrix is in CSR form. `x` and `p` start as zeros, and `r` as the right-hand side."""
    first, stride = vy.global_id.x, vy.num_workgroups.x * THREADS
    previous = vy.f64(1)
    for _ in range(len(x)):
        own = vy.f64(0)
        for i in range(first, len(x), stride):
            own += r[i] * r[i]
        residual = grid_add(own, partial)
        if residual <= tolerance * tolerance:
            break
        for i in range(first, len(x), stride):
            p[i] = r[i] + residual / previous * p[i]
        vy.grid_barrier()
        own = vy.f64(0)
        for i in range(first, len(x), stride):
            ap[i] = 0
            for k in range(starts[i], starts[i + 1]):
                ap[i] += values[k] * p[columns[k]]
            own += p[i] * ap[i]
        alpha = residual / grid_add(own, partial)
        for i in range(first, len(x), stride):
            x[i] += alpha * p[i]
            r[i] -= alpha * ap[i]
        previous = residual


def main(n: int = 600, device: str = "auto") -> None:
    a = 4 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    b = np.random.default_rng(0).standard_normal(n)
    rows, columns = np.nonzero(a)
    csr = np.uint32(np.searchsorted(rows, np.arange(n + 1))), np.uint32(columns), a[rows, columns]
    grid = min(-(-n // THREADS), find_device(device).multiprocessors)
    x, p, ap = np.zeros((3, n))
    solve(*csr, x, b.copy(), p, ap, np.zeros(grid), 1e-10, grid=grid, device=device)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-9)
    print("The solution matches NumPy's.")


if __name__ == "__main__":
    main()
