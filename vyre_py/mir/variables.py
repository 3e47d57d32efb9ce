"""Turns assignments into SSA: a block gives, and a loop carries, the variables that change inside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from vyre_py.ir.types import ValueType
from vyre_py.mir.builder import Builder, Label, Rule
from vyre_py.mir.nodes import Instruction, Value
from vyre_py.mir.rewriter import Rewriter

_Values = dict[object, Value]


class VariableBuilder(Builder):
    """Any key names a variable. The work at an exit grows only with what has changed."""

    def __init__(self, *tables: Mapping[str, Rule]) -> None:
        super().__init__(*tables)
        self.variables: _Values = {}
        self._scopes: list[_Values] = [{}]
        """For each open body, what the variables that it has assigned held at its start."""
        self._depths: dict[object, int] = {}
        self._labels: dict[Label, int] = {}
        self._changes: dict[Instruction, _Values] = {}

    @property
    def depth(self) -> int:
        return len(self._scopes)

    def declare(self, key: object, value: Value, depth: int = 0) -> None:
        """With a `depth`, as if it had been declared at that one."""
        self.variables[key] = value
        self._depths[key] = depth or len(self._scopes)

    def assign(self, key: object, value: Value) -> None:
        if self._depths[key] < len(self._scopes):
            self._scopes[-1].setdefault(key, self.variables[key])
        self.variables[key] = value

    @contextmanager
    def branch(self, condition: Value) -> Iterator[None]:
        """As `when`, for a body that may assign. It must end with an exit."""
        self._scopes.append({})
        with self.when(condition):
            yield
        self.variables.update(self._scopes.pop())

    @contextmanager
    def merging_block(self, types: Sequence[ValueType] = ()) -> Iterator[Label]:
        """As `block`. After it, each variable has the value that it had at the exit taken."""
        self._scopes.append({})
        with self.block(types) as label:
            self._labels[label] = len(self._scopes) - 1
            yield label
        keys = self._merged
        for key, value in zip(keys, label.results[len(types) :], strict=True):
            self.assign(key, value)
        del label.results[len(types) :]

    def exit(self, label: Label, values: Sequence[Value] = ()) -> None:
        if self.is_reachable and (depth := self._labels.get(label)):
            super().exit(label, values)
            keys = [key for scope in self._scopes[depth:] for key in scope if self._depths[key] <= depth]
            self._changes[label.exits[-1]] = {key: self.variables[key] for key in keys}
        super().exit(label, values)

    def _complete_exits(self, label: Label) -> None:
        if self._labels.pop(label, None):
            self.variables.update(self._scopes.pop())
            changes = [self._changes.pop(exit) for exit in label.exits]
            self._merged = list(dict.fromkeys(key for changed in changes for key in changed))
            for exit, changed in zip(label.exits, changes, strict=True):
                exit.args = [*exit.args, *[changed.get(key, self.variables[key]) for key in self._merged]]

    def values_of(self, keys: Sequence[object]) -> list[Value]:
        return [self.variables[key] for key in keys]

    def assign_all(self, keys: Sequence[object], values: Sequence[Value]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.assign(key, value)


class VariableRewriter(VariableBuilder, Rewriter):
    """A copy whose rules may assign variables inside its blocks and branches."""

    def copy_block(self, old: Instruction) -> None:
        with self.merging_block(self.types(old.results)) as self.labels[old]:
            self.copy(old.body)
        self.bind(old.results, self.labels[old].results)

    def copy_if(self, old: Instruction) -> None:
        with self.merging_block() as after, self.branch(self.values(old.args)[0]):
            self.copy(old.body)
            self.exit(after)
