"""Fragments and asynchronous copies as ordinary accesses, which any target can make."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES
from vyre_py.ir.types import U64
from vyre_py.mir.bits import as_parts, part_types, regroup
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.opcodes import Reference
from vyre_py.mir.passes.bounds import KernelRewriter
from vyre_py.mir.passes.ids import builtin
from vyre_py.mir.views import View, operands_of


def copy_now(b: KernelRewriter, copy: Instruction) -> Sequence[Value]:
    """An `async_copy`, as a load and a store."""
    to, origin = operands_of(copy)
    type = to.place.storage.type.element.with_lanes(copy.data.node.count)
    zeros = [constant(part, 0) for part in part_types(type)]
    loaded = b.memory.load(b.memory.view(origin, 1), origin.indices[-1], True, type, zeros)
    b.memory.store(b.memory.view(to, 1), to.indices[-1], to.place.guards[-1], type, loaded)
    return ()


class Block:
    """The 16 x 16 elements of a two-axis array from a corner on, as one lane sees them."""

    def __init__(self, b: KernelRewriter, reference: Reference) -> None:
        self.b = b
        self.array = b.memory.view(reference, 2)
        self.indices = reference.indices[-2:]
        self.guarded = any(reference.place.guards[-2:])
        self.type = self.array.element.with_lanes(FRAGMENT_LANES)
        self._corner = [b.memory.first_position(index, FRAGMENT) for index in self.indices]

    def load(self, is_b: bool, transposed: bool) -> Sequence[Value]:
        memory, zero = self.b.memory, constant(self.type.element, 0)
        elements = [memory.part(row, col, self.guarded) for row, col in self._elements(is_b, transposed)]
        return as_parts(self.b, [memory.read(element, zero) for element in elements], self.type)

    def store(self, parts: Sequence[Value], is_b: bool = False, transposed: bool = False) -> Sequence[Value]:
        """Neighbours in a row go together."""
        b, first_col = self.b, self.indices[1].facts
        lanes, pair = regroup(b, parts, self.type.element), self.type.with_lanes(2)
        pair_may_start_outside = self.guarded and first_col.low < 0 and first_col.multiple < 2
        for k, (row, col) in enumerate(self._elements(is_b, transposed)):
            if pair_may_start_outside or is_b != transposed:
                b.memory.write(b.memory.part(row, col, self.guarded), lanes[k])
            elif k % 2 == 0:
                b.memory.store(row, col, self.guarded, pair, as_parts(b, lanes[k : k + 2], pair))
        return ()

    def lane_bits(self, first: int, count: int, scale: int) -> Value:
        b = self.b
        lane = builtin(b, b.signature, "lane_id")
        return b.op("mul", b.op("and", b.op("shr", lane, first), (1 << count) - 1), scale)

    def at(self, down: Value, across: Value, guarded: bool) -> tuple[View, Value]:
        """The row and the column of an element of the block."""
        row, col = (self.b.op("add", *pair) for pair in zip(self._corner, (down, across), strict=True))
        return self.b.memory.part(self.array, row, guarded), col

    def _elements(self, is_b: bool, transposed: bool) -> list[tuple[View, Value]]:
        b, group, pair = self.b, self.lane_bits(2, 3, 1), self.lane_bits(0, 2, 2)
        found = []
        for k in range(FRAGMENT_LANES):
            near = (b.op("add", pair, k % 2), group) if is_b else (group, b.op("add", pair, k % 2))
            far = (constant(U64, k // 2 % 2 * 8), constant(U64, k // 4 * 8))
            down, across = (b.op("add", *sides) for sides in zip(near, far, strict=True))
            found.append(self.at(*((across, down) if transposed else (down, across)), self.guarded))
        return found
