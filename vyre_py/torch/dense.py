"""`linear`, `bmm` and `Linear`: brings PyTorch's arguments to the form that the products take."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.torch.operators import autocast
from vyre_py.torch.ops.launching import FLOATS
from vyre_py.torch.products import product

_DENSE = torch.strided
_OPTIONAL = Tensor, type(None)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    tensor_cores: bool = True,
    any_width: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`input @ weight.T + bias`, for whatever `torch.nn.functional.linear` takes.

    `tensor_cores` applies to bf16 and f16; f32 and f64 are always summed with exact fma.
    With `any_width`, an output's bits do not depend on how many rows the weight has.
    `out_dtype=torch.float32` leaves the sums of bf16 or f16 unrounded.
    """
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor) and isinstance(bias, _OPTIONAL)):
        kinds = ", ".join(type(argument).__name__ for argument in (input, weight, bias))
        raise LaunchError(f"linear was given {kinds}", "pass tensors; the bias may be None")
    if input.is_nested:
        return _nested(
            input, weight, bias, tensor_cores=tensor_cores, any_width=any_width, out_dtype=out_dtype
        )
    if input.layout != _DENSE or weight.layout != _DENSE:
        input, weight = input.to_dense(), weight.to_dense()
    shape = weight.shape
    if not (0 < len(shape) < 3 and input.ndim and input.shape[-1] == shape[-1]):
        message = f"an input of shape {tuple(input.shape)} does not fit a weight of shape {tuple(shape)}"
        raise LaunchError(message, "give the weight the shape (out_features, in_features)")
    if torch._C._is_any_autocast_enabled():
        input, weight, bias = autocast(input), autocast(weight), bias if bias is None else autocast(bias)
    dtype = input.dtype
    if weight.dtype != dtype or (
        bias is not None and bias.dtype != dtype and not _is_wider(bias.dtype, dtype)
    ):
        types = ", ".join(str(tensor.dtype) for tensor in (input, weight, bias) if tensor is not None)
        raise LaunchError(f"linear was given {types}", "convert them to one type, or use torch.autocast")
    gives_f32 = out_dtype is not None and _widens(dtype, out_dtype)
    if dtype in FLOATS and len(shape) == 2 and (bias is None or bias.shape == (shape[0],)):
        return product(input, weight, bias, True, bool(tensor_cores), bool(any_width), gives_f32)
    out_dtype = out_dtype if gives_f32 else None
    return _unusual(input, weight, bias, tensor_cores=tensor_cores, any_width=any_width, out_dtype=out_dtype)


def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    tensor_cores: bool = True,
    any_width: bool = False,
) -> Tensor:
    """`torch.bmm`, for real floats. Each product has the bits of `linear(input[i], mat2[i].T)`."""
    if not (isinstance(input, Tensor) and isinstance(mat2, Tensor)):
        raise LaunchError(f"bmm was given {type(input).__name__}, {type(mat2).__name__}", "pass tensors")
    if not (input.ndim == mat2.ndim == 3 and input.shape[::2] == mat2.shape[:2]):
        message = f"bmm was given the shapes {tuple(input.shape)} and {tuple(mat2.shape)}"
        raise LaunchError(message, "give it (b, m, k) and (b, k, n)")
    if torch._C._is_any_autocast_enabled():
        input, mat2 = autocast(input), autocast(mat2)
    if input.dtype != mat2.dtype or input.dtype not in FLOATS:
        fix = "convert both to one of bfloat16, float16, float32 and float64"
        raise LaunchError(f"bmm was given {input.dtype}, {mat2.dtype}", fix)
    gives_f32 = out_dtype is not None and _widens(input.dtype, out_dtype)
    if input.layout != _DENSE or mat2.layout != _DENSE:
        input, mat2 = input.to_dense(), mat2.to_dense()
    return product(input, mat2, None, False, bool(tensor_cores), bool(any_width), gives_f32)


torch.fx.wrap("linear")
torch.fx.wrap("bmm")


