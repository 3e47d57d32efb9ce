"""Turns each row of the table of intrinsics into steps.

The row says how its operands are evaluated, which are written, and which threads meet.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import FRAGMENT_LANES, WARP, Operand
from vyre_py.ir.types import I64, U64
from vyre_py.reference.arithmetic.tensor_core import Layout, layout_of, multiply_fragments, shape_of
from vyre_py.reference.kernel.code import BATCH, DISCARD, AccessSite, Region
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.steps import basic, clusters, memory
from vyre_py.reference.steps.async_copy import AsyncCopies
from vyre_py.reference.steps.phase_barriers import PhaseBarriers, RegisterPool
from vyre_py.reference.steps.tiles import AsyncMmas, Tensor, TileCopies
from vyre_py.reference.translation.addressing import OFFSET_BYTES, Addressing
from vyre_py.reference.values import Array, Function, spread


class _Indexed(NamedTuple):
    """A row or a block. `locate` checks the indices and gives the offsets; a block's takes a layout."""

    reference: t.Reference
    region: Region
    locate: Callable[..., int]


class _Whole(NamedTuple):
    """A tile, accumulator, barrier or tensor. `find` is the step that makes it from the `slots`."""

    site: AccessSite
    find: Function
    slots: list[int]


def flatten_intrinsic(f: Addressing, node: t.Special) -> int:
    row = node.intrinsic
    f.out.code.uses_warpgroups |= row.needs == "sm_90a"
    operands = [_operand(f, node, *pair) for pair in zip(row.operands, node.args, strict=True)]
    if row.scope:
        f.out.sync(row.scope, node.span)
    result = MEANINGS[row.name](f, node, *operands)
    return DISCARD if result is None else result


def _operand(
    f: Addressing, node: t.Special, operand: Operand, arg: t.Expr | t.Reference
) -> int | _Indexed | _Whole:
    if not isinstance(arg, t.Reference):
        return f.value(arg)
    if operand.role == "row":
        return _Indexed(arg, *f.address(arg, node.count))
    if operand.role == "block":
        return _block(f, arg)
    place = f.row(arg)
    site = f.access_site(place.region, "write" if operand.is_written else "read", node)
    offset = f.out.constant(I64, 0) if place.base is None else place.base
    if operand.role != "tensor":
        return _Whole(site, partial(memory.whole_parts, site), [offset])
    if operand.is_written:
        place.region.kinds.add(site.kind)
        place.region.only_own_element, place.region.has_tile_stores = False, True
    shape = _shape(f, place.region.storage)
    return _Whole(site, partial(Tensor.flat if shape else Tensor.of_last_axes, site), [offset, *shape])


def _block(f: Addressing, block: t.Reference) -> _Indexed:
    axis = len(block.indices) - 2
    array = f.row(block, axis)
    row, col = (f.value(index) for index in block.indices[axis:])

    def locate(layout: Layout) -> int:
        height, width = shape_of(layout)
        rows = f.locate(block, axis, array, row, height)
        any_row = array._replace(shape=(array.shape or ())[1:], base=None)
        cols = f.locate(block, axis + 1, any_row, col, width)
        function = partial(_fragment_offsets, layout)
        return f.out.compute(OFFSET_BYTES * len(layout[0]), function, BATCH, rows, cols, cost=20)

    return _Indexed(block, array.region, locate)


def _fragment_offsets(layout: Layout, batch: Batch, rows: Array, cols: Array) -> Array:
    """Picks each thread's elements, given the offsets of the block's rows and columns."""
    count = len(batch.active)
    down, across = (
        spread(offsets, count)[:, ::WARP][which] for offsets, which in zip((rows, cols), layout, strict=True)
    )
    return (down + across).swapaxes(1, 2).reshape(-1, count)


def _shape(f: Addressing, tensor: t.Storage) -> list[int]:
    """The slots of a flat tensor's rows and columns."""
    assert f.kernel
    parameters = f.kernel.signature.parameters
    by_name = dict(zip([parameter.name for parameter in parameters], f.out.code.parameters, strict=True))
    shape = parameters[f.kernel.function.parameters.index(tensor)].tensor
    slots = [by_name[size] if isinstance(size, str) else f.out.constant(U64, size) for size in shape]
    return [slot for slot in slots if isinstance(slot, int)]


def _call(
    unit: type, method: Function, f: Addressing, node: t.Special, *operands: int | _Whole, cost: int = 5
) -> None:
    """Adds the step that gives the node and its operands to a method of the batch's own `unit`."""
    slots = [x if isinstance(x, int) else f.out.compute(0, x.find, BATCH, *x.slots, cost=0) for x in operands]
    f.out.perform(lambda batch, *values: method(batch.unit(unit), node, *values), *slots, cost=cost)


