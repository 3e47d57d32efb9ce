"""Loads and stores of structs and their fields.

In a buffer or a shared array, offsets count bytes. A private array becomes one array for each field.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from vyre_py.ir import typed as t
from vyre_py.ir.structs import Scalar, StructType, scalars_of
from vyre_py.ir.types import U8, U16, U32, U64, ValueType
from vyre_py.mir.bits import as_parts, regroup
from vyre_py.mir.builder import Builder
from vyre_py.mir.nodes import FALSE, TRUE, Instruction, Value, constant
from vyre_py.mir.ranges import power_of_two_in
from vyre_py.mir.views import Memory, View, as_stored, operands_of

_PIECES = {type.size: type for type in (U8, U16, U32, U64)}
_MOST_IN_ONE_ACCESS = 4


class _Piece(NamedTuple):
    offset: int
    type: ValueType


def _pieces(scalar: Scalar, alignment: int) -> list[_Piece]:
    """A scalar of a packed struct may be misaligned, and then moves in narrower pieces."""
    size = min(scalar.type.size, alignment, power_of_two_in(scalar.offset))
    return [_Piece(scalar.offset + k, _PIECES[size]) for k in range(0, scalar.type.size, size)]


def _accesses(pieces: Sequence[_Piece], alignment: int) -> Iterator[Sequence[_Piece]]:
    """Neighbours of one size share an instruction where that is aligned. None touches padding."""
    start = 0
    while start < len(pieces):
        (offset, type), count = pieces[start], _MOST_IN_ONE_ACCESS
        while count > 1 and (
            min(alignment, power_of_two_in(offset)) < count * type.size
            or [*pieces[start : start + count]] != [(offset + k * type.size, type) for k in range(count)]
        ):
            count //= 2
        yield pieces[start : start + count]
        start += count


class StructMemory:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._b: Builder = memory.b
        self._columns: dict[t.Storage, list[tuple[t.Storage, int]]] = {}

    def columns(self, array: t.Storage) -> list[tuple[t.Storage, int]]:
        """For each scalar of a private array's struct, the array of its field and its lane."""
        if array not in self._columns:
            found = self._columns[array] = []
            for path, group in itertools.groupby(scalars_of(array.type.element), _field_path):
                lanes = list(group)
                shape = (*(array.type.shape or ()), len(lanes))
                type = attrs.evolve(array.type, element=lanes[0].type, shape=shape)
                column = t.Storage(array.name + path, type, "private", array.span)
                found += [(column, lane) for lane in range(len(lanes))]
        return self._columns[array]

    def _locate(self, access: Instruction) -> tuple[View, Value, range]:
        """The element, the lane that is added at run time, and the scalars that are accessed."""
        b, node = self._b, access.data.node
        reference, (lane,), *_ = operands_of(access)
        element, part = self._memory.view(reference), node.reference.part or t.Part(None, 0)
        lane = b.convert(lane, U64)
        element = element._replace(in_range=b.all_of(element.in_range, b.op("lt", lane, part.lanes)))
        return element, lane, range(part.first, part.first + len(scalars_of(node.type)))

    def _in_column(self, element: View, lane: Value, scalar: int) -> View:
        b, (column, first) = self._b, self.columns(element.storage)[scalar]
        start = b.op("mul", element.offset, (column.type.shape or ())[-1])
        return View(column, (), b.op("add", b.op("add", start, lane), first), element.in_range)

    def _in_bytes(self, element: View, lane: Value, chosen: range) -> tuple[Value, Sequence[Scalar], int]:
        """The offset of the element and lane, the scalars, and what divides the address there."""
        b, struct = self._b, element.storage.type.element
        scalars = scalars_of(struct)[chosen.start : chosen.stop]
        size = scalars[0].type.size
        start = b.op("add", b.op("mul", element.offset, struct.size), b.op("mul", lane, size))
        return start, scalars, struct.alignment if lane.known == 0 else min(struct.alignment, size)

    def scalar(self, atomic: Instruction) -> View:
        element, lane, chosen = self._locate(atomic)
        start, (scalar,), _ = self._in_bytes(element, lane, chosen)
        return element._replace(offset=self._b.op("add", start, scalar.offset))

    def load(self, load: Instruction) -> Sequence[Value]:
        b, type = self._b, load.data.node.type
        fill: Sequence[Value] = operands_of(load)[2]
        element, lane, chosen = self._locate(load)
        if element.in_range is FALSE:
            return fill
        fills = _scalars(b, fill, type)
        if element.storage.space == "private":
            pairs = zip(chosen, fills, strict=True)
            return as_parts(
                b, [self._memory.read(self._in_column(element, lane, k), v) for k, v in pairs], type
            )
        start, scalars, alignment = self._in_bytes(element, lane, chosen)
        pieces = [_pieces(scalar, alignment) for scalar in scalars]

        def read() -> Sequence[Value]:
            loaded: list[Value] = []
            for group in _accesses([*itertools.chain(*pieces)], alignment):
                types = [piece.type for piece in group]
                args = (b.op("add", start, group[0].offset), TRUE, *[constant(each, 0) for each in types])
                loaded += b.emit("read", args, types, element.storage)
            words = iter(loaded)
            return [
                b.convert(regroup(b, [next(words) for _ in own], as_stored(scalar.type))[0], scalar.type)
                for scalar, own in zip(scalars, pieces, strict=True)
            ]

        return as_parts(b, b.either(element.in_range, [s.type for s in scalars], read, lambda: fills), type)

    def store(self, store: Instruction) -> Sequence[Value]:
        b, values = self._b, _scalars(self._b, operands_of(store)[2], store.data.node.type)
        element, lane, chosen = self._locate(store)
        if element.storage.space == "private":
            for k, value in zip(chosen, values, strict=True):
                self._memory.write(self._in_column(element, lane, k), value)
            return ()
        start, scalars, alignment = self._in_bytes(element, lane, chosen)
        words: dict[_Piece, Value] = {}
        for scalar, value in zip(scalars, values, strict=True):
            pieces = _pieces(scalar, alignment)
            split = regroup(b, [b.convert(value, as_stored(value.type))], pieces[0].type)
            words.update(zip(pieces, split, strict=True))
        with b.when(element.in_range):
            for group in _accesses([*words], alignment):
                offset = b.op("add", start, group[0].offset)
                b.emit("write", (offset, TRUE, *[words[piece] for piece in group]), data=element.storage)
        return ()


def _field_path(scalar: Scalar) -> str:
    return scalar.path.partition("[")[0]


def _scalars(b: Builder, parts: Sequence[Value], type: ValueType) -> Sequence[Value]:
    return parts if isinstance(type, StructType) else regroup(b, parts, type.element)
