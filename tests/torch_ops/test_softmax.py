"""`softmax` and `log_softmax`."""

import math
from functools import partial

import pytest
from torch_ops.layer_checks import (
    TYPES,
    assert_matches_f64,
    assert_same_bits,
    assert_same_on,
    misaligned,
    normal,
    strided,
    torch,
    with_gradients,
)
from torch_ops.row_checks import (
    BACKENDS,
    INF,
    NAN,
    assert_replays,
    assert_same_in_every_tiling,
    on_the_reference,
)

import vyre_py as vy
from vyre_py.torch import log_softmax, softmax

both = pytest.mark.parametrize("function", [softmax, log_softmax])


def theirs(function):
    return getattr(torch.nn.functional, function.__name__)


@both
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((3, 1), 1), ((2, 3, 37), -1), ((2, 9001), 1), ((4, 3, 5), 0), ((), 0), ((0, 3), 1), ((3, 0), 1)],
)
def test_values_and_gradients(function, shape, dim):
    x = 3 * normal(*shape)
    assert_matches_f64(partial(function, dim=dim), partial(theirs(function), dim=dim), x, ulps=16)
    assert function(x, dim).is_contiguous()


@both
@pytest.mark.parametrize("dtype", TYPES[1:])
def test_other_types(function, dtype):
    x = 3 * normal(3, 77, dtype=dtype)
    with on_the_reference():
        found = with_gradients(partial(function, dim=1), x)
    # As in PyTorch, the gradient starts from the rounded result.
    exact = with_gradients(partial(theirs(function), dim=1), x.double())
    for ours, wanted, ulps in zip(found, exact, (1, 8), strict=True):
        error = (ulps + 3 * (dtype is torch.float64)) * torch.finfo(dtype).eps * wanted.abs().max().item()
        torch.testing.assert_close(ours.double(), wanted, rtol=0, atol=error)


@both
def test_nan_and_infinities(function):
    x = torch.tensor([[1, NAN, 2], [1, INF, 2], [-INF] * 3, [-INF, 0, -INF], [3e38, -3e38, 3e38], [1, 2, 3]])
    for slopes in ([1, 2, 3], [1, INF, 3], [-INF, 2, INF], [NAN, 0, 0], [1e38, 1e38, -1e-45], [0, 0, 0]):
        (y, pull), (wanted, exact) = (
            torch.func.vjp(partial(f, dim=1), x) for f in (function, theirs(function))
        )
        dy = torch.tensor(slopes, dtype=x.dtype).expand(6, 3)
        torch.testing.assert_close((y, pull(dy)), (wanted, exact(dy)), equal_nan=True)


def test_a_dominant_entry_keeps_its_digits():
    assert log_softmax(torch.tensor([0.0, -15]), 0)[0] == pytest.approx(-math.log1p(math.exp(-15)), rel=1e-5)


@both
@pytest.mark.parametrize("low", [-INF, torch.finfo().min, -1e4])
def test_masked_entries_and_order_change_no_bit(function, low):
    x, dy = 3 * normal(2, 2, 50)
    places = torch.randperm(777, generator=torch.Generator().manual_seed(0))[:50]
    wide, slopes = torch.full((2, 777), low), torch.zeros(2, 777)
    wide[:, places], slopes[:, places] = x, dy
    (y, pull), (wide_y, wide_pull) = (torch.func.vjp(partial(function, dim=1), each) for each in (x, wide))
    assert_same_bits([wide_y[:, places], wide_pull(slopes)[0][:, places]], [y, *pull(dy)])


@both
def test_a_row_depends_on_nothing_else(function):
    x = normal(5, 131)
    y = function(x, 1)
    alone = torch.stack([function(row, 0) for row in x])
    mapped = torch.vmap(partial(function, dim=0), 1)(x.T)
    found = alone, mapped, function(misaligned(x), 1), function(strided(x), 1), function(x.T, 0).T
    assert_same_bits(found, [y] * 5)


@both
def test_every_tiling_has_no_race_and_the_same_bits(function):
    assert_same_in_every_tiling(partial(function, dim=1), normal(3, 1101))


def test_dtype_and_autocast():
    x = normal(2, 9, dtype=torch.bfloat16)
    with on_the_reference():
        expected = with_gradients(lambda x: softmax(x.float(), 1), x)
        assert_same_bits(with_gradients(partial(softmax, dim=1, dtype=torch.float32), x), expected)
        with torch.autocast("cpu"):
            assert_same_bits(with_gradients(partial(softmax, dim=1), x), expected)
    assert softmax(torch.ones(2, dtype=torch.int64), 0, dtype=torch.float32).tolist() == [0.5, 0.5]
    assert softmax(x.to("meta"), 0).shape == x.shape
    with pytest.warns(UserWarning, match="Implicit dimension"):
        assert softmax(torch.ones(2, 1, 1)).flatten().tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_compiled(device, backend):
    def function(x):
        return softmax(x, -1), log_softmax(x, 0)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((3, 10), (4, 21)):
        x = normal(*shape)
        assert_same_bits(with_gradients(compiled, x.to(device)), with_gradients(function, x))


def test_what_is_refused():
    x = normal(2, 3).requires_grad_()
    (dx,) = torch.autograd.grad(softmax(x, 1)[0, 0], x, create_graph=True)
    for call, message in [
        (dx.sum().backward, "second derivatives"),
        (lambda: torch.func.jvp(partial(softmax, dim=1), (x,), (x,)), "forward-mode"),
        (lambda: softmax(x, 2), "dim=2"),
        (lambda: log_softmax(x.long(), 1), "int64"),
    ]:
        with pytest.raises(vy.LaunchError, match=message):
            call()


@pytest.mark.gpu
@both
@pytest.mark.parametrize("dtype", TYPES)
def test_a_gpu_has_the_bits_of_the_cpu(function, dtype):
    for shape in ((70, 1), (70, 5), (70, 128), (33, 1001), (9, 4097), (5, 8192), (3, 50257), (2, 151936)):
        x = 5 * normal(*shape, dtype=dtype)
        x[0, -1], x[1, ::2] = NAN, -INF
        assert_same_on("cuda", partial(function, dim=1), x)


@pytest.mark.gpu
def test_a_graph_and_autocast_on_a_gpu():
    def function(x):
        with torch.autocast(x.device.type):
            return with_gradients(lambda x: (softmax(x, 1), log_softmax(x, 1)), x)

    x = normal(8, 300, dtype=torch.bfloat16)
    assert_same_bits(function(x.cuda()), function(x))
    assert_replays(lambda x: [softmax(x, 1)], x)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1001, 128256])
def test_over_two_billion_elements(width):
    x = torch.zeros((1 << 31) // width + 9, width, dtype=torch.bfloat16, device="cuda")
    x[-2:] = last = normal(2, width, dtype=x.dtype)
    assert_same_bits([log_softmax(x, 1)[-2:]], [log_softmax(last, 1)])
