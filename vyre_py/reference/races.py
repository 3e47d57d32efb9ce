"""Finds races, and reads of shared memory that nothing wrote."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from vyre_py.errors import KernelFault
from vyre_py.reference.code import AccessKind, AccessSite, Code, Region
from vyre_py.reference.hazards import Race, element_name, hazard, on_line
from vyre_py.reference.history import Accesses, Conflict, History
from vyre_py.reference.ordering import Order
from vyre_py.reference.releases import NOTHING
from vyre_py.reference.threads import Geometry, Threads
from vyre_py.reference.tile_checks import TileChecks
from vyre_py.reference.values import Array

if TYPE_CHECKING:
    from vyre_py.reference.memory import AtomicSite

SHADOW_BYTES = 48
"""About what the checks keep for an element that is both read and written."""

_CONFLICTS: dict[AccessKind, tuple[AccessKind, ...]] = {
    "read": ("write", "atomic write"),
    "write": ("write", "read", "atomic read", "atomic write"),
    "atomic read": ("write",),
    "atomic write": ("write", "read"),
}


def _racing_kinds(region: Region) -> list[AccessKind]:
    return [kind for kind in _CONFLICTS if kind in region.kinds and region.kinds & set(_CONFLICTS[kind])]


def can_race(region: Region, geometry: Geometry) -> bool:
    space = region.storage.space
    is_one_dimensional = geometry.grid[1:] == geometry.workgroup[1:] == (1, 1)
    if space == "global" and region.only_own_element and is_one_dimensional:
        return False
    return space in ("global", "shared") and bool(_racing_kinds(region))


class _Shadow:
    """What is known of the elements of one region: of a shared array, in every workgroup of a batch."""

    def __init__(self, region: Region, size: int, order: Order, races: bool) -> None:
        per_workgroup = region.size if region.storage.space == "shared" else None
        kinds = _racing_kinds(region) if races else []
        self.histories = {kind: History(order, size, per_workgroup) for kind in kinds}
        """Under "write" are the stores since the element's bits last changed."""
        self.overwritten = self.histories["write"].retired() if "write" in kinds else None
        """The stores of the bits before those."""
        self.written = np.zeros(size, bool) if per_workgroup else None
        self.copying: Array | None = None
        """The stamp of the start of an `async_copy` to the element that has not landed, or 0."""
        self.latest_stores = np.zeros(size, np.int64) if region.has_tile_stores else None
        """The stamp of a write to each element of a tensor: negated if it is a `tile_store`."""
        has_atomics = order.graph is not None and "atomic write" in region.kinds
        self.heads = np.zeros(size, np.int64) if has_atomics else None


