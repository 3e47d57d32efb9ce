"""Constant folding, and the range of each scalar result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from vyre_py.ir.numbers import from_bits, to_bits, wrap
from vyre_py.ir.types import BOOL, ValueType
from vyre_py.mir import ranges
from vyre_py.mir.nodes import FALSE, TRUE, Instruction, Value, constant
from vyre_py.mir.ranges import Facts

Fold = Callable[[ValueType, Sequence[Value], Any], Value | Facts | None]
"""Given a result's type, the arguments and the data: a value that is the result, its facts, or nothing."""

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MAY_WRAP = ("add", "sub", "mul", "shl")
_IDENTITIES = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "shr": 0, "mul": 1, "div": 1}
_COMMUTING = ("add", "or", "xor", "mul", "and")


@lru_cache(maxsize=4096)  # Unrolled code asks about the same few ranges again and again.
def _outcome(name: str, type: ValueType, a: Facts, b: Facts, known: int | None) -> tuple[Facts | None, bool]:
    """The facts of a result, and whether it never wraps. `known` is the second operand, if it is constant."""
    if name in ("shl", "shr") and not b.within(0, type.bits - 1):
        b = Facts(0, type.bits - 1) if known is None else ranges.exactly(known % type.bits)
    exact = ranges.EXACT_RESULT[name](a, b)
    return (ranges.wrapped(type, exact), exact.within(type.min, type.max)) if exact else (None, False)


def never_wraps(instruction: Instruction) -> bool:
    """Whether it is a sum, difference, product or left shift of integers whose exact result fits its type."""
    type = instruction.result.type
    if instruction.op not in _MAY_WRAP or not type.is_integer:
        return False
    a, b = instruction.args
    return _outcome(instruction.op, type, a.facts, b.facts, b.known)[1]


def _binary(name: str, type: ValueType, args: Sequence[Value], _: None) -> Value | Facts | None:
    if type.kind == "float":
        return None
    a, b = args
    if a.known is not None and name in _COMMUTING:
        a, b = b, a
    if b.known is not None:
        if b.known == _IDENTITIES.get(name, 1 if (name, type) == ("and", BOOL) else None):
            return a
        if b is TRUE and name == "or":
            return TRUE
    return _outcome(name, type, a.facts, b.facts, b.known)[0]


def _compare(name: str, _: ValueType, args: Sequence[Value], __: None) -> Value | None:
    a, b = args
    decided = None if a.type.is_float else ranges.decide(name, a.facts, b.facts)
    return None if decided is None else TRUE if decided else FALSE


def _unary(name: str, first: int, type: ValueType, args: Sequence[Value], _: None) -> Value | Facts | None:
    """`first - x`, in a form that need not be emitted."""
    if twice := args[0].made_by(name):
        return twice.args[0]
    return _binary("sub", type, [constant(type, first), args[0]], None) if type.kind != "float" else None


def _convert(type: ValueType, args: Sequence[Value], _: None) -> Value | Facts | None:
    (value,) = args
    if value.type is type:
        return value
    if type.is_float or value.type.is_float:
        return None
    if type is BOOL:
        return _compare("ne", type, [value, constant(value.type, 0)], None)
    return ranges.wrapped(type, value.facts)


def _bitcast(type: ValueType, args: Sequence[Value], _: None) -> Value | None:
    (value,) = args
    if value.type is type:
        return value
    if (twice := value.made_by("bitcast")) and twice.args[0].type is type:
        return twice.args[0]
    # A NaN's bits would not survive as a Python float.
    if value.constant is not None and value.type.lanes == 1:
        result = from_bits(type, to_bits(value.type, value.constant))
        return constant(type, result) if result == result and value.constant == value.constant else None
    return None


def _select(type: ValueType, args: Sequence[Value], _: None) -> Value | Facts | None:
    condition, a, b = args
    if condition.known is not None or a is b:
        return b if condition.known == 0 else a
    return condition if a is TRUE and b is FALSE else ranges.either(a.facts, b.facts)


def _lane(type: ValueType, args: Sequence[Value], _: None) -> Value | None:
    vector, index = args
    if index.known is None or not 0 <= index.known < vector.type.lanes:
        return None
    if vector.constant is not None:
        return constant(type, vector.constant)
    return lanes.args[index.known] if (lanes := vector.made_by("vector")) else None


def _piece(type: ValueType, args: Sequence[Value], position: int) -> Value | Facts | None:
    (whole,) = args
    if (packed := whole.made_by("pack")) and packed.args[0].type is type:
        return packed.args[position]
    shifted = ranges.EXACT_RESULT["shr"](whole.facts, ranges.exactly(position * type.bits))
    return shifted and ranges.wrapped(type, shifted)


def _pack(type: ValueType, pieces: Sequence[Value], _: None) -> Value | Facts | None:
    sources = [piece.made_by("piece") for piece in pieces]
    origins = [source and (source.args[0], source.data) for source in sources]
    if (
        origins[0]
        and origins[0][0].type is type
        and origins == [(origins[0][0], k) for k in range(len(pieces))]
    ):
        return origins[0][0]
    shifted = [[bound << k * piece.type.bits for bound in piece.facts] for k, piece in enumerate(pieces)]
    lows, highs, multiples = zip(*shifted, strict=True)
    return ranges.wrapped(type, Facts(sum(lows), sum(highs), min(multiples)))


def _mul_hi(type: ValueType, args: Sequence[Value], _: None) -> Facts | None:
    a, b = (arg.facts for arg in args)
    return None if type.is_signed else Facts(a.low * b.low >> type.bits, a.high * b.high >> type.bits)


def _clamp(type: ValueType, args: Sequence[Value], _: None) -> Facts | None:
    raised = ranges.EXACT_RESULT["max"](args[0].facts, args[1].facts)
    return None if type.is_float or not raised else ranges.EXACT_RESULT["min"](raised, args[2].facts)


def _count_bits(type: ValueType, args: Sequence[Value], _: None) -> Facts:
    return Facts(0, type.bits)


FOLDS: dict[str, Fold] = {
    **{name: partial(_binary, name) for name in ranges.EXACT_RESULT},
    **{name: partial(_compare, name) for name in COMPARISONS},
    **dict.fromkeys(("popcount", "clz", "ctz"), _count_bits),
    "neg": partial(_unary, "neg", 0),
    "not": partial(_unary, "not", 1),
    "invert": lambda type, args, _: _unary("invert", wrap(type, -1), type, args, None),
    "assume": lambda type, args, facts: facts if args[0].known is None else args[0],
    "convert": _convert,
    "bitcast": _bitcast,
    "select": _select,
    "lane": _lane,
    "piece": _piece,
    "pack": _pack,
    "mul_hi": _mul_hi,
    "clamp": _clamp,
}
