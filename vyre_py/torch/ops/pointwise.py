"""Functions of one element, alone or as the gate of a product."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from vyre_py import Kernel, LaunchError
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops import launching
from vyre_py.torch.ops.launching import (
    ALIGNMENT,
    autocast_to_f32,
    by_rows,
    check_floats,
    compiled,
    lanes_for,
    no_derivatives,
    no_jvp,
    packed,
)

NAMES = "silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "erf", "sin", "cos"
_AUTOCAST_TO_F32 = "exp", "log", "rsqrt"
_THREADS = 256


def pointwise(name: str, x: Tensor) -> Tensor:
    """The function `name`, which is one of `NAMES`, of each element. The result is contiguous."""
    if name not in NAMES:
        raise LaunchError(f"there is no pointwise function {name!r}", f"name one of {', '.join(NAMES)}")
    check_floats(name, x)
    if name in _AUTOCAST_TO_F32 and torch._C._is_any_autocast_enabled():
        x = autocast_to_f32(x)
    return _pointwise(x, None, name)


def silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, rounded once."""
    return _gated("silu_gate", gate, up, "silu")


def gelu_gate(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """`gelu(gate, approximate=approximate) * up`, rounded once."""
    if approximate not in ("none", "tanh"):
        raise LaunchError(f"gelu_gate was given approximate={approximate!r}", 'give "none" or "tanh"')
    return _gated("gelu_gate", gate, up, "gelu" if approximate == "none" else "gelu_tanh")


def _gated(caller: str, gate: Tensor, up: Tensor, name: str) -> Tensor:
    check_floats(caller, gate)
    check_floats(caller, up)
    if gate.shape != up.shape:
        message = f"{caller} was given the shapes {tuple(gate.shape)} and {tuple(up.shape)}"
        raise LaunchError(message, "give both the same shape")
    if gate.dtype is not up.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    return _pointwise(gate, up, name)


@cache
def _plan(
    device: str, dtype: torch.dtype, name: str, gated: bool, backward: bool, pitched: bool
) -> tuple[Kernel, int]:
    """The kernel, and the elements that a workgroup takes."""
    lanes = lanes_for(device, dtype)
    kind = {"NAME": name, "GATED": gated, "BACKWARD": backward, "PITCHED": pitched}
    kernel = compiled("pointwise", "pointwise", device, False, T=dtype, LANES=lanes, THREADS=_THREADS, **kind)
    return kernel, lanes * _THREADS


def _pitch(gate: Tensor, up: Tensor) -> int:
    """The distance between rows, if both are aligned columns of a wider matrix, as a product's halves."""
    shape, strides = gate.shape, gate.stride()
    if len(shape) < 2 or strides != up.stride() or strides[-1] != 1 or strides[-2] < shape[-1]:
        return 0
    if any(strides[k] != shape[k + 1] * strides[k + 1] and shape[k] > 1 for k in range(len(shape) - 2)):
        return 0
    offsets = (shape[-1] | strides[-2]) * gate.element_size() | gate.data_ptr() | up.data_ptr()
    return 0 if offsets % ALIGNMENT else int(strides[-2])


def _launch(name: str, x: Tensor, result: Tensor, up: Any, dy: Any = None, dup: Any = None) -> None:
    if not (size := result.numel()):
        return
    width = pitch = 0
    if up is not None and not x.is_contiguous() and (pitch := _pitch(x, up)):
        width = x.shape[-1]
        extent = ((size // width - 1) * pitch + width,)
        x, up = x.as_strided(extent, (1,)), up.as_strided(extent, (1,))
    else:
        x, up = packed(x), up if up is None else packed(up)
    kernel, share = _plan(launching.home(x), x.dtype, name, up is not None, dy is not None, pitch > 0)
    kernel(width, pitch, x, result, up, dy, dup, grid=-(-size // share))


def _fake_pointwise(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _compute_pointwise(x: Tensor, up: Tensor | None, name: str) -> Tensor:
    y = _fake_pointwise(x)
    _launch(name, x, y, up)
    return y


def _fake_gradients(dy: Tensor, x: Tensor, up: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
    return _fake_pointwise(x), x.new_empty((*x.shape, 0)) if up is None else _fake_pointwise(x)


def _compute_gradients(dy: Tensor, x: Tensor, up: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
    dx, dup = _fake_gradients(dy, x, up, name)
    _launch(name, x, dx, up, packed(dy), None if up is None else dup)
    return dx, dup


class Pointwise(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor, up: Tensor | None, name: str) -> Any:
        ctx.save_for_backward(x, up)
        ctx.function = name
        return compute(x, up, name)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, up = ctx.saved_tensors
        dx, dup = _gradients(dy, x, up, ctx.function)
        return None, dx, None if up is None else dup, None

    jvp = no_jvp("an activation or a gate")


_pointwise: Compute = define(
    "pointwise", _compute_pointwise, _fake_pointwise, Pointwise, by_rows("pointwise", 2)
)
_gradients: Compute = define(
    "pointwise_gradients",
    _compute_gradients,
    _fake_gradients,
    no_derivatives("an activation or a gate"),
    by_rows("pointwise_gradients", 3),
)
"""Gives the gradients of `x` and `up`. Without `up`, the second is empty."""
