"""Copies factors whose rows are not aligned to scratch memory whose rows are, for the fast kernels.

The zeros that end each row change no bit: a kernel reads zeros past an edge anyway.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from vyre_py.kernels.gemm import programs
from vyre_py.kernels.gemm.arrays import ALIGNMENT, DTYPES, Ints, Matrices
from vyre_py.kernels.gemm.tilings import BYTES
from vyre_py.kernels.launching import ceil_div, round_up, scratch
from vyre_py.runtime import StridedView, find_device

Launcher = Callable[[bool, Any, Any, Any, Any, object], None]
"""Takes `has_bias`, a, b, bias, c and the stream. The matrices have three axes."""
_BYTES_PER_WORKGROUP = 256 * ALIGNMENT


class _Copy(NamedTuple):
    """How one factor is copied."""

    shape: Ints
    """Of the scratch memory."""
    repeated: tuple[Ints, Ints] | None
    """If a whole batch shares one matrix, which is copied once: the shape and strides of that batch."""


def _copy_of(view: Matrices, size: int) -> _Copy:
    batches, rows, cols = view.shape
    width = round_up(cols, ALIGNMENT // size)
    if batches == 1 or view.strides[0]:
        return _Copy((batches, rows, width), None)
    return _Copy((1, rows, width), ((batches, rows, width), (0, width * size, size)))


def padded(
    launch: Launcher, a_view: Matrices | None, b_view: Matrices | None, type: str, device: str, is_torch: bool
) -> Launcher:
    """`launch`, after one more launch that copies each factor whose view is given."""
    copies = [_copy_of(view, BYTES[type]) for view in (a_view, b_view) if view]
    kernel = programs.padding_kernel(len(copies), type, device)
    grid = ceil_div(sum(math.prod(copy.shape) for copy in copies) * BYTES[type], _BYTES_PER_WORKGROUP)
    found, dtype = find_device(device), DTYPES[type]
    (first_shape, first_repeated), (last_shape, last_repeated) = copies[0], copies[-1]

    def pad_one(has_bias: bool, a: Any, b: Any, bias: Any, c: Any, stream: object) -> None:
        memory, stream = scratch(first_shape, found, (a.array, b, c), stream, is_torch, dtype)
        with memory as rows:
            kernel(a if a_view else b, rows, grid=grid, stream=stream)
            factor = StridedView(rows, *first_repeated) if first_repeated else rows
            launch(has_bias, factor if a_view else a, b if a_view else factor, bias, c, stream)

    def pad_two(has_bias: bool, a: Any, b: Any, bias: Any, c: Any, stream: object) -> None:
        arrays = a.array, b, c
        memory, stream = scratch(first_shape, found, arrays, stream, is_torch, dtype)
        with memory as left, scratch(last_shape, found, arrays, stream, is_torch, dtype)[0] as right:
            kernel(a, left, b, right, grid=grid, stream=stream)
            a = StridedView(left, *first_repeated) if first_repeated else left
            b = StridedView(right, *last_repeated) if last_repeated else right
            launch(has_bias, a, b, bias, c, stream)

    return pad_two if a_view and b_view else pad_one
