"""Shows a profiler every access and branch. Without an observer, none of these steps is in the code."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

import numpy as np

from vyre_py.simulator.machine.memory import WINDOW_SIZE, WINDOWS
from vyre_py.simulator.machine.state import LANE, WARP, Reader, Slot, Step, Threads
from vyre_py.simulator.scalars import Array

Kind = Literal["load", "store", "atomic", "copy", "matrix load", "matrix store"]


class Access(NamedTuple):
    """What an instruction does to `size` bytes for each thread. A copy has one access for each end."""

    kind: Kind
    space: str
    size: int


class Lanes(NamedTuple):
    """The threads that run an instruction together, in ascending order, and a value of each."""

    warp: Array
    lane: Array
    value: Array


class Observer(Protocol):
    """Is called before an instruction runs, with its line in the PTX. What it raises ends the launch."""

    def access(self, line: int, access: Access, addresses: Lanes) -> None: ...

    def branch(self, line: int, conditions: Lanes) -> None: ...


class Touch(NamedTuple):
    """An access, as an instruction declares it. `takes_part` gives a mask, if not all threads do."""

    access: Access
    address: Reader
    takes_part: Reader | None = None


def watch_accesses(
    observer: Observer, line: int, before: tuple[Step, ...], touches: tuple[Touch, ...]
) -> Step:
    """`before` computes the instruction's operands."""

    def step(threads: Threads) -> None:
        for prepare in before:
            prepare(threads)
        for access, address, takes_part in touches:
            lanes = _lanes(threads, address(threads))
            if takes_part:
                lanes = _where(lanes, threads.each(takes_part(threads)))
            for space, inside in _by_space(lanes) if access.space == "generic" else [(access.space, lanes)]:
                if len(inside.value):
                    observer.access(line, access._replace(space=space), inside)

    return step


def watch_branch(observer: Observer, line: int, condition: Slot) -> Step:
    return lambda threads: observer.branch(line, _lanes(threads, threads[condition]))


def _lanes(threads: Threads, value: Array) -> Lanes:
    return Lanes(*(threads.each(column) for column in (threads[WARP], threads[LANE], value)))


def _where(lanes: Lanes, mask: Array) -> Lanes:
    return Lanes(*(column[mask] for column in lanes))


def _by_space(lanes: Lanes) -> list[tuple[str, Lanes]]:
    parts, is_global = [], np.ones(len(lanes.value), bool)
    for space, window in WINDOWS.items():
        offsets = lanes.value - window
        parts.append((space, _where(lanes._replace(value=offsets), offsets < WINDOW_SIZE)))
        is_global &= offsets >= WINDOW_SIZE
    return [*parts, ("global", _where(lanes, is_global))]
