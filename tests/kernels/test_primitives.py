"""`sum`, `cumsum` and `sort`, against NumPy and against the orders that the manual gives."""

import ml_dtypes
import numpy as np
import pytest

import vyre_py as vy
from vyre_py import kernels
from vyre_py.kernels.primitives import launch
from vyre_py.kernels.primitives.job import Job

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = ["reference", "sim", "cpu", GPU]
TILE = 8192
SMALL = launch.Tiling(256, 2, 1, 2)


def floats(size, dtype=np.float32):
    return np.random.default_rng(size).standard_normal(size).astype(dtype)


def any_bits(size, dtype):
    return np.frombuffer(np.random.default_rng(size).bytes(size * np.dtype(dtype).itemsize), dtype).copy()


def assert_same_bits(got, expected):
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def pairwise(x):
    while len(x) > 1:
        x = np.append(x[:-1:2] + x[1::2], x[len(x) & -2 :])
    return x[0]


def doubling_scan(x):
    """Along the last axis: the exclusive sums, and the total."""
    x = x.copy()
    for distance in (1, 2, 4, 8, 16):
        x[..., distance:] = x[..., distance:] + x[..., :-distance]
    return np.insert(x[..., :-1], 0, -0.0, axis=-1), x[..., -1]


def padded(x, multiple):
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)], constant_values=-0.0)


