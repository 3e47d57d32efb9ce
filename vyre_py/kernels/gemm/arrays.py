"""The arrays of a product."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from vyre_py import LaunchError
from vyre_py.runtime import describe_array

DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_TYPES = {dtype: type for type, dtype in DTYPES.items()}


class Array(NamedTuple):
    name: str
    value: Any
    shape: tuple[int, ...]
    type: str
    library: str
    address: int
    """0 for an array in host memory, which is staged at an aligned address."""


@lru_cache(maxsize=64)
def type_name(dtype: object) -> str | None:
    """ "f32", "bf16" or "f16", for any library's way to say so."""
    text = str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")
    return text if text in DTYPES else _TYPES.get(text)


def inspect(name: str, value: Any, stream: object) -> Array:
    array = describe_array(value, f"`{name}`", stream)
    if array is None:
        raise LaunchError(f"`{name}` is a {type(value).__name__}", "pass a NumPy array or a device array")
    if array.dtype not in _TYPES:
        raise LaunchError(f"`{name}` holds {array.dtype}", "convert it to float32, bfloat16 or float16")
    if array.strides is not None:  # The launch checks this too, but knows the array by another name.
        raise LaunchError(f"`{name}` is a strided or transposed view", "pass a C-contiguous copy")
    address = 0 if array.device == "cpu" else array.address
    return Array(name, value, tuple(array.shape), _TYPES[array.dtype], array.library.name, address)
