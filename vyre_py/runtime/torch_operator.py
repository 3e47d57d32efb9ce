"""A launch as a PyTorch operator, for traced graphs. Imported when one is first traced."""

from __future__ import annotations

import ast
import enum
import functools
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._dynamo.symbolic_convert import tls
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from vyre_py.errors import LaunchError, VyreError
from vyre_py.pyfront.builtins import Builtin, Type
from vyre_py.runtime.torch_compile import KERNELS, is_traced, untraced

_READ, _WRITTEN, _NUMPY_SCALAR, _NUMBER, _TUPLE, _CONSTANT, _OBJECT = range(7)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_THIS_PROCESS = uuid.uuid4().hex
_OBJECTS: dict[int, Any] = {}
"""The compile-time arguments that graphs name by their identities: types, functions and the like."""
_named = functools.cache(lambda kind, name: kind(name))
_parsed = functools.cache(ast.literal_eval)


def _launch(key: str, text: str, read: Sequence[Any], written: Sequence[Any], numbers: Sequence[Any]) -> None:
    process, layout = _parsed(text)
    if (kernel := KERNELS.get(key)) is None or process not in (None, _THIS_PROCESS):
        fix = "keep a kernel alive, in the process that traced it, while its graph is used"
        raise LaunchError(f"the kernel {key.rpartition(' ')[0]} of this graph is gone", fix)
    reads, writes, scalars = iter(read), iter(written), iter(numbers)
    arguments: dict[Any, Any] = {}
    for name, kind, detail in layout:
        if kind == _TUPLE:
            arguments[name] = tuple([next(scalars) for _ in range(detail)])
        elif kind == _NUMPY_SCALAR:
            arguments[name] = next(reads).numpy()[()]
        elif kind == _CONSTANT:
            arguments[name] = detail
        elif kind == _OBJECT:
            arguments[name] = _OBJECTS[detail]
        else:
            arguments[name] = next(scalars if kind == _NUMBER else writes if kind == _WRITTEN else reads)
    if constants := {name[0]: arguments.pop(name) for name in list(arguments) if isinstance(name, tuple)}:
        kernel = kernel._with(constants)
    positional = [arguments.pop(name) for name in list(arguments) if isinstance(name, int)]
    if is_traced():  # A mode that is switched off is still on the stack.
        return _launch_eagerly(kernel, positional, arguments, False)
    kernel(*positional, **arguments)


_SCHEMA = "(str key, str layout, Tensor[] read, Tensor(a!)[] written, Scalar[] numbers) -> ()"
torch.library.custom_op("vyre::launch", _launch, mutates_args=["written"], schema=_SCHEMA)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _written_parameters(key: str) -> tuple[int | str, ...]:
    try:
        return tuple(KERNELS[key]._written_parameters())
    except VyreError:  # The eager call raises it.
        return ()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keep(value: Any) -> int:
    _OBJECTS[id(value)] = value
    return id(value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _keep_named(kind: type, name: str) -> int:
    return int(_keep(_named(kind, name)))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _text(*layout: object) -> str:
    # Another process has other kernels under these keys. Only torch.compile traces anew in each.
    tracer = getattr(tls, "current_tx", None)  # PyTorch 2.6 has no `is_exporting`.
    may_be_saved = get_proxy_mode() or (tracer is not None and tracer.export)
    return repr((_THIS_PROCESS if may_be_saved else None, layout))


@untraced
def _launch_eagerly(
    kernel: Any, arguments: Sequence[Any], named: dict[str, Any], writes_tensor: bool, constants: Any = None
) -> None:
    if writes_tensor and get_proxy_mode():
        fix = "pass only tensors and numbers, and no stream; or use torch.compile, which can break its graph"
        raise LaunchError("this launch cannot be recorded in a graph", fix)
    with _disable_current_modes():
        (kernel._with(constants) if constants else kernel)(*arguments, **named)


class Configured:
    """What `with_constants` gives under the tracer. The operator looks the kernel up when it runs."""

    def __init__(self, kernel: Any, constants: dict[str, Any]) -> None:
        self._kernel, self._constants = kernel, constants

    def with_constants(self, /, **constants: Any) -> Configured:
        return Configured(self._kernel, {**self._constants, **constants})

    def __call__(self, /, *arguments: Any, **named: Any) -> None:
        if is_traced():
            return trace_launch(self._kernel, arguments, named, self._constants)
        return self._kernel._with(self._constants)(*arguments, **named)  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return _attribute(self._kernel, self._constants, name)


@untraced
def _attribute(kernel: Any, constants: dict[str, Any], name: str) -> Any:
    return getattr(kernel._with(constants), name)


def trace_launch(
    kernel: Any, arguments: Sequence[Any], named: dict[str, Any], constants: dict[str, Any] | None = None
) -> None:
    """Runs under the tracer. What no graph can hold, such as a stream or a NumPy array, breaks the graph."""
    may_write, fits = _written_parameters(kernel._key), True
    lists: list[list[Any]] = [[], [], [], []]
    layout, read, written, numbers = lists
    settings = [((name,), value) for name, value in (constants or {}).items()]
    for name, value in [*enumerate(arguments), *named.items(), *settings]:
        if isinstance(value, torch.Tensor):
            (written if name in may_write else read).append(value)
            layout.append((name, _WRITTEN if name in may_write else _READ, None))
        elif isinstance(value, np.ndarray) and value.ndim == 0 and name not in may_write:
            read.append(torch.as_tensor(value))  # The tracer takes a NumPy scalar for such an array.
            layout.append((name, _NUMPY_SCALAR, None))
        elif value is None or isinstance(value, (bool, str, bytes, torch.device)):
            layout.append((name, _CONSTANT, str(value) if isinstance(value, torch.device) else value))
        elif isinstance(value, Builtin) or (isinstance(value, Type) and not value.struct):
            # The tracer of PyTorch 2.11 cannot hand such an object to `_keep`.
            layout.append((name, _OBJECT, _keep_named(type(value), value.name)))
        elif callable(value) or isinstance(value, (enum.Enum, torch.dtype, np.dtype)):
            id(value)  # Makes the graph depend on which object it is.
            layout.append((name, _OBJECT, _keep(value)))
        elif isinstance(value, int) and value >= 2**63:
            layout.append((name, _CONSTANT, int(value)))
        elif isinstance(value, _NUMBERS) and name != "stream":
            numbers.append(value)
            layout.append((name, _NUMBER, None))
        elif type(value) in (tuple, list, torch.Size) and all(isinstance(n, _NUMBERS) for n in value):
            numbers += value
            layout.append((name, _TUPLE, len(value)))
        else:
            fits = False
    if not (fits and written):  # A graph would drop one that writes nothing, with its prints and faults.
        return _launch_eagerly(kernel, arguments, named, bool(written), constants)
    # Autograd does not see through a kernel. `detach` would hide a view's base, and Inductor then writes
    # to a copy of the wrong size.
    with torch.no_grad():
        torch.ops.vyre.launch(kernel._key, _text(*layout), read, written, numbers)
