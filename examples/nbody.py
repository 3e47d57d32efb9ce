"""The gravitational pull on each of N bodies. A body is a row: x, y, z and mass."""

import numpy as np

import vyre_py as vy

THREADS, SOFTENING = 128, 0.01


@vy.kernel(workgroup=THREADS)
def accelerations(bodies: vy.In, pulls: vy.Out):
    tile = vy.shared(bodies.dtype, (THREADS, 4))
    here, pull = vy.load_vector(bodies[vy.global_id.x], 0, 3), vy.vec(bodies.dtype, 3)(0)
    for first in range(0, len(bodies), THREADS):
        # A body past the end reads as zeros, and so has no mass.
        vy.store(tile[vy.local_id.x], 0, vy.load_vector(bodies[first + vy.local_id.x], 0, 4))
        vy.barrier()
        for other in tile:
            offset = vy.load_vector(other, 0, 3) - here
            pull += offset * other[3] * vy.rsqrt(offset @ offset + SOFTENING) ** 3
        vy.barrier()
    vy.store(pulls[vy.global_id.x], 0, pull)


def main(device="auto"):
    bodies = np.random.default_rng(0).random((150, 4), np.float32)
    pulls = np.zeros((len(bodies), 3), np.float32)
    accelerations(bodies, pulls, grid=-(-len(bodies) // THREADS), device=device)
    offsets = np.float64(bodies[None, :, :3]) - bodies[:, None, :3]
    strengths = bodies[:, 3] * ((offsets**2).sum(axis=2) + SOFTENING) ** -1.5
    np.testing.assert_allclose(pulls, np.einsum("ijk,ij->ik", offsets, strengths), atol=1e-3)
    print("The accelerations match NumPy's.")


if __name__ == "__main__":
    main()
