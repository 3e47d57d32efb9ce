"""The launch interface that all devices share. A new device implements `_run`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

from vyre_py.errors import KernelFault, LaunchError
from vyre_py.ir.signature import Layout
from vyre_py.ptx.entries import Entry
from vyre_py.runtime.arrays.device_array import DeviceArray
from vyre_py.runtime.cuda import driver
from vyre_py.runtime.devices import Device
from vyre_py.runtime.launch.checks import Launch
from vyre_py.runtime.launch.packing import packed
from vyre_py.runtime.launch.spec import LaunchSpec, Layouts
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
        self.specialise: Callable[[str, Mapping[int, Layout]], Backend] | None = None
        """Compiles and loads a variant of a kernel, if the module has its source."""
        self._variants: dict[tuple[str, Layouts], Backend] = {}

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
        if launch.spec.arrays:
            with packed(launch, for_gpu=self.device.kind == "cuda") as usable:
                fault = self.variant(usable)._run(usable)
        else:
            fault = self._run(launch)
        if fault is not None and launch.wait:
            raise fault
        self._deferred_fault = self._deferred_fault or fault

    def variant(self, launch: Launch) -> Self:
        """What has the best code for the strides and alignment of a launch's N-d arrays."""
        key = name, layouts = launch.entry.name, launch.spec.layouts(launch.values)
        if (found := self._variants.get(key)) is None:
            arrays = launch.spec.arrays
            wanted = dict(zip(arrays, layouts, strict=True))
            if self.specialise is None or all(p.assuming(wanted[k]) == p for k, p in arrays.items()):
                return self
            found = self._variants.setdefault(key, self.specialise(name, wanted))
        return cast(Self, found)

    def bind(self, launch: Launch) -> Callable[[], None]:
        return partial(self.launch, launch)

    def fast_path(self, launch: Launch, arguments: Sequence[Any]) -> FastPath | None:
        """A quicker way to check and launch calls like this one, if the device has any."""
        return None

    @untraced
    def synchronize(self) -> None:
        self.check_open()
        latest = [backend._finish() for backend in (self, *self._variants.values())]
        fault, self._deferred_fault = self._deferred_fault or next(filter(None, latest), None), None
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
            for backend in (self, *self._variants.values()):
                backend._release()


class ForkedBackend(Backend):
    """Stands for a GPU in a forked child: the module exists, and a launch says why it cannot run."""

    def _run(self, launch: Launch) -> KernelFault | None:
        raise driver.fork_error()
