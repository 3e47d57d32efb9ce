"""The two operators behind `linear` and `bmm`. Their derivatives, of every order, are again these two."""

from __future__ import annotations

import math
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import vyre_py as vy
from vyre_py.kernels import gemm
from vyre_py.torch.operators import Compute, Derivatives, define, saved_primals
from vyre_py.torch.ops.launching import ALIGNMENT, by_samples, home

_DGEMM_TILE = 16
_LEAST_TRANSPOSED = 64
"""The kernels for a few rows take them only as rows, and so few are quickly copied."""


def _compute_product(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    transposed: bool,
    tensor_cores: bool,
    any_width: bool = False,
    gives_f32: bool = False,
) -> Tensor:
    if x.ndim == 1:
        return _compute_product(x[None], w, bias, transposed, tensor_cores, any_width, gives_f32).squeeze_(0)
    bias = bias if bias is None else bias.contiguous()
    if x.dtype is torch.float64:
        x, w = x.contiguous(), w.contiguous()
        return _dgemm(_rows(x, w.ndim), w.mT if transposed else w, bias, x.shape[:-1])
    x = x if x.is_contiguous() else _in_place_or_copied(x, w.ndim == 2)
    w = w if w.is_contiguous() else _in_place_or_copied(w, False)
    out = _fake_product(x, w, bias, transposed, tensor_cores, any_width, True) if gives_f32 else None
    return gemm.forward(
        x,
        w,
        bias,
        out,
        transposed=transposed,
        tensor_cores=tensor_cores,
        any_width=any_width,
        device=home(x),
    )


def _fake_product(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    transposed: bool,
    tensor_cores: bool,
    any_width: bool = False,
    gives_f32: bool = False,
) -> Tensor:
    shape = (*x.shape[:-1], w.shape[-2 if transposed else -1])
    return x.new_empty(shape, dtype=torch.float32 if gives_f32 else x.dtype)


def _compute_batch_sum(
    x: Tensor, y: Tensor, tensor_cores: bool, any_width: bool = False, rounds: bool = False
) -> Tensor:
    if x.dtype is torch.float64:
        return _dgemm(x.contiguous().mT, y.contiguous(), None, (*x.shape[:-2], x.shape[-1]))
    x, y = (each if each.is_contiguous() else _in_place_or_copied(each, False) for each in (x, y))
    total = _fake_batch_sum(x, y, tensor_cores, any_width, rounds)
    return gemm.backward_dw(
        x, y, total, accumulate=False, tensor_cores=tensor_cores, any_width=any_width, device=home(x)
    )


def _fake_batch_sum(
    x: Tensor, y: Tensor, tensor_cores: bool, any_width: bool = False, rounds: bool = False
) -> Tensor:
    shape = (*x.shape[:-2], x.shape[-1], y.shape[-1])
    return x.new_empty(shape, dtype=x.dtype if rounds else torch.promote_types(x.dtype, torch.float32))


def _in_place_or_copied(view: Tensor, as_rows: bool) -> Tensor:
    """The view itself if the fast kernels take it. `as_rows` if its leading axes are one matrix's rows."""
    shape, strides, step = view.shape, view.stride(), ALIGNMENT // view.element_size()
    along = -2 if strides[-2] == 1 and min(shape[-2:]) >= _LEAST_TRANSPOSED else -1
    others = *strides[:-2], strides[-3 - along]
    is_aligned = strides[along] == 1 and not math.gcd(shape[along], *others) % step
    is_one_matrix = all(strides[k] == shape[k + 1] * strides[k + 1] for k in range(view.ndim - 2))
    is_usable = is_aligned and not view.data_ptr() % ALIGNMENT and (is_one_matrix or not as_rows)
    return view if is_usable else view.contiguous()


def _rows(tensor: Tensor, rank: int) -> Tensor:
    """As one matrix, or with a `rank` of 3 as the batch of them that it is."""
    *batch, width = tensor.shape
    return tensor if tensor.ndim == rank else tensor.reshape(math.prod(batch), width)


@cache
def _dgemm_kernel(device: str) -> vy.Kernel:
    return vy.compile(Path(__file__).with_name("dgemm.vyre"), device=device, step_limit=1 << 62)["dgemm"]


