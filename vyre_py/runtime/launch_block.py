"""A launch laid out in host memory, as `cuLaunchKernelEx` takes it."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Sequence

from vyre_py.runtime import driver
from vyre_py.runtime.arguments import Call

CONFIG_FORMAT = "<7I4xQ16x"
"""A CUlaunchConfig: grid, block, dynamic shared bytes, stream, and no attributes."""


class LaunchBlock:
    """`data` holds `config` and then the parameters end to end, to which the array at `pointers` points.

    The driver copies them during the launch call, but without the GIL: a block serves one call at a time.
    """

    __slots__ = ("_array", "config", "data", "pointers")

    def __init__(self, head: bytes, values: Sequence[bytes]) -> None:
        self.data = ctypes.create_string_buffer(b"".join([head, *values]))
        start = ctypes.addressof(self.data)
        self.config = driver.api().CUlaunchConfig(_ptr=start)
        starts = itertools.accumulate(map(len, values), initial=start + len(head))
        self._array = (ctypes.c_void_p * (len(values) + 1))(*starts)
        self.pointers = ctypes.addressof(self._array)


def config_bytes(call: Call, stream: int) -> bytes:
    return struct.pack(CONFIG_FORMAT, *call.grid, *call.block, call.shared, stream)
