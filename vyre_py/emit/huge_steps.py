"""Keeps ptxas from unrolling a loop whose counter takes huge steps, since it then miscounts the trips.

The step may become a constant only inside LLVM, so such loops are found in the PTX.
"""

from __future__ import annotations

import re
from collections import deque

MOST_PLAIN_STEP = 1 << 24

_LONG_ADDITION = re.compile(r"\tadd\.s(?:32|64)\s+(%\w+), (%\w+), -?(\d{8,});")
_MOVE = re.compile(r"\tmov\.\w+\s+(%\w+), (%\w+);")
_BEFORE_LABEL = re.compile(r"^(?=\$L__BB\w+:)", re.MULTILINE)
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+(\$L__BB\w+);")
_NO_WAY_ON = re.compile(r"^\t(?:bra\.uni\s|ret;)", re.MULTILINE)
_END_OF_KERNEL = "\n}\n"


def with_huge_steps_rolled(ptx: str) -> str:
    if "$L__BB" not in ptx:
        return ptx
    return _END_OF_KERNEL.join(map(_protected, ptx.split(_END_OF_KERNEL)))


def _protected(kernel: str) -> str:
    if not (steps := _huge_steps(kernel)):
        return kernel
    blocks = _BEFORE_LABEL.split(kernel)
    successors = _successors(blocks)
    stepping = [number for number, block in enumerate(blocks) if any(step in block for step in steps)]
    # The pragma counts only in a loop's first block, which any way round the loop goes through.
    for number in {inside for start in stepping for inside in _shortest_cycle(successors, start)}:
        blocks[number] = blocks[number].replace("\n", '\n\t.pragma "nounroll";\n', 1)
    return "".join(blocks)


def _huge_steps(kernel: str) -> list[str]:
    """The additions whose sum becomes their own operand again, and is compared."""
    additions = [match for match in _LONG_ADDITION.finditer(kernel) if int(match[3]) > MOST_PLAIN_STEP]
    moves = set(_MOVE.findall(kernel)) if additions else set()
    repeated = [match for match in additions if match[1] == match[2] or (match[2], match[1]) in moves]
    return [match[0] for match in repeated if _is_compared(kernel, match[1], match[2])]


def _is_compared(kernel: str, after: str, before: str) -> bool:
    """A random generator's key takes huge steps too, but ends no loop."""
    counter = rf"(?:{after}|{before})\b"
    derived = re.findall(rf"\t(?:add|sub|mov|cvt)\.\S+\s+(%\w+),[^;]*{counter}", kernel)
    return re.search(rf"\tsetp\.[^;]*(?:{'|'.join([after, before, *derived])})\b", kernel) is not None


def _successors(blocks: list[str]) -> list[list[int]]:
    numbers = {block.partition(":")[0]: number for number, block in enumerate(blocks)}
    successors = [[numbers[label] for label in _BRANCH.findall(block)] for block in blocks]
    for number, block in enumerate(blocks[:-1]):
        if not _NO_WAY_ON.search(block):
            successors[number].append(number + 1)
    return successors


def _shortest_cycle(successors: list[list[int]], start: int) -> tuple[int, ...]:
    paths, seen = deque[tuple[int, ...]]([(start,)]), set()
    while paths:
        path = paths.popleft()
        for following in successors[path[-1]]:
            if following == start:
                return path
            if following not in seen:
                seen.add(following)
                paths.append((*path, following))
    return ()
