"""Complex numbers in `@vy.kernel`, held against Python and NumPy."""

import cmath
import math

import numpy as np
import pytest

import vyre_py as vy

TYPES = [np.complex64, np.complex128]
SHIFT = 0.1 - 0.3j


def samples(dtype, count=64):
    parts = np.random.default_rng(0).normal(size=(2, 2, count)) * 2
    z, w = (parts[:, 0] + 1j * parts[:, 1]).astype(dtype)
    z[:4] = [-4, complex(-4, -0.0), 3j, 1]
    return z, w


@vy.function
def formulas(z, w, k):
    r, turn = w.real.real + w.real.imag, 2j * math.pi / 8
    if k == 0:
        return z * w - z.conjugate() + SHIFT
    if k == 1:
        return z / w + 1 / z - z / r
    if k == 2:
        return (r - z) * 2j + (z + r) * r + -w * turn
    if k == 3:
        return z**3 + z**-2 + z**0
    if k == 4:
        return z**w
    if k == 5:
        return cmath.exp(z) + cmath.rect(r, w.imag)
    if k == 6:
        return np.sqrt(z)
    if k == 7:
        return cmath.log(z)
    if k == 8:
        return np.sin(z) * cmath.cos(w)
    if k == 9:
        return complex(abs(z), np.angle(w))
    return np.conj(w) if z == 1 or z != z else 0


@vy.kernel(workgroup=64)
def table(z: vy.In, w: vy.In, y: vy.Out):
    i = vy.global_id.x
    for k in range(y.shape[0]):
        y[k, i] = formulas(z[i], w[i], k)


@pytest.mark.parametrize("dtype", TYPES)
def test_results_are_pythons(dtype):
    (z, w), y = samples(dtype), np.zeros((11, 64), dtype)
    table(z, w, y, grid=1, device="reference")
    expected = [[formulas(a, b, k) for a, b in zip(z.tolist(), w.tolist(), strict=True)] for k in range(11)]
    np.testing.assert_allclose(y, expected, rtol=32 * np.finfo(dtype).eps)


@vy.kernel(workgroup=64)
def iterate(c: vy.In, scale: complex, z: vy.InOut, total: vy.Out):
    i = vy.global_id.x
    value = z.dtype(0)
    for _ in range(3):
        value = value * value + c[i]
    value *= 0.5
    z[i] -= value * z.dtype(scale)
    z.imag[i] += 1
    everyone = vy.workgroup_add(vy.shuffle_xor(c[i], 1))
    if i == 0:
        total[0] = everyone


@pytest.mark.parametrize("device", ["reference", "sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", TYPES)
def test_exact_arithmetic_on_each_device(dtype, device):
    c = (np.arange(64) % 5 - 1j * (np.arange(64) % 3)).astype(dtype)
    z, total = np.ones(128, dtype), np.zeros(1, dtype)
    iterate(c, 2j, z[::-2], total, grid=1, device=device)
    assert z[::-2].tolist() == [1 + 1j - ((v * v + v) ** 2 + v) * 1j for v in c.tolist()]
    assert (z[::2] == 1).all() and total[0] == c.sum()


def test_division_and_roots_do_not_overflow():
    @vy.kernel(workgroup=1)
    def large(z: vy.InOut[np.complex64]):
        z[2] = z[0] / z[1]
        z[3] = cmath.sqrt(z[0]) * 1e-19
        z[4] = cmath.sqrt(z[4]) + z[4] ** (2 + 0j)

    large(z := np.complex64([3e38j, 1e38 + 1e38j, 0, 0, 0]), grid=1, device="reference")
    np.testing.assert_allclose(z[2:], [1.5 + 1.5j, cmath.sqrt(3j), 0], rtol=1e-6)


def test_pytorchs_tensors():
    torch = pytest.importorskip("torch")
    for dtype in (torch.complex64, torch.complex128):
        c, z, total = (
            torch.full((64,), 1j, dtype=dtype),
            torch.zeros(64, dtype=dtype),
            torch.zeros(1, dtype=dtype),
        )
        iterate(c, 2, z, total, grid=1, device="cpu")
        assert (z[5].item(), total.item()) == (2j, 64j)
    with pytest.raises(vy.LaunchError, match="conjugated"):
        iterate(c.conj(), 2, z, total, grid=1, device="cpu")


def orders(z: vy.InOut, x: vy.In):
    z[0] = max(z[0], z[1])


def compares(z: vy.InOut, x: vy.In):
    if z[0] < 1:
        z[0] = 0


def mixes_widths(z: vy.InOut, x: vy.In):
    z[0] *= x[0]


def starts_real(z: vy.InOut, x: vy.In):
    total = 0.0
    total += z[0]


def takes_a_real_function(z: vy.InOut, x: vy.In):
    z[0] = math.exp(z[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (orders, "complex numbers have no order"),
        (compares, "complex numbers have no `<`"),
        (mixes_widths, r"(?s)complex64 and f64.*np.complex128\(z\)"),
        (starts_real, "`total` is f32, and cannot become complex64"),
        (takes_a_real_function, "`math.exp` takes no complex number"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(vy.ValidationError, match=message):
        vy.kernel(workgroup=1)(function)(np.zeros(2, np.complex64), np.zeros(1), grid=1, device="reference")


def test_the_other_width_is_refused_at_launch():
    @vy.kernel(workgroup=1)
    def clear(z: vy.Out[np.complex64]):
        z[0] = 0

    with pytest.raises(vy.LaunchError, match="buffer of complex64, and was given an array of complex128"):
        clear(np.zeros(1, complex), grid=1, device="reference")
