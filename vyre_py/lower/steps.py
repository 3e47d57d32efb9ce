"""A kernel as a graph of steps, each of which is one expression or statement of `.vyre` text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs

from vyre_py.errors import Span
from vyre_py.ir.numbers import Number
from vyre_py.ir.types import BOOL, ValueType


@attrs.define(eq=False, repr=False)
class Value:
    """A result of a step, or with no step the constant `known`."""

    number: int
    type: ValueType
    words: int
    """The 32-bit registers that it takes."""
    step: Step | None = None
    known: Number | None = None


@attrs.define(eq=False, repr=False)
class Step:
    template: str
    """Its text, with {0}, {1}, ... for `args`."""
    args: tuple[Value, ...]
    span: Span | None = None
    operations: int = 0
    """1 for an operator or a call of the source, 0 for anything else."""
    cost: int | None = 0
    """The operations that running it again takes, once inlined; None if it must run just once."""
    is_load: bool = False
    names: tuple[str, ...] = ()
    """The parameters, functions and tables that `template` names."""
    guard: Value | None = None
    """Where this is false the step does not run, and its results are zero."""
    after: tuple[Step, ...] = ()
    """Earlier steps whose effects it must follow."""
    is_kept: bool = False
    """Whether it runs even if nothing uses its results."""
    results: tuple[Value, ...] = ()

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (*self.args, self.guard) if self.guard else self.args


def spell(type: ValueType, value: Number) -> str:
    """A constant as text that has exactly this type and value."""
    if type.lanes > 1:
        return f"{type}({spell(type.element, value)})"
    if type is BOOL:
        return "true" if value else "false"
    if math.isnan(value):
        return f"{type}.NAN"
    if math.isinf(value):
        return f"{'-' * (value < 0)}{type}.INF"
    return f"{type}({float(value) if type.is_float else int(value)!r})"


class Graph:
    """Steps in an order in which they can run. Equal constants and equal steps are made once."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._values = 0
        self._constants: dict[tuple[ValueType, str], Value] = {}
        self._shared: dict[object, Step] = {}
        self.true, self.false = self.constant(BOOL, True), self.constant(BOOL, False)

    def constant(self, type: ValueType, known: Number) -> Value:
        known = float(known) if type.is_float else int(known)
        key = type, repr(known)
        if key not in self._constants:
            self._constants[key] = self._value(type, None, known)
        return self._constants[key]

    def add(self, step: Step, types: Sequence[ValueType], *, share: bool = True) -> Step:
        """Adds `step`, or with `share` returns an earlier one that does the same."""
        if share:
            earlier = self._shared.setdefault((step.template, step.args, step.guard, step.after), step)
            if earlier is not step:
                return earlier
        step.results = tuple([self._value(type, step, None) for type in types])
        self.steps.append(step)
        return step

    def pure(self, type: ValueType, template: str, *args: Value, **fields: Any) -> Value:
        return self.add(Step(template, args, **fields), (type,)).results[0]

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        if condition is self.true or chosen is otherwise:
            return chosen
        if condition is self.false:
            return otherwise
        if otherwise is self.false:
            return self.both(condition, chosen)
        if chosen is self.false:
            return self.both(self.negate(condition), otherwise)
        return self.pure(chosen.type, "select({0}, {1}, {2})", condition, chosen, otherwise, cost=1)

    def both(self, a: Value, b: Value) -> Value:
        if a is self.true or b is self.false or a is b:
            return b
        if b is self.true or a is self.false:
            return a
        return self.pure(BOOL, "{0} & {1}", a, b, cost=1)

    def negate(self, truth: Value) -> Value:
        return self.pure(BOOL, "!{0}", truth) if truth.step else self.constant(BOOL, not truth.known)

    def needed(self) -> list[Step]:
        """The steps that are kept, and all that they use."""
        used: set[Step | None] = set()
        for step in reversed(self.steps):
            if step.is_kept or step in used:
                used.add(step)
                used.update([value.step for value in step.inputs])
        steps = [step for step in self.steps if step in used]
        for step in steps:
            step.after = tuple([earlier for earlier in step.after if earlier in used])
        return steps

    def _value(self, type: ValueType, step: Step | None, known: Number | None) -> Value:
        self._values += 1
        return Value(self._values, type, (type.size + 3) // 4, step, known)
