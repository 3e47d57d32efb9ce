"""Many atomic updates in one step, with the result of making them one after another.

An update takes memory, the element of each thread, and its operands, and gives each thread's old value.
"""

from __future__ import annotations

import attrs
import numpy as np

from vyre_py.races.grouping import Queues
from vyre_py.reference.values import Array, Function

_LONG_QUEUE = 64


@attrs.frozen
class Update:
    returning: Function
    discarding: Function | None = None
    """A faster way, for when nobody reads the old values."""
    replaces: bool = False
    """Whether it stores an operand as it is, so that the last thread wins."""
    compares: bool = False
    """Whether it writes only where it finds its first operand."""


def _commit(queues: Queues, memory: Array, after: Array) -> Array:
    """Given what each thread leaves in memory, stores the last and returns what each found."""
    before = np.where(queues.is_first, memory[queues.elements], after[queues.positions - 1])
    memory[queues.elements[queues.is_last]] = after[queues.is_last]
    return queues.unsorted(before)


def associative(combine: Function, memory: Array, elements: Array, operands: Array) -> Array:
    queues = Queues(elements)
    rank = queues.positions - queues.head
    prefix = operands[queues.order]
    for level in range(int(rank.max()).bit_length()):
        distance = 1 << level
        later = prefix[distance:]
        prefix[distance:] = np.where(rank[distance:] >= distance, combine(prefix[:-distance], later), later)
    return _commit(queues, memory, combine(memory[queues.elements], prefix))


def subtract(memory: Array, elements: Array, operands: Array) -> Array:
    return associative(np.add, memory, elements, -operands)


def add_floats(memory: Array, elements: Array, operands: Array) -> Array:
    """Rounds after each addition: long queues one at a time, and the short ones side by side."""
    queues = Queues(elements)
    after = operands[queues.order]
    starts, ends = np.flatnonzero(queues.is_first), np.flatnonzero(queues.is_last) + 1
    after[starts] += memory[queues.elements[starts]]
    long = ends - starts > _LONG_QUEUE
    for start, end in zip(starts[long], ends[long], strict=True):
        after[start:end] = np.add.accumulate(after[start:end])
    current = starts[~long]
    while len(current := current[~queues.is_last[current]] + 1):
        after[current] += after[current - 1]
    return _commit(queues, memory, after)


def exchange(memory: Array, elements: Array, operands: Array) -> Array:
    queues = Queues(elements)
    return _commit(queues, memory, operands[queues.order])


def compare_exchange(memory: Array, elements: Array, expected: Array, desired: Array) -> Array:
    queues = Queues(elements)
    expected, desired = expected[queues.order], desired[queues.order]
    initial = memory[queues.elements]
    # Mostly, one thread at most changes an element. Assume so, then redo the queues where that is untrue.
    could_win = (expected == initial) & (desired != initial)
    wins = could_win & (queues.latest_before(could_win) < 0)
    winner = queues.latest_before(wins)
    after = np.where(wins, desired, np.where(winner >= 0, desired[winner], initial))
    wins_later = (winner >= 0) & (expected == after) & (desired != after)
    if wins_later.any():
        redone = np.flatnonzero(np.isin(queues.head, queues.head[wins_later]))
        columns = [column[redone].tolist() for column in (queues.is_first, initial, expected, desired)]
        values: list[int] = []
        for is_first, start, wanted, replacement in zip(*columns, strict=True):
            found = start if is_first else values[-1]
            values.append(replacement if found == wanted else found)
        after[redone] = np.array(values, after.dtype)
    return _commit(queues, memory, after)
