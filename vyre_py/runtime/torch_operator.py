"""A launch as a PyTorch operator, for compiled graphs. Imported when one is first traced."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vyre_py.errors import LaunchError, VyreError
from vyre_py.runtime.torch_compile import KERNELS, untraced

_READ, _WRITTEN, _NUMPY_SCALAR, _NUMBER, _TUPLE, _CONSTANT = range(6)


def _launch(
    key: str, layout: str, read: Sequence[Any], written: Sequence[Any], numbers: Sequence[Any]
) -> None:
    if (kernel := KERNELS.get(key)) is None:
        message = f"the kernel {key.rpartition(' ')[0]} of this graph is gone"
        raise LaunchError(
            message, "keep a kernel alive, in the process that traced it, while its graph is used"
        )
    reads, writes, scalars = iter(read), iter(written), iter(numbers)
    arguments: dict[Any, Any] = {}
    for name, kind, detail in _LAYOUTS.get(layout) or _LAYOUTS.setdefault(layout, ast.literal_eval(layout)):
        if kind == _TUPLE:
            arguments[name] = tuple([next(scalars) for _ in range(detail)])
        elif kind == _NUMPY_SCALAR:
            arguments[name] = next(reads).numpy()[()]
        elif kind == _CONSTANT:
            arguments[name] = detail
        else:
            arguments[name] = next(scalars if kind == _NUMBER else writes if kind == _WRITTEN else reads)
    positional = [arguments.pop(name) for name in list(arguments) if isinstance(name, int)]
    kernel(*positional, **arguments)


_LAYOUTS: dict[str, list[tuple[int | str, int, Any]]] = {}
_SCHEMA = "(str key, str layout, Tensor[] read, Tensor(a!)[] written, Scalar[] numbers) -> ()"
torch.library.custom_op("vyre::launch", _launch, mutates_args=["written"], schema=_SCHEMA)


def _written_parameters(key: str) -> tuple[int | str, ...]:
    try:
        return tuple(KERNELS[key]._written_parameters())
    except VyreError:  # The eager call raises it.
        return ()


def _text(*layout: object) -> str:
    return repr(layout)


torch.compiler.assume_constant_result(_written_parameters)
torch.compiler.assume_constant_result(_text)


@untraced
def _launch_eagerly(kernel: Any, arguments: Sequence[Any], named: dict[str, Any]) -> None:
    kernel(*arguments, **named)


def trace_launch(kernel: Any, arguments: Sequence[Any], named: dict[str, Any]) -> None:
    """Runs under the tracer. What no graph can hold, such as a stream or a NumPy array, breaks the graph."""
    may_write = _written_parameters(kernel._key)
    lists: list[list[Any]] = [[], [], [], []]
    layout, read, written, numbers = lists
    for name, value in [*enumerate(arguments), *named.items()]:
        if isinstance(value, torch.Tensor):
            # As in an eager launch, autograd does not see through the kernel.
            (written if name in may_write else read).append(value.detach())
            layout.append((name, _WRITTEN if name in may_write else _READ, None))
        elif isinstance(value, np.ndarray) and value.ndim == 0 and name not in may_write:
            read.append(torch.as_tensor(value))  # The tracer takes a NumPy scalar for such an array.
            layout.append((name, _NUMPY_SCALAR, None))
        elif value is None or isinstance(value, (bool, str, bytes, torch.device)):
            layout.append((name, _CONSTANT, str(value) if isinstance(value, torch.device) else value))
        elif isinstance(value, int) and value >= 2**63:
            layout.append((name, _CONSTANT, int(value)))
        elif isinstance(value, (int, float)) and name != "stream":
            numbers.append(value)
            layout.append((name, _NUMBER, None))
        elif isinstance(value, (tuple, list)) and all(isinstance(item, int) for item in value):
            numbers += value
            layout.append((name, _TUPLE, len(value)))
        else:
            return _launch_eagerly(kernel, arguments, named)
    if not written:  # The graph would drop it, with its prints and faults.
        return _launch_eagerly(kernel, arguments, named)
    torch.ops.vyre.launch(kernel._key, _text(*layout), read, written, numbers)
