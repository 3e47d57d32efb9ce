"""What is known of an integer before it is computed: its range, and a power of two that divides it.

These facts remove bounds and alignment checks before they are written, which keeps the IR small and lets
a short LLVM pipeline do.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

from vyre_py.gate.targets import MAX_GRID
from vyre_py.ir.intrinsics import WARPGROUP
from vyre_py.ir.numbers import round_up, wrap
from vyre_py.ir.signature import Signature
from vyre_py.ir.types import ValueType

_DIVIDES_ZERO = 1 << 64


class Facts(NamedTuple):
    low: int
    high: int
    multiple: int = 1

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high


def power_of_two_in(value: int) -> int:
    return value & -value or _DIVIDES_ZERO


def exactly(value: int) -> Facts:
    return Facts(value, value, power_of_two_in(value))


@cache
def anything(type: ValueType) -> Facts:
    return Facts(type.min, type.max)


def id_range(signature: Signature, name: str, axis: int) -> Facts:
    """Of a thread's id, or of a size of its launch."""
    threads, groups, last = signature.workgroup[axis], MAX_GRID[axis], signature.threads - 1
    low, high = {
        "global_id": (0, groups * threads - 1),
        "local_id": (0, threads - 1),
        "workgroup_id": (0, groups - 1),
        "num_workgroups": (1, groups),
        "workgroup_size": (threads, threads),
        "thread_index": (0, last),
        "lane_id": (0, signature.subgroup_size - 1),
        "subgroup_id": (0, last // signature.subgroup_size),
        "warpgroup_id": (0, last // WARPGROUP),
        "cluster_rank": (0, signature.cluster - 1),
    }[name]
    return Facts(low, high)


def either(*choices: Facts) -> Facts:
    lows, highs, multiples = zip(*choices, strict=True)
    return Facts(min(lows), max(highs), min(multiples))


@lru_cache(maxsize=4096)
def wrapped(type: ValueType, facts: Facts) -> Facts:
    """The facts of an exact result once it is cut to the bits of `type`."""
    if facts.low == facts.high:
        return exactly(wrap(type, facts.low))
    low, high = facts[:2] if facts.within(type.min, type.max) else (type.min, type.max)
    multiple = min(facts.multiple, _DIVIDES_ZERO)
    return Facts(round_up(low, multiple), high - high % multiple, multiple)


def _corners(function: Callable[[int, int], int], a: Facts, b: Facts, multiple: int) -> Facts:
    values = [function(x, y) for x in a[:2] for y in b[:2]]
    return Facts(min(values), max(values), multiple)


def _and(a: Facts, b: Facts) -> Facts | None:
    if a.low == a.high and b.low == b.high:
        return exactly(a.low & b.low)
    bounds = [side.high for side in (a, b) if side.low >= 0]
    return Facts(0, min(bounds), max(a.multiple, b.multiple)) if bounds else None


def _merge_bits(function: Callable[[int, int], int], a: Facts, b: Facts) -> Facts | None:
    if a.low == a.high and b.low == b.high:
        return exactly(function(a.low, b.low))
    if a.low < 0 or b.low < 0:
        return None
    all_ones = (1 << max(a.high, b.high).bit_length()) - 1
    return Facts(0, min(all_ones, a.high + b.high), min(a.multiple, b.multiple))


def _quotient(a: Facts, b: Facts) -> Facts | None:
    if a.low < 0 or b.low < 1:
        return None
    divides = b.low == b.high == b.multiple
    return Facts(a.low // b.high, a.high // b.low, max(1, a.multiple // b.low) if divides else 1)


def _remainder(a: Facts, b: Facts) -> Facts | None:
    if a.low < 0 or b.low < 1:
        return None
    if b.low == b.high and a.multiple % b.low == 0:
        return exactly(0)
    if b.low == b.high and a.low // b.low == a.high // b.low:
        return Facts(a.low % b.low, a.high % b.low, min(a.multiple, b.multiple))
    return Facts(0, min(a.high, b.high - 1), min(a.multiple, b.multiple))


EXACT_RESULT: dict[str, Callable[[Facts, Facts], Facts | None]] = {
    "add": lambda a, b: Facts(a.low + b.low, a.high + b.high, min(a.multiple, b.multiple)),
    "sub": lambda a, b: Facts(a.low - b.high, a.high - b.low, min(a.multiple, b.multiple)),
    "mul": lambda a, b: _corners(int.__mul__, a, b, a.multiple * b.multiple),
    "div": _quotient,
    "rem": _remainder,
    "and": _and,
    "or": lambda a, b: _merge_bits(int.__or__, a, b),
    "xor": lambda a, b: _merge_bits(int.__xor__, a, b),
    "shl": lambda a, b: _corners(int.__lshift__, a, b, a.multiple << b.low),
    "shr": lambda a, b: _corners(int.__rshift__, a, b, max(1, a.multiple >> b.high)),
    "min": lambda a, b: _corners(min, a, b, min(a.multiple, b.multiple)),
    "max": lambda a, b: _corners(max, a, b, min(a.multiple, b.multiple)),
}
"""The facts of a result before it wraps, or None. A shift's count must already be less than the width."""


def decide(comparison: str, a: Facts, b: Facts) -> bool | None:
    """The result of a comparison, if the facts settle it."""
    if comparison in ("gt", "ge"):
        a, b = b, a
    if comparison in ("lt", "gt"):
        return True if a.high < b.low else False if a.low >= b.high else None
    if comparison in ("le", "ge"):
        return True if a.high <= b.low else False if a.low > b.high else None
    if a.high < b.low or b.high < a.low:
        return comparison == "ne"
    return comparison == "eq" if a.low == a.high == b.low == b.high else None
