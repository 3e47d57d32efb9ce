"""Drops the checks of an N-d array's indices that the enclosing loops and conditions have already made.

Ranges cannot do that, since an extent is no constant: `i + 1 < n` relates two values.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.mir.builder import Builder
from vyre_py.mir.nodes import Function, Instruction, Value
from vyre_py.mir.opcodes import Operands, Place
from vyre_py.mir.views import ZERO, extent_of

_MOST_KNOWN = 64
"""Each branch copies them."""
_NEGATED = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}

_Known = dict[tuple[Hashable, Hashable], int]
"""For the keys of two values, the least that the second exceeds the first by."""


class _Sum(NamedTuple):
    """`base + offset`, as whole numbers."""

    base: Value
    offset: int = 0


def _key(value: Value) -> Hashable:
    """An extent or an id may be read more than once."""
    source = value.source
    return (source.op, source.data) if source and source.op in ("extent", "builtin") else value


def _as_sum(value: Value) -> _Sum:
    """Equal to `value` modulo 2^64."""
    offset = 0
    while (source := value.source) and value.type.bits == 64:
        if source.op == "convert" and source.args[0].type.is_integer:
            value = source.args[0]
        elif source.op in ("add", "sub") and (step := source.args[1].known) is not None:
            value, offset = source.args[0], offset + (step if source.op == "add" else -step)
        else:
            break
    return _Sum(value, offset) if value.known is None else _Sum(ZERO, value.known + offset)


def _gap(known: _Known, a: _Sum, b: _Sum) -> int:
    """The least that `b - a` can be."""
    first, second = _key(a.base), _key(b.base)
    low = max(b.base.facts.low, known.get((ZERO, second), b.base.facts.low))
    high = min(a.base.facts.high, -known.get((first, ZERO), -a.base.facts.high))
    gap = 0 if first == second else max(low - high, known.get((first, second), low - high))
    return gap + b.offset - a.offset


def _exact(known: _Known, value: Value) -> _Sum:
    """Equal to `value`, which is taken apart only if that did not wrap."""
    parts, type = _as_sum(value), value.type
    fits = _gap(known, _Sum(ZERO, type.min), parts) >= 0 and _gap(known, parts, _Sum(ZERO, type.max)) >= 0
    return parts if fits else _Sum(value)


def _learn(known: _Known, a: _Sum, b: _Sum, gap: int) -> None:
    """That `b - a` is at least `gap`."""
    if len(known) < _MOST_KNOWN and gap > _gap(known, a, b):
        known[_key(a.base), _key(b.base)] = gap - b.offset + a.offset


def _compared(known: _Known, op: str, left: Value, right: Value) -> None:
    a, b = _exact(known, left), _exact(known, right)
    for low, high, strict, loose in ((a, b, "lt", "le"), (b, a, "gt", "ge")):
        if op == strict or (op == "ne" and _gap(known, low, high) == 0):
            _learn(known, low, high, 1)
        elif op in (loose, "eq"):
            _learn(known, low, high, 0)


def drop_known_checks(function: Function, kernel: CheckedKernel) -> Function:
    """Changes the guards of loads, stores and atomics in place."""
    if any(parameter.shape for parameter in kernel.signature.parameters):
        _Analysis(kernel).visit(function.body, {})
    return function


class _Analysis:
    def __init__(self, kernel: CheckedKernel) -> None:
        self._kernel = kernel
        self._scratch = Builder()
        self._exits: dict[Instruction, list[tuple[Instruction, _Known]]] = {}
        self._multiples: dict[Value, int] = {}
        """Of the variables of loops, which have no facts yet."""

    def visit(self, body: Sequence[Instruction], known: _Known) -> None:
        for instruction in body:
            if instruction.body is not None:
                self._visit_inside(instruction, instruction.body, known)
            elif instruction.op == "exit":
                self._exits.setdefault(instruction.data, []).append((instruction, dict(known)))
            elif instruction.op in ("load", "store") or instruction.op.startswith("atomic_"):
                instruction.data = self._with_fewer_guards(instruction, known)

    def _visit_inside(self, owner: Instruction, body: Sequence[Instruction], known: _Known) -> None:
        inside = dict(known)
        if owner.op == "if":
            self._assume(inside, owner.args[0], True)
            if body and body[-1].op in ("exit", "next"):
                self._assume(known, owner.args[0], False)
        elif owner.op == "for":
            (start, stop, step), variable = owner.args[:3], owner.parameters[0]
            self._multiples[variable] = min(start.facts.multiple, step.facts.multiple)
            _learn(inside, _Sum(ZERO), _Sum(variable), _gap(inside, _Sum(ZERO), _exact(inside, start)))
            _learn(inside, _Sum(variable), _exact(inside, stop), 1)
        self.visit(body, inside)

    def _assume(self, known: _Known, condition: Value, truth: bool) -> None:
        pending, seen = [(condition, truth)], set()
        while pending:
            value, holds = pending.pop()
            if value in seen or not (source := value.source):
                continue
            seen.add(value)
            if source.op == "not":
                pending.append((source.args[0], not holds))
            elif source.op == ("and" if holds else "or"):
                pending += [(side, holds) for side in source.args[::-1]]
            elif source.op == "block":
                # After `&&` and `||`, the result may show which exit was taken.
                given = [
                    (exit.args[source.results.index(value)], there) for exit, there in self._exits[source]
                ]
                if len(possible := [each for each in given if each[0].known != (not holds)]) == 1:
                    ((result, there),) = possible
                    known |= {pair: max(gap, known.get(pair, gap)) for pair, gap in there.items()}
                    pending.append((result, holds))
            elif source.op in _NEGATED and source.args[0].type.is_integer:
                _compared(known, source.op if holds else _NEGATED[source.op], *source.args)

    def _with_fewer_guards(self, access: Instruction, known: _Known) -> Operands:
        data: Operands = access.data
        place, *others = data.layout
        if not (isinstance(place, Place) and place.storage.type.axes):
            return data
        guards = []
        for axis, (guard, index) in enumerate(zip(place.guards, access.args, strict=False)):
            extent = extent_of(self._scratch, self._kernel, place.storage, axis)
            lanes = access.data.layout[1].lanes if others and axis == len(place.guards) - 1 else 1
            guards.append(guard and not self._is_inside(known, index, lanes, extent))
        return data._replace(layout=(place._replace(guards=tuple(guards)), *others))

    def _is_inside(self, known: _Known, index: Value, lanes: int, extent: Value) -> bool:
        at, multiple = _as_sum(index), self._multiples.get(index, index.facts.multiple)
        is_all_or_none = multiple % lanes == extent.facts.multiple % lanes == 0
        room = _gap(known, at, _as_sum(extent))
        return _gap(known, _Sum(ZERO), at) >= 0 and room >= (1 if is_all_or_none else lanes)
