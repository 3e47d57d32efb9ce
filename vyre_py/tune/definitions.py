"""The constants, types and functions that a kernel uses, as the items of one file.

A chunk then needs no other file, wherever its plan is stored. In a program with imports every item gets a new
name, so that those of two files cannot meet.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import attrs

from vyre_py.errors import Source
from vyre_py.front import literals
from vyre_py.front.parser import parse_alone
from vyre_py.gate.findings import Refused
from vyre_py.gate.program import Definition, ProgramChecker, overridden
from vyre_py.gate.scope import BuiltinFunction, Generic, Symbol
from vyre_py.gate.untyped import Untyped
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.limits import deep_recursion
from vyre_py.ir.types import ValueType
from vyre_py.tune.printer import literal, table_text


class Definitions:
    def __init__(self, main: ProgramChecker, parameters: Iterable[str]) -> None:
        self._files = {file.scope: file for file in main.shared.files}
        self._keeps_names = len(self._files) == 1
        self.items: dict[str, Definition] = dict(main.definitions) if self._keeps_names else {}
        self.uses = {name: n.names(item) for name, item in self.items.items()}
        """The names in each item."""
        for name in self.items.keys() & main.overrides:
            item = self.items[name]
            assert not isinstance(item, n.Function)
            self.uses[name] |= n.names(overridden(item, main.overrides[name]))
        every = {id(item): item for file in self._files.values() for item in file.definitions.values()}
        taken = {*parameters}.union(*self.uses.values(), *map(n.names, every.values()))
        prefixes = (f"vy{'y' * more}_" for more in itertools.count())
        self.prefix = next(p for p in prefixes if not any(name.startswith(p) for name in taken))
        self._instances = {body.function: body for body in main.shared.instances.values()}
        self._homes = {
            id(file.scope.resolved(name)): (file, name)
            for file in self._files.values()
            for name, item in file.definitions.items()
            if isinstance(item, n.Function) and name not in file.bound
        }
        self._names: dict[Hashable, str] = {}

    def function(self, function: t.Function | Generic) -> str:
        """Its name, once it is among `items` with all that it uses."""
        if function not in self._names:
            with deep_recursion():
                self._names[function] = self._function(function)
        return self._names[function]

    def _function(self, function: t.Function | Generic) -> str:
        if not isinstance(function, t.Function) or function not in self._instances:
            return self._definition(*self._homes[id(function)])
        body = self._instances[function]
        bound = {name: self._value(name, body.bindings[name]) for name in body.names}
        return self._add(self._fresh(function, function.name), self._renamed(body.item, body.file, bound))

    def _fresh(self, key: Hashable, name: str) -> str:
        return self._names.setdefault(key, f"{self.prefix}{name}_{len(self._names)}")

    def _add(self, name: str, item: Definition) -> str:
        self.items[name] = attrs.evolve(item, name=name)
        self.uses[name] = n.names(self.items[name])
        return name

    def _definition(self, file: ProgramChecker, name: str) -> str:
        symbol = file.scope.resolved(name)
        # What the gate never needed is named only in the dead arm of a `const if`.
        if self._keeps_names or symbol is None:
            return name
        if (file, name) not in self._names:
            if name in file.bound or name in file.overrides:
                self._names[file, name] = self._value(name, symbol)
            else:
                self._add(self._fresh((file, name), name), self._renamed(file.definitions[name], file, {}))
        return self._names[file, name]

    def _value(self, wanted: str, symbol: Symbol) -> str:
        """A name for a compile-time argument."""
        if isinstance(symbol, (t.Function, Generic)):
            return self.function(symbol)
        if isinstance(symbol, BuiltinFunction):
            return symbol.name
        if isinstance(symbol, t.Storage):
            text = table_text("_", symbol)
        else:
            text = f"{'type' if isinstance(symbol, ValueType) else 'const'} _ = {_spelling(symbol)};"
        item: Any = parse_alone(Source(f"<{wanted}>", text)).items[0]
        return self._add(self._fresh(object(), wanted), item)

    def _name(self, name: str, file: ProgramChecker, local: dict[str, str]) -> str:
        if name in local:
            return local[name]
        try:
            home = file.scope.home(name, None)
        except Refused:
            return name
        return self._definition(self._files[home[0]], home[1]) if home else name

    def _renamed(self, part: Any, file: ProgramChecker, local: dict[str, str]) -> Any:
        """`local` has the names that hide those of the file, and a declaration adds to it."""
        if isinstance(part, tuple):
            inner = dict(local) if part and isinstance(part[0], n.Stmt) else local
            return tuple([self._renamed(each, file, inner) for each in part])
        if not isinstance(part, n.Node):
            return part
        if isinstance(part, n.For):
            head = self._renamed((part.start, part.stop, part.step, part.unroll), file, local)
            body = self._renamed(part.body, file, local | {part.name: part.name})
            return n.with_parts(part, [part.name, *head, body], part.span)
        if isinstance(part, n.Member):
            if (name := self._name(f"{part.owner}.{part.name}", file, local)).isidentifier():
                return n.Name(name, part.span)
            return attrs.evolve(part, owner=self._name(part.owner, file, local))
        if isinstance(part, n.Function):
            local |= {name: name for name in part.compile_time_names}
            results = self._renamed(part.results, file, local)
            parameters = self._renamed(part.parameters, file, local)
            body = self._renamed(part.body, file, local | {each.name: each.name for each in parameters})
            return attrs.evolve(part, parameters=parameters, results=results, body=body)
        made: Any = n.with_parts(
            part, [self._renamed(each, file, local) for each in n.parts(part)], part.span
        )
        if isinstance(part, (n.Name, n.Call)) or (isinstance(part, n.TypeName) and not part.args):
            return attrs.evolve(made, name=self._name(part.name, file, local))
        if isinstance(part, (n.Declare, n.Const, n.TypeAlias)):
            local |= {name: name for name in (part.names if isinstance(part, n.Declare) else (part.name,))}
        return made


def _spelling(symbol: object) -> str:
    if isinstance(symbol, Untyped):
        return str(literals.from_python(symbol.value, None))
    if isinstance(symbol, t.Vector):
        return f"{symbol.type}({', '.join(map(_spelling, symbol.lanes))})"
    return literal(symbol.type, symbol.value) if isinstance(symbol, t.Constant) else str(symbol)
