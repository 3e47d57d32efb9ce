"""Runs LLVM: a short list of passes, and the NVPTX code generator."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from functools import cache
from typing import Any

from vyre_py.emit.writer import ModuleWriter
from vyre_py.errors import CompilerBug
from vyre_py.ir.limits import LARGE_KERNEL_BRANCHES, MOST_SIMPLIFIED_BRANCHES
from vyre_py.ptx.workarounds import with_workarounds
from vyre_py.stages import stage

# The emitter has inlined, unrolled and removed checks, and ptxas optimises again, so little is left to do.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg")
_PASSES_FOR_ROLLED_ARRAYS = ("loop_rotate", "loop_unroll", "instruction_combine", "simplify_cfg", *_PASSES)
"""Unrolls short loops, after which the arrays that they index can live in registers."""
_CODEGEN_LEVEL = 2

_lock = threading.Lock()


@cache
def _target_machine(target: str, ptx_version: tuple[int, int], level: int) -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = "+ptx{}{}".format(*ptx_version)
    nvptx = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    return nvptx.create_target_machine(cpu=target, features=features, opt=level, codemodel="default")


def llvm_to_ptx(written: ModuleWriter) -> str:
    import llvmlite.binding as llvm

    passes = _PASSES + _PASSES_FOR_ROLLED_ARRAYS * written.has_rolled_private_access
    # Several passes, the code generator's too, are quadratic in branches, so such kernels are left to ptxas.
    branches = max(written.branches.values())
    level = 0 if branches > LARGE_KERNEL_BRANCHES else _CODEGEN_LEVEL
    if branches > MOST_SIMPLIFIED_BRANCHES:
        passes = ("sroa",)
    # A context of its own keeps one compilation from changing the names in the next.
    # The module must be freed before it.
    with _lock, llvm.create_context() as context, ExitStack() as owned:
        machine = _target_machine(written.target.name, written.ptx_version, level)
        with stage("llvm passes"):
            try:
                module = owned.enter_context(llvm.parse_assembly(written.text(), context))
                module.verify()
            except RuntimeError as error:
                raise CompilerBug(f"LLVM refused the emitted IR: {str(error)[:2000]}") from None
            with llvm.create_new_module_pass_manager() as manager, llvm.PipelineTuningOptions() as tuning:
                for name in passes:
                    getattr(manager, f"add_{name}_pass")()
                with llvm.create_pass_builder(machine, tuning) as builder:
                    manager.run(module, builder)
        with stage("llvm codegen") as sizes:
            ptx: str = machine.emit_assembly(module)
            # In code made of carry chains these comments are half of the text.
            ptx = ptx.replace("\t// begin inline asm\n", "").replace("\t// end inline asm\n", "")
            sizes["bytes of PTX"] = len(ptx)
    return with_workarounds(ptx)
