"""How large a program may be, and room on the stack for walking one that large."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from vyre_py.forks import Lock, delaying_forks

MAX_SOURCE_BYTES = 64 << 20
MAX_NODES = 8_000_000
"""Syntax nodes in a program, a node that is shared counting at each use."""
MAX_EXPRESSION_DEPTH = 25_000
"""Operations inside one another. A sum of n terms is n deep."""
MAX_BLOCK_DEPTH = 128
"""Blocks inside one another in one function. An `else if` adds none."""
MAX_CALL_DEPTH = 64
MAX_IMPORT_DEPTH = 64
MAX_INSTANCES = 16_384
"""Of generic functions in a program, and likewise of imported files."""
MAX_UNROLL = 16_384
"""Copies of the body of one loop."""
MAX_EXPANDED_NODES = 4_000_000
"""Nodes of one kernel, with its calls inlined and its loops unrolled."""
MAX_CONSTANT_BITS = 4_096
MAX_TABLE_BYTES = 16 << 20
MAX_NAME_LENGTH = 1_000
MOST_ZEROED_ONE_BY_ONE = 1024
"""Beyond this many elements a `var` array cannot stay in registers, and a loop zeroes it."""
LARGE_KERNEL_OPERATIONS = 20_000
"""From here on a kernel is slow to compile, and better cut into several."""
LARGE_KERNEL_BRANCHES = 2_000
"""The same for branches, of which each checked access has one. LLVM's time grows with their square."""
MOST_SIMPLIFIED_BRANCHES = 4_000
"""Past this many branches LLVM simplifies nothing, so that its time is linear."""

_FRAMES_PER_LEVEL = 8
_RECURSION_LIMIT = _FRAMES_PER_LEVEL * MAX_CALL_DEPTH * (MAX_EXPRESSION_DEPTH + MAX_BLOCK_DEPTH)


class _DeepWalks:
    lock = Lock()
    running = 0
    ordinary_limit = 0


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Lifts Python's recursion limit while a program within the limits above is walked.

    Only calls from Python to Python are free of the C stack, so a recursive walk must not pass through
    a generator, `map`, a `*args` call or the like. List comprehensions are fine.
    """
    with delaying_forks():  # A child would never see this walk end.
        with _DeepWalks.lock:
            if not _DeepWalks.running:
                _DeepWalks.ordinary_limit = sys.getrecursionlimit()
                sys.setrecursionlimit(max(_DeepWalks.ordinary_limit, _RECURSION_LIMIT))
            _DeepWalks.running += 1
        try:
            yield
        finally:
            with _DeepWalks.lock:
                _DeepWalks.running -= 1
                if not _DeepWalks.running:
                    sys.setrecursionlimit(_DeepWalks.ordinary_limit)
