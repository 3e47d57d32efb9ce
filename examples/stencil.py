"""Heat flow in a cube, by a 7-point stencil. The kernel writes a slice, so the faces keep their values."""

import numpy as np

import vyre_py as vy


@vy.kernel(workgroup=(32, 4, 2))
def diffuse(u: vy.In, interior: vy.Out, rate: float):
    z, y, x = vy.global_id.z, vy.global_id.y, vy.global_id.x
    i, j, k = z + 1, y + 1, x + 1
    near = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
    interior[z, y, x] = u[i, j, k] + u.dtype(rate) * (near - 6 * u[i, j, k])


def main(device="auto"):
    u = np.random.default_rng(0).random((7, 10, 40))
    v, expected, inside = u.copy(), u.copy(), np.s_[1:-1, 1:-1, 1:-1]
    for _ in range(3):
        diffuse(u, v[inside], 0.1, device=device)  # The grid covers the slice.
        u, v = v, u
        around = sum(np.roll(expected, shift, axis) for axis in range(3) for shift in (1, -1))
        expected[inside] += 0.1 * (around - 6 * expected)[inside]
    np.testing.assert_array_equal(u, expected)
    print("The temperatures match NumPy's.")


if __name__ == "__main__":
    main()