def _widens(dtype: torch.dtype, out_dtype: torch.dtype) -> bool:
    if out_dtype != dtype and not _is_wider(out_dtype, dtype):
        fix = "leave out out_dtype, or give torch.float32 with bfloat16 or float16"
        raise LaunchError(f"a product of {dtype} cannot give {out_dtype}", fix)
    return bool(out_dtype != dtype)


def _is_wider(wide: torch.dtype, dtype: torch.dtype) -> bool:
    return wide == torch.float32 and dtype in (torch.bfloat16, torch.float16)


def _nested(input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    if input.layout != torch.jagged:
        parts = [linear(part, weight, bias, **options) for part in input.unbind()]
        return torch.nested.as_nested_tensor(parts)
    if (ragged := input._ragged_idx) == input.ndim - 1:
        raise LaunchError("the last axis of a jagged input is ragged", "give every row in_features elements")
    values = linear(input.values(), weight, bias, **options)
    known = input._maybe_min_seqlen, input._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths(), ragged, *known)


def _unusual(input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """A bias to broadcast, a weight of one axis, complex numbers or integers."""
    shape = (*input.shape[:-1], *weight.shape[:-1])
    if bias is not None and bias.shape != weight.shape[:-1]:
        if bias.ndim > len(shape) or any(
            a not in (1, b) for a, b in zip(bias.shape[::-1], shape[::-1], strict=False)
        ):
            message = f"a bias of shape {tuple(bias.shape)} does not fit a result of shape {shape}"
            raise LaunchError(message, "give the bias the shape (out_features,)")
        if bias.ndim < weight.ndim == 2:
            return linear(input, weight, bias.expand(shape[-1]), **options)
        # Also where it has one row, or a batch of one would be rounded differently from others.
        return (linear(input, weight, **options) + bias).to(options["out_dtype"] or input.dtype)
    if weight.ndim == 1:
        return linear(input, weight[None], bias if bias is None else bias[None], **options)[..., 0]
    if not input.is_complex():
        if input.is_floating_point():
            raise LaunchError(f"linear was given {input.dtype}", "convert to bfloat16, float16 or float32")
        return torch.nn.functional.linear(input, weight, bias)  # Integers sum alike in every order.
    real, imag = weight.real, weight.imag
    block = torch.cat([torch.cat([real, -imag], 1), torch.cat([imag, real], 1)])
    bias = bias if bias is None else torch.cat([bias.real, bias.imag])
    both = linear(torch.cat([input.real, input.imag], -1), block, bias, **options)
    return torch.complex(*both.tensor_split(2, -1))


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear`, with the same parameters and state, computed by `linear`."""

    any_width, out_dtype = False, None  # For a layer that was pickled without them.
    _unfused = torch.nn.Module()
    _unfused.register_forward_pre_hook(lambda *_: None)

    def __init__(
        self,
        *args: Any,
        tensor_cores: bool = True,
        any_width: bool = False,
        out_dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.tensor_cores, self.any_width, self.out_dtype = tensor_cores, any_width, out_dtype

    def forward(self, input: Tensor) -> Tensor:
        return linear(
            input,
            self.weight,
            self.bias,
            tensor_cores=self.tensor_cores,
            any_width=self.any_width,
            out_dtype=self.out_dtype,
        )

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[Any]:
        # TransformerEncoderLayer gives these two layers' weights to a fused kernel, unless it finds a module
        # with a hook. A hook on the layer itself would slow it, and make_graphed_callables would refuse it.
        yield from super().named_modules(memo, prefix, remove_duplicate)
        if prefix in ("linear1", "linear2"):
            yield f"{prefix}._unfused", self._unfused


@torch.nn.modules.module.register_module_module_registration_hook  # type: ignore[untyped-decorator]
def _warn_if_never_called(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if isinstance(child, Linear) and type(parent) is torch.nn.MultiheadAttention:
        logging.getLogger("vyre_py").warning(
            "vyre: MultiheadAttention never calls its %s, so PyTorch computes that product. "
            "Fix: write the attention with Linear layers of its own",
            name,
        )
