"""PyTorch's functions by name: those that are exact as they are, and what replaces the others.

A name stands for the function in `torch` or `torch.nn.functional` and for the method. Exact means that an
element's bits are the same in every batch, with any padding, on the CPU and on a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.torch.invariant.arithmetic import binary, cast, result_type
from vyre_py.torch.invariant.attention import attention, multi_head_attention
from vyre_py.torch.invariant.products import addmm, linear, matmul
from vyre_py.torch.ops.cross_entropy import cross_entropy
from vyre_py.torch.ops.embedding import embedding
from vyre_py.torch.ops.launching import autocast_to_f32, real_type
from vyre_py.torch.ops.norms import layer_norm, rms_norm
from vyre_py.torch.ops.pointwise import pointwise
from vyre_py.torch.ops.softmax import log_softmax, softmax
from vyre_py.torch.ops.sums import row_sum

_QUERIES = """
    __get__ __set__ __len__ __bool__ __int__ __float__ __index__ __hash__ __repr__ __format__ __iter__ __dir__
    size dim ndimension numel nelement stride storage_offset element_size get_device is_contiguous
    is_floating_point is_complex is_inference _is_view item tolist result_type requires_grad_ register_hook
    retain_grad _set_grad_enabled _assert _assert_async
"""
_NEW = """
    tensor as_tensor empty zeros ones full eye empty_like zeros_like ones_like full_like
    new_tensor new_empty new_zeros new_ones new_full fill_ zero_
"""
_MOVES = """
    __getitem__ __setitem__ view view_as reshape reshape_as flatten unflatten squeeze squeeze_ unsqueeze
    unsqueeze_ expand expand_as broadcast_to broadcast_tensors t transpose swapaxes swapdims permute movedim
    moveaxis narrow select split split_with_sizes tensor_split chunk unbind diagonal as_strided contiguous
    clone detach copy_ cpu cuda cat concat concatenate stack hstack vstack repeat repeat_interleave tile roll
    flip pad tril tril_ triu triu_ gather take_along_dim index_select index_copy index_copy_ masked_select
    masked_fill masked_fill_ masked_scatter where nan_to_num bool int long
"""
_CHOICES = """
    eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ equal isnan isinf isneginf isposinf isfinite
    any all nonzero neg __neg__ __pos__ abs __abs__ sign floor ceil round trunc max min amax amin argmax
    argmin maximum minimum clamp clamp_ clip clamp_min clamp_max relu relu_ relu6 hardtanh
    logical_not logical_and logical_or _nested_tensor_from_mask_left_aligned
