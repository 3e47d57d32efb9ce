"""A workgroup's reductions and scan, against the order that the manual gives."""

import functools

import ml_dtypes
import numpy as np
import pytest

import vyre_py as vy

SOURCE = """
type T = f32;
const X = 32;
const Y = 1;
const LANES = 1;

kernel trees(x: in T[], add: out T[], least: out T[], most: out T[], scan: out T[]) workgroup(X, Y) {
    let i = LANES * ((workgroup_id.x * Y + local_id.y) * X + local_id.x);
    let v = load(x, i, LANES);
    store(add, i, workgroup_add(v));
    store(least, i, workgroup_min(v));
    store(most, i, workgroup_max(v));
    store(scan, i, workgroup_scan_add(v));
}
"""
DTYPES = {"f32": np.float32, "f64": np.float64, "bf16": ml_dtypes.bfloat16, "i8": np.int8, "u64": np.uint64}


def pairwise(values):
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return pairwise(values[:half]) + pairwise(values[half:])


@pytest.mark.parametrize(
    ("type", "x", "y", "lanes", "width"),
    [
        ("f32", 256, 1, 1, 32),
        ("f32", 32, 5, 2, 32),
        ("f32", 7, 3, 1, 32),
        ("f32", 1, 1, 1, 32),
        ("f64", 44, 1, 2, 4),
        ("bf16", 24, 1, 2, 8),
        ("i8", 96, 1, 1, 32),
        ("u64", 32, 1, 1, 32),
    ],
)
@pytest.mark.parametrize("device", ["reference", "sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_order_is_pairwise_at_any_size_and_width(device, type, x, y, lanes, width):
    dtype, random = DTYPES[type], np.random.default_rng(x)
    if type[0] in "iu":
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, x * y, lanes), dtype)
    else:
        values = (random.normal(size=(3, x * y, lanes)) * 100).astype(dtype)
        values[1] = -0.0
        values[2, 0] = np.nan
    config = vy.DispatchConfig(constants={"T": type, "X": x, "Y": y, "LANES": lanes})
    kernel = vy.compile(vy.parse(SOURCE), config, device=device, subgroup_size=width)["trees"]
    add, least, most, scan = results = np.zeros((4, *values.shape), dtype)
    kernel(values.ravel(), *(result.reshape(-1) for result in results), grid=3)
    for group, given in enumerate(values):
        sums = np.array([pairwise(given[: k + 1]) for k in range(x * y)])
        extremes = [functools.reduce(function, given) for function in (np.fmin, np.fmax)]
        for got, expected in zip((scan, add, least, most), (sums, sums[-1], *extremes), strict=True):
            same = (got[group] == expected) & (np.signbit(got[group]) == np.signbit(expected))
            assert (same | (np.isnan(got[group]) & np.isnan(expected))).all()


def test_a_program_keeps_its_own_function_of_that_name():
    program = vy.parse("""
        fn workgroup_add(a: u32, b: u32) -> u32 { return a * b; }
        kernel k(y: out u32[]) workgroup(2) { if local_id.x == 0 { y[0] = workgroup_add(6, 7); } }
    """)
    y = np.zeros(1, np.uint32)
    vy.compile(program, device="sim")["k"](y, grid=1)
    assert y[0] == 42


def test_a_sum_is_uniform_and_a_scan_is_not():
    source = "kernel k() workgroup(64) {{ if {}(local_id.x) > 9 {{ barrier(); }} }}"
    vy.program_to_ptx(vy.parse(source.format("workgroup_add")))
    with pytest.raises(vy.ValidationError, match="divergent-barrier"):
        vy.program_to_ptx(vy.parse(source.format("workgroup_scan_add")))
