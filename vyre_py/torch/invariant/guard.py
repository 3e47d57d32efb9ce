"""The `TorchFunctionMode` under which a converted module runs."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch._C import DisableTorchFunction, _is_torch_function_mode_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling, set_stance
from torch.overrides import TorchFunctionMode, _get_current_function_mode
from torch.utils._python_dispatch import TorchDispatchMode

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


class _Audit(TorchDispatchMode):  # type: ignore[misc]
    """Notes an operator that did not come through the guard. TorchScript would swallow an error's text."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.error: LaunchError | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The guard takes itself off while it runs a function.
        is_unseen = _is_torch_function_mode_enabled() and isinstance(_get_current_function_mode(), Guard)
        with DisableTorchFunction():
            result = operator(*args, **kwargs or {})
            if is_unseen and not (self.error or operator.is_view) and _has_floats((result,)):
                error = inexact(f"{operator}, from TorchScript or a C++ extension,")
                self.error = _located(error, self.model, walk_stack(None))
        return result


_audited: WeakSet[nn.Module] = WeakSet()
_stance_lock = threading.RLock()


def guarded(forward: Forward) -> Forward:
    """Every module can start the guard: it may be called alone, as checkpointing does in a backward pass."""

    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if isinstance(_get_current_function_mode(), Guard):
            return forward(self, *args, **kwargs)
        if is_compiling() or self in _audited or get_eval_frame_callback() is not None:
            return _start(forward, self, args, kwargs)
        # The audit is slow, so it sees the first call only. Dynamo would not compile a submodule under it.
        with _stance_lock, set_stance("force_eager"), _Audit(self) as audit:
            result = _start(forward, self, args, kwargs)
        if audit.error:
            raise audit.error
        _audited.add(self)
        return result

    return run


def _start(forward: Forward, model: nn.Module, args: Any, kwargs: Any) -> Any:
    try:
        with Guard():
            return forward(model, *args, **kwargs)
    except LaunchError as error:
        raise _located(error, model, reversed(list(walk_tb(error.__traceback__)))) from error


def unguarded(forward: Forward) -> Forward:
    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunction():
            return forward(self, *args, **kwargs)

    return run


def _located(error: LaunchError, model: nn.Module, frames: Iterable[tuple[FrameType, int]]) -> LaunchError:
    """The error, with the first of the model's modules in these frames."""
    names = {id(module): name for name, module in model.named_modules()}
    callers = (frame.f_locals.get("self") for frame, _ in frames)
    module = next((caller for caller in callers if id(caller) in names), model)
    place = f"`{names[id(module)] or 'the model'}` ({type(module).__name__})"
    return LaunchError(f"in {place}: {error.message}", error.fix)
