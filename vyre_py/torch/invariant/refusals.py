"""How a converted model refuses what it cannot compute exactly."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling

from vyre_py import LaunchError


def inexact(what: str) -> LaunchError:
    fix = (
        "write it with the operators in docs/models.md, or move it out of the model; "
        "make_invariant(model, trusted=[a class]) runs such modules, with their submodules, unchecked"
    )
    return LaunchError(f"{what} is not known to be exact", fix)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may ask for its values, which it may not while a graph is being made."""
    if is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def require(holds: Tensor | bool, message: str, fix: str) -> None:
    """That every element is true. A graph cannot raise an error, so there the device asserts it."""
    if isinstance(holds, Tensor) and not is_readable(holds):
        torch._assert_async(holds.all(), message)
    elif not (holds.all() if isinstance(holds, Tensor) else holds):
        raise LaunchError(message, fix)
