"""What the libraries' launches share: the counting of tiles, the step limit and scratch memory."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import vyre_py as vy
from vyre_py.runtime import empty_like, stream_of

NO_STEP_LIMIT = 1 << 62
"""The libraries' loops all end, and on the CPU a large problem is slow enough to look endless."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def scratch(
    shape: tuple[int, ...],
    device: Any,
    arrays: tuple[Any, ...],
    stream: object,
    is_torch: bool,
    dtype: str = "float32",
) -> tuple[AbstractContextManager[Any], object]:
    """An array that lives in the order of the arrays' stream, and the `stream` for every launch on it."""
    if is_torch and stream is None:  # PyTorch's allocator has that order too, and is far cheaper.
        return nullcontext(empty_like(arrays[0], shape, dtype, device.name)), None
    stream = stream_of(arrays, device, stream)
    return vy.DeviceArray.empty(shape, dtype, device.name, stream=stream), stream
