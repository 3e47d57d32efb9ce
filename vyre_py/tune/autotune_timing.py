"""Times kernels on copies of their arguments."""

from __future__ import annotations

import math
import numbers
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import numpy as np

from vyre_py.ir.signature import Parameter
from vyre_py.runtime.arrays.copies import gpu_copy, refill
from vyre_py.runtime.arrays.description import ArrayInfo
from vyre_py.runtime.cuda import driver, memory, streams
from vyre_py.runtime.devices import Device
from vyre_py.runtime.launch.checks import as_buffer, in_order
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


def size_of(argument: Any, device: Device) -> Size:
    if buffer := _buffer(argument, device):
        return Size(buffer.size, (buffer.dtype, tuple(buffer.shape), buffer.strides))
    return Size(0, int(argument) if isinstance(argument, (numbers.Integral, np.bool_)) else None)


class Bench:
    """Every run starts from the arguments' content, and writes only to copies."""

    def __init__(self, device: Device, arguments: Sequence[Any]) -> None:
        self._device = device
        self._given = arguments
        self._owned = ExitStack()
        self._originals: dict[int, Any] = {}
        self._copies: dict[int, ArrayInfo] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._owned.close()

    def _copy(self, argument: Any, parameter: Parameter) -> ArrayInfo:
        # A launch would copy a NumPy array to an aligned address.
        align = memory.ALIGNMENT if isinstance(argument, np.ndarray) else 1
        copy = gpu_copy(argument, self._device.name, math.lcm(align, parameter.align))
        self._owned.enter_context(copy.value)
        return copy

    def time(self, kernel: Kernel, grid: Dimensions) -> float:
        """The median milliseconds of a launch."""
        assert kernel.signature
        kernel.bind(*self._given, grid=grid)  # Refuses what a launch on the arguments themselves would.
        arguments, resets = list(in_order(kernel._spec, self._given, {})), []
        for position, parameter in enumerate(kernel.signature.parameters):
            if isinstance(arguments[position], np.ndarray) and parameter.access:
                if position not in self._originals:
                    self._originals[position] = self._copy(arguments[position], parameter)
                arguments[position] = self._originals[position]
            if parameter.is_written and (source := _buffer(arguments[position], self._device)):
                if position not in self._copies:
                    self._copies[position] = self._copy(source, parameter)
                arguments[position] = self._copies[position]
                resets.append((self._copies[position], source))
        launch = kernel.bind(*arguments, grid=grid, stream=streams.DEFAULT)
        gpu = self._device.require_gpu()
        with gpu.current():
            driver.call("cuCtxSynchronize")
        times: list[float] = []
        # The first run warms up, and is not counted.
        while len(times) <= _FEWEST_RUNS or (len(times) <= _MOST_RUNS and sum(times) < _ENOUGH_MILLISECONDS):
            with gpu.current():
                for copy, source in resets:
                    refill(copy, source)
            with GpuTimer(self._device.name) as timer:
                launch()
            times.append(timer.milliseconds)
        return statistics.median(times[1:])
