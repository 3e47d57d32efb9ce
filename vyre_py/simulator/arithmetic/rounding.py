"""Exactly rounded floating-point arithmetic in PTX's rounding modes: rn, rz, rm and rp.

Narrow formats are computed in f64 and rounded to odd there, which makes the second rounding harmless.
f64 has nothing wider: it uses error-free transformations, and exact fractions where they do not reach.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import attrs
import numpy as np

from vyre_py.simulator.scalars import Array, DType

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}


@attrs.frozen(eq=False)
class Format:
    """A binary format, held as its bits. `precision` counts the implicit bit."""

    name: str
    storage: DType
    precision: int
    least_exponent: int
    largest: float

    @property
    def sign(self) -> int:
        return 1 << (8 * self.storage.itemsize - 1)

    @property
    def nan(self) -> int:
        return self.sign - 1

    def values(self, bits: Array) -> Array:
        """The values, in f32 if that holds them all."""
        if self.storage.itemsize == 1:
            return byte_values(self).take(bits)
        if self is F16:
            return bits.view(np.float16).astype(np.float32)
        if self is BF16:
            return (bits.astype(np.uint32) << 16).view(np.float32)
        return bits.view(np.float64 if self is F64 else np.float32)

    def wide(self, bits: Array) -> Array:
        return self.values(bits).astype(np.float64, copy=False)

    def bits(self, values: Array, mode: str = "rn") -> Array:
        """`values`, rounded once to this format."""
        if self is F64:
            return values.astype(np.float64, copy=False).view(np.uint64)
        if mode != "rn" or self is not F32:
            values = self.round(values.astype(np.float64, copy=False), mode)
        single = values.astype(np.float32).view(np.uint32)
        if self.storage.itemsize == 4:
            return single
        half = values.astype(np.float16).view(np.uint16) if self is F16 else (single >> 16).astype(np.uint16)
        return np.where(np.isnan(values), np.uint16(self.nan), half)

    def round(self, values: Array, mode: str) -> Array:
        """The f64 `values`, rounded to this format's range and precision, still as f64."""
        unit = np.maximum(np.frexp(values)[1], self.least_exponent + 1) - self.precision
        rounded: Array = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -unit)), unit)
        too_large = (np.abs(rounded) > self.largest) & np.isfinite(values)
        if too_large.any():
            top = self.largest if mode in ("rz", "rm") else np.inf
            bottom = -self.largest if mode in ("rz", "rp") else -np.inf
            rounded = np.where(too_large, np.where(values > 0, top, bottom), rounded)
        return rounded

    def flush(self, bits: Array) -> Array:
        """`bits`, with subnormals replaced by a zero of their sign."""
        return np.where(bits & (self.sign - 1) < 1 << (self.precision - 1), bits & self.sign, bits)


F16 = Format("f16", np.dtype(np.uint16), 11, -14, 65504.0)
BF16 = Format("bf16", np.dtype(np.uint16), 8, -126, (2 - 2.0**-7) * 2.0**127)
F32 = Format("f32", np.dtype(np.uint32), 24, -126, (2 - 2.0**-23) * 2.0**127)
F64 = Format("f64", np.dtype(np.uint64), 53, -1022, (2 - 2.0**-52) * 2.0**1023)
TF32 = Format("tf32", np.dtype(np.uint32), 11, -126, (2 - 2.0**-10) * 2.0**127)
E4M3 = Format("e4m3", np.dtype(np.uint8), 4, -6, 448.0)
E5M2 = Format("e5m2", np.dtype(np.uint8), 3, -14, 57344.0)
FORMATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64, "tf32": TF32}
FORMATS |= {"f16x2": F16, "bf16x2": BF16, "f32x2": F32}