"""
# Dropout is outside the contract while it drops anything.
EXACT = frozenset(f"{_QUERIES} {_NEW} {_MOVES} {_CHOICES} dropout".split())
RANDOM = frozenset(["randint", "randint_like", "randperm", "random_", "bernoulli_"])
"""They draw integers, each device in its own way."""


def inexact(what: str) -> LaunchError:
    fix = (
        "write it with the operators in docs/models.md, or move it out of the model; "
        "make_invariant(model, trusted=[its module's class]) runs it unchecked"
    )
    return LaunchError(f"{what} is not known to be exact", fix)


def _add(name: str, input: Any, other: Any, *, alpha: float = 1) -> Tensor:
    return binary(
        name, input, other if alpha == 1 else other * alpha if _is_number(other) else _mul(other, alpha)
    )


def _mul(input: Any, other: Any) -> Tensor:
    return binary("mul", input, other)


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        raise inexact(f"div with rounding_mode={rounding_mode!r}")
    return binary("div", input, other)


def _is_number(x: Any) -> bool:
    return not isinstance(x, Tensor)


def _float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def _wide(x: Tensor) -> Tensor:
    return x.to(real_type(x.dtype))


def _pow(input: Any, exponent: Any) -> Tensor:
    if _is_number(input) and input > 0:
        power = pointwise("exp", _mul(exponent.double(), math.log(input)))
        return cast(power, result_type(input, exponent))
    if _is_number(input) or not _is_number(exponent) or abs(exponent) not in (0.5, *range(1, 9)):
        raise inexact("pow with an exponent other than 0.5, 1 to 8, or their negatives")
    input = autocast_to_f32(_float(input))
    power = x = _wide(input)
    if abs(exponent) == 0.5:
        power = pointwise("sqrt", x)
    for _ in range(1, int(abs(exponent))):
        power = _mul(power, x)
    return cast(power if exponent > 0 else _div(1, power), input.dtype)


def _unary(name: str, input: Tensor) -> Tensor:
    return pointwise(name, _float(input))


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise LaunchError(f"gelu was given approximate={approximate!r}", 'pass "none" or "tanh"')
    return pointwise("gelu_tanh" if approximate == "tanh" else "gelu", input)


def _silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _in_place(_silu, input) if inplace else pointwise("silu", input)


def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    if inplace:
        return _in_place(_leaky_relu, input, negative_slope)
    return torch.where(input > 0, input, _mul(input, negative_slope))


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.chunk(2, dim)
    return _mul(value, pointwise("sigmoid", gate))


def _in_place(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The gradient may need the old value.
    return input.copy_(function(input.clone() if torch.is_grad_enabled() else input, *args, **kwargs))


def _total(x: Tensor, dim: Any, keepdim: bool) -> tuple[Tensor, int]:
    """The sum in f32 or wider, and how many terms it has."""
    axes = sorted(axis % max(x.ndim, 1) for axis in ([dim] if isinstance(dim, int) else dim or range(x.ndim)))
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis in kept]
    count = math.prod([x.shape[axis] for axis in axes]) if x.ndim else 1
    rows = _wide(x).permute([*kept, *axes] if x.ndim else []).reshape(math.prod(shape), count)
    return row_sum(rows).reshape(shape), count


def _sum(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    input = autocast_to_f32(input) if dtype is None else cast(input, dtype)
    return (
        cast(_total(input, dim, keepdim)[0], input.dtype)
        if input.is_floating_point()
        else input.sum(dim, keepdim)
    )


def _mean(input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    input = input if dtype is None else cast(input, dtype)
    return cast(_div(*_total(input, dim, keepdim)), input.dtype)


def _var(
    input: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    x = _wide(input)
    x = binary("sub", x, _mean(x, dim, True))
    total, count = _total(_mul(x, x), dim, keepdim)
    return cast(_div(total, max(count - (unbiased if correction is None else correction), 0)), input.dtype)


def _normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Tensor:
    if p != 2 or out is not None:
        raise inexact("normalize with `out`, or a `p` other than 2,")
    x = _wide(input)
    return cast(
        _div(x, pointwise("sqrt", _total(_mul(x, x), dim, True)[0].clamp_min(eps * eps))), input.dtype
    )


def _softmax(
    function: Callable[..., Tensor],
    input: Tensor,
    dim: Any = None,
    dtype: Any = None,
    *,
    _stacklevel: int = 3,
) -> Tensor:
    return function(input, dim, dtype=dtype)


def _arange(*args: Any, **kwargs: Any) -> Tensor:
    numbers = [*args, *(kwargs[name] for name in ("start", "end", "step") if name in kwargs)]
    if any(isinstance(x, Tensor) or x != int(x) for x in numbers):
        raise inexact("arange with fractions")
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return cast(torch.arange(*args, **{**kwargs, "dtype": torch.float64}), dtype)


def _operators(name: str, dunder: str, function: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    """Each way of writing an operation: `x.add(y)`, `x + y`, `1 + x`, `x.add_(y)` and `x += y`."""
    in_place = partial(_in_place, function)
    return {
        name: function,
        f"__{dunder}__": function,
        f"__r{dunder}__": lambda input, other: function(other, input),
        f"{name}_": in_place,
        f"__i{dunder}__": in_place,
    }


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **_operators("add", "add", partial(_add, "add")),
    **_operators("sub", "sub", partial(_add, "sub")),
    **_operators("mul", "mul", _mul),
    **_operators("true_divide", "truediv", _div),
    **_operators("div", "div", _div),
    **_operators("pow", "pow", _pow),
    **_operators("matmul", "matmul", matmul),
    **{name: partial(_unary, name) for name in ("sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "erf")},
    **{name: partial(_unary, name) for name in ("sin", "cos")},
    "square": lambda input: _pow(input, 2),
    "reciprocal": lambda input: _div(1, input),
    "arange": _arange,
    "gelu": _gelu,
    "silu": _silu,
    "leaky_relu": _leaky_relu,
    "glu": _glu,
    "sum": _sum,
    "mean": _mean,
    "var": _var,
    "std": lambda *args, **kwargs: pointwise("sqrt", _var(*args, **kwargs)),
    "normalize": _normalize,
    "outer": lambda input, vec2: _mul(input[:, None], vec2),
    "linear": linear,
    "addmm": addmm,
    "mm": lambda input, mat2: matmul(input, mat2),
    "bmm": lambda input, mat2: matmul(input, mat2),
    "embedding": embedding,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "softmax": partial(_softmax, softmax),
    "log_softmax": partial(_softmax, log_softmax),
    "cross_entropy": cross_entropy,
    "scaled_dot_product_attention": attention,
    "multi_head_attention_forward": multi_head_attention,
}
