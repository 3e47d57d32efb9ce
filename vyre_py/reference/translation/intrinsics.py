"""Turns each row of the table of intrinsics into steps.

The row says how its operands are evaluated, which are written, and which threads meet.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES, WARP, Operand
from vyre_py.ir.types import U64
from vyre_py.reference.arithmetic.tensor_core import LAYOUT_A, LAYOUT_B, multiply_fragments
from vyre_py.reference.kernel.code import BATCH, DISCARD, AccessSite, Region
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.steps import basic
from vyre_py.reference.steps.async_copy import Copies
from vyre_py.reference.steps.phase_barriers import Barriers, Registers
from vyre_py.reference.steps.tiles import Factor, Products, TileCopies
from vyre_py.reference.translation.addressing import OFFSET_BYTES, Addressing
from vyre_py.reference.values import Array, Function, spread


class _Indexed(NamedTuple):
    """A row or a block. `locate` checks the indices and gives the offsets; a block's takes a layout."""

    reference: t.Reference
    region: Region
    locate: Callable[..., int]


class _Whole(NamedTuple):
    """A tile, accumulator or barrier, and the slot of its offset."""

    site: AccessSite
    offset: int


class _Tensor(NamedTuple):
    buffer: Region
    shape: list[int]
    """The slots of its rows and columns."""


def flatten_intrinsic(f: Addressing, node: t.Special) -> int:
    row = node.intrinsic
    f.out.code.uses_warpgroups |= row.needs == "sm_90a"
    operands = [_operand(f, node, *pair) for pair in zip(row.operands, node.args, strict=True)]
    if row.scope:
        f.out.meet(row.scope, node.span)
    result = MEANINGS[row.name](f, node, *operands)
    return DISCARD if result is None else result


def _operand(
    f: Addressing, node: t.Special, operand: Operand, arg: t.Expr | t.Reference
) -> int | _Indexed | _Whole | _Tensor:
    if not isinstance(arg, t.Reference):
        return f.value(arg)
    if operand.role == "row":
        return _Indexed(arg, *f.address(arg, node.count))
    if operand.role == "block":
        return _block(f, arg)
    if operand.role == "tensor":
        return _tensor(f, arg)
    place = f.row(arg)
    offset = f.out.compute(0, lambda: np.zeros(1, np.int64)) if place.base is None else place.base
    return _Whole(f.access_site(place.region, "write" if operand.is_written else "read", node), offset)


def _block(f: Addressing, block: t.Reference) -> _Indexed:
    axis = len(block.indices) - 2
    array = f.row(block, axis)
    row, col = (f.value(index) for index in block.indices[axis:])

    def locate(layout: tuple[Array, Array]) -> int:
        rows = f.locate(block, axis, array, row, FRAGMENT)
        any_row = array._replace(shape=(array.shape or ())[1:], base=None)
        cols = f.locate(block, axis + 1, any_row, col, FRAGMENT)
        function = partial(_fragment_offsets, layout)
        return f.out.compute(OFFSET_BYTES * FRAGMENT_LANES, function, BATCH, rows, cols, cost=20)

    return _Indexed(block, array.region, locate)


def _fragment_offsets(layout: tuple[Array, Array], batch: Batch, rows: Array, cols: Array) -> Array:
    """Picks each thread's eight elements, given the offsets of the block's 16 rows and 16 columns."""
    count = len(batch.cohort)
    down, across = (
        spread(offsets, count)[:, ::WARP][which] for offsets, which in zip((rows, cols), layout, strict=True)
    )
    offsets: Array = (down + across).swapaxes(1, 2).reshape(FRAGMENT_LANES, count)
    return offsets


def _tensor(f: Addressing, tensor: t.Reference) -> _Tensor:
    assert f.kernel
    parameters = f.kernel.signature.parameters
    by_name = dict(zip([parameter.name for parameter in parameters], f.out.code.parameters, strict=True))
    shape = parameters[f.kernel.function.parameters.index(tensor.storage)].tensor
    slots = [by_name[size] if isinstance(size, str) else f.out.constant(U64, size) for size in shape]
    return _Tensor(f.out.region(tensor.storage), [slot for slot in slots if isinstance(slot, int)])


def _on(unit: type, method: Function, *fixed: Any) -> Function:
    """The step that calls a method of the batch's own `unit`."""
    return lambda batch, *operands: method(batch.unit(unit), *fixed, *operands)


