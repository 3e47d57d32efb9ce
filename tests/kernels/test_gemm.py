"""The contract of `docs/gemm.md`, on every device."""

import itertools
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import vyre_py as vy
from vyre_py.gate import check
from vyre_py.gate.targets import find_target
from vyre_py.ir.limits import LARGE_KERNEL_OPERATIONS
from vyre_py.kernels import gemm
from vyre_py.kernels.gemm import launch, programs, tilings
from vyre_py.runtime import assemble, compile_to_ptx

BF16 = ml_dtypes.bfloat16
TIERS = [(np.float32, False), (BF16, True)]
LAYOUTS = {"forward": (True, False), "backward_dx": (True, True), "backward_dw": (False, False)}
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def normal(shape, type, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(type)


def whole(shape, type, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(type)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found.view(f"u{found.itemsize}"), expected.view(f"u{found.itemsize}"))


def nearest_f32(exact):
    guess = np.float32(float(exact))
    around = [np.nextafter(guess, np.float32(-np.inf)), guess, np.nextafter(guess, np.float32(np.inf))]
    return min(
        around, key=lambda value: (abs(Fraction(float(value)) - exact), int(value.view(np.uint32)) & 1)
    )


def documented_sum(left, right, start, segment):
    """Chains of fma, one for each segment, added in ascending order."""
    parts = []
    for first in range(0, len(left), segment):
        total = np.float32(0 if first else start)
        for a, b in zip(left[first : first + segment], right[first : first + segment], strict=True):
            total = nearest_f32(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(total)))
        parts.append(total)
    return sum(parts[1:], parts[0])


@pytest.mark.parametrize("device", ["reference", "sim:sm_80", "sim:sm_90a", GPU])
@pytest.mark.parametrize(("type", "tensor_cores"), TIERS)
@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (19, 37, 35), (24, 72, 40)])
def test_every_shape(device, type, tensor_cores, shape):
    m, k, n = shape
    x, w, dy, bias = whole((m, k), type, 1), whole((k, n), type, 2), whole((m, n), type, 3), whole(n, type, 4)
    wide_x, wide_w, wide_dy = (array.astype(np.float32) for array in (x, w, dy))
    options = {"tensor_cores": tensor_cores, "device": device}
    assert_same_bits(
        gemm.forward(x, w, bias, **options), (wide_x @ wide_w + bias.astype("f") + 0).astype(type)
    )
    assert_same_bits(gemm.backward_dx(dy, w, **options), (wide_dy @ wide_w.T + 0).astype(type))
    dw = np.ones((k, n), np.float32)
    assert gemm.backward_dw(x, dy, dw, **options) is dw
    assert_same_bits(dw, 1 + wide_x.T @ wide_dy)


def test_the_plain_tier_sums_in_the_documented_order(device):
    x, w, bias = normal((1, 2100), "f", 1), normal((2100, 2), "f", 2), normal(2, "f", 3)
    expected = np.array([[documented_sum(x[0], w[:, j], bias[j], 1024) for j in range(2)]])
    assert_same_bits(gemm.forward(x, w, bias, device=device), expected)
    expected = np.array([[documented_sum(x[0], w[:, j], 0, 1024) for j in range(2)]])
    assert_same_bits(gemm.backward_dx(x, w.T.copy(), device=device), expected)


def test_a_gradient_is_summed_in_the_documented_order_and_then_added(device):
    x, dy, dw = normal((600, 1), "f", 1), normal((600, 2), "f", 2), normal((1, 2), "f", 3)
    expected = dw + np.array([documented_sum(x[:, 0], dy[:, j], 0, 256) for j in range(2)])
    assert_same_bits(gemm.backward_dw(x, dy, dw, device=device), expected)


