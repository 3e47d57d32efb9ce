"""Host views that a device cannot use where they lie run as packed copies."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from vyre_py.ir.numbers import round_up
from vyre_py.ir.signature import Parameter
from vyre_py.runtime.arrays.copies import aligned_bytes
from vyre_py.runtime.arrays.description import HOST, ArrayInfo
from vyre_py.runtime.launch.checks import Launch


@contextmanager
def packed(launch: Launch, *, for_gpu: bool) -> Iterator[Launch]:
    """A written view gets back its own elements alone: what lies between them may be another argument's."""
    values, written = list(launch.values), []
    for k, parameter in launch.spec.arrays.items():
        view = values[k]
        assert isinstance(view, ArrayInfo)
        if view.device == HOST and view.strides is not None and not _is_usable(view, parameter, for_gpu):
            values[k] = copy = _packed_copy(view, parameter)
            written += [(view, copy)] if view.writable else []
    try:
        yield launch._replace(values=tuple(values))
    finally:
        for view, copy in written:
            view.elements[...] = copy.elements


def _is_usable(view: ArrayInfo, parameter: Parameter, for_gpu: bool) -> bool:
    geometry = view.geometry
    if not geometry.has_whole_strides or view.address % max(parameter.align, parameter.type.alignment):
        return False
    # A GPU is sent all that lies from the first element to the last.
    return not for_gpu or (not geometry.start and geometry.end <= view.nbytes)


def _packed_copy(view: ArrayInfo, parameter: Parameter) -> ArrayInfo:
    """In C order, with rows padded as `align` asks. A broadcast axis stays one."""
    strides: list[int] = []
    size = view.itemsize
    for extent, stride in zip(view.shape[::-1], view.geometry.byte_strides[::-1], strict=True):
        if len(strides) >= max(parameter.contiguous, 1):
            size = round_up(size, math.lcm(parameter.align, view.itemsize))
        strides.insert(0, size if stride else 0)
        size *= extent if stride else 1
    data = aligned_bytes(size)
    copy = view._replace(address=data.ctypes.data, strides=tuple(strides), owner=data)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy.elements[distinct] = view.elements[distinct]
    return copy
