"""Makes a function a PyTorch operator, which every transform and tracer takes as one of PyTorch's own.

`torch.library.custom_op` drops forward-mode tangents and fails under `torch.func.grad`. An
`autograd.Function` cannot be functionalized, nor compiled if it has a `jvp`. So the derivatives are
registered with the dispatcher, which calls them once for each level of `torch.func`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import _C, Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling

from vyre_py import LaunchError
from vyre_py.runtime import untraced

Compute = Callable[..., Any]
Derivatives: Any = _SingleLevelFunction
"""An `autograd.Function` whose `forward` takes the function that computes, then the operator's arguments."""

_library = torch.library.Library("vyre", "FRAGMENT")
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_count_modes, _in_jit_trace = _C._len_torch_dispatch_stack, _C._is_tracing
_in_torch_func, _in_function_mode = _C._are_functorch_transforms_active, _C._is_torch_function_mode_enabled


def define(
    name: str,
    compute: Compute,
    fake: Compute,
    derivatives: Any,
    batched: Any,
    schema: str = "",
    infer: Compute | None = None,
) -> Compute:
    """Registers `vyre::name`, by default with `compute`'s schema. Returns the quickest way to call it.

    Where nothing records the call, `infer` replaces `compute`. It may skip what only gradients need.
    """
    infer = infer or compute
    schema = schema or torch.library.infer_schema(compute, mutates_args=())
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.vyre, name).default
    tensors = schema.partition(")")[0].count("Tensor")  # They come first.

    @untraced
    def differentiable(keys: Any, *arguments: Any) -> Any:
        modes = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

        def below_autograd(*arguments: Any) -> Any:
            # `apply` turns both modes off, and the outer levels of torch.func need them.
            with (
                torch.set_grad_enabled(modes[0]),
                forward_ad._set_fwd_grad_enabled(modes[1]),
                _C._AutoDispatchBelowAutograd(),
            ):
                return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)

        with enable_single_level_autograd_function():
            return derivatives.apply(below_autograd, *arguments)

    _library.impl(name, untraced(_on_one_device(compute)), "CompositeExplicitAutograd")
    _library.impl(name, differentiable, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, _on_one_device(fake), lib=_library)
    torch.library.register_vmap(operator, batched, lib=_library)

    def call(*arguments: Any) -> Any:
        """Without the dispatcher where it would add nothing, since it costs more than the launch."""
        if (
            is_dynamo_compiling()
            or _count_modes()
            or _in_torch_func()
            or _in_jit_trace()
            or _in_function_mode()
        ):
            return operator(*arguments)
        needs_gradient = False
        for tensor in arguments[:tensors]:
            if tensor is not None:
                try:
                    is_plain = type(tensor) in _PLAIN_TYPES and tensor.data_ptr()
                except RuntimeError:  # A wrapper left over from torch.func.
                    is_plain = False
                if not is_plain:
                    return operator(*arguments)
                needs_gradient = needs_gradient or tensor.requires_grad
        try:
            if (needs_gradient and _C.is_grad_enabled()) or forward_ad._current_level >= 0:
                return derivatives.apply(compute, *arguments)
            return infer(*arguments)
        except LaunchError:
            pass  # The dispatcher resolves a negated view. Any other error comes again.
        return operator(*arguments)

    return call


def _on_one_device(function: Compute) -> Compute:
    def checked(*arguments: Any) -> Tensor:
        devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            fix = "move them to one device; a module made on meta needs to_empty() and its weights loaded"
            raise LaunchError(f"the tensors are on {' and '.join(sorted(devices))}", fix)
        return function(*arguments)

    return checked


def autocast(tensor: Tensor) -> Tensor:
    """PyTorch's rule, under which f64 and integers stay as they are."""
    if tensor.is_meta or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


@contextmanager
def saved_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """For a `jvp`. Autograd turns forward mode off there, which would make a second derivative zero."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(tensor, level=0).primal for tensor in ctx.saved_tensors]
