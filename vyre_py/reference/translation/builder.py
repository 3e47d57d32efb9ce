"""Collects slots, steps and blocks into `Code`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import prod

import numpy as np

from vyre_py.errors import Span
from vyre_py.ir import typed as t
from vyre_py.ir.numbers import Number
from vyre_py.ir.structs import scalars_of
from vyre_py.ir.types import ValueType
from vyre_py.reference.kernel.code import BATCH, DISCARD, Block, Code, Loop, Region, Scope, plan_lifetimes
from vyre_py.reference.scheduling.batch import Batch, Blocker
from vyre_py.reference.values import CELL, Function, bits_of


class CodeBuilder:
    """Steps go to `block`. A block falls through to the next one unless it is given another target."""

    def __init__(self) -> None:
        self.code = Code()
        self.loop: Loop | None = None
        self.block = Block(None)
        self.code.blocks.append(self.block)
        self._constants: dict[tuple[ValueType, str], int] = {}
        self.flows: defaultdict[int | Region, list[int | Region]] = defaultdict(list)
        """Where values go through memory."""
        self.order_dependent: list[int | Region] = []
        """The results of atomics, and the regions in which the last atomic wins."""
        self.offsets: list[tuple[int, Region]] = []
        self.asserted: list[int] = []

    def slot(self, size: int) -> int:
        self.code.slots.append(None)
        self.code.slot_bytes.append(size)
        return len(self.code.slots) - 1

    def constant(self, type: ValueType, value: Number) -> int:
        key = type, repr(value)  # By spelling, since -0.0 equals 0.0.
        if key not in self._constants:
            self._constants[key] = slot = self.slot(0)
            shape = (len(scalars_of(type)), 1) if type.lanes > 1 or type.is_struct else 1
            self.code.slots[slot] = np.full(shape, value, CELL if type.is_struct else type.dtype)
        return self._constants[key]

    def region(self, storage: t.Storage) -> Region:
        if storage not in self.code.regions:
            region = self.code.regions[storage] = Region(storage, prod(storage.type.shape or (0,)))
            region.size *= region.cells
            if storage.space == "table":
                region.table = bits_of(np.array(storage.values, storage.type.element.dtype))
        return self.code.regions[storage]

    def assign(self, result: int, function: Function, *operands: int, cost: int = 1) -> int:
        self.block.steps.append((function, result, operands, ()))
        self.block.cost += cost
        return result

    def compute(self, size: int, function: Function, *operands: int, cost: int = 1) -> int:
        """Adds a step whose result, of `size` bytes a thread, goes to a new slot."""
        return self.assign(self.slot(size), function, *operands, cost=cost)

    def perform(self, function: Function, *operands: int, cost: int = 5) -> None:
        self.assign(DISCARD, function, BATCH, *operands, cost=cost)

    def next_block(self, falls_through: bool = True) -> int:
        position = len(self.code.blocks)
        if falls_through:
            self.block.target = position
        self.block = Block(self.loop)
        self.code.blocks.append(self.block)
        return position

    def fresh_block(self) -> Block:
        if self.block.steps or self.block.blocker:
            self.next_block()
        return self.block

    def sync(self, scope: Scope, span: Span | None) -> None:
        block = self.fresh_block()
        block.syncs, block.span = scope, span

    def hold(self, blocker: Callable[[Batch], Blocker], span: Span | None) -> None:
        self.next_block()
        self.block.blocker, self.block.span = blocker, span

    def branch(self, condition: int) -> Block:
        """Goes on where `condition` holds. The caller sets `otherwise` of the block returned."""
        block = self.block
        block.condition = condition
        self.next_block()
        return block

    def leave(self) -> Block:
        """Ends the block with a jump, which the caller passes to `land` later."""
        block = self.block
        self.next_block(falls_through=False)
        return block

    def land(self, jumps: list[Block]) -> None:
        if jumps:
            position = self.next_block()
            for block in jumps:
                block.target = position

    def open_loop(self, span: Span | None) -> Loop:
        self.loop = Loop(span, self.loop, len(self.code.blocks))
        self.next_block()
        return self.loop

    def close_loop(self, loop: Loop) -> int:
        """Jumps back to the loop's start, and returns the position after it."""
        self.block.target = loop.start
        loop.end, self.loop = len(self.code.blocks) - 1, loop.outer
        return self.next_block(falls_through=False)

    def note_atomic_result(self, slot: int) -> None:
        self.order_dependent.append(slot)
        loop = self.loop
        while loop:
            loop.waits = self.code.waits = True
            loop = loop.outer

    def finish(self) -> Code:
        plan_lifetimes(self.code)
        if self.order_dependent:
            reached = self._reached_by_order()
            decisions = [*self.asserted, *(block.condition for block in self.code.blocks)]
            self.code.atomics_steer = not reached.isdisjoint(decisions)
            for slot, region in self.offsets:
                region.atomics_index |= slot in reached
        return self.code

    def _reached_by_order(self) -> set[int | Region]:
        """The slots and regions whose values the order of atomics can change."""
        for block in self.code.blocks:
            for _, result, operands, _ in block.steps:
                for operand in operands:
                    self.flows[operand].append(result)
        reached = set(self.order_dependent)
        pending = list(reached)
        while pending:
            found = set(self.flows[pending.pop()]) - reached
            reached |= found
            pending += found
        return reached
