"""Runs in which one thread is as late as it can be. They show whether the others really wait for it."""

from __future__ import annotations

import numpy as np

from vyre_py.races.handoffs import Handoff
from vyre_py.reference.kernel.code import Block
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.values import Array

_IDLE_ROUNDS = 32
"""A spin that counts its tries never repeats its state. It is taken for blocked after so many rounds."""

Delay = Handoff[int]
"""A thread to hold back once it has run the block at `site`, and a workgroup to run beside it."""


class Straggler:
    """Passes an atomic write, a barrier or an arrival only when every other thread is blocked or finished."""

    def __init__(self, delay: Delay, batch: Batch, most_work: int) -> None:
        threads = batch.threads
        self._batch = batch
        self._position = delay.site
        self._thread = threads.workgroups.searchsorted(delay.workgroup) * threads.workgroup_size + delay.local
        self._most_work = most_work
        self._has_started = False
        self._may_pass = False
        self._states: set[bytes] = set()
        self._time = self._idle_rounds = 0

    @property
    def is_late(self) -> bool:
        """In the end it keeps pace again, so that a true deadlock is named."""
        return self._has_started and self._batch.work < self._most_work

    def note_run(self, position: int, active: Array) -> None:
        if position == self._position and self._thread in active:
            self._has_started = True

    def stops_before(self, block: Block, active: Array) -> Array:
        """Marks the straggler, if it has to stop."""
        marked: Array = active == (self._thread if self.is_late and (block.signals or block.syncs) else -1)
        if self._may_pass and marked.any():
            self._may_pass = False
            return np.zeros(1, bool)
        return marked

    def others_are_blocked(self, state: bytes) -> bool:
        """Asked at the end of each round, with the digest of the threads' state."""
        time = self._batch.detector.order.now if self._batch.detector else 0
        self._idle_rounds = self._idle_rounds + 1 if time == self._time else 0
        self._time = time
        recurs = state in self._states
        self._states.add(state)
        return recurs or self._idle_rounds > _IDLE_ROUNDS or not self.is_late

    def let_pass(self) -> None:
        self._may_pass, self._idle_rounds = True, 0
        self._states.clear()
