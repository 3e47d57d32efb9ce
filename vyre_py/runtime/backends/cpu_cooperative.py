"""A cooperative launch on the host's cores. Each workgroup keeps an arena, and the grid runs in passes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from vyre_py.emit.host.layout import CACHE_LINE, WORD, ArenaWord, Halt, HostKernel, LaunchWord
from vyre_py.errors import KernelFault

Words = NDArray[np.uint64]

_PASS_COST = 1 << 14
"""In operations, so that an endless loop of barriers reaches the limit on work as soon as another."""


def new_arenas(kernel: HostKernel, count: int) -> Words:
    """One in each row. What lies before a row belongs to its arena too."""
    size = kernel.arena_start + kernel.arena_bytes
    room = np.zeros((kernel.arena_start + count * size + CACHE_LINE) // WORD, np.uint64)
    first = (kernel.arena_start + -room.ctypes.data % CACHE_LINE) // WORD
    return room[first : first + count * size // WORD].reshape(count, -1)


def run_in_passes(kernel: HostKernel, words: Words, arenas: Words, run_pass: Callable[[], None]) -> bool:
    """Until all have finished or one has halted. Returns False if some wait for what will never come."""
    words[LaunchWord.ARENAS] = arenas.ctypes.data
    outcomes, passed = arenas.view(np.int64)[:, ArenaWord.OUTCOME], 0
    while True:
        words[LaunchWord.NEXT_WORKGROUP] = 0
        run_pass()
        if words[LaunchWord.STOP] or not outcomes.any():
            return True
        arenas[:, ArenaWord.FUEL] -= _PASS_COST
        if (arenas[:, ArenaWord.GRID_ARRIVALS] >= (passed + 1) * kernel.signature.threads).all():
            arenas[:, ArenaWord.GRID_BARRIERS] = passed = passed + 1
        elif Halt.PAUSED not in outcomes:
            return False


def deadlock(name: str) -> KernelFault:
    message = f"deadlock: some workgroups of {name} wait at a grid_barrier() that others never reach"
    return KernelFault(message, 'run it with device="reference", which names the wait', kind="deadlock")