def _dgemm(a: Tensor, b: Tensor, bias: Tensor | None, batch: tuple[int, ...]) -> Tensor:
    """The matrices of `a` and `b` are contiguous, or the transposes of such. `batch` is the rows' shape."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    c = a.new_empty((*batch, n))
    grid = math.ceil(m / _DGEMM_TILE) * math.ceil(n / _DGEMM_TILE)
    for left, right, out in zip(a, b, c, strict=True) if b.ndim == 3 else [(a, b, c)]:
        a_parts, b_parts = ((t if t.is_contiguous() else t.T, *t.stride()) for t in (left, right))
        _dgemm_kernel(home(a))(
            m, k, n, *a_parts, *b_parts, left[:0] if bias is None else bias, out, grid=grid
        )
    return c


def _save(ctx: Any, a: Tensor, b: Tensor) -> None:
    # As in PyTorch's own products, a factor that no gradient needs may be overwritten afterwards.
    needs = ctx.needs_input_grad
    # The attributes behind save_for_backward and its like, which would take a microsecond more.
    ctx.to_save = a if needs[2] else None, b if needs[1] else None
    ctx.saved_for_forward = a, b
    ctx.materialize_grads = False  # Zeros times an infinite factor would be NaN.


def _total(*terms: Tensor | None) -> Tensor:
    first, *others = (term for term in terms if term is not None)
    return sum(others, first)


class Product(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor, w: Tensor, bias: Tensor | None, *flags: bool) -> Any:
        _save(ctx, x, w)
        ctx.flags, ctx.dtype, ctx.rank = flags, x.dtype, w.ndim
        return compute(x, w, bias, *flags)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        # The dispatcher leaves out a last flag that has its default value.
        (x, w), (transposed, *flags) = ctx.saved_tensors, ctx.flags[:3]
        dx = dw = dbias = None
        if dy is not None:
            dy = dy if dy.dtype is ctx.dtype else dy.to(ctx.dtype)
            rows = _rows(dy, ctx.rank)
            if w is not None:
                dx = product(dy, w, None, not transposed, *flags)
            if x is not None:
                left, right = (rows, _rows(x, ctx.rank))[:: 1 if transposed else -1]
                dw = batch_sum(left, right, flags[0], any(flags[1:]), True)
            if ctx.needs_input_grad[3]:
                # Eight columns of ones make aligned rows, which the fast kernels need. Autograd rounds it.
                dbias = batch_sum(rows.new_ones((rows.shape[0], 8)), rows, *flags)[0]
        return None, dx, dw, dbias, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, dx: Tensor | None, dw: Tensor | None, dbias: Any, *_flags: None) -> Tensor:
        with saved_primals(ctx) as (x, w):
            if dx is None and dw is None:
                return dbias.to(torch.float32 if any(ctx.flags[3:]) else x.dtype).repeat(*x.shape[:-1], 1)
            by_x = None if dx is None else product(dx, w, dbias, *ctx.flags)
            return _total(
                by_x, None if dw is None else product(x, dw, dbias if dx is None else None, *ctx.flags)
            )


class BatchSum(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, x: Tensor, y: Tensor, *flags: bool) -> Tensor:
        _save(ctx, x, y)
        ctx.dtype, ctx.flags, ctx.rounds = x.dtype, flags[:2], any(flags[2:])
        return compute(x, y, *flags)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        dx = dy = None
        if gradient is not None:
            narrow = gradient.to(ctx.dtype)
            dx = None if y is None else product(y, narrow, None, True, *ctx.flags)
            dy = None if x is None else product(x, narrow, None, False, *ctx.flags)
        return None, dx, dy, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, dx: Tensor | None, dy: Tensor | None, *_flags: None) -> Tensor:
        with saved_primals(ctx) as (x, y):
            by_x = None if dx is None else batch_sum(dx, y, *ctx.flags)
            total = _total(by_x, None if dy is None else batch_sum(x, dy, *ctx.flags))
            return total.to(ctx.dtype) if ctx.rounds else total


def _vmap_product(info: Any, axes: Any, x: Tensor, *rest: Any) -> Any:
    if axes[1] is None and axes[2] is None and rest[0].ndim == 2:
        return product(x.movedim(axes[0], 0), *rest), 0
    # Weights side by side would make one wider product, which may sum in another order.
    return by_samples("product")(info, axes, x, *rest)


product = define("product", _compute_product, _fake_product, Product, _vmap_product)
"""`x @ w + bias`, or with `transposed`, `x @ w.T + bias`. `x` may have any leading axes.

Or both are batches of matrices, with no bias. `gives_f32` leaves the sums of bf16 or f16 unrounded.
"""
batch_sum = define("batch_sum", _compute_batch_sum, _fake_batch_sum, BatchSum, by_samples("batch_sum"))
"""`x.mT @ y`, for two matrices or two batches of them. It is f32 or wider, or with `rounds` of x's type."""
