"""Integer arithmetic, once for all widths: the width and the sign come from the operands."""

from __future__ import annotations

import numpy as np

from vyre_py.reference.values import UNSIGNED, Array, bits_of

_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _width(a: Array) -> int:
    return 8 * a.itemsize


def _is_signed(a: Array) -> bool:
    return a.dtype.kind == "i"


def _count(a: Array, count: Array) -> Array:
    reduced: Array = count.astype(UNSIGNED[a.itemsize]) & (_width(a) - 1)
    return reduced


def _limit(like: Array, lowest: Array) -> Array:
    """The type's least value where `lowest`, else its greatest."""
    info = np.iinfo(like.dtype)
    limit: Array = np.where(lowest, like.dtype.type(info.min), like.dtype.type(info.max))
    return limit


def divide(a: Array, b: Array) -> Array:
    if not _is_signed(a):
        return a // b if b.all() else np.where(b == 0, ~b, a // b)
    quotient = (bits_of(np.abs(a)) // bits_of(np.abs(b))).view(a.dtype)
    return np.where((a ^ b) < 0, -quotient, quotient)


def remainder(a: Array, b: Array) -> Array:
    rest: Array = a - divide(a, b) * b
    return rest if b.all() else np.where(b == 0, b, rest)


def shift_left(a: Array, count: Array) -> Array:
    return (bits_of(a) << _count(a, count)).view(a.dtype)


def shift_right(a: Array, count: Array) -> Array:
    return a >> _count(a, count).view(a.dtype)


def rotate_left(a: Array, count: Array) -> Array:
    left = _count(a, count)
    return (bits_of(a) << left | bits_of(a) >> _count(a, -left)).view(a.dtype)


def rotate_right(a: Array, count: Array) -> Array:
    return rotate_left(a, -_count(a, count))


def multiply_high(a: Array, b: Array) -> Array:
    half = _width(a) // 2
    mask = (1 << half) - 1
    a_high, a_low = bits_of(a) >> half, bits_of(a) & mask
    b_high, b_low = bits_of(b) >> half, bits_of(b) & mask
    middle = a_high * b_low + (a_low * b_low >> half)
    other_middle = a_low * b_high + (middle & mask)
    high: Array = (a_high * b_high + (middle >> half) + (other_middle >> half)).view(a.dtype)
    if _is_signed(a):
        high = high - b * (a < 0) - a * (b < 0)
    return high


def distance(a: Array, b: Array) -> Array:
    return bits_of(np.maximum(a, b) - np.minimum(a, b))


def add_saturating(a: Array, b: Array) -> Array:
    total = a + b
    return np.where((total < a) != (b < 0), _limit(a, b < 0), total)


def subtract_saturating(a: Array, b: Array) -> Array:
    difference = a - b
    return np.where((difference > a) != (b < 0), _limit(a, b > 0), difference)


def multiply_saturating(a: Array, b: Array) -> Array:
    low = a * b
    extension = low >> (_width(a) - 1) if _is_signed(a) else 0
    return np.where(multiply_high(a, b) == extension, low, _limit(a, (a ^ b) < 0))


def count_ones(a: Array) -> Array:
    ones: Array = np.bitwise_count(bits_of(a))
    return ones.astype(a.dtype)


def leading_zeros(a: Array) -> Array:
    smeared = bits_of(a)
    for level in range(_width(a).bit_length() - 1):
        smeared = smeared | smeared >> (1 << level)
    return count_ones(~smeared).view(a.dtype)


def trailing_zeros(a: Array) -> Array:
    return count_ones(~a & (a - 1))


def reverse_bits(a: Array) -> Array:
    return _REVERSED_BYTES[np.ascontiguousarray(a).view(np.uint8)].view(a.dtype).byteswap()


def add_with_carry(a: Array, b: Array, carry: Array) -> tuple[Array, Array]:
    partial = bits_of(a + b)
    total = partial + carry
    return total.view(a.dtype), (partial < bits_of(a)) | (total < partial)


def subtract_with_borrow(a: Array, b: Array, borrow: Array) -> tuple[Array, Array]:
    partial = bits_of(a - b)
    return (partial - borrow).view(a.dtype), (bits_of(a) < bits_of(b)) | (partial < borrow)
