"""Products of 8-bit floats with scales, as an operator with no derivative."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.kernels import gemm
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops.launching import by_samples


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`(input * scale_a) @ (mat2 * scale_b) + bias`, with the arguments of `torch._scaled_mm`.

    The result is bf16 by default, and never fp8. The sums are in f32 whatever `use_fast_accum` allows.
    """
    tensors = input, mat2, scale_a, scale_b
    if not (all(isinstance(each, Tensor) for each in tensors) and (bias is None or isinstance(bias, Tensor))):
        kinds = ", ".join(type(each).__name__ for each in (*tensors, bias))
        raise LaunchError(f"scaled_mm was given {kinds}", "pass tensors; the bias may be None")
    if min(input.ndim, mat2.ndim) < 2:
        message = f"scaled_mm was given the shapes {tuple(input.shape)} and {tuple(mat2.shape)}"
        raise LaunchError(message, "give both factors two axes or more")
    if scale_result is not None or out_dtype not in (None, torch.bfloat16, torch.float16, torch.float32):
        what = f"out_dtype={out_dtype}" if scale_result is None else "scale_result"
        fix = "take the result in bfloat16, float16 or float32, and then scale and convert it"
        raise LaunchError(f"scaled_mm does not support {what}", fix)
    return _scaled_mm(*tensors, bias, out_dtype or torch.bfloat16)


def _compute(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    x = x if x.stride(-1) == 1 else x.contiguous()
    w = w if w.stride(-2) == 1 else w.mT.contiguous().mT
    return gemm.scaled_mm(
        x, w, x_scale, w_scale, bias if bias is None else bias.contiguous(), out_dtype=out_dtype
    )


def _fake(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    batch = torch.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    return x.new_empty((*batch, x.shape[-2], w.shape[-1]), dtype=out_dtype)


class NoDerivatives(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
        return compute(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        fix = "call it in a torch.autograd.Function, whose backward chooses how to quantise the gradient"
        raise LaunchError("scaled_mm has no derivative", fix)

    jvp = backward


_scaled_mm = define("scaled_mm", _compute, _fake, NoDerivatives, by_samples("scaled_mm"))
