"""The pass that replaces ids, accesses, collectives, traps and arithmetic with this target's instructions.

It checks bounds in the same walk: most of a kernel is made there, and each copy of that would cost as much.
"""

from __future__ import annotations

from vyre_py.emit.nvptx import atomics, carries, clusters, collectives, hopper, matrices, memory, reports
from vyre_py.emit.nvptx.arithmetic import arithmetic_rules
from vyre_py.emit.nvptx.instructions import Llvm, asm
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.gate.targets import Target
from vyre_py.ir.intrinsics import WARPGROUP
from vyre_py.ir.types import U32, U64
from vyre_py.mir.nodes import Function, Instruction, Value, constant, walk
from vyre_py.mir.passes.bounds import BOUNDS
from vyre_py.mir.passes.ids import IDS, read_id
from vyre_py.mir.rewriter import Rules

_REGISTERS = {"local_id": "tid", "workgroup_id": "ctaid", "num_workgroups": "nctaid"}


def _id(b: GpuRewriter, instruction: Instruction) -> Value:
    (name, axis), (low, high, _) = instruction.data, instruction.result.facts
    if name == "warpgroup_id":
        return b.warpgroup or b.op("div", read_id(b, b.signature, "thread_index"), WARPGROUP)
    if name == "thread_index":
        index = constant(U32, 0)
        for axis in (2, 1, 0):
            outer = b.op("mul", index, b.signature.workgroup[axis])
            index = b.op("add", outer, read_id(b, b.signature, "local_id", axis))
        return index
    register = f"@llvm.nvvm.read.ptx.sreg.{_REGISTERS[name]}.{'xyz'[axis]}"
    call = Llvm(f"call range(i32 {low}, {high + 1}) i32 {register}()")
    return b.emit("target_value", (), (U32,), call, instruction.result.facts)[0]


RULES: Rules = {
    "id": _id,
    **memory.RULES,
    **atomics.RULES,
    **collectives.RULES,
    **reports.RULES,
    **matrices.RULES,
    **hopper.RULES,
    **clusters.RULES,
}


def lower_callee(function: Function, target: Target) -> Function:
    """For a function that was not inlined, which only computes."""
    return carries.Chainer(carries.RULES, *arithmetic_rules(target)).rewrite(function)


def lower(function: Function, kernel: CheckedKernel, target: Target) -> Function:
    b = GpuRewriter(kernel, target, BOUNDS, IDS, RULES, carries.RULES, *arithmetic_rules(target))
    b.span = kernel.function.span
    parameters = [b.new_value(old.type, old.facts) for old in function.parameters]
    if kernel.signature.tensor_maps or kernel.signature.cluster > 1:
        b.plainly_accessed = clusters.plain_accesses(function)
        b.has_cluster_scope = clusters.needs_cluster_scope(b, function)
    hopper.start_kernel(b)
    if "mma_async" in kernel.intrinsics:
        products = [each.data.places for each in walk(function.body) if each.op == "mma_async"]
        b.accumulators = {sums.storage for sums, _, _ in products}
        b.factor_arrays = {left.storage for _, left, _ in products if left.storage.space == "private"}
    if "mma_async" in kernel.intrinsics and kernel.signature.threads > WARPGROUP:
        # From the shuffle the assembler learns that it is uniform.
        own = b.op("div", read_id(b, b.signature, "thread_index"), WARPGROUP)
        b.warpgroup = b.assume(asm(b, "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", own, types=[U32])[0], own.facts)
    with b.block() as b.end:
        with b.block([U32, U64, U64]) as b.fault:
            b.copy_function(function, parameters)
            b.span = kernel.function.span
            b.exit(b.end)
        if b.is_reachable:
            reports.record_fault(b, *b.fault.results)
    hopper.end_kernel(b, function)
    return b.finish(function.name, parameters, ())