@pytest.mark.parametrize("device", ["reference", GPU])
@pytest.mark.parametrize(("m", "tensor_cores"), [(0, True), (24, True), (600, False)])
def test_a_gradient_that_replaces_dw_is_the_same_sum_rounded_once(device, m, tensor_cores):
    x, dy = normal((m, 8), BF16, 1), normal((m, 16), BF16, 2)
    options = {"tensor_cores": tensor_cores, "device": device}
    added = gemm.backward_dw(x, dy, np.zeros((8, 16), "f"), **options)
    dw = gemm.backward_dw(x, dy, np.full((8, 16), np.nan, BF16), accumulate=False, **options)
    assert_same_bits(dw, added.astype(BF16))


@pytest.mark.parametrize("device", ["sim:sm_90a", GPU])
def test_tensor_cores_keep_the_subnormals_of_a_gradient(device):
    x, dy = (whole((16, width), "f", seed) * np.float32(2.0**-70) for width, seed in ((8, 1), (32, 2)))
    dw = whole((8, 32), "f", 3) * np.float32(2.0**-145)
    expected = (dw + x.T.astype("d") @ dy.astype("d")).astype("f")
    gemm.backward_dw(x.astype(BF16), dy.astype(BF16), dw, tensor_cores=True, device=device)
    assert_same_bits(dw, expected)


@pytest.mark.parametrize("type", [BF16, np.float16])
def test_the_plain_tier_widens_and_rounds_once(device, type):
    x, w, bias = normal((5, 40), type, 1), normal((40, 24), type, 2), normal(24, type, 3)
    wide = gemm.forward(*(array.astype(np.float32) for array in (x, w, bias)), device=device)
    assert_same_bits(gemm.forward(x, w, bias, device=device), wide.astype(type))
    assert_same_bits(gemm.forward(x, w, bias.astype("f"), np.empty_like(wide), device=device), wide)


@pytest.mark.parametrize("device", ["reference", "sim:sm_90", "sim:sm_90a", GPU])
def test_tensor_cores_give_what_was_recorded_on_a_hopper_gpu(device):
    recorded = np.load(Path(__file__).parent.parent / "data" / "hopper_wgmma.npz")
    x, w = (recorded[name].view(np.float16) for name in ("x", "w"))
    y = recorded["y"]
    options = {"tensor_cores": True, "device": device}
    assert_same_bits(gemm.forward(x, w, out=np.empty_like(y), **options), y)
    assert_same_bits(gemm.backward_dx(x, w.T.copy(), np.empty_like(y), **options), y)
    assert_same_bits(gemm.backward_dw(x.T.copy(), w, np.zeros_like(y), **options), y)


@pytest.mark.parametrize("device", ["sim:sm_80", "sim:sm_90a", GPU])
@pytest.mark.parametrize("rows", [8, 72])
def test_tensor_cores_add_segments_of_4096(device, rows):
    x, w, bias = normal((rows, 4200), BF16, 1), normal((4200, 8), BF16, 2), normal(8, "f", 3)

    def product(span, start):
        out = np.empty((rows, 8), np.float32)
        return gemm.forward(x[:, span].copy(), w[span], start, out, tensor_cores=True, device=device)

    assert_same_bits(
        product(slice(None), bias), product(slice(4096), bias) + product(slice(4096, None), None)
    )


def test_a_zero_is_positive_whatever_pads_the_sum(device):
    for k in (0, 3, 128):
        y = gemm.forward(np.zeros((1, k), "f"), -np.ones((k, 4), "f"), -np.zeros(4, "f"), device=device)
        assert_same_bits(y, np.zeros((1, 4), "f"))


@pytest.mark.parametrize(("type", "tensor_cores"), TIERS)
def test_a_nan_stays_in_its_row_and_column(device, type, tensor_cores):
    x, w = whole((19, 37), type), whole((37, 35), type)
    x[5, 0], w[1, 0] = np.inf, np.nan
    is_finite = np.isfinite(gemm.forward(x, w, tensor_cores=tensor_cores, device=device))
    np.testing.assert_array_equal(is_finite, np.outer(np.arange(19) != 5, np.arange(35) != 0))


def variant_for(tiling, function):
    type, accumulate = "f32" if tiling.is_plain else "bf16", function == "backward_dw"
    return tilings.Variant(
        type, type, "f32" if accumulate else type, *LAYOUTS[function], True, True, True, accumulate
    )


