"""Holds a manifest with no digest, as release 0.1.0 wrote them, to the chunks that it names."""

from __future__ import annotations

import re

from vyre_py.ir.signature import Parameter, read_signatures
from vyre_py.ir.types import VALUE_TYPES
from vyre_py.ptx.entries import ptx_target
from vyre_py.tune.chunks import GRID_ARGUMENTS, Chunk, PlanContents, scratch_argument

_NUMBER = re.compile(r"_chunk([0-9]+)_*$")
_SAVE = re.compile(r"^    (vy+_\w+)\[\1_at \+ [0-9]+\] = ", re.MULTILINE)
_STRIDE = re.compile(r"^    let vy+_(\w+)_at = \(.*?workgroup_id\.x\) \* ([0-9]+) \+ ", re.MULTILINE)


def check_against_chunks(plan: PlanContents) -> None:
    """Raises ValueError, with the reason."""
    for position, chunk in enumerate(plan.chunks):
        number = _NUMBER.search(chunk.name)
        if not number or int(number[1]) != position:
            raise ValueError(f"{chunk.name} stands where chunk {position} should")
        _check_chunk(plan, chunk)
    if _SAVE.search(plan.chunks[-1].source):
        raise ValueError(f"{plan.chunks[-1].name} saves values for a later chunk, which is missing")


def _check_chunk(plan: PlanContents, chunk: Chunk) -> None:
    whole, own = plan.signature, read_signatures(chunk.ptx).get(chunk.name)
    if own is None or f"kernel {chunk.name}(" not in chunk.source:
        raise ValueError(f"{chunk.name} has another chunk's files")
    if (own.workgroup, own.subgroup_size) != (whole.workgroup, whole.subgroup_size):
        raise ValueError(f"{chunk.name} has another workgroup or subgroup size")
    if ptx_target(chunk.ptx) != plan.sm:
        raise ValueError(f"{chunk.name} is not for {plan.sm}")
    offered = {parameter.name: parameter for parameter in whole.parameters}
    offered |= {name: Parameter(name[1:], VALUE_TYPES["u32"]) for name in GRID_ARGUMENTS}
    offered |= {scratch_argument(type): Parameter(type, VALUE_TYPES[type], "inout") for type in plan.scratch}
    given = [offered[name] for name in chunk.arguments]
    if len(given) != len(own.parameters) or not all(map(_is_passed_as, given, own.parameters)):
        raise ValueError(f"{chunk.name} takes other arguments")
    for type, stride in _STRIDE.findall(chunk.source):
        if int(stride) != plan.scratch.get(type, 0) * whole.threads:
            raise ValueError(f"{chunk.name} has another number of {type} slots")


def _is_passed_as(given: Parameter, own: Parameter) -> bool:
    """A chunk puts a prefix before the names that it makes up."""
    is_named = re.fullmatch(f"(vy+_)?{re.escape(given.name)}", own.name)
    return bool(is_named) and (given.type, given.access) == (own.type, own.access)
