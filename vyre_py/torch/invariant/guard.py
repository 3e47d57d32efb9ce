"""The `TorchFunctionMode` under which a converted module runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from vyre_py import LaunchError
from vyre_py.torch.invariant.arithmetic import CASTS, kept_rounded
from vyre_py.torch.invariant.functions import EXACT, RANDOM, REPLACEMENTS, inexact

Forward = Callable[..., Any]


class Guard(TorchFunctionMode):  # type: ignore[misc]
    """Passes the functions that are exact, replaces those that vyre has, and refuses all others."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in EXACT:
            return function(*args, **kwargs)
        if name in CASTS:
            return kept_rounded(function(*args, **kwargs), args[0])
        if name in RANDOM:
            raise inexact(name)
        if not _has_floats((*args, *kwargs.values())):  # Integers are exact everywhere.
            result = function(*args, **kwargs)
            if not _has_floats((result,)):
                return result
        if name in REPLACEMENTS:
            return _replaced(name, args, kwargs)
        if getattr(function, "namespace", None) == "vyre":
            return function(*args, **kwargs)
        raise inexact(name)


def _has_floats(values: Any) -> bool:
    for value in values:
        if isinstance(value, Tensor):
            if value.is_floating_point() or value.is_complex():
                return True
        elif isinstance(value, (list, tuple)) and _has_floats(value):
            return True
    return False


def _replaced(name: str, args: Any, kwargs: Any) -> Any:
    try:
        with DisableTorchFunction():
            return REPLACEMENTS[name](*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(REPLACEMENTS[name]).bind(*args, **kwargs)
        except TypeError as misfit:
            raise inexact(f"this form of {name} ({misfit})") from None
        raise


def guarded(forward: Forward) -> Forward:
    """Every module can start the guard: it may be called alone, as checkpointing does in a backward pass."""

    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if isinstance(_get_current_function_mode(), Guard):
            return forward(self, *args, **kwargs)
        try:
            with Guard():
                return forward(self, *args, **kwargs)
        except LaunchError as error:
            raise LaunchError(f"in {_failed_module(self, error)}: {error.message}", error.fix) from error

    return run


def unguarded(forward: Forward) -> Forward:
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunction():
            return forward(self, *args, **kwargs)

    return run


def _failed_module(model: nn.Module, error: LaunchError) -> str:
    """The innermost module in the traceback."""
    names = {id(module): name for name, module in model.named_modules()}
    found, frames = model, error.__traceback__
    while frames is not None:
        if id(caller := frames.tb_frame.f_locals.get("self")) in names:
            found = caller
        frames = frames.tb_next
    return f"`{names[id(found)] or 'the model'}` ({type(found).__name__})"
