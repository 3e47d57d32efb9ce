"""Tells the numbers that are Python's own from those whose type was written."""

from __future__ import annotations

import math
import operator
from collections import ChainMap
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from vyre_py.ir import nodes as n
from vyre_py.ir.ops import AXIS_BUILTINS, NAMED_OPS, PLAIN_BUILTINS
from vyre_py.ir.types import I64, U64
from vyre_py.pyfront.checker import Checker

_KEEP_ORIGIN = {name for name, op in NAMED_OPS.items() if op.group == "number"}
_LARGEST_SIZE = 1 << 42
"""No id or length reaches it."""
SMALL = 31
"""What is lost while ids, lengths and loop variables are no greater is refused."""
_BOUNDS: dict[str, Callable[[float, float], float]] = {
    **dict.fromkeys("+|^", operator.add),
    **dict.fromkeys("%&", min),
    **dict.fromkeys(("/", ">>"), lambda left, _: left),
    "*": operator.mul,
    "<<": lambda left, count: left * 2**count if count < 64 else math.inf,
}


class Origin(IntEnum):
    """The result of an operation has the greatest of its operands'."""

    PLAIN = 0
    """From literals, captured numbers and lengths. An integer is an `i64` if it can be negative."""
    ID = 1
    """The same, with an id among them."""
    UNCLEAR = 2
    """Too large for an `i64`, or a variable that is given both plain and typed values."""
    TYPED = 3


class Facts(NamedTuple):
    origin: Origin = Origin.TYPED
    largest: float = math.inf
    """An upper bound, if it is a plain `u64`."""
    instance: Any = None
    """The object, or one like it, if in Python this is of a subclass of `int` or `float`."""
    reach: float = 0
    """How far `SMALL` inputs take it. Past `i64.MAX`, an `i64` has lost its sign; infinite, more bits."""


TYPED = Facts()
_ID = Facts(Origin.ID, _LARGEST_SIZE, reach=SMALL)


def plain_facts(value: Any) -> Facts:
    return Facts(Origin.PLAIN, instance=None if type(value) in (bool, int, float) else value)


class Origins:
    """The facts of one function's expressions."""

    def __init__(self, checker: Checker, constants: dict[str, Facts], operators: set[str]) -> None:
        self.names = ChainMap(dict.fromkeys(PLAIN_BUILTINS, _ID), constants)
        """By the program's spelling."""
        self._checker = checker
        self._operators = operators
        # Equal nodes may differ in origin. Holding each keeps its identity its own.
        self._found: dict[int, tuple[n.Expr, Facts]] = {}

    def mark(self, node: n.Expr, facts: Facts) -> n.Expr:
        if facts.origin is Origin.PLAIN:
            known = self._checker.known(node)
            if isinstance(known.constant, int):
                is_huge = known.untyped and known.constant > I64.max
                facts = Facts(Origin.UNCLEAR if is_huge else Origin.PLAIN, known.constant, facts.instance)
        self._found[id(node)] = node, facts
        return node

    def of(self, node: n.Expr) -> Facts:
        if id(node) not in self._found:
            self.mark(node, self._derived(node))
        return self._found[id(node)][1]

    def of_entries(self, array: n.Expr) -> Facts:
        return self.names.get(_root(array), TYPED)

    def _derived(self, node: n.Expr) -> Facts:
        match node:
            case n.Literal(suffix=None) | n.Call("len") | n.Index(n.Member(_, "shape")):
                return Facts(Origin.PLAIN, _LARGEST_SIZE, reach=SMALL)
            case n.Name() | n.Index() if not self._is_row(node):
                return self.of_entries(node)
            case n.Member(owner) if owner in AXIS_BUILTINS:
                return _ID
            case n.Unary(_, operand):
                return Facts(self.of(operand).origin, reach=self.of(operand).reach)
            case n.Binary(symbol, left, right):
                a, b = self.of(left), self.of(right)
                largest = _BOUNDS.get(symbol, lambda *_: math.inf)(_capped(a.largest), _capped(b.largest))
                origin = a.origin if symbol in ("<<", ">>") else max(a.origin, b.origin)
                return Facts(origin, largest, reach=self._reach(node))
            case n.Call("select", (_, *args)) | n.Call("min" | "max", (*args,)) if args:
                return self.choice(args)
            case n.Call(name, args) if args and (name in _KEEP_ORIGIN or name in self._operators):
                return Facts(self.choice(list(args)).origin)
        return TYPED

    def _reach(self, node: n.Binary) -> float:
        a, b = self.of(node.left).reach, self.of(node.right).reach
        if node.symbol in ("*", "<<") and bool(a) != bool(b):
            constant = self._checker.known(node.right if a else node.left).constant or 0
            factor = abs(constant) if node.symbol == "*" else 2 ** min(constant, 64) * bool(a)
            return min(factor, U64.max) * (a or b) if factor else 0
        if node.symbol == ">>" and a > I64.max and self._checker.known(node.left).type is I64:
            return math.inf
        return max(a, b) if node.symbol in ("+", "-", "|", "^") else 0

    def _is_row(self, node: n.Expr) -> bool:
        return _root(node) in self.names and self._checker.memory(node) is not None

    def choice(self, nodes: list[n.Expr]) -> Facts:
        origins, bounds, instances, reaches = zip(*map(self.of, nodes), strict=True)
        instance = next((each for each in instances if each is not None), None)
        return Facts(
            max(origins), max(bounds), None if max(origins) is Origin.TYPED else instance, max(reaches)
        )


def _capped(bound: float) -> float:
    return bound if bound == math.inf else min(abs(bound), U64.max)


def _root(node: n.Expr) -> str:
    while isinstance(node, n.Index):
        node = node.base
    return node.name if isinstance(node, n.Name) else ""
