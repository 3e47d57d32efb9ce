"""What the compiler concludes about integers holds of every value that they can have."""

import itertools
import operator

import pytest

from vyre_py.ir.types import I8, U8
from vyre_py.mir.ranges import EXACT_RESULT, Facts, decide, wrapped

MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "div": lambda a, b: int(a / b) if b else None,
    "rem": lambda a, b: a - b * int(a / b) if b else None,
    "min": min,
    "max": max,
}
ENDS = (-9, -4, -1, 0, 1, 2, 3, 4, 7, 8, 12)
RANGES = [
    Facts(low, high, multiple)
    for low, high in itertools.combinations_with_replacement(ENDS, 2)
    for multiple in (1, 2, 4)
    if low % multiple == high % multiple == 0
]


def values(facts):
    return range(facts.low, facts.high + 1, facts.multiple)


def holds(facts, value):
    return facts.low <= value <= facts.high and value % facts.multiple == 0


@pytest.mark.parametrize("name", EXACT_RESULT)
def test_a_result_has_its_facts(name):
    checked = 0
    for a, b in itertools.product(RANGES, repeat=2):
        if not (name in ("shl", "shr") and b.low < 0) and (facts := EXACT_RESULT[name](a, b)):
            results = {MEANINGS[name](x, y) for x in values(a) for y in values(b)}
            assert all(holds(facts, result) for result in results), (a, b, facts)
            checked += 1
    assert checked > 1000


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_a_comparison_is_decided_only_if_it_never_varies(name):
    for a, b in itertools.product(RANGES, repeat=2):
        if (decided := decide(name, a, b)) is not None:
            assert {getattr(operator, name)(x, y) for x in values(a) for y in values(b)} == {decided}, (a, b)


@pytest.mark.parametrize("type", [I8, U8])
def test_facts_survive_wrapping(type):
    for low, high, multiple in RANGES:
        for scale in (1, 16, 32, 256):
            exact = Facts(low * scale, high * scale, multiple * scale)
            facts = wrapped(type, exact)
            assert all(holds(facts, (value - type.min) % 256 + type.min) for value in values(exact)), exact
