"""The geometry of strided arrays. Strides and offsets are in bytes, and no memory is read."""

from __future__ import annotations

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = tuple[int, ...]

_MOST_WORK = 1 << 20
"""Whether two views meet is an integer program, which only contrived strides make hard."""
_ANYWHERE = 1 << 62


def numpy_view(
    address: int, shape: Ints, typestr: str, owner: object, strides: Ints | None = None
) -> NDArray[Any]:
    """A NumPy array at an address, which keeps `owner` alive."""
    if 0 in shape:
        return np.empty(shape, typestr)
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": typestr,
        "data": (address, False),
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def c_strides(shape: Ints, itemsize: int) -> Ints:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return tuple(reversed(strides))


def span(shape: Ints, strides: Ints, itemsize: int) -> tuple[int, int]:
    """The offset of the lowest byte from the first element, and the bytes from there to the highest."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + itemsize


@lru_cache(maxsize=1024)
def overlap(distance: int, first: tuple[Ints, Ints, int], second: tuple[Ints, Ints, int]) -> bool:
    """Whether two views may share a byte. Each is a shape, strides and an item size.

    The second starts `distance` after the first.
    """
    a, b = (
        numpy_view(_ANYWHERE + start, tuple(shape), f"|V{itemsize}", None, tuple(strides))
        for start, (shape, strides, itemsize) in ((0, first), (distance, second))
    )
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


@lru_cache(maxsize=1024)
def overlaps_itself(shape: Ints, strides: Ints, itemsize: int) -> bool:
    """Whether two indices may reach the same byte. There is then a first axis on which they differ."""
    return 0 not in shape and any(
        overlap(
            strides[k],
            (shape[k + 1 :], strides[k + 1 :], itemsize),
            ((shape[k] - 1, *shape[k + 1 :]), strides[k:], itemsize),
        )
        for k in range(len(shape))
    )
