"""`grid_barrier()`: one thread of each workgroup adds to a counter, and waits for its top bit to flip.

The arrivals at one barrier add up to 2^31, so the counter needs no reset.
"""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.emit.nvptx.instructions import asm
from vyre_py.emit.nvptx.reports import status_field, stop_after_any_fault
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.ir import status
from vyre_py.ir.types import U32, U64
from vyre_py.mir.nodes import Value, constant
from vyre_py.mir.passes.ids import read_id

_FLIP = 1 << 31
_WORKSPACE_COUNTER = 4


def _counter(b: GpuRewriter) -> Value:
    """The driver gives each cooperative launch a workspace, which CUDA's `grid.sync()` finds the same way.

    A trap would leave that half counted for a later launch, so a kernel that can trap uses its status record.
    """
    if b.can_trap:
        return status_field(b, status.GRID_BARRIER)
    high, low = (b.convert(asm(b, f"mov.u32 $0, %envreg{k};", types=[U32])[0], U64) for k in (1, 2))
    return b.op("add", b.op("or", b.op("shl", high, 32), low), _WORKSPACE_COUNTER)


def grid_barrier(b: GpuRewriter) -> Sequence[Value]:
    b.emit("barrier", data="workgroup")
    with b.when(b.op("eq", read_id(b, b.signature, "thread_index"), 0)):
        workgroups, place = constant(U32, 1), constant(U32, 0)
        for axis in range(3):
            workgroups = b.op("mul", workgroups, read_id(b, b.signature, "num_workgroups", axis))
            place = b.op("or", place, read_id(b, b.signature, "workgroup_id", axis))
        rest = b.op("sub", constant(U32, _FLIP + 1), workgroups)
        counter, share = _counter(b), b.select(b.op("eq", place, 0), rest, constant(U32, 1))
        (before,) = asm(b, "atom.release.gpu.global.add.u32 $0, [$1], $2;", counter, share, types=[U32])
        with b.block() as done, b.loop():
            stop_after_any_fault(b)
            (now,) = asm(b, "ld.acquire.gpu.global.u32 $0, [$1];", counter, types=[U32])
            b.exit_unless(b.op("lt", b.op("xor", before, now), _FLIP), done)
            b.next()
    return b.emit("barrier", data="workgroup")
