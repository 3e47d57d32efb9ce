"""Keeps ptxas from unrolling a loop whose counter takes huge steps, since it then miscounts the trips.

The step may become a constant only inside LLVM, so such loops are found in the PTX.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter

from vyre_py.ptx.body import Body, Edits
from vyre_py.ptx.flow import Loops, basic_blocks
from vyre_py.ptx.syntax import integer, words

_MOST_PLAIN_STEP = {"add.s32": 1 << 24, "add.s64": 1 << 56}
_DERIVING = ("add", "sub", "mov", "cvt")

_Writes = defaultdict[str, list[tuple[int, list[str]]]]
"""For each register, the position of each block that writes it, in order, and what it is written from."""


def keep_huge_steps_rolled(body: Body) -> Edits:
    steps = _huge_steps(body)
    if not steps:
        return
    blocks = basic_blocks(body)
    loops = Loops(blocks)
    counters = _Counters()
    for number in sorted(loops.positions, key=loops.positions.__getitem__):
        counters.note(body, blocks[number].indexes, loops.positions[number], steps)
    at_risk = set()
    for number in loops.positions:
        condition = body.statements[blocks[number].indexes[-1]].guard.lstrip("! \t\n")
        for header in loops.left_from(number):
            if header not in at_risk and counters.decide(condition, loops.extent(header)):
                at_risk.add(header)
    for header in at_risk:
        statements = [body.statements[index] for index in blocks[header].indexes]
        if not any(each.opcode == ".pragma" and "nounroll" in each.text for each in statements):
            yield blocks[header].indexes[0], f'{statements[0].text}\n\t.pragma "nounroll";'


def _huge_steps(body: Body) -> set[int]:
    """The additions of a huge constant whose sum becomes their own operand again."""
    additions = {}
    for index, addition in body.find(*_MOST_PLAIN_STEP):
        total, counter, step = addition.operands
        if abs(integer(step) or 0) > _MOST_PLAIN_STEP[addition.opcode]:
            additions[index] = counter, total
    moves = {tuple(move.operands) for _, move in body.find("mov")} if additions else set()
    return {index for index, pair in additions.items() if pair[0] == pair[1] or pair in moves}


class _Counters:
    """Where counters take huge steps, where values are derived, and where they are compared."""

    def __init__(self) -> None:
        self._stepped: _Writes = defaultdict(list)
        self._derived: _Writes = defaultdict(list)
        self._compared: _Writes = defaultdict(list)

    def note(self, body: Body, block: range, position: int, steps: set[int]) -> None:
        for index in block:
            statement = body.statements[index]
            if statement.name == "setp" or statement.name in _DERIVING:
                result, *sources = statement.operands
                writes = self._compared if statement.name == "setp" else self._derived
                for register in words(result):
                    writes[register].append((position, words(",".join(sources))))
                if index in steps:
                    self._stepped[result].append((position, []))
                    self._stepped[sources[0]].append((position, []))

    def decide(self, condition: str, loop: range) -> bool:
        """Whether the condition compares a counter of the loop, which a random generator's key is not."""
        for compared in _sources(self._compared, condition, loop):
            for register in chain([compared], _sources(self._derived, compared, loop)):
                if _within(self._stepped, register, loop):
                    return True
        return False


def _within(writes: _Writes, register: str, loop: range) -> range:
    first, last = (bisect_left(writes[register], end, key=itemgetter(0)) for end in (loop.start, loop.stop))
    return range(first, last)


def _sources(writes: _Writes, register: str, loop: range) -> Iterator[str]:
    for number in _within(writes, register, loop):
        yield from writes[register][number][1]
