"""Holds the operations on whole tiles, and the ordinary accesses to them, to happens-before."""

from __future__ import annotations

from math import prod

import attrs
import numpy as np

from vyre_py.races.happens_before import Event
from vyre_py.reference.checks.phase_barriers import Phase
from vyre_py.reference.kernel.code import AccessSite, Region
from vyre_py.reference.kernel.faults import Act, Order, element_name, hazard
from vyre_py.reference.values import Array

_BARRIERS = "warpgroup_barrier(), barrier(), or an arrive and its wait"
_WAITS = {"mma_async": "mma_wait", "tile_store": "tile_store_wait", "tile_add": "tile_store_wait"}


@attrs.define(eq=False)
class AsyncRead:
    """A product or a store. It reads its tiles from its start until its wait."""

    act: Act
    threads: Array
    ends: list[Event] = attrs.Factory(list)
    """Empty until its wait; then one for each subgroup of a product, or one for a store."""

    def first_unaware(self, threads: Array) -> int | None:
        if not self.ends:
            return int(threads[0])
        others = threads[(threads < self.threads[0]) | (threads > self.threads[-1])]
        return next((thread for end in self.ends if (thread := end.first_unaware(others)) is not None), None)


class _Tile:
    def __init__(self, name: str, workgroup_size: int) -> None:
        self.name = name
        self.load: tuple[Act, Phase] | None = None
        self.readings: dict[tuple[str, int], AsyncRead] = {}
        """The latest of each kind by each thread or warpgroup: they end in order."""
        self.reads, self.writes, self.fences = np.zeros((3, workgroup_size), np.int64)
        """Since the load: each thread's latest ordinary read and write, and the fence that followed."""


class TileChecks:
    """For one array of tiles, in every workgroup of a batch."""

    def __init__(self, region: Region, order: Order) -> None:
        self._region = region
        self._order = order
        self._tile_size = prod((region.storage.type.shape or ())[-2:])
        self._tiles: dict[int, _Tile] = {}

    def _tile(self, start: int) -> _Tile:
        if start not in self._tiles:
            self._tiles[start] = _Tile(element_name(self._region, start, 2), self._order.workgroup_size)
        return self._tiles[start]

    def access(self, site: AccessSite, threads: Array, elements: Array) -> None:
        """An ordinary one."""
        tiles = elements // self._tile_size
        for number in np.flatnonzero(np.bincount(tiles)).tolist():
            tile = self._tile(number * self._tile_size)
            users = np.flatnonzero(np.bincount(threads[tiles == number]))
            if writes := "write" in site.kind:
                self._require_unused(site, tile, users)
            self._require_landed(site, tile, users)
            latest = tile.writes if writes else tile.reads
            latest[users % self._order.workgroup_size] = self._order.stamp(site, users)

    def fence(self, threads: Array, stamps: Array) -> None:
        workgroups, local = np.divmod(threads, self._order.workgroup_size)
        for start, tile in self._tiles.items():
            if (unfenced := tile.writes > tile.fences).any():
                first = unfenced[local] & (workgroups == start // self._region.size)
                tile.fences[local[first]] = stamps[first]

    def start_reading(self, site: AccessSite, start: int, reading: AsyncRead) -> None:
        tile = self._tile(start)
        self._require_landed(site, tile, reading.threads)
        self._require_fenced(site, tile, reading.threads)
        tile.readings[reading.act.what, int(reading.threads[0])] = reading

    def start_load(self, site: AccessSite, start: int, thread: int, phase: Phase) -> None:
        tile, threads = self._tile(start), np.array([thread])
        load = self._order.act_now(site, thread)
        if not tile.load and not tile.writes.any():
            self._require_unread(tile, load, threads)
        self._require_unused(site, tile, threads)
        self._require_landed(site, tile, threads)
        if unordered := self._order.first_unordered(tile.reads, threads):
            read = self._order.act(unordered[0])
            message = f"{load} overwrites `{tile.name}`, and {read} may come later"
            raise hazard("in-use", message, f"put {_BARRIERS} between the two", load, read)
        self._require_fenced(site, tile, threads)
        tile = self._tiles[start] = _Tile(tile.name, self._order.workgroup_size)
        tile.load = load, phase

    def _require_unread(self, tile: _Tile, load: Act, threads: Array) -> None:
        """A read of a tile that held nothing yet, in no order with this load, was meant to follow it."""
        early = [r.act for r in tile.readings.values() if r.first_unaware(threads) is not None]
        if unordered := self._order.first_unordered(tile.reads, threads):
            early.append(self._order.act(unordered[0]))
        if early:
            message = f"{early[0]} uses `{tile.name}` before the wait for {load}"
            raise hazard("not-waited", message, "first wait for the load's barrier", early[0], load)

    def _require_landed(self, site: AccessSite, tile: _Tile, threads: Array) -> None:
        if not tile.load:
            return
        load, phase = tile.load
        if (thread := phase.first_unaware(threads)) is not None:
            use = self._order.act_now(site, thread)
            verb = "uses"
            fix = f"first wait({phase.barrier}, {phase.number}), or synchronise with a thread that has"
            if site.builtin in ("tile_load", "tile_multicast"):
                verb = "overwrites"
                fix = "load a tile from one thread, and again only after a wait for its readers' arrivals"
            message = f"{use} {verb} `{tile.name}` before the wait for {load}"
            raise hazard("not-waited", message, fix, use, load)

    def _require_unused(self, site: AccessSite, tile: _Tile, threads: Array) -> None:
        for reading in tile.readings.values():
            if (thread := reading.first_unaware(threads)) is not None:
                write, reader = self._order.act_now(site, thread), reading.act
                message = f"{write} overwrites `{tile.name}` while {reader} may still read it"
                whose = "each of its four subgroups" if reader.what == "mma_async" else "its thread"
                fix = (
                    f"first let {whose} pass the {_WAITS[reader.what]} that covers it,"
                    f" and only then tell the writer, with {_BARRIERS}"
                )
                raise hazard("in-use", message, fix, write, reader)

    def _require_fenced(self, site: AccessSite, tile: _Tile, threads: Array) -> None:
        """Every ordinary write needs a fence by its thread, which must precede the operation."""
        unfenced = tile.writes > tile.fences
        if not unfenced.any() and not self._order.first_unordered(tile.fences, threads):
            return
        if unordered := self._order.first_unordered(tile.writes, threads):
            write, use = self._order.act(unordered[0]), self._order.act_now(site, unordered[1])
            message = f"race on `{tile.name}`: of {use} and {write}, neither happens before the other"
            raise hazard(
                "race", message, f"after the write, put async_fence() and then {_BARRIERS}", use, write
            )
        writer, thread = int(unfenced.argmax()), int(threads[0])
        if late := self._order.first_unordered(tile.fences * ~unfenced, threads):
            writer, thread = int(np.argmax(tile.fences == late[0])), late[1]
        write, use = self._order.act(int(tile.writes[writer])), self._order.act_now(site, thread)
        message = f"{use} follows {write} to `{tile.name}` with no async_fence() between them"
        fix = "call async_fence() in every thread that wrote, after its writes and before it synchronises"
        raise hazard("missing-fence", message, fix, use, write)