@cache
def byte_values(format: Format) -> Array:
    """The value of each of the 256 codes of an 8-bit format."""
    exponent, fraction = np.divmod(np.arange(128), 2 ** (format.precision - 1))
    significand = fraction / 2 ** (format.precision - 1) + (exponent > 0)
    values = np.ldexp(significand, np.maximum(exponent, 1) - 1 + format.least_exponent)
    values = np.where(values > format.largest, np.where(fraction == 0, np.inf, np.nan), values)
    return np.concatenate([values, -values]).astype(np.float32)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product and its exact error (Dekker), barring overflow and underflow."""

    def halves(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    product = a * b
    return product, (((a_high * b_high - product) + a_high * b_low) + a_low * b_high) + a_low * b_low


def _odd_sum(a: Array, b: Array) -> Array:
    """The sum, or if that is inexact whichever neighbour of it has its last bit set."""
    total, error = _two_sum(a, b)
    inexact = np.abs(error) > 0
    overshot = inexact & (np.signbit(error) != np.signbit(total))
    odd: Array = (total.view(np.int64) - overshot) | inexact
    return odd.view(np.float64)


def _directed(nearest: Array, error: Array, mode: str) -> Array:
    """Moves the f64 `nearest` as `mode` demands, given the sign of the exact value less `nearest`."""
    if mode == "rn":
        return nearest
    if mode == "rz":
        overshot = (np.abs(error) > 0) & (np.signbit(error) != np.signbit(nearest))
        return np.where(overshot, np.nextafter(nearest, 0.0), nearest)
    toward = np.inf if mode == "rp" else -np.inf
    return np.where(error * toward > 0, np.nextafter(nearest, toward), nearest)


def _sign_of_zero(total: Array, a: Array, b: Array, mode: str) -> Array:
    """A sum that cancels exactly is -0 when rounding down."""
    return np.where((total == 0) & (a == -b), -(-a - b), total) if mode == "rm" else total


def round_sum(format: Format, a: Array, b: Array, mode: str) -> Array:
    """The bits of the exact sum of two f64 values."""
    if format is not F64:
        return format.bits(_sign_of_zero(_odd_sum(a, b), a, b, mode), mode)
    first_larger = np.abs(a) >= np.abs(b)
    larger, smaller = np.where(first_larger, a, b), np.where(first_larger, b, a)
    total = larger + smaller
    # Ordered so, the error cannot overflow unless the sum does, and then it still has the right sign.
    return F64.bits(_sign_of_zero(_directed(total, smaller - (total - larger), mode), a, b, mode))


def _by_fractions(
    exact: Callable[..., Fraction], mode: str, guess: Array, where: Array, *operands: Array
) -> Array:
    """`guess`, but computed one by one in exact arithmetic where `where` holds."""
    if not where.any():
        return guess
    guess, where, *columns = np.broadcast_arrays(guess, where, *operands)
    nearest, error = guess.copy(), np.zeros(len(guess))
    for position in np.flatnonzero(where):
        value = exact(*(Fraction(column[position]) for column in columns))
        try:
            nearest[position] = float(value) if value else (-0.0 if mode == "rm" else 0.0)
            rounded = Fraction(nearest[position])
            error[position] = (value > rounded) - (value < rounded)
        except OverflowError:
            nearest[position], error[position] = (math.inf, -1) if value > 0 else (-math.inf, 1)
    return _directed(nearest, error, mode)


def _ordinary(x: Array) -> Array:
    ordinary: Array = np.isfinite(x) & (x != 0)
    return ordinary


def add(format: Format, mode: str, a: Array, b: Array) -> Array:
    if mode == "rn":
        # f32 has more than twice the precision of the 16-bit formats, so rounding twice does no harm.
        return format.bits(format.values(a) + format.values(b))
    return round_sum(format, format.wide(a), format.wide(b), mode)


def subtract(format: Format, mode: str, a: Array, b: Array) -> Array:
    return add(format, mode, a, b ^ format.sign)


def multiply(format: Format, mode: str, a: Array, b: Array) -> Array:
    if mode == "rn" and format is not BF16:
        return format.bits(format.values(a) * format.values(b))
    x, y = format.wide(a), format.wide(b)
    if format is F64:
        return F64.bits(_by_fractions(lambda p, q: p * q, mode, x * y, _ordinary(x) & _ordinary(y), x, y))
    return format.bits(x * y, mode)


def divide(format: Format, mode: str, a: Array, b: Array) -> Array:
    if mode == "rn":
        return format.bits(format.values(a) / format.values(b))
    x, y = format.wide(a), format.wide(b)
    if format is F64:
        return F64.bits(_by_fractions(lambda p, q: p / q, mode, x / y, _ordinary(x) & _ordinary(y), x, y))
    # An inexact quotient or root of f32 values is too far from any f32 for f64's rounding to reach it.
    return format.bits(x / y, mode)


def square_root(format: Format, mode: str, a: Array) -> Array:
    x = format.wide(a)
    root = np.sqrt(x)
    if format is not F64 or mode == "rn":
        return format.bits(root, mode)
    # Scaled by an even power of two to near 1, the root's square can be compared with x exactly.
    exponent = np.frexp(root)[1]
    square, error = _two_product(np.ldexp(root, -exponent), np.ldexp(root, -exponent))
    return F64.bits(_directed(root, (np.ldexp(x, -2 * exponent) - square) - error, mode))


def fused(format: Format, mode: str, a: Array, b: Array, c: Array) -> Array:
    x, y, z = format.wide(a), format.wide(b), format.wide(c)
    if format is F64:
        return F64.bits(_fused_double(x, y, z, mode))
    product = x * y
    if format is F32 and mode == "rn":
        # Rounding twice can only go wrong on a tie of f32, which for a subnormal lies at another bit.
        total = product + z
        bits: Array = total.astype(np.float32).view(np.uint32)
        on_tie = total.view(np.uint64).astype(np.uint32) << 3 == 1 << 31
        if not np.count_nonzero(on_tie) and not np.count_nonzero((bits << 1) - 1 < 1 << 24):
            return bits
    return round_sum(format, product, z, mode)


def _fused_double(x: Array, y: Array, z: Array, mode: str) -> Array:
    product, product_error = _two_product(x, y)
    exact_product = ~(_ordinary(x) & _ordinary(y))
    # Boldo and Melquiond: round the two small terms to odd, and the last sum to nearest.
    head, tail = _two_sum(z, product)
    nearest, error = _two_sum(head, _odd_sum(tail, product_error))
    result = _directed(nearest, error, mode)
    safe = (np.abs(product) > 2.0**-900) & (np.abs(result) > 2.0**-900) & (np.abs(nearest) < 2.0**1000)
    if safe.all():
        return result
    cancels = (np.abs(product) > 2.0**-900) & (nearest == 0)
    result = np.where(cancels, -0.0 if mode == "rm" else 0.0, result)
    result = np.where(
        exact_product, _sign_of_zero(product + z, product, z, mode), np.where(np.isfinite(z), result, z)
    )
    hard = ~safe & ~cancels & ~exact_product & np.isfinite(z)
    return _by_fractions(lambda p, q, r: p * q + r, mode, result, hard, x, y, z)
