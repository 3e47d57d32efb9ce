"""Matrix products with the rounding of Hopper's tensor cores, and the layouts of fragments."""

from __future__ import annotations

import numpy as np

from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES, WARP
from vyre_py.reference.values import Array, bits_of, is_bfloat16, spread

_KEPT_BITS = 25
_LEAST_EXPONENT = -133
_F32_LEAST_NORMAL = -126
_F16_LEAST_NORMAL = -14
_ZERO_EXPONENT = -1000
"""So low that a zero term never leads."""
_MODERATE = 2.0**50
"""Factors between this and its inverse have products that f32 holds exactly."""
_NAN = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
_TERMS_AT_ONCE = 1 << 17
"""As many as stay in the CPU's cache."""


def _layouts() -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    k, lane = np.ogrid[:FRAGMENT_LANES, :WARP]
    group, in_pair = lane // 4, lane % 4 * 2 + k % 2
    down, across = k // 2 % 2 * 8, k // 4 * 8
    return (group + down, in_pair + across), (in_pair + down, group + across)


LAYOUT_A, LAYOUT_B = _layouts()
"""The row and the column of element `k` of a lane, at `[k, lane]`."""


def to_matrices(fragments: Array, layout: tuple[Array, Array]) -> Array:
    """One 16 x 16 matrix for each subgroup, from the vectors of its threads."""
    by_subgroup = fragments.reshape(FRAGMENT_LANES, -1, WARP).swapaxes(0, 1)
    matrices = np.empty((len(by_subgroup), FRAGMENT, FRAGMENT), fragments.dtype)
    matrices[:, *layout] = by_subgroup
    return matrices


def to_fragments(matrices: Array) -> Array:
    """The vectors of the threads, in layout A."""
    return matrices[:, *LAYOUT_A].swapaxes(0, 1).reshape(FRAGMENT_LANES, -1)


def multiply_fragments(threads: int, a: Array, b: Array, c: Array) -> Array:
    a, b, c = (spread(value, threads) for value in (a, b, c))
    return to_fragments(
        multiply(to_matrices(a, LAYOUT_A), to_matrices(b, LAYOUT_B), to_matrices(c, LAYOUT_A))
    )


def multiply(a: Array, b: Array, c: Array) -> Array:
    """`c + a @ b` for stacks of matrices, in ascending steps of 16."""
    least = _F32_LEAST_NORMAL if is_bfloat16(a.dtype) else _F16_LEAST_NORMAL
    # The index of the sum goes first, and the others broadcast against `c`.
    a = np.ascontiguousarray(a.transpose(2, 0, 1), np.float32)[..., None]
    b = np.ascontiguousarray(b.transpose(1, 0, 2), np.float32)[:, :, None]
    result = c.copy()
    at_once = max(1, _TERMS_AT_ONCE // (FRAGMENT * c[0].size))
    for first in range(0, len(c), at_once):
        part = slice(first, first + at_once)
        for k in range(0, len(a), FRAGMENT):
            result[part] = _step(a[k : k + FRAGMENT, part], b[k : k + FRAGMENT, part], result[part], least)
    return result


def _step(a: Array, b: Array, c: Array, least: int) -> Array:
    if all(np.isfinite(value).all() for value in (a, b, c)):
        return _finite_step(a, b, c, least)
    ieee = (a.astype(np.float64) * b).sum(axis=0) + c
    a, b, c = (np.where(np.isfinite(value), value, 0) for value in (a, b, c))
    special = np.where(np.isnan(ieee), _NAN, ieee.astype(np.float32))
    return np.where(np.isfinite(ieee), _finite_step(a, b, c, least), special)


def _finite_step(a: Array, b: Array, c: Array, least: int) -> Array:
    leading = (_exponents(a, least) + _exponents(b, least)).max(axis=0)
    leading = np.maximum(np.maximum(leading, _exponents(c, _F32_LEAST_NORMAL)), _LEAST_EXPONENT)
    scale = ((1023 + _KEPT_BITS - leading.astype(np.int64)) << 52).view(np.float64)
    if _is_moderate(a) and _is_moderate(b):
        terms = a * b
        # A greater scale meets only products that are zero.
        terms *= np.minimum(scale, 2.0**127).astype(np.float32)
    else:
        terms = a.astype(np.float64) * b.astype(np.float64)
        terms *= scale
    # Each of the 16 terms is now below 2^27, and the conversion cuts it toward zero.
    total = terms.astype(np.int32).sum(axis=0, dtype=np.int32) + np.trunc(c * scale)
    return _cut_to_f32(total / scale)


def _exponents(value: Array, least: int) -> Array:
    stored = (bits_of(value) >> 23 & 0xFF).astype(np.int16)
    return np.where(value == 0, _ZERO_EXPONENT, np.maximum(stored - 127, least))


def _is_moderate(value: Array) -> bool:
    size = np.abs(value)
    return bool(((size < _MODERATE) & ((size > 1 / _MODERATE) | (size == 0))).all())


def _cut_to_f32(exact: Array) -> Array:
    nearest, size = exact.astype(np.float32), np.abs(exact)
    overshot = (np.abs(nearest) > size) & (size < 2.0**128)
    return (bits_of(nearest) - overshot).view(np.float32) + np.float32(0)  # Turns -0 into +0.
