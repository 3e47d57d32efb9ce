"""The sum over the last axis."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops.launching import by_rows, no_jvp, packed
from vyre_py.torch.ops.rows import launch


def _fake_row_sum(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1])


def _compute_row_sum(x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros(x.shape[:-1])
    sums = _fake_row_sum(x)
    launch("row_sum", packed(x), x.dtype, "", sums, 0, None)
    return sums


class RowSum(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return compute(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient[..., None].expand(ctx.shape)

    jvp = no_jvp("a sum")


row_sum: Compute = define("row_sum", _compute_row_sum, _fake_row_sum, RowSum, by_rows("row_sum"))
"""In fixed point, so neither the order of the terms nor zeros among them change a bit."""
