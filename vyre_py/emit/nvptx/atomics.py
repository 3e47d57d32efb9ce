"""Atomics and fences. They are inline PTX, because LLVM's `atomicrmw` loses its ordering on this target."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.emit.nvptx.arithmetic import ptx_type
from vyre_py.emit.nvptx.instructions import asm
from vyre_py.emit.nvptx.memory import pointer
from vyre_py.emit.nvptx.reports import stop_after_any_fault
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.ir.types import BF16
from vyre_py.mir.bits import bits_of, from_bits
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.rewriter import Rules

INSTRUCTIONS = {
    "atomic_add": "add",
    "atomic_sub": "add",
    "atomic_min": "min",
    "atomic_max": "max",
    "atomic_and": "and",
    "atomic_or": "or",
    "atomic_xor": "xor",
    "atomic_exchange": "exch",
    "atomic_cas": "cas",
    "atomic_load": "ld",
    "atomic_store": "st",
}
_AFTER_SEQ_CST_FENCE = {"ld": "acquire", "st": "release"}


def _fence(b: GpuRewriter, order: str) -> Sequence[Value]:
    return asm(b, f"fence.{'sc' if order == 'seq_cst' else 'acq_rel'}.gpu;") if order != "relaxed" else ()


def _atomic(b: GpuRewriter, atomic: Instruction) -> Sequence[Value]:
    (offset, guard, *args), (storage, node) = atomic.args, atomic.data
    type, instruction, order = node.type, INSTRUCTIONS[node.op.name], node.order
    if b.loop_depth:
        stop_after_any_fault(b)
    with b.block([type]) as done:
        b.exit_unless(guard, done, [constant(type, 0)])
        if order == "seq_cst":
            _fence(b, order)
            order = _AFTER_SEQ_CST_FENCE.get(instruction, "acq_rel")
        element = pointer(b, storage, offset)
        # Only its own workgroup can see shared memory, and the order carries on to the device from there.
        scope = "cta.shared" if storage.space == "shared" else "gpu.global"
        if instruction == "st":
            asm(b, f"st.{order}.{scope}.b{type.bits} [$0], $1;", element, *args)
        elif instruction == "ld":
            b.exit(done, asm(b, f"ld.{order}.{scope}.b{type.bits} $0, [$1];", element, types=[type]))
        elif type.is_float and (instruction != "add" or (type is BF16 and not b.target.has_bf16_atomic_add)):
            b.exit(done, _by_swapping(b, instruction, order, scope, element, args[0]))
        else:
            operands = [b.op("neg", args[0])] if node.op.name == "atomic_sub" else args
            b.exit(done, _update(b, instruction, order, scope, element, operands))
    return done.results[: len(atomic.results)]


def _update(
    b: GpuRewriter, instruction: str, order: str, scope: str, element: Value, args: list[Value]
) -> Sequence[Value]:
    type = args[0].type
    if instruction == "add":
        suffix = f"{'noftz.' * (type.bits == 16)}{type}" if type.is_float else type.unsigned.name
    else:
        suffix = ptx_type(type) if instruction in ("min", "max") else f"b{type.bits}"
    text = f"atom.{order}.{scope}.{instruction}.{suffix} $0, [$1], $2{', $3' * (len(args) - 1)};"
    return asm(b, text, element, *args, types=[type])


def _by_swapping(
    b: GpuRewriter, name: str, order: str, scope: str, element: Value, value: Value
) -> list[Value]:
    """An update of a float that the target has no instruction for: swaps until nothing came between."""
    type = value.type
    first = asm(b, f"ld.relaxed.{scope}.b{type.bits} $0, [$1];", element, types=[type])
    with b.block([type]) as done, b.loop(first) as (seen,):
        expected, wanted = bits_of(b, seen), bits_of(b, b.op(name, seen, value))
        (found,) = _update(b, "cas", order, scope, element, [expected, wanted])
        b.exit_unless(b.op("ne", found, expected), done, [seen])
        b.next([from_bits(b, found, type)])
    return done.results


RULES: Rules = {"atomic": _atomic, "fence": lambda b, fence: _fence(b, fence.data)}
