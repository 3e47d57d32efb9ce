"""The data of this target's own instructions, each of which writes itself as LLVM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from vyre_py.emit.writer import LLVM_TYPES
from vyre_py.ir import typed as t
from vyre_py.ir.types import ValueType
from vyre_py.mir.builder import Builder
from vyre_py.mir.nodes import Instruction, Value
from vyre_py.mir.views import as_stored

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "float": "f", "double": "d"}
_POINTER_TYPES = {
    "global": "ptr addrspace(1)",
    "table": "ptr addrspace(1)",
    "shared": "ptr addrspace(3)",
    "private": "ptr",
}
PURE, VOLATILE, ORDERED = range(3)
"""Volatile PTX is neither moved past accesses, nor removed, nor put under a branch. Ordered PTX only keeps
its place among others of its kind. Each is the number of its attributes in the module."""


class Asm(NamedTuple):
    """Inline PTX over $0, $1, ...: first the results, then the arguments."""

    text: str
    kind: int = PURE
    in_place: int = 0
    """How many of the first arguments share their registers with the results."""
    writes_early: bool = False
    """Whether a result is written before the last argument is read."""
    ptx_version: tuple[int, int] = (0, 0)
    """The lowest that has the instruction, where a target's own may be too low."""

    def write(self, w: Any, instruction: Instruction) -> None:
        w.module.ptx_version = max(w.module.ptx_version, self.ptx_version)

        def constraint(value: Value) -> str:
            return _CONSTRAINTS.get(w.type(value), "l")

        inputs = [constraint(arg) for arg in instruction.args]
        inputs[: self.in_place] = map(str, range(self.in_place))
        outputs = ["=" + "&" * self.writes_early + constraint(result) for result in instruction.results]
        constraints = ",".join(outputs + inputs + ["~{memory}"] * (self.kind == VOLATILE))
        call = f'call {{}} asm {"sideeffect " * (self.kind != PURE)}"{self.text}", "{constraints}"'
        w.define_all(instruction.results, f"{call}({w.typed(*instruction.args)}) #{self.kind}")


def pure_asm(b: Builder, text: str, type: ValueType, *args: Value) -> Value:
    return b.emit("target_value", args, (type,), Asm(text))[0]


def asm(
    b: Builder, text: str, *args: Value, types: Sequence[ValueType] = (), in_place: int = 0
) -> Sequence[Value]:
    return b.emit("target_effect", args, types, Asm(text, VOLATILE, in_place))


class Llvm(NamedTuple):
    """One LLVM instruction, with {0}, {1}, ... for its arguments and their types."""

    text: str
    type: str | None = None
    """Of its result, if the language has no such type."""

    def write(self, w: Any, instruction: Instruction) -> None:
        w.define(instruction, self.text.format(*map(w.typed, instruction.args)))
        if self.type:
            w.types[instruction.result] = self.type


class Pointer(NamedTuple):
    """To the element of a storage at the instruction's argument, and then `displacement` elements on."""

    storage: t.Storage
    in_range: bool = True
    displacement: int | None = None
    counts_bytes: bool = False
    """Whether both count bytes instead."""

    def write(self, w: Any, instruction: Instruction) -> None:
        (offset,), storage = instruction.args, self.storage
        w.module.has_rolled_private_access |= storage.space == "private" and offset.known is None
        pointer = w.types[instruction.result] = _POINTER_TYPES[storage.space]
        element = "i8" if self.counts_bytes else LLVM_TYPES[as_stored(storage.type.element)]
        step = f"getelementptr {'inbounds ' * self.in_range}{element}, {pointer}"
        w.define(instruction, f"{step} {w.base(storage)}, {w.typed(offset)}")
        if self.displacement:
            w.define(instruction, f"{step} {w.name(instruction.result)}, i32 {self.displacement}")


class Load(NamedTuple):
    is_invariant: bool = False
    """Lets it go through the read-only cache."""

    def write(self, w: Any, instruction: Instruction) -> None:
        results = instruction.results
        scalar, count = w.type(results[0]), len(results)
        type = f"<{count} x {scalar}>" if count > 1 else scalar
        load = f"load {type}, {w.typed(*instruction.args)}, align {count * results[0].type.size}"
        w.define(instruction, load + ", !invariant.load !0" * self.is_invariant)
        if count > 1:
            whole = w.name(results[0])
            for position, result in enumerate(results):
                w.names[result] = w.assign(f"extractelement {type} {whole}, i32 {position}")


class Store:
    """Its arguments are a pointer and some scalars."""

    @staticmethod
    def write(w: Any, instruction: Instruction) -> None:
        pointer, *values = instruction.args
        stored = w.typed(values[0])
        if len(values) > 1:
            type = f"<{len(values)} x {w.type(values[0])}>"
            stored = f"{type} poison"
            for position, value in enumerate(values):
                stored = f"{type} " + w.assign(f"insertelement {stored}, {w.typed(value)}, i32 {position}")
        w.do(f"store {stored}, {w.typed(pointer)}, align {len(values) * values[0].type.size}")


class Parameter(NamedTuple):
    """A hidden one of the kernel."""

    type: str
    name: str

    def write(self, w: Any, instruction: Instruction) -> None:
        w.types[instruction.result], w.names[instruction.result] = self
