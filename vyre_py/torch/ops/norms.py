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
    teams_in_workgroup,
)

_LARGEST_TEAM = 1024
_MOST_LOADS = 4
_FORWARD_LOADS, _BACKWARD_LOADS = 4, 2
_SLOTS, _COLUMNS_AT_ONCE = 132, 8192
"""The backward pass has that many columns in hand on each of an H100's multiprocessors, on every device."""
_TUNE: dict[str, Any] = {}
_TUNE_BACK: dict[str, Any] = {}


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
    """How a row is shared out, in about `loads` loads a thread. The span alone decides the order of sums."""
    whole = 1 << (width - 1).bit_length()
    span = min(whole, max(whole // loads, 64), _LARGEST_TEAM * math.gcd(width, 4))
    lanes = max(lanes_for(device, dtype, width), span // _LARGEST_TEAM)
    held = min(ceil_div(width, span), _MOST_LOADS)
    return {"T": dtype, "WIDTH": width, "LANES": lanes, "TEAM": span // lanes, "LOADS": held}


@cache
def _forward_plan(
    device: str, dtype: torch.dtype, width: int, weight: Any, bias: Any, centred: bool
) -> tuple[Kernel, int]:
    """The kernel, and the elements that a workgroup takes."""
    layout = _layout(device, dtype, width, _FORWARD_LOADS)
    kind = {"W": weight or bias or dtype, "WEIGHTED": bool(weight), "BIASED": bool(bias), "CENTRED": centred}
    kernel = compiled("norms", "norm", device, False, **layout, **kind, **_TUNE)
    return kernel, width * teams_in_workgroup(layout["TEAM"])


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
    layout = _layout(device, dtype, width, _BACKWARD_LOADS)
    slots = _SLOTS * min(max(_COLUMNS_AT_ONCE >> (width - 1).bit_length(), 1), 64)
    teams = teams_in_workgroup(layout["TEAM"])
    kind = {"W": weight or dtype, "WEIGHTED": bool(weight), "CENTRED": centred, "SUMS": sums, "SLOTS": slots}
    resident = min(ceil_div(slots, _SLOTS * teams), max(1024 // (teams * layout["TEAM"]), 1))
    kernel = compiled(
        "norm_gradients", "gradients", device, False, **layout, **kind, RESIDENT=resident, **_TUNE_BACK
    )
    return kernel, slots, teams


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
    slots = min(slots, rows)
    partial = x.new_empty(slots * sums * width, dtype=real)
    kernel(rows, eps, packed(dy), packed(x), dx, partial, weight, grid=ceil_div(slots, teams))
    if sums:
        lanes = 1 if device.startswith("cpu") else math.gcd(width, 8)
        add = compiled("column_sums", "column_sums", device, False, Real=real, T=dtype, LANES=lanes)
        add(slots, sums * width, partial, totals, grid=sums * width // lanes)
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
