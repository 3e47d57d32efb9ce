"""Checks the arguments of a call, and describes them to the kernels."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from functools import cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

import vyre_py as vy
from vyre_py import LaunchError
from vyre_py.kernels import launching
from vyre_py.kernels.placement import place
from vyre_py.runtime import describe_array, find_device

DTYPES = {"bf16": "bfloat16", "f16": "float16"}
MOST_HEAD = 256
MOST_EXTENT = 1 << 28
_FAR = 1 << 29
"""As in span.vyre."""
_TYPES = {dtype: type for type, dtype in DTYPES.items()}
_found = cache(find_device)

Spans = tuple[Any, ...]
"""The ten arguments of `span_of` in span.vyre: five integers, then five arrays or None."""


class Problem(NamedTuple):
    type: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    """The slots of a sequence."""
    head: int
    scale: float
    causal: bool
    is_paged: bool
    is_aligned: bool
    """Whether each row of each array is contiguous and starts at a multiple of 16 bytes, in rising order."""
    device: str
    has_dropped_keys: bool = False
    """Whether a sequence's first key may be at a later position than 0."""

    @property
    def gain(self) -> float:
        """From a product of a query and a key to a power of two."""
        return float(np.float32(self.scale) * np.float32(math.log2(math.e)))

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def target(self) -> Any:
        return _found(self.device).target

    @property
    def multiprocessors(self) -> int:
        return _found(self.device).multiprocessors

    @property
    def is_cpu(self) -> bool:
        return _found(self.device).kind == "cpu"

    @property
    def is_hopper_gpu(self) -> bool:
        """The CPU devices get the same bits sooner from the portable kernels."""
        return bool(_found(self.device).kind == "cuda" and self.target.has_hopper_instructions)


class Options(NamedTuple):
    scale: Any
    causal: Any
    window: Any
    key_start: Any
    key_end: Any
    query_offset: Any
    first_position: Any
    page_table: Any


def describe(arrays: dict[str, Any], options: Options, device: str, stream: object) -> tuple[Problem, Spans]:
    """`arrays` has q, k, v and the call's other arrays by name, with None for a result yet to be made."""
    found = {name: _inspect(name, value, stream) for name, value in arrays.items() if value is not None}
    for name in ("q", "k", "v"):
        if len(shape := (found.get(name) or _inspect(name, None, stream)).shape) != 4:
            fix = "give it four axes: batch, heads, length and head size"
            raise LaunchError(f"`{name}` has the shape {tuple(shape)}", fix)
    q, k = found["q"], found["k"]
    (batch, heads, queries, head), (pages, key_heads, keys, _) = q.shape, k.shape
    if q.dtype not in _TYPES:
        raise LaunchError(
            f"attention does not support {q.dtype}", "convert q, k and v to bfloat16 or float16"
        )
    if head % 8 or not 0 < head <= MOST_HEAD:
        fix = f"pad the heads with zeros to a multiple of 8, up to {MOST_HEAD}, and pass the old `scale`"
        raise LaunchError(f"attention does not support a head size of {head}", fix)
    if heads and (not key_heads or heads % key_heads):
        message = f"`q` has {heads} heads and `k` has {key_heads}"
        raise LaunchError(message, "give each head of `k` an equal number of query heads")
    is_paged = options.page_table is not None
    key_shape = (pages if is_paged else batch, key_heads, keys, head)
    is_aligned = True
    for name, array in found.items():
        if name == "lse":
            _require(name, array, (batch, heads, queries), "float32")
        else:
            _require(name, array, key_shape if name in ("k", "v", "dk", "dv") else tuple(q.shape), q.dtype)
            is_aligned = is_aligned and _is_aligned(array)
    if is_paged:
        table = _inspect("page_table", options.page_table, stream)
        _require("page_table", table, (batch, table.shape[-1] if table.shape else 1), "int32")
        keys *= table.shape[1]
    if max(batch * heads, queries * heads, keys) > MOST_EXTENT:
        message = f"attention does not support {heads} heads of {batch} x {queries} queries and {keys} keys"
        raise LaunchError(message, "keep the keys, and the heads times the batch or the queries, within 2^28")
    scale = head**-0.5 if options.scale is None else options.scale
    if not (isinstance(scale, Real) and 2**-100 < float(scale) < 2**100):
        raise LaunchError(f"`scale` is {scale!r}", "pass a finite number above 0, or None")
    spans = spans_of(options, batch, queries, keys, stream)
    device = place(device, tuple(arrays.values()))
    problem = Problem(
        _TYPES[q.dtype],
        batch,
        heads,
        key_heads,
        queries,
        keys,
        head,
        float(scale),
        bool(options.causal),
        is_paged,
        is_aligned,
        device,
        has_dropped_keys(spans),
    )
    if not problem.target.has_tensor_cores:
        message = f"attention needs sm_80 or later, and this device is {problem.target.name}"
        raise vy.DeviceError(message, 'use a newer GPU, or device="cpu"')
    return problem, spans


