"""Recognises a kernel whose threads are independent, and each write only their own element of a buffer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.gate.targets import MAX_GRID
from vyre_py.ir import typed as t
from vyre_py.ir.types import U64
from vyre_py.ir.widening import MOST_SMALL_THREADS
from vyre_py.mir.fold import never_wraps
from vyre_py.mir.nodes import FALSE, TRUE, Function, Instruction, Value, walk
from vyre_py.mir.opcodes import CONTROL, PURE
from vyre_py.mir.ranges import Facts
from vyre_py.mir.rewriter import Rewriter

_IDS = ("global_id", "local_id", "workgroup_id", "num_workgroups")
_INDEPENDENT = PURE | {*CONTROL, "load", "store", "zero"}
_FREE = frozenset({*CONTROL, "convert", "bitcast", "piece", "pack"})
_DIVISION_COST = 32


class Stream(NamedTuple):
    """A row that threads index by `global_id.x`. A flat buffer has no leading indices."""

    storage: t.Storage
    leading: tuple[Value, ...]


class Guard(NamedTuple):
    """A comparison such as `i < n`, past which threads write nothing."""

    comparison: Instruction
    inside: Value
    """Its result for the threads before that."""


@attrs.frozen
class Elementwise:
    function: Function
    """Its last parameters are `num_workgroups.x` and `global_id.x`, and it reads no id along x."""
    invariants: list[Instruction]
    """What is the same for all threads along x, and safe to do in any of them."""
    accesses: dict[Instruction, Stream]
    gathered: set[t.Storage]
    """The `in` buffers that are read at other indices."""
    guards: list[Guard]
    cost: int
    """About how many operations a thread has, on all its paths together."""


def most_workgroups(kernel: CheckedKernel, is_small: bool) -> int:
    return MOST_SMALL_THREADS // kernel.signature.workgroup[0] if is_small else MAX_GRID[0]


def find_elementwise(function: Function, kernel: CheckedKernel, is_small: bool) -> Elementwise | None:
    """`function` is inlined, and its last parameter is `num_workgroups.x`."""
    if not all(map(_is_independent, walk(function.body))):
        return None
    function = _OneId(kernel.signature.workgroup[0], most_workgroups(kernel, is_small)).rewrite(function)
    thread, varying = function.parameters[-1], {function.parameters[-1]}
    invariants, accesses, gathered, guards = [], {}, set(), []
    for instruction in walk(function.body):
        varying.update(instruction.parameters)
        if _can_speculate(instruction) and varying.isdisjoint(instruction.args):
            invariants.append(instruction)
            continue
        varying.update(instruction.results)
        if instruction.op in ("load", "store"):
            (storage, indices), type = instruction.data.layout
            *leading, last = instruction.args[: len(indices)]
            if storage.space != "global":
                continue
            if _is_id(last, thread) and type.lanes == 1 and varying.isdisjoint(leading):
                accesses[instruction] = Stream(storage, tuple(leading))
            elif storage.type.access == "in":
                gathered.add(storage)
            else:
                return None
        elif instruction.op in ("lt", "le", "gt", "ge"):
            for side, (index, bound) in enumerate((instruction.args, instruction.args[::-1])):
                if _is_id(index, thread) and bound not in varying:
                    guards.append(Guard(instruction, (FALSE, TRUE)[(instruction.op[0] == "l") != side]))
    written = [stream.storage for stream in set(accesses.values()) if stream.storage.type.access != "in"]
    cost = _cost(function.body, set(invariants))
    # Two rows of one array may be the same row.
    if cost is None or len(set(written)) < len(written) or not _writes(function.body):
        return None
    guards = [guard for guard in guards if not _writes(_Outside(guard).rewrite(function).body)]
    return Elementwise(function, invariants, accesses, gathered, guards, cost)


def _is_independent(instruction: Instruction) -> bool:
    if instruction.op == "builtin":
        return instruction.data[0] in _IDS
    return instruction.op in _INDEPENDENT and not (
        instruction.op == "zero" and instruction.data.space == "shared"
    )


def _can_speculate(instruction: Instruction) -> bool:
    if instruction.op == "load":
        storage, guards = instruction.data.layout[0]
        return storage.space == "global" and storage.type.access == "in" and all(guards)
    return instruction.op in PURE and instruction.op != "assume"


def _is_id(value: Value, thread: Value) -> bool:
    if conversion := value.made_by("convert"):
        return conversion.args[0] is thread and _keeps_value(conversion)
    return value is thread


def _keeps_value(conversion: Instruction) -> bool:
    (given,), type = conversion.args, conversion.result.type
    return given.type.is_integer and type.is_integer and given.facts.within(type.min, type.max)


def _writes(body: Sequence[Instruction]) -> bool:
    return any(step.op == "store" and step.data.layout[0].storage.space == "global" for step in walk(body))


def _cost(body: Sequence[Instruction], invariants: set[Instruction]) -> int | None:
    """None if a loop writes a buffer, or runs for a length that is unknown."""
    total = 0
    for instruction in body:
        inner = _cost(instruction.body, invariants) if instruction.body else 0
        if inner is None or instruction.op == "loop":
            return None
        if instruction.op == "for":
            start, stop, step = (bound.known for bound in instruction.args[:3])
            if start is None or stop is None or not step or _writes(instruction.body or ()):
                return None
            inner = (inner + 1) * max(0, -((start - stop) // step))
        elif instruction.op in ("div", "rem", "sqrt") and instruction.args[-1].known is None:
            inner = _DIVISION_COST
        total += 0 if instruction in invariants else inner + (instruction.op not in _FREE)
    return total


class _OneId(Rewriter):
    """Takes `global_id.x` as a parameter, and finds it where a kernel works it out from the other ids."""

    def __init__(self, width: int, most_workgroups: int) -> None:
        super().__init__()
        self._width = width
        self._groups = self.new_value(U64, Facts(1, most_workgroups))
        self._thread = self.new_value(U64, Facts(0, most_workgroups * width - 1))
        self._terms: dict[Value, tuple[int, int]] = {self._thread: (width, 1)}
        """Of the values that are sums of multiples of `workgroup_id.x` and `local_id.x`."""

    def rewrite(self, function: Function) -> Function:
        own = [*(self.new_value(old.type, old.facts) for old in function.parameters[:-1]), self._groups]
        self.copy_function(function, own)
        return self.finish(function.name, [*own, self._thread], ())

    def copy_instruction(self, old: Instruction) -> None:
        if old.op == "builtin" and old.data[1] == 0:
            self.bind(old.results, [self._id(old.data[0])])
            return
        super().copy_instruction(old)
        for before, result in zip(old.results, self.values(old.results), strict=True):
            if result.source and (terms := self._sum_of_ids(result.source)):
                if terms == self._terms[self._thread]:
                    self.copies[before] = self.convert(self._thread, result.type)
                self._terms[self.copies[before]] = terms

    def _id(self, name: str) -> Value:
        if name in ("global_id", "num_workgroups"):
            return self._thread if name == "global_id" else self._groups
        value = self.op("rem" if name == "local_id" else "div", self._thread, self._width)
        self._terms.setdefault(value, (0, 1) if name == "local_id" else (1, 0))
        return value

    def _sum_of_ids(self, step: Instruction) -> tuple[int, int] | None:
        terms = [self._terms.get(arg) for arg in step.args]
        if step.op == "convert" and _keeps_value(step):
            return terms[0]
        if step.op not in ("add", "mul") or not never_wraps(step):
            return None
        (a, b), factor = terms, step.args[0].known or step.args[1].known
        if step.op == "add":
            return a and b and (a[0] + b[0], a[1] + b[1])
        scaled = a or b
        return (scaled[0] * factor, scaled[1] * factor) if scaled and factor else None


class _Outside(Rewriter):
    """What is left of a kernel for the threads that are past a guard."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def copy_instruction(self, old: Instruction) -> None:
        if old is self._guard.comparison:
            self.bind(old.results, [self.op("not", self._guard.inside)])
        else:
            super().copy_instruction(old)
