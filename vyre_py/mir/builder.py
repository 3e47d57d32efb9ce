"""Makes a function, one instruction after another. What it is asked for twice, it computes once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import attrs

from vyre_py.errors import Span
from vyre_py.ir.ops import operation
from vyre_py.ir.types import BOOL, ValueType
from vyre_py.mir import ranges
from vyre_py.mir.fold import FOLDS
from vyre_py.mir.nodes import FALSE, TRUE, Function, Instruction, Value, constant
from vyre_py.mir.opcodes import PURE
from vyre_py.mir.ranges import Facts

Rule = Callable[[Any, Instruction], Sequence[Value] | Value | None]
"""Given the builder and an instruction, emits others in its place and returns its results, or else None."""


@cache
def _result_types(name: str, type: ValueType) -> Sequence[ValueType]:
    return operation(name).result_types(type)


@attrs.define(eq=False)
class Label:
    """A block that is being built. `results` are there once it is complete."""

    block: Instruction
    types: Sequence[ValueType]
    exits: list[Instruction] = attrs.Factory(list)
    results: list[Value] = attrs.Factory(list)


class Builder:
    """After an `exit` nothing is reachable, and nothing is added, until the enclosing body ends."""

    reuses_values = True

    def __init__(self, *tables: Mapping[str, Rule]) -> None:
        """Rules also apply to what rules emit. Of those for one opcode, the first to act wins."""
        self._rules = cache(lambda op: [table[op] for table in tables if op in table])
        self.span: Span | None = None
        self.is_reachable = True
        self.body: list[Instruction] = []
        self._ops: set[str] = set()
        self._values = 0
        self._computed: dict[tuple[object, ...], Sequence[Value]] = {}

    def finish(self, name: str, parameters: Sequence[Value], results: Sequence[Value]) -> Function:
        return Function(name, list(parameters), self.body, list(results), self._ops)

    def new_value(
        self, type: ValueType, facts: Facts | None = None, source: Instruction | None = None
    ) -> Value:
        self._values += 1
        return Value(self._values, type, facts or ranges.anything(type), source)

    def emit(
        self,
        op: str,
        args: Sequence[Value] = (),
        types: Sequence[ValueType] = (),
        data: Any = None,
        facts: Facts | None = None,
        final: bool = False,
    ) -> Sequence[Value]:
        """The results of an instruction. `facts` are of the first. No rule applies to a `final` one."""
        key = None
        if op in PURE:
            if self.reuses_values and (earlier := self._computed.get(key := (op, data, types[0], *args))):
                return earlier
            if (fold := FOLDS.get(op)) and types[0].lanes == 1:
                folded = fold(types[0], args, data)
                if isinstance(folded, Value):
                    return (folded,)
                facts = folded or facts
            if facts and facts.low == facts.high and len(types) == 1:
                return (constant(types[0], facts.low),)
        instruction = Instruction(op, args, (), data, self.span)
        made: list[Value] = []
        for type in types:
            made.append(self.new_value(type, None if made else facts, instruction))
        results: Sequence[Value] = made
        instruction.results = made
        for rule in () if final else self._rules(op):
            if (replaced := rule(self, instruction)) is not None:
                results = (replaced,) if isinstance(replaced, Value) else replaced
                break
        else:
            self._append(instruction)
        if key and self.is_reachable:
            self._computed[key] = results
        return results

    def _append(self, instruction: Instruction) -> None:
        if self.is_reachable:
            self.body.append(instruction)
            self._ops.add(instruction.op)

    def op(self, name: str, first: Value, *others: Value | float) -> Value:
        """An operation of the language with one result. A number takes the type of `first`."""
        args = [first]
        for other in others:
            args.append(other if isinstance(other, Value) else constant(first.type, other))
        return self.emit(name, args, _result_types(name, first.type))[0]

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        return self.emit("select", (condition, chosen, otherwise), (chosen.type,))[0]

    def convert(self, value: Value, type: ValueType) -> Value:
        return value if value.type is type else self.emit("convert", (value,), (type,))[0]

    def assume(self, value: Value, facts: Facts) -> Value:
        return self.emit("assume", (value,), (value.type,), facts)[0]

    def all_of(self, *truths: Value) -> Value:
        result = TRUE
        for truth in truths:
            result = self.emit("and", (result, truth), (BOOL,))[0]
        return result

    def _forget_since(self, count: int) -> None:
        """What was computed in a body is not visible after it."""
        while len(self._computed) > count:
            self._computed.popitem()

    @contextmanager
    def _inside(self, instruction: Instruction) -> Iterator[None]:
        outer, was_reachable, computed = self.body, self.is_reachable, len(self._computed)
        self._append(instruction)
        self.body = instruction.body = []
        yield
        self.body, self.is_reachable = outer, was_reachable
        self._forget_since(computed)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition is TRUE:
            yield
            return
        was_reachable = self.is_reachable
        self.is_reachable &= condition is not FALSE
        with self._inside(Instruction("if", (condition,), span=self.span)):
            yield
        self.is_reachable = was_reachable

    def exit(self, label: Label, values: Sequence[Value] = ()) -> None:
        if self.is_reachable:
            label.exits.append(Instruction("exit", values, (), label.block, self.span))
            self._append(label.exits[-1])
            self.is_reachable = False

    def exit_unless(self, condition: Value, label: Label, values: Sequence[Value] = ()) -> None:
        if condition is not TRUE:
            with self.when(self.op("not", condition)):
                self.exit(label, values)

    @contextmanager
    def block(self, types: Sequence[ValueType] = ()) -> Iterator[Label]:
        """Running off its end is an exit with zeros. A block that nothing needs is left out."""
        label = Label(Instruction("block", (), span=self.span), types)
        start, computed, outer_values = len(self.body), len(self._computed), self._values
        yield label
        self.exit(label, [constant(type, 0) for type in types])
        self._complete_exits(label)
        exits = label.exits
        self.is_reachable = bool(exits)
        if not exits:
            label.results = [constant(type, 0) for type in label.types]
            return
        if len(exits) == 1 and self.body[-1] is exits[0]:
            label.results = list(self.body.pop().args)
            return
        self._forget_since(computed)
        self._merge(label, outer_values)
        if not label.block.results and self._drop_last_exits(exits):
            return
        label.block.body = self.body[start:]
        del self.body[start:]
        self._append(label.block)

    def _complete_exits(self, label: Label) -> None:
        """Lets a subclass add values to each exit."""

    def _merge(self, label: Label, outer_values: int) -> None:
        """Gives a block a result for each value that differs between its exits, or is made inside it."""
        block, columns = label.block, []
        for column in zip(*[exit.args for exit in label.exits], strict=True):
            result = column[0]
            if result.number > outer_values or any(value is not result for value in column):
                result = self.new_value(result.type, ranges.either(*[value.facts for value in column]), block)
                columns.append(column)
            label.results.append(result)
        block.results = [result for result in label.results if result.source is block]
        for position, exit in enumerate(label.exits):
            exit.args = [column[position] for column in columns]

    def _drop_last_exits(self, exits: list[Instruction]) -> bool:
        """Drops the exits of a block if all that they do is run off its end, as after a plain `if`."""
        if len(exits) != 2 or self.body[-1] is not exits[1]:
            return False
        last = self.body[-2]
        if last.op != "if" or not last.body or last.body[-1] is not exits[0]:
            return False
        self.body.pop()
        last.body.pop()
        return True

    def either(
        self,
        condition: Value,
        types: Sequence[ValueType],
        if_true: Callable[[], Sequence[Value]],
        if_false: Callable[[], Sequence[Value]],
    ) -> Sequence[Value]:
        if condition.known is not None:
            return if_true() if condition.known else if_false()
        with self.block(types) as label:
            with self.when(condition):
                self.exit(label, if_true())
            self.exit(label, if_false())
        return label.results

    @contextmanager
    def loop(self, first: Sequence[Value] = ()) -> Iterator[Sequence[Value]]:
        """Gives the loop's parameters. Its body ends with `next`, and only an `exit` leaves it."""
        loop = Instruction("loop", first, span=self.span, parameters=[self.new_value(v.type) for v in first])
        with self._inside(loop):
            yield loop.parameters
        self.is_reachable = False

    @contextmanager
    def for_loop(self, bounds: Sequence[Value], first: Sequence[Value], data: Any) -> Iterator[Instruction]:
        """Its parameters are the loop's variable and what it carries, which it also gives as results."""
        loop = Instruction("for", [*bounds, *first], (), data, self.span)
        loop.parameters = [self.new_value(value.type) for value in (bounds[0], *first)]
        with self._inside(loop):
            yield loop
        loop.results = [self.new_value(value.type, None, loop) for value in first]

    def next(self, values: Sequence[Value] = (), keep_rolled: bool = False) -> None:
        self._append(Instruction("next", values, (), keep_rolled, self.span))
        self.is_reachable = False
