"""Element-wise arithmetic with the same bits on the CPU and a GPU, eager or compiled.

PyTorch rounds one operation on two like tensors correctly everywhere. It does not with a scalar: a GPU
multiplies by the reciprocal, and the CPU may round the scalar to 16 bits. And Inductor fuses operations,
skipping the roundings between them, so it is shown only opaque operators.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from vyre_py.torch.ops.launching import real_type

_OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def binary(name: str, a: Any, b: Any) -> Tensor:
    """One of `_OPERATIONS`, with PyTorch's result type. Either operand may be a number."""
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype and a.is_cpu == b.is_cpu:
        return _opaque(a, b, name) if is_compiling() else _OPERATIONS[name](a, b)
    dtype = result_type(a, b)
    wide = real_type(dtype)
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    device = (tensors[-1] if tensors[0].is_cpu else tensors[0]).device
    a, b = (
        x.to(device, wide) if isinstance(x, Tensor) else torch.full((), x, dtype=wide, device=device)
        for x in (a, b)
    )
    return cast(binary(name, a, b), dtype)


def result_type(a: Any, b: Any) -> torch.dtype:
    """`torch.result_type`, which Dynamo cannot trace. Where both are integers, the result is a float."""
    floats = [x for x in (a, b) if isinstance(x, Tensor) and x.is_floating_point()]
    floats = [x for x in floats if x.ndim] or floats
    return torch.promote_types(floats[0].dtype, floats[-1].dtype) if floats else torch.get_default_dtype()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return call_cast(Tensor.to, x, dtype)


def call_cast(function: Any, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = function(source, *args, **kwargs)
    if is_compiling() and isinstance(result, Tensor) and result.is_floating_point():
        is_widened = source.is_floating_point() and source.dtype.itemsize < result.dtype.itemsize
        if result.dtype != source.dtype and not is_widened:
            return _opaque_copy(result)
    return result


def call_clamp(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Its result may be a bound, which is rounded to the tensor's type."""
    result = function(*args, **kwargs)
    if is_compiling() and result.is_floating_point() and result.dtype.itemsize == 2:
        return result.copy_(_opaque_copy(result)) if args and result is args[0] else _opaque_copy(result)
    return result


def call_store(function: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if is_compiling() and target.is_floating_point():
        args = tuple(
            cast(x, target.dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args
        )
    return function(target, *args, **kwargs)


@torch.library.custom_op("vyre::arithmetic", mutates_args=())  # type: ignore[untyped-decorator]
def _opaque(a: Tensor, b: Tensor, name: str) -> Tensor:
    return _compute(a, b, name)


def _compute(a: Tensor, b: Tensor, name: str) -> Tensor:
    return _OPERATIONS[name](a, b).contiguous()


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    a, b, ctx.operation = inputs
    ctx.shapes = a.shape, b.shape
    ctx.save_for_backward(*((a, b) if ctx.operation in ("mul", "div") else ()))


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
    if ctx.operation in ("add", "sub"):
        da, db = dy, dy if ctx.operation == "add" else -dy
    else:
        a, b = ctx.saved_tensors
        da, db = (dy * b, dy * a) if ctx.operation == "mul" else (dy / b, -dy * (a / b / b))
    return da.sum_to_size(ctx.shapes[0]), db.sum_to_size(ctx.shapes[1]), None


_opaque.register_fake(_compute)
_opaque.register_autograd(_gradients, setup_context=_save)


@torch.library.custom_op("vyre::rounded", mutates_args=())  # type: ignore[untyped-decorator]
def _opaque_copy(x: Tensor) -> Tensor:
    return x.clone()


_opaque_copy.register_fake(torch.clone)
_opaque_copy.register_autograd(lambda ctx, dy: dy)
