"""Matrix products whose bits depend neither on the run nor on the batch. `docs/gemm.md` has the contract.

The arrays are NumPy's or a device's, of f32, bf16 or f16, and may be strided. `tensor_cores=True` takes
bf16 and f16 through the tensor cores; f32 stays in the plain tier. With `any_width=True` the order of a
sum depends on its length alone, and not on the width of the result.
With `device="auto"` a product runs where its arrays are.
"""

from __future__ import annotations

import math
from typing import Any

from vyre_py import LaunchError
from vyre_py.kernels.gemm import arrays, fp8, order, programs
from vyre_py.kernels.gemm.arrays import Array, require_shape, require_type
from vyre_py.kernels.gemm.launch import Operands, Product, multiply
from vyre_py.kernels.launching import ceil_div
from vyre_py.kernels.placement import place
from vyre_py.runtime import empty_like, untraced

__all__ = ["backward_dw", "backward_dx", "cast", "forward", "scaled_mm"]


@untraced
def forward(
    x: Any,
    w: Any,
    bias: Any = None,
    out: Any = None,
    *,
    transposed: bool = False,
    tensor_cores: bool = False,
    any_width: bool = False,
    device: str = "auto",
    stream: object = None,
) -> Any:
    """`Y[M,N] = X[M,K] @ W[K,N] + bias`. Y has X's type; `bias` and `out` may also be f32.

    With `transposed`, `w` is stored as [N,K], as PyTorch stores a weight. The bits are the same.
    Here and in the gradients, M may stand for several axes; and where `w` or `dw` has more than two,
    the leading ones are a batch of products.
    """
    return multiply(_forward, (transposed, tensor_cores, any_width), x, w, bias, out, device, stream)


@untraced
def backward_dx(
    dy: Any,
    w: Any,
    out: Any = None,
    *,
    tensor_cores: bool = False,
    any_width: bool = False,
    device: str = "auto",
    stream: object = None,
) -> Any:
    """`dX[M,K] = dY[M,N] @ W[K,N]^T`. dX has dY's type; `out` may also be f32."""
    return multiply(_backward_dx, (tensor_cores, any_width), dy, w, None, out, device, stream)


@untraced
def backward_dw(
    x: Any,
    dy: Any,
    dw: Any,
    *,
    accumulate: bool = True,
    tensor_cores: bool = False,
    any_width: bool = False,
    device: str = "auto",
    stream: object = None,
) -> Any:
    """`dW[K,N] += X[M,K]^T @ dY[M,N]`, in f32. Returns `dw`.

    With `accumulate=False` the sum replaces what `dw` holds, and `dw` may also have X's type.
    """
    return multiply(_backward_dw, (accumulate, tensor_cores, any_width), x, dy, None, dw, device, stream)


@untraced
def scaled_mm(
    x: Any,
    w: Any,
    x_scale: Any,
    w_scale: Any,
    bias: Any = None,
    out: Any = None,
    *,
    transposed: bool = False,
    out_dtype: Any = None,
    device: str = "auto",
    stream: object = None,
) -> Any:
    """`Y[M,N] = (X[M,K] * x_scale) @ (W[K,N] * w_scale) + bias`, for 8-bit floats, summed in f32.

    A scale is an f32 array with one element for a whole factor, a row of X or column of W, or a block of
    1 x 128 or 128 x 128. `w` is stored by columns; or with `transposed`, it and its scales are [N,K].
    Y is bf16, unless `out` or `out_dtype` is f32 or f16.
    """
    return fp8.multiply((x, w, x_scale, w_scale, bias, out), transposed, out_dtype, device, stream)


@untraced
def cast(x: Any, dtype: Any = None, out: Any = None, *, device: str = "auto", stream: object = None) -> Any:
    """`x` as f32, bf16 or f16, rounded once to nearest even. Give the `dtype`, or an array `out` of it."""
    source = arrays.inspect("x", x, stream, is_packed=True)
    wanted = None if dtype is None else arrays.type_name(dtype)
    if not wanted and (dtype is not None or out is None):
        raise LaunchError(
            f"cannot cast to {dtype!r}", 'give dtype="f32", "bf16" or "f16", or an array as out='
        )
    device = place(device, (x, out))
    if out is None:
        out = empty_like(x, source.shape, arrays.DTYPES[wanted or source.type], device)
    target = arrays.inspect("out", out, stream, is_packed=True)
    require_shape(target, source.shape, "that is the result's")
    require_type(target, wanted or target.type)
    kernel = programs.elementwise_kernel("cast", source.type, target.type, device)
    kernel(x, out, grid=ceil_div(math.prod(source.shape), programs.ELEMENTS_PER_WORKGROUP), stream=stream)
    return out


