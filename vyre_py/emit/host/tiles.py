"""Asynchronous copies, tiles and phase barriers. A copy is done when it starts, and no tile is swizzled."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.emit.host.instructions import Llvm, element_at
from vyre_py.emit.host.rewriter import HostRewriter
from vyre_py.ir.intrinsics import WARP
from vyre_py.ir.types import F32, U64
from vyre_py.mir.fragments import copy_now
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.opcodes import Reference
from vyre_py.mir.passes.clusters import CLUSTER_ACCESSES, each_rank, in_rank
from vyre_py.mir.rewriter import Rules
from vyre_py.mir.views import ZERO, View, operands_of, stride_of

_COPY = Llvm(
    "inttoptr {0} to ptr\ninttoptr {1} to ptr\n"
    "call void @llvm.memcpy(ptr {before}, ptr {last}, {2}, i1 false)"
)
_ADD_FOUR = Llvm(
    "inttoptr {1} to ptr\nload <4 x float>, ptr {last}, align 4\n"
    "inttoptr {0} to ptr\nload <4 x float>, ptr {last}, align 4\n"
    "fadd <4 x float> {last}, {steps[1]}\nstore <4 x float> {last}, ptr {steps[2]}, align 4"
)
CLEAR = Llvm("inttoptr {0} to ptr\ncall void @llvm.memset(ptr {last}, i8 0, {1}, i1 false)")


def start_of(b: HostRewriter, view: View) -> Value:
    """Naming a tile or barrier out of range is a fault that the reference names. Here it is kept inside."""
    return b.address(view.storage, b.select(view.in_range, view.offset, ZERO))


def _counter(b: HostRewriter, barrier: Reference) -> Value:
    return start_of(b, b.memory.view(barrier))


def _arrive(b: HostRewriter, arrive: Instruction) -> Sequence[Value]:
    b.arrive(_counter(b, *operands_of(arrive)))
    return ()


def _cluster_arrive(b: HostRewriter, arrive: Instruction) -> Sequence[Value]:
    (rank,), barrier = operands_of(arrive)
    with in_rank(b, rank):
        b.arrive(_counter(b, barrier))
    return ()


def _wait(b: HostRewriter, wait: Instruction) -> Sequence[Value]:
    barrier, (phases,) = operands_of(wait)
    b.wait(
        _counter(b, barrier),
        b.op("mul", b.convert(b.op("max", phases, 0), U64), barrier.place.storage.type.arrivals),
    )
    return ()


def _extent(b: HostRewriter, extent: int | str) -> Value:
    if isinstance(extent, int):
        return constant(U64, extent)
    declared = b.kernel.function.parameters[[p.name for p in b.signature.parameters].index(extent)]
    return b.parameter(declared, U64)


def _matrix(b: HostRewriter, tensor: Reference) -> tuple[Value, Value, Value, Value]:
    """Its offset, rows and columns, and the stride of its rows. One that is out of range has no rows."""
    storage = tensor.place.storage
    if flat := b.kernel.buffers[storage].tensor:
        rows, cols = (_extent(b, extent) for extent in flat)
        return ZERO, rows, cols, cols
    view = b.memory.view(tensor)
    stride = stride_of(b, b.kernel, storage, len(tensor.indices))
    return view.offset, b.select(view.in_range, view.extents[0], ZERO), view.extents[1], stride


def _add_row(b: HostRewriter, target: Value, source: Value, count: Value) -> None:
    """Of f32, in the pieces of 16 bytes that a written tensor's rows are made of."""
    with b.block() as done, b.loop([ZERO]) as (at,):
        b.exit_unless(b.op("lt", at, count), done)
        b.emit("target_effect", [element_at(b, row, at, F32) for row in (target, source)], data=_ADD_FOUR)
        b.next([b.op("add", at, 4)])


def _copy_tile(b: HostRewriter, tile: View, tensor: Reference, corner: Sequence[Value], op: str) -> None:
    """Row by row, as far as the tensor goes."""
    is_load = op not in ("tile_store", "tile_add")
    storage, (height, width), type = tensor.place.storage, tile.shape, tile.element
    offset, rows, cols, stride = _matrix(b, tensor)
    top, left = (b.op("min", b.convert(at, U64), end) for at, end in zip(corner, (rows, cols), strict=True))
    down, across = b.op("min", b.op("sub", rows, top), height), b.op("min", b.op("sub", cols, left), width)
    start, first = start_of(b, tile), b.op("add", offset, left)
    with b.when(b.op("lt", b.op("mul", down, across), height * width * is_load)):
        b.emit("target_effect", (start, constant(U64, height * width * type.size)), data=CLEAR)
    with b.block() as done, b.loop([ZERO]) as (row,):
        b.exit_unless(b.op("lt", row, down), done)
        inside = element_at(b, start, b.op("mul", row, width), type)
        outside = b.address(storage, b.op("add", b.op("mul", b.op("add", top, row), stride), first))
        ends = (inside, outside) if is_load else (outside, inside)
        if op == "tile_add":
            _add_row(b, *ends, across)
        else:
            b.emit("target_effect", (*ends, b.op("mul", across, type.size)), data=_COPY)
        b.next([b.op("add", row, 1)])


def _tile_load(b: HostRewriter, load: Instruction) -> Sequence[Value]:
    """Or a multicast, whose first operand is its ranks."""
    *ranks, tile, tensor, (row,), (col,), barrier = operands_of(load)
    for _ in each_rank(b, ranks[0][0]) if ranks else [None]:
        _copy_tile(b, b.memory.view(tile), tensor, (row, col), load.op)
        b.arrive(_counter(b, barrier))
    return ()


def _tile_store(b: HostRewriter, store: Instruction) -> Sequence[Value]:
    tensor, (row,), (col,), tile = operands_of(store)
    _copy_tile(b, b.memory.view(tile), tensor, (row, col), store.op)
    return ()


_IDLE = (
    "grid_dependency_wait",
    "launch_dependents",
    "prefetch",
    "async_commit",
    "async_wait",
    "async_fence",
    "tile_store_wait",
    "set_registers",
)
RULES: Rules = {
    **dict.fromkeys(_IDLE, lambda b, _: ()),
    "async_copy": copy_now,
    "tile_load": _tile_load,
    "tile_multicast": _tile_load,
    "cluster_arrive": _cluster_arrive,
    **CLUSTER_ACCESSES,
    "tile_store": _tile_store,
    "tile_add": _tile_store,
    "arrive": _arrive,
    "wait": _wait,
    "mma_wait": lambda b, _: b.meet(WARP),
}
