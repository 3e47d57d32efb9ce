"""Turns each row of the table of intrinsics into steps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES
from vyre_py.ir.types import U64
from vyre_py.reference import effects, products
from vyre_py.reference.batch import Batch
from vyre_py.reference.code import BATCH, DISCARD, AccessKind, AccessSite, Region
from vyre_py.reference.copies import Copies
from vyre_py.reference.phases import Barriers, Registers
from vyre_py.reference.tiles import Factor, Products, TileCopies
from vyre_py.reference.values import Array, Function, spread

if TYPE_CHECKING:
    from vyre_py.reference.flatten import Flattener


def flatten_special(f: Flattener, node: t.Special) -> int:
    f.out.code.uses_warpgroups |= node.intrinsic.needs == "sm_90a"
    result = MEANINGS[node.intrinsic.name](f, node, *node.args)
    return DISCARD if result is None else result


def guard_accumulator(f: Flattener, site: AccessSite) -> None:
    if site.region.storage.type.layout == "accumulator":
        f.out.perform(_on(Products, Products.require_done, site))


def _on(unit: type, method: Function, *fixed: object) -> Function:
    """The step that calls a method of the batch's own `unit`."""
    return lambda batch, *operands: method(batch.unit(unit), *fixed, *operands)


def _meet(f: Flattener, node: t.Special) -> None:
    assert node.intrinsic.scope
    f.out.meet(node.intrinsic.scope, node.span)


def _async_copy(f: Flattener, node: t.Special, target: t.Reference, source: t.Reference) -> None:
    type = target.storage.type.element.with_lanes(node.count)
    (region, locate), (buffer, locate_source) = f.address(target, node.count), f.address(source, node.count)
    value = f.load(t.Element(node.span, type, source), buffer, locate_source, None)
    site = f.access(region, "write", node)
    f.out.perform(_on(Copies, Copies.start, site), locate(), value, cost=8 * node.count)
    f.out.note_flow(value, region)


def _prefetch(f: Flattener, node: t.Special, element: t.Reference) -> None:
    f.value(element.indices[-1])


def _fragment_offsets(layout: tuple[Array, Array], batch: Batch, rows: Array, cols: Array) -> Array:
    """Picks each thread's eight elements, given the offsets of the block's 16 rows and 16 columns."""
    count = len(batch.cohort)
    down, across = (
        spread(offsets, count)[:, :: products.SUBGROUP][which]
        for offsets, which in zip((rows, cols), layout, strict=True)
    )
    offsets: Array = (down + across).swapaxes(1, 2).reshape(FRAGMENT_LANES, count)
    return offsets


def _block(
    f: Flattener, node: t.Special, block: t.Reference, layout: tuple[Array, Array]
) -> tuple[Region, Callable[[], int]]:
    """Evaluates the indices. The function returned meets the subgroup, checks them, and gives the offsets."""
    axis = len(block.indices) - 2
    array = f.row(block, axis)
    row, col = (f.value(index) for index in block.indices[axis:])

    def locate() -> int:
        _meet(f, node)
        rows = f.locate(block, axis, array, row, FRAGMENT)
        any_row = array._replace(shape=(array.shape or ())[1:], base=None)
        cols = f.locate(block, axis + 1, any_row, col, FRAGMENT)
        function = partial(_fragment_offsets, layout)
        return f.out.compute(8 * FRAGMENT_LANES, function, BATCH, rows, cols, cost=20)

    return array.region, locate


def _load_fragment(layout: tuple[Array, Array], f: Flattener, node: t.Special, block: t.Reference) -> int:
    region, locate = _block(f, node, block, layout[::-1] if node.transposed[0] else layout)
    return f.load(t.Element(node.span, node.type, block), region, locate, None)


def _store_fragment(f: Flattener, node: t.Special, block: t.Reference, fragment: t.Expr) -> None:
    region, locate = _block(f, node, block, products.LAYOUT_A)
    value = f.value(fragment)
    f.store(t.Element(node.span, fragment.type, block), region, locate(), value)


def _multiply(batch: Batch, a: Array, b: Array, c: Array) -> Array:
    return products.multiply_fragments(len(batch.cohort), a, b, c)


def _mma(f: Flattener, node: t.Special, *args: t.Expr) -> int:
    operands = [f.value(arg) for arg in args]
    _meet(f, node)
    return f.out.compute(node.type.size, _multiply, BATCH, *operands, cost=400)


def _part(f: Flattener, node: t.Special, reference: t.Reference, kind: AccessKind) -> tuple[AccessSite, int]:
    """A whole tile, accumulator or barrier, and the slot of its offset."""
    place = f.row(reference)
    offset = f.out.compute(0, lambda: np.zeros(1, np.int64)) if place.base is None else place.base
    return f.access_site(place.region, kind, node), offset


