"""Exact conversions between Python numbers and the values and bits of scalar types."""

from __future__ import annotations

import math
import struct
from fractions import Fraction

from vyre_py.ir.types import BF16, F64, ValueType

Number = bool | int | float

_STRUCT_CODES = {"f16": "<e", "bf16": "<f", "f32": "<f", "f64": "<d"}


def round_to(type: ValueType, value: Number | Fraction) -> float:
    """`value` rounded once, to nearest even, to a float type."""
    if isinstance(value, float) and (type is F64 or value == 0 or not math.isfinite(value)):
        return value
    numerator, denominator = value.as_integer_ratio()
    sign, numerator = (-1.0 if numerator < 0 else 1.0), abs(numerator)
    exponent = numerator.bit_length() - denominator.bit_length()
    if numerator << max(0, -exponent) < denominator << max(0, exponent):
        exponent -= 1
    if exponent > type.max_exponent:
        return sign * math.inf
    quantum = max(exponent, 1 - type.max_exponent) - type.precision + 1
    divisor = denominator << max(0, quantum)
    steps, rest = divmod(numerator << max(0, -quantum), divisor)
    steps += 2 * rest + (steps & 1) > divisor
    if steps.bit_length() + quantum > type.max_exponent + 1:
        return sign * math.inf
    return sign * math.ldexp(steps, quantum)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def wrap(type: ValueType, value: int) -> int:
    """The low bits of `value`, read as an integer type."""
    return (value - type.min) % (1 << type.bits) + type.min


def to_bits(type: ValueType, value: Number) -> int:
    """The unsigned bit pattern of a value that the scalar `type` holds exactly."""
    if not type.is_float:
        return int(value) % (1 << type.bits)
    bits = int.from_bytes(struct.pack(_STRUCT_CODES[type.name], value), "little")
    return bits >> 16 if type is BF16 else bits


def from_bits(type: ValueType, bits: int) -> Number:
    """The value of the scalar `type` that the low bits of `bits` spell."""
    bits %= 1 << type.bits
    if not type.is_float:
        return wrap(type, bits) if type.is_integer else bits != 0
    code = _STRUCT_CODES[type.name]
    raw = (bits << 16 if type is BF16 else bits).to_bytes(struct.calcsize(code), "little")
    return float(struct.unpack(code, raw)[0])


def format_number(type: ValueType, value: Number) -> str:
    """The shortest text that reads back as the same value of `type`."""
    if not type.is_float:
        return str(int(value)) if type.is_integer else str(bool(value)).lower()
    shortened = (float(f"{value:.{digits}g}") for digits in range(1, 18))
    return repr(next((short for short in shortened if round_to(type, short) == value), float(value)))