def _forward(
    x: Any, w: Any, bias: Any, out: Any, stream: object, transposed: bool, tensor_cores: bool, any_width: bool
) -> Operands:
    a, b = _factors("x", x, "w", w, stream)
    length, width = a.shape[-1], b.shape[-2 if transposed else -1]
    matrix = (width, length) if transposed else (length, width)
    require_shape(b, b.shape[:-2] + matrix, f"`x` has {length} columns")
    added = None if bias is None else arrays.inspect("bias", bias, stream, is_packed=True)
    if added:
        require_shape(added, (width,), "one for each column of the result")
        require_type(added, a.type, "f32")
    return _by_rows(a, b, transposed, added, out, tensor_cores, any_width, stream)


def _backward_dx(
    dy: Any, w: Any, _bias: None, out: Any, stream: object, tensor_cores: bool, any_width: bool
) -> Operands:
    a, b = _factors("dy", dy, "w", w, stream)
    require_shape(b, (*b.shape[:-1], a.shape[-1]), f"`dy` has {a.shape[-1]} columns")
    return _by_rows(a, b, True, None, out, tensor_cores, any_width, stream)


def _backward_dw(
    x: Any,
    dy: Any,
    _bias: None,
    dw: Any,
    stream: object,
    accumulate: bool,
    tensor_cores: bool,
    any_width: bool,
) -> Operands:
    a, b = _factors("x", x, "dy", dy, stream)
    c, rows, cols = arrays.inspect("dw", dw, stream), a.shape[-1], b.shape[-1]
    require_shape(b, (*a.shape[:-1], cols), f"`x` has {math.prod(a.shape[:-1])} rows")
    batch = a.shape[: min(max(len(c.shape), 2), len(a.shape)) - 2]
    require_shape(c, (*batch, rows, cols), "it is x's columns by dy's")
    require_type(c, "f32", "f32" if accumulate else a.type)
    left, right = a.matrices(len(batch)), b.matrices(len(batch))
    length, tensor_cores = math.prod(a.shape[len(batch) : -1]), tensor_cores and a.type != "f32"
    segment = order.whole(length) if any_width else order.batch_segment(length, rows, cols, tensor_cores)
    along_k = left.is_transposed, right.is_transposed
    product = Product(rows, length, cols, *along_k, bool(accumulate), segment, tensor_cores, math.prod(batch))
    return Operands(
        product, a, b, None, c, c.shape, (left, right, c.matrices(len(batch), may_transpose=False))
    )


def _by_rows(
    a: Array,
    b: Array,
    b_along_k: bool,
    bias: Array | None,
    out: Any,
    tensor_cores: bool,
    any_width: bool,
    stream: object,
) -> Operands:
    if len(b.shape) > 2:
        a = a.broadcast(arrays.batch_of(a, b))
    length, width = a.shape[-1], b.shape[-2 if b_along_k else -1]
    c = arrays.result(out, (*a.shape[:-1], width), None, a.type, stream)
    require_type(c, a.type, "f32")
    # Rows that do not step as one axis may do so as a batch of products, which gives the same bits.
    axes = arrays.batch_axes((a, c), len(b.shape) == 2)
    left, right = a.matrices(axes), b.broadcast(c.shape[:axes]).matrices(axes)
    (batches, rows, _), _, _ = result = c.matrices(axes, may_transpose=False)
    tensor_cores = tensor_cores and a.type != "f32"
    segment = order.whole(length) if any_width else order.row_segment(length, width, tensor_cores)
    along_k = not left.is_transposed, b_along_k != right.is_transposed
    product = Product(rows, length, width, *along_k, False, segment, tensor_cores, batches)
    return Operands(product, a, b, bias, None if out is None else c, c.shape, (left, right, result))


def _factors(a_name: str, a_value: Any, b_name: str, b_value: Any, stream: object) -> tuple[Array, Array]:
    a, b = arrays.matrix(a_name, a_value, stream), arrays.matrix(b_name, b_value, stream)
    require_type(b, a.type)
    return a, b
