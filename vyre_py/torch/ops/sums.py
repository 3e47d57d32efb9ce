"""The sum over the last axis."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from vyre_py import Kernel, LaunchError
from vyre_py.kernels.launching import ceil_div
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops import launching
from vyre_py.torch.ops.launching import (
    by_rows,
    check_floats,
    compiled,
    lanes_for,
    packed,
    real_type,
    teams_in_workgroup,
)

_LOADS = 4
_TEAMS = 4, 32, 256
"""Few, since a model sums rows of many widths, and each team is a kernel to compile."""


def row_sum(x: Tensor) -> Tensor:
    """The sum over the last axis, in f32, or for f64 in f64.

    It adds neighbours, then neighbouring pairs, and so on. So zeros at the end of a row change no bit.
    """
    check_floats("row_sum", x)
    if not x.ndim:
        raise LaunchError("row_sum was given a tensor with no axis", "give it one, with x[None]")
    return _row_sum(x)


@cache
def _plan(device: str, dtype: torch.dtype, lanes: int, team: int) -> tuple[Kernel, int]:
    kernel = compiled("sums", "piece_sums", device, False, T=dtype, LANES=lanes, TEAM=team, LOADS=_LOADS)
    return kernel, teams_in_workgroup(team)


def _fake_row_sum(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=real_type(x.dtype))


def _compute_row_sum(x: Tensor) -> Tensor:
    if not x.numel():
        return _fake_row_sum(x).zero_()
    device, dtype, width = launching.home(x), x.dtype, x.shape[-1]
    lanes = lanes_for(device, dtype, width)
    for team in _TEAMS:
        if (pieces := ceil_div(width, _LOADS * lanes * team)) == 1:
            break
    sums = _fake_row_sum(x) if pieces == 1 else x.new_empty((*x.shape[:-1], pieces), dtype=real_type(dtype))
    kernel, teams = _plan(device, dtype, lanes, team)
    kernel(width, pieces, packed(x), sums, grid=ceil_div(sums.numel(), teams))
    return sums if pieces == 1 else _compute_row_sum(sums)


class RowSum(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor) -> Any:
        ctx.shape, ctx.dtype = x.shape, x.dtype
        return compute(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor]:
        return None, dy.to(ctx.dtype)[..., None].expand(ctx.shape)

    @staticmethod
    def jvp(ctx: Any, _: None, dx: Tensor) -> Any:
        return _row_sum(dx)


_row_sum: Compute = define("row_sum", _compute_row_sum, _fake_row_sum, RowSum, by_rows("row_sum"))
