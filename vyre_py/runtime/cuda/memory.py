"""GPU memory, and copies to and from it. Everything here but `Allocation` needs the context current."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from vyre_py.errors import VyreError
from vyre_py.runtime.cuda import driver

ALIGNMENT = 256
"""What the driver promises of every allocation."""


class Allocation:
    """GPU memory that is freed by `free` or collection. With a `stream` it lives in that stream's order."""

    def __init__(self, gpu: driver.Gpu, size: int, stream: int | None = None) -> None:
        size = max(size, 1)  # The driver refuses 0.
        if stream is not None and not gpu.attribute("MEMORY_POOLS_SUPPORTED"):
            stream = None
        with gpu.housekeeping():
            if stream is None:
                self.address = int(driver.call("cuMemAlloc", size))
            else:
                self.address = int(driver.call("cuMemAllocFromPoolAsync", size, gpu.scratch_pool, stream))
        self.is_shared = False
        """Whether another library holds it, so that only collection may free it."""
        self._finalizer = weakref.finalize(self, _free, gpu, self.address, stream)
        self._finalizer.atexit = False  # The end of the process frees it, without waiting for the GPU.

    def free(self) -> None:
        self._finalizer()


def _free(gpu: driver.Gpu, address: int, stream: int | None) -> None:
    # It fails only where the memory is gone anyway: after a crash, a fork, or the driver's shutdown.
    with suppress(VyreError), gpu.housekeeping():
        if stream is None:
            driver.call("cuMemFree", address)
        else:
            driver.call("cuMemFreeAsync", address, stream)


def upload(address: int, array: NDArray[Any], stream: Any) -> None:
    if array.nbytes:
        driver.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)


def download(array: NDArray[Any], address: int, stream: Any) -> None:
    if array.nbytes:
        driver.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