def run_with(tiling, function, device):
    """One product of ragged size, with several tiles for each persistent workgroup."""
    m, k, n = min(tiling.rows + 8, 136), 264 if tiling.is_plain else 328, 136
    variant, type = variant_for(tiling, function), np.float32 if tiling.is_plain else BF16
    product = launch.Product(m, k, n, *LAYOUTS[function], variant.accumulate, 1024, type is BF16)
    a, b = normal((136, k), type, 1)[:m], normal((k, n), type, 2)
    c = normal((136, n), np.float32 if variant.accumulate else type, 3)[:m]
    stored = (a if variant.a_along_k else a.T.copy(), b.T.copy() if variant.b_along_k else b)
    kernel = programs.product_kernel(tiling, variant, device)
    run = launch.launcher(product, tiling, kernel, tilings.Machine(None, 1))
    run(True, stored[0][None], stored[1][None], b[0].copy(), c[None], None)
    return c


@pytest.fixture(scope="module")
def results_on_the_reference():
    first = {family: next(t for t in tilings.TILINGS if t.family == family) for family in ("plain", "hopper")}
    return {(f, function): run_with(first[f], function, "reference") for f in first for function in LAYOUTS}


def tiling_name(tiling):
    return f"{tiling.family}-{tiling.rows}x{tiling.cols}x{tiling.depth}"


@pytest.mark.parametrize("family", sorted({tiling.family for tiling in tilings.TILINGS}))
def test_the_reference_finds_no_fault_in_a_kernel_that_reuses_its_stages(results_on_the_reference, family):
    fitting = [t for t in tilings.TILINGS if t.family == family and t.suits(variant_for(t, "forward"))]
    tiling = min(fitting, key=lambda t: abs(t.rows - 16))._replace(stages=2)
    found = run_with(tiling, "forward", "reference")
    expected = results_on_the_reference["plain" if tiling.is_plain else "hopper", "forward"]
    assert_same_bits(found, expected[: len(found)])


def test_the_reference_finds_no_race_where_subgroups_transpose_tiles_for_each_other():
    """Five steps of k, so that each stage is reused."""
    tiling = tilings.Tiling("hopper_plain", 128, 64, 32, 128, (8, 8), 3, 1, 1, 0)
    constants = programs.configuration(tiling, variant_for(tiling, "forward")).constants
    kernel = programs.compiled(tiling.family, {**constants, "UNROLLED": 2}, "reference")["gemm"]
    x, w, y = whole((1, 3, 132), "f", 1), whole((1, 132, 4), "f", 2), np.empty((1, 3, 4), "f")
    kernel(1024, False, x, w, w[0, 0], y, grid=1)
    np.testing.assert_array_equal(y, x @ w)


@pytest.mark.parametrize("device", ["sim:sm_90a", GPU])
@pytest.mark.parametrize("tiling", tilings.TILINGS, ids=tiling_name)
def test_every_kernel_of_a_tier_gives_the_same_bits(results_on_the_reference, tiling, device):
    for function in LAYOUTS:
        if tiling.suits(variant_for(tiling, function)):
            found = run_with(tiling, function, device)
            expected = results_on_the_reference["plain" if tiling.is_plain else "hopper", function]
            assert_same_bits(found, expected[: len(found)])


@pytest.mark.parametrize("sm", [75, 80, 86, 89, "sm_90a", 120])
def test_kernels_assemble_without_spills(sm):
    """Each tiling in one layout a target; benchmarks/gemm_resources.py goes through all of them."""
    target = find_target(sm)
    for tiling in (tiling for tiling in tilings.TILINGS if tiling.runs_on(target)):
        variants = [variant_for(tiling, function) for function in np.roll(list(LAYOUTS), -target.sm)]
        variant = next(filter(tiling.suits, variants))
        # Held results need `set_registers`, which nvJitLink drops. A launch takes another assembler for them.
        config = programs.configuration(tiling._replace(held=0) if tiling.rows > 64 else tiling, variant)
        ptx = compile_to_ptx(programs.program(tiling.family), config, sm)
        used = assemble(ptx, sm).kernels["gemm"]
        assert (used.stack_bytes, used.spill_store_bytes) == (0, 0), tiling
        assert used.shared_bytes <= tiling.shared_bytes() <= target.max_shared_bytes, tiling
        assert "atom." not in ptx and "red." not in ptx.replace("shared.", "").replace(".pred", "")


