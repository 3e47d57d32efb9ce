"""Checks cp.async, ldmatrix, mma, TMA, mbarrier and wgmma builtins against the intrinsics' table."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.gate import fixes
from vyre_py.gate.expressions import Expressions
from vyre_py.gate.findings import refuse
from vyre_py.gate.memory import memory_argument, require_access, require_elements
from vyre_py.gate.products import check_async_product, check_mma, unmarked
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import DEPTH_BYTES, FRAGMENT, FRAGMENT_LANES, INTRINSICS, Operand
from vyre_py.ir.types import BOOL, F32, LANE_COUNTS, U64, ValueType

_COPY_BYTES = (4, 8, 16)
_REGISTER_COUNTS = range(24, 257, 8)
_RANKS = {"tile": 2, "accumulator": 2, "phase_barrier": 1}
_MARKERS = {
    "load_fragment_a": ("transposed",),
    "load_fragment_b": ("transposed",),
    "mma_async": ("transposed", "tf32"),
}


def check_intrinsic(checker: Expressions, node: n.Call) -> t.Special:
    intrinsic, rest = INTRINSICS[node.name], node.args
    special = t.Special(node.span, BOOL, intrinsic, ())
    if node.name == "mma":
        return check_mma(checker, node, special)
    marks: list[set[str]] = []
    for operand in intrinsic.operands:
        if operand.role == "flag":
            flag = checker.value(rest[0]) if rest else t.Constant(node.span, BOOL, True)
            special.args += (checker.coerce(flag, BOOL, f"the last argument of `{node.name}`"),)
            marks.append(set())
            continue
        (first, *indices), rest = rest[: 1 + operand.open_indices], rest[1 + operand.open_indices :]
        first, found = unmarked(checker, first, _MARKERS.get(node.name, ()) if operand.access == "in" else ())
        marks.append(found)
        if operand.role == "fragment":
            type = _element(special).with_lanes(FRAGMENT_LANES)
            special.args += (checker.coerce(checker.value(first), type, "the fragment"),)
        elif operand.role == "value":
            value = checker.value(first)
            special.count = checker.unify([value]).lanes
            type = _element(special).with_lanes(special.count)
            special.args += (checker.coerce(value, type, "what is stored"),)
        elif operand.role == "rank":
            special.args += (checker.integer(checker.value(first), "a rank"),)
        elif operand.role in ("integer", "coordinate"):
            special.args += (_integer(checker, first, operand),)
        else:
            special.args += (_memory(checker, node, [first, *indices], operand),)
    special.transposed = tuple(["transposed" in found for found in marks])
    if node.name == "mma_async":
        check_async_product(special, ["tf32" in found for found in marks[1:3]])
        return special
    element = _element(special)
    if node.name == "tile_add" and element is not F32:
        fix = "use an f32 tensor; or load the block, add in registers, and use tile_store"
        raise refuse("type-mismatch", f"`tile_add` adds f32, not {element}", fix, node.span)
    if rest:
        special.count = _count(checker, node, element)
    if intrinsic.result == "value":
        special.type = element.with_lanes(special.count)
    elif intrinsic.result:
        special.type = element.with_lanes((special.count or FRAGMENT) // 2)
    return special


def _integer(checker: Expressions, node: n.Expr, operand: Operand) -> t.Expr:
    is_coordinate = operand.role == "coordinate"
    value = checker.integer(
        checker.value(node), "a row or column" if is_coordinate else "the number of phases"
    )
    if is_coordinate and value.type.is_signed:
        fix = f"convert it: {fixes.conversion([value.type], U64, value.span)}"
        raise refuse("type-mismatch", "a row or column of a tensor is unsigned", fix, value.span)
    return value


def _memory(checker: Expressions, call: n.Call, args: Sequence[n.Expr], operand: Operand) -> t.Reference:
    """An array or buffer, with the indices that follow it."""
    role, access, span = operand.role, operand.access, args[0].span
    if role == "row":
        reference = checker.address(call, args)[0]
    else:
        reference = memory_argument(checker.check(args[0]), args[0])
    storage, type = reference.storage, reference.type
    is_buffer = storage.space in ("global", "parameter")
    if type.element.is_struct:
        message = f"`{call.name}` works on numbers, and `{storage.name}` holds structs"
        raise refuse("type-mismatch", message, "copy its elements with plain assignments", span)
    if call.name in ("cluster_load", "cluster_store") and type.layout != "plain":
        message = f"`{call.name}` works on a plain shared array, and `{storage.name}` is a {type.layout}"
        raise refuse("wrong-kind", message, "declare one, or fill tiles with tile_multicast", span)
    if role == "block":
        require_elements(reference)
        if type.rank != 2 or type.element is BOOL:
            message = f"`{call.name}` works on a shared array of numbers with two axes, not on {type}"
            raise refuse("wrong-kind", message, "copy the data to one, or index its outer axes", span)
        corner = [checker.integer(value, "an index") for value in checker.values(args[1:])]
        reference = t.Reference(call.span, storage, (*reference.indices, *corner))
    elif role == "tensor" and (not is_buffer or (type.access == "in") != (access == "in")):
        fix = f"name a parameter of the kernel, declared like `x: {access} bf16[rows, cols] tensor`"
        raise refuse("access", f"`{storage.name}` is not an `{access}` tensor", fix, span)
    elif role == "factor" and (type.layout not in ("tile", "plain") or len(type.shape or ()) != 2):
        fix = "give one tile(...), or a `var` array of fragments such as bf16[K / 16][8]"
        raise refuse("wrong-kind", f"expected a tile or an array of fragments, but found {type}", fix, span)
    elif role in _RANKS and (type.layout, type.rank) != (role, _RANKS[role]):
        fix = f"declare it as {role}(...), and index an array of them"
        raise refuse("wrong-kind", f"expected one {role}, but found {type}", fix, span)
    require_access(reference, access)
    return reference


def _element(special: t.Special) -> ValueType:
    """The one type of what it copies."""
    pairs = zip(special.intrinsic.operands, special.args, strict=False)
    data = [arg for row, arg in pairs if isinstance(arg, t.Reference) and row.access]
    first, *others = [arg.storage.type.element for arg in data] or [BOOL]
    for other in others:
        if other is not first or first is BOOL:
            message = f"`{special.intrinsic.name}` cannot take {first} with {other}"
            raise refuse("type-mismatch", message, "give both the same number type", special.span)
    return first


def _count(checker: Expressions, node: n.Call, element: ValueType) -> int:
    is_depth = node.name.startswith("load_fragment")
    what = f"the {'depth' if is_depth else 'count'} of `{node.name}`"
    count = checker.constant_size(node.args[-1], what, least=0)
    if is_depth:
        depths = sorted({FRAGMENT, DEPTH_BYTES // element.size}) if element.size <= 4 else [FRAGMENT]
        is_allowed, fix = count in depths, f"give {' or '.join(map(str, depths))} for {element}"
    elif node.name == "async_copy":
        is_allowed, fix = count * element.size in _COPY_BYTES, f"copy 4, 8 or 16 bytes of {element} at a time"
    elif node.name == "cluster_load":
        is_allowed, fix = count in (1, *LANE_COUNTS), "load 1, 2, 3, 4, 8 or 16 lanes"
    elif node.name == "set_registers":
        is_allowed, fix = count in _REGISTER_COUNTS, "give a multiple of 8 from 24 to 256"
    else:
        most = 7 if node.name == "mma_wait" else 63
        is_allowed, fix = count <= most, f"leave at most {most} pending"
    if not is_allowed:
        raise refuse("bad-type", f"{what} cannot be {count}", fix, node.span)
    return count
