"""Tile copies, phase barriers and warpgroup products. Derives byte counts, descriptors and commits."""

from __future__ import annotations

import math

import attrs

from vyre_py.emit import memory
from vyre_py.emit.integers import binary, resize, select
from vyre_py.emit.memory import View
from vyre_py.emit.values import Value, constant
from vyre_py.emit.writer import Writer
from vyre_py.ir.intrinsics import FRAGMENT, MAX_TENSOR_EXTENT, PANEL_BYTES
from vyre_py.ir.types import BOOL, F32, U32, U64

_SWIZZLE_128_BYTES = 1 << 62
_EIGHT_ROWS = 8 * PANEL_BYTES


def _pointer(w: Writer, view: View, elements_on: int = 0) -> str:
    """Naming a tile or barrier out of range is a fault that only the CPU names. Here it is kept inside."""
    offset = select(w, view.in_range, view.offset, constant(U64, 0))
    return memory.address(w, attrs.evolve(view, offset=binary(w, "add", offset, elements_on)))


def initialise_barriers(w: Writer, barriers: View) -> None:
    for position in range(math.prod(barriers.shape)):
        text = f"mbarrier.init.shared.b64 [$0], {barriers.storage.type.arrivals};"
        w.asm(text, [], _pointer(w, barriers, position), effects=True)
    async_fence(w)


def async_fence(w: Writer) -> None:
    w.asm("fence.proxy.async.shared::cta;", [], effects=True)


def arrive(w: Writer, barrier: View) -> None:
    w.asm("mbarrier.arrive.shared.b64 _, [$0];", [], _pointer(w, barrier), effects=True)


def wait(w: Writer, barrier: View, phases: Value) -> None:
    """A new barrier reads as if phase -1 were complete, so waiting for no phase passes at once."""
    pointer, parity = _pointer(w, barrier), binary(w, "and", binary(w, "add", resize(w, phases, U32), 1), 1)
    again, done = w.label(), w.label()
    w.enter(again)
    (is_complete,) = w.asm(
        "mbarrier.try_wait.parity.shared.b64 $0, [$1], $2;", [BOOL], pointer, parity, effects=True
    )
    w.branch(is_complete, done, again)
    w.enter(done)


def _panels(w: Writer, tile: View, row: Value, col: Value) -> list[tuple[str, Value, Value]]:
    """For each panel of a tile: its address, and its column and row in the tensor."""
    rows, cols = tile.shape
    width = PANEL_BYTES // tile.element.size
    y, x = (resize(w, binary(w, "min", resize(w, at, U64), MAX_TENSOR_EXTENT), U32) for at in (row, col))
    if x.facts.multiple * tile.element.size < 16:
        # The hardware would end the whole context for a misaligned column.
        x = binary(w, "and", x, U32.max + 1 - 16 // tile.element.size)
    return [
        (_pointer(w, tile, first * rows), binary(w, "add", x, first), y) for first in range(0, cols, width)
    ]


def tile_load(w: Writer, tile: View, tensor_map: str, row: Value, col: Value, barrier: View) -> None:
    signal, size = _pointer(w, barrier), math.prod(tile.shape) * tile.element.size
    # An arrival can overtake the reads before it, and the copy engine would overwrite what they are to read.
    async_fence(w)
    w.asm(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};", [], signal, effects=True)
    text = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    text += " [$0], [$1, {$2, $3}], [$4];"
    for panel, x, y in _panels(w, tile, row, col):
        w.asm(text, [], panel, tensor_map, x, y, signal, effects=True)


def tile_store(w: Writer, tensor_map: str, row: Value, col: Value, tile: View) -> None:
    text = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [$0, {$1, $2}], [$3];"
    for panel, x, y in _panels(w, tile, row, col):
        w.asm(text, [], tensor_map, x, y, panel, effects=True)
    w.asm("cp.async.bulk.commit_group;", [], effects=True)


def tile_store_wait(w: Writer, pending: int) -> None:
    w.asm(f"cp.async.bulk.wait_group.read {pending};", [], effects=True)


def _descriptors(w: Writer, tile: View, sums_along_rows: bool) -> list[Value]:
    """One for each step of 16. `sums_along_rows` if the terms of a sum lie side by side in a row."""
    rows, cols = tile.shape
    panel, width = rows * PANEL_BYTES, PANEL_BYTES // tile.element.size
    if sums_along_rows:
        starts = [k // width * panel + k % width * tile.element.size for k in range(0, cols, FRAGMENT)]
    else:
        starts = [k * PANEL_BYTES for k in range(0, rows, FRAGMENT)]
    leading = 16 if sums_along_rows else panel
    fixed = _SWIZZLE_128_BYTES | _EIGHT_ROWS >> 4 << 32 | leading >> 4 << 16
    address = w.value(U32, f"ptrtoint {_pointer(w, tile)} to i32")
    first = resize(w, binary(w, "shr", binary(w, "and", address, 0x3FFFF), 4), U64)
    return [binary(w, "add", first, fixed + (start >> 4)) for start in starts]


def mma_async(w: Writer, accumulator: View, a: View, b: View, a_transposed: bool, b_transposed: bool) -> None:
    count = math.prod(accumulator.shape)
    steps = list(zip(_descriptors(w, a, not a_transposed), _descriptors(w, b, b_transposed), strict=True))
    registers = ", ".join(f"${k}" for k in range(count))
    layouts = f"{int(a_transposed)}, {int(not b_transposed)}"
    products = [
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{a.element}.{a.element} {{{registers}}}, "
        f"${2 * (count + step)}, ${2 * (count + step) + 1}, 1, 1, 1, {layouts};"
        for step in range(len(steps))
    ]
    # One block, so that no move of an accumulator can come between the fence and the products.
    text = "\\0A\\09".join(["wgmma.fence.sync.aligned;", *products, "wgmma.commit_group.sync.aligned;"])
    slots = [_pointer(w, accumulator, position) for position in range(count)]
    before = [w.value(F32, f"load float, {slot}") for slot in slots]
    descriptors = [descriptor for step in steps for descriptor in step]
    after = w.asm(text, [F32] * count, *before, *descriptors, effects=True, in_place=count)
    for slot, value in zip(slots, after, strict=True):
        w.do(f"store {value}, {slot}")
