"""Translates what a `for` runs over to a loop that counts up."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple

from vyre_py.errors import Span
from vyre_py.ir import nodes as n
from vyre_py.ir.types import I64, U64
from vyre_py.pyfront import integers
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.expressions import expression, operands
from vyre_py.pyfront.origins import SMALL, Facts, Origin


class Loop(NamedTuple):
    start: n.Expr
    stop: n.Expr
    step: n.Expr | None
    item: Callable[[n.Expr], n.Expr] | None = None
    """Python's item from the counter, where they are not the same."""


def loop_over(cx: Context, node: ast.expr) -> Loop:
    span = cx.span(node)
    zero = n.Literal(0, None, span)
    if not isinstance(node, ast.Call):
        memory = cx.pin(expression(cx, node), variables_too=True)
        if cx.checker.memory(memory):
            return Loop(zero, n.Call("len", (memory,), span), None, lambda k: n.Index(memory, k, span))
    callee = cx.captured(node.func) if isinstance(node, ast.Call) and not node.keywords else None
    if not (isinstance(node, ast.Call) and callee and callee.value is range and 1 <= len(node.args) <= 3):
        fix = "loop over range(start, stop, step), whose step may be negative, or over a buffer or array"
        raise cx.refuse(node, f"a kernel cannot loop over `{ast.unparse(node):.80}`", fix)
    bounds = operands(cx, node.args)
    start, stop, *rest = [zero, *bounds] if len(bounds) == 1 else bounds
    if not all(cx.known(bound).type.is_integer for bound in bounds):
        raise cx.refuse(node, "`range` takes integers", "count with one, and convert it inside the loop")
    step = cx.known(rest[0]) if rest else None
    if step and step.constant == 0:
        raise cx.refuse(node, "the step of a `range` cannot be 0", "give a positive or negative one")
    if step and (step.type.is_signed if step.constant is None else step.constant < 0):
        return _any_step(cx, start, stop, rest[0], span)
    return _upwards(cx, start, stop, rest)


def _upwards(cx: Context, start: n.Expr, stop: n.Expr, step: list[n.Expr]) -> Loop:
    first = cx.known(start).type
    if first is I64 and integers.may_be_large(cx, stop):
        stop = n.Call("min", (stop, n.Literal(I64.max, None, stop.span)), stop.span)
    if first is I64 and cx.origin(start) <= Origin.ID:
        stop, *step = [_signed(cx, b) if integers.is_typed_u64(cx, b) else b for b in (stop, *step)]
    elif first is U64 and integers.is_plain(cx, stop, I64):
        zero = n.Literal(0, None, stop.span)
        stop = integers.converted(cx, n.Call("max", (stop, zero), stop.span), U64)
    start, stop, *step = integers.alike(cx, [start, _not_below_zero(cx, stop), *step])
    return Loop(start, stop, step[0] if step else None)


def _not_below_zero(cx: Context, stop: n.Expr) -> n.Expr:
    """`range(n - 1)` is empty for an unsigned `n` of 0, and must not wrap to a loop without end."""
    if isinstance(stop, n.Binary) and integers.is_unsigned_difference(cx, stop):
        if cx.known(stop).constant is not None:
            return n.Binary("-", n.Call("max", (stop.left, stop.right), stop.span), stop.right, stop.span)
        return n.Call("sub_sat", (_not_below_zero(cx, stop.left), stop.right), stop.span)
    return stop


def _signed(cx: Context, bound: n.Expr) -> n.Expr:
    if isinstance(bound, n.Binary) and integers.is_unsigned_difference(cx, bound):
        return n.Binary("-", _signed(cx, bound.left), _signed(cx, bound.right), bound.span)
    return n.Call("i64", (bound,), bound.span)


def _any_step(cx: Context, start: n.Expr, stop: n.Expr, step: n.Expr, span: Span) -> Loop:
    """Counts the distance from `start`, as an i64."""
    bounds, origin = (start, stop, step), cx.origin(start)
    written = [cx.known(bound).type for bound in bounds if cx.origin(bound) is Origin.TYPED]
    type, last = next(iter(written), U64), cx.known(stop)
    may_pass_zero = last.type.is_signed if last.constant is None else last.constant < -1
    if not type.is_signed and (may_pass_zero or cx.known(step).constant is None):
        type = I64
    first, end, stride = [cx.pin(_signed(cx, bound), variables_too=True) for bound in bounds]
    direction = n.Call("sign", (stride,), span)

    def item(counter: n.Expr) -> n.Expr:
        value = n.Binary("+", first, n.Binary("*", counter, direction, span), span)
        reach = cx.origins.of(start).reach or min(SMALL, abs(cx.known(start).constant or 0))
        return cx.origins.mark(n.Call(type.name, (value,), span), Facts(origin, reach=reach))

    distance = n.Binary("*", n.Binary("-", end, first, span), direction, span)
    return Loop(n.Literal(0, None, span), distance, n.Call("abs", (stride,), span), item)
