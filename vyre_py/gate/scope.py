"""What names mean at a point in a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain

import attrs

from vyre_py.errors import Span, printable
from vyre_py.gate.findings import Findings, Halted, Refused, refuse
from vyre_py.gate.untyped import Untyped
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.limits import MAX_EXPRESSION_DEPTH
from vyre_py.ir.nodes import NAME, RESERVED
from vyre_py.ir.types import VALUE_TYPES, ValueType


@attrs.define(eq=False)
class Generic:
    """A function with compile-time parameters. It is checked once for each set of them."""

    name: str
    node: n.Function
    instance: Callable[[Bindings, Span | None], t.Function]


@attrs.frozen
class BuiltinFunction:
    """A builtin that is passed as an `fn`."""

    name: str


@attrs.define(eq=False)
class Namespace:
    """An imported file."""

    target: str
    scope: Scope


Callee = t.Function | Generic | BuiltinFunction
_Memory = t.Storage | t.Reference | t.Length
"""A buffer or an array, a view of a row, or a named extent."""
Symbol = (
    t.Variable
    | _Memory
    | Callee
    | ValueType
    | Untyped
    | t.Constant
    | t.Vector
    | t.Struct
    | n.Text
    | Namespace
)
Bindings = dict[str, Symbol]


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
        self.imported: list[Namespace] = []
        """The files that are imported without `as`. The scope's own names hide theirs."""
        self._named: dict[str, Namespace] = {}
        self._exported: dict[str, None] = {}
        self._borrowed: dict[str, Symbol | None] = {}

    def names(self) -> Iterator[str]:
        return chain(self._local, self._top, *(file.scope._exported for file in self.imported))

    def qualified(self, name: str) -> str | None:
        """Such as `a.f`, if the file imported as `a` has an `f`."""
        return next((f"{a}.{name}" for a, file in self._named.items() if name in file.scope._exported), None)

    @contextmanager
    def at_top(self, bindings: Bindings | None = None) -> Iterator[None]:
        """Sets aside the variables of the function that is being checked."""
        local, self._local = self._local, dict(bindings or {})
        try:
            yield
        finally:
            self._local = local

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
            if not name.startswith("_"):
                self._exported[name] = None

    def declare_import(self, name: str | None, file: Namespace, span: Span | None) -> None:
        if name is None:
            if all(file.scope is not other.scope for other in self.imported):
                self.imported.append(file)
        elif self.check_new(name, span):
            self._top[name] = self._named[name] = file
            self._spans[name] = span

    def home(self, name: str, span: Span | None) -> tuple[Scope, str] | None:
        """The scope that declares a top-level name, and what it is called there."""
        if name in self._top:
            return self, name
        owner, dot, member = name.partition(".")
        if dot:
            file = self._named.get(owner)
            return (_exporter(file, member, self._findings, span), member) if file else None
        files = [file for file in self.imported if name in file.scope._exported]
        if len(files) > 1:
            message = f"`{name}` is in both {printable(files[0].target)} and {printable(files[1].target)}"
            raise refuse("duplicate-name", message, f"import one `as f`, and write f.{name}", span)
        return (files[0].scope, name) if files else None

    def find(self, name: str, span: Span | None) -> Symbol | None:
        """What the program or the type table means by `name`, or None if neither has it."""
        symbol: Symbol | Deferred | None
        if name in self._local:
            symbol = self._local[name]
        elif name in self._top:
            symbol = self._top[name]
        elif name in self._borrowed:
            return self._borrowed[name]
        elif (self.imported or "." in name) and (home := self.home(name, span)):
            with home[0].at_top():
                self._borrowed[name] = symbol = home[0].find(home[1], span)
            return symbol
        else:
            return VALUE_TYPES.get(name)
        if isinstance(symbol, Deferred):
            symbol = self._resolve(name, symbol, span)
        if symbol is None:
            raise Refused
        return symbol

    def resolved(self, name: str) -> Symbol | None:
        """What a top-level name of its own means, if anything has needed it."""
        symbol = self._top[name]
        return None if isinstance(symbol, Deferred) else symbol

    def _resolve(self, name: str, deferred: Deferred, span: Span | None) -> Symbol | None:
        if deferred.running:
            raise refuse("recursion", f"`{name}` is defined by itself", "break the circle", span)
        if self._resolving >= MAX_EXPRESSION_DEPTH:
            message = f"more than {MAX_EXPRESSION_DEPTH:,} definitions each wait for the next"
            raise Halted(message, "declare each before it is used", span)
        deferred.running = True
        self._resolving += 1
        with self.at_top(), self._findings.within(""):
            symbol = self._findings.attempt(deferred.resolve)
        self._resolving -= 1
        self._top[name] = symbol
        return symbol


def _exporter(file: Namespace, name: str, findings: Findings, span: Span | None) -> Scope:
    if name in file.scope._exported:
        return file.scope
    if name in file.scope._named or any(name in each.scope._exported for each in file.scope.imported):
        message = f"{printable(file.target)} only imports `{name}`, and does not pass it on"
        fix = "import that file here too"
    elif name in file.scope._top:
        message, fix = (
            f"`{name}` is private to {printable(file.target)}",
            "use what that file declares without a `_`",
        )
    else:
        message = f"{printable(file.target)} declares no `{name}`"
        fix = findings.suggest(name, file.scope._exported, "import the file that declares it")
    raise refuse("unknown-name", message, fix, span)


def describe(symbol: object) -> str:
    if isinstance(symbol, t.Reference):
        is_flat = symbol.type.shape is None and not symbol.type.axes
        return f"the {'buffer' if is_flat else 'array'} `{symbol.storage.name}`"
    if isinstance(symbol, Callee):
        return f"the function `{symbol.name}`"
    return f"the type {symbol}" if isinstance(symbol, ValueType) else "a value"
