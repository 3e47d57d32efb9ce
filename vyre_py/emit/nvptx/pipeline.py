"""The passes from a checked kernel to what this target's writer takes."""

from __future__ import annotations

from functools import partial

from vyre_py.emit.nvptx.carries import join_steps
from vyre_py.emit.nvptx.lines import LineTable
from vyre_py.emit.nvptx.lowering import lower, lower_callee
from vyre_py.emit.nvptx.writer import GpuModule, KernelWriter
from vyre_py.gate.descriptor import CheckedKernel, KernelDescriptor
from vyre_py.mir.nodes import Function, callees, walk
from vyre_py.mir.passes.dead_code import remove_dead_code
from vyre_py.mir.pipeline import Pass, common_passes, run_passes
from vyre_py.mir.translate import translate


def kernel_passes(kernel: CheckedKernel, descriptor: KernelDescriptor) -> dict[str, Pass]:
    # A function that is lowered once has one position for all its calls.
    common = common_passes(kernel, is_gpu=True, keep_chains=not descriptor.config.lineinfo)
    del common["bounds"]  # `lower` has its rules.
    for_callees: dict[str, Pass] = {
        "nvptx": partial(lower_callee, target=descriptor.target),
        "dead code": remove_dead_code,
        "join steps": join_steps,
    }
    return {
        **common,
        "nvptx": partial(lower, kernel=kernel, target=descriptor.target),
        "dead code": remove_dead_code,
        "callees": partial(_on_callees, for_callees),
    }


def _on_callees(passes: dict[str, Pass], function: Function) -> Function:
    """Lowers, in place, the functions that were not inlined."""
    lowered = {callee: run_passes(callee, passes) for callee in callees(function)}
    for call in walk(function.body) if lowered else ():
        if call.op == "call":
            call.data = call.data._replace(function=lowered[call.data.function])
    return function


def write_module(descriptor: KernelDescriptor) -> GpuModule:
    module = GpuModule(descriptor.target)
    if descriptor.config.lineinfo:
        module.lines = LineTable(module, next(iter(descriptor.kernels.values())).function.span)
    for kernel in descriptor.kernels.values():
        function = translate(kernel, traps=descriptor.config.bounds == "trap")
        KernelWriter(module, kernel).write_kernel(run_passes(function, kernel_passes(kernel, descriptor)))
    return module