def _async_copy(f: Addressing, node: t.Special, target: _Indexed, source: _Indexed) -> None:
    type = target.region.storage.type.element.with_lanes(node.count)
    value = f.load(t.Element(node.span, type, source.reference), source.region, source.locate, None)
    site = f.access(target.region, "write", node)
    offsets, cost = target.locate(), 8 * node.count
    f.out.perform(lambda batch, *args: batch.unit(AsyncCopies).start(site, *args), offsets, value, cost=cost)
    f.out.flows[value].append(target.region)


def _load_fragment(is_b: bool, f: Addressing, node: t.Special, block: _Indexed) -> int:
    layout = layout_of(is_b, 2 * node.type.lanes)
    locate = partial(block.locate, layout[::-1] if node.transposed[0] else layout)
    return f.load(t.Element(node.span, node.type, block.reference), block.region, locate, None)


def _store_fragment(f: Addressing, node: t.Special, block: _Indexed, fragment: int) -> None:
    type = block.region.storage.type.element.with_lanes(FRAGMENT_LANES)
    offsets = block.locate(layout_of(is_b=False))
    f.store(t.Element(node.span, type, block.reference), block.region, offsets, fragment)


def _mma(f: Addressing, node: t.Special, *operands: int) -> int:
    def multiply(batch: Batch, *fragments: Array) -> Array:
        return multiply_fragments(batch.card, len(batch.active), *fragments)

    return f.out.compute(node.type.size, multiply, BATCH, *operands, cost=400)


def _arrive(method: Function, f: Addressing, node: t.Special, *operands: int | _Whole) -> None:
    f.out.fresh_block().signals = True
    _call(PhaseBarriers, method, f, node, *operands)


def _cluster_load(f: Addressing, node: t.Special, rank: int, row: _Indexed) -> int:
    row.region.has_remote_accesses = True
    load = partial(clusters.load, f.access(row.region, "read", node), node.type.dtype)
    slot = f.out.compute(node.type.size, load, BATCH, rank, row.locate(), cost=8 * node.count)
    f.out.flows[row.region].append(slot)
    return slot


def _cluster_store(f: Addressing, node: t.Special, rank: int, row: _Indexed, value: int) -> None:
    row.region.has_remote_accesses = True
    operands = rank, row.locate(), value
    f.out.perform(
        partial(clusters.store, f.access(row.region, "write", node)), *operands, cost=8 * node.count
    )
    for slot in operands:
        f.out.flows[slot].append(row.region)


def _wait(f: Addressing, node: t.Special, barrier: _Whole, phases: int) -> None:
    _call(PhaseBarriers, PhaseBarriers.begin_wait, f, node, barrier, phases)
    f.out.hold(PhaseBarriers, node.span)
    f.out.perform(lambda batch: batch.unit(PhaseBarriers).end_wait(barrier.site), cost=100)


def _set_registers(f: Addressing, node: t.Special) -> None:
    assert f.kernel
    _call(RegisterPool, partial(RegisterPool.change, held=f.kernel.registers), f, node)
    f.out.hold(RegisterPool, node.span)


MEANINGS: dict[str, Callable[..., int | None]] = {
    "async_copy": _async_copy,
    "prefetch": lambda f, node, element: None,
    "grid_dependency_wait": lambda f, node: None,
    "launch_dependents": lambda f, node: None,
    "async_commit": partial(_call, AsyncCopies, AsyncCopies.commit),
    "async_wait": partial(_call, AsyncCopies, AsyncCopies.wait),
    "load_fragment_a": partial(_load_fragment, False),
    "load_fragment_b": partial(_load_fragment, True),
    "store_fragment": _store_fragment,
    "mma": _mma,
    "tile_load": partial(_call, TileCopies, TileCopies.load),
    "tile_store": partial(_call, TileCopies, TileCopies.store),
    "tile_add": partial(_call, TileCopies, TileCopies.store),
    "tile_store_wait": partial(_call, TileCopies, TileCopies.wait_for_stores),
    "arrive": partial(_arrive, PhaseBarriers.arrive),
    "wait": _wait,
    "async_fence": lambda f, node: f.out.perform(basic.async_fence, cost=30),
    "mma_async": partial(_call, AsyncMmas, AsyncMmas.start),
    "mma_wait": partial(_call, AsyncMmas, AsyncMmas.wait, cost=100),
    "warpgroup_barrier": lambda f, node: f.out.perform(partial(basic.barrier, node.intrinsic.scope)),
    "set_registers": _set_registers,
    "cluster_barrier": lambda f, node: f.out.perform(clusters.barrier, cost=100),
    "cluster_load": _cluster_load,
    "cluster_store": _cluster_store,
    "cluster_arrive": partial(_arrive, PhaseBarriers.arrive_in_rank),
    "tile_multicast": partial(_call, TileCopies, TileCopies.multicast),
}
