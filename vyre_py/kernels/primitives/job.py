"""The arrays of one call: its input, its result and its scratch memory."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple

import vyre_py as vy
from vyre_py.kernels.placement import place
from vyre_py.runtime import describe_array, empty_like, find_device, stream_of

_DTYPES = {
    "bool": "bool",
    "bf16": "bfloat16",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_TYPES = {dtype: type for type, dtype in _DTYPES.items()}


class Array(NamedTuple):
    value: Any
    type: str
    size: int
    is_aligned: bool
    """To 16 bytes, as a new array is."""
    span: range | None = range(0)
    """The addresses of an argument's bytes. None for a strided view."""


class Job(ExitStack):
    """Its end frees the scratch memory, in the stream's order."""

    def __init__(self, x: Any, out: Any, device: str, stream: object) -> None:
        super().__init__()
        self.stream, self._like = stream, x
        self.x, self._is_torch = self._inspect("x", x)
        self._out = None
        if out is not None:
            self._out, is_torch = self._inspect("out", out)
            self._is_torch &= is_torch
        self.device = place(device, (x, out))
        # PyTorch's allocator has the order of its current stream, and is far cheaper than the driver's.
        self._is_torch &= stream is None
        self._queue = None if self._is_torch else stream_of((x, out), find_device(self.device), stream)
        if self.x.span is None:
            from vyre_py.kernels.primitives.gather import gather

            self.x = self.scratch(self.x.size, self.x.type)
            gather(x, self.x.value, stream=self._queue, device=self.device)

    def _inspect(self, name: str, value: Any) -> tuple[Array, bool]:
        array = describe_array(value, f"`{name}`", self.stream)
        if array is None:
            fix = "pass a NumPy array or a device array"
            fix += "; there is no `axis`" * (name == "out" and isinstance(value, int))
            raise vy.LaunchError(f"`{name}` is of type {type(value).__name__}", fix)
        if array.dtype not in _TYPES:
            raise vy.LaunchError(f"`{name}` holds {array.dtype}", "convert it to real floats or integers")
        if name == "out" and array.strides is not None:
            fix = "pass a C-contiguous array, or leave it out"
            raise vy.LaunchError("`out` is a strided or transposed view", fix)
        if name == "out" and not array.writable:
            raise vy.LaunchError("`out` is read-only", "pass an array that can be written, or leave it out")
        span = None if array.strides else range(array.address, array.address + array.nbytes)
        found = Array(value, _TYPES[array.dtype], array.size, array.address % 16 == 0, span)
        return found, array.library.name == "torch"

    def result(self, shape: tuple[int, ...], types: list[str], may_be_x: bool = False) -> Array:
        """`out`, which may have any shape of that size and any of those types, or a new array."""
        size, out = shape[0] if shape else 1, self._out
        if out is None:
            return Array(empty_like(self._like, shape, _DTYPES[types[0]], self.device), types[0], size, True)
        if out.type not in types:
            fix = f"for `x` of {_DTYPES[self.x.type]}, give it {' or '.join(_DTYPES[type] for type in types)}"
            raise vy.LaunchError(f"`out` holds {_DTYPES[out.type]}", fix)
        if out.size != size:
            raise vy.LaunchError(f"`out` has {out.size} elements", f"give it {size}")
        a, b = self.x.span, out.span
        if a and b and not may_be_x and (a.start in b or b.start in a):
            raise vy.LaunchError("`out` shares memory with `x`", "pass another array, or leave it out")
        return out

    def scratch(self, size: int, type: str) -> Array:
        if self._is_torch:
            value = empty_like(self._like, (size,), _DTYPES[type], self.device)
        else:
            value = self.enter_context(vy.DeviceArray.empty(size, type, self.device, stream=self._queue))
        return Array(value, type, size, True)

    def run(self, kernel: vy.Kernel, *arguments: Any, grid: int) -> None:
        values = [argument.value if isinstance(argument, Array) else argument for argument in arguments]
        # A launch on scratch alone would not find the library's stream.
        kernel(*values, grid=grid, stream=self._queue)