def _tensor(f: Flattener, tensor: t.Reference) -> tuple[Region, list[int]]:
    """Its buffer, and the slots of its rows and columns."""
    assert f.kernel
    parameters = f.kernel.signature.parameters
    by_name = dict(zip([parameter.name for parameter in parameters], f.out.code.parameters, strict=True))
    shape = parameters[f.kernel.function.parameters.index(tensor.storage)].tensor
    slots = [by_name[size] if isinstance(size, str) else f.out.constant(U64, size) for size in shape]
    return f.out.region(tensor.storage), [slot for slot in slots if isinstance(slot, int)]


def _tile_load(
    f: Flattener,
    node: t.Special,
    tile: t.Reference,
    tensor: t.Reference,
    row: t.Expr,
    col: t.Expr,
    barrier: t.Reference,
) -> None:
    site, offset = _part(f, node, tile, "write")
    buffer, shape = _tensor(f, tensor)
    corner = f.value(row), f.value(col)
    arrival, signal = _part(f, node, barrier, "write")
    f.out.perform(_on(TileCopies, TileCopies.load, site, buffer, arrival), offset, signal, *corner, *shape)


def _tile_store(
    f: Flattener, node: t.Special, tensor: t.Reference, row: t.Expr, col: t.Expr, tile: t.Reference
) -> None:
    buffer, shape = _tensor(f, tensor)
    buffer.only_own_element, buffer.has_tile_stores = False, True
    write = f.access(buffer, "write", node)
    corner = f.value(row), f.value(col)
    site, offset = _part(f, node, tile, "read")
    f.out.perform(_on(TileCopies, TileCopies.store, site, write), offset, *corner, *shape)


def _arrive(f: Flattener, node: t.Special, barrier: t.Reference) -> None:
    site, offset = _part(f, node, barrier, "write")
    f.out.fresh_block().signals = True
    f.out.perform(_on(Barriers, Barriers.arrive, site), offset)


def _wait(f: Flattener, node: t.Special, barrier: t.Reference, phases: t.Expr) -> None:
    site, offset = _part(f, node, barrier, "read")
    f.out.perform(_on(Barriers, Barriers.begin_wait, site), offset, f.value(phases))
    f.out.hold(Barriers, node.span)
    f.out.perform(_on(Barriers, Barriers.end_wait, site), cost=100)


def _mma_async(f: Flattener, node: t.Special, accumulator: t.Reference, *tiles: t.Reference) -> None:
    site, _ = _part(f, node, accumulator, "write")
    sites, offsets = zip(*[_part(f, node, tile, "read") for tile in tiles], strict=True)
    factors = tuple(map(Factor, sites, node.transposed[1:]))
    _meet(f, node)
    f.out.perform(_on(Products, Products.start, site, factors), *offsets)


def _mma_wait(f: Flattener, node: t.Special) -> None:
    _meet(f, node)
    f.out.perform(_on(Products, Products.wait, node.count), cost=100)


def _warpgroup_barrier(f: Flattener, node: t.Special) -> None:
    _meet(f, node)
    f.out.perform(partial(effects.barrier, "warpgroup"))


def _set_registers(f: Flattener, node: t.Special) -> None:
    assert f.kernel
    _meet(f, node)
    f.out.perform(_on(Registers, Registers.change, node, node.count - f.kernel.registers))
    f.out.hold(Registers, node.span)


MEANINGS: dict[str, Callable[..., int | None]] = {
    "async_copy": _async_copy,
    "prefetch": _prefetch,
    "async_commit": lambda f, node: f.out.perform(_on(Copies, Copies.commit)),
    "async_wait": lambda f, node: f.out.perform(_on(Copies, Copies.wait, node.count)),
    "load_fragment_a": partial(_load_fragment, products.LAYOUT_A),
    "load_fragment_b": partial(_load_fragment, products.LAYOUT_B),
    "store_fragment": _store_fragment,
    "mma": _mma,
    "tile_load": _tile_load,
    "tile_store": _tile_store,
    "tile_store_wait": lambda f, node: f.out.perform(_on(TileCopies, TileCopies.wait_for_stores, node.count)),
    "arrive": _arrive,
    "wait": _wait,
    "async_fence": lambda f, node: f.out.perform(effects.async_fence, cost=30),
    "mma_async": _mma_async,
    "mma_wait": _mma_wait,
    "warpgroup_barrier": _warpgroup_barrier,
    "set_registers": _set_registers,
}
