"""What most passes are made of: a copy of a function, in which rules replace some instructions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vyre_py.ir.types import ValueType
from vyre_py.mir.builder import Builder, Label, Rule
from vyre_py.mir.nodes import Function, Instruction, Value
from vyre_py.mir.opcodes import CONTROL

Rules = Mapping[str, Rule]


def on_arguments(function: Callable[..., Sequence[Value] | Value | None], *first: Any) -> Rule:
    """A rule that needs only the instruction's arguments, which `function` takes after the builder."""
    return lambda builder, instruction: function(builder, *first, *instruction.args)


class Rewriter(Builder):
    """The copy is folded as it is made, so a pass needs no clean-up but for dead code."""

    def __init__(self, *tables: Rules) -> None:
        super().__init__(*tables)
        self.copies: dict[Value, Value] = {}
        self.labels: dict[Instruction, Label] = {}

    def rewrite(self, function: Function) -> Function:
        parameters = [self.new_value(old.type, old.facts) for old in function.parameters]
        return self.finish(function.name, parameters, self.copy_function(function, parameters))

    def copy_function(self, function: Function, args: Sequence[Value]) -> Sequence[Value]:
        self.bind(function.parameters, args)
        self.copy(function.body)
        return self.values(function.results)

    def values(self, old: Sequence[Value]) -> list[Value]:
        """The copies of some values. Constants need none, and where nothing is reachable none is used."""
        return list(map(self.copies.get, old, old))

    def types(self, old: Sequence[Value]) -> list[ValueType]:
        return [value.type for value in old]

    def bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        if len(old) == len(new) == 1:
            self.copies[old[0]] = new[0]
        else:
            self.copies.update(zip(old, new, strict=True))

    def copy(self, body: Sequence[Instruction] | None) -> None:
        for old in body or ():
            if not self.is_reachable:
                return
            self.span = old.span or self.span
            if old.op in CONTROL:
                getattr(self, f"copy_{old.op}")(old)
            else:
                self.copy_instruction(old)

    def copy_instruction(self, old: Instruction) -> None:
        facts = old.results[0].facts if old.results else None
        results = self.emit(old.op, self.values(old.args), self.types(old.results), old.data, facts)
        self.bind(old.results, results)

    def copy_block(self, old: Instruction) -> None:
        with self.block(self.types(old.results)) as self.labels[old]:
            self.copy(old.body)
        self.bind(old.results, self.labels[old].results)

    def copy_if(self, old: Instruction) -> None:
        with self.when(self.values(old.args)[0]):
            self.copy(old.body)

    def copy_exit(self, old: Instruction) -> None:
        self.exit(self.labels[old.data], self.values(old.args))

    def copy_loop(self, old: Instruction) -> None:
        with self.loop(self.values(old.args)) as parameters:
            self.bind(old.parameters, parameters)
            self.copy(old.body)

    def copy_for(self, old: Instruction) -> None:
        args = self.values(old.args)
        with self.for_loop(args[:3], args[3:], old.data) as loop:
            self.bind(old.parameters, loop.parameters)
            self.copy(old.body)
        self.bind(old.results, loop.results)

    def copy_next(self, old: Instruction) -> None:
        self.next(self.values(old.args), old.data)
