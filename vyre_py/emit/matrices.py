"""Asynchronous copies and subgroup-wide matrix fragments."""

from __future__ import annotations

from vyre_py.emit import memory
from vyre_py.emit.conversions import Cell, as_parts, from_parts, lanes
from vyre_py.emit.integers import binary, both, compare, select
from vyre_py.emit.memory import View
from vyre_py.emit.values import FALSE, TRUE, Operand, Value, Vector, constant, splat
from vyre_py.emit.writer import Writer
from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES
from vyre_py.ir.types import F32, U32, U64

_ROW_BYTES = 16
"""What one lane addresses in `ldmatrix`: a row of an 8 x 8 matrix."""


def async_copy(
    w: Writer, row: View, index: Value, checked: bool, buffer: View, start: Value, count: int
) -> None:
    type, size = row.element.with_lanes(count), count * row.element.size
    target, fits, _ = memory.plan_wide(w, row, index, type, checked)
    source, is_inside, may_be_partial = memory.plan_wide(w, buffer, start, type, checked=True)
    is_asynchronous = both(w, fits, is_inside) if may_be_partial else fits

    def start_copy() -> None:
        read = select(w, TRUE if may_be_partial else is_inside, constant(U32, size), constant(U32, 0))
        # Only whole 16 bytes may bypass the L1 cache.
        text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
        pointers = memory.address(w, target), memory.address(w, source, in_range=False)
        w.asm(text, [], *pointers, read, effects=True)

    def copy_now() -> None:
        loaded = memory.load(w, buffer, start, splat(type, 0), checked=True)
        memory.store(w, row, index, loaded, checked)

    w.either(is_asynchronous, start_copy, copy_now)


def prefetch(w: Writer, buffer: View, index: Value) -> None:
    element = memory.select_part(w, buffer, index, checked=True)
    with w.when(element.in_range):
        w.asm("prefetch.global.L2 [$0];", [], memory.address(w, element), effects=True)


class Block:
    """The 16 x 16 elements of a two-axis array from `row` and `col` on, as one lane sees them."""

    def __init__(self, w: Writer, array: View, row: Value, col: Value, checked: bool, lane: Value) -> None:
        self._w = w
        self._array = array
        self._corner = [memory.first_position(w, index, FRAGMENT) for index in (row, col)]
        self._checked = checked
        self._pair_may_start_outside = checked and col.facts.low < 0 and col.facts.multiple < 2
        self._lane = lane
        self._type = array.element.with_lanes(FRAGMENT_LANES)
        self._is_regular = FALSE
        if array.element.bits == 16 and array.extents[1].facts.multiple * 2 >= _ROW_BYTES:
            is_aligned = TRUE if col.facts.multiple >= 8 else compare(w, "eq", binary(w, "and", col, 7), 0)
            self._is_regular = both(w, array.in_range, is_aligned)
            for index, extent in zip((row, col), array.extents, strict=True):
                inside = memory.is_all_inside(w, index, FRAGMENT, extent) if checked else TRUE
                self._is_regular = both(w, self._is_regular, inside)

    def load(self, is_b: bool, transposed: bool) -> Operand:
        w, result = self._w, Cell(self._w, self._type)

        def at_once() -> None:
            flip = ".trans" * (is_b != transposed)
            text = f"ldmatrix.sync.aligned.m8n8.x4{flip}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
            words = w.asm(text, [U32] * 4, self._matrix_row(transposed), effects=True)
            result.set(from_parts(w, words, self._type))

        def one_by_one() -> None:
            zero = constant(self._type.element, 0)
            loaded = [
                memory.load(w, row, col, zero, self._checked) for row, col in self._elements(is_b, transposed)
            ]
            result.set(Vector(self._type, [lanes(w, value)[0] for value in loaded]))

        w.either(self._is_regular, at_once, one_by_one)
        return result.get()

    def store(self, fragment: Operand) -> None:
        w = self._w

        def at_once() -> None:
            text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
            w.asm(text, [], self._matrix_row(False), *as_parts(w, fragment, U32), effects=True)

        def one_by_one() -> None:
            values, pair = lanes(w, fragment), self._type.with_lanes(2)
            for k, (row, col) in enumerate(self._elements(False, False)):
                if self._pair_may_start_outside:
                    memory.store(w, row, col, values[k], self._checked)
                elif k % 2 == 0:
                    memory.store(w, row, col, Vector(pair, values[k : k + 2]), self._checked)

        w.either(self._is_regular if w.target.sm >= 90 else FALSE, at_once, one_by_one)

    def _lane_bits(self, first: int, count: int, scale: int) -> Value:
        w = self._w
        return binary(
            w, "mul", binary(w, "and", binary(w, "shr", self._lane, first), (1 << count) - 1), scale
        )

    def _at(self, down: Value, across: Value, checked: bool) -> tuple[View, Value]:
        row, col = (binary(self._w, "add", *pair) for pair in zip(self._corner, (down, across), strict=True))
        return memory.select_part(self._w, self._array, row, checked), col

    def _matrix_row(self, transposed: bool) -> str:
        """The address that this lane gives: lanes 8j to 8j + 7 name the rows of the matrix for word j."""
        within, second, third = self._lane_bits(0, 3, 1), self._lane_bits(3, 1, 8), self._lane_bits(4, 1, 8)
        down, across = (third, second) if transposed else (second, third)
        row, col = self._at(binary(self._w, "add", within, down), across, checked=False)
        return memory.address(self._w, memory.select_part(self._w, row, col, checked=False))

    def _elements(self, is_b: bool, transposed: bool) -> list[tuple[View, Value]]:
        w, group, pair = self._w, self._lane_bits(2, 3, 1), self._lane_bits(0, 2, 2)
        found = []
        for k in range(FRAGMENT_LANES):
            near = (binary(w, "add", pair, k % 2), group) if is_b else (group, binary(w, "add", pair, k % 2))
            far = (constant(U64, k // 2 % 2 * 8), constant(U64, k // 4 * 8))
            down, across = (binary(w, "add", *sides) for sides in zip(near, far, strict=True))
            found.append(self._at(*((across, down) if transposed else (down, across)), self._checked))
        return found


def multiply_accumulate(w: Writer, a: Operand, b: Operand, c: Operand) -> Operand:
    """One instruction for each half of the columns."""
    factor = a.type.element
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{factor}.{factor}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    left, right, sums = as_parts(w, a, U32), as_parts(w, b, U32), lanes(w, c)
    halves = [
        w.asm(
            text,
            [F32] * 4,
            *left,
            *right[2 * half : 2 * half + 2],
            *sums[4 * half : 4 * half + 4],
            effects=True,
        )
        for half in range(2)
    ]
    return Vector(c.type, halves[0] + halves[1])
