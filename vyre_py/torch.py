"""A linear layer for PyTorch whose bits depend neither on the run nor on the batch."""

from __future__ import annotations

import math
from typing import Any

import torch

from vyre_py import LaunchError
from vyre_py.kernels import gemm

__all__ = ["Linear", "linear"]


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, tensor_cores: bool = True
) -> torch.Tensor:
    """`input @ weight.T + bias`, as `torch.nn.functional.linear`. Tensors on the CPU run in the simulator.

    `tensor_cores` applies to bf16 and f16; f32 is always summed with exact fma.
    """
    if weight.ndim != 2 or input.ndim == 0 or input.shape[-1] != weight.shape[1]:
        message = (
            f"an input of shape {tuple(input.shape)} does not fit a weight of shape {tuple(weight.shape)}"
        )
        raise LaunchError(message, "give the weight the shape (out_features, in_features)")
    if torch.is_autocast_enabled(input.device.type):
        type = torch.get_autocast_dtype(input.device.type)
        input, weight, bias = input.to(type), weight.to(type), bias if bias is None else bias.to(type)
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    return _product(rows, weight, bias, True, tensor_cores).reshape(*input.shape[:-1], weight.shape[0])


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with the same parameters and state, computed by `linear`."""

    def __init__(self, *args: Any, tensor_cores: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tensor_cores = tensor_cores

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias, tensor_cores=self.tensor_cores)


def _options(tensor: torch.Tensor, tensor_cores: bool) -> dict[str, Any]:
    return {"tensor_cores": tensor_cores, "device": "auto" if tensor.is_cuda else "sim:sm_90a"}


def _run_product(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, transposed: bool, tensor_cores: bool
) -> torch.Tensor:
    added = bias if bias is None else bias.contiguous()
    return gemm.forward(
        x.contiguous(), w.contiguous(), added, transposed=transposed, **_options(x, tensor_cores)
    )


def _run_batch_sum(x: torch.Tensor, y: torch.Tensor, tensor_cores: bool) -> torch.Tensor:
    total = x.new_zeros((x.shape[1], y.shape[1]), dtype=torch.float32)
    return gemm.backward_dw(x.contiguous(), y.contiguous(), total, **_options(x, tensor_cores))


# The gradients of these two are again these two, so derivatives of any order work.
_product = torch.library.custom_op("vyre::product", _run_product, mutates_args=())
"""`x @ w + bias`, or with `transposed`, `x @ w.T + bias`."""
_batch_sum = torch.library.custom_op("vyre::batch_sum", _run_batch_sum, mutates_args=())
"""`x.T @ y`, in f32."""


def _keep_for_product(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, w, bias, ctx.transposed, ctx.tensor_cores = inputs
    ctx.bias_type = None if bias is None else bias.dtype
    ctx.save_for_backward(x, w)


def _product_gradients(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, w = ctx.saved_tensors
    dx = dw = dbias = None
    if ctx.needs_input_grad[0]:
        dx = _product(dy, w, None, not ctx.transposed, ctx.tensor_cores)
    if ctx.needs_input_grad[1]:
        left, right = (dy, x) if ctx.transposed else (x, dy)
        dw = _batch_sum(left, right, ctx.tensor_cores).to(w.dtype)
    if ctx.bias_type is not None and ctx.needs_input_grad[2]:
        # Eight columns of ones make aligned rows, which the fast kernels need.
        dbias = _batch_sum(dy.new_ones((dy.shape[0], 8)), dy, ctx.tensor_cores)[0].to(ctx.bias_type)
    return dx, dw, dbias, None, None


def _keep_for_batch_sum(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.tensor_cores = inputs[2]


def _batch_sum_gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, y = ctx.saved_tensors
    narrow = gradient.to(x.dtype)
    return (
        _product(y, narrow, None, True, ctx.tensor_cores),
        _product(x, narrow, None, False, ctx.tensor_cores),
        None,
    )


_product.register_fake(
    lambda x, w, bias, transposed, _: x.new_empty((x.shape[0], w.shape[0 if transposed else 1]))
)
_product.register_autograd(_product_gradients, setup_context=_keep_for_product)
_batch_sum.register_fake(lambda x, y, _: x.new_empty((x.shape[1], y.shape[1]), dtype=torch.float32))
_batch_sum.register_autograd(_batch_sum_gradients, setup_context=_keep_for_batch_sum)
