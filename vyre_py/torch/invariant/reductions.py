"""Replacements for PyTorch's sums, losses and sorts. Zeros from padding change no bit of a sum."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vyre_py.torch.invariant.arithmetic import cast
from vyre_py.torch.invariant.elementwise import add, div, log_sigmoid, mul, sub, wide
from vyre_py.torch.invariant.refusals import inexact
from vyre_py.torch.ops.launching import autocast_to_f32, autocast_type
from vyre_py.torch.ops.pointwise import pointwise
from vyre_py.torch.ops.softmax import log_softmax
from vyre_py.torch.ops.sums import row_sum


def _wide_sum(x: Tensor, dim: Any, keepdim: bool) -> tuple[Tensor, int]:
    """The sum in f32 or wider, and how many terms it has."""
    if not x.ndim:
        return wide(x), 1
    given = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    count, axes = math.prod([x.size(axis) for axis in given]), sorted(axis % x.ndim for axis in given)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis in kept]
    return row_sum(wide(x).permute([*kept, *axes]).reshape(math.prod(shape), count)).reshape(shape), count


def total(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    input = autocast_to_f32(input) if dtype is None else cast(input, dtype)
    if not input.is_floating_point():
        return input.sum(dim, keepdim, dtype=dtype)
    return cast(_wide_sum(input, dim, keepdim)[0], input.dtype)


def mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    input = input if dtype is None else cast(input, dtype)
    return cast(div(*_wide_sum(input, dim, keepdim)), input.dtype)


def var(
    input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    x = wide(input)
    x = sub(x, mean(x, dim, True))
    squares, count = _wide_sum(mul(x, x), dim, keepdim)
    return cast(div(squares, max(count - (unbiased if correction is None else correction), 0)), input.dtype)


def std(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return cast(_root(var(wide(input), *args, **kwargs)), input.dtype)


def _root(x: Tensor) -> Tensor:
    """With a gradient of 0 at 0, as PyTorch's norms have."""
    return pointwise("sqrt", x.masked_fill(x == 0, 1)).masked_fill(x == 0, 0)


def vector_norm(input: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    is_matrix = input.ndim == 2 if dim is None else not isinstance(dim, int) and len(dim) == 2
    if ord not in (None, "fro") and (ord != 2 or is_matrix):  # Of a matrix, 2 may mean a singular value.
        raise inexact(f"this norm of order {ord}")
    x = wide(input)
    return cast(_root(_wide_sum(mul(x, x), dim, keepdim)[0]), autocast_type(input))


def norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False) -> Tensor:
    return vector_norm(input, None if p == 2 else p, dim, keepdim)


def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    x = wide(input)
    return cast(div(x, norm(x, p, dim, True).clamp_min(eps)), input.dtype)


def along(
    function: Callable[..., Tensor],
    input: Tensor,
    dim: Any = None,
    dtype: Any = None,
    *,
    _stacklevel: int = 3,
) -> Tensor:
    """`softmax` or `log_softmax`, whose method has other arguments than its function."""
    return function(input, dim, dtype=dtype)


def logsumexp(input: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    x = wide(input)
    greatest, index = x.max(dim, keepdim=True)
    result = torch.where(greatest.isinf(), greatest, sub(greatest, log_softmax(x, dim).gather(dim, index)))
    return cast(result if keepdim else result.squeeze(dim), input.dtype)


def _reduced(losses: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    return cast(losses if reduction == "none" else {"sum": total, "mean": mean}[reduction](losses), dtype)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    errors = sub(wide(input), wide(target))
    return _reduced(mul(errors, errors), reduction, _loss_type(input, target))


def binary_cross_entropy_with_logits(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    x, y = wide(input), wide(target)
    losses = -add(mul(y, log_sigmoid(x)), mul(sub(1, y), log_sigmoid(-x)))
    return _reduced(losses, reduction, _loss_type(input, target))


def _loss_type(input: Tensor, target: Tensor) -> torch.dtype:
    return torch.promote_types(autocast_type(input), target.dtype)


def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Any:
    """Always stable: otherwise each device orders equal elements in its own way."""
    return torch.sort(input, dim=dim, descending=descending, stable=True)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    return sort(input, dim, descending).indices


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return torch.return_types.topk(
        [part.narrow(dim, 0, k).contiguous() for part in sort(input, dim, largest)]
    )