def documented_cumsum(x):
    runs = np.cumsum(padded(x, TILE).reshape(-1, 8, 8, 32, 4), axis=-1, dtype=x.dtype)
    runs_before, rows = doubling_scan(runs[..., -1])
    rows = np.cumsum(np.insert(rows, 0, -0.0, axis=-1), axis=-1, dtype=x.dtype)
    warps_before, tiles = doubling_scan(padded(rows[..., -1], 32))
    levels, tiles_before = [[], [], [], []], []
    for tile, total in enumerate(tiles):
        before = x.dtype.type(-0.0)
        levels[0].append(total)
        for level in range(3):
            own = tile >> 5 * level
            left = padded(np.array([*levels[level][own & -32 : own], -0.0], x.dtype), 32)
            for half in (16, 8, 4, 2, 1):
                left = left[:half] + left[half:]
            before += left[0]
            if (tile + 1) % (32 << 5 * level) == 0:
                levels[level + 1].append(before + total)
        tiles_before.append(before)
    outer = np.array(tiles_before)[:, None] + warps_before[:, :8]
    sums = runs + (rows[..., :-1, None] + runs_before)[..., None] + outer[..., None, None, None]
    return sums.ravel()[: len(x)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_sum_is_pairwise(device):
    for size in (1, 1000, 3 * TILE + 5):
        assert_same_bits(kernels.sum(floats(size), device=device), pairwise(floats(size)))
    assert_same_bits(kernels.sum(np.float32([]), device=device), np.float32(0))
    assert_same_bits(kernels.sum(np.float32([-0.0] * 3), device=device), np.float32(-0.0))


def test_no_tiling_changes_a_sum():
    x = floats(70_001)
    with Job(x, None, "sim", None) as job:
        assert_same_bits(launch.sum(job, job.result((), ["f32"]), launch.Tiling(32, 2)), pairwise(x))


@pytest.mark.parametrize("device", DEVICES)
def test_a_prefix_sum_has_its_documented_order(device):
    tiles = {"cuda": 3000, "cpu": 70}.get(device, 34)
    x = floats(tiles * TILE + 77)
    got = kernels.cumsum(x, device=device)
    assert_same_bits(got, documented_cumsum(x))
    np.testing.assert_allclose(got, np.cumsum(x, dtype=np.float64), atol=4e-3)
    assert_same_bits(kernels.cumsum(x[:1001], device=device), got[:1001])


@pytest.mark.parametrize("device", ["sim", GPU])
def test_sums_of_other_types(device):
    x = any_bits(TILE + 9, np.int32)
    assert_same_bits(kernels.sum(x > 0, device=device), (x > 0).sum(dtype=np.int64))
    assert_same_bits(kernels.cumsum(x, device=device), x.cumsum(dtype=np.int64))
    assert_same_bits(kernels.cumsum(x, np.zeros_like(x), device=device), x.cumsum(dtype=np.int32))
    x = floats(2 * TILE + 9, ml_dtypes.bfloat16)
    assert_same_bits(kernels.sum(x, device=device), pairwise(np.float32(x)).astype(x.dtype))
    assert_same_bits(kernels.cumsum(x, device=device), documented_cumsum(np.float32(x)).astype(x.dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_a_sort_keeps_every_bit_and_puts_nans_last(device):
    x = any_bits({"cuda": 900 * TILE, "sim": 2 * TILE, "cpu": TILE}.get(device, 1024) + 100, np.float32)
    x[:6] = 0.0, -0.0, np.inf, -np.inf, 0.0, -0.0
    with Job(x, None, device, None) as job:
        # Checking the default's unrolled code for races takes ten seconds.
        got = launch.sort(job, job.result(x.shape, ["f32"]), SMALL if device == "reference" else None)
    assert np.isnan(x).any()
    np.testing.assert_array_equal(got, np.sort(x))
    np.testing.assert_array_equal(np.sort(got.view(np.uint32)), np.sort(x.view(np.uint32)))
    assert np.signbit(got[got == 0]).tolist() == [True, True, False, False]


@pytest.mark.parametrize("device", ["sim", GPU])
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.float64])
def test_a_sort_in_place_of_other_types(device, dtype, monkeypatch):
    if device == "sim":
        monkeypatch.setattr(launch, "SORT", SMALL)
    x = any_bits(TILE + 8, dtype).reshape(2, -1)
    expected = np.sort(x, axis=None)
    assert kernels.sort(x, x, device=device) is x
    np.testing.assert_array_equal(x.ravel(), expected)


@pytest.mark.parametrize("device", ["sim", GPU])
def test_tensors_give_tensors_and_need_no_alignment(device):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(floats(TILE + 2)).to("cuda" if device == "cuda" else "cpu")[1:]
    host = x.cpu().numpy()
    assert_same_bits(kernels.sum(x, device=device).cpu().numpy(), pairwise(host))
    assert_same_bits(kernels.cumsum(x, device=device).cpu().numpy(), documented_cumsum(host))
    assert torch.equal(kernels.sort(x, device=device), x.sort().values)


def test_empty_arrays():
    for function in (kernels.cumsum, kernels.sort):
        assert_same_bits(function(np.zeros((0, 3), np.float32), device="sim"), np.float32([]))


@pytest.mark.parametrize("device", DEVICES)
def test_a_view_is_read_in_c_order(device):
    cube = floats(7 * 9 * 11).reshape(7, 9, 11)
    for x in (cube.T[::-1, 1:, ::2], cube[1, :, 2], np.broadcast_to(cube[0, 0], (3, 11))):
        assert_same_bits(kernels.sum(x, device=device), pairwise(x.ravel()))


def test_a_view_of_a_tensor_gives_a_tensor(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(launch, "SORT", SMALL)
    x = torch.tensor([[3, -1, 4], [1, -5, 9]], dtype=torch.int8).T
    assert torch.equal(kernels.cumsum(x, device="sim"), x.flatten().cumsum(0))
    assert torch.equal(kernels.sort(x, device="sim"), x.flatten().sort().values)


@pytest.mark.parametrize(
    ("function", "x", "out", "message"),
    [
        (kernels.sum, [1.0], None, "`x` is of type list"),
        (kernels.sum, np.zeros(4, np.complex64), None, "`x` holds complex64"),
        (kernels.sum, floats(4), 0, "no `axis`"),
        (kernels.cumsum, floats(4), floats(8)[::2], "`out` is a strided"),
        (kernels.cumsum, (both := floats(6))[:4], both[2:], "`out` shares memory with `x`"),
        (kernels.cumsum, floats(8), floats(7), "`out` has 7 elements"),
        (kernels.sort, floats(8), floats(8, np.float64), "`out` holds float64"),
        (kernels.sort, floats(1), np.frombuffer(b"1234", np.float32), "`out` is read-only"),
        (kernels.sort, np.zeros(2, bool), None, "`x` holds bool"),
    ],
)
def test_wrong_arguments(function, x, out, message):
    with pytest.raises(vy.LaunchError, match=message):
        function(x, out, device="sim")
