"""Tile loads, tile stores and warpgroup products. Each takes effect at its wait, and no sooner."""

from __future__ import annotations

from collections import defaultdict, deque
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from vyre_py.errors import KernelFault
from vyre_py.ir import typed as t
from vyre_py.ir.cards import rounding_of
from vyre_py.ir.intrinsics import FRAGMENT, WARP, WARPGROUP
from vyre_py.reference.arithmetic import tensor_core
from vyre_py.reference.checks.tiles import AsyncRead
from vyre_py.reference.kernel.code import AccessSite, Region
from vyre_py.reference.kernel.faults import Act, element_name, hazard
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.steps.clusters import in_rank, ranks_in
from vyre_py.reference.steps.memory import Parts
from vyre_py.reference.steps.phase_barriers import PhaseBarriers
from vyre_py.reference.values import Array, spread

_COLUMN_BYTES = 16
_TERMS_PER_WORK = 200
_ROWS = 64
"""Of a warpgroup's product."""


class Tile(NamedTuple):
    region: Region
    start: int
    """Its first element in the batch's memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.region.storage.type.shape or ())[-2:]

    def bits(self, batch: Batch) -> Array:
        rows, cols = self.shape
        return batch.memory[self.region][self.start : self.start + rows * cols].reshape(rows, cols)

    def matrix(self, batch: Batch, is_transposed: bool) -> Array:
        values = self.bits(batch).view(self.region.storage.type.element.dtype)
        return values.T if is_transposed else values

    def elements(self) -> Array:
        rows, cols = self.shape
        return np.arange(self.start, self.start + rows * cols).reshape(rows, cols)


class Tensor(NamedTuple):
    """The matrix that each thread names."""

    site: AccessSite
    start: Array
    """Negative if its indices are out of range."""
    rows: Array
    cols: Array
    stride: Array

    @classmethod
    def flat(cls, site: AccessSite, batch: Batch, start: Array, rows: Array, cols: Array) -> Tensor:
        return cls(site, start, rows, cols, cols)

    @classmethod
    def of_last_axes(cls, site: AccessSite, batch: Batch, start: Array) -> Tensor:
        shape, strides = batch.layouts[site.region]
        return cls(site, start, *np.array([[shape[-2]], [shape[-1]], [strides[-2]]]))


class _Transfer(NamedTuple):
    """A tile, and the block of a tensor that it stands for."""

    thread: int
    tile: Tile
    inside: tuple[slice, slice]
    """The part of the tile that lies in the tensor."""
    tensor: Region
    tensor_elements: Array
    adds: bool = False


class TileCopies:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._stores: defaultdict[int, deque[tuple[_Transfer, AsyncRead | None]]] = defaultdict(deque)
        self._loads: dict[Tile, Act] = {}
        """With checks, those that have not landed."""

    def _transfers(self, tiles: Parts, tensor: Tensor, *corner: Array) -> list[_Transfer]:
        batch, site, transfers = self._batch, tiles.site, []
        columns = (batch.active, tiles.starts, *corner, *tensor[1:])
        by_thread = zip(*(spread(column, len(batch.active)).tolist() for column in columns), strict=True)
        for thread, start, row, col, first, rows, cols, stride in by_thread:
            self._require_aligned(site, thread, col)
            tile = Tile(site.region, start)
            row, col = min(row, rows) if first >= 0 else rows, min(col, cols)
            height, width = min(tile.shape[0], rows - row), min(tile.shape[1], cols - col)
            elements = first + np.arange(row, row + height)[:, None] * stride + np.arange(col, col + width)
            inside = slice(height), slice(width)
            transfers.append(_Transfer(thread, tile, inside, tensor.site.region, elements))
            batch.work += 200
        return transfers

    def _require_aligned(self, site: AccessSite, thread: int, col: int) -> None:
        multiple = _COLUMN_BYTES // site.region.storage.type.element.size
        if col % multiple:
            global_id = self._batch.threads.global_id(thread)
            message = f"thread {global_id} gives {site.builtin} the column {col}, no multiple of 16 bytes"
            fix = f"start the block at a multiple of {multiple} elements"
            raise KernelFault(message, fix, site.span, kind="misaligned", thread=global_id)

    def load(
        self,
        node: t.Special,
        tiles: Parts,
        tensor: Tensor,
        row: Array,
        col: Array,
        barriers: Parts,
        only: Array | None = None,
    ) -> None:
        batch, site, arrival = self._batch, tiles.site, barriers.site
        transfers = self._transfers(tiles, tensor, row, col)
        loads = zip(transfers, barriers.starts.tolist(), strict=True)
        for transfer, element in loads if only is None else compress(loads, only):
            barrier = batch.unit(PhaseBarriers).at(arrival.region, element)
            if batch.detector and barrier.checks:
                start, thread = transfer.tile.start, transfer.thread
                batch.detector.tiles[site.region].start_load(site, start, thread, barrier.checks.open)
                batch.detector.use_block(site, thread, transfer.tile.elements())
                self._loads[transfer.tile] = batch.detector.order.act_now(site, thread)
            barrier.landings.append((barrier.completed + 1, partial(self._land, transfer)))
            barrier.arrive(arrival, np.array([transfer.thread]))

    def multicast(
        self,
        node: t.Special,
        masks: Array,
        tiles: Parts,
        tensor: Tensor,
        row: Array,
        col: Array,
        barriers: Parts,
    ) -> None:
        """It is a load by the same thread into each of the workgroups."""
        for rank, is_named in ranks_in(tiles.site, self._batch, masks):
            targets, signals = (in_rank(parts, self._batch, rank) for parts in (tiles, barriers))
            self.load(node, targets, tensor, row, col, signals, only=is_named)

    def _land(self, transfer: _Transfer) -> None:
        bits = transfer.tile.bits(self._batch)
        self._loads.pop(transfer.tile, None)
        bits[:] = 0
        bits[transfer.inside] = self._batch.memory[transfer.tensor][transfer.tensor_elements]

    def store(self, node: t.Special, tensor: Tensor, row: Array, col: Array, tiles: Parts) -> None:
        detector, site = self._batch.detector, tiles.site
        for transfer in self._transfers(tiles, tensor, row, col):
            thread, reading = transfer.thread, None
            if detector:
                reading = AsyncRead(detector.order.act_now(site, thread), np.array([thread]))
                detector.tiles[site.region].start_reading(site, transfer.tile.start, reading)
                detector.use_block(site, thread, transfer.tile.elements()[transfer.inside])
                written = transfer.tensor_elements.ravel()
                detector.start_write(tensor.site, np.full(len(written), thread), written)
            self._stores[thread].append((transfer._replace(adds=node.intrinsic.name == "tile_add"), reading))

    def wait_for_stores(self, node: t.Special) -> None:
        for thread in sorted(self._stores.keys() & self._batch.active.tolist()):
            while len(self._stores[thread]) > node.count:
                transfer, reading = self._stores[thread].popleft()
                self._write(transfer)
                if reading and self._batch.detector:
                    reading.ends = self._batch.detector.order.announce(reading.threads)

    def finish(self) -> None:
        """The end of the kernel waits for every store, but for no load."""
        for tile, load in self._loads.items():
            message = (
                f"nothing waits for {load}: it may still write `{element_name(*tile, 2)}` when the workgroup"
                " has ended, and its shared memory is another's"
            )
            raise hazard("not-waited", message, "wait for the load's phase, or do not start it", load)
        for stores in self._stores.values():
            for transfer, _ in stores:
                self._write(transfer)

    def _write(self, transfer: _Transfer) -> None:
        _, tile, inside, tensor, elements, adds = transfer
        memory, bits = self._batch.memory[tensor], tile.bits(self._batch)[inside]
        if adds:
            with np.errstate(all="ignore"):
                bits = (memory[elements].view(np.float32) + bits.view(np.float32)).view(bits.dtype)
        memory[elements] = bits


class _Mma(NamedTuple):
    site: AccessSite
    """Its write to the accumulator."""
    factors: list[tuple[Tile, bool]]
    """With whether each is transposed. The first may be a `var` array of fragments."""
    accumulates: bool
    reading: AsyncRead | None


def _held(batch: Batch, array: Tile, first: int) -> Array:
    """A warpgroup's `var` array, in place, as [element of a fragment, fragment, thread]."""
    count, lanes = array.shape
    memory = batch.memory[array.region].view(array.region.storage.type.element.dtype)
    by_thread = memory.reshape(-1, batch.threads.count)[array.start :][: count * lanes]
    return by_thread.reshape(count, lanes, -1)[..., first : first + WARPGROUP].swapaxes(0, 1)


