"""Translates indices, and decides which of them count from the end.

A difference of ids, such as `i - 1` or `n - 1 - i`, is out of range below zero, so that threads at an edge
need no test. An index with nothing but subtracted terms, such as `-i - 1`, can only mean Python's wrap.
"""

from __future__ import annotations

import ast
from contextlib import suppress

from vyre_py.errors import Span, ValidationError
from vyre_py.ir import nodes as n
from vyre_py.ir.types import I64, U64
from vyre_py.pyfront import flow, integers, operators, structs
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.origins import Origin


def is_negative_address(cx: Context, position: n.Expr, written: ast.expr) -> bool:
    """Whether it is written as a negative number, and would be held in a `u64`."""
    is_signed_id = cx.origin(position) is Origin.ID and cx.known(position).type is I64
    if not is_signed_id and not integers.is_typed_u64(cx, position):
        return False
    if cx.negative_names is None:
        cx.negative_names = _negative_names(cx)
    return _is_negative(cx, written, cx.negative_names)


def address(cx: Context, position: n.Expr) -> n.Expr:
    return integers.fitted(cx, position, U64) if cx.origin(position) is Origin.ID else position


def index(cx: Context, base: n.Expr, position: n.Expr, written: ast.expr, span: Span) -> n.Expr:
    if view := structs.split_view(cx, base):
        return structs.fields(index(cx, view[0], position, written, span), view[1], span)
    is_negative = is_negative_address(cx, position, written)
    position = integers.converted(cx, position, I64) if is_negative else address(cx, position)
    known = cx.known(position)
    is_natural = not known.type.is_signed or (known.constant is not None and known.constant >= 0)
    if is_natural or known.type.lanes > 1:
        return n.Index(base, position, span)
    length: n.Expr
    if cx.checker.memory(base):
        length = n.Call("len", (_first_row(base),), span)
    else:
        length = n.Literal(structs.type_of(cx, base).lanes, None, span)
    if isinstance(position, n.Literal):
        return n.Index(base, n.Binary("-", length, n.Literal(-position.value, None, span), span), span)
    body = "return u64(a) + select(a < 0, b, 0);"
    wrapped = operators.helper(cx, "from_end", [position, length], [known.type, U64], U64, body)
    return n.Index(base, wrapped, span)


def _first_row(base: n.Expr) -> n.Expr:
    if isinstance(base, n.Index):
        return n.Index(_first_row(base.base), n.Literal(0, None, base.span), base.span)
    return base


def _negative_names(cx: Context) -> set[str]:
    """The variables that are given a negative value, and are never added to."""
    tree = cx.definition.tree
    assignments, rising = list(flow.assignments(tree.body)), set[str]()
    # One that starts at 0 and is only subtracted from is negative too.
    others = {name for name, value in assignments if not _is_zero(value) and not _subtracts_from(name, value)}
    others |= {parameter.arg for parameter in flow.parameters(tree)}
    # Twice, since in a loop a variable may be read before the statement that adds to it.
    for _ in range(2):
        negative = set(cx.negative_parameters)
        for name, value in assignments:
            falling = {name} - others if _subtracts_from(name, value) else set()
            if _is_negative(cx, value, (negative | falling) - rising):
                negative.add(name)
            elif name in negative and name in flow.read([value]):
                rising.add(name)
    return negative - rising


def _is_zero(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value == 0


def _subtracts_from(name: str, node: ast.expr) -> bool:
    return (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Sub)
        and getattr(node.left, "id", None) == name
    )


def _is_negative(cx: Context, node: ast.expr, names: set[str]) -> bool:
    def negative(part: ast.expr) -> bool:
        return _is_negative(cx, part, names)

    match node:
        case ast.Name(name) if name in cx.locals and not cx.captured(node):
            return name in names
        case ast.UnaryOp(ast.USub() | ast.Invert(), operand) | ast.BinOp(ast.Constant(0), ast.Sub(), operand):
            return not negative(operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.BitAnd() as op, right):
            return negative(left) and negative(right) != isinstance(op, ast.Sub)
        case ast.BinOp(left, ast.Mult() | ast.FloorDiv() | ast.BitXor(), right):
            return negative(left) != negative(right)
        case ast.UnaryOp(ast.UAdd(), operand) | ast.Call(ast.Name("round"), [operand]):
            return negative(operand)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(exponent))):
            return negative(base) and exponent % 2 == 1
        case ast.BinOp(signed, ast.LShift() | ast.RShift(), _) | ast.BinOp(_, ast.Mod(), signed):
            return negative(signed)
        case ast.IfExp(_, chosen, other) | ast.BinOp(chosen, ast.BitOr(), other):
            return negative(chosen) or negative(other)
        case ast.Call(ast.Name("min" | "max") | ast.Attribute(attr="min" | "max"), args):
            return any(map(negative, args))
        case ast.Call(ast.Name("range"), [start, stop, *step]):
            ends_by_zero = negative(stop) or _is_zero(stop)
            return negative(start) and (ends_by_zero or any(map(negative, step)))
    with suppress(ValidationError):  # It is reported where it is translated.
        if isinstance(node, (ast.Constant, ast.Name, ast.Attribute, ast.Subscript)) and (
            outer := cx.captured(node)
        ):
            value = cx.unit.overrides.get(outer.name or "", outer.value)
            return isinstance(value, int) and value < 0
    return False
