"""A kernel's parameters and attributes, as the ABI has them."""

from __future__ import annotations

from vyre_py.emit.conversions import convert_scalar
from vyre_py.emit.memory import MAX_LENGTH, View, as_stored
from vyre_py.emit.reports import STATUS
from vyre_py.emit.values import LLVM_TYPES, Operand, Value
from vyre_py.emit.writer import ModuleWriter, Writer
from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.gate.kernels import parameter_bytes
from vyre_py.ir import typed as t
from vyre_py.ir.signature import Parameter
from vyre_py.ir.types import U64
from vyre_py.lower.facts import Facts, anything, power_of_two_in, wrapped

_CLASSIC_PARAMETER_BYTES = 4096
_LARGE_PARAMETERS_PTX = (8, 1)


def function_header(module: ModuleWriter, kernel: CheckedKernel) -> str:
    signature = kernel.signature
    declared = [_declaration(position, parameter) for position, parameter in enumerate(signature.parameters)]
    if "status" in signature.hidden:
        declared.append(STATUS)
    for position in range(len(signature.tensor_maps)):
        declared.append(
            f'ptr byval([128 x i8]) align 64 "nvvm.grid_constant" {tensor_map_parameter(position)}'
        )
    if parameter_bytes(signature) > _CLASSIC_PARAMETER_BYTES:
        module.require_ptx(_LARGE_PARAMETERS_PTX)
    attributes = f'convergent nounwind "nvvm.reqntid"="{",".join(map(str, signature.workgroup))}"'
    if kernel.min_workgroups:
        attributes += f' "nvvm.minctasm"="{kernel.min_workgroups}"'
    if "set_registers" in kernel.intrinsics:
        # The assembler heeds `setmaxnreg` only where it knows what a thread starts with.
        attributes += f' "nvvm.maxnreg"="{kernel.registers}"'
    return f"define ptx_kernel void @{signature.name}({', '.join(declared)}) {attributes}"


def tensor_map_parameter(position: int) -> str:
    return f"%map{position}"


def _declaration(position: int, parameter: Parameter) -> str:
    if not parameter.access:
        return f"{LLVM_TYPES[as_stored(parameter.type)]} %p{position}"
    # Never `noalias` on what is written: LLVM would then drop stores across barriers.
    only_read = "noalias readonly " * (parameter.access == "in")
    return f"ptr addrspace(1) {only_read}align {_alignment(parameter)} %p{position}, i64 %n{position}"


def _alignment(buffer: Parameter) -> int:
    return max(buffer.align, buffer.type.size)


def bind_parameters(w: Writer, kernel: CheckedKernel) -> list[Operand | View]:
    bound: list[Operand | View] = []
    for position, typed in enumerate(kernel.function.parameters):
        parameter = kernel.signature.parameters[position]
        multiple = power_of_two_in(parameter.multiple_of)
        if isinstance(typed, t.Storage):
            length = Value(f"%n{position}", U64, wrapped(U64, Facts(0, MAX_LENGTH, multiple)))
            bound.append(View(typed, f"%p{position}", _alignment(parameter), (length,)))
        else:
            type = as_stored(parameter.type)
            facts = wrapped(type, anything(type)._replace(multiple=multiple)) if type.is_integer else None
            bound.append(convert_scalar(w, Value(f"%p{position}", type, facts), parameter.type))
    return bound
