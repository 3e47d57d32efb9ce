"""Runs LLVM: a short list of passes, and the NVPTX code generator."""

from __future__ import annotations

from contextlib import ExitStack
from functools import cache
from typing import Any

from vyre_py.emit.writer import ModuleWriter
from vyre_py.errors import CompilerBug
from vyre_py.forks import Lock, delaying_forks
from vyre_py.ir.limits import LARGE_KERNEL_BRANCHES, MOST_SIMPLIFIED_BRANCHES
from vyre_py.ptx.workarounds import with_workarounds
from vyre_py.stages import stage

# The emitter has inlined, unrolled and removed checks, and ptxas optimises again, so little is left to do.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg")
_PASSES_FOR_ROLLED_ARRAYS = ("loop_rotate", "loop_unroll", "instruction_combine", "simplify_cfg", *_PASSES)
"""Unrolls short loops, after which the arrays that they index can live in registers."""
_CODEGEN_LEVEL = 2
_UNKNOWN_TO_LLVM = {107: ("sm_103", (8, 8))}
"""The target, and its PTX version, whose code is given the header of a newer one."""

_lock = Lock()


@cache
def _target_machine(target: str, ptx_version: tuple[int, int], level: int) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = "+ptx{}{}".format(*ptx_version)
    nvptx = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return nvptx.create_target_machine(cpu=target, features=features, opt=level, codemodel="default")


@delaying_forks()
def llvm_to_ptx(written: ModuleWriter) -> str:
    import llvmlite.binding as llvm

    passes = _PASSES + _PASSES_FOR_ROLLED_ARRAYS * written.has_rolled_private_access
    # Several passes, the code generator's too, are quadratic in branches, so such kernels are left to ptxas.
    branches = max(written.branches.values())
    level = 0 if branches > LARGE_KERNEL_BRANCHES else _CODEGEN_LEVEL
    if branches > MOST_SIMPLIFIED_BRANCHES:
        passes = ("sroa",)
    wanted = written.target.name, written.ptx_version
    known = _UNKNOWN_TO_LLVM.get(written.target.sm, wanted)
    # A context of its own keeps one compilation from changing the names in the next.
    # The module must be freed before it.
    with _lock, llvm.create_context() as context, ExitStack() as owned:
        machine = _target_machine(*known, level)
        with stage("llvm passes"):
            try:
                module = owned.enter_context(llvm.parse_assembly(written.text(), context))
                module.verify()
            except RuntimeError as error:
                raise CompilerBug(f"LLVM refused the emitted IR: {str(error)[:2000]}") from None
            _run_passes(module, passes, machine)
        with stage("llvm codegen") as sizes:
            ptx: str = machine.emit_assembly(module)
            # In code made of carry chains these comments are half of the text.
            ptx = ptx.replace("\t// begin inline asm\n", "").replace("\t// end inline asm\n", "")
            sizes["bytes of PTX"] = len(ptx)
    if known != wanted:
        ptx = ptx.replace(_header(*known), _header(*wanted), 1)
    return with_workarounds(ptx)


def _run_passes(module: Any, passes: tuple[str, ...], machine: Any) -> None:
    import llvmlite.binding as llvm

    manager = llvm.create_new_module_pass_manager()
    try:
        for name in passes:
            getattr(manager, f"add_{name}_pass")()
        # A builder leaks 1.5 KB inside llvmlite. It cannot be kept, since a run leaves dead pointers in it.
        with llvm.PipelineTuningOptions() as tuning, llvm.create_pass_builder(machine, tuning) as builder:
            manager.run(module, builder)
    finally:
        # Its close() frees nothing: another base class hides this method.
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()


def _header(target: str, ptx_version: tuple[int, int]) -> str:
    return f".version {ptx_version[0]}.{ptx_version[1]}\n.target {target}"
