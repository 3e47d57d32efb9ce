"""Divergence analysis: how each value differs between the lanes of a gang, and where the lanes part ways."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from vyre_py.emit.host.instructions import Gang
from vyre_py.ir.types import U32, ValueType
from vyre_py.mir.nodes import Function, Instruction, Value
from vyre_py.mir.ranges import power_of_two_in

_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


class Shape(NamedTuple):
    """Lane k holds the first lane's value plus `steps[k]`, with wrapping. A value that has none is varying.

    In a gang of four, the thread's index has steps (0, 1, 2, 3), and its first lane is 0 modulo 4. So the
    lanes differ only in their two lowest bits: `index / 4` is uniform, and widening `index` keeps its steps.
    A shape holds for inactive lanes too.
    """

    steps: tuple[int, ...]
    modulus: int = 1
    residue: int = 0
    """Of the first lane, by the modulus, which is a power of two."""

    @property
    def is_uniform(self) -> bool:
        return not any(self.steps)

    def residues(self, modulus: int) -> list[int] | None:
        """Each lane's value by a power of two, if it is known and the lanes agree in all higher bits."""
        found = [self.residue % modulus + step for step in self.steps]
        return found if modulus <= self.modulus and min(found) >= 0 and max(found) < modulus else None


def _shape(type: ValueType, modulus: int, lanes: Sequence[int]) -> Shape:
    """From values that the lanes could have, given the first one's residue by `modulus`."""
    half = 1 << type.bits - 1
    # Lanes that agree in their higher bits then agree in their sign, and none has wrapped round.
    modulus = min(modulus, half)
    return Shape(
        tuple([(lane - lanes[0] + half) % (2 * half) - half for lane in lanes]), modulus, lanes[0] % modulus
    )


def _lanes(shape: Shape) -> list[int]:
    return [shape.residue + step for step in shape.steps]


@lru_cache(maxsize=4096)
def _constant(type: ValueType, value: int, width: int) -> Shape:
    return _shape(type, 1 << 64, [value] * width)


@lru_cache(maxsize=4096)
def _binary(op: str, x: Shape, y: Shape, type: ValueType, known: int | None) -> Shape | None:
    """For integers, not both uniform. `type` and `known` are the second one's."""
    modulus = min(x.modulus, y.modulus)
    if op in ("add", "sub"):
        return _shape(type, modulus, list(map(getattr(operator, op), _lanes(x), _lanes(y))))
    if op in ("mul", "shl") and known is not None:
        factor = known if op == "mul" else 1 << known
        return _shape(type, x.modulus * power_of_two_in(factor), [lane * factor for lane in _lanes(x)])
    if op == "and" and known is not None and 0 <= known < modulus:
        return _shape(type, 1 << 64, [lane & known for lane in _lanes(x)])
    low, others = x.residues(modulus), y.residues(modulus)
    if low and others and op in _BITWISE:
        return _shape(type, modulus, list(map(_BITWISE[op], low, others)))
    if low and others and op in ("lt", "ge") and not any(others):  # The higher bits alone decide.
        return Shape((0,) * len(low))
    if known is not None and (op == "shr" or (op in ("div", "rem") and not type.is_signed)):
        return _divided(op, type, x, 1 << known if op == "shr" else known)
    return None


