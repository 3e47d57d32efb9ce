"""The types and shapes that `mma` and `mma_async` multiply."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from vyre_py.gate import fixes
from vyre_py.gate.expressions import Expressions
from vyre_py.gate.findings import refuse, require_arguments
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import DEPTH_BYTES, FRAGMENT, FRAGMENT_LANES, PANEL_BYTES
from vyre_py.ir.numbers import round_up
from vyre_py.ir.types import BF16, BOOL, F16, F32, FP8, I8, I32, U8, MemoryType, ValueType

_FAMILIES = ((F16,), (BF16,), (F32,), FP8, (I8, U8))
"""The two factors of a product are of one family."""


def unmarked(checker: Expressions, node: n.Expr, markers: Collection[str]) -> tuple[n.Expr, set[str]]:
    """An argument without any `transposed(...)` and `tf32(...)` around it, and those of them that apply."""
    if not (isinstance(node, n.Call) and node.name in markers) or checker.scope.find(node.name, node.span):
        return node, set()
    if node.name == "transposed":
        require_arguments(node, 1, 2, usage="array")
    else:
        require_arguments(node, 1, usage="factor")
    flags = [checker.coerce(value, BOOL, "the flag") for value in checker.values(node.args[1:])]
    applies = all(checker.constant(flag, "the flag of `transposed`") for flag in flags)
    inner, found = unmarked(checker, node.args[0], {*markers} - {node.name})
    return inner, found | {node.name} if applies else found


def _sum_type(special: t.Special, factors: Sequence[ValueType], is_tf32: Sequence[bool]) -> ValueType:
    name, span = special.intrinsic.name, special.span
    for type, is_marked in zip(factors, is_tf32, strict=True):
        if is_marked and type is not F32:
            raise refuse("type-mismatch", f"`tf32` marks a factor of f32, not of {type}", "remove it", span)
        if not any(type in family for family in _FAMILIES):
            message = f"`{name}` multiplies f16, bf16, tf32, f8e4m3, f8e5m2, i8 or u8, not {type}"
            raise refuse(
                "type-mismatch", message, f"convert the factors: {fixes.conversion([type], BF16, span)}", span
            )
    if not any({*factors} <= {*family} for family in _FAMILIES):
        fix = "give both the same type; only the two fp8 types mix, and i8 with u8"
        raise refuse("type-mismatch", f"`{name}` cannot take {factors[0]} with {factors[1]}", fix, span)
    if F32 in factors and not all(is_tf32):
        message = f"`{name}` cannot multiply f32 in full: a tensor core drops its lowest 13 bits"
        fix = "accept that by writing tf32(...) around each factor, or convert them to bf16 or f16"
        raise refuse("type-mismatch", message, fix, span)
    return F32 if factors[0].is_float else I32


def check_mma(checker: Expressions, node: n.Call, special: t.Special) -> t.Special:
    (left, left_marks), (right, right_marks) = (unmarked(checker, x, ("tf32",)) for x in node.args[:2])
    *factors, sums = checker.values([left, right, node.args[2]])
    types = [(x.type if isinstance(x, t.Expr) else checker.unify(factors)).element for x in factors]
    special.type = _sum_type(special, types, [bool(left_marks), bool(right_marks)]).with_lanes(FRAGMENT_LANES)
    for factor, element, side in zip(factors, types, "ab", strict=True):
        depth = DEPTH_BYTES // element.size
        type = element.with_lanes(depth // 2)
        if isinstance(factor, t.Expr) and factor.type.lanes == FRAGMENT_LANES != type.lanes:
            message = (
                f"`mma` sums over {depth} elements of {element}, so a factor is {type}, not {factor.type}"
            )
            fix = f"give its load that depth: load_fragment_{side}(array, row, col, {depth})"
            raise refuse("type-mismatch", message, fix, factor.span)
        special.args += (checker.coerce(factor, type, "a factor of `mma`"),)
    special.args += (checker.coerce(sums, special.type, "the sum of `mma`"),)
    return special


def _depth_of_fragments(special: t.Special, array: MemoryType) -> int:
    (count, lanes), depth = array.shape or (), DEPTH_BYTES // array.element.size
    if special.transposed[1]:
        message = "wgmma cannot transpose a factor that is in registers"
        raise refuse("type-mismatch", message, "keep it in a tile, or compute its transpose", special.span)
    if lanes != depth // 2:
        message = f"a fragment of {array.element} has {depth // 2} elements in each thread, not {lanes}"
        fix = f"declare a 64 x K factor as {array.element}[K / {depth}][{depth // 2}]"
        raise refuse("type-mismatch", message, fix, special.span)
    return count * depth


def check_async_product(special: t.Special, is_tf32: Sequence[bool]) -> None:
    sums, left, right = types = [reference.type for _, reference in special.references()]
    (fragments, _), (rows, depth), (b_depth, cols) = [
        (type.shape or ())[:: -1 if is_transposed else 1]
        for type, is_transposed in zip(types, special.transposed, strict=False)
    ]
    width = fragments * FRAGMENT
    if (element := _sum_type(special, [left.element, right.element], is_tf32)) is not sums.element:
        message = f"products of {left.element} are summed in {element}, not in {sums.element}"
        raise refuse(
            "type-mismatch", message, f"declare it as accumulator({element}, 64, {width})", special.span
        )
    if left.layout != "tile":
        rows, depth = 64, _depth_of_fragments(special, left)
    if left.element.bits != 16 and special.transposed[1:3] != (False, True):
        message = (
            f"wgmma cannot transpose {left.element.bits}-bit elements: "
            "in both tiles, the terms of a sum must lie along a row"
        )
        fix = f"keep `a` as a tile of 64 x K and `b` as one of {width} x K, and multiply `a` by transposed(b)"
        raise refuse("type-mismatch", message, fix, special.span)
    # A tile's rows are whole panels, so a product may leave out the end of the last one.
    spanned = width if special.transposed[2] else round_up(width, PANEL_BYTES // right.element.size)
    if (rows, cols) != (64, spanned) or depth != b_depth or depth % FRAGMENT:
        message = f"{rows} x {depth} times {b_depth} x {cols} does not give 64 x {width}"
        fix = f"multiply 64 x K by K x {width}, K a multiple of 16; transposed(tile) swaps a tile's axes"
        raise refuse("type-mismatch", message, fix, special.span)
