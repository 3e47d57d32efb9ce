"""The memory through which the runtime and the machine code talk. All is in little-endian `u64` words."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from vyre_py.ir.numbers import round_up
from vyre_py.ir.signature import Signature

WORD = 8
CACHE_LINE = 64


class LaunchWord(IntEnum):
    """One block of these is shared by the workers of a launch."""

    NEXT_WORKGROUP = 0
    """Far from what the gangs read, since every worker adds to it."""
    ARENAS = 1
    """In a cooperative launch, the address of the first workgroup's arena."""
    STOP = 8
    CHUNK = 9
    """How many workgroups a worker takes at once."""
    GRID = 10
    STEP_LIMIT = 13
    MOST_POLLS = 14
    """In one workgroup."""
    STATUS = 15
    """The address of the status record, for prints."""
    SAVE_THREAD = 16
    RESTORE_THREAD = 17
    CHECK_SIGNALS = 18
    PARAMETERS = 19
    """The bits of a scalar and a 0; a buffer's address and length; or an N-d array's `Parameter.words`."""


class ArenaWord(IntEnum):
    """Each worker has an arena, which starts with these and then holds one workgroup's memory.

    In a cooperative launch each workgroup has one too, and runs in that.
    """

    HALT = 0
    """1 + the position of a fault in `all_sites`, a `Halt`, or 0."""
    INDEX = 1
    EXTENT = 2
    """For a `Halt`, these two are a line and a column."""
    THREAD = 3
    FUEL = 6
    """The operations that may run before the next poll."""
    PROGRESS = 7
    """Whether anything happened in this round that a waiting gang could see."""
    THREAD_STATE = 8
    """Python's, in the worker that listens for signals."""
    GRID_ARRIVALS = 9
    """The workgroup's threads that have come to a `grid_barrier()`, over the whole launch."""
    GRID_BARRIERS = 10
    """How many of those the runtime has let it pass."""
    OUTCOME = 11
    """Of its latest turn: 0 if it finished, `Halt.DEADLOCK` if all its gangs wait, or `Halt.PAUSED`."""


class Halt(IntEnum):
    STOPPED = -1
    STEP_LIMIT = -2
    WORK_LIMIT = -3
    DEADLOCK = -4
    PAUSED = -5


FUEL_PER_POLL = 1 << 24


class Arena:
    """Hands out offsets from an arena's address. What each workgroup starts with zeroed lies below it."""

    def __init__(self) -> None:
        self.zeroed_bytes = 0
        self.bytes = round_up(WORD * (max(ArenaWord) + 1), CACHE_LINE)
        self._offsets: dict[object, int] = {}

    def reserve(self, key: object, size: int, zeroed: bool = False) -> int:
        if key not in self._offsets and zeroed:
            self.zeroed_bytes += round_up(size, WORD)
            self._offsets[key] = -self.zeroed_bytes
        elif key not in self._offsets:
            self._offsets[key] = self.bytes
            self.bytes += round_up(size, CACHE_LINE)
        return self._offsets[key]


class HostKernel(NamedTuple):
    """What a launch must know of a kernel's machine code."""

    signature: Signature
    symbol: str
    arena_start: int
    """The bytes below an arena's address."""
    arena_bytes: int
    work: int
    """The operations of a workgroup that runs each loop once."""
    has_loops: bool
    branches: int


class HostCode(NamedTuple):
    object_file: bytes
    kernels: dict[str, HostKernel]