def test_no_kernel_is_so_large_that_compiling_it_warns():
    for tiling, function in itertools.product(tilings.TILINGS, LAYOUTS):
        if tiling.suits(variant := variant_for(tiling, function)):
            checked = check(
                programs.program(tiling.family), programs.configuration(tiling, variant), "sm_90a"
            )
            assert checked.kernels["gemm"].operations <= LARGE_KERNEL_OPERATIONS, (tiling, function)


@pytest.mark.parametrize("source", [np.float32, BF16, np.float16])
@pytest.mark.parametrize("target", [np.float32, BF16, np.float16])
def test_cast(device, source, target):
    x = (normal((3, 343), "f") * np.logspace(-9, 4, 343, dtype="f")).astype(source)
    assert_same_bits(gemm.cast(x, target, device=device), x.astype(np.float32).astype(target))


def test_device_arrays_stay_on_their_device(device):
    x, w = whole((3, 8), "f"), whole((8, 4), "f", 1)
    y = gemm.forward(vy.DeviceArray(x, device), vy.DeviceArray(w, device))
    assert_same_bits(y.numpy(), x @ w + 0)


X, W = np.zeros((2, 4), "f"), np.zeros((4, 6), "f")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gemm.forward(X, X), r"`w` has the shape \(2, 4\)"),
        (lambda: gemm.forward(X[0], W), "two axes"),
        (lambda: gemm.forward(X, W.astype(BF16)), "`w` holds bf16"),
        (lambda: gemm.forward(X.astype("d"), W), "`x` holds float64"),
        (lambda: gemm.forward([[1.0]], W), "`x` is a list"),
        (lambda: gemm.forward(X, W, np.zeros(5, "f")), "`bias` has the shape"),
        (lambda: gemm.forward(X, W, out=np.zeros((2, 6), BF16), device="sim"), "`out` holds bf16"),
        (
            lambda: gemm.forward(X, np.zeros((8, 12), "f")[::2, ::2]),
            "`w` has the shape .* nor are its columns",
        ),
        (lambda: gemm.forward(X, np.eye(4, dtype="f"), out=X, device="sim"), "overlap"),
        (lambda: gemm.backward_dx(X, W), "`w` has the shape"),
        (lambda: gemm.backward_dw(X, X, np.zeros((4, 4), BF16)), "`dw` holds bf16"),
        (lambda: gemm.cast(X, "i32"), "cannot cast"),
        (
            lambda: gemm.forward(X.astype(BF16), W.astype(BF16), tensor_cores=True, device="sim:sm_75"),
            "sm_80",
        ),
    ],
)
def test_refusals(call, words):
    with pytest.raises(vy.VyreError, match=words):
        call()


def test_the_rows_may_have_several_axes():
    x, w, dy = whole((2, 3, 8), "f"), whole((8, 4), "f", 1), whole((2, 3, 4), "f", 2)
    assert_same_bits(gemm.forward(x, w, device="sim"), x @ w + 0)
    assert_same_bits(gemm.backward_dx(dy, w, np.empty_like(x), device="sim"), dy @ w.T + 0)
    dw = gemm.backward_dw(x, dy, np.zeros_like(w), device="sim")
    assert_same_bits(dw, np.einsum("abk,abn->kn", x, dy) + 0)
    for wrong in (
        lambda: gemm.forward(x, np.stack([w] * 3)),
        lambda: gemm.backward_dw(x, dy.reshape(3, 2, 4), dw),
    ):
        with pytest.raises(vy.LaunchError, match=r"has (the shape|a batch)"):
            wrong()
