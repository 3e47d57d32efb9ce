"""From a module's LLVM text to PTX."""

from __future__ import annotations

from vyre_py.emit import llvm
from vyre_py.emit.nvptx.writer import GpuModule
from vyre_py.ir.limits import LARGE_KERNEL_BRANCHES, MOST_SIMPLIFIED_BRANCHES
from vyre_py.ptx.workarounds import with_workarounds

# The middle IR is inlined, unrolled and folded, and ptxas optimises again, so little is left to do.
_SIMPLIFY = ("instruction_combine", "simplify_cfg")
_FOR_ROLLED_ARRAYS = ("loop_rotate", "loop_unroll", *_SIMPLIFY, "sroa", *_SIMPLIFY)
"""Unrolls short loops, after which the arrays that they index can live in registers."""
_CODEGEN_LEVEL = 2
_MOST_BRANCHES_FOR_SINKING = 200
_UNKNOWN_TO_LLVM = {107: ("sm_103", (8, 8))}
"""The target, and its PTX version, whose code is given the header of a newer one."""


def llvm_to_ptx(module: GpuModule) -> str:
    # Several passes, the code generator's too, are quadratic in branches, so such kernels are left to ptxas.
    branches = max(module.branches.values())
    passes = ("always_inliner",) * module.has_calls + ("sroa",) * module.has_private_arrays
    # A tiny kernel would spend a fifth of its compile time to lose, at times, an instruction or two.
    if branches <= MOST_SIMPLIFIED_BRANCHES and not module.is_tiny:
        passes += _SIMPLIFY + _FOR_ROLLED_ARRAYS * module.has_rolled_private_access
    level = 0 if branches > LARGE_KERNEL_BRANCHES else _CODEGEN_LEVEL
    wanted = module.target.name, module.ptx_version
    name, version = known = _UNKNOWN_TO_LLVM.get(module.target.sm, wanted)
    sinks = branches <= _MOST_BRANCHES_FOR_SINKING
    machine = llvm.Machine(module.triple, name, "+ptx{}{}".format(*version), level, sinks)
    ptx = llvm.generate(module.text(), passes, machine)
    # In code made of carry chains these comments are half of the text.
    ptx = ptx.replace("\t// begin inline asm\n", "").replace("\t// end inline asm\n", "")
    return with_workarounds(ptx.replace(_header(*known), _header(*wanted), 1))


def _header(target: str, ptx_version: tuple[int, int]) -> str:
    return f".version {ptx_version[0]}.{ptx_version[1]}\n.target {target}"
