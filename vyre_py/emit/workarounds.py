"""Rewrites of LLVM's PTX that keep it clear of bugs in ptxas."""

from __future__ import annotations

import re

from vyre_py.emit import opaque
from vyre_py.emit.huge_steps import with_huge_steps_rolled

_HALF_WORD = re.compile(r"^\t(neg|abs|sub)\.s16\s+(%\w+), (?:([^,;]+), )?([^,;]+);", re.MULTILINE)
_MAGNITUDE = re.compile(r"^\tabs\.s(32|64)\s+(%\w+), ([^,;]+);", re.MULTILINE)
_HALF_WORD_EXTREME = re.compile(r"^\t(min|max)\.([su])16\s+(%\w+), ([^,;]+), ([^,;]+);", re.MULTILINE)
_STORE = re.compile(r"^\t(st\.[\w.:]*[bsu](8|16|32)\s+\[[^\]]+\]), ((%r[sd]?)\d+);", re.MULTILINE)
_FLOAT_RESULT = re.compile(r"f(?:16|32|64)\s+(%r[sd]?\d+),")
_REGISTER_BITS = {"%rs": 16, "%r": 32, "%rd": 64}
_CHAIN_STARTS = ("\tadd.cc.", "\tsub.cc.", "\tmad.lo.cc.", "\tmad.hi.cc.")
_STEPS_BETWEEN_FENCES = 400
_END_OF_KERNEL = "\n}\n"


def with_workarounds(ptx: str) -> str:
    # Each kernel numbers its registers anew.
    return _END_OF_KERNEL.join(map(_rewritten, ptx.split(_END_OF_KERNEL)))


def _rewritten(kernel: str) -> str:
    for rewrite in (
        opaque.with_least_floats_hidden,
        opaque.with_joined_choices_hidden,
        opaque.with_stale_choices_hidden,
        without_integer_abs,
        without_16_bit_negation,
        without_16_bit_extremes,
        opaque.with_extremes_hidden,  # after the two that write a `max`
        without_narrow_stores_of_floats,
        with_huge_steps_rolled,
        with_scheduling_fences,
    ):
        kernel = rewrite(kernel)
    return kernel


def without_16_bit_negation(ptx: str) -> str:
    """ptxas computes `neg.s16` and `abs.s16` in 32 bits and takes the result to fit 16: -32768 gives 32768.

    A difference from what it finds to be zero goes the same way. LLVM makes all three out of other
    operations too, so they can only be removed here.
    """
    return _HALF_WORD.sub(_replacement, ptx)


def _replacement(match: re.Match[str]) -> str:
    name, result, minuend, value = match.groups()
    if name == "abs":
        steps = (
            f".reg .b32 %wide; cvt.s32.s16 %wide, {value}; abs.s32 %wide, %wide; cvt.u16.u32 {result}, %wide;"
        )
    else:
        difference = f"add.s16 %half, %half, {minuend}; " if minuend else ""
        steps = f".reg .b16 %half; not.b16 %half, {value}; {difference}add.s16 {result}, %half, 1;"
    return f"\t{{ {steps} }}"


def without_integer_abs(ptx: str) -> str:
    """ptxas takes the result of `abs` never to be negative, but that of the least integer is."""
    steps = r".reg .b\1 %negated; neg.s\1 %negated, \3; max.s\1 \2, \3, %negated;"
    return _MAGNITUDE.sub(rf"\t{{ {steps} }}", ptx)


def without_16_bit_extremes(ptx: str) -> str:
    """For sm_90, ptxas fuses a 16-bit `min` or `max` with a test for its constant, and gets it wrong."""
    return _HALF_WORD_EXTREME.sub(_extreme_in_a_word, ptx)


def _extreme_in_a_word(match: re.Match[str]) -> str:
    name, sign, result, a, b = match.groups()
    widen = f"cvt.{sign}32.{sign}16"
    steps = f"{widen} %left, {a}; {widen} %right, {b}; {name}.{sign}32 %left, %left, %right;"
    return f"\t{{ .reg .b32 %left, %right; {steps} cvt.u16.u32 {result}, %left; }}"


def without_narrow_stores_of_floats(ptx: str) -> str:
    """A store of a register's low bits converts it to an integer instead, if a float instruction wrote it."""
    floats = set(_FLOAT_RESULT.findall(ptx))

    def truncated_first(match: re.Match[str]) -> str:
        store, stored, register, kind = match.groups()
        held = _REGISTER_BITS[kind]
        if int(stored) >= held or register not in floats:
            return match[0]
        low = max(int(stored), 16)
        source = held if held > low else stored
        return f"\t{{ .reg .b{low} %low; cvt.u{low}.u{source} %low, {register}; {store}, %low; }}"

    return _STORE.sub(truncated_first, ptx)


def with_scheduling_fences(ptx: str) -> str:
    """Divides long runs of carry chains with `pmevent`: only a profiler sees it, but ptxas stops there.

    Left alone, ptxas starts more chains at once than it has predicates for their carries, takes every
    register, and then spills.
    """
    if ptx.count(".cc.") <= _STEPS_BETWEEN_FENCES:
        return ptx
    lines, steps = [], 0
    for line in ptx.split("\n"):
        if steps >= _STEPS_BETWEEN_FENCES and line.startswith(_CHAIN_STARTS):
            lines.append("\tpmevent 0;")
            steps = 0
        if ".cc." in line:
            steps += 1
        elif line.startswith(("$L__BB", "}")) or "bra \t" in line:
            steps = 0
        lines.append(line)
    return "\n".join(lines)
