"""The operations of a subgroup or a workgroup that every target builds from its shuffles and barriers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vyre_py.ir import typed as t
from vyre_py.ir.types import U64, MemoryType
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.passes.bounds import KernelRewriter
from vyre_py.mir.passes.ids import read_id
from vyre_py.mir.views import ZERO

Shuffle = Callable[[Value, int], Value]
"""Gives the value that the lane at some distance has."""


def _distances(b: KernelRewriter) -> list[int]:
    return [1 << power for power in range(b.signature.subgroup_size.bit_length() - 1)]


def butterfly(b: KernelRewriter, name: str, value: Value, shuffle_xor: Shuffle) -> Value:
    for distance in _distances(b)[::-1]:
        value = b.op(name, value, shuffle_xor(value, distance))
    return value


def scan(b: KernelRewriter, value: Value, shuffle_up: Shuffle) -> Value:
    for distance in _distances(b):
        total = b.op("add", value, shuffle_up(value, distance))
        value = b.select(b.op("ge", read_id(b, b.signature, "lane_id"), distance), total, value)
    return value


def source_lane(b: KernelRewriter, name: str, distance: Value) -> Value:
    """The lane that `shuffle_up` or `shuffle_down` names: past an edge, the subgroup's size or more."""
    width, own = b.signature.subgroup_size, read_id(b, b.signature, "lane_id")
    near = b.op("min", distance, width)
    near = b.convert(b.op("max", near, -width) if near.type.is_signed else near, own.type)
    return b.op("sub" if name == "shuffle_up" else "add", own, near)


def broadcast(b: KernelRewriter, instruction: Instruction) -> Sequence[Value]:
    """Passes the parts of a value through shared memory, which the gate has set aside."""
    parts = instruction.args
    staging = t.Storage("broadcast", MemoryType(parts[0].type, (len(parts),)), "shared", None)
    whole = b.memory.whole(staging)
    elements = [b.memory.part(whole, constant(U64, k), guarded=False) for k in range(len(parts))]
    with b.when(b.op("eq", b.convert(read_id(b, b.signature, "thread_index"), U64), ZERO)):
        for element, part in zip(elements, parts, strict=True):
            b.memory.write(element, part)
    b.emit("barrier", data="workgroup")
    results = [b.memory.read(element, part) for element, part in zip(elements, parts, strict=True)]
    b.emit("barrier", data="workgroup")
    return results