def _async_copy(f: Addressing, node: t.Special, target: _Indexed, source: _Indexed) -> None:
    type = target.region.storage.type.element.with_lanes(node.count)
    value = f.load(t.Element(node.span, type, source.reference), source.region, source.locate, None)
    site = f.access(target.region, "write", node)
    f.out.perform(_on(Copies, Copies.start, site), target.locate(), value, cost=8 * node.count)
    f.out.note_flow(value, target.region)


def _load_fragment(layout: tuple[Array, Array], f: Addressing, node: t.Special, block: _Indexed) -> int:
    locate = partial(block.locate, layout[::-1] if node.transposed[0] else layout)
    return f.load(t.Element(node.span, node.type, block.reference), block.region, locate, None)


def _store_fragment(f: Addressing, node: t.Special, block: _Indexed, fragment: int) -> None:
    type = block.region.storage.type.element.with_lanes(FRAGMENT_LANES)
    f.store(t.Element(node.span, type, block.reference), block.region, block.locate(LAYOUT_A), fragment)


def _mma(f: Addressing, node: t.Special, *operands: int) -> int:
    def multiply(batch: Batch, *fragments: Array) -> Array:
        return multiply_fragments(len(batch.cohort), *fragments)

    return f.out.compute(node.type.size, multiply, BATCH, *operands, cost=400)


def _tile_load(
    f: Addressing, node: t.Special, tile: _Whole, tensor: _Tensor, row: int, col: int, barrier: _Whole
) -> None:
    step = _on(TileCopies, TileCopies.load, tile.site, tensor.buffer, barrier.site)
    f.out.perform(step, tile.offset, barrier.offset, row, col, *tensor.shape)


def _tile_store(f: Addressing, node: t.Special, tensor: _Tensor, row: int, col: int, tile: _Whole) -> None:
    tensor.buffer.only_own_element, tensor.buffer.has_tile_stores = False, True
    step = _on(TileCopies, TileCopies.store, tile.site, f.access(tensor.buffer, "write", node))
    f.out.perform(step, tile.offset, row, col, *tensor.shape)


def _arrive(f: Addressing, node: t.Special, barrier: _Whole) -> None:
    f.out.fresh_block().signals = True
    f.out.perform(_on(Barriers, Barriers.arrive, barrier.site), barrier.offset)


def _wait(f: Addressing, node: t.Special, barrier: _Whole, phases: int) -> None:
    f.out.perform(_on(Barriers, Barriers.begin_wait, barrier.site), barrier.offset, phases)
    f.out.hold(Barriers, node.span)
    f.out.perform(_on(Barriers, Barriers.end_wait, barrier.site), cost=100)


def _mma_async(f: Addressing, node: t.Special, accumulator: _Whole, a: _Whole, b: _Whole) -> None:
    factors = tuple(map(Factor, (a.site, b.site), node.transposed[1:]))
    f.out.perform(_on(Products, Products.start, accumulator.site, factors), a.offset, b.offset)


def _set_registers(f: Addressing, node: t.Special) -> None:
    assert f.kernel
    f.out.perform(_on(Registers, Registers.change, node, node.count - f.kernel.registers))
    f.out.hold(Registers, node.span)


MEANINGS: dict[str, Callable[..., int | None]] = {
    "async_copy": _async_copy,
    "prefetch": lambda f, node, element: None,
    "async_commit": lambda f, node: f.out.perform(_on(Copies, Copies.commit)),
    "async_wait": lambda f, node: f.out.perform(_on(Copies, Copies.wait, node.count)),
    "load_fragment_a": partial(_load_fragment, LAYOUT_A),
    "load_fragment_b": partial(_load_fragment, LAYOUT_B),
    "store_fragment": _store_fragment,
    "mma": _mma,
    "tile_load": _tile_load,
    "tile_store": _tile_store,
    "tile_store_wait": lambda f, node: f.out.perform(_on(TileCopies, TileCopies.wait_for_stores, node.count)),
    "arrive": _arrive,
    "wait": _wait,
    "async_fence": lambda f, node: f.out.perform(basic.async_fence, cost=30),
    "mma_async": _mma_async,
    "mma_wait": lambda f, node: f.out.perform(_on(Products, Products.wait, node.count), cost=100),
    "warpgroup_barrier": lambda f, node: f.out.perform(partial(basic.barrier, "warpgroup")),
    "set_registers": _set_registers,
}
