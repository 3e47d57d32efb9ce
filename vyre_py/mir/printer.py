"""The middle IR as text, for people to read. Nothing parses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vyre_py.ir import typed as t
from vyre_py.ir.numbers import format_number
from vyre_py.mir.nodes import Function, Instruction, Value, callees
from vyre_py.mir.opcodes import Call, Operands
from vyre_py.mir.ranges import anything


def print_function(function: Function) -> str:
    """Its text, and then that of each function that it reaches."""
    functions = [function]
    for caller in functions:
        functions += [callee for callee in callees(caller) if callee not in functions]
    return "\n".join(_Printer().function(each) for each in functions)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value | Instruction, str] = {}
        self._labels = 0
        self._lines: list[str] = []

    def function(self, function: Function) -> str:
        self._lines.append(f"fn {function.name}({self._defined(function.parameters)}) {{")
        self._body(function.body, "  ")
        returned = [f"  return {self._used(function.results)}"] if function.results else []
        return "\n".join([*self._lines, *returned, "}", ""])

    def _body(self, body: Sequence[Instruction], indent: str) -> None:
        for instruction in body:
            if instruction.op == "block":
                self._labels += 1
                self._names[instruction] = f"@{self._labels}"
            words = [instruction.op, self._data(instruction), self._used(instruction.args)]
            if instruction.results:
                words.insert(0, f"{self._defined(instruction.results)} =")
            if instruction.parameters:
                words.append(f"as {self._defined(instruction.parameters)}")
            self._lines.append(indent + " ".join(filter(None, words)) + " {" * (instruction.body is not None))
            if instruction.body is not None:
                self._body(instruction.body, indent + "  ")
                self._lines.append(indent + "}")

    def _defined(self, values: Sequence[Value]) -> str:
        texts = []
        for value in values:
            self._names[value] = f"%{len(self._names) - self._labels}"
            low, high, multiple = facts = value.facts
            has_facts = value.type.is_integer and facts != anything(value.type)
            known = f" in {low}..={high}" + f" step {multiple}" * (multiple > 1)
            texts.append(f"{self._names[value]}: {value.type}{known * has_facts}")
        return ", ".join(texts)

    def _used(self, values: Sequence[Value]) -> str:
        return ", ".join(
            self._names.get(value, "%?")
            if value.constant is None
            else format_number(value.type, value.constant)
            for value in values
        )

    def _data(self, instruction: Instruction) -> str:
        data = instruction.data
        if instruction.op in ("block", "exit"):
            return self._names.get(data or instruction, "@?")
        if instruction.op in ("for", "next"):
            is_unrolled = isinstance(data, t.For) and data.unrolled is not None
            return "unroll" if is_unrolled else "rolled" * (data is True)
        if instruction.op.startswith("target_"):
            return f"[{_with_its_class(data)}]"
        spelt = "" if data is None or instruction.op == "assume" else _spelt(data)
        return spelt and f"[{spelt}]"


def _with_its_class(data: Any) -> str:
    """A class, or a named tuple, of which the fields that have their defaults are left out."""
    if not isinstance(data, tuple):
        return str(getattr(data, "__name__", data))
    kind: Any = type(data)
    fields = [
        f"{name}={_spelt(value)}" if name in kind._field_defaults else _spelt(value)
        for name, value in zip(kind._fields, data, strict=True)
        if (name, value) not in kind._field_defaults.items()
    ]
    return " ".join([kind.__name__, *fields])


def _spelt(data: object) -> str:
    match data:
        case t.Storage():
            return data.name
        case t.Atomic():
            return f"{data.op} {data.order}"
        case Call():
            return data.function.name
        case Operands():
            return " ".join(place.storage.name for place in data.places)
        case tuple():
            return " ".join(map(_spelt, data))
    return str(data)
