"""Writes what a gang does as a function that can be left at a suspension and resumed there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from vyre_py.emit.host.instructions import Ambient, Leave
from vyre_py.emit.module import ModuleWriter
from vyre_py.emit.writer import LLVM_TYPES, FunctionWriter, spell
from vyre_py.ir.numbers import round_up
from vyre_py.ir.types import ValueType
from vyre_py.mir.nodes import Function, Instruction, Value, constant, walk

FINISHED, HALTED = -1, -2
"""What the function returns, unless it is the number of the suspension to resume at. 0 is its start."""


def _crossing_values(function: Function) -> set[Value]:
    """Those that may be used after a suspension that follows their definition.

    A new era starts at each suspension, and at each loop that holds one, whose start may follow it.
    """
    crossing: set[Value] = set()
    eras: dict[Value, int] = {}
    era = 0

    def visit(body: Sequence[Instruction]) -> None:
        nonlocal era
        for instruction in body:
            crossing.update([arg for arg in instruction.args if eras.get(arg, era) != era])
            if instruction.op == "loop":
                era += any(step.data is Leave.SUSPEND for step in walk(instruction.body or ()))
            else:
                era += instruction.data is Leave.SUSPEND
            if instruction.body is not None:
                eras.update(dict.fromkeys(instruction.parameters, era))
                visit(instruction.body)
            if not isinstance(instruction.data, Ambient):
                eras.update(dict.fromkeys(instruction.results, era))

    visit(function.body)
    return crossing


def _may_mix_bits(value: Value) -> bool:
    """Whether LLVM might see `a & mask | b & ~mask` in it."""
    made = value.source
    if made is None:
        return False
    if made.op in ("bitcast", "convert", "assume", "rotl", "rotr"):
        return _may_mix_bits(made.args[0])
    return made.op in ("or", "xor") or (made.op == "add" and any(arg.made_by("and") for arg in made.args))


@cache
def _vector_type(type: ValueType) -> str:
    return f"<{type.lanes} x {LLVM_TYPES[type.element]}>" if type.lanes > 1 else LLVM_TYPES[type]


class _VectorWriter(FunctionWriter):
    def scalar_type(self, value: Value) -> str:
        return LLVM_TYPES[value.type.element]

    def shaped(self, scalar: str, like: Value) -> str:
        return f"<{like.type.lanes} x {scalar}>" if like.type.lanes > 1 else scalar

    def type(self, value: Value) -> str:
        return _vector_type(value.type)

    def name(self, value: Value) -> str:
        if value.constant is None:
            return self.names[value]
        scalar = spell(constant(value.type.element, value.constant))
        return f"splat ({self.scalar_type(value)} {scalar})" if value.type.lanes > 1 else scalar

    def wrap_flag(self, instruction: Instruction) -> str:
        """An inactive lane may wrap, and must not poison a mask."""
        return ""

    def write_select(self, instruction: Instruction) -> None:
        condition, *choices = instruction.args
        self.define(instruction, f"select {self.typed(condition)}, {', '.join(map(self._fenced, choices))}")

    def _fenced(self, value: Value) -> str:
        """LLVM folds a select and a mix of bits into a masked `vpternlog`, with the wrong truth table."""
        type, bits = self.type(value), value.type.element.bits
        if value.type.lanes == 1 or bits < 32 or not _may_mix_bits(value):
            return self.typed(value)
        floats = self.shaped("float" if bits == 32 else "double", value)
        cast = self.assign(f"bitcast {self.typed(value)} to {floats}")
        fenced = self.assign(f"call {floats} @llvm.arithmetic.fence({floats} {cast})")
        return f"{type} {self.assign(f'bitcast {floats} {fenced} to {type}')}"

    def subroutine(self) -> _VectorWriter:
        return _VectorWriter(self.module)


class GangWriter(_VectorWriter):
    """A value that crosses a suspension is kept in the gang's frame, and read from there at each use."""

    def __init__(self, module: ModuleWriter, function: Function) -> None:
        super().__init__(module)
        self._function = function
        self._crossing = _crossing_values(function)
        self._slots: dict[Value, str] = {}
        self._resumptions: list[str] = []
        self.frame_bytes = 0

    def write_gang(self, name: str) -> None:
        self.enter("start")
        self.write_body(self._function.body)
        self.do(f"ret i32 {FINISHED}")
        cases = " ".join(f"i32 {k}, label %{label}" for k, label in enumerate(self._resumptions, 1))
        self.prologue.append(f"  switch i32 %state, label %start [{cases}]")
        parameters = (
            "ptr %launch, i64 %arena, ptr noalias %frame, i32 %state, i32 %gang, i32 %x, i32 %y, i32 %z"
        )
        self.module.declare(self.text(f"define internal i32 {name}({parameters}) alwaysinline nounwind"))

    def leave(self, how: Leave) -> None:
        label = self.new_name("b")
        self._resumptions += [label] * (how is Leave.SUSPEND)
        self.do(f"ret i32 {len(self._resumptions) if how is Leave.SUSPEND else HALTED}")
        self.enter(label)

    def write(self, instruction: Instruction) -> None:
        super().write(instruction)
        self._save(instruction.results)

    def begin_iteration(self, loop: Instruction) -> None:
        self._save(loop.parameters)

    def _save(self, values: Sequence[Value]) -> None:
        for value in values:
            if value in self._crossing:
                slot, offset = self.new_name(), round_up(self.frame_bytes, min(value.type.size, 64))
                self.prologue.append(f"  {slot} = getelementptr i8, ptr %frame, i64 {offset}")
                self.do(f"store {self.typed(value)}, ptr {slot}, align 1")
                self._slots[value], self.frame_bytes = slot, offset + value.type.size

    def name(self, value: Value) -> str:
        slot = self._slots.get(value)
        return self.assign(f"load {self.type(value)}, ptr {slot}, align 1") if slot else super().name(value)

    def _branch(self, condition: Value, taken: str, otherwise: str) -> str:
        """What a condition negates may not have been saved."""
        return f"br i1 {self.name(condition)}, {taken}, {otherwise}"
