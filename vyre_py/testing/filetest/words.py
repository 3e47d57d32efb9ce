"""How a file test spells values."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from vyre_py.errors import ParseError, Span
from vyre_py.ir.numbers import format_number, from_bits, round_to, to_bits
from vyre_py.ir.types import ValueType

ANY = "_"


def _word_bits(type: ValueType, word: str) -> int | None:
    if word == ANY:
        return None
    if word.startswith("0x"):
        if int(word, 16) >> type.bits:
            raise ValueError(word)
        return int(word, 16)
    if type.is_float:
        return to_bits(type, round_to(type, float(word)))
    value = ["false", "true"].index(word) if word.isalpha() else int(word)
    if not type.min <= value <= type.max:
        raise ValueError(word)
    return to_bits(type, value)


def read_bits(type: ValueType, words: Iterable[str], span: Span) -> list[int | None]:
    bits: list[int | None] = []
    for word in words:
        value, _, count = word.partition("*")
        first, counts, end = value.partition("..")
        try:
            run = map(str, range(int(first), int(end))) if counts else [value]
            bits += [_word_bits(type, each) for each in run] * int(count or 1)
        except ValueError:
            fix = "write a decimal value that fits, or its bits in hex"
            raise ParseError(f"`{word[:40]}` in this launch is not a value of {type}", fix, span) from None
    return bits


def is_nan(type: ValueType, bits: int) -> bool:
    return bool(np.isnan(from_bits(type, bits))) if type.is_float else False


def spell(type: ValueType, bits: int) -> str:
    return format_number(type, from_bits(type, bits))


def spell_values(type: ValueType, values: Any) -> list[str]:
    """The words for a scalar or an array, which read back as the same bits."""
    bits = np.ascontiguousarray(values, type.dtype).reshape(-1).view(f"u{type.size}").tolist()
    runs = [(value, len(list(run))) for value, run in itertools.groupby(bits)]
    return [
        (hex(value) if is_nan(type, value) else spell(type, value)) + (f"*{count}" if count > 1 else "")
        for value, count in runs
    ]
