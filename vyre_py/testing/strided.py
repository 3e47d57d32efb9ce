"""NumPy arrays with chosen strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vyre_py.runtime.arrays.copies import aligned_bytes

GAP_BYTE = 0xA5
_MARGIN = 256


def strided_copy(values: NDArray[Any], strides: Sequence[int], offset: int = 0) -> NDArray[Any]:
    """The lowest element is `offset` after an aligned address. Both arguments count elements."""
    steps = [stride * values.itemsize for stride in strides]
    reaches = [max(extent - 1, 0) * step for extent, step in zip(values.shape, steps, strict=True)]
    first = _MARGIN + offset * values.itemsize - sum(reach for reach in reaches if reach < 0)
    memory = aligned_bytes(first + sum(reach for reach in reaches if reach > 0) + values.itemsize + _MARGIN)
    array = np.ndarray(values.shape, values.dtype, memory, first, steps)
    _memory_of(array)[:] = GAP_BYTE
    array[...] = values
    return array


def has_written_gaps(array: NDArray[Any]) -> bool:
    """Whether anything between or around the elements of a `strided_copy` has changed."""
    memory = _memory_of(array).copy()
    first = array.ctypes.data - _memory_of(array).ctypes.data
    np.ndarray((*array.shape, array.itemsize), np.uint8, memory, first, (*array.strides, 1))[...] = GAP_BYTE
    return bool((memory != GAP_BYTE).any())


def _memory_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    assert isinstance(array.base, np.ndarray)
    return array.base
