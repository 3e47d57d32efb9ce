"""What a builder hands out for an imported file."""

from __future__ import annotations

from typing import Any

from vyre_py.errors import nearest
from vyre_py.front.builder import calls
from vyre_py.front.builder.caller import UnknownName
from vyre_py.front.builder.trace import Trace
from vyre_py.front.builder.values import Type, Value, named
from vyre_py.ir import nodes as n


class Imported:
    """Its attributes are the file's functions, constants and types."""

    def __init__(self, trace: Trace, item: n.Import) -> None:
        assert item.file
        self._trace = trace
        self._item = item
        self._definitions = item.file.program.exports

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        trace, owner, item = self._trace, self._item.name, self._definitions.get(name)
        if item is None:
            near = nearest(name, self._definitions)
            fix = f"did you mean `{near}`?" if near else "import the file that declares it"
            raise UnknownName(f"{self._item.target} declares no `{name}`", fix)
        spelt = f"{owner}.{name}" if owner else name
        if isinstance(item, n.Function):
            return calls.Function(trace, spelt, {spelt: calls.callee_for(item, "effect")})
        if isinstance(item, n.TypeAlias):
            return Type(trace, spelt)
        span = trace.here()
        step = trace.leaf(named(spelt, span), span)
        step.is_constant, step.is_untyped = True, item.type is None
        step.rank = len(item.type.extents) if item.type else 0
        return Value(trace, step)

    def __dir__(self) -> list[str]:
        return list(self._definitions)
