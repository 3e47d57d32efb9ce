"""Shadow memory: checks each access to an array against the earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Generic, Literal

import numpy as np

from vyre_py.races.grouping import Array
from vyre_py.races.happens_before import HappensBefore, Semantics, Site
from vyre_py.races.history import Accesses, Conflict, History
from vyre_py.races.release_graph import NOTHING

AccessKind = Literal["read", "write", "atomic read", "atomic write"]

SHADOW_BYTES = 48
"""About what is kept for an element that is both read and written."""

_CONFLICTS: dict[AccessKind, tuple[AccessKind, ...]] = {
    "read": ("write", "atomic write"),
    "write": ("write", "read", "atomic read", "atomic write"),
    "atomic read": ("write",),
    "atomic write": ("write", "read"),
}


def racing_kinds(kinds: Set[AccessKind]) -> list[AccessKind]:
    """Those that conflict with one of them."""
    return [kind for kind in _CONFLICTS if kind in kinds and not kinds.isdisjoint(_CONFLICTS[kind])]


class Shadow(Generic[Site]):
    """For `size` elements: a buffer, or a shared array of `per_workgroup` in each workgroup of a batch.

    Only accesses of the `checked` kinds are kept. `fault` makes the exception that a race raises.
    """

    def __init__(
        self,
        order: HappensBefore[Site],
        size: int,
        per_workgroup: int | None,
        checked: list[AccessKind],
        has_atomics: bool,
        fault: Callable[[Conflict], Exception],
    ) -> None:
        self._order = order
        self._fault = fault
        self._histories = {kind: History(order, size, per_workgroup) for kind in checked}
        """Under "write" are the stores since the element's bits last changed."""
        self._overwritten = self._histories["write"].retired() if "write" in checked else None
        """The stores of the bits before those."""
        self._heads = np.zeros(size, np.int64) if has_atomics and order.graph else None

    def read(self, site: Site, threads: Array, elements: Array) -> None:
        self._check_and_add("read", Accesses(threads, elements, self._order.stamp(site, threads)))

    def write(self, site: Site, threads: Array, elements: Array, bits: Array, memory: Array) -> None:
        """Stores `bits` in `memory` too, since two stores of the same bits do not race."""
        changes = memory[elements] != bits
        memory[elements] = bits
        if self._heads is not None:
            self._heads[elements] = NOTHING
        if self._overwritten is None or not len(elements):
            return
        new = changing = Accesses(threads, elements, self._order.stamp(site, threads))
        writes = self._histories["write"]
        if not changes.all():
            changing = new.select(changes)
            self._check(self._overwritten, new.select(~changes))
        self._check(writes, changing)
        writes.move_to(self._overwritten, changing.elements)
        for history in self._histories.values():
            if history is not writes:
                self._check(history, new)
        if writes.add(new) and len(lost := np.flatnonzero(memory[elements] != bits)):
            element = int(elements[lost[0]])
            raise self._fault(Conflict(element, int(new.stamps[lost[0]]), writes.latest(element)))

    def atomic(
        self, sites: tuple[Site, Site], semantics: Semantics, threads: Array, elements: Array, wrote: Array
    ) -> None:
        """Checks atomics that have run in the order given. `sites` name those that wrote, and the others."""
        parts: dict[AccessKind, Accesses] = {}
        stamps = np.zeros(len(threads), np.int64)
        if self._histories:
            by_thread = np.argsort(threads, kind="stable")
            kinds: tuple[AccessKind, ...] = "atomic write", "atomic read"
            for kind, site, made in zip(kinds, sites, (wrote, ~wrote), strict=True):
                if len(which := by_thread[made[by_thread]]):
                    stamps[which] = self._order.stamp(site, threads[which])
                    parts[kind] = Accesses(threads[which], elements[which], stamps[which])
        # A release publishes its own access, and an acquire comes after what it learns of.
        if self._heads is not None:
            self._order.synchronise(semantics, self._heads, threads, elements, wrote, stamps)
        for kind, new in parts.items():
            self._check_and_add(kind, new)

    def start_write(self, site: Site, threads: Array, elements: Array) -> Array:
        """An asynchronous write must follow every earlier access. Returns the stamps of its start."""
        new = Accesses(threads, elements, self._order.stamp(site, threads))
        for history in self._histories.values():
            self._check(history, new)
        return new.stamps

    def _check_and_add(self, kind: AccessKind, new: Accesses) -> None:
        if kind in self._histories and len(new.elements):
            for other in _CONFLICTS[kind]:
                if other in self._histories:
                    self._check(self._histories[other], new)
            self._histories[kind].add(new)

    def _check(self, history: History, new: Accesses) -> None:
        if conflict := history.conflict(new):
            raise self._fault(conflict)
