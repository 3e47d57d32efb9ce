"""Reinterprets scalars. Once vectors are split, each is passed on as its `parts`."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.ir.structs import StructType
from vyre_py.ir.types import BOOL, U32, ValueType
from vyre_py.mir.builder import Builder
from vyre_py.mir.nodes import Value


def bits_of(b: Builder, value: Value) -> Value:
    unsigned = value.type.unsigned
    return b.emit("bitcast", (value,), (unsigned,))[0] if value.type.is_float else b.convert(value, unsigned)


def from_bits(b: Builder, bits: Value, type: ValueType) -> Value:
    return b.emit("bitcast", (bits,), (type,))[0] if type.is_float else b.convert(bits, type)


def part_types(type: ValueType) -> list[ValueType]:
    """The lanes, or words if narrow lanes fill some, so that what is only copied is never taken apart."""
    if isinstance(type, StructType):
        return [scalar.type for scalar in type.scalars]
    if type.bits < 32 and type.size % 4 == 0 and type.element is not BOOL:
        return [U32] * (type.size // 4)
    return [type.element] * type.lanes


def regroup(b: Builder, given: Sequence[Value], type: ValueType) -> Sequence[Value]:
    """The bits of some scalars, the first the lowest, as scalars of another type."""
    source = given[0].type
    if source is type:
        return given
    words = [bits_of(b, value) for value in given]
    if source.bits > type.bits:
        count = source.bits // type.bits
        words = [b.emit("piece", (word,), (type.unsigned,), k)[0] for word in words for k in range(count)]
    elif source.bits < type.bits:
        count = type.bits // source.bits
        words = [
            b.emit("pack", words[k : k + count], (type.unsigned,))[0] for k in range(0, len(words), count)
        ]
    return [from_bits(b, word, type) for word in words]


def as_parts(b: Builder, given: Sequence[Value], type: ValueType) -> Sequence[Value]:
    """The parts of the value of `type` that has the bits of some scalars."""
    return given if type.is_struct else regroup(b, given, part_types(type)[0])
