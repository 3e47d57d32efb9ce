"""Workarounds that hide a value from ptxas, behind a copy that it does not see through."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from vyre_py.ptx.body import Body, Edits
from vyre_py.ptx.syntax import Statement, integer, is_register, words

_LEAST_FLOAT = "0f00000001"


def _hide(register: str, type: str) -> str:
    """An instruction or two that leave the register as it is."""
    if type.endswith("16"):
        steps = f"cvt.u32.u16 %word, {register}; {_hide('%word', 'b32')} cvt.u16.u32 {register}, %word;"
        return f"{{ .reg .b32 %word; {steps} }}"
    if type.endswith("64"):
        halves = "{%word, %top}"
        steps = f"mov.b64 {halves}, {register}; {_hide('%word', 'b32')} mov.b64 {register}, {halves};"
        return f"{{ .reg .b32 %word, %top; {steps} }}"
    # `lop3` would hide it too, but crashes ptxas if a branch tests the result for 0.
    return f"prmt.b32 {register}, {register}, 0, 0x3210;"


def _with_result_hidden(instruction: Statement) -> str:
    return f"{instruction.text} {_hide(instruction.operands[0], instruction.type)}"


def hide_extremes(body: Body) -> Edits:
    """For sm_90 and sm_100, ptxas fuses `max(max(a, -b), c)` into one instruction, and drops the minus.

    It finds negations and maxima of its own too, so every result is hidden.
    """
    for index, extreme in body.find("min.s32", "max.s32"):
        if is_register(extreme.operands[2]):
            yield index, _with_result_hidden(extreme)


def hide_stale_choices(body: Body) -> Edits:
    """ptxas may make a choice of two constants only where it is used, after its predicate has changed."""
    choices = [(index, choice) for index, choice in body.find("selp") if _is_choice_of_constants(choice)]
    if not choices:
        return
    writes = Counter(result for each in body.statements for result in words(each.rest.partition(",")[0]))
    for index, choice in choices:
        if writes[choice.operands[3]] > 1:
            yield index, _with_result_hidden(choice)


def hide_least_floats(body: Body) -> Edits:
    """ptxas converts a float whose bits it knows to be 0 or 1 as if it were that integer."""
    conversions = [(index, each) for index, each in body.find("cvt") if each.type in ("f16", "f32")]
    bits = _reached_from(_may_be_one_bit, body) if conversions else set()
    for index, conversion in conversions:
        _, source, *packed = conversion.operands
        if source in bits and not packed:
            yield index, f"{_hide(source, conversion.type)} {conversion.text}"


def hide_lone_high_halves(body: Body) -> Edits:
    """ptxas misplaces the 16-bit quarters of a 64-bit value if the lowest is missing."""
    halves = {each.operands[0] for _, each in body.find("cvt.u32.u16")}
    widened = {each.operands[1] for _, each in body.find("cvt.u64.u32")} if halves else set()
    for index, shift in body.find("shl.b32") if widened else ():
        result, value, count = shift.operands
        if count == "16" and value in halves and result in widened:
            yield index, _with_result_hidden(shift)


def hide_joined_choices(body: Body) -> Edits:
    """ptxas turns a test of `(p ? 4 : 0) | (q ? 2 : 0)` into logic on predicates, and loses its negations."""
    joins = body.find("or.b16", "or.b32", "or.b64")
    if joins and any(_is_choice_of_constants(each) for _, each in body.find("selp", "addc")):
        choices = _reached_from(_is_choice_of_constants, body)
        for index, join in joins:
            if choices.issuperset(join.operands[1:]):
                yield index, _with_result_hidden(join)


def _may_be_one_bit(instruction: Statement) -> bool:
    has_one = any(word == _LEAST_FLOAT or integer(word) == 1 for word in words(instruction.rest))
    return instruction.name == "addc" or (has_one and instruction.name != "shl")


def _is_choice_of_constants(instruction: Statement) -> bool:
    return instruction.name in ("selp", "addc") and not any(map(is_register, instruction.operands[1:3]))


def _moves_bits(instruction: Statement) -> bool:
    """Of `cvt`, only the plain forms between integers do."""
    modifiers = instruction.opcode.split(".")[1:]
    if instruction.name == "cvt":
        return len(modifiers) == 2 and all(modifier[0] in "su" for modifier in modifiers)
    return instruction.type != "pred"


def _reached_from(is_source: Callable[[Statement], bool], body: Body) -> set[str]:
    """The registers that the results of such instructions can reach, through moves and bit operations."""
    readers, pending = defaultdict(list), []
    for _, instruction in body.find("selp", "mov", "and", "or", "xor", "shl", "addc.u32", "cvt"):
        if _moves_bits(instruction) and is_register(instruction.rest.lstrip()):
            result, *sources = words(instruction.rest)
            if is_source(instruction):
                pending.append(result)
            for source in sources:
                readers[source].append(result)
    found = set()
    while pending:
        if (register := pending.pop()) not in found:
            found.add(register)
            pending += readers[register]
    return found