def _divided(op: str, type: ValueType, x: Shape, divisor: int) -> Shape | None:
    """Exact if the divisor divides the modulus. Else the lanes must lie between two of its multiples."""
    common = math.gcd(x.modulus, divisor)
    if (low := x.residues(x.modulus)) and common == divisor:
        if op == "rem":
            return _shape(type, 1 << 64, [lane % divisor for lane in low])
        return _shape(type, x.modulus // divisor, [lane // divisor for lane in low])
    if low := x.residues(common):
        return _shape(type, common, low) if op == "rem" else Shape((0,) * len(low))
    return None


def _either(x: Shape | None, y: Shape | None) -> Shape | None:
    """What holds for a value that has one of two shapes, the same one in all lanes."""
    if x is None or y is None or x.steps != y.steps:
        return None
    modulus = min(x.modulus, y.modulus, power_of_two_in(x.residue - y.residue))
    return Shape(x.steps, modulus, x.residue % modulus)


class Shapes:
    """Assumes the best of each loop's parameters, and goes over the function until nothing changes."""

    def __init__(self, function: Function, width: int, varying: Sequence[Value] = ()) -> None:
        self._width = width
        self._uniform = Shape((0,) * width)
        self._shapes: dict[Value, Shape | None] = dict.fromkeys(varying)
        self.divergent: set[Instruction] = set()
        """Each `if` that only some lanes may enter, and each `block` that they may not leave together."""
        self.escapes: dict[Instruction, dict[Instruction, None]] = {}
        """For what has a body, the blocks outside it that an exit in it leaves."""
        self._has_changed = True
        while self._has_changed:
            self._has_changed = False
            self._visit(function.body, None)

    def __getitem__(self, value: Value) -> Shape | None:
        if value in self._shapes:
            return self._shapes[value]
        if not value.type.is_integer:
            return self._uniform
        if value.known is not None:
            return _constant(value.type, value.known, self._width)
        return self._uniform._replace(modulus=min(value.facts.multiple, 1 << value.type.bits - 1))

    def is_uniform(self, value: Value) -> bool:
        return (shape := self._shapes.get(value, self._uniform)) is not None and shape.is_uniform

    def _merge(
        self, targets: Sequence[Value], shape_of: Callable[[Value], Shape | None], args: Sequence[Value]
    ) -> None:
        for target, arg in zip(targets, args, strict=True):
            shape = shape_of(arg)
            if target in self._shapes:
                shape = _either(shape, self._shapes[target])
                self._has_changed |= shape != self._shapes[target]
            self._shapes[target] = shape

    def _diverge(self, instruction: Instruction) -> None:
        self._has_changed |= instruction not in self.divergent
        self.divergent.add(instruction)

    def _visit(self, body: Sequence[Instruction], loop: Instruction | None) -> dict[Instruction, None]:
        escapes: dict[Instruction, None] = {}
        for instruction in body:
            if instruction.op == "exit":
                block = instruction.data
                escapes[block] = None
                self._merge(
                    block.results,
                    (lambda _: None) if block in self.divergent else self.__getitem__,
                    instruction.args,
                )
            elif instruction.op == "next" and loop:
                self._merge(loop.parameters, self.__getitem__, instruction.args)
            elif instruction.body is not None:
                escapes |= self._visit_inside(instruction, instruction.body)
            else:
                self._compute(instruction)
        return escapes

    def _visit_inside(self, owner: Instruction, body: Sequence[Instruction]) -> dict[Instruction, None]:
        if owner.op == "loop":
            self._merge(owner.parameters, self.__getitem__, owner.args)
        elif owner.op == "if" and not self.is_uniform(owner.args[0]):
            self._diverge(owner)
        escapes = self.escapes[owner] = self._visit(body, owner)
        escapes.pop(owner, None)
        for block in escapes if owner in self.divergent else ():
            self._diverge(block)
        return escapes

    def _compute(self, instruction: Instruction) -> None:
        op, args, data = instruction.op, instruction.args, instruction.data
        if data is Gang.LANE:
            self._shapes[instruction.result] = _shape(U32, 1 << 64, range(self._width))
            return
        if data is Gang.FIRST or all(map(self.is_uniform, args)):
            return
        shape, given = None, [self[arg] for arg in args]
        if op == "assume":
            shape = given[0]
        elif op == "convert" and given[0] and args[0].type.is_integer and instruction.result.type.is_integer:
            type, x = instruction.result.type, given[0]
            if type.bits <= args[0].type.bits or x.residues(x.modulus):
                shape = _shape(type, x.modulus, _lanes(x))
        elif len(args) == 2 and given[0] and given[1] and args[0].type.is_integer and data is None:
            if op in ("mul", "and") and args[0].known is not None:
                shape = _binary(op, given[1], given[0], args[0].type, args[0].known)
            else:
                shape = _binary(op, given[0], given[1], args[1].type, args[1].known)
        self._shapes.update(dict.fromkeys(instruction.results, shape))
