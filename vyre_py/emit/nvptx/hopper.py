"""Tile copies, phase barriers and warpgroup products. Derives byte counts, descriptors and commits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from vyre_py.emit.nvptx import clusters
from vyre_py.emit.nvptx.instructions import VOLATILE, Asm, Llvm, Load, Parameter, Store, asm, pure_asm
from vyre_py.emit.nvptx.matrices import FP8_MMA_PTX, depth_and_types
from vyre_py.emit.nvptx.memory import own_pointer
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.ir.intrinsics import (
    DEPTH_BYTES,
    FRAGMENT,
    MAX_TENSOR_EXTENT,
    PANEL_BYTES,
    TENSOR_ALIGNMENT,
    WARP,
    WARPGROUP,
)
from vyre_py.ir.signature import TensorMap
from vyre_py.ir.types import BOOL, U16, U32, U64
from vyre_py.mir.nodes import FALSE, TRUE, Function, Instruction, Value
from vyre_py.mir.opcodes import Reference
from vyre_py.mir.passes.clusters import each_rank, in_rank
from vyre_py.mir.passes.ids import read_id
from vyre_py.mir.rewriter import Rules
from vyre_py.mir.views import ZERO, View, operands_of

_SWIZZLE_128_BYTES = 1 << 30
"""In the high word of a descriptor."""
_EIGHT_ROWS = 8 * PANEL_BYTES


def tensor_map_parameter(position: int) -> Parameter:
    return Parameter("ptr", f"%map{position}")


def _tensor_map(b: GpuRewriter, tensor: Reference, rows: int) -> Value:
    wanted = TensorMap(b.kernel.function.parameters.index(tensor.place.storage), rows)
    return b.emit("target_value", (), (U64,), tensor_map_parameter(b.signature.tensor_maps.index(wanted)))[0]


def _pointer(b: GpuRewriter, view: View, elements_on: int = 0) -> Value:
    """Naming a tile or barrier out of range is a fault that only the CPU names. Here it is kept inside."""
    return own_pointer(b, view.storage, b.op("add", b.select(view.in_range, view.offset, ZERO), elements_on))


def start_kernel(b: GpuRewriter) -> None:
    """Makes the phase barriers ready, a warp for each array, while the tensor maps are on their way."""
    arrays = [b.memory.whole(array) for array in b.kernel.shared if array.type.layout == "phase_barrier"]
    is_joint = clusters.reaches_others(b.kernel)
    if not (arrays or is_joint):
        return
    thread, warps = read_id(b, b.signature, "thread_index"), b.signature.threads // WARP
    with b.when(b.op("eq", thread, (warps - 1) * WARP)):
        for position in range(len(b.signature.tensor_maps)):
            (map,) = b.emit("target_value", (), (U64,), tensor_map_parameter(position))
            asm(b, "prefetch.tensormap [$0];", map)
    for number, barriers in enumerate(arrays):
        with b.when(b.op("eq", thread, number % warps * WARP)):
            for position in range(math.prod(barriers.shape)):
                text = f"mbarrier.init.shared.b64 [$0], {barriers.storage.type.arrivals};"
                asm(b, text, _pointer(b, barriers, position))
            asm(b, "fence.mbarrier_init.release.cluster;") if is_joint else _async_fence(b)
    if is_joint:
        clusters.arrive(b, "relaxed")
        clusters.wait(b)
    else:
        b.emit("barrier", data="workgroup")


def end_kernel(b: GpuRewriter, function: Function) -> None:
    """Shared memory stays until the stores have read it, and the rest of the cluster is done with it."""
    if is_joint := clusters.must_meet_at_end(b.kernel, function):
        clusters.arrive(b)
    if not b.kernel.intrinsics.isdisjoint({"tile_store", "tile_add"}):
        _tile_store_wait(b, 0)
    if is_joint:
        clusters.wait(b)


def _async_fence(b: GpuRewriter) -> Sequence[Value]:
    return asm(b, "fence.proxy.async.shared::cta;")


def _signal(b: GpuRewriter, barrier: View, size: int = 0) -> Sequence[Value]:
    """One arrival, which also tells the barrier of so many bytes to come."""
    signal, space, scope = _pointer(b, barrier), "shared", ""
    if b.rank is not None:
        signal = pure_asm(b, "mapa.shared::cluster.u64 $0, $1, $2;", U64, signal, b.rank)
        space, scope = "shared::cluster", ".release.cluster" * b.has_cluster_scope
    if size:
        return asm(b, f"mbarrier.arrive.expect_tx{scope}.{space}.b64 _, [$0], {size};", signal)
    return asm(b, f"mbarrier.arrive{scope}.{space}.b64 _, [$0];", signal)


def _cluster_arrive(b: GpuRewriter, arrive: Instruction) -> Sequence[Value]:
    (rank,), barrier = operands_of(arrive)
    with in_rank(b, rank):
        return _signal(b, b.memory.view(barrier))


def _wait(b: GpuRewriter, wait: Instruction) -> Sequence[Value]:
    """A new barrier reads as if phase -1 were complete, so waiting for no phase passes at once."""
    barrier, (phases,) = operands_of(wait)
    signal, parity = (
        _pointer(b, b.memory.view(barrier)),
        b.op("and", b.op("add", b.convert(phases, U32), 1), 1),
    )
    text = f"mbarrier.try_wait.parity{'.acquire.cluster' * b.has_cluster_scope}.shared.b64 $0, [$1], $2;"
    with b.block() as done, b.loop():
        (is_complete,) = asm(b, text, signal, parity, types=[BOOL])
        with b.when(is_complete):
            b.exit(done)
        b.next()
    return ()


def _panels(b: GpuRewriter, tile: View, tensor: Reference, row: Value, col: Value) -> list[list[Value]]:
    """For each panel of a tile: its address, the tensor's map, and coordinates from the column outwards."""
    rows, cols = tile.shape
    width = PANEL_BYTES // tile.element.size
    # No extent is greater, so an index that is out of range stays so.
    x, *outer = (
        b.convert(b.op("min", b.convert(at, U64), MAX_TENSOR_EXTENT), U32)
        for at in (col, row, *tensor.indices[::-1])
    )
    if x.facts.multiple * tile.element.size < TENSOR_ALIGNMENT:
        # The hardware would end the whole context for a misaligned column.
        x = b.op("and", x, U32.max + 1 - TENSOR_ALIGNMENT // tile.element.size)
    return [
        [_pointer(b, tile, first * rows), _tensor_map(b, tensor, rows), b.op("add", x, first), *outer]
        for first in range(0, cols, width)
    ]


def _copy_text(tensor: Reference, opcode: str = "cp") -> tuple[str, str, int]:
    """A copy's opcode, and its place in the tensor in terms of `_panels`' values; and how many those are."""
    rank = len(tensor.indices) + 2
    coordinates = ", ".join(f"${2 + axis}" for axis in range(rank))
    return f"{opcode}.async.bulk.tensor.{rank}d", f"[$1, {{{coordinates}}}]", 2 + rank


def _tile_load(b: GpuRewriter, load: Instruction) -> Sequence[Value]:
    """Or a multicast, whose first operand is its ranks."""
    *ranks, target, tensor, (row,), (col,), barrier = operands_of(load)
    tile, signal = b.memory.view(target), b.memory.view(barrier)
    size = math.prod(tile.shape) * tile.element.size
    mask = b.op("and", b.convert(ranks[0][0], U16), (1 << b.signature.cluster) - 1) if ranks else None
    multicast = [mask] if mask is not None and b.signature.cluster > 1 else []
    if tile.storage in b.plainly_accessed:
        # An arrival can overtake the reads before it, and the copy would overwrite what they are to read.
        _async_fence(b)
    for _ in [None] if mask is None else each_rank(b, mask):
        _signal(b, signal, size)
    opcode, place, count = _copy_text(tensor)
    text = f"{opcode}.shared::cluster.global.mbarrier::complete_tx::bytes"
    if multicast:
        text += f".multicast::cluster [$0], {place}, [${count}], ${count + 1};"
    else:
        text += f" [$0], {place}, [${count}];"
    with b.when(TRUE if mask is None else b.op("ne", mask, 0)):
        for panel in _panels(b, tile, tensor, row, col):
            asm(b, text, *panel, _pointer(b, signal), *multicast)
    return ()


def _tile_store(b: GpuRewriter, store: Instruction) -> Sequence[Value]:
    tensor, (row,), (col,), source = operands_of(store)
    adds = store.op == "tile_add"
    opcode, place, _ = _copy_text(tensor, "cp.reduce" if adds else "cp")
    for panel in _panels(b, b.memory.view(source), tensor, row, col):
        asm(b, f"{opcode}.global.shared::cta{'.add' * adds}.bulk_group {place}, [$0];", *panel)
    return asm(b, "cp.async.bulk.commit_group;")


def _tile_store_wait(b: GpuRewriter, pending: int) -> Sequence[Value]:
    return asm(b, f"cp.async.bulk.wait_group.read {pending};")


def _descriptors(b: GpuRewriter, tile: View, sums_along_rows: bool) -> list[Value]:
    """One for each instruction. `sums_along_rows` if the terms of a sum lie side by side in a row."""
    (rows, cols), size = tile.shape, tile.element.size
    panel, width = rows * PANEL_BYTES, PANEL_BYTES // size
    if sums_along_rows:
        starts = [k // width * panel + k % width * size for k in range(0, cols, DEPTH_BYTES // size)]
    else:
        starts = [k * PANEL_BYTES for k in range(0, rows, FRAGMENT)]
    leading = 16 if sums_along_rows else panel
    text = f"mov.b64 $0, {{$1, {_SWIZZLE_128_BYTES | _EIGHT_ROWS >> 4}}};"
    (address,) = b.emit("target_value", (_pointer(b, tile),), (U32,), Llvm("ptrtoint {0} to i32"))
    first = b.op("shr", b.op("and", address, 0x3FFFF), 4)
    # Only the low word varies. Added as 64 bits, each would cost a carry and twice the registers.
    lows = [b.op("add", first, (leading >> 4 << 16) + (start >> 4)) for start in starts]
    return [pure_asm(b, text, U64, low) for low in lows]


def _fragments(b: GpuRewriter, array: View) -> list[list[Value]]:
    """The four registers of a factor for each instruction."""
    (count, lanes), type = array.shape, U32 if array.element.size < U32.size else array.element

    def word(first: int) -> Value:
        return b.emit("target_read", (_pointer(b, array, first),), (type,), Load())[0]

    return [[word(k * lanes + part) for part in range(0, lanes, lanes // 4)] for k in range(count)]


def _mma_async(b: GpuRewriter, mma: Instruction) -> Sequence[Value]:
    *references, (accumulates,) = operands_of(mma)
    sums, left, right = map(b.memory.view, references)
    _, left_flipped, right_flipped, _ = mma.data.node.transposed
    count, is_tile = math.prod(sums.shape), left.storage.space == "shared"
    slots = [_pointer(b, sums, position) for position in range(count)]
    lefts = [[a] for a in _descriptors(b, left, not left_flipped)] if is_tile else _fragments(b, left)
    rights = _descriptors(b, right, right_flipped)
    # An accumulator that is overwritten needs no registers until then.
    kept = [] if accumulates is FALSE else slots
    args = [b.emit("target_read", (slot,), (sums.element,), Load())[0] for slot in kept]

    def operand(*values: Value) -> str:
        names = ", ".join(f"${count + len(args) + k}" for k in range(len(values)))
        args.extend(values)
        return f"{{{names}}}" if len(values) > 1 else names

    registers = ", ".join(f"${k}" for k in range(count))
    depth, types = depth_and_types(sums.element, left.element, right.element)
    # The signs of float factors, and whether 16-bit tiles are transposed.
    flags = [1, 1] * sums.element.is_float
    flags += [left_flipped] * is_tile + [not right_flipped] if left.element.bits == 16 else []
    adds = operand(accumulates) if accumulates.known is None else f"{accumulates.known:d}"
    products = [
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}{depth}.{types} {{{registers}}}, {operand(*a)}, "
        f"{operand(descriptor)}, {1 if step else adds}{''.join(f', {flag:d}' for flag in flags)};"
        for step, (a, descriptor) in enumerate(zip(lefts, rights, strict=True))
    ]
    # One block, so that no move of an accumulator can come between the fence and the products.
    text = "\\0A\\09".join(["wgmma.fence.sync.aligned;", *products, "wgmma.commit_group.sync.aligned;"])
    mixes_signs = left.element.kind != right.element.kind
    block = Asm(text, VOLATILE, len(kept), not kept, FP8_MMA_PTX if mixes_signs else (0, 0))
    after = b.emit("target_effect", args, [sums.element] * count, block)
    for slot, value in zip(slots, after, strict=True):
        b.emit("target_effect", (slot, value), data=Store)
    return ()


def _mma_wait(b: GpuRewriter, wait: Instruction) -> Sequence[Value]:
    # ptxas would hoist it above the work that is to overlap the product, but moves nothing past `pmevent`.
    stop = "pmevent 0; " * (len(b.accumulators) > 1)
    return asm(b, f"{stop}wgmma.wait_group.sync.aligned {wait.data.node.count};")


def _warpgroup_barrier(b: GpuRewriter, _: Instruction) -> Sequence[Value]:
    # Barrier 0 is the workgroup's.
    return asm(b, f"bar.sync $0, {WARPGROUP};", b.op("add", read_id(b, b.signature, "warpgroup_id"), 1))


def _set_registers(b: GpuRewriter, instruction: Instruction) -> Sequence[Value]:
    count = instruction.data.node.count
    return asm(b, f"setmaxnreg.{'dec' if count < b.kernel.registers else 'inc'}.sync.aligned.u32 {count};")


RULES: Rules = {
    "tile_load": _tile_load,
    "tile_multicast": _tile_load,
    "tile_store": _tile_store,
    "tile_add": _tile_store,
    "tile_store_wait": lambda b, wait: _tile_store_wait(b, wait.data.node.count),
    "arrive": lambda b, arrive: _signal(b, b.memory.view(*operands_of(arrive))),
    "cluster_arrive": _cluster_arrive,
    "wait": _wait,
    "async_fence": lambda b, _: _async_fence(b),
    "mma_async": _mma_async,
    "mma_wait": _mma_wait,
    "warpgroup_barrier": _warpgroup_barrier,
    "set_registers": _set_registers,
}
