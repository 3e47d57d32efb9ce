"""A gang's loads and stores as LLVM text. Each lane accesses one scalar for each value, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from vyre_py.mir.nodes import Instruction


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


def _runs(elements: Sequence[int]) -> tuple[int, Sequence[int]]:
    """Ascending positions as runs of neighbours that are equally long: their length and their starts."""
    for length in range(len(elements), 1, -1):
        starts, ends = elements[::length], elements[length - 1 :: length]
        if len(starts) == len(ends) and all(
            end - start < length for start, end in zip(starts, ends, strict=True)
        ):
            return length, starts
    return 1, elements


class Pattern(NamedTuple):
    """(address, values to store): every lane accesses memory at its own number of bytes from that address."""

    steps: tuple[int, ...]
    size: int

    def write(self, w: Any, access: Instruction) -> None:
        (address, *stored), loaded = access.args, access.results
        values = loaded or stored
        scalar, pointer = w.scalar_type(values[0]), w.assign(f"inttoptr {w.typed(address)} to ptr")

        def at(element: int) -> str:
            return f"ptr {w.assign(f'getelementptr i8, ptr {pointer}, i64 {element * self.size}')}, align 1"

        if values[0].type.lanes == 1:
            for k, value in enumerate(stored):
                w.do(f"store {w.typed(value)}, {at(k)}")
            w.names.update({value: w.assign(f"load {scalar}, {at(k)}") for k, value in enumerate(loaded)})
            return
        wanted = [[step // self.size + k for step in self.steps] for k in range(len(values))]
        elements = sorted({element for row in wanted for element in row})
        if loaded and elements[-1] - elements[0] < 2 * len(elements):
            # What lies between two elements of an array is in the array.
            elements = list(range(elements[0], elements[-1] + 1))
        length, starts = _runs(elements)
        if loaded:
            pieces = [w.assign(f"load <{length} x {scalar}>, {at(start)}") for start in starts]
            count, whole = _joined(w, scalar, length, pieces)
            for value, row in zip(loaded, wanted, strict=True):
                w.names[value] = _shuffle(w, scalar, count, whole, "poison", [elements.index(k) for k in row])
            return
        count, whole = _joined(w, scalar, len(self.steps), [w.name(value) for value in stored])
        sources = {element: k for k, element in enumerate([element for row in wanted for element in row])}
        for start in starts:
            piece = _shuffle(w, scalar, count, whole, "poison", [sources[start + k] for k in range(length)])
            w.do(f"store <{length} x {scalar}> {piece}, {at(start)}")


_LANE_BY_LANE = """
define internal {vector} {name}(<{width} x i64> %addresses, i32 %mask, {vector} %values, i64 %on)
    noinline nounwind {{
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
