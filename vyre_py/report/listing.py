"""Where each instruction of line-annotated PTX comes from, and which ones the assembler may merge."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vyre_py.ptx.lines import Place, locate
from vyre_py.ptx.syntax import Statement, address, words

_ACCESSES = ("ld", "st", "atom", "red.", "cp.async.c")
_ENDS_RUN = ("bra", "bar", "ret", "fence", "membar", "atom", "red.", "mbarrier", "cp.", "stmatrix", "wgmma")


class Neighbours(NamedTuple):
    """A shared access at `offset` from some base, and the offsets of all that could be merged with it."""

    offset: int
    offsets: set[int]


class Listing:
    """`places`, `neighbours` and `repeats` are by line of the PTX. `accesses` is by kernel."""

    def __init__(self, ptx: str) -> None:
        self.places: dict[int, Place] = {}
        self.accesses: defaultdict[str, set[Place]] = defaultdict(set)
        lines, kernel = [], ""
        for number, place, statement in locate(ptx):
            lines.append((number, statement))
            self.places[number] = place
            if statement.opcode == ".visible":
                kernel = words(statement.rest)[1]
            elif _is_sure_access(statement):
                self.accesses[kernel].add(place)
        self.neighbours = dict(_neighbours(lines))
        self.repeats = set(_repeated_matrix_loads(lines))


def _is_sure_access(statement: Statement) -> bool:
    opcode = statement.opcode
    return (
        opcode.startswith(_ACCESSES) and (".shared" in opcode or ".global" in opcode) and not statement.guard
    )


def _ends_run(statement: Statement) -> bool:
    return bool(statement.label or statement.guard) or statement.opcode.startswith(_ENDS_RUN)


def _neighbours(lines: Iterable[tuple[int, Statement]]) -> Iterator[tuple[int, Neighbours]]:
    run: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    direction = ""
    for number, statement in lines:
        if _ends_run(statement):
            run.clear()
        elif statement.opcode.startswith(("ld.shared.", "st.shared.")):
            if statement.name != direction:
                run.clear()
            direction = statement.name
            base, offset = address(statement.operands[direction == "ld"])
            offsets = run[statement.opcode, base]
            if offset not in offsets:
                offsets.add(offset)
                yield number, Neighbours(offset, offsets)


def _repeated_matrix_loads(lines: Iterable[tuple[int, Statement]]) -> Iterator[int]:
    """The assembler drops these. LLVM has done so with plain loads, but cannot see into `ldmatrix`."""
    seen: set[tuple[str, tuple[str, int]]] = set()
    for number, statement in lines:
        if _ends_run(statement) or statement.opcode.startswith("st.shared"):
            seen.clear()
        elif statement.name == "ldmatrix":
            load = statement.opcode, address(statement.operands[1])
            if load in seen:
                yield number
            seen.add(load)
