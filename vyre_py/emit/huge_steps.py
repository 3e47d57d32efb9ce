"""Keeps ptxas from unrolling a loop whose counter takes huge steps, since it then miscounts the trips.

The step may become a constant only inside LLVM, so such loops are found in the PTX.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

_MOST_PLAIN_STEP = {"32": 1 << 24, "64": 1 << 56}
_LONG_ADDITION = re.compile(r"\tadd\.s(32|64)\s+(%\w+), (%\w+), -?(\d{8,});")
_MOVE = re.compile(r"\tmov\.\w+\s+(%\w+), (%\w+);")
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+(\$L__BB\w+);")
_PRAGMA = '.pragma "nounroll";'


def with_huge_steps_rolled(kernel: str) -> str:
    if "$L__BB" not in kernel:
        return kernel
    steps = [step for step in _huge_steps(kernel) if _decides(step, [r"%\w+"], kernel)]
    if not steps:
        return kernel
    blocks = _blocks(kernel)
    successors = _successors(blocks)
    stepping = [number for number, block in enumerate(blocks) if any(step[0] in block for step in steps)]
    for header, body in _loops(successors, stepping):
        text = "".join(blocks[number] for number in body)
        leaving = [blocks[number] for number in body if not body.issuperset(successors[number])]
        conditions = re.findall(r"@!?(%\w+) bra\b", "".join(leaving))
        is_at_risk = any(step[0] in text and _decides(step, conditions, text) for step in steps)
        if is_at_risk and _PRAGMA not in blocks[header]:
            blocks[header] = blocks[header].replace("\n", f"\n\t{_PRAGMA}\n", 1)
    return "".join(blocks)


def _huge_steps(kernel: str) -> list[re.Match[str]]:
    """The additions of a huge constant whose sum becomes their own operand again."""
    additions = [add for add in _LONG_ADDITION.finditer(kernel) if int(add[4]) > _MOST_PLAIN_STEP[add[1]]]
    moves = set(_MOVE.findall(kernel)) if additions else set()
    return [add for add in additions if add[2] == add[3] or (add[3], add[2]) in moves]


def _decides(step: re.Match[str], conditions: list[str], loop: str) -> bool:
    """Whether one of the conditions compares the counter, which a random generator's key is not."""
    counter = step.group(2, 3)
    derived = re.findall(rf"\t(?:add|sub|mov|cvt)\.\S+\s+(%\w+),[^;]*{_any_of(counter)}", loop)
    comparison = rf"\tsetp\.\S+\s+{_any_of(conditions)},[^;]*{_any_of([*counter, *derived])}"
    return re.search(comparison, loop) is not None


def _any_of(registers: Iterable[str]) -> str:
    return rf"(?:{'|'.join(registers)})\b"


def _blocks(kernel: str) -> list[str]:
    """Each ends before a label, or after a branch."""
    blocks = [[""]]
    for line in kernel.splitlines(keepends=True):
        if line.startswith("$L__BB") or _BRANCH.search(blocks[-1][-1]):
            blocks.append([])
        blocks[-1].append(line)
    return ["".join(lines) for lines in blocks]


def _successors(blocks: list[str]) -> list[list[int]]:
    numbers = {block.partition(":")[0]: number for number, block in enumerate(blocks)}
    successors = [[numbers[label] for label in _BRANCH.findall(block)] for block in blocks]
    for number, block in enumerate(blocks[:-1]):
        if not re.search(r"^\t(?:bra\.uni\s|ret;)", block, re.MULTILINE):
            successors[number].append(number + 1)
    return successors


def _loops(successors: list[list[int]], stepping: list[int]) -> Iterator[tuple[int, set[int]]]:
    """The first block and all the blocks of each loop that may hold one of the `stepping` blocks."""
    predecessors: list[list[int]] = [[] for _ in successors]
    for number, following in enumerate(successors):
        for target in following:
            predecessors[target].append(number)
    for header in _reached(successors, stepping) & _reached(predecessors, stepping):
        sources = set(predecessors[header])
        if len(sources) > 1 and (latches := sources - _reached(successors, [0], header)):
            yield header, {header, *_reached(predecessors, latches, header)}


def _reached(edges: Sequence[list[int]], starts: Iterable[int], avoided: int | None = None) -> set[int]:
    found, pending = set(), list(starts)
    while pending:
        if (number := pending.pop()) != avoided and number not in found:
            found.add(number)
            pending += edges[number]
    return found
