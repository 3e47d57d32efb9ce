"""Asynchronous copies and subgroup-wide matrix fragments."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.emit.nvptx.collectives import meet_subgroup
from vyre_py.emit.nvptx.instructions import asm
from vyre_py.emit.nvptx.memory import pointer
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.ir.intrinsics import FRAGMENT
from vyre_py.ir.types import F32, U32
from vyre_py.mir.bits import part_types
from vyre_py.mir.fragments import Block, copy_now
from vyre_py.mir.nodes import FALSE, TRUE, Instruction, Value, constant
from vyre_py.mir.rewriter import Rules
from vyre_py.mir.views import operands_of

_ROW_BYTES = 16
"""What one lane addresses in `ldmatrix`: a row of an 8 x 8 matrix."""


def _async_copy(b: GpuRewriter, copy: Instruction) -> Sequence[Value]:
    to, origin = operands_of(copy)
    row, memory = b.memory.view(to, 1), b.memory
    type = row.element.with_lanes(copy.data.node.count)
    target, fits, _ = memory.plan_wide(row, to.indices[-1], type, to.place.guards[-1])
    source, is_inside, may_be_partial = memory.plan_wide(
        memory.view(origin, 1), origin.indices[-1], type, True
    )

    def start_copy() -> Sequence[Value]:
        read = b.select(TRUE if may_be_partial else is_inside, constant(U32, type.size), constant(U32, 0))
        # Only whole 16 bytes may bypass the L1 cache.
        text = f"cp.async.{'cg' if type.size == 16 else 'ca'}.shared.global [$0], [$1], {type.size}, $2;"
        pointers = pointer(b, target.storage, target.offset), pointer(b, source.storage, source.offset, False)
        return asm(b, text, *pointers, read)

    return b.either(
        b.all_of(fits, is_inside) if may_be_partial else fits, (), start_copy, lambda: copy_now(b, copy)
    )


def _prefetch(b: GpuRewriter, prefetch: Instruction) -> Sequence[Value]:
    element = b.memory.view(*operands_of(prefetch))
    with b.when(element.in_range):
        return asm(b, "prefetch.global.L2 [$0];", pointer(b, element.storage, element.offset))


def _is_regular(block: Block) -> Value:
    """Whether one instruction can move it."""
    b, array, col = block.b, block.array, block.indices[1]
    if array.element.bits != 16 or array.extents[1].facts.multiple * 2 < _ROW_BYTES:
        return FALSE
    axes = zip(block.indices, array.extents, strict=True) if block.guarded else ()
    inside = [b.memory.is_all_inside(index, FRAGMENT, extent) for index, extent in axes]
    return b.all_of(array.in_range, b.op("eq", b.op("and", col, 7), 0), *inside)


def _matrix_row(b: GpuRewriter, block: Block, transposed: bool) -> Value:
    """The address that this lane gives: lanes 8j to 8j + 7 name the rows of the matrix for word j."""
    within, second, third = block.lane_bits(0, 3, 1), block.lane_bits(3, 1, 8), block.lane_bits(4, 1, 8)
    down, across = (third, second) if transposed else (second, third)
    element = b.memory.part(*block.at(b.op("add", within, down), across, guarded=False), guarded=False)
    return pointer(b, element.storage, element.offset)


def _load_fragment(b: GpuRewriter, load: Instruction) -> Sequence[Value]:
    meet_subgroup(b)
    block, is_b, (transposed,) = (
        Block(b, *operands_of(load)),
        load.op.endswith("b"),
        load.data.node.transposed,
    )

    def at_once() -> Sequence[Value]:
        flip = ".trans" * (is_b != transposed)
        text = f"ldmatrix.sync.aligned.m8n8.x4{flip}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
        return asm(b, text, _matrix_row(b, block, transposed), types=[U32] * 4)

    return b.either(_is_regular(block), part_types(block.type), at_once, lambda: block.load(is_b, transposed))


def _store_fragment(b: GpuRewriter, store: Instruction) -> Sequence[Value]:
    meet_subgroup(b)
    reference, words = operands_of(store)
    block = Block(b, reference)

    def at_once() -> Sequence[Value]:
        text = "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};"
        return asm(b, text, _matrix_row(b, block, False), *words)

    return b.either(
        _is_regular(block) if b.target.sm >= 90 else FALSE, (), at_once, lambda: block.store(words)
    )


def _mma(b: GpuRewriter, mma: Instruction) -> Sequence[Value]:
    """One instruction for each half of the columns."""
    meet_subgroup(b)
    (left, right, sums), factor = operands_of(mma), mma.data.layout[0].element
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{factor}.{factor}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    halves = [
        asm(b, text, *left, *right[2 * k : 2 * k + 2], *sums[4 * k : 4 * k + 4], types=[F32] * 4)
        for k in (0, 1)
    ]
    return [*halves[0], *halves[1]]


RULES: Rules = {
    "async_copy": _async_copy,
    "prefetch": _prefetch,
    "async_commit": lambda b, _: asm(b, "cp.async.commit_group;"),
    "async_wait": lambda b, wait: asm(b, f"cp.async.wait_group {wait.data.node.count};"),
    "load_fragment_a": _load_fragment,
    "load_fragment_b": _load_fragment,
    "store_fragment": _store_fragment,
    "mma": _mma,
}
