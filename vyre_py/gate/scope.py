"""What names mean at a point in a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain

import attrs

from vyre_py.errors import Span, printable
from vyre_py.gate.findings import Findings, Halted, Refused, refuse
from vyre_py.gate.untyped import Untyped
from vyre_py.ir import typed as t
from vyre_py.ir.limits import MAX_EXPRESSION_DEPTH
from vyre_py.ir.nodes import NAME, RESERVED
from vyre_py.ir.types import VALUE_TYPES, ValueType

Symbol = t.Variable | t.Storage | t.Function | ValueType | Untyped | t.Constant | t.Vector


@attrs.define(eq=False)
class Deferred:
    """A top-level name, resolved at its first use, so that items may come in any order."""

    resolve: Callable[[], Symbol]
    running: bool = False


class Scope:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._top: dict[str, Symbol | Deferred | None] = {}
        """None is a name whose declaration was refused."""
        self._local: dict[str, Symbol | None] = {}
        self._spans: dict[str, Span | None] = {}
        self._blocks: list[list[str]] = []
        self._resolving = 0

    def names(self) -> Iterator[str]:
        return chain(self._local, self._top)

    def open(self) -> None:
        self._blocks.append([])

    def close(self) -> None:
        for name in self._blocks.pop():
            self._local.pop(name, None)

    def check_new(self, name: str, span: Span | None) -> bool:
        """Reports a name that cannot be declared here."""
        if name in RESERVED or not NAME.fullmatch(name):
            fix = "use ASCII letters, digits and _, and no keyword or type name"
            self._findings.add("bad-name", f"`{printable(name)}` cannot be a name", fix, span)
        elif name in self._local or name in self._top:
            first = self._spans[name]
            message = f"`{name}` is already declared" + (f" on line {first.line}" if first else "")
            self._findings.add("duplicate-name", message, "rename one, or assign to a `var`", span)
        else:
            return True
        return False

    def declare(self, name: str, symbol: Symbol | None, span: Span | None) -> None:
        if self.check_new(name, span):
            self._local[name] = symbol
            self._spans[name] = span
            self._blocks[-1].append(name)

    def declare_top(self, name: str, resolve: Callable[[], Symbol], span: Span | None) -> None:
        if self.check_new(name, span):
            self._top[name] = Deferred(resolve)
            self._spans[name] = span

    def find(self, name: str, span: Span | None) -> Symbol | None:
        """What the program or the type table means by `name`, or None if neither has it."""
        symbol: Symbol | Deferred | None
        if name in self._local:
            symbol = self._local[name]
        elif name in self._top:
            symbol = self._top[name]
        else:
            return VALUE_TYPES.get(name)
        if isinstance(symbol, Deferred):
            symbol = self._resolve(name, symbol, span)
        if symbol is None:
            raise Refused
        return symbol

    def _resolve(self, name: str, deferred: Deferred, span: Span | None) -> Symbol | None:
        if deferred.running:
            raise refuse("recursion", f"`{name}` is defined by itself", "break the circle", span)
        if self._resolving >= MAX_EXPRESSION_DEPTH:
            message = f"more than {MAX_EXPRESSION_DEPTH:,} definitions each wait for the next"
            raise Halted(message, "declare each before it is used", span)
        deferred.running = True
        self._resolving += 1
        local, self._local = self._local, {}
        symbol = self._findings.attempt(deferred.resolve)
        self._local = local
        self._resolving -= 1
        self._top[name] = symbol
        return symbol


def describe(symbol: object) -> str:
    if isinstance(symbol, t.Reference):
        return f"the {'buffer' if symbol.type.shape is None else 'array'} `{symbol.storage.name}`"
    if isinstance(symbol, t.Function):
        return f"the function `{symbol.name}`"
    return f"the type {symbol}" if isinstance(symbol, ValueType) else "a value"
