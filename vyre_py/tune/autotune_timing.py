"""Times kernels on copies of their arguments."""

from __future__ import annotations

import numbers
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np

from vyre_py.errors import LaunchError
from vyre_py.ir.types import SCALARS
from vyre_py.runtime.arrays.description import ArrayInfo, numpy_name
from vyre_py.runtime.arrays.device_array import DeviceArray
from vyre_py.runtime.cuda import driver, streams
from vyre_py.runtime.devices import Device
from vyre_py.runtime.launch.checks import as_buffer
from vyre_py.runtime.module import Dimensions, Kernel
from vyre_py.runtime.timing import GpuTimer

_FEWEST_RUNS, _MOST_RUNS = 3, 25
_ENOUGH_MILLISECONDS = 50.0


class Size(NamedTuple):
    """What of an argument may decide the winner."""

    elements: int
    description: object


def _buffer(argument: Any, device: Device) -> ArrayInfo | None:
    return as_buffer(argument, "an argument", device, streams.DEFAULT)


def _dtype(buffer: ArrayInfo) -> np.dtype[Any]:
    for scalar in SCALARS:
        if numpy_name(scalar) == buffer.dtype:
            return scalar.dtype
    raise LaunchError(f"an argument is an array of {buffer.dtype}", "convert it to its parameter's type")


def size_of(argument: Any, device: Device) -> Size:
    if buffer := _buffer(argument, device):
        return Size(buffer.size, (buffer.dtype, tuple(buffer.shape)))
    return Size(0, int(argument) if isinstance(argument, (numbers.Integral, np.bool_)) else None)


class Bench:
    """Every run starts from the arguments' content, and writes only to copies."""

    def __init__(self, device: Device, arguments: Sequence[Any]) -> None:
        self._device = device
        self._given = arguments
        self._owned = ExitStack()
        self._originals: dict[int, Any] = {}
        self._copies: dict[int, DeviceArray] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._owned.close()

    def _original(self, position: int) -> Any:
        if position not in self._originals:
            argument = self._given[position]
            if isinstance(argument, np.ndarray):
                argument = self._owned.enter_context(DeviceArray(argument, self._device.name))
            self._originals[position] = argument
        return self._originals[position]

    def time(self, kernel: Kernel, grid: Dimensions) -> float:
        """The median milliseconds of a launch."""
        assert kernel.signature
        arguments, resets = [self._original(position) for position in range(len(self._given))], []
        kernel.bind(*arguments, grid=grid)  # Refuses what a launch on the arguments themselves would.
        for position, parameter in enumerate(kernel.signature.parameters):
            if parameter.is_written and (source := _buffer(arguments[position], self._device)):
                if position not in self._copies:
                    copy = DeviceArray.empty(source.size, _dtype(source), self._device.name)
                    self._copies[position] = self._owned.enter_context(copy)
                arguments[position] = self._copies[position]
                resets += [(self._copies[position].address, source)] if source.nbytes else []
        launch = kernel.bind(*arguments, grid=grid, stream=streams.DEFAULT)
        gpu = self._device.require_gpu()
        with gpu.current():
            driver.call("cuCtxSynchronize")
        times: list[float] = []
        # The first run warms up, and is not counted.
        while len(times) <= _FEWEST_RUNS or (len(times) <= _MOST_RUNS and sum(times) < _ENOUGH_MILLISECONDS):
            with gpu.current():
                for address, source in resets:
                    driver.call("cuMemcpyDtoDAsync", address, source.address, source.nbytes, streams.DEFAULT)
            with GpuTimer(self._device.name) as timer:
                launch()
            times.append(timer.milliseconds)
        return statistics.median(times[1:])
