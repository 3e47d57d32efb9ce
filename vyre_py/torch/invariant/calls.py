"""How a converted module is called: starting the guard, and naming the module in which something fails."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import cache, partial
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import Any
from weakref import WeakSet

from torch import nn
from torch._C import DisableTorchFunction, _is_torch_function_mode_enabled
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling, set_stance
from torch.utils._python_dispatch import TorchDispatchMode

from vyre_py import LaunchError
from vyre_py.torch.invariant.guard import Forward, Guard, is_guarded, kind_of
from vyre_py.torch.invariant.refusals import inexact


class _Audit(TorchDispatchMode):  # type: ignore[misc]
    """Notes an operator that did not come through the guard. TorchScript would swallow an error's text."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.error: LaunchError | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The guard takes itself off while it runs a function.
        is_unseen = _is_torch_function_mode_enabled() and is_guarded()
        with DisableTorchFunction():
            result = operator(*args, **kwargs or {})
            if is_unseen and not (self.error or operator.is_view) and kind_of((result,)):
                error = inexact(f"{operator}, from TorchScript or a C++ extension,")
                self.error = _located(error, self.model, walk_stack(None))
        return result


_audited: WeakSet[nn.Module] = WeakSet()
_may_audit = threading.Semaphore()
"""One thread at a time, since the stance is the whole process's. The others do not wait for it."""


def guarded(forward: Forward) -> Forward:
    """Every module can start the guard: it may be called alone, as checkpointing does in a backward pass."""

    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_guarded():
            return forward(self, *args, **kwargs)
        is_compiled = is_compiling() or get_eval_frame_callback() is not None
        if is_compiled or self in _audited or not _may_audit.acquire(blocking=False):
            return _start(forward, self, args, kwargs)
        # The audit is slow, so it sees the first call only. Dynamo would not compile a submodule under it.
        try:
            with set_stance("force_eager"), _Audit(self) as audit:
                result = _start(forward, self, args, kwargs)
        finally:
            _may_audit.release()
        if audit.error:
            raise audit.error
        _audited.add(self)
        return result

    run.__code__ = run.__code__.replace()  # Dynamo compiles one code object only a few times.
    return run


def _start(forward: Forward, model: nn.Module, args: Any, kwargs: Any) -> Any:
    try:
        with Guard():
            return forward(model, *args, **kwargs)
    except LaunchError as error:
        raise _located(error, model, reversed(list(walk_tb(error.__traceback__)))) from error


@cache
def guard_recomputation() -> None:
    """Makes `checkpoint` recompute a function under the guard, if it first ran under it.

    PyTorch's operators save other tensors than their replacements, which would give wrong gradients.
    """
    from torch.utils.checkpoint import _CheckpointFrame

    initialize = _CheckpointFrame.__init__

    def recompute_guarded(recompute: Forward, *args: Any) -> None:
        with Guard():
            recompute(*args)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if _is_torch_function_mode_enabled() and is_guarded():
            self.recompute_fn = partial(recompute_guarded, self.recompute_fn)

    _CheckpointFrame.__init__ = __init__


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
