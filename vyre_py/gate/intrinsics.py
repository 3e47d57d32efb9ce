"""Checks cp.async, ldmatrix, mma, TMA, mbarrier and wgmma builtins against the intrinsics' table."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.gate import fixes
from vyre_py.gate.expressions import Expressions
from vyre_py.gate.findings import refuse, require_arguments
from vyre_py.gate.memory import memory_argument, require_access, require_elements
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES, INTRINSICS, Operand
from vyre_py.ir.types import BF16, BOOL, F16, F32, U64, ValueType

_COPY_BYTES = (4, 8, 16)
_REGISTER_COUNTS = range(24, 257, 8)
_RANKS = {"tile": 2, "accumulator": 2, "phase_barrier": 1}
_TRANSPOSING = ("load_fragment_a", "load_fragment_b", "mma_async")


def check_intrinsic(checker: Expressions, node: n.Call) -> t.Special:
    intrinsic, rest = INTRINSICS[node.name], node.args
    special = t.Special(node.span, BOOL, intrinsic, ())
    if node.name == "mma":
        return _mma(checker, node, special)
    for operand in intrinsic.operands:
        (first, *indices), rest = rest[: 1 + operand.open_indices], rest[1 + operand.open_indices :]
        is_transposed = False
        if node.name in _TRANSPOSING and operand.access == "in":
            first, is_transposed = _untransposed(checker, first)
        if operand.role == "fragment":
            type = _element(special).with_lanes(FRAGMENT_LANES)
            special.args += (checker.coerce(checker.value(first), type, "the fragment"),)
        elif operand.role in ("integer", "coordinate"):
            special.args += (_integer(checker, first, operand),)
        else:
            special.args += (_memory(checker, node, [first, *indices], operand),)
        special.transposed += (is_transposed,)
    element = _element(special)
    if rest:
        special.count = _count(checker, node, element)
    if intrinsic.result:
        special.type = element.with_lanes(FRAGMENT_LANES)
    if node.name == "mma_async":
        _require_factor(element, node)
        _require_product(special)
    return special


def _untransposed(checker: Expressions, node: n.Expr) -> tuple[n.Expr, bool]:
    match node:
        case n.Call("transposed") if not checker.scope.find(node.name, node.span):
            require_arguments(node, 1, 2, usage="array")
            flags = [checker.coerce(value, BOOL, "the flag") for value in checker.values(node.args[1:])]
            return node.args[0], all(checker.constant(flag, "the flag of `transposed`") for flag in flags)
    return node, False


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
    if type.element.is_struct:
        message = f"`{call.name}` works on numbers, and `{storage.name}` holds structs"
        raise refuse("type-mismatch", message, "copy its elements with plain assignments", span)
    if role == "block":
        require_elements(reference)
        if type.rank != 2 or type.element is BOOL:
            message = f"`{call.name}` works on a shared array of numbers with two axes, not on {type}"
            raise refuse("wrong-kind", message, "copy the data to one, or index its outer axes", span)
        corner = [checker.integer(value, "an index") for value in checker.values(args[1:])]
        reference = t.Reference(call.span, storage, (*reference.indices, *corner))
    elif role == "tensor" and (storage.space != "global" or (type.access == "in") != (access == "in")):
        fix = f"name a parameter of the kernel, declared like `x: {access} bf16[] tensor(rows, cols)`"
        raise refuse("access", f"`{storage.name}` is not an `{access}` tensor", fix, span)
    elif role in _RANKS and (type.layout, type.rank) != (role, _RANKS[role]):
        fix = f"declare it as {role}(...), and index an array of them"
        raise refuse("wrong-kind", f"expected one {role}, but found {type}", fix, span)
    require_access(reference, access)
    return reference


def _element(special: t.Special) -> ValueType:
    """The one type of what it copies or multiplies."""
    pairs = zip(special.intrinsic.operands, special.args, strict=False)
    data = [arg for row, arg in pairs if isinstance(arg, t.Reference) and row.access in ("in", "out")]
    first, *others = [arg.storage.type.element for arg in data] or [BOOL]
    for other in others:
        if other is not first or first is BOOL:
            message = f"`{special.intrinsic.name}` cannot take {first} with {other}"
            raise refuse("type-mismatch", message, "give both the same number type", special.span)
    return first


def _count(checker: Expressions, node: n.Call, element: ValueType) -> int:
    count = checker.constant_size(node.args[-1], f"the count of `{node.name}`", least=0)
    if node.name == "async_copy":
        is_allowed, fix = count * element.size in _COPY_BYTES, f"copy 4, 8 or 16 bytes of {element} at a time"
    elif node.name == "set_registers":
        is_allowed, fix = count in _REGISTER_COUNTS, "give a multiple of 8 from 24 to 256"
    else:
        most = 7 if node.name == "mma_wait" else 63
        is_allowed, fix = count <= most, f"leave at most {most} pending"
    if not is_allowed:
        raise refuse("bad-type", f"the count of `{node.name}` cannot be {count}", fix, node.span)
    return count


def _require_factor(type: ValueType, node: n.Call) -> None:
    if type not in (F16, BF16):
        fix = f"convert the factors: {fixes.conversion([type], BF16, node.span)}"
        raise refuse("type-mismatch", f"`{node.name}` multiplies f16 or bf16, not {type}", fix, node.span)


def _mma(checker: Expressions, node: n.Call, special: t.Special) -> t.Special:
    a, b, c = checker.values(node.args)
    factor = checker.unify([a, b]).element
    _require_factor(factor, node)
    special.type = F32.with_lanes(FRAGMENT_LANES)
    factors = [checker.coerce(x, factor.with_lanes(FRAGMENT_LANES), "a factor of `mma`") for x in (a, b)]
    special.args = (*factors, checker.coerce(c, special.type, "the sum of `mma`"))
    return special


def _require_product(special: t.Special) -> None:
    (fragments, _), (rows, depth), (b_depth, cols) = [
        (reference.type.shape or ())[:: -1 if is_transposed else 1]
        for (_, reference), is_transposed in zip(special.references(), special.transposed, strict=True)
    ]
    width = fragments * FRAGMENT
    if (rows, cols) != (64, width) or depth != b_depth or depth % FRAGMENT:
        message = f"{rows} x {depth} times {b_depth} x {cols} does not give 64 x {width}"
        fix = f"multiply 64 x K by K x {width}, K a multiple of 16; transposed(tile) swaps a tile's axes"
        raise refuse("type-mismatch", message, fix, special.span)
