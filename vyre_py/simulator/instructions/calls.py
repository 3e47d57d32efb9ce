"""Functions and their frames in local memory.

A frame holds the place to return to, the results, the arguments, and then the function's own variables.
Each function has its own registers, so only a call that may recurse has to save any.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from vyre_py.simulator.decoding.control_flow import Block, Liveness
from vyre_py.simulator.decoding.operands import Usage
from vyre_py.simulator.decoding.symbols import Variable
from vyre_py.simulator.machine import access
from vyre_py.simulator.machine.state import FRAME, Slot, Threads
from vyre_py.simulator.scalars import U64, Array, DType, round_up

FRAME_ALIGNMENT = 16


def places(sizes: Sequence[int]) -> list[int]:
    """The frame offsets of results and arguments of these sizes, and last the offset of what follows."""
    offsets = [FRAME_ALIGNMENT]
    for size in sizes:
        offsets.append(offsets[-1] + round_up(size, FRAME_ALIGNMENT))
    return offsets


@attrs.define(eq=False)
class Function:
    symbol: Variable
    usage: Usage
    start: Block
    result_sizes: tuple[int, ...]
    parameter_sizes: tuple[int, ...]
    frame_size: int = 0
    frame_alignment: int = FRAME_ALIGNMENT
    liveness: Liveness = attrs.Factory(lambda: Liveness([]))
    blocks: list[Block] = attrs.Factory(list)
    """Empty until it is defined."""
    calls: list[Call] = attrs.Factory(list)


def read_frame(threads: Threads, offset: int, dtype: DType) -> Array:
    return access.load(threads, "local", threads[FRAME] + offset, dtype)[0]


def load_register(slot: Slot, offset: int, threads: Threads) -> None:
    threads[slot] = read_frame(threads, offset, slot.dtype)


def write_frame(threads: Threads, offset: int, value: Array) -> None:
    access.store(threads, "local", threads[FRAME] + offset, [value])


def _copy(threads: Threads, source: int, target: int, size: int) -> None:
    unit = np.dtype(f"u{next(n for n in (8, 4, 2, 1) if (source | target | size) % n == 0)}")
    for at in range(0, size, unit.itemsize):
        write_frame(threads, target + at, read_frame(threads, source + at, unit))


def size_of(value: Slot | Variable) -> int:
    return value.size if isinstance(value, Variable) else value.dtype.itemsize


@attrs.define(eq=False)
class Call:
    """One call instruction. `callee` is None if it is indirect; `dispatch` holds whom it may reach."""

    caller: Function
    callee: Function | None
    results: list[Slot | Variable]
    arguments: list[Slot | Variable]
    continuation: Block
    return_address: int
    dispatch: dict[int, Block] = attrs.Factory(dict)
    saved: list[tuple[Slot, int]] = attrs.Factory(list)

    def fits(self, function: Function) -> bool:
        sizes = tuple(map(size_of, self.results)), tuple(map(size_of, self.arguments))
        return sizes == (function.result_sizes, function.parameter_sizes)

    def _places(self) -> list[int]:
        sizes = [size_of(value) for value in (*self.results, *self.arguments)]
        return [self.caller.frame_size + offset for offset in places(sizes)]

    def enter(self, threads: Threads) -> None:
        *offsets, end = self._places()
        frame = max(self.callee.frame_size if self.callee else 0, end - self.caller.frame_size)
        overflows = threads[FRAME] + (self.caller.frame_size + frame) > threads.batch.grid.local_size
        if overflows.any():
            message = f"overflows its stack of {threads.batch.grid.local_size} bytes"
            raise threads.fault("stack-overflow", message, "recurse less deeply", overflows)
        for slot, offset in self.saved:
            write_frame(threads, offset, threads[slot])
        write_frame(threads, self.caller.frame_size, np.array([self.return_address], U64.storage))
        for value, offset in zip(self.arguments, offsets[len(self.results) :], strict=True):
            if isinstance(value, Variable):
                _copy(threads, value.offset, offset, value.size)
            else:
                write_frame(threads, offset, threads[value])
        threads[FRAME] = threads[FRAME] + self.caller.frame_size

    def leave(self, threads: Threads) -> None:
        threads[FRAME] = threads[FRAME] - self.caller.frame_size
        for slot, offset in self.saved:
            load_register(slot, offset, threads)
        for value, offset in zip(self.results, self._places(), strict=False):
            if isinstance(value, Variable):
                _copy(threads, offset, value.offset, value.size)
            else:
                load_register(value, offset, threads)
