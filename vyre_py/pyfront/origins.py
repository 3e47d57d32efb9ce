"""Tells the numbers that are Python's own from those whose type was written."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, TypeVar

from vyre_py.ir import nodes as n
from vyre_py.ir.ops import AXIS_BUILTINS, NAMED_OPS, PLAIN_BUILTINS
from vyre_py.ir.types import I64

if TYPE_CHECKING:
    from vyre_py.pyfront.unit import Types, Unit

_Expr = TypeVar("_Expr", bound=n.Expr)
_KEEP_ORIGIN = {name for name, op in NAMED_OPS.items() if op.group == "number"}


class Origin(IntEnum):
    """The result of an operation has the greatest of its operands'."""

    PLAIN = 0
    """From literals, captured numbers and lengths. An integer is an `i64` if it can be negative."""
    ID = 1
    """The same, with an id among them."""
    UNCLEAR = 2
    """Too large for an `i64`, or a variable that is given both plain and typed values."""
    TYPED = 3


class Origins:
    """For the expressions of one function."""

    def __init__(self, unit: Unit, types: Types) -> None:
        self.names = dict.fromkeys(PLAIN_BUILTINS, Origin.ID)
        """By the program's spelling."""
        self._unit = unit
        self._types = types
        # Equal nodes may differ in origin. Holding each keeps its identity its own.
        self._found: dict[int, tuple[n.Expr, Origin]] = {}

    def mark(self, node: _Expr, origin: Origin) -> _Expr:
        self._found[id(node)] = node, origin
        return node

    def of(self, *nodes: n.Expr) -> Origin:
        for node in nodes:
            if id(node) not in self._found:
                origin = self._derived(node)
                self.mark(node, Origin.UNCLEAR if origin is Origin.PLAIN and self._is_huge(node) else origin)
        return max((self._found[id(node)][1] for node in nodes), default=Origin.TYPED)

    def _is_huge(self, node: n.Expr) -> bool:
        known = self._types.value(node)
        return known.untyped and isinstance(known.constant, int) and known.constant > I64.max

    def _derived(self, node: n.Expr) -> Origin:
        match node:
            case n.Literal(suffix=None) | n.Call("len"):
                return Origin.PLAIN
            case n.Name(name) if name in self.names:
                return self.names[name]
            case n.Name() | n.Index() if _root(node) in self._unit.plain_names:
                return Origin.TYPED if self._types.memory(node) else Origin.PLAIN
            case n.Member(owner) if owner in AXIS_BUILTINS:
                return Origin.ID
            case n.Unary(_, operand) | n.Binary("<<" | ">>", operand):
                return self.of(operand)
            case n.Binary(_, left, right):
                return self.of(left, right)
            case n.Call("select", args):
                return self.of(*args[1:])
            case n.Call(name, args) if name in _KEEP_ORIGIN or name in self._unit.operators:
                return self.of(*args)
        return Origin.TYPED


def _root(node: n.Expr) -> str | None:
    while isinstance(node, n.Index):
        node = node.base
    return node.name if isinstance(node, n.Name) else None
