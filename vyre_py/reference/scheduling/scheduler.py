"""Decides which threads run next.

The threads at the lowest position go first, so that those which a branch has parted meet again. Threads are
suspended where their group has not arrived yet, before a blocker, and at the backward jump of a loop that
may be waiting.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import chain
from typing import Any

import numpy as np

from vyre_py.reference.kernel.code import BATCH, END, Block
from vyre_py.reference.kernel.threads import Variables
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.scheduling.stragglers import Straggler
from vyre_py.reference.scheduling.watchdog import Watchdog, digest
from vyre_py.reference.values import Array

Positions = dict[int, Array]
"""The threads at each position."""


class Scheduler:
    def __init__(
        self, batch: Batch, scalars: Sequence[Array], watchdog: Watchdog | None, straggler: Straggler | None
    ) -> None:
        self._code = code = batch.code
        self._batch = batch
        self._threads = batch.threads
        self._watchdog = watchdog
        self._straggler = straggler
        self._slots: list[Any] = list(code.slots)
        self._slots[BATCH] = batch
        self._variables = Variables(batch.threads.everyone, code.expiry)
        for slot, value in zip([p for p in code.parameters if isinstance(p, int)], scalars, strict=True):
            if slot in code.expiry:
                self._variables.write(slot, batch.threads.everyone, value)
        self._queue = [0]
        self._ready: Positions = {0: batch.threads.everyone}
        self._syncing: Positions = {}
        """Waiting for the rest of their group."""
        self._held: Positions = {}
        """Before a blocker."""
        self._yielded: Positions = {}
        """At the start of a loop, until all others have had their turn."""
        self._delayed: Positions = {}
        """Before an atomic, at the whim of a seeded schedule."""
        self._late: Positions = {}
        """The straggler, until the others are blocked."""
        self._set_aside: Positions = {}
        """Until the one workgroup that the watchdog follows has finished."""

    def run(self) -> list[Array]:
        """Runs every thread to its end, and returns the function's results."""
        batch, everyone = self._batch, self._threads.everyone
        while self._queue or self._resume():
            if not self._queue:
                continue
            position = heappop(self._queue)
            active, block = self._ready.pop(position), self._code.blocks[position]
            if self._straggler:
                late = self._straggler.stops_before(block, active)
                active = self._suspend(self._late, position, active, late)
            if not len(active):
                continue
            if block.syncs and active is not everyone:
                if position in self._syncing:
                    active = self._threads.merge(active, self._syncing.pop(position))
                absent = ~self._threads.in_whole_groups(block.syncs, active)
                active = self._suspend(self._syncing, position, active, absent)
            elif block.blocker:
                passes = batch.blocker(block).can_pass(active)
                active = self._suspend(self._held, position, active, ~passes)
            elif block.starts_with_atomic and batch.schedule:
                late = batch.schedule.delays(position, active, self._threads)
                active = self._suspend(self._delayed, position, active, late)
            if len(active):
                self._drop_dead_variables(position)
                self._execute(position, block, active)
        return [self._variables.read(slot, everyone) for slot in self._code.results]

    def _execute(self, position: int, block: Block, active: Array) -> None:
        slots, variables = self._slots, self._variables
        self._batch.active = active
        self._batch.charge(block.cost)
        if self._straggler:
            self._straggler.note_run(position, active)
        # To spin for the straggler is no fault of the program's.
        if block.starts_iteration and self._watchdog and not self._late:
            self._watchdog.count_iteration(block, active)
        for slot in block.inputs:
            slots[slot] = variables.read(slot, active)
        for function, result, operands, dead in block.steps:
            slots[result] = function(*[slots[slot] for slot in operands])
            for slot in dead:
                slots[slot] = None
        for slot in block.outputs:
            variables.write(slot, active, slots[slot])

        if block.condition is None:
            self._jump(position, block.target, active)
        else:
            holds = slots[block.condition]
            taken = np.count_nonzero(holds)
            if taken in (0, len(holds)):
                self._jump(position, block.target if taken else block.otherwise, active)
            else:
                self._jump(position, block.target, active.compress(holds))
                self._jump(position, block.otherwise, active.compress(~holds))
        for slot in block.leftovers:
            slots[slot] = None

    def _jump(self, source: int, target: int, active: Array) -> None:
        watchdog = self._watchdog
        if target == END:
            if watchdog:
                watchdog.note_finished()
        elif target <= source and watchdog and watchdog.interrupts(self._code.blocks[target]):
            self._add(self._yielded, target, active)
        else:
            self._add(self._ready, target, active)

    def _add(self, positions: Positions, position: int, active: Array) -> None:
        if position in positions:
            active = self._threads.merge(positions[position], active)
        elif positions is self._ready:
            heappush(self._queue, position)
        positions[position] = active

    def _suspend(self, positions: Positions, position: int, active: Array, marked: Array) -> Array:
        """Moves the marked threads to `positions`, and returns the others."""
        if not marked.any():
            return active
        self._add(positions, position, active if marked.all() else active[marked])
        return active[~marked]

    def _drop_dead_variables(self, position: int) -> None:
        if self._variables.any_expire_before(position):
            suspended = self._syncing, self._held, self._yielded, self._delayed, self._late, self._set_aside
            self._variables.drop_before(min(chain([position], *suspended)))

    def _resume(self) -> bool:
        """Finds threads to run when none is ready. Returns False once all have finished."""
        if self._wake():
            return True
        if self._delayed and self._batch.schedule:
            position = self._batch.schedule.choose(list(self._delayed))
            self._add(self._ready, position, self._delayed.pop(position))
        elif self._late and self._straggler and self._others_are_blocked(self._straggler):
            self._straggler.let_pass()
            self._add(self._ready, *self._late.popitem())
        elif self._yielded and self._watchdog:
            self._next_round(self._watchdog)
        elif self._set_aside and self._watchdog:
            self._watchdog.stop_following()
            for position in list(self._set_aside):
                self._add(self._ready, position, self._set_aside.pop(position))
        elif (self._held or self._syncing) and self._watchdog:
            raise self._watchdog.stalled(self._held, self._syncing)
        else:
            return False
        return True

    def _wake(self) -> bool:
        """Readies the threads whose blocker has gone, and returns whether there were any."""
        for position, active in list(self._held.items()):
            if self._batch.blocker(self._code.blocks[position]).can_pass(active).any():
                self._add(self._ready, position, self._held.pop(position))
        return bool(self._queue)

    def _others_are_blocked(self, straggler: Straggler) -> bool:
        return not self._yielded or straggler.others_are_blocked(digest(self._state(self._yielded)))

    def _next_round(self, watchdog: Watchdog) -> None:
        looping, self._yielded = self._yielded, {}
        watchdog.start_round()
        followed = None
        # The watchdog would take a wait for the straggler for a deadlock.
        if not (self._straggler and self._straggler.is_late):
            watchdog.inspect(looping, self._syncing, self._state(looping))
            followed = watchdog.workgroup_to_follow(looping)
        for position, active in looping.items():
            if followed is not None:
                others = active // self._threads.workgroup_size != followed
                active = self._suspend(self._set_aside, position, active, others)
            elif (resting := watchdog.resting(active)) is not None:
                active = self._suspend(self._yielded, position, active, resting)
            if len(active):
                self._add(self._ready, position, active)

    def _state(self, looping: Positions) -> Iterator[Array]:
        """All that decides what the threads do next, memory aside."""
        for positions in (looping, self._syncing, self._held):
            for position in sorted(positions):
                yield np.array([position])
                yield positions[position]
        yield from self._variables.contents()
