"""One description for the arrays of NumPy, PyTorch, CuPy, JAX and whoever speaks their protocols."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vyre_py.errors import LaunchError, VyreError
from vyre_py.ir.types import BF16, BOOL, ValueType
from vyre_py.runtime import dlpack, driver, streams
from vyre_py.runtime.device_array import DeviceArray
from vyre_py.runtime.devices import Device

StreamSource = Callable[[int], int]
"""Gives, for a GPU's number, the stream on which an array's library would use the array now."""


class Buffer(NamedTuple):
    """A C-contiguous array that a launch can use."""

    address: int
    count: int  # type: ignore[assignment]
    nbytes: int
    type_name: str
    """As NumPy spells it."""
    writable: bool
    owner: object
    """Keeps the memory alive."""
    host: NDArray[np.uint8] | None = None
    """The bytes of an array in host memory."""
    stream: StreamSource | None = None
    borrowed: bool = False
    """Whether it came through a protocol, so that its allocator may reuse it as soon as `owner` dies."""


def numpy_name(type: ValueType) -> str:
    if type is BOOL or type is BF16:
        return "bool" if type is BOOL else "bfloat16"
    return {"signed": "int", "unsigned": "uint", "float": "float"}[type.kind] + str(type.bits)


@lru_cache(maxsize=64)
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_instance(value: object, library: str, name: str) -> bool:
    # A library that nobody has imported has made no array.
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def torch_stream() -> StreamSource:
    torch = sys.modules["torch"]
    source: StreamSource = getattr(torch._C, "_cuda_getCurrentRawStream", _public_torch_stream)
    return source


def _public_torch_stream(ordinal: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream)


def cupy_stream(ordinal: int) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)


def library_stream(values: Iterable[Any]) -> StreamSource | None:
    """The current stream of the library that the first PyTorch or CuPy array on a GPU belongs to."""
    for value in values:
        if is_instance(value, "torch", "Tensor") and value.is_cuda:
            return torch_stream()
        if is_instance(value, "cupy", "ndarray"):
            return cupy_stream
    return None


def describe(value: Any, label: str, device: Device, stream: int) -> Buffer | None:
    """`value` as a buffer for a launch on `stream`, or None if it is no array. `label` names it in errors."""
    if isinstance(value, np.ndarray):
        return _numpy(np.asarray(value), label)
    if isinstance(value, DeviceArray):
        return _device_array(value, label, device)
    try:
        if is_instance(value, "torch", "Tensor"):
            return _torch(value, label, device)
        if is_instance(value, "cupy", "ndarray"):
            return _cupy(value, label, device)
        if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
            return _dlpack(value, label, device, stream)
        interface = getattr(value, "__cuda_array_interface__", None)
        return None if interface is None else _array_interface(value, interface, label, device)
    except VyreError:
        raise
    except Exception as error:  # Another library's code ran, and may raise anything.
        message = f"{label} is a {type(value).__name__} whose memory cannot be used: {error!r}"
        raise LaunchError(message, "pass a plain dense array that lives on one device") from error


def _strided(label: str, remedy: str) -> LaunchError:
    fix = f"pass a C-contiguous copy, {remedy}, and copy a result back from it"
    return LaunchError(f"{label} is a strided or transposed view", fix)


def _check_place(label: str, device: Device, ordinal: int | None, place: str | None = None) -> None:
    """Refuses an array unless it is where the kernel runs: on the GPU `ordinal`, or with None on the host."""
    if place is None and ordinal == (device.gpu.ordinal if device.gpu else None):
        return
    place = place or ("the CPU" if ordinal is None else f"cuda:{ordinal}")
    fix = f"move it to {device.name}, or " if device.gpu else ""
    fix += "pass a NumPy array" + ("" if ordinal is None else f', or compile with device="cuda:{ordinal}"')
    raise LaunchError(f"{label} is on {place}, and the kernel is on {device.name}", fix)


def _is_contiguous(shape: tuple[int, ...], byte_strides: tuple[int, ...] | None, item_size: int) -> bool:
    if byte_strides is None or 0 in shape:
        return True
    expected = item_size
    for extent, stride in zip(reversed(shape), reversed(byte_strides), strict=True):
        if extent != 1 and stride != expected:
            return False
        expected *= extent
    return True


def _numpy(array: NDArray[Any], label: str) -> Buffer:
    if array.dtype.hasobject or not array.dtype.itemsize or not array.dtype.isnative:
        fix = "convert it to a type of numbers in this machine's byte order, with astype"
        raise LaunchError(f"{label} is an array of {array.dtype}", fix)
    if not array.flags.c_contiguous:
        raise _strided(label, "np.ascontiguousarray(x)")
    host = array.reshape(-1).view(np.uint8)
    name = _dtype_name(array.dtype)
    return Buffer(array.ctypes.data, array.size, array.nbytes, name, array.flags.writeable, array, host)


def _with_host_bytes(buffer: Buffer, label: str, device: Device) -> Buffer:
    if buffer.nbytes and not buffer.address:
        raise LaunchError(f"{label} has no memory behind it", "pass an array that holds data")
    if device.gpu is not None:
        return buffer
    raw = (ctypes.c_uint8 * buffer.nbytes).from_address(buffer.address) if buffer.nbytes else bytearray()
    return buffer._replace(host=np.frombuffer(memoryview(raw), np.uint8), stream=None)


def _device_array(array: DeviceArray, label: str, device: Device) -> Buffer:
    storage = array._open_storage()
    _check_place(label, device, array._gpu.ordinal if array._gpu else None)
    if isinstance(storage, np.ndarray):
        return _numpy(storage, label)._replace(owner=array)
    return Buffer(array.address, array.size, array.nbytes, _dtype_name(array.dtype), True, array)


def _torch(tensor: Any, label: str, device: Device) -> Buffer:
    elsewhere = None if tensor.is_cuda or tensor.is_cpu else str(tensor.device)
    _check_place(label, device, tensor.get_device() if tensor.is_cuda else None, elsewhere)
    if not tensor.is_contiguous():
        raise _strided(label, "x.contiguous()")
    if tensor.is_neg() or tensor.is_conj():
        raise LaunchError(f"{label} is a negated or conjugated view", "pass x.resolve_neg().resolve_conj()")
    count, name = tensor.numel(), _dtype_name(tensor.dtype)
    # The detached tensor holds this storage even if the caller's is given another.
    buffer = Buffer(tensor.data_ptr(), count, count * tensor.element_size(), name, True, tensor.detach())
    return _with_host_bytes(buffer._replace(stream=torch_stream()), label, device)


def _cupy(array: Any, label: str, device: Device) -> Buffer:
    _check_place(label, device, array.device.id)
    if not array.flags.c_contiguous:
        raise _strided(label, "cupy.ascontiguousarray(x)")
    name = _dtype_name(array.dtype)
    return Buffer(array.data.ptr, array.size, array.nbytes, name, True, array, stream=cupy_stream)


def _dlpack(array: Any, label: str, device: Device, stream: int) -> Buffer:
    kind, ordinal = array.__dlpack_device__()
    if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        _check_place(label, device, int(ordinal))
    else:
        on_host = kind in (dlpack.CPU, dlpack.CUDA_HOST)
        _check_place(label, device, None, None if on_host else f"a device of DLPack type {int(kind)}")
    exported = dlpack.export(array, (stream or streams.LEGACY) if device.gpu else None)
    if not _is_contiguous(exported.shape, exported.byte_strides, exported.item_size):
        raise _strided(label, "made by its library")
    # JAX's arrays are immutable, which its capsules do not say.
    writable = exported.writable and not is_instance(array, "jax", "Array")
    count, owner = math.prod(exported.shape), (array, exported.capsule)
    size = count * exported.item_size
    buffer = Buffer(exported.address, count, size, exported.type_name, writable, owner, borrowed=True)
    return _with_host_bytes(buffer, label, device)


def _array_interface(array: object, interface: dict[str, Any], label: str, device: Device) -> Buffer:
    if device.gpu is None:
        _check_place(label, device, None, "a GPU")
    if interface.get("mask") is not None:
        raise LaunchError(f"{label} is a masked array", "fill the masked elements, and pass a plain array")
    dtype, shape = np.dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    if not _is_contiguous(shape, interface.get("strides"), dtype.itemsize):
        raise _strided(label, "made by its library")
    address, read_only = interface["data"]
    count = math.prod(shape)
    if count:
        attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        result, ordinal = driver.api().cuPointerGetAttribute(attribute, int(address))
        _check_place(label, device, None if result else ordinal, "no GPU that CUDA knows" if result else None)
    # The interface has no name for bf16, which its producers give as two raw bytes.
    name = "bfloat16" if dtype.str[1:] == "V2" else _dtype_name(dtype)
    buffer = Buffer(
        int(address or 0), count, count * dtype.itemsize, name, not read_only, array, borrowed=True
    )
    if interface.get("stream") is None:
        return buffer
    producer = streams.stream_handle(interface["stream"])
    return buffer._replace(stream=lambda _ordinal: producer)
