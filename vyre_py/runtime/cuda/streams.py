"""CUDA streams: what names one, and ordering work between them. A stream is its handle, an int."""

from __future__ import annotations

import operator
import sys
from collections import deque
from contextlib import suppress
from typing import Any

from vyre_py.errors import LaunchError
from vyre_py.runtime.cuda import driver

DEFAULT = 0
LEGACY = 1
"""The other name of the default stream, and the only one that DLPack and the CUDA array interface allow."""
PER_THREAD = 2
_LEAST_ADDRESS = 4096


def stream_handle(stream: Any) -> int:
    """The handle of a PyTorch, CuPy or cuda-python stream; an int is one already."""
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = (protocol() if callable(protocol) else protocol)[1]
    elif hasattr(stream, "ptr") and hasattr(stream, "wait_event"):
        handle = stream.ptr
    elif isinstance(stream, getattr(sys.modules.get("torch"), "Stream", ())):
        handle = _torch_handle(stream)
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream)
    with suppress(TypeError):
        number = operator.index(handle)
        # The driver follows a handle as a pointer, so a stream's serial number would kill the process.
        if not isinstance(handle, bool) and (0 <= number <= PER_THREAD or _LEAST_ADDRESS <= number < 2**64):
            return DEFAULT if number == LEGACY else number
    fix = "pass a PyTorch, CuPy or cuda-python stream, or its handle as an int"
    raise LaunchError(f"stream is this {type(stream).__name__}, which is not a CUDA stream", fix)


def _torch_handle(stream: Any) -> int | None:
    """A `torch.Stream`, which may be of any device, has only a serial number."""
    if stream.device.type != "cuda":
        return DEFAULT if stream.device.type == "cpu" else None
    identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return int(sys.modules["torch"].cuda.Stream(**identity).cuda_stream)


def is_capturing(stream: int) -> bool:
    return stream != DEFAULT and bool(driver.call("cuStreamIsCapturing", stream))


def _mark(stream: int) -> Any:
    event = driver.call("cuEventCreate", int(driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
    try:
        driver.call("cuEventRecord", event, stream)
    except BaseException:
        driver.api().cuEventDestroy(event)
        raise
    return event


def order(first: int, then: int) -> None:
    """Makes later work on `then` wait for what is on `first` now. The host does not wait."""
    event = _mark(first)
    try:
        driver.call("cuStreamWaitEvent", then, event, 0)
    finally:
        driver.api().cuEventDestroy(event)


class Loans:
    """Keeps arrays alive while a stream uses them, where their own allocator does not know that it does."""

    def __init__(self) -> None:
        self._held: deque[tuple[Any, object]] = deque()

    def hold(self, stream: int, owners: object) -> None:
        self.release_finished()
        self._held.append((_mark(stream), owners))

    def release_finished(self) -> None:
        api = driver.api()
        with suppress(IndexError):
            while True:
                loan = self._held.popleft()
                if api.cuEventQuery(loan[0])[0] == api.CUresult.CUDA_ERROR_NOT_READY:
                    self._held.appendleft(loan)
                    return
                api.cuEventDestroy(loan[0])

    def wait(self) -> None:
        for event, _ in list(self._held):
            driver.api().cuEventSynchronize(event)
        self.release_finished()
