"""The values of one thread's function, in each form that a gang needs: as scalars, vectors and masks."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.emit.host.instructions import Llvm
from vyre_py.emit.host.shapes import Shapes
from vyre_py.ir.numbers import wrap
from vyre_py.ir.types import BOOL, I64, U32, U64, ValueType
from vyre_py.mir.builder import Builder
from vyre_py.mir.nodes import FALSE, TRUE, Instruction, Value, constant
from vyre_py.mir.variables import VariableBuilder

MASK = "mask"
"""The variable with a bit for each active lane."""
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def displaced(value: Value) -> tuple[Value, int]:
    """As a sum of another value and a constant."""
    total = value.made_by("add")
    return (total.args[0], wrap(I64, total.args[1].known)) if total and total.args[1].known else (value, 0)


def _constant_last(b: Builder, instruction: Instruction) -> Value | None:
    """So that addresses which differ by a constant share one register."""
    if instruction.result.type is not U64:
        return None
    x, y = sorted(instruction.args, key=lambda arg: arg.known is not None)
    (x_rest, x_fixed), (y_rest, y_fixed) = displaced(x), displaced(y)
    if instruction.op == "mul":
        if not x_fixed or y.known is None:
            return None
        return b.op("add", b.op("mul", x_rest, y), wrap(U64, x_fixed * y.known))
    if not x_fixed and not y_fixed:
        return None if x is instruction.args[0] else b.op("add", x, y)
    rest = x_rest if y.known else b.op("add", x_rest, y_rest)
    return b.op("add", rest, wrap(U64, x_fixed + (y.known or y_fixed)))


class Lanes(VariableBuilder):
    def __init__(self, shapes: Shapes, width: int) -> None:
        super().__init__()
        self.rules = dict.fromkeys(("add", "mul"), (_constant_last,))
        self.shapes, self.width = shapes, width
        self.all_lanes = constant(U32, (1 << width) - 1)
        self.copies: dict[Value, Value] = {}
        self.deferred: dict[Value, int] = {}
        """Conditions on values with shapes, by their size. Mostly two scalars decide them for all lanes."""
        self.declare(MASK, self.all_lanes)

    @property
    def mask(self) -> Value:
        return self.variables[MASK]

    def llvm(self, text: str, type: ValueType, *args: Value) -> Value:
        return self.emit("target_value", args, (type,), Llvm(text))[0]

    def scalar(self, old: Value) -> Value:
        return self.copies.get(old, old)

    def spread(self, first: Value, steps: Sequence[int]) -> Value:
        type = first.type.with_lanes(self.width)
        if first.constant is not None:
            vector = constant(type, first.constant)
        else:
            everywhere = (
                f"shufflevector {{type}} {{last}}, {{type}} poison, <{self.width} x i32> zeroinitializer"
            )
            vector = self.llvm("insertelement {type} poison, {0}, i32 0\n" + everywhere, type, first)
        if not any(steps):
            return vector
        return self.llvm(f"add {{0}}, <{', '.join(f'i{type.bits} {step}' for step in steps)}>", type, vector)

    def vector(self, old: Value) -> Value:
        if old in self.deferred and old.source:
            return self.op(old.source.op, *map(self.vector, old.source.args))
        return self.spread(self.scalar(old), shape.steps) if (shape := self.shapes[old]) else self.copies[old]

    def as_for(self, target: Value, old: Value) -> Value:
        return self.scalar(old) if self.shapes[target] else self.vector(old)

    def type_for(self, old: Value) -> ValueType:
        return old.type if self.shapes[old] else old.type.with_lanes(self.width)

    def active(self) -> Value:
        """The mask as a vector."""
        narrow = f"trunc {{0}} to i{self.width}\nbitcast i{self.width} {{last}} to {{type}}"
        return self.llvm(
            narrow if self.width < 32 else "bitcast {0} to {type}", BOOL.with_lanes(self.width), self.mask
        )

    def pack(self, truths: Value) -> Value:
        widen = f"\nzext i{self.width} {{last}} to i32" * (self.width < 32)
        return self.llvm(f"bitcast {{0}} to i{self.width}{widen}", U32, truths)

    def lanes_where(self, old: Value) -> Value:
        """The mask of the active lanes in which a condition holds."""
        always = self.surely(old, True)
        (lanes,) = self.either(
            TRUE if self.shapes.is_uniform(old) else self.op("or", always, self.surely(old, False)),
            (U32,),
            lambda: [self.select(always, self.all_lanes, constant(U32, 0))],
            lambda: [self.pack(self.vector(old))],
        )
        return self.op("and", self.mask, lanes)

    def surely(self, old: Value, truth: bool) -> Value:
        """A scalar that is true only if the condition is `truth` in every lane."""
        if self.shapes.is_uniform(old):
            return self.scalar(old) if truth else self.op("not", self.scalar(old))
        if old not in self.deferred or not old.source:
            return FALSE
        op, args = old.source.op, old.source.args
        if op == "not":
            return self.surely(args[0], not truth)
        if op in ("and", "or"):
            return self.op(
                "and" if (op == "and") == truth else "or", *[self.surely(arg, truth) for arg in args]
            )
        op = op if truth else _OPPOSITES[op]
        (x_low, x_high), (y_low, y_high) = map(self._range, args)
        if op == "ne":
            holds = self.op("or", self.op("lt", x_high, y_low), self.op("gt", x_low, y_high))
        else:
            holds = (
                FALSE if op == "eq" else self.op(op, *((x_high, y_low) if op[0] == "l" else (x_low, y_high)))
            )
        unwrapped = [
            self.op("le", *ends) for ends in ((x_low, x_high), (y_low, y_high)) if ends[0] is not ends[1]
        ]
        return self.all_of(holds, *unwrapped)

    def _range(self, old: Value) -> list[Value]:
        """The lanes with the least and the greatest step, which are out of order if any lane has wrapped."""
        shape = self.shapes[old]
        assert shape
        return [self.op("add", self.scalar(old), wrap(old.type, end(shape.steps))) for end in (min, max)]

    def first_active(self, old: Value) -> Value:
        if self.shapes.is_uniform(old):
            return self.scalar(old)
        return self.llvm("extractelement {0}, {1}", old.type, self.vector(old), self.op("ctz", self.mask))
