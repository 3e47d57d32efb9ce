"""Batches of products, and strided arrays. Each gives the bits of the same product alone and packed."""

import numpy as np
import pytest
from kernels.test_gemm import BF16, GPU, assert_same_bits, normal, whole

import vyre_py as vy
from vyre_py.kernels import gemm
from vyre_py.testing.strided import has_written_gaps, strided_copy

# One of each family of kernels: plain, mma, hopper_plain, hopper_slim and hopper.
FAMILIES = [
    ("sim:sm_80", np.float32, 5),
    ("sim:sm_80", BF16, 5),
    ("reference", np.float32, 5),
    ("sim:sm_90a", BF16, 5),
    ("sim:sm_90a", BF16, 70),
    *(
        pytest.param("cuda", type, m, marks=pytest.mark.gpu)
        for type in (np.float32, BF16)
        for m in (5, 70, 700)
    ),
]


def padded(array, extra=8):
    """With gaps after each row and each matrix."""
    strides = [1]
    for extent in array.shape[:0:-1]:
        strides.insert(0, strides[0] * extent + extra)
    return strided_copy(array, strides)


def exact(a, b):
    return a.astype("f") @ b.astype("f") + 0


@pytest.mark.parametrize(("device", "type", "m"), FAMILIES)
def test_a_strided_batch_in_every_family(device, type, m):
    x, w, bias = whole((3, m, 24), type, 1), whole((3, 40, 24), type, 2), whole(40, type, 3)
    out = padded(np.zeros((3, m, 40), type))
    gemm.forward(padded(x), padded(w), bias, out, transposed=True, tensor_cores=True, device=device)
    assert_same_bits(out.copy(), (exact(x, w.swapaxes(1, 2)) + bias.astype("f")).astype(type))
    assert not has_written_gaps(out)


@pytest.mark.parametrize("device", ["reference", GPU])
def test_each_product_of_a_batch_has_the_bits_that_it_has_alone(device):
    """Their sums have two segments."""
    x, w, bias = normal((2, 3, 1100), "f", 1), normal((2, 1100, 4), "f", 2), normal(4, "f", 3)
    out = padded(np.zeros((2, 3, 4), "f"))
    gemm.forward(x, w, bias, out, device=device)
    assert_same_bits(out.copy(), np.array([gemm.forward(x[i], w[i], bias, device=device) for i in range(2)]))
    assert not has_written_gaps(out)


@pytest.mark.parametrize(
    ("device", "type"),
    [("sim:sm_90a", BF16), *(pytest.param("cuda", t, marks=pytest.mark.gpu) for t in ("f", BF16))],
)
def test_gradients_of_a_batch(device, type):
    x, dy, w = whole((2, 4200, 8), type, 1), whole((2, 4200, 16), type, 2), whole((2, 8, 16), type, 3)
    options = {"tensor_cores": True, "device": device}
    dw = gemm.backward_dw(x, dy, padded(np.ones((2, 8, 16), "f")), **options)
    assert_same_bits(dw.copy(), 1 + exact(x.swapaxes(1, 2), dy))
    dx = gemm.backward_dx(dy[:, :3], w, **options)
    assert_same_bits(dx, exact(dy[:, :3], w.swapaxes(1, 2)).astype(type))


VIEWS = {
    "columns of both": lambda x, w: (x[0, 0, :, 1:6], w[0, 0, 2:7, 3:6]),
    "transposes": lambda x, w: (x[0, 0].T, w[0, 0, :, :4].T),
    "reversed and broadcast rows": lambda x, w: (x[0, 0, ::-1], np.broadcast_to(w[0, 0, :1], (8, 8))),
    "rows that do not step as one": lambda x, w: (x[0, :, :3], w[0, 0]),
    "a batch of two axes": lambda x, w: (x, w),
    "one x for all": lambda x, w: (x[0, 0], w),
    "one w for all": lambda x, w: (x, w[:1, :1]),
    "no product": lambda x, w: (x[:0], w[:0]),
}


@pytest.mark.parametrize("device", ["reference", GPU])
@pytest.mark.parametrize("name", VIEWS)
def test_views_multiply_as_in_numpy(name, device):
    x, w = VIEWS[name](whole((2, 2, 4, 8), "f", 1), whole((2, 2, 8, 8), "f", 2))
    assert_same_bits(gemm.forward(x, w, device=device), exact(x, w))


def test_the_result_may_lie_between_the_rows_of_an_input():
    both, w = whole((4, 16), "f", 1), whole((8, 8), "f", 2)
    expected = np.hstack([both[:, :8], exact(both[:, :8], w)])
    gemm.forward(both[:, :8], w, out=both[:, 8:], device="reference")
    assert_same_bits(both, expected)


def test_a_plan_is_not_reused_for_other_strides():
    x, w = whole((4, 8), "f", 1), whole((8, 8), "f", 2)
    for view in (w, w.T):
        assert_same_bits(gemm.forward(x, view, device="reference"), exact(x, view))


X, W = np.zeros((2, 3, 4, 8), "f"), np.zeros((2, 3, 8, 8), "f")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gemm.forward(X, W[:, :2]), r"has a batch of \(2, 3\)"),
        (lambda: gemm.forward(X, W[:, :1]), "`w` .* do not step as one"),
        (
            lambda: gemm.forward(X[0, 0], W[0, 0], out=np.zeros((8, 4), "f").T),
            "`out` .* rows are not contiguous",
        ),
        (lambda: gemm.forward(X, W, np.zeros(16, "f")[::2]), "`bias` is a strided"),
        (lambda: gemm.backward_dw(X, X, W[0]), r"(?s)`dw` has the shape.*\(2, 8, 8\)"),
        (lambda: gemm.cast(X[0, 0].T, "f16"), "`x` is a strided"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(vy.LaunchError, match=words):
        call()


@pytest.mark.parametrize("device", ["sim:sm_90a", GPU])
def test_factors_whose_rows_are_not_aligned_are_copied_without_their_gaps(device):
    x, w, bias = whole((2, 70, 67), BF16, 1), whole((1, 67, 69), BF16, 2), whole(69, BF16, 3)
    out, options = padded(np.zeros((2, 70, 69), BF16), 2), {"tensor_cores": True, "device": device}
    gemm.forward(padded(x, 2), padded(w, 2), bias, out, **options)
    assert_same_bits(out.copy(), (exact(x, w) + bias.astype("f")).astype(BF16))
    dy = whole((70, 8), BF16, 4)
    dw = gemm.backward_dw(dy, padded(x[0], 2), padded(np.ones((8, 67), "f"), 2), **options)
    assert_same_bits(dw.copy(), 1 + exact(dy.T, x[0]))
    assert not has_written_gaps(out) and not has_written_gaps(dw)
