"""The operations of a subgroup or a workgroup that every target builds from its shuffles and barriers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vyre_py.gate.kernels import shuffled_threads
from vyre_py.ir import typed as t
from vyre_py.ir.ops import WORKGROUP_TREES
from vyre_py.ir.types import U32, U64, MemoryType, ValueType
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.passes.bounds import KernelRewriter
from vyre_py.mir.passes.ids import read_id
from vyre_py.mir.views import ZERO, View

Shuffle = Callable[[Value, int], Value]
"""Gives the value that the lane at some distance has."""


def _distances(count: int) -> list[int]:
    """The powers of two below `count`."""
    return [1 << power for power in range((count - 1).bit_length())]


def butterfly(b: KernelRewriter, name: str, value: Value, shuffle_xor: Shuffle) -> Value:
    for distance in _distances(b.signature.subgroup_size)[::-1]:
        value = b.op(name, value, shuffle_xor(value, distance))
    return value


def scan(b: KernelRewriter, value: Value, shuffle_up: Shuffle) -> Value:
    for distance in _distances(b.signature.subgroup_size):
        total = b.op("add", value, shuffle_up(value, distance))
        value = b.select(b.op("ge", read_id(b, b.signature, "lane_id"), distance), total, value)
    return value


def source_lane(b: KernelRewriter, name: str, distance: Value) -> Value:
    """The lane that `shuffle_up` or `shuffle_down` names: past an edge, the subgroup's size or more."""
    width, own = b.signature.subgroup_size, read_id(b, b.signature, "lane_id")
    near = b.op("min", distance, width)
    near = b.convert(b.op("max", near, -width) if near.type.is_signed else near, own.type)
    return b.op("sub" if name == "shuffle_up" else "add", own, near)


def _staging(b: KernelRewriter, type: ValueType, *shape: int) -> View:
    """Shared memory that the gate has set aside. A barrier must follow the last read of it."""
    return b.memory.whole(t.Storage("staging", MemoryType(type, shape), "shared", None))


def broadcast(b: KernelRewriter, instruction: Instruction) -> Sequence[Value]:
    parts = instruction.args
    whole = _staging(b, parts[0].type, len(parts))
    elements = [b.memory.part(whole, constant(U64, k), guarded=False) for k in range(len(parts))]
    with b.when(b.op("eq", b.convert(read_id(b, b.signature, "thread_index"), U64), ZERO)):
        for element, part in zip(elements, parts, strict=True):
            b.memory.write(element, part)
    b.emit("barrier", data="workgroup")
    results = [b.memory.read(element, part) for element, part in zip(elements, parts, strict=True)]
    b.emit("barrier", data="workgroup")
    return results


class _Tree:
    """One lane of a workgroup's reduction or scan. Aligned blocks of 1, 2, 4, ... threads join in pairs.

    `total` is of the thread's own block, and `prefix` of that block up to the thread. What a shuffle can do
    and what needs shared memory does not change the order.
    """

    def __init__(self, b: KernelRewriter, name: str, value: Value) -> None:
        self._b, self._combine, self._is_scan = b, WORKGROUP_TREES[name], name == "workgroup_scan_add"
        self._width = shuffled_threads(b.signature.threads, b.signature.subgroup_size)
        self._groups = b.signature.threads // self._width
        self._thread = read_id(b, b.signature, "thread_index")
        self._group = b.op("div", self._thread, self._width)
        self._total = self._prefix = value

    @property
    def result(self) -> Value:
        return self._prefix if self._is_scan else self._total

    def _join(self, other: Value, position: Value, distance: int, below: Value | None = None) -> None:
        b = self._b
        is_upper = b.op("ne", b.op("and", position, distance), 0)
        self._prefix = b.select(is_upper, b.op("add", self._prefix, below or other), self._prefix)
        self._total = b.op(self._combine, self._total, other)

    def _read(self, slots: View, group: Value) -> Value:
        """Past the last group, it gives what changes nothing."""
        nothing = constant(self._total.type, -0.0 if self._total.type.is_float else 0)
        fill = nothing if self._combine == "add" else self._total
        return self._b.memory.read(self._b.memory.part(slots, group, guarded=True), fill)

    def within_groups(self) -> None:
        b = self._b
        if self._width > 1 and self._total.type.is_integer and not self._is_scan:
            self._total = b.op(f"subgroup_{self._combine}", self._total)  # Any order will do.
            return
        for distance in _distances(self._width):
            self._join(b.op("shuffle_xor", self._total, constant(U32, distance)), self._thread, distance)

    def publish(self, slots: View, groups: int = 1) -> None:
        """The first thread of each block of so many groups writes its total."""
        b = self._b
        with b.when(b.op("eq", b.op("and", self._thread, groups * self._width - 1), 0)):
            b.memory.write(b.memory.part(slots, self._group, guarded=False), self._total)

    def across_by_shuffles(self, slots: View) -> None:
        """Each subgroup reduces all the totals, placed so that lane 0 has its own."""
        b, distances = self._b, _distances(self._groups)
        lane = b.op("and", self._thread, (1 << len(distances)) - 1)
        self._total = self._read(slots, b.op("xor", lane, self._group))
        for distance in distances:
            other = b.op("shuffle_xor", self._total, constant(U32, distance))
            below = b.op("shuffle", self._total, constant(U32, distance)) if self._is_scan else None
            self._join(other, self._group, distance, below)

    def across_by_barriers(self) -> None:
        b, slots = self._b, _staging(self._b, self._total.type, self._groups)
        for distance in _distances(self._groups):
            self.publish(slots, distance)
            b.emit("barrier", data="workgroup")
            own = b.op("and", self._group, U32.max + 1 - distance)
            self._join(self._read(slots, b.op("xor", own, distance)), self._group, distance)
            b.emit("barrier", data="workgroup")


def reduce_or_scan(b: KernelRewriter, instruction: Instruction) -> Sequence[Value]:
    """Its arguments are the lanes of a vector, which share their barriers if they can."""
    trees = [_Tree(b, instruction.op, lane) for lane in instruction.args]
    width = shuffled_threads(b.signature.threads, b.signature.subgroup_size)
    groups = b.signature.threads // width
    for tree in trees:
        tree.within_groups()
    if groups > width:
        for tree in trees:
            tree.across_by_barriers()
        return [tree.result for tree in trees]
    if groups > 1:
        whole = _staging(b, instruction.args[0].type, len(trees), groups)
        rows = [b.memory.part(whole, constant(U64, k), guarded=False) for k in range(len(trees))]
        for tree, row in zip(trees, rows, strict=True):
            tree.publish(row)
        b.emit("barrier", data="workgroup")
        for tree, row in zip(trees, rows, strict=True):
            tree.across_by_shuffles(row)
    b.emit("barrier", data="workgroup")
    return [tree.result for tree in trees]
