"""Other orders in which a launch may run. Each is legal, so a fault under any of them is the program's."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from vyre_py.reference.kernel.threads import Threads
from vyre_py.reference.values import Array

_DELAYS_PER_BATCH = 16
_GROWTH = 8


def batches_in_order(workgroups: int, most: Callable[[], int]) -> Iterator[Array]:
    """Those of the first run. `most` gives the size that the next may have."""
    start = 0
    while start < workgroups:
        end = min(start + most(), workgroups)
        yield np.arange(start, end)
        start = end


class Schedule:
    """Seed 0 takes workgroups, branches and colliding atomics backwards. Other seeds take them at random,
    but seed 1 starts the workgroups in order."""

    def __init__(self, seed: int) -> None:
        self._backwards, self._starts_in_order = seed == 0, seed == 1
        self._random = np.random.default_rng(seed)
        self._delayed: list[int] = []

    def batches(self, workgroups: int, most: Callable[[], int]) -> Iterator[Array]:
        """From either end one workgroup starts alone, so that a wait for an unstarted one is found out."""
        order = np.arange(workgroups) if self._starts_in_order else self.reorder(np.arange(workgroups))
        size = 1 if self._backwards or self._starts_in_order else workgroups
        while len(order):
            size = min(size, most())
            self._delayed = []
            yield np.sort(order[:size])
            order, size = order[size:], size * _GROWTH

    def reorder(self, turns: Array) -> Array:
        return turns[::-1] if self._backwards else self._random.permutation(turns)

    def delays(self, position: int, active: Array, threads: Threads) -> Array:
        """Marks the threads that let others run before their atomic at `position`."""
        if len(self._delayed) >= _DELAYS_PER_BATCH or self._delayed.count(position) > (not self._backwards):
            return np.zeros(1, bool)
        self._delayed.append(position)
        return np.ones(len(active), bool) if self._backwards else self._half(active, threads)

    def _half(self, active: Array, threads: Threads) -> Array:
        """Marks about half: of the threads, of the subgroups or of the workgroups."""
        sizes = (1, threads.geometry.subgroup_size, threads.workgroup_size)
        together = sizes[self._random.integers(len(sizes))]
        marked: Array = self._random.random(threads.count // together + 1)[active // together] < 0.5
        return marked

    def choose(self, positions: list[int]) -> int:
        """The position whose threads go on."""
        return max(positions) if self._backwards else positions[self._random.integers(len(positions))]
