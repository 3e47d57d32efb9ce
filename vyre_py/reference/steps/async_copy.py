"""Asynchronous copies from a buffer to a shared array. Their data lands at the wait, and no sooner."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from vyre_py.ir import typed as t
from vyre_py.reference.kernel.code import AccessSite
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.steps.memory import scatter, stores
from vyre_py.reference.values import Array


class _Copy(NamedTuple):
    """What one step started, element by element."""

    site: AccessSite
    threads: Array
    elements: Array
    bits: Array
    groups: Array
    """The number of groups that the thread had committed by then."""

    def select(self, which: Array) -> _Copy:
        return self if which.all() else _Copy(self.site, *(column[which] for column in self[1:]))


class AsyncCopies:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._committed = np.zeros(batch.threads.count, np.int64)
        self._pending: list[_Copy] = []

    def start(self, site: AccessSite, offsets: Array, value: Array) -> None:
        batch = self._batch
        threads, elements, bits = stores(site.region, batch, offsets, value)
        if len(threads):
            if batch.detector:
                batch.charge(60)
                batch.detector.start_copy(site, threads, elements)
            self._pending.append(_Copy(site, threads, elements, bits, self._committed[threads]))

    def commit(self, node: t.Special) -> None:
        self._committed[self._batch.active] += 1

    def wait(self, node: t.Special) -> None:
        batch = self._batch
        due = np.zeros(batch.threads.count, np.int64)
        due[batch.active] = self._committed[batch.active] - node.count
        pending, self._pending = self._pending, []
        batch.charge(5 * len(pending))
        for copy in pending:
            lands = copy.groups < due[copy.threads]
            if lands.any():
                self._land(copy.select(lands))
            if not lands.all():
                self._pending.append(copy.select(~lands))

    def _land(self, copy: _Copy) -> None:
        if self._batch.detector:
            self._batch.detector.end_copy(copy.site, copy.elements)
        scatter(copy.site, self._batch, copy.threads, copy.elements, copy.bits)
