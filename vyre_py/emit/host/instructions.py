"""This target's own instructions, as one thread sees them. Addresses are plain `u64` values."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from vyre_py.emit.host.layout import WORD
from vyre_py.ir import typed as t
from vyre_py.ir.types import U32, U64, ValueType
from vyre_py.mir.builder import Builder
from vyre_py.mir.nodes import TRUE, Function, Instruction, Value, constant
from vyre_py.mir.ranges import Facts


class Gang(Enum):
    """What only the vectoriser can give a meaning."""

    LANE = "the thread's place in its gang"
    MASK = "a bit for each active thread of the gang"
    FIRST = "(value): as the first of those has it"
    LOAD = "(address, guard, fills)"
    STORE = "(address, guard, values)"
    LOAD_ALL = "as LOAD, but inactive threads take part, which is quicker. For memory that is theirs"
    STORE_ALL = "the same for STORE"


class Llvm(NamedTuple):
    """LLVM instructions, one on a line. An effect takes uniform arguments, and happens once for a gang.

    {0}, {1}, ... are the arguments with their types, and {type} is the result's. {last} is the value of
    the last line, {before} that of the line before it, and {steps[0]}, ... those of the lines from the first.
    """

    text: str

    def write(self, w: Any, instruction: Instruction) -> None:
        args, results = [w.typed(arg) for arg in instruction.args], instruction.results
        *steps, final = self.text.split("\n")
        names: dict[str, Any] = {"type": w.type(results[0]) if results else "void", "steps": []}
        for step in steps:
            names.update(before=names.get("last"), last=w.assign(step.format(*args, **names)))
            names["steps"].append(names["last"])
        if results:
            w.define(instruction, final.format(*args, **names))
        else:
            w.do(final.format(*args, **names))


class Ambient(NamedTuple):
    """A uniform value that is there whenever a gang resumes: an argument, a launch's word or a table."""

    source: str | int | t.Storage

    def write(self, w: Any, instruction: Instruction) -> None:
        result, source = instruction.result, self.source
        if isinstance(source, t.Storage):
            source = f"ptrtoint (ptr {w.module.table(source)} to i64)"
        elif isinstance(source, int):
            offset, source = source * WORD, w.new_name()
            w.prologue += [
                f"  {source}.at = getelementptr i8, ptr %launch, i64 {offset}",
                f"  {source} = load {w.type(result)}, ptr {source}.at, !invariant.load !0",
            ]
        w.names[result] = source


class Leave(Enum):
    """A gang returns to the scheduler."""

    SUSPEND = "to go on from here in the next round"
    HALT = "for good, and the launch ends"

    def write(self, w: Any, _: Instruction) -> None:
        w.leave(self)


class Routine(NamedTuple):
    """A call, once for a gang, of a function that has been vectorised by itself."""

    function: Function

    def write(self, w: Any, call: Instruction) -> None:
        name = w.module.global_for(
            self.function, lambda n: w.subroutine().routine(n, self.function, "noinline")
        )
        w.do(f"call void {name}({w.typed(*call.args)})")


def ambient(b: Builder, source: str | int | t.Storage, type: ValueType, facts: Facts | None = None) -> Value:
    return b.emit("target_value", (), (type,), Ambient(source), facts)[0]


def lane_index(b: Builder, width: int) -> Value:
    return b.emit("target_value", (), (U32,), Gang.LANE, Facts(0, width - 1))[0]


def first_lane(b: Builder, value: Value) -> Value:
    if value.constant is not None:
        return value
    return b.emit("target_read", (value,), (value.type,), Gang.FIRST)[0]


def element_at(b: Builder, base: Value, index: Value | int, type: ValueType) -> Value:
    at = b.convert(index, U64) if isinstance(index, Value) else constant(U64, index)
    return b.op("add", base, b.op("mul", at, type.size))


def load_or(b: Builder, address: Value, fills: Sequence[Value], guard: Value) -> Sequence[Value]:
    return b.emit("target_read", (address, guard, *fills), [fill.type for fill in fills], Gang.LOAD)


def load(b: Builder, address: Value, type: ValueType, how: Gang = Gang.LOAD) -> Value:
    return b.emit("target_read", (address, TRUE, constant(type, 0)), (type,), how)[0]


def store(
    b: Builder, address: Value, *values: Value, guard: Value = TRUE, how: Gang = Gang.STORE
) -> Sequence[Value]:
    return b.emit("target_effect", (address, guard, *values), data=how)
