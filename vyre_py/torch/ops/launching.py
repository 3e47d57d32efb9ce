"""What the operators share: their kernels, the derivatives that they refuse, and their rules for `vmap`."""

from __future__ import annotations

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


def home(tensor: Tensor) -> str:
    """The device on which a tensor's kernels run."""
    return f"cuda:{tensor.get_device()}" if tensor.is_cuda else vy.runtime.device_of((tensor,))


def kernel(family: str, name: str, tensor: Tensor, /, **constants: Any) -> vy.Kernel:
    """The kernel `name` of `family`.vyre, for the tensor's device. A type may be PyTorch's dtype.

    All of a file's kernels are compiled together, once for each set of constants.
    """
    return _kernel(family, name, home(tensor), **constants)


@cache
def _kernel(family: str, name: str, device: str, /, **constants: Any) -> vy.Kernel:
    return _module(family, device, **constants)[name]


@cache
def _module(family: str, device: str, /, **constants: Any) -> vy.Module:
    path = Path(__file__).with_name(f"{family}.vyre")
    return vy.compile(path, vy.DispatchConfig(constants=constants), device, step_limit=NO_STEP_LIMIT)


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
