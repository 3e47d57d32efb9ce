"""From a `Program` to PTX."""

from __future__ import annotations

from vyre_py.emit.nvptx.backend import llvm_to_ptx
from vyre_py.emit.nvptx.pipeline import write_module
from vyre_py.emit.nvptx.writer import GpuModule
from vyre_py.gate import check
from vyre_py.gate.descriptor import KernelDescriptor
from vyre_py.ir.config import DispatchConfig
from vyre_py.ir.limits import LARGE_KERNEL_BRANCHES, LARGE_KERNEL_OPERATIONS, deep_recursion
from vyre_py.ir.nodes import Program
from vyre_py.mir.passes.dead_code import remove_dead_code
from vyre_py.mir.pipeline import common_passes, run_passes
from vyre_py.mir.printer import print_function
from vyre_py.mir.translate import translate
from vyre_py.ptx.lines import only_line_tables
from vyre_py.stages import logger, stage, without_collection

DEFAULT_SM = 80
DEFAULT_SUBGROUP_SIZE = 32


def program_to_ptx(program: Program, config: DispatchConfig | None = None) -> str:
    """PTX for sm_80 and subgroups of 32, with one entry for each kernel."""
    return program_to_ptx_for_sm(program, config, DEFAULT_SM)


def program_to_ptx_for_sm(
    program: Program, config: DispatchConfig | None = None, sm: int | str = DEFAULT_SM
) -> str:
    """PTX for the target 90, "sm_90" or "sm_90a", and subgroups of 32."""
    return program_to_ptx_for_sm_and_subgroup(program, config, sm, DEFAULT_SUBGROUP_SIZE)


def program_to_ptx_for_sm_and_subgroup(
    program: Program,
    config: DispatchConfig | None = None,
    sm: int | str = DEFAULT_SM,
    subgroup_size: int = DEFAULT_SUBGROUP_SIZE,
) -> str:
    """PTX for a target and a subgroup width. The same input gives the same bytes in any process."""
    return descriptor_to_ptx(check(program, config, sm, subgroup_size))


def program_to_mir(program: Program, config: DispatchConfig | None, sm: int | str, subgroup_size: int) -> str:
    """The middle IR as a target gets it."""
    descriptor, texts = check(program, config, sm, subgroup_size), []
    with deep_recursion():
        for kernel in descriptor.kernels.values():
            passes = {**common_passes(kernel, is_gpu=True, keep_chains=True), "dead code": remove_dead_code}
            function = translate(kernel, traps=descriptor.config.bounds == "trap")
            texts.append(print_function(run_passes(function, passes)))
    return "\n".join(texts)


def program_to_llvm(
    program: Program, config: DispatchConfig | None, sm: int | str, subgroup_size: int
) -> str:
    """The LLVM IR as it is written, before any pass."""
    return _write_llvm(check(program, config, sm, subgroup_size)).text()


def descriptor_to_ptx(descriptor: KernelDescriptor, is_chunk: bool = False) -> str:
    if not is_chunk:  # The advice is to cut it.
        _warn_of_large_kernels(descriptor)
    with without_collection():
        written = _write_llvm(descriptor)
        _warn_of_many_branches(written)
        ptx = llvm_to_ptx(written)
    if descriptor.config.lineinfo:
        ptx = only_line_tables(ptx)
    return "".join(kernel.signature.comment() + "\n" for kernel in descriptor.kernels.values()) + ptx


def _write_llvm(descriptor: KernelDescriptor) -> GpuModule:
    with stage("emit") as sizes, deep_recursion():
        module = write_module(descriptor)
        sizes["kernels"] = len(descriptor.kernels)
    return module


def _warn_of_many_branches(written: GpuModule) -> None:
    for name, branches in written.branches.items():
        if branches > LARGE_KERNEL_BRANCHES:
            logger.warning(
                "`%s` has %d branches and bounds checks: it may be slow to compile. "
                "Unroll less, or cut it into several kernels.",
                name,
                branches,
            )


def _warn_of_large_kernels(descriptor: KernelDescriptor) -> None:
    for name, kernel in descriptor.kernels.items():
        if kernel.operations > LARGE_KERNEL_OPERATIONS:
            logger.warning(
                "`%s` has %d operations: it may take minutes to compile, and spill registers. "
                "Cut it into several kernels with `vyre-ptx tune` or vy.tune_chunks.",
                name,
                kernel.operations,
            )
