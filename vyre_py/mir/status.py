"""What a trap and a print put into the status record (see `ir.status`)."""

from __future__ import annotations

from vyre_py.ir.types import U32, U64
from vyre_py.mir.bits import bits_of, regroup
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.passes.bounds import KernelRewriter
from vyre_py.mir.views import ZERO, operands_of


def fault_details(check: Instruction) -> list[Value]:
    """The number of an `assert`'s site, the index and the extent."""
    return [constant(U32, check.data + 1), *(check.args[1:] or (ZERO, ZERO))]


def printed_words(b: KernelRewriter, instruction: Instruction) -> list[Value]:
    words = [constant(U64, b.kernel.sites[instruction.data.node, 0] + 1)]
    for type, parts in zip(instruction.data.layout, operands_of(instruction), strict=True):
        words += [b.convert(bits_of(b, lane), U64) for lane in regroup(b, parts, type.element)]
    return words
