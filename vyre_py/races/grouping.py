"""Groups threads by a key, such as the element that they access."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def run_starts(keys: Array) -> Array:
    """Marks the first of each run of equal keys."""
    starts = np.ones(len(keys), bool)
    starts[1:] = keys[1:] != keys[:-1]
    return starts


def run_ends(starts: Array) -> Array:
    return np.concatenate([starts[1:], starts[:1]])


class Queues:
    """Threads sorted by the element that they access, keeping their order on each."""

    def __init__(self, elements: Array) -> None:
        small = elements.max() < 1 << 16  # NumPy sorts 16-bit keys by radix.
        self.order = np.argsort(elements.astype(np.uint16) if small else elements, kind="stable")
        self.elements = elements[self.order]
        self.is_first = run_starts(self.elements)
        self.is_last = run_ends(self.is_first)
        self.positions = np.arange(len(elements))
        self.head = np.maximum.accumulate(self.positions * self.is_first)
        """The position of the first in each one's queue."""

    def latest_before(self, marked: Array) -> Array:
        """For each position, the last marked one before it in its queue, or -1."""
        latest = np.full(len(marked), -1)
        latest[1:] = np.maximum.accumulate(np.where(marked, self.positions, -1))[:-1]
        return np.where(latest >= self.head, latest, -1)

    def unsorted(self, values: Array) -> Array:
        result = np.empty_like(values)
        result[self.order] = values
        return result
