"""Runs every check of the gate, in order."""

from __future__ import annotations

from vyre_py.errors import ValidationError, shown
from vyre_py.gate import targets
from vyre_py.gate.descriptor import CheckedKernel, KernelDescriptor
from vyre_py.gate.expressions import Environment
from vyre_py.gate.findings import Findings, Halted
from vyre_py.gate.kernels import check_kernel
from vyre_py.gate.program import ProgramChecker, library_function
from vyre_py.gate.uniformity import check_uniformity
from vyre_py.gate.usage import Usages
from vyre_py.ir.config import DispatchConfig, as_integer, bad_option
from vyre_py.ir.limits import deep_recursion
from vyre_py.ir.nodes import Program
from vyre_py.stages import stage, without_collection

_ROOMIEST_TARGET = "sm_90a"


def admit(
    program: Program, config: DispatchConfig | None, sm: int | str, subgroup_size: int, *, whole: bool = True
) -> KernelDescriptor:
    """Kernels that will be cut, and not compiled `whole`, may have any size and any number of parameters."""
    if not isinstance(program, Program):
        fix = "make one with vy.parse(text), vy.load(path) or vy.Builder, or pass a @vy.kernel's .program"
        raise bad_option(f"expected a Program, not a {type(program).__name__}", fix)
    if not isinstance(config, (DispatchConfig, type(None))):
        fix = "pass vy.DispatchConfig(...) or None as the second argument"
        raise bad_option(f"expected a DispatchConfig, not a {type(config).__name__}", fix)
    config = config or DispatchConfig()
    findings = Findings()
    target, width = _target(sm, findings), _width(subgroup_size, findings)
    with stage("gate") as sizes, deep_recursion(), without_collection():
        try:
            budget = config.ulp_budget or 0
            environment = Environment(findings, width, lambda op, type: library_function(op, type, budget))
            main = ProgramChecker(program, environment, config.constants)
            kernels = _kernels(main, config, target, findings, whole)
            sizes["operations"] = sum(kernel.operations for kernel in kernels.values())
        except Halted as halted:
            findings.record(halted.finding)
    if findings:
        raise ValidationError(findings.in_source_order())
    return KernelDescriptor(target, width, config, kernels, main)


def _kernels(
    checked: ProgramChecker,
    config: DispatchConfig,
    target: targets.Target,
    findings: Findings,
    whole: bool,
) -> dict[str, CheckedKernel]:
    checked.check_all()
    usages = Usages(findings)
    for function in [*checked.functions, *(function for _, function in checked.kernels)]:
        usages.find(function)
    if any(usage.is_collective for usage in usages.of.values()):
        check_uniformity(usages.of, findings)
    return {
        node.name: check_kernel(
            checked.checker, node, function, usages.of[function], target, config.bounds, whole
        )
        for node, function in checked.kernels
    }


def _target(sm: int | str, findings: Findings) -> targets.Target:
    try:
        return targets.find_target(sm)
    except ValidationError as error:
        findings.record(error.findings[0])
        return targets.TARGETS[_ROOMIEST_TARGET]


def _width(subgroup_size: int, findings: Findings) -> int:
    width = as_integer(subgroup_size)
    if width is not None and width in targets.SUBGROUP_SIZES:
        return width
    message = f"a subgroup cannot have {shown(subgroup_size)} lanes"
    findings.add("bad-subgroup-size", message, "choose 1, 2, 4, 8, 16 or 32", None)
    return targets.SUBGROUP_SIZES[-1]
