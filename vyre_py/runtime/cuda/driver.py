"""The CUDA driver: starting it, its errors, and each GPU's primary context."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vyre_py.errors import DeviceError, KernelFault, VyreError
from vyre_py.forks import Lock, cached_property

_CRASHES = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": "address",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": "address",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "alignment",
    "CUDA_ERROR_ASSERT": "assert",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION": "crash",
    "CUDA_ERROR_INVALID_PC": "crash",
    "CUDA_ERROR_HARDWARE_STACK_ERROR": "crash",
    "CUDA_ERROR_LAUNCH_FAILED": "crash",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "crash",
    "CUDA_ERROR_CONTAINED": "crash",
    "CUDA_ERROR_TENSOR_MEMORY_LEAK": "crash",
    "CUDA_ERROR_MPS_CLIENT_TERMINATED": "crash",
    "CUDA_ERROR_EXTERNAL_DEVICE": "crash",
}
"""The results after which cuda.h says that the process must be started again, with their kind of fault."""
_CRASH_ADVICE = {
    "CUDA_ERROR_LAUNCH_TIMEOUT": "then use shorter launches, or a GPU that drives no display",
    "CUDA_ERROR_CONTAINED": "the system's log may name a fault of the hardware or of NVLink",
    "CUDA_ERROR_MPS_CLIENT_TERMINATED": "the MPS server's log says why it ended this client",
    "CUDA_ERROR_EXTERNAL_DEVICE": "the fault is in a device other than the GPU",
}
_FIXES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "free GPU memory, or work on smaller arrays",
    "CUDA_ERROR_INVALID_HANDLE": "pass a stream that is alive and belongs to this GPU",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "use a smaller block, or fewer registers",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "build the code for this GPU, or load its PTX",
    "CUDA_ERROR_INVALID_IMAGE": "build the cubin again, or load its PTX",
    "CUDA_ERROR_INVALID_SOURCE": "build the cubin with a toolkit as old as the driver, or load its PTX",
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": "do this before or after the graph capture",
    "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT": "launch on the stream that is being captured, with stream=",
}
BINDINGS = '"cuda-bindings>=12.8,<14"'
BINDINGS_12 = '"cuda-bindings>=12.8,<13"'
FOR_CUDA_12 = f"update the NVIDIA driver to release 580 or newer, or pip install {BINDINGS_12}"
NO_BINDINGS = "the cuda-bindings package is not installed"
OLD_DRIVER = "the NVIDIA driver is older than release 525 (CUDA 12.0), the first that vyre runs on"
_KEPT_SCRATCH_BYTES = 1 << 30
_FORKED = "CUDA was started before this process was forked, and does not work in the child"


class DriverError(DeviceError):
    """The driver refused a call. `code` is the name of its result."""

    def __init__(self, message: str, fix: str, code: str) -> None:
        super().__init__(message, fix)
        self.code = code


class _State:
    def __init__(self) -> None:
        self.lock = Lock()
        self.api: Any = None
        self.problem: str | None = None
        self.forked = False
        self.gpus: dict[int, Gpu] = {}


_state = _State()


def _after_fork() -> None:
    if _state.api is not None:
        _state.forked, _state.problem = True, _FORKED


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def _import_api() -> Any:
    from cuda.bindings import driver

    return driver


def bindings_major() -> int:
    from cuda import bindings

    return int(bindings.__version__.partition(".")[0])


def suited_cuda_major() -> int:
    """12 if the driver or the bindings are of CUDA 12, else 13. It does not start the driver."""
    major = 13
    with suppress(ImportError, RuntimeError, OSError):
        major = bindings_major()
        failed, version = _import_api().cuDriverGetVersion()
        if not failed and version // 1000 == 12:
            return 12
    return major


def _start() -> str | None:
    try:
        api = _import_api()
    except ImportError:
        return NO_BINDINGS
    try:
        failed, version = api.cuDriverGetVersion()
        if not failed and 0 < version < 12000:
            return OLD_DRIVER
        (result,) = api.cuInit(0)
    except (RuntimeError, OSError) as error:
        # Newer bindings find every function through this one, which came with CUDA 12.
        return OLD_DRIVER if "cuGetProcAddress" in str(error) else "no NVIDIA driver is installed"
    if result.name == "CUDA_ERROR_NOT_INITIALIZED":  # Another library started it in a parent process.
        _state.forked = True
        return _FORKED
    if result.name == "CUDA_ERROR_NO_DEVICE" or (not result and not api.cuDeviceGetCount()[1]):
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        return "the driver finds no GPU" + ("" if hidden is None else f" (CUDA_VISIBLE_DEVICES={hidden!r})")
    if result:
        return f"the NVIDIA driver does not start ({result.name})"
    _state.api = api
    return None


def gpu_unavailable_reason() -> str | None:
    """Why this process cannot use a GPU, or None if it can. The first call starts the driver."""
    if _state.api is None and _state.problem is None:
        with _state.lock:
            if _state.api is None and _state.problem is None:
                _state.problem = _start()
    return _state.problem


def is_forked() -> bool:
    return _state.forked


def fork_error() -> DeviceError:
    fix = 'start workers with multiprocessing.get_context("spawn"), or fork before the first use of the GPU'
    return DeviceError(_FORKED, fix)


def api() -> Any:
    """The started `cuda.bindings.driver`."""
    if reason := gpu_unavailable_reason():
        if _state.forked:
            raise fork_error()
        fix = 'use device="sim", which needs none; `vyre-ptx doctor` says how to get what is missing'
        raise DeviceError(f"there is no GPU to use: {reason}", fix)
    return _state.api


def failure(function: str, result: Any) -> VyreError:
    if _state.forked:
        return fork_error()
    _, description = _state.api.cuGetErrorString(result)
    detail = f"{(description or b'unknown error').decode()} ({result.name} from {function})"
    if result.name in _CRASHES:
        advice = _CRASH_ADVICE.get(result.name, 'device="sim" names the instruction at fault')
        fix = f"restart the process, whose CUDA context is lost; {advice}"
        return KernelFault(f"a kernel crashed on the GPU: {detail}", fix, kind=_CRASHES[result.name])
    fix = _FIXES.get(result.name, "run `vyre-ptx doctor` to check the driver and the GPU")
    return DriverError(f"the CUDA driver reports: {detail}", fix, result.name)


def call(function: str, *arguments: object) -> Any:
    """Calls the driver, and returns its result: nothing, one value or a list of them."""
    try:
        result, *values = getattr(api(), function)(*arguments)
    except RuntimeError as error:
        if "not found" not in str(error):
            raise
        message = f"the NVIDIA driver is too old for cuda-bindings {bindings_major()}: {error}"
        raise DeviceError(message, FOR_CUDA_12) from None
    if result:
        raise failure(function, result)
    return values[0] if len(values) == 1 else values


class Gpu:
    """One card. Its primary context is retained on first use, and kept for the life of the process."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.handle = call("cuDeviceGet", ordinal)
        self.sm = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.max_shared_bytes = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.driver_version: tuple[int, int] = divmod(call("cuDriverGetVersion") // 10, 100)

    def attribute(self, name: str) -> int:
        """The device attribute CU_DEVICE_ATTRIBUTE_`name`."""
        which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, self.handle))

    @cached_property
    def name(self) -> str:
        return bytes(call("cuDeviceGetName", 256, self.handle)).partition(b"\0")[0].decode("utf-8", "replace")

    @cached_property
    def context(self) -> Any:
        return call("cuDevicePrimaryCtxRetain", self.handle)

    @cached_property
    def launch_kernel(self) -> Any:
        """`cuLaunchKernelEx` itself, which takes a tenth less time than through the bindings."""
        address, _ = call("cuGetProcAddress", b"cuLaunchKernelEx", 12000, 0)
        return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))

    @cached_property
    def own_stream(self) -> Any:
        """For the runtime's own small copies: it waits for no other stream, and is never captured."""
        with self.current():
            return call("cuStreamCreate", int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))

    @cached_property
    def scratch_pool(self) -> Any:
        """For stream-ordered memory. The default pool gives all of it back at every synchronization."""
        cuda = api()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        with self.housekeeping():
            pool = call("cuMemPoolCreate", properties)
            threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call("cuMemPoolSetAttribute", pool, threshold, cuda.cuuint64_t(_KEPT_SCRATCH_BYTES))
        return pool

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the primary context current on this thread, and then puts the caller's back."""
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            _state.api.cuCtxPopCurrent()

    @contextmanager
    def housekeeping(self) -> Iterator[None]:
        """As `current`, and lets this thread load, allocate and free without ruining a graph capture."""
        with self.current():
            relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            before = call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                _state.api.cuThreadExchangeStreamCaptureMode(before)

    def synchronize(self) -> None:
        with self.current():
            call("cuCtxSynchronize")


def find_gpu(ordinal: int | None) -> Gpu:
    """The GPU of that number; by default the one whose context is current, or the first."""
    if ordinal is None:
        # Asking for the device of no context is an error, which compute-sanitizer would report.
        failed, context = api().cuCtxGetCurrent()
        failed, current = (True, 0) if failed or not int(context) else api().cuCtxGetDevice()
        ordinal = 0 if failed else int(current)
    if ordinal not in _state.gpus:
        count = call("cuDeviceGetCount")
        if ordinal >= count:
            names = ", ".join(f"cuda:{number}" for number in range(count))
            raise DeviceError(f"there is no GPU cuda:{ordinal}", f"choose among {names}")
        _state.gpus.setdefault(ordinal, Gpu(ordinal))
    return _state.gpus[ordinal]


def gpu_from_before_fork(ordinal: int | None) -> Gpu | None:
    return next(iter(_state.gpus.values()), None) if ordinal is None else _state.gpus.get(ordinal)
