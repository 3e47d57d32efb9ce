"""A program as machine code in this process, through the cache."""

from __future__ import annotations

import itertools
import os
import pickle
from functools import cache
from typing import Any

from vyre_py.emit.host.layout import HostCode
from vyre_py.emit.llvm import Machine
from vyre_py.errors import DeviceError
from vyre_py.forks import Lock
from vyre_py.runtime.compiling.compiler import Compilation, cached

_ESSENTIAL_FEATURES = ("64bit", "cmov", "cx8", "sse", "sse2", "fp-armv8", "neon")
"""Without one, LLVM aborts or rounds in another way."""

_lock = Lock()
_libraries = itertools.count()


def host_machine() -> Machine:
    """VYRE_CPU_FEATURES, such as "-avx512f,-fma", changes what the code may use."""
    triple, cpu, features = _detected()
    detected, changes = features.split(","), os.environ.get("VYRE_CPU_FEATURES", "").replace(",", " ").split()
    optional = [feature[1:] for feature in detected if feature[1:] not in _ESSENTIAL_FEATURES]
    for change in changes:
        if change not in detected and not (change[0] == "-" and change[1:] in optional):
            raise DeviceError(
                f"VYRE_CPU_FEATURES has {change[:40]!r}, which is no change that this host allows",
                'list optional features to turn off, as in "-avx512f,-fma", or unset it',
            )
    return Machine(triple, cpu, ",".join([*detected, *changes]), 2)


@cache
def _detected() -> tuple[str, str, str]:
    import llvmlite.binding as llvm

    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def host_code(compilation: Compilation, counts_steps: bool) -> HostCode:
    machine = host_machine()

    def emit() -> bytes:
        from vyre_py.emit.host.pipeline import compile_for_host

        return pickle.dumps(compile_for_host(compilation.descriptor, machine, counts_steps))

    code: HostCode = pickle.loads(cached(lambda: compilation.key(machine, counts_steps), emit))
    return code


@cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(code: HostCode) -> Any:
    """Maps each kernel's symbol to its address. The code stays in memory as long as the result does."""
    import llvmlite.binding as llvm

    # The process has what LLVM calls where an instruction is missing, such as `fmaf`.
    library = llvm.JITLibraryBuilder().add_object_img(code.object_file).add_current_process()
    for kernel in code.kernels.values():
        library.export_symbol(kernel.symbol)
    with _lock:
        return library.link(_linker(), f"vyre{next(_libraries)}")
