"""What the operators share: their kernels, the derivatives that they refuse, and their rules for `vmap`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

import vyre_py as vy
from vyre_py.kernels.launching import NO_STEP_LIMIT
from vyre_py.torch.operators import Compute, Derivatives

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
ALIGNMENT = 16


def home(tensor: Tensor) -> str:
    """The device on which a tensor's kernels run."""
    return f"cuda:{tensor.get_device()}" if tensor.is_cuda else vy.runtime.device_of((tensor,))


@cache
def compiled(family: str, name: str, device: str, variants: bool, /, **constants: Any) -> vy.Kernel:
    """The kernel `name` of `family`.vyre. Without `variants`, one compilation serves every size and layout.

    All of a file's kernels are compiled together, once for each set of constants. A type may be PyTorch's
    dtype, and `bounds=` is `DispatchConfig`'s. A kernel is quick to launch only with the optional buffers
    that it had last, so let a constant say which are given.
    """
    return _module(family, device, variants, **constants)[name]


@cache
def _module(family: str, device: str, variants: bool, /, bounds: Any = "zero", **constants: Any) -> vy.Module:
    path = Path(__file__).with_name(f"{family}.vyre")
    config = vy.DispatchConfig(constants=constants, bounds=bounds)
    return vy.compile(path, config, device, step_limit=NO_STEP_LIMIT, variants=variants)


def packed(x: Tensor) -> Tensor:
    """`x` if it is contiguous and aligned, and otherwise such a copy."""
    is_packed = x.is_contiguous() and not x.data_ptr() % ALIGNMENT
    return x if is_packed else x.clone(memory_format=torch.contiguous_format)


def lanes_for(device: str, dtype: torch.dtype, width: int = 0) -> int:
    """The elements of a thread's access, which divide `width`. On the CPU the threads are the lanes."""
    return 1 if device.startswith("cpu") else math.gcd(width, ALIGNMENT // dtype.itemsize)


def real_type(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic."""
    return dtype if dtype is torch.float64 else torch.float32


def check_floats(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise vy.LaunchError(f"{name} was given a {type(x).__name__}", "pass a tensor")
    if x.dtype not in FLOATS:
        raise vy.LaunchError(f"{name} was given {x.dtype}", "convert it to float32, bfloat16 or float16")
    if x.is_nested or x.layout is not torch.strided:
        raise vy.LaunchError(f"{name} was given a nested or sparse tensor", "pass a dense tensor")


def autocast_type(x: Tensor) -> torch.dtype:
    """Autocast's rule on a GPU for operators that need f32. It holds on the CPU too, for the same bits."""
    is_on = torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.float32 if is_on and x.dtype.itemsize == 2 else x.dtype


def autocast_to_f32(x: Tensor) -> Tensor:
    return x.to(autocast_type(x))


def refuse(name: str, what: str, *_: Any) -> NoReturn:
    raise vy.LaunchError(f"{name} does not support {what}", "use PyTorch's own operators there")


def no_jvp(name: str) -> Any:
    """The `jvp` of a class of derivatives that has only `backward`."""
    return staticmethod(partial(refuse, name, "forward-mode derivatives"))


def no_derivatives(name: str, what: str = "second derivatives") -> Any:
    """For `define`: the derivatives of an operator that has none, such as one that computes gradients."""

    class Refused(Derivatives):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
            return compute(*arguments)

        backward = jvp = staticmethod(partial(refuse, name, what))

    return Refused


def by_samples(name: str) -> Compute:
    """For `define`: the `vmap` rule that calls `vyre::name` once for each sample."""

    def rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
        operator, pairs = getattr(torch.ops.vyre, name).default, list(zip(arguments, axes, strict=True))
        samples = [
            operator(*(a if axis is None else _sample(a, axis, i) for a, axis in pairs))
            for i in range(info.batch_size or 1)
        ]
        if isinstance(samples[0], Tensor):
            return torch.stack(samples)[: info.batch_size], 0
        results = tuple(torch.stack(parts)[: info.batch_size] for parts in zip(*samples, strict=True))
        return results, (0,) * len(results)

    return rule


def _sample(batch: Tensor, axis: int, index: int) -> Tensor:
    """In an empty batch, one sample of zeros gives the results' shapes."""
    return batch.select(axis, index) if batch.shape[axis] else batch.sum(axis, dtype=batch.dtype)


def by_rows(name: str, count: int = 1) -> Compute:
    """For `define`: the `vmap` rule of an operator whose first `count` arguments take any leading axes.

    The samples become more rows, which changes no bit. If another argument is mapped, each has its own call.
    """

    def rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
        if any(axis is not None for axis in axes[count:]):
            return by_samples(name)(info, axes, *arguments)
        rows = [
            x if x is None else x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(arguments[:count], axes, strict=False)
        ]
        results = getattr(torch.ops.vyre, name).default(*rows, *arguments[count:])
        return results, 0 if isinstance(results, Tensor) else (0,) * len(results)

    return rule
