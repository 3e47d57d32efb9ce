"""Moves Python's own integers between `u64` and `i64`, so that they go below zero as they do in Python."""

from __future__ import annotations

import math
from collections.abc import Sequence

from vyre_py.errors import Span
from vyre_py.ir import nodes as n
from vyre_py.ir.types import F32, F64, I64, U64, ValueType
from vyre_py.pyfront import complexes, structs
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.origins import Origin
from vyre_py.pyfront.source import refusal


def is_plain(cx: Context, node: n.Expr, type: ValueType) -> bool:
    """Whether it is one of Python's own, and held as `type`."""
    if cx.origin(node) > Origin.ID:
        return False
    known = cx.known(node)
    return known.type is type and not known.untyped


def wraps(cx: Context, unsigned: n.Expr) -> bool:
    """Whether it may have gone below zero. A plain u64 would have become an i64 first."""
    return cx.origin(unsigned) > Origin.ID or cx.known(unsigned).type is not U64


def is_typed_u64(cx: Context, node: n.Expr) -> bool:
    return cx.origin(node) is Origin.TYPED and cx.known(node).type is U64


def may_be_large(cx: Context, node: n.Expr) -> bool:
    """Whether it is one of Python's own that may be past the greatest `i64`."""
    facts = cx.origins.of(node)
    return facts.origin < Origin.TYPED and facts.largest > I64.max and cx.known(node).type is U64


def require_sign_bit(cx: Context, *operands: n.Expr) -> None:
    """Refuses to read the sign of `(i << 62) - 1`, which runs from below zero to past the greatest `i64`."""
    for node in operands:
        if cx.origins.of(node).reach > I64.max and is_plain(cx, node, I64):
            fix = "write its type: vy.u64(x), which wraps below 0; or vy.i64(x), which wraps from 2^63"
            raise refusal("this may be negative or past 2^63, and no type holds both", fix, node.span)


def require_digits(cx: Context, node: n.Expr, wanted: ValueType, span: Span | None) -> None:
    """Refuses to hand on one of Python's own numbers that is not held in full."""
    if wanted.is_float or (wanted.bits == 64 and cx.origins.of(node).reach == math.inf):
        require_sign_bit(cx, node)
    if wanted is F64 and is_plain(cx, node, F32):
        fix = "start the variable as `x: float = 0.1` to keep them all, or make the table a NumPy array"
        raise refusal("this Python float is held in an f32, and has lost digits", fix, span)


def of_mixed_signs(cx: Context, signed: n.Expr, unsigned: n.Expr) -> bool:
    """Whether they are an `i64` and a `u64` that Python would take together, though neither holds both."""
    if may_be_large(cx, unsigned):
        return cx.known(signed).type is I64
    return is_typed_u64(cx, unsigned) and is_plain(cx, signed, I64)


def is_unsigned_difference(cx: Context, node: n.Expr) -> bool:
    if not (isinstance(node, n.Binary) and node.symbol == "-"):
        return False
    known = cx.known(node)
    return known.type.kind == "unsigned" and not known.untyped


def converted(cx: Context, node: n.Expr, type: ValueType) -> n.Expr:
    """A conversion that the author did not write, and that so keeps the origin."""
    return cx.origins.mark(
        n.Call(type.name, (node,), node.span), cx.origins.of(node)._replace(largest=math.inf)
    )


def stored(cx: Context, node: n.Expr, type: ValueType) -> n.Expr:
    """`node` for an element, argument, result or variable whose `type` was written."""
    require_digits(cx, node, type, node.span)
    return fitted(cx, node, type)


def fitted(cx: Context, node: n.Expr, type: ValueType) -> n.Expr:
    """`node` as the other 64-bit integer. Any other mismatch is left for the gate to refuse."""
    if type.is_struct:
        return structs.fitted(cx, node, type)
    if type is I64 and is_plain(cx, node, U64):
        return converted(cx, node, I64)
    return _wrapped(cx, node) if type is U64 and is_plain(cx, node, I64) else node


def _wrapped(cx: Context, node: n.Expr) -> n.Expr:
    """The same bits as a `u64`, spelt as text would: `i - 1`, not `u64(i64(i) - 1)`."""
    match node:
        case n.Call("i64", (inner,)) if is_plain(cx, inner, U64):
            return inner
        case n.Binary("+" | "-" | "*" as symbol, left, right):
            known = map(cx.known, (left, right))
            if not any(each.untyped and each.type is I64 for each in known):
                return n.Binary(symbol, fitted(cx, left, U64), fitted(cx, right, U64), node.span)
    return converted(cx, node, U64)


def alike(cx: Context, nodes: Sequence[n.Expr], *, may_wrap: bool = False) -> list[n.Expr]:
    """The operands of one operation. With `may_wrap`, a negative one takes the type of a written `u64`."""
    if type := complexes.common_type(cx, nodes):
        return [complexes.fitted(cx, node, type) for node in nodes]
    if all(cx.origin(node) > Origin.ID for node in nodes):
        return list(nodes)
    if any(is_typed_u64(cx, node) for node in nodes):
        return [fitted(cx, node, U64) if may_wrap else node for node in nodes]
    is_signed = any(cx.known(node).type.is_signed for node in nodes)
    return [fitted(cx, node, I64) if is_signed else node for node in nodes]


def signed(cx: Context, result: n.Unary | n.Binary) -> n.Expr:
    """A difference, negation or complement, as an `i64` if Python's may be negative."""
    origin, span = cx.origin(result), result.span
    if origin is Origin.TYPED:
        return result
    known = cx.known(result)
    is_natural = known.constant is not None and (known.untyped or known.constant <= I64.max)
    if known.type is not U64 or is_natural:
        return result
    if origin is Origin.UNCLEAR:
        fix = "give it a type where it starts: vy.u64(0) wraps below zero, and vy.i64(0) does not"
        raise refusal("this may be negative in Python, but it is held in a u64", fix, span)
    if known.untyped:
        return _open_and_signed(result, span)
    if isinstance(result, n.Unary):
        return n.Unary(result.symbol, fitted(cx, result.operand, I64), span)
    return n.Binary("-", fitted(cx, result.left, I64), fitted(cx, result.right, I64), span)


def _open_and_signed(result: n.Unary | n.Binary, span: Span | None) -> n.Expr:
    """`(1 if c else 2) - 3` still takes its context's type. With none, the -1 makes it an `i64`."""
    if isinstance(result, n.Binary):
        left, right = result.left, result.right
    else:
        left, right = n.Literal(-1 if result.symbol == "~" else 0, None, span), result.operand
    return n.Binary("+", left, n.Binary("*", right, n.Literal(-1, None, span), span), span)
