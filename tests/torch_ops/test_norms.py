"""`rms_norm` and `layer_norm`."""

import pytest
from torch_ops.layer_checks import (
    TYPES,
    assert_matches_f64,
    assert_rounded,
    assert_same_bits,
    assert_same_on,
    misaligned,
    normal,
    strided,
    torch,
    with_gradients,
)

from vyre_py import LaunchError
from vyre_py.torch import layer_norm, rms_norm

F = torch.nn.functional
BF16, F32 = torch.bfloat16, torch.float32


def case(centred, rows, width, dtype=F32, parameters=F32):
    """Ours, PyTorch's, and the inputs."""
    inputs = [normal(rows, width, dtype=dtype), normal(width, dtype=parameters)]
    inputs += [normal(width, dtype=parameters, seed=1)] * centred
    functions = (layer_norm, F.layer_norm) if centred else (rms_norm, F.rms_norm)
    return *(lambda x, *rest, f=f: f(x, [width], *rest, eps=1e-5) for f in functions), inputs


# More rows than slots; teams within a subgroup, and above; rows longer than the registers hold.
CASES = [
    (False, 34000, 24, F32, F32),
    (True, 5, 24, F32, F32),
    (False, 3, 128, BF16, F32),
    (True, 3, 520, torch.float16, torch.float16),
    (True, 134, 8195, F32, F32),
    (False, 3, 6, torch.float64, torch.float64),
]


@pytest.mark.parametrize("shape", CASES)
def test_matches_pytorch_in_f64(shape):
    ours, theirs, inputs = case(*shape)
    assert_matches_f64(ours, theirs, *inputs)


@pytest.mark.parametrize("shape", CASES[1:])
def test_the_reference_finds_no_race_and_the_same_bits(shape):
    ours, _, inputs = case(shape[0], min(shape[1], 5), *shape[2:])
    assert_same_on("reference", ours, *inputs)


@pytest.mark.parametrize("centred", [False, True])
def test_a_row_depends_on_nothing_else(centred):
    ours, _, (x, *parameters) = case(centred, 37, 24)

    def row_results(x, dy):
        y = ours(x := x.detach().requires_grad_(), *(p.requires_grad_() for p in parameters))
        return y.detach(), *torch.autograd.grad(y, x, dy)

    dy = normal(37, 24, seed=2)
    x[0, 0] = torch.nan
    whole = row_results(x, dy)
    for rows in (5, slice(3, 20)):
        for layout in (torch.clone, misaligned, strided):
            assert_same_bits(row_results(layout(x[rows]), layout(dy[rows])), [y[rows] for y in whole])


def test_several_axes_and_absent_parameters():
    x, p = normal(2, 4, 6), normal(4, 6)
    assert_matches_f64(
        lambda x, w: rms_norm(x, (4, 6), w, 0.1), lambda x, w: F.rms_norm(x, (4, 6), w, 0.1), x, p
    )
    assert_matches_f64(
        lambda x, b: layer_norm(x, (4, 6), None, b), lambda x, b: F.layer_norm(x, (4, 6), None, b), x, p
    )


def test_the_default_eps_is_that_of_the_arithmetic():
    x, w = torch.full((1, 128), 2**-12, dtype=BF16), torch.ones(128)
    assert_rounded(rms_norm(x, [128], w), x.double() / (2**-24 + 2**-23) ** 0.5)


def test_no_eps_and_a_large_mean():
    _, _, (x, w, b) = case(True, 5, 24)
    ours, theirs = (lambda x, *p, f=f: f(x, [24], *p, 0.0) for f in (layer_norm, F.layer_norm))
    assert_matches_f64(ours, theirs, x, w, b)
    torch.testing.assert_close(
        ours(x + 1000, w, b).double(), theirs((x + 1000).double(), w.double(), b.double()), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize(("rows", "width"), [(0, 24), (3, 0)])
def test_empty(rows, width):
    ours, _, inputs = case(True, rows, width)
    zeros = [torch.zeros_like(x) for x in (inputs[0], *inputs)]
    assert_same_bits(with_gradients(ours, *inputs), zeros)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.ones(2, 4), [3]), "normalized_shape"),
        ((torch.ones(2, 4), []), "normalized_shape"),
        ((torch.ones(2, 4), [4], torch.ones(1, 4)), "weight or bias of shape"),
        ((torch.ones(2, 4).int(), [4]), "torch.int32"),
        (([1.0], [1]), "list"),
        ((torch.ones(2, 4).to_sparse(), [4]), "sparse"),
        ((torch.ones(2, 4), [4], torch.ones(4, device="meta")), "cpu and meta"),
    ],
)
def test_refuses(arguments, words):
    with pytest.raises(LaunchError, match=words):
        rms_norm(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(300, 768, dtype, dtype) for dtype in TYPES]
    + [
        (rows, width, BF16, BF16)
        for rows, width in [(140000, 8), (9001, 64), (9001, 128), (4000, 384), (300, 5120), (140, 16384)]
    ]
    + [(7, 1, F32, F32), (300, 1022, BF16, F32), (140, 20001, F32, BF16), (140, 40000, F32, F32)],
)
def test_a_gpu_gives_the_same_bits(centred, shape):
    ours, _, inputs = case(centred, *shape)
    assert_same_on("cuda", ours, *inputs)
