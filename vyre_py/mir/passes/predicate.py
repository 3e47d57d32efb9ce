"""If-conversion: both sides of each branch run, and selects merge their results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from vyre_py.ir.types import ValueType
from vyre_py.mir.builder import Label
from vyre_py.mir.nodes import FALSE, TRUE, Function, Instruction, Value, constant
from vyre_py.mir.rewriter import Rewriter

MERGE = "merge"
"""The data of an operation that stands for control flow, and for none of the source's operators."""


def predicate(function: Function, keeps_condition: Callable[[Instruction], bool]) -> Function:
    """A function with no loop as straight-line code, in which what keeps its condition is `guarded`."""
    is_straight = function.ops.isdisjoint({"block", "if"})
    return function if is_straight else _Predicator(keeps_condition).rewrite(function)


class _Predicator(Rewriter):
    def __init__(self, keeps_condition: Callable[[Instruction], bool]) -> None:
        super().__init__()
        self._keeps_condition = keeps_condition
        self._conditions: list[Value] = []
        """For each open `if` its condition, and for each open block whether no exit has left it yet."""
        self._exits: dict[Label, tuple[int, list[tuple[Value, Sequence[Value]]]]] = {}

    def _merge_op(self, op: str, *args: Value) -> Value:
        return self.emit(op, args, (args[-1].type,), MERGE)[0]

    def _all(self, truths: Sequence[Value]) -> Value:
        result = TRUE
        for truth in truths:
            result = self._merge_op("and", result, truth)
        return result

    def copy_instruction(self, old: Instruction) -> None:
        guard = self._all(self._conditions) if self._keeps_condition(old) else TRUE
        if guard is TRUE:
            super().copy_instruction(old)
        else:
            args = [guard, *self.values(old.args)]
            self.bind(old.results, self.emit("guarded", args, self.types(old.results), (old.op, old.data)))

    def copy_if(self, old: Instruction) -> None:
        (condition,) = self.values(old.args)
        if condition is not FALSE:
            self._conditions.append(condition)
            self.copy(old.body)
            self._conditions.pop()
            self.is_reachable |= condition is not TRUE

    def exit(self, label: Label, values: Sequence[Value] = ()) -> None:
        if self.is_reachable:
            depth, exits = self._exits[label]
            # The first exit that a thread takes wins, so this need not rule out the earlier ones.
            taken = self._all(self._conditions[depth + 1 :])
            exits.append((taken, values))
            self._conditions[depth] = self._all([self._conditions[depth], self._merge_op("not", taken)])
            self.is_reachable = False

    @contextmanager
    def block(self, types: Sequence[ValueType] = ()) -> Iterator[Label]:
        label = Label(Instruction("block", ()), types)
        self._exits[label] = len(self._conditions), []
        self._conditions.append(TRUE)
        yield label
        self._conditions.pop()
        exits = self._exits.pop(label)[1]
        self.is_reachable = bool(exits)
        label.results = list(exits.pop()[1]) if exits else [constant(type, 0) for type in types]
        for taken, values in reversed(exits):
            pairs = zip(values, label.results, strict=True)
            label.results = [a if a is b else self._merge_op("select", taken, a, b) for a, b in pairs]
