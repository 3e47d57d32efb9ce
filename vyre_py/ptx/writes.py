"""Which of a kernel's pointers it may write through, for PTX that has no vyre signature to say so."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from vyre_py.ptx.syntax import only_code, read_statements, words

_ONLY_READ = ("ld", "ldu", "ldmatrix", "prefetch", "prefetchu")


def written_parameters(ptx: str, kernel: str, parameters: Sequence[str]) -> set[str]:
    """Those from which the address of a write may be computed, or that are stored or passed to a function."""
    code = only_code(ptx)
    # Up to the next kernel, which may take in a function, and so only names too many.
    bodies = re.findall(rf"(?s)\.entry\s+{re.escape(kernel)}(?![\w$])(.*?)(?=\.entry\b|\Z)", code)
    sources: defaultdict[str, list[str]] = defaultdict(list)
    written: list[str] = []
    for statement in read_statements("".join(body.partition("{")[2] for body in bodies)):
        if not statement.name or not (operands := statement.operands):
            continue
        addresses = [operand for operand in operands if operand.startswith("[")]
        if statement.name in _ONLY_READ and ".param" not in statement.opcode:
            continue
        if statement.name == "call" or (addresses and statement.name != "ld"):
            # A copy's second address is its source.
            written += words(" ".join(operand for operand in operands if operand not in addresses[1:]))
        elif statement.name != "setp":
            for result in words(operands[0]):
                sources[result] += words(" ".join(operands[1:]))
    reached = set(written)
    while written:
        found = set(sources.pop(written.pop(), ())) - reached
        reached |= found
        written += found
    return reached.intersection(parameters)
