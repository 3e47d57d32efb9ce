"""Checks the types of tiles, phase barriers and accumulators, and what a kernel needs for its intrinsics."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vyre_py.gate.arguments import require_arguments
from vyre_py.gate.expressions import Expressions
from vyre_py.gate.findings import Refused, refuse
from vyre_py.gate.targets import Target
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES, MAX_TENSOR_EXTENT, PANEL_BYTES, WARPGROUP
from vyre_py.ir.signature import Signature, TensorMap
from vyre_py.ir.types import F32, U64, MemoryType, ValueType

if TYPE_CHECKING:
    from vyre_py.gate.usage import Usage

HOPPER_TYPES = {"tile": "type, rows, cols", "phase_barrier": "arrivals", "accumulator": "64, cols"}
_MAX_ARRIVALS = (1 << 20) - 1


def hopper_type(checker: Expressions, node: n.TypeName) -> MemoryType:
    """The type without its extents."""
    usage = HOPPER_TYPES[node.name]
    require_arguments(n.Call(node.name, node.args, node.span), len(usage.split()), usage=usage)
    sizes = [checker.constant_size(arg, f"a size in `{node.name}`") for arg in node.args[-2:]]
    if node.name == "phase_barrier":
        if sizes[0] <= _MAX_ARRIVALS:
            return MemoryType(U64, (1,), layout="phase_barrier", arrivals=sizes[0])
        rule = f"count at most {_MAX_ARRIVALS} arrivals"
    elif node.name == "accumulator":
        if sizes[0] == 64 and sizes[1] in range(FRAGMENT, 257, FRAGMENT) and not node.extents:
            return MemoryType(F32, (sizes[1] // FRAGMENT, FRAGMENT_LANES), layout="accumulator")
        rule = "declare one accumulator(64, N) at a time, N a multiple of 16 up to 256"
    else:
        element = checker.check(node.args[0])
        is_element = isinstance(element, ValueType) and element.lanes == 1 and element.bits in (16, 32)
        if isinstance(element, ValueType) and is_element and _is_tile_shape(element, *sizes):
            return MemoryType(element, tuple(sizes), layout="tile")
        rule = "use a 16- or 32-bit type, and up to 256 rows, a multiple of 8, each a multiple of 128 bytes"
    raise refuse("bad-type", f"there is no type `{node}`", rule, node.span)


def _is_tile_shape(element: ValueType, rows: int, cols: int) -> bool:
    return rows in range(8, 257, 8) and cols * element.size % PANEL_BYTES == 0


def tensor_shape(checker: Expressions, fact: n.Call, kernel: t.Function) -> tuple[int | str, ...]:
    """The arguments of `tensor(rows, cols)`."""
    require_arguments(fact, 2, usage="rows, cols")
    integers = [p.name for p in kernel.parameters if isinstance(p, t.Variable) and p.type.is_integer]
    shape = tuple(
        arg.name
        if isinstance(arg, n.Name) and arg.name in integers
        else checker.constant_size(arg, "a tensor's extent")
        for arg in fact.args
    )
    if any(isinstance(extent, int) and extent > MAX_TENSOR_EXTENT for extent in shape):
        raise refuse("bad-attribute", "a tensor has at most 2^30 rows or columns", "reshape it", fact.span)
    return shape


def tensor_of(node: t.Special) -> tuple[t.Reference, t.Reference] | None:
    """The tensor and the tile of a tile load or store."""
    by_role = {operand.role: reference for operand, reference in node.references()}
    return (by_role["tensor"], by_role["tile"]) if "tensor" in by_role else None


def tensor_maps(kernel: t.Function, usage: Usage) -> dict[t.Special, TensorMap]:
    pairs = {node: pair for node in usage.specials if (pair := tensor_of(node))}
    return {
        node: TensorMap(kernel.parameters.index(tensor.storage), (tile.type.shape or (0,))[0])
        for node, (tensor, tile) in pairs.items()
    }


def unmet_needs(kernel: t.Function, signature: Signature, usage: Usage, target: Target) -> Iterator[Refused]:
    uses: list[tuple[t.Special | t.Storage, str, str]] = [
        (array, array.type.layout, "sm_80" if array.type.layout == "tile" else "sm_90a")
        for array in usage.arrays
        if array.type.layout != "plain"
    ]
    uses += [(node, node.intrinsic.name, node.intrinsic.needs) for node in usage.specials]
    # One finding for each builtin is enough.
    for use, name, needs in {use[1]: use for use in uses[::-1]}.values():
        if not (target.has_hopper_instructions if needs == "sm_90a" else target.has_tensor_cores):
            targets = "sm_80 or later" if needs == "sm_80" else needs
            fix = f'compile for {targets}, or simulate on device="sim:{needs}"'
            yield refuse("target-limit", f"`{name}` needs {needs}, not {target.name}", fix, use.span)
        elif signature.subgroup_size != 32:
            message = f"`{name}` needs subgroups of 32, not {signature.subgroup_size}"
            yield refuse("target-limit", message, "compile with a subgroup size of 32", use.span)
    for node, tensor_map in tensor_maps(kernel, usage).items():
        if not (buffer := signature.parameters[tensor_map.buffer]).tensor:
            fix = f"state its shape: `{buffer.name}: {buffer.access} {buffer.type}[] tensor(rows, cols)`"
            yield refuse("bad-attribute", f"`{buffer.name}` is not a tensor", fix, node.span)
    first = next((use for use, _, needs in uses if needs == "sm_90a"), None)
    if first and (threads := math.prod(signature.workgroup)) % WARPGROUP:
        message = f"`{kernel.name}` has {threads} threads, which do not fill warpgroups of {WARPGROUP}"
        yield refuse("partial-subgroup", message, f"make the workgroup a multiple of {WARPGROUP}", first.span)
    if first and signature.can_trap:
        message = (
            "a kernel with tiles, phase barriers or warpgroups cannot trap: the other threads would hang"
        )
        fix = 'remove `assert` and `trap`, and for bounds="trap" use bounds="unchecked" on the reference'
        yield refuse("target-limit", message, fix, first.span)
