"""Copies of any library's array, with its strides and alignment, so that a kernel runs on them as on it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vyre_py.errors import LaunchError
from vyre_py.runtime.arrays.description import HOST, ArrayInfo
from vyre_py.runtime.arrays.device_array import as_dtype
from vyre_py.runtime.arrays.libraries import describe_array
from vyre_py.runtime.cuda import driver, memory, streams
from vyre_py.runtime.devices import find_device


def aligned_bytes(size: int, remainder: int = 0) -> NDArray[np.uint8]:
    """Host memory that starts `remainder` bytes after where a GPU's allocation would."""
    room = np.empty(size + memory.ALIGNMENT, np.uint8)
    return room[(remainder - room.ctypes.data) % memory.ALIGNMENT :][:size]


def host_copy(argument: Any) -> Any:
    """An array as a NumPy array of its own; anything else as it is."""
    array = describe_array(argument, "an argument")
    if array is None:
        return argument
    start, size = array.span
    data = aligned_bytes(size, start)
    if array.device == HOST:
        data[:] = array.host
    elif size:
        if not str(array.device).startswith("cuda"):
            raise LaunchError(f"an argument is on {array.device}", "pass an array on the CPU or a GPU")
        with find_device(str(array.device)).require_gpu().current():
            driver.call("cuCtxSynchronize")
            memory.download(data, start, streams.DEFAULT)
            driver.call("cuStreamSynchronize", streams.DEFAULT)
    return np.ndarray(array.shape, _dtype(array), data, array.address - start, array.strides)


def _dtype(array: ArrayInfo) -> np.dtype[Any]:
    own = getattr(array.value, "dtype", None)
    return own if isinstance(own, np.dtype) else as_dtype(array.dtype)
