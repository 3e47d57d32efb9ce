"""Values, instructions and functions of the middle IR."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import attrs

from vyre_py.errors import Span
from vyre_py.ir.numbers import Number
from vyre_py.ir.types import BOOL, ValueType
from vyre_py.mir.ranges import Facts, anything, exactly


@attrs.define(eq=False, repr=False)
class Value:
    """A constant, a parameter, or a result of the instruction `source`. Visible to the end of its body."""

    number: int
    """0 for a constant. Later values of a function have greater ones."""
    type: ValueType
    facts: Facts
    """They mean something for a scalar integer or `bool` only."""
    source: Instruction | None = None
    constant: Number | None = None
    """For a vector type, in every lane."""
    known: int | None = None
    """`constant`, if it is a scalar integer or `bool`."""

    def made_by(self, op: str) -> Instruction | None:
        return self.source if self.source and self.source.op == op else None


@attrs.define(eq=False, repr=False)
class Instruction:
    """`op` is a row of `mir.opcodes`, which says what its `args` and `data` are."""

    op: str
    args: Sequence[Value]
    results: Sequence[Value] = ()
    data: Any = None
    span: Span | None = None
    body: list[Instruction] | None = None
    parameters: Sequence[Value] = ()
    """Of a loop's body: what one iteration hands to the next."""

    @property
    def result(self) -> Value:
        return self.results[0]


@attrs.define(eq=False, repr=False)
class Function:
    name: str
    parameters: list[Value]
    body: list[Instruction]
    results: list[Value]
    ops: set[str]
    """Every opcode that it may have, so that a pass with nothing to do is skipped."""


def walk(body: Sequence[Instruction]) -> Iterator[Instruction]:
    """Every instruction, in the order of the text, without recursion."""
    pending = [iter(body)]
    while pending:
        for instruction in pending[-1]:
            yield instruction
            if instruction.body:
                pending.append(iter(instruction.body))
                break
        else:
            pending.pop()


def callees(function: Function) -> list[Function]:
    """The functions that it calls directly, each once."""
    calls = walk(function.body) if "call" in function.ops else ()
    return list(dict.fromkeys(call.data.function for call in calls if call.op == "call"))


_constants: WeakValueDictionary[tuple[ValueType, int | bytes], Value] = WeakValueDictionary()


def constant(type: ValueType, value: Number) -> Value:
    """Equal constants are one object. Floats are told apart by their bits, since 0.0 == -0.0."""
    return _interned(type, struct.pack("d", value) if type.kind == "float" else int(value))


@lru_cache(maxsize=1024)
def _interned(type: ValueType, key: int | bytes) -> Value:
    if isinstance(key, bytes):
        value = Value(0, type, anything(type), constant=struct.unpack("d", key)[0])
    elif type.lanes > 1:
        value = Value(0, type, anything(type), constant=key)
    else:
        value = Value(0, type, exactly(key), constant=key, known=key)
    return _constants.setdefault((type, key), value)


TRUE = constant(BOOL, True)
FALSE = constant(BOOL, False)
