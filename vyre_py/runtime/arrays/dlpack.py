"""DLPack capsules: reading those of other libraries, and making our own."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from numpy.typing import NDArray

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_DTYPES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)},
}
"""NumPy's names, by DLPack's type code and width."""
_CODES = {name: code for (code, _), name in _DTYPES.items()}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those on ctypes.pythonapi are shared with every other library.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    if not _is_valid(capsule, b"dltensor_versioned"):
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise BufferError(f"it speaks DLPack {managed.major}, not 1")
    return managed.tensor, managed.flags


def device_name(kind: int, ordinal: int) -> str:
    if kind in (CUDA, CUDA_MANAGED):
        return f"cuda:{int(ordinal)}"
    return "cpu" if kind in (CPU, CUDA_HOST) else f"a device of DLPack type {int(kind)}"


class Borrowed(NamedTuple):
    capsule: object
    """It is not consumed, so the array lives for as long as it does."""
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: str
    itemsize: int
    writable: bool


def borrow(array: Any, stream: int | None) -> Borrowed:
    """Asks for the array's memory, ready for work on `stream`. Raises what its library raises."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open(capsule)
    name = _DTYPES.get((tensor.code, tensor.bits), f"DLPack type {tensor.code} of width {tensor.bits}")
    name += f"x{tensor.lanes}" if tensor.lanes != 1 else ""
    size = max(1, tensor.bits * tensor.lanes // 8)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(step * size for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Borrowed(capsule, address, shape, strides, name, size, not flags & (_READ_ONLY | _COPIED))


def export(view: NDArray[Any], address: int, device: tuple[int, int], max_version: object) -> object:
    """A capsule for the memory at `address`, which `view` describes and keeps alive, but need not reach.

    NumPy makes it, since its deleter is safe on any thread and at exit, as one written in Python is not.
    """
    if view.dtype.name not in _CODES:
        raise BufferError(f"DLPack has no type for {view.dtype}")
    known: Any = view if view.dtype.kind == "c" else view.view(f"u{view.itemsize}")
    try:
        capsule = known.__dlpack__(max_version=max_version)
    except TypeError:  # NumPy 2.0
        capsule = known.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data, tensor.code = address if view.size else None, _CODES[view.dtype.name]
    tensor.device_type, tensor.device_id = device
    return capsule
