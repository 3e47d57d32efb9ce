"""Times the stages of the compiler, for the `vyre_py` logger and for NVTX profilers, and keeps them quick."""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from vyre_py.float_mode import default_float_mode

logger = logging.getLogger("vyre_py")
TRACE = 5
"""The logging level, below DEBUG, of the middle IR after each pass."""


@cache
def _nvtx() -> Any:
    try:
        import nvtx
    except ImportError:
        return None
    return nvtx


@contextmanager
def stage(name: str) -> Iterator[dict[str, int]]:
    """Logs how long its body takes, with any sizes that the body puts in the dict, by unit."""
    sizes: dict[str, int] = {}
    with _nvtx().annotate(name, domain="vyre") if _nvtx() else nullcontext(), default_float_mode():
        start = time.perf_counter()
        yield sizes
        milliseconds = (time.perf_counter() - start) * 1e3
    logger.info("%s: %.2f ms%s", name, milliseconds, "".join(f", {n} {unit}" for unit, n in sizes.items()))


@contextmanager
def without_collection() -> Iterator[None]:
    """Huge graphs hold no garbage, and walking them again and again takes a third of the time."""
    # Only whoever stops the collector starts it again, so that no order of threads leaves it off.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
