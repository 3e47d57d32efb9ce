"""`bmm`, `scaled_mm`, f32 results, and views that need no copy."""

from functools import partial
from unittest import mock

import pytest

import vyre_py as vy
from vyre_py.kernels import gemm

torch = pytest.importorskip("torch")

from test_torch import assert_all_equal, leaves, where  # noqa: E402, F401

from vyre_py.torch import Linear, bmm, linear, products, scaled_mm  # noqa: E402


@pytest.fixture(autouse=True)
def on_the_reference(monkeypatch):
    """For CPU tensors: it compiles a kernel far sooner than device "cpu"."""
    home = products.home
    monkeypatch.setattr(products, "home", lambda tensor: home(tensor) if tensor.is_cuda else "reference")


def with_gradients(function, *inputs):
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, y.detach().sign())]


@pytest.mark.parametrize("type", [torch.bfloat16, torch.float64])
def test_bmm_and_its_derivatives_are_those_of_pytorch(where, type):  # noqa: F811
    x, w = leaves(where, type, (2, 3, 8), (2, 8, 16))
    assert_all_equal(with_gradients(bmm, x, w), with_gradients(torch.bmm, x, w))
    assert_all_equal(*(torch.func.jvp(function, (x, w), (-x, 2 * w)) for function in (bmm, torch.bmm)))


def test_bmm_takes_a_sparse_factor():
    x, w = leaves("cpu", torch.float64, (2, 3, 8), (2, 8, 16))
    assert_all_equal([bmm(x.to_sparse(), w)], [x @ w])


def test_out_dtype_may_be_the_type_of_complex_factors():
    x = torch.tensor([[1 + 2j]], dtype=torch.complex128)
    assert linear(x, x, out_dtype=x.dtype).item() == -3 + 4j


def test_bmm_under_vmap(where):  # noqa: F811
    x, w = leaves(where, torch.bfloat16, (2, 2, 3, 8), (2, 8, 16))
    assert_all_equal([torch.vmap(bmm, (0, None))(x, w)], [x @ w])


def test_an_f32_result_is_not_rounded(where):  # noqa: F811
    x, w, bias = leaves(where, torch.bfloat16, (3, 8), (8, 8), (8,))
    bias = (bias * 0 + 1024).detach().requires_grad_()
    wide = partial(linear, out_dtype=torch.float32)
    expected = with_gradients(lambda x, w, bias: x.float() @ w.float().T + bias.float(), x, w, bias)
    assert not torch.equal(expected[0], expected[0].bfloat16().float())
    assert_all_equal(with_gradients(wide, x, w, bias), expected)
    assert_all_equal(
        [torch.vmap(wide, (0, None, None))(x, w, bias), wide(x, w, bias[None])], expected[:1] * 2
    )
    assert torch.func.jvp(partial(wide, x, w), (bias,), (bias,))[1].dtype == torch.float32
    layer = Linear(8, 8, device="meta", dtype=torch.bfloat16, out_dtype=torch.float32)
    assert layer(x.to("meta")).dtype == torch.float32


@pytest.mark.parametrize(
    ("view", "is_copied"),
    [
        (lambda x: x[:, :3, 8:16], True),
        (lambda x: x[0, :3, 8:16], False),
        (lambda x: x[:, :, 8:16], False),
        (lambda x: x[0, :3, 1:9], True),
        (lambda x: x[0, :3, :16:2], True),
        (lambda x: x[0, :, :8].T, True),
    ],
)
def test_only_a_view_that_the_fast_kernels_cannot_take_is_copied(where, view, is_copied):  # noqa: F811
    x, w = leaves(where, torch.bfloat16, (2, 8, 24), (8, 8))
    with mock.patch.object(gemm, "forward", wraps=gemm.forward) as forward:
        assert_all_equal([linear(view(x), w)], [view(x) @ w.T])
    assert (forward.call_args.args[0].data_ptr() != view(x).data_ptr()) == is_copied


def test_a_transposed_weight_is_not_copied(where):  # noqa: F811
    x, w = leaves(where, torch.bfloat16, (1, 64), (64, 64))
    with mock.patch.object(gemm, "forward", wraps=gemm.forward) as forward:
        assert_all_equal([linear(x, w.T)], [x @ w])
    assert forward.call_args.args[1].data_ptr() == w.data_ptr()


def test_scaled_mm(where):  # noqa: F811
    if where == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    x, w, rows, columns = (
        each.detach() for each in leaves(where, torch.float32, (3, 16), (16, 8), (3, 1), (1, 8))
    )
    factors = x.to(torch.float8_e4m3fn), w.to(torch.float8_e5m2)
    y = scaled_mm(*factors, rows, columns, w[0], None, torch.float32, use_fast_accum=True)
    assert torch.equal(y, x @ w * rows * columns + w[0])
    graph = torch.compile(scaled_mm, backend="aot_eager", fullgraph=True)
    assert torch.equal(graph(*factors, rows, columns, w[0], out_dtype=torch.float32), y)
    assert scaled_mm(*(each.to("meta") for each in (*factors, rows, columns))).dtype == torch.bfloat16
    with pytest.raises(vy.LaunchError, match="no derivative"):
        scaled_mm(*factors, rows.requires_grad_(), columns, w[0], None, torch.float32).sum().backward()


X = torch.zeros(2, 3, 3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bmm(X, X[0]), r"shapes \(2, 3, 3\) and \(3, 3\)"),
        (lambda: bmm(X, X[:1]), "shapes"),
        (lambda: bmm(X, X.half()), "float32, torch.float16"),
        (lambda: bmm(X, None), "NoneType"),
        (lambda: bmm(X, X, torch.float16), "cannot give torch.float16"),
        (lambda: linear(X.double(), X[0].double(), out_dtype=torch.float32), "cannot give torch.float32"),
        (lambda: scaled_mm(X, X, 1.0, 1.0), "float, float"),
        (lambda: scaled_mm(X[0, 0], X, X, X), "two axes"),
        (lambda: scaled_mm(X, X, X, X, scale_result=X), "not support scale_result"),
        (lambda: scaled_mm(X, X, X, X, out_dtype=torch.float8_e5m2), "out_dtype=torch.float8_e5m2"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(vy.LaunchError, match=words):
        call()
