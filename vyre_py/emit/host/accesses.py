"""A gang's loads and stores as LLVM text. Each lane accesses one scalar for each value, side by side."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from vyre_py.mir.nodes import Instruction, Value

_MOST_PIECES_IN_LINE = 4
"""An access in more is a call, so that LLVM works out its shuffles only once."""

_Pieces = tuple[int, Sequence[int]]
"""Their length, and where each starts."""


def _shuffle(w: Any, scalar: str, count: int, first: str, second: str, picked: Sequence[int]) -> str:
    type, order = f"<{count} x {scalar}>", ", ".join(f"i32 {k}" for k in picked)
    return str(w.assign(f"shufflevector {type} {first}, {type} {second}, <{len(picked)} x i32> <{order}>"))


def _joined(w: Any, scalar: str, count: int, vectors: list[str]) -> tuple[int, str]:
    """Some vectors of `count` scalars as one, and its length."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], "poison"], strict=False)
        vectors = [_shuffle(w, scalar, count, *pair, range(2 * count)) for pair in pairs]
        count *= 2
    return count, vectors[0]


def _runs(elements: Sequence[int]) -> _Pieces:
    """Ascending positions as runs of neighbours that are equally long."""
    for length in range(len(elements), 1, -1):
        starts, ends = elements[::length], elements[length - 1 :: length]
        if len(starts) == len(ends) and all(
            end - start < length for start, end in zip(starts, ends, strict=True)
        ):
            return length, starts
    return 1, elements


def _windows(elements: Sequence[int]) -> _Pieces:
    """Few pieces that cover the positions, and not much else. What lies between two is in their array."""
    span, choices = elements[-1] + 1 - elements[0], [_runs(elements)]
    for length in [length for length in (2, 4, 8, 16, 32) if length < span] + [span]:
        starts: list[int] = []
        for element in elements:
            if not starts or element >= starts[-1] + length:
                starts.append(min(element, elements[-1] + 1 - length))
        if length * len(starts) <= 2 * len(elements):
            choices.append((length, starts))
    return min(choices, key=lambda pieces: len(pieces[1]))


class Pattern(NamedTuple):
    """(address, values to store): each lane accesses memory so many bytes from that address."""

    steps: tuple[int, ...]
    displacement: int

    def write(self, w: Any, access: Instruction) -> None:
        (address, *stored), loaded = access.args, access.results
        values, pointer = loaded or stored, w.assign(f"inttoptr {w.typed(address)} to ptr")
        pointer, size = _moved(w, pointer, self.displacement), values[0].type.element.size
        if len(self.steps) == 1:
            for k, value in enumerate(values):
                place = f"ptr {_moved(w, pointer, k * size)}, align 1"
                if loaded:
                    w.names[value] = w.assign(f"load {w.type(value)}, {place}")
                else:
                    w.do(f"store {w.typed(value)}, {place}")
            return
        plan = _plan(self.steps, size, len(values), bool(loaded))
        if len(plan.starts) <= _MOST_PIECES_IN_LINE:
            plan.write(w, pointer, stored, loaded)
            return

        def definition(name: str) -> str:
            inner, given = w.subroutine(), [Value(1, value.type, value.facts) for value in stored]
            inner.names.update({value: inner.new_name() for value in given})
            plan.write(inner, "%memory", given, loaded)
            return str(inner.returning(loaded, f"{name}({_arguments(inner, '%memory', given)}) noinline"))

        routine = w.module.global_for((plan, values[0].type, bool(loaded)), definition)
        w.define_all(loaded, f"call {{}} {routine}({_arguments(w, pointer, stored)})")


def _arguments(w: Any, pointer: str, stored: Sequence[Value]) -> str:
    return ", ".join([f"ptr {pointer}", *map(w.typed, stored)])


def _moved(w: Any, pointer: str, distance: int) -> str:
    return w.assign(f"getelementptr i8, ptr {pointer}, i64 {distance}") if distance else pointer


class _Plan(NamedTuple):
    """Vectors of `length` scalars in memory, and where each value has its lanes among them."""

    length: int
    starts: tuple[int, ...]
    lanes: tuple[tuple[int, ...], ...]

    def write(self, w: Any, pointer: str, stored: Sequence[Value], loaded: Sequence[Value]) -> None:
        first, length = (loaded or stored)[0], self.length
        scalar = w.scalar_type(first)
        places = [f"ptr {_moved(w, pointer, k * first.type.element.size)}, align 1" for k in self.starts]
        if loaded:
            pieces = [w.assign(f"load <{length} x {scalar}>, {place}") for place in places]
            count, whole = _joined(w, scalar, length, pieces)
            for value, lanes in zip(loaded, self.lanes, strict=True):
                w.names[value] = _shuffle(w, scalar, count, whole, "poison", lanes)
            return
        count, whole = _joined(w, scalar, first.type.lanes, [w.name(value) for value in stored])
        sources = {position: k for k, position in enumerate(itertools.chain(*self.lanes))}
        for piece, place in enumerate(places):
            picked = [sources[piece * length + k] for k in range(length)]
            w.do(
                f"store <{length} x {scalar}> {_shuffle(w, scalar, count, whole, 'poison', picked)}, {place}"
            )


@lru_cache(maxsize=256)
def _plan(steps: tuple[int, ...], size: int, count: int, is_load: bool) -> _Plan:
    wanted = [[step // size + k for step in steps] for k in range(count)]
    length, starts = (_windows if is_load else _runs)(sorted({*itertools.chain(*wanted)}))
    positions = {start + k: piece * length + k for piece, start in enumerate(starts) for k in range(length)}
    return _Plan(length, tuple(starts), tuple(tuple(positions[element] for element in row) for row in wanted))


_LANE_BY_LANE = """
define internal {vector} {name}(<{width} x i64> %addresses, i32 %mask, {vector} %values, i64 %on)
    noinline cold nounwind {{
entry:
  %where = alloca <{width} x i64>
  %what = alloca {vector}
  store <{width} x i64> %addresses, ptr %where
  store {vector} %values, ptr %what
  br label %test
test:
  %left = phi i32 [%mask, %entry], [%rest, %move]
  %none = icmp eq i32 %left, 0
  br i1 %none, label %done, label %move
move:
  %lane = call i32 @llvm.cttz(i32 %left, i1 true)
  %slot = getelementptr i64, ptr %where, i32 %lane
  %base = load ptr, ptr %slot
  %memory = getelementptr i8, ptr %base, i64 %on
  %own = getelementptr {scalar}, ptr %what, i32 %lane
  %moved = load {scalar}, ptr {source}, align 1
  store {scalar} %moved, ptr {target}, align 1
  %less = sub i32 %left, 1
  %rest = and i32 %left, %less
  br label %test
done:
  %result = load {vector}, ptr %what
  ret {vector} %result
}}"""


class LaneByLane:
    """(addresses, mask, values): a scatter, or with results a gather, whose fills the values are."""

    @staticmethod
    def write(w: Any, access: Instruction) -> None:
        addresses, mask, *values = access.args
        vector, type = w.type(values[0]), values[0].type
        source, target = ("%memory", "%own") if access.results else ("%own", "%memory")
        fields = {"vector": vector, "scalar": w.scalar_type(values[0]), "source": source, "target": target}
        routine = w.module.global_for(
            (vector, source), lambda name: _LANE_BY_LANE.format(name=name, width=type.lanes, **fields)
        )
        for k, value in enumerate(values):
            moved = w.assign(
                f"call {vector} {routine}({w.typed(addresses, mask, value)}, i64 {k * type.element.size})"
            )
            if access.results:
                w.names[access.results[k]] = moved
