"""Conjugate gradients for a sparse matrix, with every iteration in one launch."""

import numpy as np

import vyre_py as vy
from vyre_py.runtime import find_device

THREADS = 128


@vy.function
def grid_add(value, partial):
    """Every thread gets the same bits, so all workgroups agree about when to stop."""
    value, total = vy.workgroup_add(value), vy.f64(0)
    if vy.local_id.x == 0:
        partial[vy.workgroup_id.x] = value
    vy.grid_barrier()
    for k in range(vy.local_id.x, len(partial), THREADS):
        total += partial[k]
    vy.grid_barrier()
    return vy.workgroup_add(total)


@vy.kernel(workgroup=THREADS)
def solve(starts: vy.In, columns: vy.In, values: vy.In, state: vy.InOut, partial: vy.InOut, tolerance: float):
    """The matrix is in CSR form. `r` starts as the right-hand side, and the other rows as zeros."""
    x, r, p, ap = state[0], state[1], state[2], state[3]
    first, stride, previous = vy.global_id.x, vy.num_workgroups.x * THREADS, vy.f64(1)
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


def main(n=600, device="auto"):
    a = 4 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    b = np.random.default_rng(0).standard_normal(n)
    rows, columns = np.nonzero(a)
    csr = np.uint32(np.searchsorted(rows, np.arange(n + 1))), np.uint32(columns), a[rows, columns]
    grid = min(-(-n // THREADS), find_device(device).multiprocessors)
    state = np.outer([0, 1, 0, 0], b)
    solve(*csr, state, np.zeros(grid), 1e-10, grid=grid, device=device)
    np.testing.assert_allclose(state[0], np.linalg.solve(a, b), atol=1e-9)
    print("The solution matches NumPy's.")


if __name__ == "__main__":
    main()
