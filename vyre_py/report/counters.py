"""Counts what the simulator shows, by source line."""

from __future__ import annotations

from collections import defaultdict

import attrs
import numpy as np

from vyre_py.ir.numbers import ceil_div
from vyre_py.ptx.lines import Place
from vyre_py.report import transactions
from vyre_py.report.listing import Listing
from vyre_py.simulator.observing import Access, Lanes
from vyre_py.simulator.scalars import Array

_MERGED_SIZES = (16, 8)
_THREADS_IN_AN_EVENT = 1024


@attrs.define
class GlobalCount:
    """A request is one instruction of one warp. `size` and `stride` are those of the most wasteful one."""

    requests: int = 0
    sectors: int = 0
    least_sectors: int = 0
    most_waste: int = 0
    size: int = 0
    stride: int | None = None


@attrs.define
class SharedCount:
    """`size` and `stride` are those of the request with the most ways."""

    requests: int = 0
    wavefronts: int = 0
    ways: int = 0
    size: int = 0
    stride: int | None = None


@attrs.define
class BranchCount:
    executed: int = 0
    divergent: int = 0
    lone: int = 0
    """The divergent ones in which a single lane left all the others."""


@attrs.define
class LineCount:
    """The accesses are by kind."""

    globals: defaultdict[str, GlobalCount] = attrs.Factory(lambda: defaultdict(GlobalCount))
    shared: defaultdict[str, SharedCount] = attrs.Factory(lambda: defaultdict(SharedCount))
    branches: BranchCount = attrs.Factory(BranchCount)
    uses_local_memory: bool = False


class SampleIsFull(Exception):
    """Ends a run that has shown enough."""


class Counters:
    """An observer for the simulator."""

    def __init__(self, ptx: str) -> None:
        self.listing = Listing(ptx)
        self.start(None)

    def start(self, most_events: int | None) -> None:
        self.lines: defaultdict[Place, LineCount] = defaultdict(LineCount)
        self.merged: set[Place] = set()
        """The places with an access that the assembler joins to another."""
        self._events = 0
        self._most_events = most_events

    def access(self, line: int, access: Access, addresses: Lanes) -> None:
        if access.space != "param":
            self._spend(addresses)
        if access.space == "global":
            _count_global(self._at(line).globals[access.kind], transactions.by_warp(addresses), access.size)
        elif access.space == "shared":
            if size := self._merged_size(line, addresses.value, access.size):
                table = transactions.by_warp(addresses)
                _count_shared(self._at(line).shared[access.kind], table, access, size)
            else:
                self.merged.add(self.listing.places[line])
        elif access.space == "local":
            self._at(line).uses_local_memory = True

    def branch(self, line: int, conditions: Lanes) -> None:
        self._spend(conditions)
        count, table = self._at(line).branches, transactions.by_warp(conditions)
        fewer = np.minimum((table == 0).sum(axis=1), (table == 1).sum(axis=1))
        count.executed += len(table)
        count.divergent += int(np.count_nonzero(fewer))
        count.lone += int(np.count_nonzero(fewer == 1))

    def _spend(self, lanes: Lanes) -> None:
        self._events += ceil_div(len(lanes.lane), _THREADS_IN_AN_EVENT)
        if self._most_events is not None and self._events > self._most_events:
            raise SampleIsFull

    def _at(self, line: int) -> LineCount:
        return self.lines[self.listing.places[line]]

    def _merged_size(self, line: int, addresses: Array, size: int) -> int:
        """The assembler makes one access of neighbours that fill 8 or 16 aligned bytes.

        The first of them gets its size, and the others 0, as does a load that repeats an earlier one.
        """
        if line in self.listing.repeats:
            return 0
        if size < transactions.BANK_BYTES or line not in self.listing.neighbours:
            return size
        offset, offsets = self.listing.neighbours[line]
        for wide in _MERGED_SIZES:
            within = int(addresses[0]) % wide
            is_filled = offsets.issuperset(range(offset - within, offset - within + wide, size))
            if wide > size and is_filled and (addresses % wide == within).all():
                return 0 if within else wide
        return size


def _count_global(count: GlobalCount, addresses: Array, size: int) -> None:
    sectors, least = transactions.sectors(addresses), transactions.least_sectors(addresses, size)
    count.requests += len(addresses)
    count.sectors += int(sectors.sum())
    count.least_sectors += int(least.sum())
    worst = int((sectors - least).argmax())
    if (waste := int(sectors[worst] - least[worst])) > count.most_waste:
        count.most_waste, count.size, count.stride = waste, size, transactions.stride(addresses[worst])


def _count_shared(count: SharedCount, addresses: Array, access: Access, merged_size: int) -> None:
    ways = transactions.ways(addresses, merged_size)
    count.requests += len(addresses)
    wavefronts = transactions.load_wavefronts(addresses, merged_size) if access.kind == "load" else ways
    count.wavefronts += int(wavefronts.sum())
    if merged_size != access.size and ways.max() > 1:
        # A conflict that merging does not cure is told as the source has it.
        ways = transactions.ways(addresses, access.size)
    if ways.max() > count.ways:
        worst = int(ways.max(axis=1).argmax())
        count.ways, count.size, count.stride = (
            int(ways.max()),
            access.size,
            transactions.stride(addresses[worst]),
        )
