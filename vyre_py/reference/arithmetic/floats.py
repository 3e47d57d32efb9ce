"""The float operations that NumPy lacks, or defines otherwise."""

from __future__ import annotations

from fractions import Fraction

import numpy as np

from vyre_py.ir.numbers import round_to
from vyre_py.ir.types import F64
from vyre_py.reference.arithmetic.conversions import narrow, to_odd
from vyre_py.reference.values import Array, bits_of

_BELOW_F32_TIES = (1 << 28) - 1
"""The bits of an f64 that are clear in every tie of a narrower type."""
_SPLITTER = 2.0**27 + 1
_LEAST_SAFE_PRODUCT = 2.0**-900
_NEGLIGIBLE = 200
"""A term this many binades below another decides ties, and nothing else."""


def minimum(a: Array, b: Array) -> Array:
    return np.where((a < b) | np.isnan(b) | ((a == b) & np.signbit(a)), a, b)


def maximum(a: Array, b: Array) -> Array:
    return np.where((a > b) | np.isnan(b) | ((a == b) & np.signbit(b)), a, b)


def sign(a: Array) -> Array:
    return np.where(a == 0, a, np.sign(a))


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize == 8:
        return _fma_f64(a, b, c)
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    # The product is exact, so rounding twice can only go wrong where the sum has landed on a tie.
    if not (bits_of(total) & _BELOW_F32_TIES).all():
        total = to_odd(total, _sum_error(product, addend, total))
    return narrow(total, a.dtype)


def _sum_error(a: Array, b: Array, total: Array) -> Array:
    b_part = total - a
    error: Array = (a - (total - b_part)) + (b - b_part)
    return error


def _split(a: Array) -> tuple[Array, Array]:
    scaled = a * _SPLITTER
    high = scaled - (scaled - a)
    return high, a - high


def _fma_in_range(a: Array, b: Array, c: Array, product: Array) -> Array:
    """Boldo and Melquiond's emulation: exact where nothing overflows and the product does not underflow."""
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total = product + c
    total_error = _sum_error(product, c, total)
    tail = total_error + product_error
    result: Array = total + to_odd(tail, _sum_error(total_error, product_error, tail))
    return result


def _fma_f64(a: Array, b: Array, c: Array) -> Array:
    product = a * b
    result = _fma_in_range(a, b, c, product)
    extreme = ~(np.isfinite(result) & (np.abs(product) > _LEAST_SAFE_PRODUCT))
    if extreme.any():
        result[extreme] = _fma_extreme(*(operand[extreme] for operand in np.broadcast_arrays(a, b, c)))
    return result


def _fma_extreme(a: Array, b: Array, c: Array) -> Array:
    finite_factors = np.isfinite(a) & np.isfinite(b)
    result = np.where(finite_factors & ~np.isfinite(c), c, a * b + c)
    ordinary = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    if ordinary.any():
        result[ordinary] = _fma_scaled(a[ordinary], b[ordinary], c[ordinary])
    return result


def _fma_scaled(a: Array, b: Array, c: Array) -> Array:
    (a_part, a_exponent), (b_part, b_exponent), (c_part, c_exponent) = np.frexp(a), np.frexp(b), np.frexp(c)
    exponent = a_exponent + b_exponent
    gap = c_exponent - exponent
    addend = np.ldexp(c_part, np.clip(gap, -_NEGLIGIBLE, _NEGLIGIBLE))
    scaled = _fma_in_range(a_part, b_part, addend, a_part * b_part)
    only_addend = (gap > _NEGLIGIBLE) & (c != 0)
    result = np.where(only_addend, c, np.ldexp(scaled, exponent))
    # Scaling back rounds a subnormal a second time, which matters only if it had landed on a tie.
    tie = np.abs(np.ldexp(scaled, exponent + 1074)) % 1 == 0.5
    for k in np.flatnonzero(tie & ~only_addend):
        result[k] = round_to(F64, Fraction(a[k]) * Fraction(b[k]) + Fraction(c[k]))
    return result
