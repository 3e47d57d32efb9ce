"""Where the elements of an N-d array lie. Its memory is the span from the lowest of them to the highest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from vyre_py.reference.values import Array


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""

    @classmethod
    def of(cls, array: Array) -> Strided:
        return cls(array.shape, tuple([stride // array.itemsize for stride in array.strides]))

    def span(self, array: Array) -> Array:
        """A view of it, with whatever lies between the array's own elements."""
        size = 1 + sum((extent - 1) * abs(stride) for extent, stride in zip(*self, strict=True))
        ascending = np.flip(array, tuple(axis for axis, stride in enumerate(self.strides) if stride < 0))
        return as_strided(ascending, (size if array.size else 0,), (array.itemsize,))

    def indices_at(self, element: int) -> list[list[int]]:
        """The first two ways to index a place in the span."""
        steps = [
            np.arange(extent if stride else min(extent, 2))[:: -1 if stride < 0 else 1] * abs(stride)
            for extent, stride in zip(*self, strict=True)
        ]
        found: list[list[int]] = np.argwhere(sum(np.ix_(*steps)) == element)[:2].tolist()
        return found
