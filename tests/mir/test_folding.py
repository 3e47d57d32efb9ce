"""What the builder folds, and the range that it gives the rest, agree with Python's integers."""

import itertools
import operator

import pytest

from vyre_py.ir.types import BOOL, F32, I8, U8, U16
from vyre_py.mir.builder import Builder
from vyre_py.mir.fold import FOLDS, never_wraps
from vyre_py.mir.nodes import constant
from vyre_py.mir.ranges import Facts

RANGES = {
    BOOL: [(0, 0, 1), (1, 1, 1), (0, 1, 1)],
    U8: [(0, 0, 1), (1, 1, 1), (9, 9, 1), (0, 3, 1), (4, 8, 4), (7, 8, 1), (128, 129, 1), (252, 255, 1)],
    I8: [(0, 0, 1), (1, 1, 1), (-1, -1, 1), (-2, 2, 1), (4, 8, 4), (-128, -126, 2), (126, 127, 1)],
    U16: [(0x0102, 0x0102, 1), (0x100, 0x300, 0x100), (0xFE, 0x101, 1)],
}


def quotient(type, a, b):
    return int(a / b) if b else 0 if type.is_signed else 255


def plain(function):
    return lambda _, *args: function(*args)


# Each gives the exact result, before it wraps.
BINARY = {
    **{name: plain(getattr(operator, name)) for name in ("add", "sub", "mul", "xor")},
    **{name: plain(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": plain(operator.and_),
    "or": plain(operator.or_),
    "min": plain(min),
    "max": plain(max),
    "shl": lambda _, a, b: a << b % 8,
    "shr": lambda _, a, b: a >> b % 8,
    "div": quotient,
    "rem": lambda type, a, b: a - b * quotient(type, a, b) if b else 0,
    "mul_hi": lambda _, a, b: a * b >> 8,
}
UNARY = {
    "neg": plain(operator.neg),
    "invert": plain(operator.invert),
    "popcount": lambda _, a: (a % 256).bit_count(),
    "clz": lambda _, a: 8 - (a % 256).bit_length(),
    "ctz": lambda _, a: (a & -a).bit_length() - 1 if a else 8,
}
CASES = [
    *[(name, (t, t), None, meaning) for name, meaning in BINARY.items() for t in (U8, I8)],
    *[(name, (BOOL, BOOL), None, BINARY[name]) for name in ("and", "or", "xor", "eq", "ne")],
    *[(name, (t,), None, meaning) for name, meaning in UNARY.items() for t in (U8, I8)],
    *[("clamp", (t, t, t), None, lambda _, x, low, high: min(max(x, low), high)) for t in (U8, I8)],
    *[("select", (BOOL, t, t), t, lambda _, c, a, b: a if c else b) for t in (BOOL, U8)],
    *[
        ("convert", (source,), t, lambda t, a: bool(a) if t is BOOL else a)
        for source, t in itertools.permutations(RANGES, 2)
    ],
    ("not", (BOOL,), None, plain(operator.not_)),
    ("pack", (U8, U8), U16, lambda _, low, high: low + 256 * high),
]


def values(facts):
    return range(facts.low, facts.high + 1, facts.multiple)


def operands(b, types):
    """Every combination of ranges, with a constant for each that holds one value."""
    for ranges in itertools.product(*[RANGES[type] for type in types]):
        yield [
            constant(type, low) if low == high else b.new_value(type, Facts(low, high, multiple))
            for type, (low, high, multiple) in zip(types, ranges, strict=True)
        ]


def check(result, args, meaning):
    type, (low, high, multiple) = result.type, result.facts
    for given in itertools.product(*[values(arg.facts) for arg in args]):
        exact = meaning(type, *given)
        wrapped = (exact - type.min) % (type.max - type.min + 1) + type.min
        assert low <= wrapped <= high and wrapped % multiple == 0, (given, result.facts)
        if result in args:
            assert wrapped == given[args.index(result)], given
        elif result.source and never_wraps(result.source):
            assert wrapped == exact, given


@pytest.mark.parametrize(("name", "types", "type", "meaning"), CASES, ids=[f"{c[0]}{c[1]}" for c in CASES])
def test_an_operation(name, types, type, meaning):
    b = Builder()
    for args in operands(b, types):
        check(b.emit(name, args, (type,))[0] if type else b.op(name, *args), args, meaning)


def test_every_rule_is_tested():
    assert {case[0] for case in CASES} | {"piece", "assume", "bitcast", "lane"} == FOLDS.keys()


def piece(b, whole, position):
    return b.emit("piece", [whole], (U8,), position)[0]


@pytest.mark.parametrize("position", [0, 1])
def test_a_piece(position):
    b = Builder()
    for args in operands(b, [U16]):
        check(piece(b, *args, position), args, lambda _, whole: whole >> 8 * position)


def test_what_is_taken_apart_and_put_together_is_itself():
    b = Builder()
    word, other, low, high, number = (b.new_value(type) for type in (U16, U16, U8, U8, F32))
    assert b.emit("pack", [piece(b, word, 0), piece(b, word, 1)], (U16,))[0] is word
    assert b.emit("pack", [piece(b, word, 1), piece(b, word, 0)], (U16,))[0].made_by("pack")
    assert b.emit("pack", [piece(b, word, 0), piece(b, other, 1)], (U16,))[0].made_by("pack")
    assert piece(b, *b.emit("pack", [low, high], (U16,)), 1) is high
    assert b.emit("bitcast", b.emit("bitcast", [number], (F32.unsigned,)), (F32,))[0] is number
    pair = b.emit("vector", [low, high], (U8.with_lanes(2),))
    assert b.emit("lane", [*pair, constant(U8, 1)], (U8,))[0] is high


def test_an_assumption_gives_its_range():
    b = Builder()
    assert b.assume(b.new_value(U8), Facts(4, 12, 4)).facts == (4, 12, 4)


def test_floats_are_left_as_they_are():
    """-0.0 + 0.0 is not -0.0, and NaN is not itself."""
    b = Builder()
    x = b.new_value(F32)
    assert b.op("add", x, 0.0).made_by("add") and b.op("eq", x, x).made_by("eq")
    assert constant(F32, 0.0) is not constant(F32, -0.0)
