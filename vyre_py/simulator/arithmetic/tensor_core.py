"""The arithmetic of a Hopper tensor core, which PTX leaves unspecified and recordings from an H200 fix.

Products are exact. Each of them and the accumulator is cut toward zero to a multiple of 2^(E-25), where E
is the largest of their exponents; they are added exactly, and the sum is cut toward zero to f32.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from vyre_py.simulator.arithmetic.rounding import F32, Format
from vyre_py.simulator.scalars import Array

_KEPT_BITS = 25
_LEAST_SHARED_EXPONENT = -133
_EXPONENT_OF_ZERO = -1000
# Products of factors up to this exponent are exact in f32, and so is the scale that they need.
_MODERATE_EXPONENT = 50
_RESULTS_AT_ONCE = 1 << 13


def _exponents(format: Format, values: Array) -> Array:
    exponents = np.maximum(np.frexp(values)[1] - 1, format.least_exponent)
    return np.where(values == 0, _EXPONENT_OF_ZERO, exponents).astype(np.int16)


@cache
def _tables(format: Format) -> tuple[Array, Array, Array]:
    """For each 16-bit pattern: its value, its exponent, and whether it is zero or moderate."""
    values = format.values(np.arange(1 << 16, dtype=np.uint16))
    exponents = _exponents(format, values)
    return values, exponents, (values == 0) | np.isfinite(values) & (np.abs(exponents) <= _MODERATE_EXPONENT)


def multiply_accumulate(format: Format, a: Array, b: Array, c: Array) -> Array:
    """One step of `a @ b + c`, as bits. `a` is [m, k, tile], `b` is [k, n, tile] and `c` is [m, n, tile]."""
    rows, columns, tiles = c.shape
    step = max(1, _RESULTS_AT_ONCE // (rows * columns))
    d = np.empty_like(c)
    for start in range(0, tiles, step):
        chunk = np.s_[..., start : start + step]
        left, right = a[chunk].swapaxes(0, 1)[:, :, None], b[chunk][:, None]
        # NumPy is quick only along a long last axis.
        if min(step, tiles) >= columns:
            d[chunk] = _accumulate(format, left, right, c[chunk])
        else:
            left, right = left.transpose(0, 3, 1, 2), right.transpose(0, 3, 1, 2)
            d[chunk] = _accumulate(format, left, right, c[chunk].transpose(2, 0, 1)).transpose(1, 2, 0)
    return d


def _accumulate(format: Format, a_bits: Array, b_bits: Array, c_bits: Array) -> Array:
    """`c + sum(a * b)` along the first axis of `a` and `b`, whose other axes broadcast to those of `c`."""
    values, exponents, is_moderate = _tables(format)
    left, right = (bits.astype(np.intp, order="C") for bits in (a_bits, b_bits))
    c = F32.values(np.ascontiguousarray(c_bits))
    largest = (exponents.take(left) + exponents.take(right)).max(axis=0, initial=_LEAST_SHARED_EXPONENT)
    np.maximum(largest, _exponents(F32, c), out=largest)
    scale = (1023 + _KEPT_BITS - largest.astype(np.int64) << 52).view(np.float64)
    if is_moderate.take(left).all() and is_moderate.take(right).all():
        terms = values.take(left) * values.take(right)
        # A scale beyond f32 meets only zeros. Sixteen terms below 2^27 fit in an int32.
        terms *= np.minimum(scale, F32.largest).astype(np.float32)
        products = terms.astype(np.int32).sum(axis=0, dtype=np.int32)
    else:
        products = np.trunc(values.take(left).astype(np.float64) * values.take(right) * scale).sum(axis=0)
    total = (np.trunc(c * scale) + products) / scale
    bits = F32.bits(total)
    # Rounding to nearest and stepping back cuts toward zero, except that 2^128 and above stay infinite.
    magnitude = np.abs(total)
    bits -= (np.abs(F32.values(bits)) > magnitude) & (magnitude < 2.0**128)
    bits[bits == F32.sign] = 0
    bits[np.isnan(total)] = F32.nan
    return bits