def scratch(
    problem: Problem, shape: tuple[int, ...], arrays: tuple[Any, ...], stream: object
) -> tuple[AbstractContextManager[Any], object]:
    return launching.scratch(shape, _found(problem.device), arrays, stream, hasattr(arrays[0], "new_empty"))


def _inspect(name: str, value: Any, stream: object) -> Any:
    array = describe_array(value, f"`{name}`", stream)
    if array is None:
        raise LaunchError(f"`{name}` is a {type(value).__name__}", "pass a NumPy array or a device array")
    return array


def _require(name: str, array: Any, shape: tuple[int, ...], dtype: str) -> None:
    if array.shape != shape:
        raise LaunchError(f"`{name}` has the shape {tuple(array.shape)}", f"give it the shape {shape}")
    if array.dtype != dtype:
        raise LaunchError(f"`{name}` holds {array.dtype}", f"convert it to {dtype}")


def _is_aligned(array: Any) -> bool:
    if array.strides is None:
        return bool(array.address % 16 == 0)
    a, b, c, last = array.strides
    return bool((array.address | a | b | c) % 16 == 0 and min(a, b, c) >= 0 and last == array.itemsize)


def per_sequence(batch: int, stream: object, name: str, value: Any, least: int, most: int) -> tuple[int, Any]:
    """A number and an array or None, whose sum is the argument's value for each sequence."""
    if type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool)):
        if not least <= int(value) <= most:
            raise LaunchError(f"`{name}` is {value}", f"pass a number from {least} to {most}")
        return int(value), None
    if (array := describe_array(value, f"`{name}`", stream)) is None:
        raise LaunchError(f"`{name}` is {value!r}", "pass an integer, or an array of int32")
    _require(name, array, (batch,), "int32")
    return 0, value


def spans_of(options: Options, batch: int, queries: int, keys: int, stream: object) -> Spans:
    _, causal, window, start, end, offset, first, _ = options
    start, starts = per_sequence(batch, stream, "key_start", start, 0, keys)
    end, ends = (keys, None) if end is None else per_sequence(batch, stream, "key_end", end, 0, keys)
    first, firsts = per_sequence(batch, stream, "first_position", first, 0, _FAR)
    if not (causal or window is offset is None):
        name = "query_offset" if window is None else "window"
        raise LaunchError(f"`{name}` is given without `causal`", "pass causal=True, or leave it out")
    if window is None:
        window, windows = 2 * _FAR, None
    else:
        window, windows = per_sequence(batch, stream, "window", window, 1, 2 * _FAR)
    if offset is None:
        offset, offsets = (end - queries, ends) if causal else (_FAR, None)
    else:
        offset, offsets = per_sequence(batch, stream, "query_offset", offset, -MOST_EXTENT, MOST_EXTENT)
    return start, end, offset, first, window, starts, ends, offsets, firsts, windows


def has_dropped_keys(spans: Spans) -> bool:
    return bool(spans[3]) or spans[8] is not None
