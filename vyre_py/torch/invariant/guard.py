"""The `TorchFunctionMode` under which a converted module runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from vyre_py.torch.invariant.functions import (
    COMPLEX_REPLACEMENTS,
    EXACT,
    RANDOM,
    REPLACEMENTS,
    ROUNDING,
    SORTS,
)
from vyre_py.torch.invariant.refusals import inexact

Forward = Callable[..., Any]
_OPERATORS = torch._ops.OpOverload, torch._ops.OpOverloadPacket
_COMPILED_GRAPH, _FSDP = "torch._functorch._aot_autograd.runtime_wrappers", "torch.distributed.fsdp."
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_UNSET = frozenset(["out", "dtype", "size_average", "reduce", "weight", "pos_weight"])


class Guard(TorchFunctionMode):  # type: ignore[misc]
    """Passes the functions that are exact, replaces those that vyre has, and refuses all others."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if isinstance(function, _OPERATORS) or function is torch.embedding:  # Their names say nothing.
            if kind_of((*args, *kwargs.values())) and not _is_vyres(function) and not _is_exempt():
                raise inexact(name)
            return function(*args, **kwargs)
        if name in EXACT:
            return function(*args, **kwargs)
        if name in ROUNDING:
            return ROUNDING[name](function, *args, **kwargs)
        kind = kind_of((*args, *kwargs.values()))
        if not kind and name not in SORTS and name not in RANDOM:  # Integers are exact everywhere.
            result = function(*args, **kwargs)
            if not kind_of((result,)):
                return result
        replacements = COMPLEX_REPLACEMENTS if kind is complex else REPLACEMENTS
        if name in replacements:
            return _replaced(name, replacements[name], args, kwargs)
        if _is_exempt():
            return function(*args, **kwargs)
        raise inexact(f"{name} of complex numbers" if kind is complex else name)


def _is_vyres(operator: Any) -> bool:
    return getattr(operator, "namespace", None) == "vyre"


def kind_of(values: Any) -> type | None:
    """`complex` or `float`, if there are such tensors."""
    kind: type | None = None
    own: type | None
    for value in values:
        if isinstance(value, Tensor):
            own = float if value.is_floating_point() else complex if value.is_complex() else None
        else:
            own = kind_of(value) if isinstance(value, (list, tuple)) else None
        kind = kind if own is None or kind is complex else own
    return kind


def _is_exempt() -> bool:
    """Whether the caller is a compiled graph, which the guard saw being traced, or FSDP moving weights."""
    if is_compiling():
        return False
    callers = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())]
    innermost = takewhile(_is_outside_the_model, callers)  # FSDP may also be what called the model.
    return _COMPILED_GRAPH in callers or any(caller.startswith(_FSDP) for caller in innermost)


def _is_outside_the_model(caller: str) -> bool:
    is_torch = caller.partition(".")[0] == "torch"
    return caller == __name__ or (is_torch and not caller.startswith("torch.nn.modules."))


def _replaced(name: str, replacement: Forward, args: Any, kwargs: Any) -> Any:
    if kwargs:  # PyTorch's wrappers pass every option on, and NumPy's spellings are allowed.
        kwargs = {
            _KEYWORDS.get(key, key): x for key, x in kwargs.items() if x is not None or key not in _UNSET
        }
    try:
        with DisableTorchFunction():
            return replacement(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(replacement).bind(*args, **kwargs)
        except TypeError as misfit:
            raise inexact(f"this form of {name} ({misfit})") from None
        raise


def is_guarded() -> bool:
    return isinstance(_get_current_function_mode(), Guard)
