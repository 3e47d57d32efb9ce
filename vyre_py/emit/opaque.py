"""Workarounds that hide a value from ptxas, behind a copy that it does not see through."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable

_REGISTER = r"%r[sd]?\d+"
_SIGNED_EXTREME = re.compile(r"(?<=\s)(?:min|max)\.s32\s+(%\w+), [^,;]+, %\w+;")
_CHOICE_OF_CONSTANTS = re.compile(rf"\bselp\.\w+\s+({_REGISTER}), [^%,;]+, [^%,;]+, (%p\d+);")
_PREDICATE_WRITE = re.compile(r"\t\w[\w.]*\s+(%p\d+),")
_FROM_FLOAT = re.compile(rf"(?:(?<=\t)|(?<=; ))cvt\.[\w.]+\.f(?:16|32)\s+%\w+, ({_REGISTER});")
_OR = re.compile(rf"\tor\.b\d+\s+({_REGISTER}), ({_REGISTER}), ({_REGISTER});")
_BIT_OPERATION = re.compile(
    r"\b((?:selp|mov|and|or|xor|shl)\.\w+|addc\.u32|cvt\.[su]\d+\.[su]\d+)\s+(%\w+), ([^;]+);"
)
_ONE = re.compile(r"1|0[xf]0*1")


def _hide(register: str) -> str:
    """An instruction or two that leave the register as it is."""
    if register.startswith("%rs"):
        steps = f"cvt.u32.u16 %word, {register}; {_hide('%word')} cvt.u16.u32 {register}, %word;"
        return f"{{ .reg .b32 %word; {steps} }}"
    if register.startswith("%rd"):
        steps = f"mov.b64 {{%word, %top}}, {register}; {_hide('%word')} mov.b64 {register}, {{%word, %top}};"
        return f"{{ .reg .b32 %word, %top; {steps} }}"
    # `lop3` would hide it too, but crashes ptxas if a branch tests the result for 0.
    return f"prmt.b32 {register}, {register}, 0, 0x3210;"


def with_extremes_hidden(ptx: str) -> str:
    """For sm_90 and sm_100, ptxas fuses `max(max(a, -b), c)` into one instruction, and drops the minus.

    It finds negations and maxima of its own too, so every result is hidden.
    """
    return _SIGNED_EXTREME.sub(lambda match: f"{match[0]} {_hide(match[1])}", ptx)


def with_stale_choices_hidden(kernel: str) -> str:
    """ptxas may make a choice of two constants only where it is used, after its predicate has changed."""
    if "selp" not in kernel:
        return kernel
    writes = Counter(_PREDICATE_WRITE.findall(kernel))
    return _CHOICE_OF_CONSTANTS.sub(
        lambda match: f"{match[0]} {_hide(match[1])}" if writes[match[2]] > 1 else match[0], kernel
    )


def with_least_floats_hidden(kernel: str) -> str:
    """ptxas converts a float whose bits it knows to be 0 or 1 as if it were that integer."""
    if not _FROM_FLOAT.search(kernel):
        return kernel
    bits = _reached_from(_may_be_one_bit, kernel)
    return _FROM_FLOAT.sub(
        lambda match: f"{_hide(match[1])} {match[0]}" if match[1] in bits else match[0], kernel
    )


def with_joined_choices_hidden(kernel: str) -> str:
    """ptxas turns a test of `(p ? 4 : 0) | (q ? 2 : 0)` into logic on predicates, and loses its negations."""
    if not _OR.search(kernel):
        return kernel
    choices = _reached_from(_is_choice_of_constants, kernel)
    return _OR.sub(
        lambda match: f"{match[0]} {_hide(match[1])}" if {match[2], match[3]} <= choices else match[0], kernel
    )


def _may_be_one_bit(opcode: str, operands: list[str]) -> bool:
    return opcode == "addc.u32" or (not opcode.startswith("shl") and any(map(_ONE.fullmatch, operands)))


def _is_choice_of_constants(opcode: str, operands: list[str]) -> bool:
    return opcode.startswith(("selp", "addc")) and not any(text.startswith("%") for text in operands[:2])


def _reached_from(is_source: Callable[[str, list[str]], bool], kernel: str) -> set[str]:
    """The registers that the results of such instructions can reach, through moves and bit operations."""
    readers, pending = defaultdict(list), []
    for opcode, result, text in _BIT_OPERATION.findall(kernel):
        operands = re.findall(r"[%\w-]+", text)
        if is_source(opcode, operands):
            pending.append(result)
        for operand in operands:
            readers[operand].append(result)
    found = set()
    while pending:
        if (register := pending.pop()) not in found and not register.startswith("%p"):
            found.add(register)
            pending += readers[register]
    return found
