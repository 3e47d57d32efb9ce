"""The geometry of strided arrays. No memory is read here."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vyre_py.ir.signature import Layout
from vyre_py.ir.types import I32

Ints = tuple[int, ...]

VECTOR_BYTES = 16
"""The widest access, and so the only alignment worth a variant."""
_MOST_WORK = 1 << 20
"""Whether two views meet is an integer program, which only contrived strides make hard."""
_ANYWHERE = 1 << 62
_MOST_I32 = I32.max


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
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Geometry:
    """All that a launch asks about an array but its address. `geometry` makes each one once."""

    def __init__(self, shape: Ints, byte_strides: Ints, itemsize: int) -> None:
        # One pass, from the last axis: a cache of keys has a new shape at every step of a generation.
        size, packed = math.prod(shape), itemsize
        steps: list[int] = []
        strides, moving = [], []
        start = end = contiguous = 0
        for extent, step in zip(shape[::-1], byte_strides[::-1], strict=True):
            if size and extent > 1:
                moving.append(step)
                if step < 0:
                    start += (extent - 1) * step
                else:
                    end += (extent - 1) * step
            else:  # A library may give any stride for an axis that is never stepped along.
                moving.append(0)
                step = packed
            if step == packed and contiguous == len(steps):
                contiguous += 1
            steps.append(step)
            strides.append(step // itemsize)
            packed *= extent
        self.shape, self.size, self.itemsize, self.byte_strides = shape, size, itemsize, tuple(steps[::-1])
        self.strides = tuple(strides[::-1])
        """In elements."""
        self.has_whole_strides = not math.gcd(*steps) % itemsize
        self.start = start
        """The offset of the lowest byte from element [0, ..., 0]."""
        self.end = end = end + itemsize if size else 0
        self.contiguous = contiguous
        """As in `Parameter`."""
        self.pitches = [math.gcd(*moving[k or 1 :]) for k in range(len(shape) + 1)]
        """By `Parameter.contiguous`: what divides the strides that `Parameter.align` speaks of."""

        # Few kinds, since each costs a compilation.
        kind = contiguous if contiguous == len(shape) else min(contiguous, 1)
        is_aligned = kind > 0 and not self.pitches[kind] % VECTOR_BYTES
        lanes = VECTOR_BYTES // math.gcd(VECTOR_BYTES, itemsize)
        fits_i32 = size > 0 and max(*shape, -start // itemsize, end // itemsize) <= _MOST_I32
        self.layouts = _layouts(
            kind, is_aligned, lanes if is_aligned and not shape[-1] % lanes else 1, fits_i32
        )
        """Of its variant, by whether the address is aligned."""

    def lies_in(self, other: Geometry) -> bool:
        """Whether it keeps between the other's lowest and highest byte, if both start at one address."""
        return other.start <= self.start and self.end <= other.end


@cache
def _layouts(contiguous: int, is_aligned: bool, multiple_of: int, fits_i32: bool) -> tuple[Layout, Layout]:
    plain = Layout(contiguous, fits_i32=fits_i32)
    return plain, plain._replace(align=VECTOR_BYTES, multiple_of=multiple_of) if is_aligned else plain


@lru_cache(maxsize=4096)
def geometry(shape: Ints, strides: Ints | None, itemsize: int, unit: int = 1) -> Geometry:
    """`strides` count `unit`s of bytes, and are None for C order."""
    steps = c_strides(shape, itemsize) if strides is None else tuple(step * unit for step in strides)
    return Geometry(tuple(shape), steps, itemsize)


@lru_cache(maxsize=1024)
def overlap(first: Geometry, second: Geometry, distance: int) -> bool:
    """Whether two arrays may share a byte, if the second's address is `distance` after the first's."""
    a, b = (
        numpy_view(_ANYWHERE + offset, each.shape, f"|V{each.itemsize}", None, each.byte_strides)
        for offset, each in ((0, first), (distance, second))
    )
    try:
        return bool(np.shares_memory(a, b, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


@lru_cache(maxsize=4096)
def overlaps_itself(array: Geometry) -> bool:
    """Whether two indices may reach the same byte."""
    axes = sorted((abs(step), extent) for extent, step in zip(array.shape, array.byte_strides, strict=True))
    shape: Ints = ()
    steps: Ints = ()
    reach = array.itemsize
    for step, extent in axes if array.size else ():
        # The axes so far do not overlap, so their first copy along this axis would have to meet a later one.
        if step < reach and extent > 1:
            later = Geometry((extent - 1, *shape), (step, *steps), array.itemsize)
            if overlap(Geometry(shape, steps, array.itemsize), later, step):
                return True
        shape, steps, reach = (extent, *shape), (step, *steps), reach + (extent - 1) * step
    return False
