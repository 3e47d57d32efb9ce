"""Carries happens-before through a phase barrier, and finds where its phases could be confused.

The hardware tells phases apart only by parity. So every wait and arrival must be pinned to its phase by
happens-before, whichever order the threads happened to run in here.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict

import attrs
import numpy as np

from vyre_py.errors import KernelFault
from vyre_py.ir.intrinsics import WARP
from vyre_py.races.happens_before import Event
from vyre_py.races.release_graph import NOTHING
from vyre_py.reference.kernel.code import AccessSite
from vyre_py.reference.kernel.faults import Act, Order, hazard
from vyre_py.reference.values import Array


@attrs.define(eq=False)
class Phase:
    """Phases count from 1. Phase 0 is complete from the start."""

    barrier: str
    number: int
    node: int = NOTHING
    """What its arrivals, and those of earlier phases, released."""
    latest_arrival: Act | None = None
    end: Event | None = None
    waits: list[tuple[Array, Array]] = attrs.Factory(list)
    """The threads that have returned from a wait for it, and their stamps."""

    def first_unaware(self, threads: Array) -> int | None:
        """A thread that is not ordered after a wait for this phase."""
        if self.number == 0:
            return None
        return self.end.first_unaware(threads) if self.end else int(threads[0])


MmaWaits = defaultdict[int, list[int]]
"""The stamps of each subgroup's `mma_wait`s. They order no memory, but every lane takes part."""


class PhaseChecks:
    """For one barrier of one workgroup."""

    def __init__(self, name: str, order: Order, mma_waits: MmaWaits) -> None:
        self._name = name
        self._order = order
        self._mma_waits = mma_waits
        self._before = self._last = Phase(name, 0)
        self.open = Phase(name, 1)

    def arrive(self, site: AccessSite, threads: Array) -> None:
        if (thread := self._last.first_unaware(threads)) is not None:
            arrival, number = self._order.act_now(site, thread), self._last.number
            message = (
                f"{arrival} is meant for phase {number + 1} of `{self._name}`, but may count toward phase"
                f" {number}: no wait for that phase comes before it"
            )
            fix = (
                "declare the barrier with the number of arrivals in one phase, and order each arrival after"
                " a wait for the phase before, as through a second barrier"
            )
            raise self._skipped(message, fix, arrival, self._last)
        self.open.node = self._order.release_into(self.open.node, threads)
        self.open.latest_arrival = self._order.act_now(site, threads[-1])

    def complete(self) -> None:
        phase = self.open
        for threads, stamps in self._last.waits:
            self._require_returned(threads, stamps)
        self._last.waits.clear()
        phase.end, phase.node = self._order.event_after(phase.node)
        self._before, self._last = self._last, phase
        self.open = Phase(self._name, phase.number + 1, phase.node)

    def begin_wait(self, site: AccessSite, threads: Array, number: int) -> None:
        self._require_not_overtaken(site, threads, number)
        known = {phase.number: phase for phase in (self._before, self._last)}
        previous = known.get(max(number - 1, 0), self.open)
        if (thread := previous.first_unaware(threads)) is not None:
            wait = self._order.act_now(site, thread)
            message = (
                f"{wait} is for phase {number} of `{self._name}`, but phase {number - 1} may not be complete:"
                f" the hardware would take phase {number - 2} for it"
            )
            fix = f"wait for every phase in turn, counting from 1: first for phase {number - 1}"
            raise self._skipped(message, fix, wait, previous)

    def end_wait(self, site: AccessSite, threads: Array, number: int) -> None:
        self._require_not_overtaken(site, threads, number)
        phase = self._last
        if phase.end:
            self._order.acquire(threads, phase.node)
            phase.end.note_aware(threads)
        phase.waits.append((threads, self._order.stamp(site, threads)))

    def _require_not_overtaken(self, site: AccessSite, threads: Array, number: int) -> None:
        if number < self._last.number:
            raise self._overtaken(self._order.act_now(site, threads[0]), number, self._last)

    def _require_returned(self, threads: Array, stamps: Array) -> None:
        """The waits for the last phase must precede an arrival of the one that now completes."""
        subgroups = threads // WARP
        for subgroup in np.unique(subgroups).tolist():
            waits = stamps[subgroups == subgroup]
            mma_waits = self._mma_waits[subgroup]
            k = bisect(mma_waits, waits[0])
            if k < len(mma_waits) and self._order.includes(self.open.node, np.array([mma_waits[k]]))[0]:
                continue
            if not (returned := self._order.includes(self.open.node, waits)).all():
                wait = self._order.act(int(waits[returned.argmin()]))
                raise self._overtaken(wait, self._last.number, self.open)

    def _overtaken(self, wait: Act, number: int, later: Phase) -> KernelFault:
        message = (
            f"{wait} is for phase {number} of `{self._name}`, but phase {later.number} may complete before"
            " it returns: it would then never end"
        )
        fix = (
            "give the number of phases that must be complete, and hold an arrival of the next phase back"
            " until every thread that waits has returned, as through a second barrier"
        )
        return self._skipped(message, fix, wait, later)

    def _skipped(self, message: str, fix: str, at_fault: Act, phase: Phase) -> KernelFault:
        others = [phase.latest_arrival] if phase.latest_arrival else []
        for arrival in others:
            message += f"; the latest arrival of phase {phase.number} is {arrival}"
        return hazard("skipped-phase", message, fix, at_fault, *others)
