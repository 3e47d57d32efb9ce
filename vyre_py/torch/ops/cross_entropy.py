"""`cross_entropy`: one operator for class indices, and the other forms composed with `log_softmax`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops.launching import (
    autocast_type,
    by_samples,
    check_floats,
    no_derivatives,
    no_jvp,
    packed,
    real_type,
    refuse,
)
from vyre_py.torch.ops.rows import launch
from vyre_py.torch.ops.softmax import log_softmax
from vyre_py.torch.ops.sums import row_sum

_NAME = "cross_entropy"
_INDICES = torch.int64, torch.int32, torch.uint8


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. A token's loss has the bits of `-log_softmax(input)[target]`.

    A target out of range is an error on the CPU. On a GPU, which is not waited for, its loss is NaN.
    """
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    _check(input, target, weight, reduction, label_smoothing)
    dtype, axis = autocast_type(input), min(1, input.ndim - 1)
    x = input.movedim(1, -1) if input.ndim > 2 else input
    if target.is_floating_point():
        if target.shape != input.shape or ignore_index >= 0:
            message = f"{_shapes(input, target)}, and ignore_index={ignore_index}"
            raise LaunchError(message, "give probabilities the input's shape, and leave out ignore_index")
        dtype = torch.promote_types(dtype, target.dtype)
        x = x.to(real_type(dtype))
        return _of_probabilities(x, target.movedim(axis, -1), weight, reduction, label_smoothing).to(dtype)
    if x.ndim == 1 and target.shape == (1,):
        target = target[0]
    if target.shape != x.shape[:-1]:
        raise LaunchError(_shapes(input, target), "give the target the input's shape without its classes")
    if target.dtype is not torch.int64:
        target = target.long()
    if weight is None and not label_smoothing:
        return _losses(x, target, ignore_index, reduction, dtype)[0]
    return _weighted(x.to(real_type(dtype)), target, weight, ignore_index, reduction, label_smoothing).to(
        dtype
    )


torch.fx.wrap("cross_entropy")


def _shapes(x: Tensor, target: Tensor) -> str:
    return f"{_NAME} was given an input of shape {tuple(x.shape)}, a target of shape {tuple(target.shape)}"


def _check(x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float) -> None:
    check_floats(_NAME, x)
    if not (isinstance(target, Tensor) and (target.dtype in _INDICES or target.is_floating_point())):
        message = f"{_NAME} was given a target of {getattr(target, 'dtype', type(target).__name__)}"
        raise LaunchError(message, "pass a tensor of int64 class indices, or of probabilities")
    if target.device != x.device:
        raise LaunchError(f"the tensors are on {x.device} and {target.device}", "move them to one device")
    if not x.ndim:
        raise LaunchError(_shapes(x, target), "give the input an axis of classes")
    if reduction not in ("mean", "sum", "none"):
        raise LaunchError(f"{_NAME} was given reduction={reduction!r}", 'use "mean", "sum" or "none"')
    if not 0 <= smoothing <= 1:
        raise LaunchError(f"{_NAME} was given label_smoothing={smoothing}", "give a number from 0 to 1")
    if weight is not None:
        check_floats(_NAME, weight)
        if weight.shape != (classes := x.shape[min(1, x.ndim - 1)],):
            message = f"{_NAME} was given a weight of shape {tuple(weight.shape)} for {classes} classes"
            raise LaunchError(message, "give one weight for each class")
        if weight.requires_grad and torch.is_grad_enabled():
            refuse(_NAME, "a gradient for `weight`")


def _of_probabilities(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    target = target.to(x.dtype)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / max(x.shape[-1], 1)
    losses = -row_sum(log_softmax(x, -1) * (target if weight is None else target * weight.to(x.dtype)))
    return _reduced(losses, torch.ones_like(losses), reduction)


def _weighted(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    classes, counts = x.shape[-1], target != ignored
    weight = x.new_ones(classes) if weight is None else weight.to(x.dtype)
    losses = _losses(x, target, ignored, "none", x.dtype)[0]
    shares = torch.where(counts, weight[target.clamp(0, classes - 1)[None]][0], 0)
    losses = losses * shares
    if smoothing:
        spread = torch.where(counts, row_sum(log_softmax(x, -1) * weight), 0)
        losses = losses * (1 - smoothing) - spread * (smoothing / classes)
    return _reduced(losses, shares, reduction)


def _reduced(losses: Tensor, shares: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    total = row_sum(losses.flatten())
    return total if reduction == "sum" else total / row_sum(shares.flatten())


def _fake_losses(
    x: Tensor, target: Tensor, ignored: int, reduction: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    shape = target.shape if reduction == "none" else ()
    return x.new_empty(shape, dtype=dtype), x.new_empty((target.numel(), 2), dtype=real_type(dtype))


def _compute_losses(
    x: Tensor, target: Tensor, ignored: int, reduction: str, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    result, statistics = _fake_losses(x, target, ignored, reduction, dtype)
    if not (x.is_cuda and x.numel()):
        _require_in_range(target, ignored, x.shape[-1])
    if not x.numel():
        return result.fill_(torch.nan if reduction == "mean" else 0), statistics
    target = target.contiguous()
    losses = result if reduction == "none" else statistics.new_empty(target.numel())
    launch(_NAME, packed(x), losses.dtype, "", target, ignored, losses, statistics)
    if reduction == "mean":
        launch("row_sum", losses, dtype, "MEAN", result, ignored, target)
    elif reduction == "sum":
        launch("row_sum", losses, dtype, "", result, 0, None)
    return result, statistics


def _require_in_range(target: Tensor, ignored: int, classes: int) -> None:
    if target.numel() and len(wrong := target[((target < 0) | (target >= classes)) & (target != ignored)]):
        fix = f"give targets from 0 to {classes - 1}, or the ignore_index, {ignored}"
        raise LaunchError(f"{_NAME} was given the target {int(wrong[0])} for {classes} classes", fix)


def _fake_gradient(
    gradient: Tensor, x: Tensor, target: Tensor, statistics: Tensor, ignored: int, reduction: str
) -> Tensor:
    return x.new_empty(x.shape)


def _compute_gradient(
    gradient: Tensor, x: Tensor, target: Tensor, statistics: Tensor, ignored: int, reduction: str
) -> Tensor:
    dx = x.new_empty(x.shape)
    if x.numel():
        gradient = gradient.to(statistics.dtype).contiguous()
        if reduction == "mean":
            gradient = gradient / (target != ignored).sum()
        arguments = target.contiguous(), ignored, statistics.contiguous(), gradient, dx
        launch("cross_entropy_gradient", packed(x), x.dtype, "", *arguments)
    return dx


class Losses(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor, target: Tensor, *options: Any) -> Any:
        result, statistics = compute(x, target, *options)
        ctx.save_for_backward(x, target, statistics)
        ctx.mark_non_differentiable(statistics)
        ctx.options, ctx.materialize_grads = options[:2], False
        return result, statistics

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        dx = None if gradient is None else _gradient(gradient, *ctx.saved_tensors, *ctx.options)
        return None, dx, None, None, None, None

    jvp = no_jvp(_NAME)


_losses = define(_NAME, _compute_losses, _fake_losses, Losses, by_samples(_NAME))
"""Gives the loss, and what the gradient needs of each row. The classes are the last axis."""
_gradient = define(
    "cross_entropy_gradient",
    _compute_gradient,
    _fake_gradient,
    no_derivatives(_NAME),
    by_samples("cross_entropy_gradient"),
)
