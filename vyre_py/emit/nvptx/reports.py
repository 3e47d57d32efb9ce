"""Traps and prints, through the status record.

A trap records itself and ends its thread; PTX's own `trap` would ruin the CUDA context.
"""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.emit.nvptx.instructions import Llvm, Load, Parameter, Store, asm
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.ir import status
from vyre_py.ir.types import U32, U64
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.passes.ids import builtin
from vyre_py.mir.rewriter import Rules
from vyre_py.mir.status import fault_details, printed_words

STATUS = Parameter("ptr addrspace(1)", "%status")
_WORD = 8


def status_field(b: GpuRewriter, offset: Value | int) -> Value:
    (record,) = b.emit("target_value", (), (U64,), STATUS)
    args = record, offset if isinstance(offset, Value) else constant(U64, offset)
    return b.emit("target_value", args, (U64,), Llvm("getelementptr i8, {0}, {1}", STATUS.type))[0]


def _store(b: GpuRewriter, offset: Value | int, word: Value) -> None:
    b.emit("target_effect", (status_field(b, offset), word), data=Store)


def _assert(b: GpuRewriter, check: Instruction) -> Sequence[Value]:
    b.exit_unless(check.args[0], b.fault, fault_details(check))
    return ()


def stop_after_any_fault(b: GpuRewriter) -> None:
    """For a thread that may be waiting on an atomic which a trapped thread will never write."""
    if b.can_trap:
        (fault,) = asm(b, "ld.relaxed.gpu.global.u32 $0, [$1];", status_field(b, status.FAULT), types=[U32])
        b.exit_unless(b.op("eq", fault, 0), b.end)


def record_fault(b: GpuRewriter, site: Value, index: Value, extent: Value) -> None:
    """Only the first thread to get here is recorded."""
    claim = "atom.relaxed.gpu.global.cas.b32 $0, [$1], 0, $2;"
    (earlier,) = asm(b, claim, status_field(b, status.FAULT), site, types=[U32])
    b.exit_unless(b.op("eq", earlier, 0), b.end)
    for axis in range(3):
        _store(b, status.THREAD + _WORD * axis, builtin(b, b.signature, "global_id", axis))
    _store(b, status.INDEX, index)
    _store(b, status.EXTENT, extent)


def _print(b: GpuRewriter, instruction: Instruction) -> Sequence[Value]:
    words = printed_words(b, instruction)
    reserve = f"atom.relaxed.gpu.global.add.u64 $0, [$1], {len(words)};"
    (start,) = asm(b, reserve, status_field(b, status.PRINT_USED), types=[U64])
    (capacity,) = b.emit("target_read", (status_field(b, status.PRINT_CAPACITY),), (U64,), Load())
    with b.when(b.op("lt", start, capacity)):
        offset = b.op("add", b.op("mul", start, _WORD), status.HEADER_BYTES)
        _store(b, offset, constant(U64, 0))
        with b.when(b.op("le", b.op("add", start, len(words)), capacity)):
            for position, word in enumerate(words):
                _store(b, b.op("add", offset, _WORD * position), word)
    return ()


RULES: Rules = {"assert": _assert, "print": _print}
