"""Asks the gate for types, while a function is still being translated."""

from __future__ import annotations

from typing import NamedTuple

import attrs

from vyre_py.errors import Span
from vyre_py.gate import declarations, folding
from vyre_py.gate.calls import check_call
from vyre_py.gate.expressions import Checked, Environment, Expressions
from vyre_py.gate.findings import Findings
from vyre_py.gate.scope import Scope, Symbol
from vyre_py.gate.statements import Statements
from vyre_py.gate.untyped import Untyped
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.types import MemoryType, ValueType


class Known(NamedTuple):
    """What the gate knows of a value. If it is `untyped`, `type` is the one that it takes with no context."""

    type: ValueType
    untyped: bool = False
    constant: int | float | None = None


class _Latest(Scope):
    """Gives each name its latest meaning. The translator itself knows which names are in scope."""

    def __init__(self, outer: Scope) -> None:
        super().__init__(Findings())
        self._outer = outer

    def find(self, name: str, span: Span | None) -> Symbol | None:
        return self._local.get(name) or self._outer.find(name, span)

    def declare(self, name: str, symbol: Symbol | None, span: Span | None) -> None:
        self._local[name] = symbol


class Checker(Expressions):
    def __init__(self, environment: Environment, outer: Scope) -> None:
        super().__init__(environment, check_call)
        self.scope = _Latest(outer)
        # By identity, since hashing a node walks it. Holding each keeps its identity its own.
        self._checked: dict[int, tuple[n.Expr, Checked]] = {}
        self._known: dict[int, Known] = {}

    def check(self, node: n.Expr) -> Checked:
        if id(node) not in self._checked:
            self._checked[id(node)] = node, super().check(node)
        return self._checked[id(node)][1]

    def define(self, node: n.Stmt | n.Parameter | n.Function, of_kernel: bool = False) -> None:
        if isinstance(node, n.Stmt):
            Statements(self, "", ()).statement(node)
        elif isinstance(node, n.Parameter):
            # Its facts are left to the full check.
            parameter = declarations.parameter(self, attrs.evolve(node, facts=()), of_kernel)
            self.scope.declare(node.name, parameter, node.span)
        else:
            self.scope.declare(node.name, declarations.header(self, node), node.span)

    def known(self, node: n.Expr) -> Known:
        if id(node) not in self._known:
            value = self.value(node)
            if isinstance(value, t.Expr):
                known = Known(value.type, False, folding.evaluate(value))
            else:
                known = Known(value.default, True, value.value if isinstance(value, Untyped) else None)
            self._known[id(node)] = known
        return self._known[id(node)]

    def memory(self, node: n.Expr) -> MemoryType | None:
        checked = self.check(node)
        return checked.type if isinstance(checked, t.Reference) else None

    def common(self, nodes: list[n.Expr], owner: str | None = None) -> ValueType:
        """The type that these take as operands. If their `owner` is named, each must be able to take it."""
        values = self.values(nodes)
        type = self.unify(values)
        if owner:
            for value in values:
                self.operand(value, type, values, owner, nodes[0].span)
        return type
