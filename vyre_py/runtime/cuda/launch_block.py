"""A launch laid out in host memory, as `cuLaunchKernelEx` takes it."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from vyre_py.ptx.entries import Extent
from vyre_py.runtime.cuda import driver

CONFIG = struct.Struct("<7I4xQ16x")
"""A CUlaunchConfig: grid, block, dynamic shared bytes, stream, and no attributes."""
_UNSET = 0, 0, 0


class LaunchBlock:
    """`data` holds `config` and then the parameters end to end, to which the array at `pointers` points.

    The driver copies them during the launch call, but without the GIL: a block serves one call at a time.
    """

    __slots__ = ("_array", "config", "data", "pointers")

    def __init__(
        self,
        values: Sequence[bytes],
        grid: Extent = _UNSET,
        block: Extent = _UNSET,
        shared: int = 0,
        stream: int = 0,
    ) -> None:
        self.data = ctypes.create_string_buffer(
            b"".join([CONFIG.pack(*grid, *block, shared, stream), *values])
        )
        start = ctypes.addressof(self.data)
        self.config = driver.api().CUlaunchConfig(_ptr=start)
        starts = itertools.accumulate(map(len, values), initial=start + CONFIG.size)
        self._array = (ctypes.c_void_p * (len(values) + 1))(*starts)
        self.pointers = ctypes.addressof(self._array)

    def launch(self, gpu: driver.Gpu, function: Any) -> None:
        with gpu.current():
            driver.call("cuLaunchKernelEx", self.config, function, self.pointers, 0)
