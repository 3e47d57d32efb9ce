"""`softmax` and `log_softmax`. A row's bits depend on no other row, and on no entry whose weight is 0."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops.launching import autocast_type, by_rows, check_floats, no_derivatives, no_jvp, packed
from vyre_py.torch.ops.rows import launch

_HALVES = torch.bfloat16, torch.float16


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.softmax`. Entries of -inf, wherever they stand, change no bit of the others."""
    return _along("softmax", input, dim, _stacklevel, dtype, False)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`torch.nn.functional.log_softmax`, with the guarantees of `softmax`."""
    return _along("log_softmax", input, dim, _stacklevel, dtype, True)


torch.fx.wrap("softmax")
torch.fx.wrap("log_softmax")


def _along(name: str, x: Tensor, dim: Any, stacklevel: int, dtype: torch.dtype | None, log: bool) -> Tensor:
    if dtype is not None and isinstance(x, Tensor) and not (dtype is torch.float32 and x.dtype in _HALVES):
        x = x.to(dtype)
    check_floats(name, x)
    dtype, rank = dtype or autocast_type(x), x.ndim
    if dim is None:
        dim = torch.nn.functional._get_softmax_dim(name, rank, stacklevel + 1)
    if rank and dim in (-1, rank - 1):
        return _softmax(x, dtype, log)
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise LaunchError(f"{name} was given dim={dim} for {rank} axes", "name one of the input's axes")
    if not rank:
        return _softmax(x[None], dtype, log)[0]
    return _softmax(x.movedim(dim, -1), dtype, log).movedim(-1, dim).contiguous()


def _fake_softmax(x: Tensor, dtype: torch.dtype, log: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _compute_softmax(x: Tensor, dtype: torch.dtype, log: bool) -> Tensor:
    x = packed(x)
    y = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    if x.numel():
        launch("softmax", x, dtype, "LOG" if log else "", y)
    return y


def _fake_gradient(dy: Tensor, y: Tensor, dtype: torch.dtype, log: bool) -> Tensor:
    return y.new_empty(y.shape, dtype=dtype)


def _compute_gradient(dy: Tensor, y: Tensor, dtype: torch.dtype, log: bool) -> Tensor:
    dx = _fake_gradient(dy, y, dtype, log)
    if y.numel():
        launch("softmax_gradient", packed(dy), dtype, "LOG" if log else "", packed(y), dx)
    return dx


class Softmax(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor, dtype: torch.dtype, log: bool) -> Tensor:
        y = compute(x, dtype, log)
        ctx.save_for_backward(y)
        ctx.options = x.dtype, log
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, _gradient(dy, *ctx.saved_tensors, *ctx.options), None, None

    jvp = no_jvp("softmax")


_softmax = define("softmax", _compute_softmax, _fake_softmax, Softmax, by_rows("softmax"))
_gradient = define(
    "softmax_gradient",
    _compute_gradient,
    _fake_gradient,
    no_derivatives("softmax"),
    by_rows("softmax_gradient", 2),
)
