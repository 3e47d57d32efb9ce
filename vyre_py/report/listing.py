"""Reads line-annotated PTX: where each instruction comes from, and which ones the assembler may merge."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)"', re.MULTILINE)
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")
_PLAIN_SHARED = re.compile(r"\s*(ld|st)\.shared\.(?:v\d\.)?[bufs]\d+\s[^\[]*\[([^\]+]+)(?:\+(-?\d+))?\]")
_MATRIX_LOAD = re.compile(r"\s*(ldmatrix\S*)\s[^\[]*(\[.*\])")
_ENTRY = re.compile(r"\.visible \.entry (\w+)")
_ACCESS = re.compile(r"\s*(?:ld|st|atom|red|ldmatrix|stmatrix|cp\.async(?!\.bulk))\S*\.(?:shared|global)")
_ENDS_RUN = re.compile(r"\s*(?:\$|@|\}|bra|bar|ret|fence|membar|atom|red\.|mbarrier|cp\.|stmatrix|wgmma)")


class Place(NamedTuple):
    file: str
    line: int


class Neighbours(NamedTuple):
    """A shared access at `offset` from some base, and the offsets of all that could be merged with it."""

    offset: int
    offsets: set[int]


class Listing:
    """`places`, `neighbours` and `repeats` are by line of the PTX. `accesses` is by kernel."""

    def __init__(self, ptx: str) -> None:
        lines = list(enumerate(ptx.split("\n"), 1))
        self.places: dict[int, Place] = {}
        self.accesses: defaultdict[str, set[Place]] = defaultdict(set)
        self.neighbours = dict(_neighbours(lines))
        self.repeats = set(_repeated_matrix_loads(lines))
        files, place, kernel = dict(_FILE.findall(ptx)), Place("", 0), ""
        for number, text in lines:
            # LLVM gives line 0 to what it has moved or made of two lines.
            if (location := _LOCATION.match(text)) and int(location[2]):
                place = Place(files[location[1]], int(location[2]))
            self.places[number] = place
            if entry := _ENTRY.match(text):
                kernel = entry[1]
            elif _ACCESS.match(text):
                self.accesses[kernel].add(place)


def _neighbours(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Neighbours]]:
    run: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    direction = ""
    for number, text in lines:
        if access := _PLAIN_SHARED.match(text):
            if access[1] != direction:
                run.clear()
            direction, offset = access[1], int(access[3] or 0)
            offsets = run[text.split()[0], access[2]]
            if offset not in offsets:
                offsets.add(offset)
                yield number, Neighbours(offset, offsets)
        elif _ENDS_RUN.match(text):
            run.clear()


def _repeated_matrix_loads(lines: Iterable[tuple[int, str]]) -> Iterator[int]:
    """The assembler drops these. LLVM has done so with plain loads, but cannot see into `ldmatrix`."""
    seen = set()
    for number, text in lines:
        if load := _MATRIX_LOAD.match(text):
            if load.groups() in seen:
                yield number
            seen.add(load.groups())
        elif _ENDS_RUN.match(text) or text.lstrip().startswith("st.shared"):
            seen.clear()
