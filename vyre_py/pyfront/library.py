"""`vy.library`: a `.vyre` file whose functions Python kernels call, and whose constants Python reads."""

from __future__ import annotations

import os
import re
import sys
from pathlib import PurePath
from typing import Any, NoReturn

import attrs
import numpy as np

from vyre_py.errors import Finding, Span, ValidationError, nearest, shown
from vyre_py.front import literals
from vyre_py.front.builder.caller import Spans
from vyre_py.front.parser import import_of
from vyre_py.gate.declarations import is_memory, value_type
from vyre_py.gate.expressions import Environment
from vyre_py.gate.findings import Findings, Halted
from vyre_py.gate.program import ProgramChecker, library_function
from vyre_py.gate.untyped import Untyped
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.config import bad_option
from vyre_py.ir.limits import deep_recursion
from vyre_py.ir.types import BOOL, VALUE_TYPES, ValueType
from vyre_py.pyfront.builtins import Builtin, Type, type_named_by


def library(target: str | os.PathLike[str], /, **values: Any) -> Any:
    """Imports a `.vyre` file, or one such as "std.random". `values` replace its constants and types."""
    span = Spans().of(sys._getframe(1))
    bindings = tuple([n.Binding(name, _syntax(name, value, span), span) for name, value in values.items()])
    return Library(attrs.evolve(import_of(target, span), bindings=bindings))


def _syntax(name: str, value: Any, span: Span) -> n.Expr:
    if type := type_named_by(value):
        return n.Name(type.name, span)
    if isinstance(value, str):
        return n.Name(value, span) if value in VALUE_TYPES else n.Text(value, span)
    if isinstance(value, Builtin):
        return n.Name(value.name, span)
    if literal := literals.from_python(value, span):
        return literal
    raise bad_option(
        f"`{name}` cannot be set to {shown(value)}", "give a number, a type, a text or a builtin"
    )


@attrs.frozen(eq=False, repr=False)
class LibraryFunction:
    item: n.Import
    node: n.Function
    types: tuple[ValueType | None, ...]
    """Of each parameter, or of its elements, if that is the same in every call."""

    def __call__(self, *arguments: Any, **named: Any) -> NoReturn:
        fix = "call it in a function under @vy.kernel or @vy.function, and launch the kernel"
        raise ValidationError([Finding("python-syntax", f"`{self.node.name}` runs only in a kernel", fix)])

    def __repr__(self) -> str:
        return f"<fn {self.node.name} of {self.item.target}>"


class Library:
    """Its attributes are what the file declared when it was read."""

    def __init__(self, item: n.Import) -> None:
        assert item.file
        stem = item.target[4:] if item.target.startswith("std.") else PurePath(item.target[1:-1]).stem
        self._item = attrs.evolve(item, name=re.sub(r"\W|^(?=\d)", "_", stem))
        self._definitions = item.file.program.exports
        self._resolved(None, 32)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._definitions:
            near = nearest(name, self._definitions)
            raise AttributeError(
                f"{self._item.target} declares no `{name}`" + f"; did you mean `{near}`?" * bool(near)
            )
        value = self._resolved(name, 32)
        if isinstance(self._definitions[name], n.Const) and repr(self._resolved(name, None)) != repr(value):
            fix = "give it by a function of that file, which a kernel calls"
            raise bad_option(f"`{name}` depends on `subgroup_size`, which only a kernel has", fix)
        return vars(self).setdefault(name, value)

    def _resolved(self, name: str | None, subgroup_size: int | None) -> Any:
        """Without a size, with another than the usual one, under which the file need not be valid."""
        findings, value = Findings(), None
        environment = Environment(findings, subgroup_size or 16, library_function)
        with deep_recursion():
            try:
                main = ProgramChecker(n.Program((attrs.evolve(self._item, name=None),)), environment, {})
                main.check_imports()
                if name:
                    value = findings.attempt(lambda: self._value(main.shared.files[1], name))
            except Halted as halted:
                findings.record(halted.finding)
        if findings and subgroup_size:
            raise ValidationError(findings.in_source_order())
        return value

    def _value(self, file: ProgramChecker, name: str) -> Any:
        node = self._definitions[name]
        symbol = file.scope.find(name, node.span)
        if isinstance(node, n.Function):
            open_names = {*node.compile_time_names, *n.COMPILE_TIME_KINDS}
            written = [attrs.evolve(p.type, extents=()) for p in node.parameters]
            types = [
                None if is_memory(type) or n.names(type) & open_names else value_type(file.checker, type)
                for type in written
            ]
            return LibraryFunction(self._item, node, tuple(types))
        return _in_python(symbol)

    def __dir__(self) -> list[str]:
        return list(self._definitions)

    def __repr__(self) -> str:
        return f"<library {self._item.target}>"


def _in_python(symbol: object) -> Any:
    """As a kernel captures it again: a Python number is untyped, and a NumPy scalar has its type."""
    if isinstance(symbol, ValueType):
        return Type.of(symbol)
    if isinstance(symbol, t.Storage):
        table = np.array(symbol.values, symbol.type.element.dtype).reshape(symbol.type.shape or ())
        table.flags.writeable = False
        return table
    if isinstance(symbol, t.Vector):
        return np.array([_in_python(symbol.lanes[k % len(symbol.lanes)]) for k in range(symbol.type.lanes)])
    if isinstance(symbol, t.Constant) and symbol.type is not BOOL:
        scalar = symbol.type.element.dtype.type(symbol.value)
        return scalar if symbol.type.lanes == 1 else np.full(symbol.type.lanes, scalar)
    assert isinstance(symbol, (Untyped, t.Constant, n.Text))
    return symbol.value
