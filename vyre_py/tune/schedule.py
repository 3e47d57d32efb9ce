"""Orders a kernel's steps for low register pressure, and cuts that order where little is live."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from vyre_py.mir.nodes import Value
from vyre_py.tune.dependences import Step, registers

_MOST_REMATERIALIZED_COST = 8
_MOST_REMATERIALIZED_LOADS = 3
"""In one chain, as in `x[index[i]]`."""


class Schedule:
    """Steps for chunks of `size` operations.

    The `rematerialized` ones are cheaper to run again than to save: they have no place in the order, and run
    in each chunk just before their first use there.
    """

    def __init__(self, steps: list[Step], size: int) -> None:
        self._size = size
        self.rematerialized = _rematerializable(steps, min(_MOST_REMATERIALIZED_COST, size // 4))
        self._held: dict[Step, list[Value]] = {}
        """For each step in the order, the inputs that wait for it in registers or in scratch memory."""
        self._needs: dict[Step, list[Step]] = {}
        for step in steps:
            needs, held = list(step.after), []
            for value, maker in step.inputs.items():
                if maker in self.rematerialized:
                    needs += self._needs[maker]
                else:
                    needs.append(maker)
                    held.append(value)
            self._needs[step] = list(dict.fromkeys(needs))
            if step not in self.rematerialized:
                self._held[step] = held
        written = list(self._held)
        self._users: dict[Value, list[Step]] = defaultdict(list)
        self._registers = {value: registers(value) for step in written for value in step.results}
        self._followers: dict[Step, list[Step]] = defaultdict(list)
        for step in written:
            for value in self._held[step]:
                self._users[value].append(step)
            for need in self._needs[step]:
                self._followers[need].append(step)
        # Depth first suits trees; the author's order suits sums that share their terms.
        orders = [self._freeing_first(order) for order in (written, self._depth_first(written))]
        measured = [(order, self._register_pressure(order)) for order in orders]
        self._order, self._live = min(measured, key=lambda pair: sum(live * live for live in pair[1]))

    def _register_pressure(self, order: list[Step]) -> list[int]:
        """How many registers are live before each step, and after the last."""
        change = [0] * (len(order) + 1)
        last_use = {value: after for after, step in enumerate(order, 1) for value in self._held[step]}
        for after, step in enumerate(order, 1):
            for value in step.results:
                if value in last_use:
                    change[after] += self._registers[value]
                    change[last_use[value]] -= self._registers[value]
        return list(itertools.accumulate(change))

    def _depth_first(self, steps: list[Step]) -> list[Step]:
        """Sethi and Ullman's order: of a step's operands, first the one that needs the most registers."""
        rank: dict[Step, tuple[int, int]] = {}
        first_to_last: dict[Step, list[Step]] = {}
        for step in steps:
            first_to_last[step] = needs = sorted(self._needs[step], key=rank.__getitem__, reverse=True)
            needed = max([rank[need][0] + waiting for waiting, need in enumerate(needs)], default=1)
            rank[step] = needed, 1 + max([rank[need][1] for need in needs], default=0)
        order: dict[Step, None] = {}
        ends = [step for step in steps if not self._followers[step]]
        pending = [(step, False) for step in reversed(ends)]
        while pending:
            step, is_ready = pending.pop()
            if is_ready:
                order[step] = None
            elif step not in order:
                pending.append((step, True))
                pending += [(need, False) for need in reversed(first_to_last[step])]
        return list(order)

    def _freeing_first(self, steps: list[Step]) -> list[Step]:
        """The same order, but that a step which frees as much as it makes runs as soon as it can."""
        waiting = {step: len(self._needs[step]) for step in steps}
        uses = {value: len(users) for value, users in self._users.items()}
        order: dict[Step, None] = {}

        def frees(step: Step) -> bool:
            balance = 0
            for value in self._held[step]:
                if uses[value] == 1:
                    balance += self._registers[value]
            for value in step.results:
                if value in uses:
                    balance -= self._registers[value]
            return balance >= 0

        for start in steps:
            pending = [start]
            while pending:
                step = pending.pop()
                if step in order or (step is not start and (waiting[step] or not frees(step))):
                    continue
                order[step] = None
                for value in self._held[step]:
                    uses[value] -= 1
                    if uses[value] == 1:
                        pending += [user for user in self._users[value] if user not in order]
                for follower in reversed(self._followers[step]):
                    waiting[follower] -= 1
                    pending.append(follower)
        return list(order)

    def chunks(self) -> list[list[Step]]:
        """Each has at most `size` operations, rematerialized ones included, and at least one step."""
        chunks, start = [], 0
        while start < len(self._order):
            counts = list(itertools.takewhile(lambda count: count <= self._size, self._running_counts(start)))
            end = start + max(1, len(counts))
            if counts and end < len(self._order):
                ends = [start + k + 1 for k, count in enumerate(counts) if 4 * count >= 3 * counts[-1]]
                end = min(reversed(ends), key=self._live.__getitem__)
            chunks.append(self._order[start:end])
            start = end
        return chunks or [[]]

    def _running_counts(self, start: int) -> Iterator[int]:
        count, seen = 0, set()
        for position in range(start, len(self._order)):
            pending = [self._order[position]]
            while pending:
                step = pending.pop()
                count += step.operations
                for maker in step.inputs.values():
                    if maker in self.rematerialized and maker not in seen:
                        seen.add(maker)
                        pending.append(maker)
            yield count


def _rematerializable(steps: list[Step], most_cost: int) -> set[Step]:
    """Ids, loads from `in` buffers, and what takes few operations from one of them."""
    used = {maker for step in steps for maker in step.inputs.values()}
    found: dict[Step, tuple[int, int]] = {}
    for step in steps:
        makers = set(step.inputs.values())
        if step.cost is None or step not in used or not makers <= found.keys():
            continue
        sources = [found[maker] for maker in makers]
        cost, loads = step.cost + sum(cost for cost, _ in sources), sum(loads for _, loads in sources)
        if step.op == "load":
            if loads < _MOST_REMATERIALIZED_LOADS:
                found[step] = 0, loads + 1
        # From two loads on, reading one saved value moves fewer bytes. Indices get more room than data.
        elif loads <= 1 and cost <= most_cost * (2 - loads):
            found[step] = cost, loads
    return set(found)
