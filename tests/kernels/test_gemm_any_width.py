"""With `any_width`, the order of a sum depends on its length alone."""

import numpy as np
import pytest
from kernels.test_gemm import BF16, assert_same_bits, documented_sum, normal

from vyre_py.kernels import gemm


def test_each_sum_is_one_chain():
    x, w, bias = normal((1, 1100), "f", 1), normal((1100, 2), "f", 2), normal(2, "f", 3)
    options = {"any_width": True, "device": "sim:sm_80"}
    biased, plain = (
        np.array([[documented_sum(x[0], w[:, j], start[j], 1100) for j in range(2)]])
        for start in (bias, [0, 0])
    )
    assert_same_bits(gemm.forward(x, w, bias, **options), biased)
    assert_same_bits(gemm.backward_dx(x, w.T.copy(), **options), plain)
    assert_same_bits(gemm.backward_dw(x.T.copy(), w, np.zeros((1, 2), "f"), **options), plain)
    assert_same_bits(gemm.forward(x[:, :0], w[:0], bias, **options), bias[None])


def test_tensor_cores_go_on_from_the_sum_so_far():
    x, w = normal((1, 4200), BF16, 1), normal((4200, 8), BF16, 2)

    def product(span, start, any_width=False):
        out = np.empty((1, 8), np.float32)
        options = {"tensor_cores": True, "any_width": any_width, "device": "cpu"}
        return gemm.forward(x[:, span].copy(), w[span], start, out, **options)[0]

    whole = product(slice(None), np.zeros(8, "f"), True)
    assert_same_bits(whole, product(slice(4096, None), product(slice(4096), np.zeros(8, "f"))))


@pytest.mark.parametrize("transform", [False, True])
def test_linear_and_its_gradients_are_one_chain(transform, monkeypatch):
    torch = pytest.importorskip("torch")
    from vyre_py.torch import Linear, linear, products

    monkeypatch.setattr(products, "home", lambda _: "sim:sm_80")  # It compiles far sooner than "cpu".
    long, short = (torch.from_numpy(normal((1100, width), "f", width)) for width in (2, 1))
    expected = [documented_sum(column.numpy(), short[:, 0].numpy(), 0, 1100) for column in long.T]

    def gradients(x, w, dy):
        if transform:  # Through the dispatcher.
            return torch.func.vjp(lambda x, w: linear(x, w, any_width=True), x, w)[1](dy)
        leaves = [tensor.clone().requires_grad_() for tensor in (x, w)]
        return torch.autograd.grad(linear(*leaves, any_width=True), leaves, dy)

    layer = Linear(1100, 2, bias=False, any_width=True)
    layer.weight.data = long.T
    assert layer(short[:, 0]).tolist() == expected
    assert gradients(torch.ones(1, 2), long, short.T)[0][0].tolist() == expected
    assert gradients(long, torch.ones(1, 2), short)[1][0].tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 300])
def test_some_rows_of_a_weight_give_those_columns(rows):
    torch = pytest.importorskip("torch")
    from vyre_py.torch import linear

    x, w = (torch.randn(count, 5120, device="cuda", dtype=torch.bfloat16) for count in (rows, 7168))
    fused = linear(x, w, any_width=True)
    for n in (1, 8, 1000, 1024, 1032, 5120):
        assert torch.equal(linear(x, w[:n], any_width=True), fused[:, :n])
