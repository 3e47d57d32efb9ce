"""Answers the Python translator's questions about types with the gate's own checker."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from vyre_py.errors import Finding, Span, ValidationError
from vyre_py.gate import declarations, folding
from vyre_py.gate.calls import check_call
from vyre_py.gate.expressions import Environment, Expressions
from vyre_py.gate.findings import Findings, Halted, Refused, refuse
from vyre_py.gate.program import library_function
from vyre_py.gate.scope import Scope, Symbol
from vyre_py.gate.untyped import Untyped
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.types import VALUE_TYPES, MemoryType, ValueType
from vyre_py.pyfront.unit import Known

_IN_PYTHON = {
    "declare it `out` or `inout`": "annotate it vy.Out or vy.InOut",
    "declare it `inout`": "annotate it vy.InOut",
    "negate a bool with `!`": "negate a bool with `not`",
    "`let (a, b) = f(x);`": "`a, b = f(x)`",
    "`return x;`": "`return x`",
    "true or false": "True or False",
    "`const`s": "captured numbers",
    "a `var` array": "a vy.private array",
}
_CONVERSION = re.compile(r"(?<![\w.])([iuf]\d\d?|bf16)(x\d+)?\(")
_SUFFIXED = re.compile(r"(-?\d[\d.]*)([if]64)\b")


def in_python(error: ValidationError) -> ValidationError:
    """The same findings, with their fixes spelt in Python."""
    return ValidationError(map(_respelt, error.findings))


def _respelt(finding: Finding) -> Finding:
    fix = _CONVERSION.sub(r"vy.\g<0>", _SUFFIXED.sub(r"\2(\1)", finding.fix))
    for text, python in _IN_PYTHON.items():
        fix = fix.replace(text, python)
    return finding._replace(fix=fix)


class _Latest(Scope):
    """Gives each name its latest meaning. The translator itself knows which names are in scope."""

    def __init__(self, findings: Findings, top: dict[str, Symbol]) -> None:
        super().__init__(findings)
        self.top = top
        self.own: dict[str, Symbol] = {}

    def find(self, name: str, span: Span | None) -> Symbol | None:
        return self.own.get(name) or self.top.get(name) or VALUE_TYPES.get(name)


class GateTypes:
    def __init__(self, subgroup_size: int, top: dict[str, Symbol] | None = None) -> None:
        self._findings = Findings()
        self._checker = Expressions(Environment(self._findings, subgroup_size, library_function), check_call)
        self._checker.scope = self._names = _Latest(self._findings, {} if top is None else top)

    def for_function(self) -> GateTypes:
        return GateTypes(self._checker.environment.subgroup_size, self._names.top)

    @contextmanager
    def _reporting(self) -> Iterator[Expressions]:
        try:
            yield self._checker
        except (Refused, Halted) as refused:
            self._findings.record(refused.finding)
            raise ValidationError(self._findings.in_source_order()) from None

    def define(self, item: n.Const | n.TypeAlias | n.Function) -> None:
        symbol: Symbol
        with self._reporting() as checker:
            if isinstance(item, n.Const):
                symbol = declarations.constant(checker, item)
            elif isinstance(item, n.TypeAlias):
                symbol = declarations.value_type(checker, item.type)
            else:
                parameters = tuple(declarations.parameter(checker, p, False) for p in item.parameters)
                results = tuple(declarations.value_type(checker, result) for result in item.results)
                symbol = t.Function(item.name, parameters, results, (), item.span, False)
        self._names.top[item.name] = symbol

    def declare(self, local: n.Declare | n.Const | n.Parameter) -> None:
        own = self._names.own
        with self._reporting() as checker:
            if isinstance(local, n.Const):
                own[local.name] = declarations.constant(checker, local)
            elif isinstance(local, n.Parameter):
                # Whether it is a kernel's is left to the full check.
                bare = n.Parameter(local.name, local.access, local.type, (), local.span)
                own[local.name] = declarations.parameter(checker, bare, False)
            elif local.type and declarations.is_memory(local.type):
                memory = declarations.memory_type(checker, local.type, "inout", may_be_buffer=False)
                name, is_shared = local.names[0], local.keyword == "shared"
                own[name] = t.Storage(name, memory, "shared" if is_shared else "private", local.span)
            else:
                for name, type in zip(local.names, self._declared_types(local), strict=True):
                    own[name] = t.Variable(name, type, True, local.span)

    def _declared_types(self, local: n.Declare) -> tuple[ValueType, ...]:
        if local.type:
            return (declarations.value_type(self._checker, local.type),)
        assert local.value
        if len(local.names) == 1:
            return (self._checker.settle(self._checker.value(local.value)).type,)
        value = self._checker.check(local.value)
        types = t.result_types(value) if isinstance(value, t.Expr) else ()
        if len(types) != len(local.names):
            fix = "give one name to each result of a function; take a vector's lanes with v[k]"
            raise refuse("argument-count", f"this does not give {len(local.names)} values", fix, local.span)
        return tuple(types)

    def value(self, node: n.Expr) -> Known:
        with self._reporting() as checker:
            value = checker.value(node)
        if isinstance(value, t.Expr):
            return Known(value.type, False, folding.evaluate(value))
        return Known(value.default, True, value.value if isinstance(value, Untyped) else None)

    def memory(self, node: n.Expr) -> MemoryType | None:
        with self._reporting() as checker:
            checked = checker.check(node)
        return checked.type if isinstance(checked, t.Reference) else None

    def common(self, nodes: list[n.Expr]) -> ValueType:
        with self._reporting() as checker:
            return checker.unify(checker.values(nodes))
