"""RMS norm and layer norm: one operator over the last axis, and one for its gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vyre_py import Kernel, LaunchError
from vyre_py.kernels.launching import ceil_div
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops import launching
from vyre_py.torch.ops.launching import (
    autocast_to_f32,
    by_rows,
    by_samples,
    check_floats,
    compiled,
    lanes_for,
    no_derivatives,
    no_jvp,
    packed,
    real_type,
)

_LARGEST_TEAM = 1024
_MULTIPROCESSORS = 132
"""An H100's. The order of a parameter's gradient depends on this, so it holds on every device."""
_FOLD = 128


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`. The result has the input's type, whatever the weight's."""
    return _normalized("rms_norm", input, normalized_shape, weight, None, eps)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`. The result has the input's type, whatever the parameters'."""
    return _normalized("layer_norm", input, normalized_shape, weight, bias, eps)


def _normalized(name: str, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float | None) -> Tensor:
    check_floats(name, x)
    shape = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    axes = len(shape)
    if not axes or x.shape[-axes:] != shape:
        message = f"{name} was given an input of shape {tuple(x.shape)} and normalized_shape={shape}"
        raise LaunchError(message, "give the extents of the input's last axis, or of its last few")
    for parameter in (weight, bias):
        if parameter is not None:
            check_floats(name, parameter)
            if parameter.shape != shape:
                message = f"{name} was given a weight or bias of shape {tuple(parameter.shape)}"
                raise LaunchError(message, f"give it the shape {shape}, which is normalized_shape")
    if torch._C._is_any_autocast_enabled():
        x = autocast_to_f32(x)
    if bias is not None and weight is not None and bias.dtype is not weight.dtype:
        weight, bias = weight.to(real_type(x.dtype)), bias.to(real_type(x.dtype))
    eps = torch.finfo(real_type(x.dtype)).eps if eps is None else float(eps)
    if axes == 1:
        return _norm(x, weight, bias, eps, name == "layer_norm")
    flat = [each if each is None else each.flatten(-axes) for each in (x, weight, bias)]
    return _norm(*flat, eps, name == "layer_norm").view(x.shape)


def _layout(device: str, dtype: torch.dtype, width: int, loads: int) -> dict[str, Any]:
    """How a row is shared out, for up to `loads` loads a thread. The span alone decides the order of sums."""
    whole = 1 << (width - 1).bit_length()
    span = max(whole // loads, min(whole // 2, 64), min(whole, 16))
    span = min(span, _LARGEST_TEAM * math.gcd(width, 4))
    lanes = max(lanes_for(device, dtype, width), span // _LARGEST_TEAM)
    held = min(ceil_div(width, span), loads)
    return {"T": dtype, "WIDTH": width, "LANES": lanes, "TEAM": span // lanes, "LOADS": held}


@cache
def _forward_plan(
    device: str, dtype: torch.dtype, width: int, weight: Any, bias: Any, centred: bool
) -> tuple[Kernel, int]:
    """The kernel, and the elements that a workgroup takes."""
    # A multiprocessor needs several rows at once. So a wide one has few threads, and loads its weights late.
    is_wide = width > (2048 if centred else 4096)
    constants = _layout(device, dtype, width, 8 if is_wide else 4)
    team = constants["TEAM"]
    constants |= {"EARLY": not is_wide, "RESIDENT": 2 if team == 256 else 1, "CENTRED": centred}
    constants |= {"W": weight or bias or dtype, "WEIGHTED": bool(weight), "BIASED": bool(bias)}
    return compiled("norms", "norm", device, False, **constants), width * _teams_in_workgroup(team)


def _teams_in_workgroup(team: int) -> int:
    """As teams.vyre has it."""
    return 1 if team > 32 else 128 // team


def _compute_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    x = packed(x)
    y = torch.empty_like(x)
    if size := x.numel():
        width, weight_type, bias_type = x.shape[-1], None, None
        if weight is not None:
            weight, weight_type = packed(weight), weight.dtype
        if bias is not None:
            bias, bias_type = packed(bias), bias.dtype
        kernel, share = _forward_plan(launching.home(x), x.dtype, width, weight_type, bias_type, centred)
        kernel(eps, x, y, weight, bias, grid=-(-size // share))
    return y


@cache
def _backward_plan(
    device: str, dtype: torch.dtype, width: int, weight: Any, centred: bool, sums: int
) -> tuple[Kernel, int, int]:
    """The kernel, its slots, and how many of them a workgroup takes."""
    constants = _layout(device, dtype, width, 4 if width <= 16384 else 2)
    team, teams = constants["TEAM"], _teams_in_workgroup(constants["TEAM"])
    # As many rows as a multiprocessor's registers hold, and all at once, so that no workgroup comes late.
    at_once = ceil_div(
        9216 if constants["LOADS"] == 3 else 8192, constants["LOADS"] * team * constants["LANES"]
    )
    constants |= {
        "SLOTS": _MULTIPROCESSORS * at_once,
        "RESIDENT": min(ceil_div(at_once, teams), 1024 // (teams * team)),
    }
    constants |= {"W": weight or dtype, "WEIGHTED": bool(weight), "CENTRED": centred, "SUMS": sums}
    constants["PREFETCHES"] = dtype.itemsize == 2 and width <= 8192  # Otherwise it was measured to be slower.
    return compiled("norm_gradients", "gradients", device, False, **constants), constants["SLOTS"], teams


def _column_sums(device: str, x: Tensor, sums: Tensor, lanes: int) -> Tensor:
    """`x` is flat, and zeros fill up its last row."""
    width = sums.numel()
    kernel = compiled("column_sums", "column_sums", device, False, Real=x.dtype, T=sums.dtype, LANES=lanes)
    kernel(ceil_div(x.numel(), width), width, x, sums, grid=width // lanes)
    return sums


def _fake_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, centred: bool, sums: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty((sums, x.shape[-1]), dtype=dtype)


def _compute_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, centred: bool, sums: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    dx, totals = _fake_gradients(dy, x, weight, eps, centred, sums, dtype)
    if not x.numel():
        return dx, totals.zero_()
    device, width, real = launching.home(x), x.shape[-1], real_type(x.dtype)
    weight, weight_type = (None, None) if weight is None else (packed(weight), weight.dtype)
    kernel, slots, teams = _backward_plan(device, x.dtype, width, weight_type, centred, sums)
    rows = x.numel() // width
    used = min(slots, rows)
    partial = x.new_empty(used * sums * width, dtype=real)
    kernel(rows, eps, packed(dy), packed(x), dx, partial, weight, grid=ceil_div(used, teams))
    if sums:
        lanes = 1 if device.startswith("cpu") else math.gcd(width, 8)
        if width <= _FOLD // 2:  # So few columns would leave the GPU idle. Take many slots as one row first.
            partial = _column_sums(device, partial, partial.new_empty(_FOLD * sums * width), lanes)
        _column_sums(device, partial, totals, lanes)
    return dx, totals


class Norm(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.options, ctx.dtype = (
            options,
            (weight if weight is not None else x if bias is None else bias).dtype,
        )
        return compute(x, weight, bias, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        for_weight, for_bias = ctx.needs_input_grad[2:4]
        dx, sums = _gradients(
            dy, *ctx.saved_tensors, *ctx.options, 2 if for_bias else int(for_weight), ctx.dtype
        )
        return None, dx, sums[0] if for_weight else None, sums[1] if for_bias else None, None, None

    jvp = no_jvp("rms_norm or layer_norm")


_norm: Compute = define("norm", _compute_norm, lambda x, *_: x.new_empty(x.shape), Norm, by_rows("norm"))
_gradients: Compute = define(
    "norm_gradients",
    _compute_gradients,
    _fake_gradients,
    no_derivatives("rms_norm or layer_norm"),
    by_samples("norm_gradients"),
)
"""Gives the input's gradient, and as rows the first `sums` of the weight's and the bias's."""
