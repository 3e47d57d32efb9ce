"""Replacements for PyTorch's element-wise functions, with its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.torch.invariant.arithmetic import binary, cast, result_type
from vyre_py.torch.invariant.refusals import inexact, require
from vyre_py.torch.ops.launching import autocast_to_f32, real_type
from vyre_py.torch.ops.pointwise import pointwise
from vyre_py.torch.ops.softmax import log_softmax


def wide(x: Tensor) -> Tensor:
    return x.to(real_type(x.dtype))


def _float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def add(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return binary("add", input, _scaled(other, alpha))


def sub(input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return binary("sub", input, _scaled(other, alpha))


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else mul(x, alpha) if isinstance(x, Tensor) else x * alpha


def mul(input: Any, other: Any) -> Tensor:
    return binary("mul", input, other)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        raise inexact(f"div with rounding_mode={rounding_mode!r}")
    return binary("div", input, other)


def complex_mul(input: Any, other: Any) -> Tensor:
    """As RoPE is often written. PyTorch's own fuses its products only in some elements."""
    if not all(isinstance(x, Tensor) and x.is_complex() for x in (input, other)):
        raise inexact("mul of a complex tensor by anything but another")
    (a, b), (c, d) = (torch.view_as_real(x.resolve_conj()).unbind(-1) for x in (input, other))
    return torch.complex(sub(mul(a, c), mul(b, d)), add(mul(a, d), mul(b, c)))


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(mul(abs, pointwise("cos", angle)), mul(abs, pointwise("sin", angle)))


def power(input: Any, exponent: Any) -> Tensor:
    if not isinstance(input, Tensor) and input > 0:
        return cast(pointwise("exp", mul(exponent.double(), math.log(input))), result_type(input, exponent))
    if isinstance(exponent, Tensor) or abs(exponent) not in (0.5, *range(1, 9)):
        raise inexact("pow with an exponent other than 0.5, 1 to 8, or their negatives")
    input = autocast_to_f32(_float(input))
    result = x = wide(input)
    if abs(exponent) == 0.5:
        result = pointwise("sqrt", x)
    for _ in range(1, int(abs(exponent))):
        result = mul(result, x)
    return cast(result if exponent > 0 else div(1, result), input.dtype)


def unary(name: str, input: Tensor) -> Tensor:
    return pointwise(name, _float(input))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise LaunchError(f"gelu was given approximate={approximate!r}", 'pass "none" or "tanh"')
    return pointwise("gelu_tanh" if approximate == "tanh" else "gelu", input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return in_place(silu, input) if inplace else pointwise("silu", input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    if inplace:
        return in_place(leaky_relu, input, negative_slope)
    return torch.where(input > 0, input, mul(input, negative_slope))


def glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.split([input.shape[dim] // 2] * 2, dim)
    return mul(value, pointwise("sigmoid", gate))


def log_sigmoid(input: Tensor) -> Tensor:
    return log_softmax(torch.stack([input, torch.zeros_like(input)], -1), -1)[..., 0]


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    x = mul(wide(input), beta)
    return torch.where(x > threshold, input, cast(div(log_sigmoid(-x), -beta), input.dtype))


def arange(*args: Any, **kwargs: Any) -> Tensor:
    numbers = [*args, *(kwargs[name] for name in ("start", "end", "step") if name in kwargs)]
    if any(isinstance(x, Tensor) or x != int(x) for x in numbers):
        raise inexact("arange with fractions")
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return cast(torch.arange(*args, **{**kwargs, "dtype": torch.float64}), dtype)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    message = "index_add with a repeated index is not exact"
    require(index.sort().values.diff() != 0, message, "add one expert's rows, or one occurrence, at a time")
    return input.index_copy(dim, index.long(), add(input.index_select(dim, index), source, alpha=alpha))


def in_place(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (input.is_floating_point() or input.is_complex()):
        raise LaunchError(f"a tensor of {input.dtype} cannot hold floats", "do not work in place here")
    old = input.clone() if torch.is_grad_enabled() else input  # The gradient may need it.
    return input.copy_(cast(function(old, *args, **kwargs), input.dtype))
