"""Timing on the GPU's own clock."""

from __future__ import annotations

from typing import Any, Self

from vyre_py.runtime.cuda import driver, streams
from vyre_py.runtime.devices import find_device


class GpuTimer:
    """Times the work that a `with` block puts on a stream. Its end waits, and sets `milliseconds`."""

    def __init__(self, device: str = "cuda", stream: object = None) -> None:
        self._gpu = find_device(device).require_gpu()
        self._stream = streams.DEFAULT if stream is None else streams.stream_handle(stream)
        self._events: list[Any] = []
        self.milliseconds = 0.0

    def __enter__(self) -> Self:
        with self._gpu.current():
            self._events = [driver.call("cuEventCreate", 0) for _ in range(2)]
            driver.call("cuEventRecord", self._events[0], self._stream)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        start, end = self._events
        with self._gpu.current():
            try:
                if kind is None:
                    driver.call("cuEventRecord", end, self._stream)
                    driver.call("cuEventSynchronize", end)
                    self.milliseconds = float(driver.call("cuEventElapsedTime", start, end))
            finally:
                for event in self._events:
                    driver.api().cuEventDestroy(event)