class RaceDetector:
    """Checks one run of a launch. A race is raised at once, and a read of unwritten memory is kept."""

    def __init__(self, code: Code, geometry: Geometry, buffers: Mapping[Region, Array]) -> None:
        self.order = Order(code, geometry)
        self.unwritten_read: KernelFault | None = None
        self.tiles: dict[Region, TileChecks] = {}
        self._code = code
        self._geometry = geometry
        self._shared = [region for storage, region in code.regions.items() if storage.space == "shared"]
        self._shadows: dict[Region, _Shadow] = {}
        for region, bits in buffers.items():
            races = can_race(region, geometry)
            if races or (self.order.graph and "atomic write" in region.kinds):
                self._shadows[region] = _Shadow(region, len(bits), self.order, races)

    @classmethod
    def if_needed(
        cls, code: Code, geometry: Geometry, buffers: Mapping[Region, Array]
    ) -> RaceDetector | None:
        regions = code.regions.values()
        needed = any(region.storage.space == "shared" or can_race(region, geometry) for region in regions)
        return cls(code, geometry, buffers) if needed else None

    def start_batch(self, threads: Threads) -> None:
        self._threads = threads
        self.order.start_batch(threads)
        for region in self._shared:
            size = region.size * len(threads.workgroups)
            self._shadows[region] = _Shadow(region, size, self.order, can_race(region, self._geometry))
            if self.order.graph and region.storage.type.layout == "tile":
                self.tiles[region] = TileChecks(region, self.order, threads.workgroup_size)

    def watches(self, region: Region) -> bool:
        return region in self._shadows

    def read(self, site: AccessSite, threads: Array, elements: Array) -> None:
        shadow = self._shadows[site.region]
        self._check_asynchronous(site, shadow, threads, elements)
        self._require_written(site, shadow, threads, elements)
        self._check_and_add(site, shadow, Accesses(threads, elements, self.order.stamp(site, threads)))

    def write(self, site: AccessSite, threads: Array, elements: Array, bits: Array, memory: Array) -> None:
        """Stores `bits` in `memory`, and checks that."""
        shadow = self._shadows[site.region]
        self._check_asynchronous(site, shadow, threads, elements)
        changes = memory[elements] != bits
        memory[elements] = bits
        if shadow.written is not None:
            shadow.written[elements] = True
        if shadow.heads is not None:
            shadow.heads[elements] = NOTHING
        if shadow.overwritten is None or not len(elements):
            return
        new = Accesses(threads, elements, self.order.stamp(site, threads))
        writes = shadow.histories["write"]
        changing = new
        if not changes.all():
            changing = new.select(changes)
            self._report(shadow.overwritten.conflict(new.select(~changes)))
        self._report(writes.conflict(changing))
        writes.move_to(shadow.overwritten, changing.elements)
        for history in shadow.histories.values():
            if history is not writes:
                self._report(history.conflict(new))
        if writes.add(new) and len(lost := np.flatnonzero(memory[elements] != bits)):
            element = int(elements[lost[0]])
            self._report(Conflict(element, int(new.stamps[lost[0]]), writes.latest(element)))

    def atomic(self, site: AtomicSite, threads: Array, elements: Array, wrote: Array) -> None:
        """Checks atomics that have run in the order given."""
        shadow = self._shadows[site.access.region]
        self._check_asynchronous(site.access, shadow, threads, elements)
        if site.name != "atomic_store" and (site.is_used or site.name != "atomic_exchange"):
            self._require_written(site.access, shadow, threads, elements)
        if shadow.written is not None:
            shadow.written[elements[wrote]] = True
        parts, stamps = [], np.zeros(len(threads), np.int64)
        if shadow.histories:
            by_thread = np.argsort(threads, kind="stable")
            for access, made in ((site.access, wrote), (site.access._replace(kind="atomic read"), ~wrote)):
                if len(which := by_thread[made[by_thread]]):
                    stamps[which] = self.order.stamp(access, threads[which])
                    parts.append((access, Accesses(threads[which], elements[which], stamps[which])))
        # A release publishes its own access, and an acquire comes after what it learns of.
        if shadow.heads is not None:
            self.order.synchronise(site, shadow.heads, threads, elements, wrote, stamps)
        for access, new in parts:
            self._check_and_add(access, shadow, new)

    def start_write(self, site: AccessSite, threads: Array, elements: Array) -> Accesses:
        """An asynchronous write must follow every earlier access."""
        shadow = self._shadows[site.region]
        self._check_asynchronous(site, shadow, threads, elements)
        new = Accesses(threads, elements, self.order.stamp(site, threads))
        for history in shadow.histories.values():
            self._report(history.conflict(new))
        return new

    def start_copy(self, site: AccessSite, threads: Array, elements: Array) -> None:
        """No access may come between this and `end_copy`."""
        shadow, new = self._shadows[site.region], self.start_write(site, threads, elements)
        if shadow.copying is None:
            shadow.copying = np.zeros(site.region.size * len(self._threads.workgroups), np.int64)
        shadow.copying[elements] = new.stamps
        if len(lost := np.flatnonzero(shadow.copying[elements] != new.stamps)):
            self._require_landed(site, shadow, threads[lost], elements[lost])

    def end_copy(self, site: AccessSite, elements: Array) -> None:
        copying = self._shadows[site.region].copying
        assert copying is not None
        copying[elements] = 0

    def use_block(self, site: AccessSite, thread: int, block: Array) -> None:
        """What `tiles` leaves unchecked of an operation on a whole tile."""
        shadow, elements = self._shadows[site.region], block.ravel()
        threads = np.broadcast_to(thread, elements.shape)
        self._require_landed(site, shadow, threads, elements)
        if site.kind == "read":
            self._require_written(site, shadow, threads, elements)
        elif shadow.written is not None:
            shadow.written[elements] = True

    def async_fence(self, threads: Array) -> None:
        stamps = self.order.stamp(None, threads)
        for checks in self.tiles.values():
            checks.fence(threads, stamps)

    def _check_asynchronous(self, site: AccessSite, shadow: _Shadow, threads: Array, elements: Array) -> None:
        self._require_landed(site, shadow, threads, elements)
        if site.region in self.tiles:
            self.tiles[site.region].access(site, threads, elements)
        if shadow.latest_stores is not None:
            self._check_tensor(site, shadow.latest_stores, threads, elements)

    def _check_tensor(self, site: AccessSite, latest: Array, threads: Array, elements: Array) -> None:
        """Nothing orders the writes of a `tile_store` with other writes, or before anything in the kernel."""
        earlier = latest[elements]
        if (clashes := earlier != 0 if site.builtin else earlier < 0).any():
            first = clashes.argmax()
            access, write = self.order.act_now(site, threads[first]), self.order.act(abs(int(earlier[first])))
            message = (
                f"race on `{element_name(site.region, elements[first])}` between {access} and {write}:"
                " no barrier or wait orders what a tile_store writes"
            )
            fix = "write the element once in a launch, and read it only before that, or in the next launch"
            raise hazard("race", message, fix, access, write)
        if "write" in site.kind:
            latest[elements] = self.order.stamp(site, threads) * (-1 if site.builtin else 1)

    def _require_landed(self, site: AccessSite, shadow: _Shadow, threads: Array, elements: Array) -> None:
        if shadow.copying is None or not (copies := shadow.copying[elements]).any():
            return
        first = copies.argmax()
        access, copy = self.order.act_now(site, threads[first]), self.order.act(int(copies[first]))
        message = f"{access} uses `{element_name(site.region, elements[first])}` before the wait for {copy}"
        fix = "first call async_commit(), and async_wait(N) with N no more than the groups committed later"
        if access.thread != copy.thread:
            fix += "; then barrier(), since another thread made the copy"
        raise hazard("not-waited", message, fix, access, copy)

    def _check_and_add(self, site: AccessSite, shadow: _Shadow, new: Accesses) -> None:
        if site.kind in shadow.histories and len(new.elements):
            for kind in _CONFLICTS[site.kind]:
                if kind in shadow.histories:
                    self._report(shadow.histories[kind].conflict(new))
            shadow.histories[site.kind].add(new)

    def _require_written(self, site: AccessSite, shadow: _Shadow, threads: Array, elements: Array) -> None:
        if shadow.written is None or self.unwritten_read or (written := shadow.written[elements]).all():
            return
        first = written.argmin()
        thread, name = self._threads.global_id(threads[first]), element_name(site.region, elements[first])
        where = on_line(site.span, site.calls) if site.calls else ""
        message = f"thread {thread} reads the shared `{name}`{where}, which nothing has written"
        fix = "shared arrays start with no value: store to the element first, then call barrier()"
        self.unwritten_read = KernelFault(message, fix, site.span, kind="uninitialised", thread=thread)

    def _report(self, conflict: Conflict | None) -> None:
        if conflict is None:
            return
        order, (element, earlier, later) = self.order, conflict
        first = order.site(earlier), order.global_id(earlier)
        second = order.site(later), order.global_id(later)
        raise Race(element, *first, *second, order.common_scope(earlier, later)).fault(self._code)
