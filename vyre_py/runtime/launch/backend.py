"""The launch interface that all devices share. A new device implements `_run`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from vyre_py.errors import KernelFault, LaunchError
from vyre_py.ptx.entries import Entry
from vyre_py.runtime.arrays.device_array import DeviceArray
from vyre_py.runtime.cuda import driver
from vyre_py.runtime.devices import Device
from vyre_py.runtime.launch.checks import Launch
from vyre_py.runtime.launch.spec import LaunchSpec
from vyre_py.runtime.torch_compile import untraced

FastPath = Callable[[Sequence[Any], object, object, object, object], bool]
"""Given arguments, grid, block, shared and stream, launches and returns True, or else does nothing."""


class Backend(ABC):
    """The code of one module, ready to run on one device."""

    def __init__(self, device: Device, entries: Mapping[str, Entry], ptx: str | None = None) -> None:
        self.device = device
        self.specs = {name: LaunchSpec(entry, ptx) for name, entry in entries.items()}
        self.closed = False
        self._deferred_fault: KernelFault | None = None

    @abstractmethod
    def _run(self, launch: Launch) -> KernelFault | None:
        """Runs or enqueues a launch whose grid is not empty. Returns its fault if that is known by now."""

    def _finish(self) -> KernelFault | None:
        """Waits for every launch, and returns a fault that `_run` did not."""
        return None

    def _release(self) -> None:  # noqa: B027
        """Frees what the module holds on the device."""

    def check_open(self) -> None:
        if self.closed:
            raise LaunchError("this module is closed", "launch before close(), or inside its `with` block")
        if self.device.kind == "cuda" and driver.is_forked():
            raise driver.fork_error()

    @untraced
    def launch(self, launch: Launch) -> None:
        self.check_open()
        for buffer in launch.buffers:
            if isinstance(buffer.value, DeviceArray):
                buffer.value._open_storage()  # It may have been closed since a `bind`.
        if 0 in launch.grid:
            return
        for mark, arrays in launch.write_marks():
            mark(arrays)
        fault = self._run(launch)
        if fault is not None and launch.wait:
            raise fault
        self._deferred_fault = self._deferred_fault or fault

    def bind(self, launch: Launch) -> Callable[[], None]:
        return partial(self.launch, launch)

    def fast_path(self, launch: Launch, arguments: Sequence[Any]) -> FastPath | None:
        """A quicker way to check and launch calls like this one, if the device has any."""
        return None

    @untraced
    def synchronize(self) -> None:
        self.check_open()
        latest = self._finish()
        fault, self._deferred_fault = self._deferred_fault or latest, None
        if fault is not None:
            raise fault

    def close(self) -> None:
        if self.closed:
            return
        try:
            if not (self.device.kind == "cuda" and driver.is_forked()):
                self.synchronize()
        finally:
            self.closed = True
            self._release()


class ForkedBackend(Backend):
    """Stands for a GPU in a forked child: the module exists, and a launch says why it cannot run."""

    def _run(self, launch: Launch) -> KernelFault | None:
        raise driver.fork_error()
