"""Undoes, for a while, a library's change of the floating-point mode, such as `torch.set_flush_denormal`."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LEAST_NORMAL, _EPSILON = sys.float_info.min, sys.float_info.epsilon


def _is_default() -> bool:
    rounds_to_nearest = 1.0 + _EPSILON / 4 == 1.0 != 1.0 + _EPSILON * 0.75
    return rounds_to_nearest and _LEAST_NORMAL / 2 * 2 == _LEAST_NORMAL


@contextmanager
def default_float_mode() -> Iterator[None]:
    """In its body, or a decorated function, this thread rounds to nearest and keeps subnormals."""
    if _is_default() or sys.platform != "linux":
        yield
        return
    library, saved = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    library.fegetenv(saved)
    library.fesetenv(ctypes.c_void_p(-1))  # FE_DFL_ENV
    try:
        yield
    finally:
        library.fesetenv(saved)