def _as_matrix(held: Array) -> Array:
    blocks = tensor_core.to_matrices(held.reshape(len(held), -1))
    return blocks.reshape(held.shape[1], _ROWS, -1).swapaxes(0, 1).reshape(_ROWS, -1)


class AsyncMmas:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._pending: defaultdict[int, deque[_Mma]] = defaultdict(deque)
        """By the first thread of the warpgroup."""

    def start(self, node: t.Special, accumulator: Parts, a: Parts, b: Parts, accumulates: Array) -> None:
        batch, detector, site = self._batch, self._batch.detector, accumulator.site
        for position in range(0, len(batch.active), WARPGROUP):
            threads = batch.active[position : position + WARPGROUP]
            reading = AsyncRead(detector.order.act_now(site, threads[0]), threads) if detector else None
            product = _Mma(site, [], bool(spread(accumulates, len(batch.active))[position]), reading)
            for factor, is_transposed in zip((a, b), node.transposed[1:3], strict=True):
                region, start = factor.site.region, int(factor.starts[position])
                is_tile = region.storage.space == "shared"
                tile = Tile(region, start if is_tile else start // batch.threads.count)
                product.factors.append((tile, is_transposed))
                if detector and reading and is_tile:
                    detector.tiles[region].start_reading(factor.site, start, reading)
                    detector.use_block(factor.site, threads[0], tile.elements())
            self._pending[int(threads[0])].append(product)
            batch.work += 200

    def wait(self, node: t.Special) -> None:
        batch = self._batch
        for threads in batch.active.reshape(-1, WARPGROUP):
            first = int(threads[0])
            ends = batch.detector.order.announce(threads) if batch.detector else []
            for leader, end in zip(threads[::WARP].tolist(), ends, strict=False):
                batch.unit(PhaseBarriers).mma_waits[leader // WARP].append(end.stamp)
            while len(self._pending[first]) > node.count:
                product = self._pending[first].popleft()
                self._multiply(product, first)
                if product.reading:
                    product.reading.ends = ends

    def _multiply(self, product: _Mma, first: int) -> None:
        batch = self._batch
        a, b = (
            factor.matrix(batch, is_transposed)
            if factor.region.storage.space == "shared"
            else _as_matrix(_held(batch, factor, first))
            for factor, is_transposed in product.factors
        )
        held = _held(batch, Tile(product.site.region, 0), first)
        before = _as_matrix(held if product.accumulates else np.zeros_like(held))
        rounding, b = rounding_of(batch.card, 8 * a.itemsize, is_warpgroup=True), b[:, : before.shape[1]]
        after = tensor_core.multiply(a[None], b[None], before[None], rounding)[0]
        blocks = after.reshape(_ROWS, -1, FRAGMENT).swapaxes(0, 1).reshape(-1, FRAGMENT, FRAGMENT)
        held[:] = tensor_core.to_fragments(blocks).reshape(held.shape)
        batch.work += _ROWS * b.size // _TERMS_PER_WORK

    def require_done(self, site: AccessSite) -> None:
        """Comes before every ordinary use of an accumulator, and every write to another `var` array."""
        batch, name = self._batch, site.region.storage.name
        for first, pending in self._pending.items() if batch.detector else ():
            for later, product in enumerate(reversed(pending)):
                is_result = product.site.region is site.region
                if not is_result and (
                    site.kind != "write" or product.factors[0][0].region is not site.region
                ):
                    continue
                users = batch.active[batch.active & -WARPGROUP == first]
                if not (batch.detector and product.reading and len(users)):
                    break
                use, act = batch.detector.order.act_now(site, users[0]), product.reading.act
                fix = f"first call mma_wait({later})"
                if is_result:
                    raise hazard(
                        "not-waited", f"{use} uses `{name}` before the wait for {act}", fix, use, act
                    )
                raise hazard(
                    "in-use", f"{use} overwrites `{name}` while {act} may still read it", fix, use, act
                )
