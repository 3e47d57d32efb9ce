"""Python's operators in terms of vyre's. Where the two differ, a small function makes up the difference."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from vyre_py.errors import Span, ValidationError
from vyre_py.ir import nodes as n
from vyre_py.ir.limits import MAX_CONSTANT_BITS
from vyre_py.ir.numbers import round_to
from vyre_py.ir.ops import BINARY_OPS
from vyre_py.ir.types import BOOL, F64, I64, U64, ValueType
from vyre_py.pyfront import integers
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.origins import Origin
from vyre_py.pyfront.source import refusal
from vyre_py.pyfront.unit import number

_LARGEST_EXPONENT = 16

# `rest` has the dividend's sign. Python's has the divisor's, and its quotient is then one less.
_ROUNDED_UP = "let rest = a % b; let up = (rest != 0) & ((rest < 0) != (b < 0));"
_INTEGER_BODIES = {
    "floor_div": f"{_ROUNDED_UP} return select(up, a / b - 1, a / b);",
    "floor_mod": f"{_ROUNDED_UP} return select(up, rest + b, rest);",
}
_FLOAT_BODIES = {
    "floor_div": f"""{_ROUNDED_UP}
        let near = (a - rest) / b - select(up, 1, 0);
        let whole = floor(near);
        return select(near == 0, copysign(0, a / b), select(near - whole > 0.5, whole + 1, whole));""",
    "floor_mod": f"{_ROUNDED_UP} return select(rest == 0, copysign(0, b), select(up, rest + b, rest));",
    "first_min": "return select(b < a, b, a);",
    "first_max": "return select(b > a, b, a);",
}
# For a plain integer {s} that may be negative, and a {u} that is declared u64. Neither type holds both.
_MIXED_RESULTS = {
    "floor_div": (I64, "select({s} < 0, ~i64(u64(~{s}) / {u}), i64(u64({s}) / {u}))"),
    "floor_mod": (U64, "select({s} < 0, {u} - 1 - u64(~{s}) % {u}, u64({s}) % {u})"),
    "min": (I64, "select({s} < 0, {s}, i64(min(u64({s}), {u})))"),
    "max": (U64, "max(u64(max({s}, 0)), {u})"),
    "lt": (BOOL, "({s} < 0) | (u64({s}) < {u})"),
    "le": (BOOL, "({s} < 0) | (u64({s}) <= {u})"),
    "ne": (BOOL, "({s} < 0) | (u64({s}) != {u})"),
    "gt": (BOOL, "({s} >= 0) & (u64({s}) > {u})"),
    "ge": (BOOL, "({s} >= 0) & (u64({s}) >= {u})"),
    "eq": (BOOL, "({s} >= 0) & (u64({s}) == {u})"),
}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"} | {
    name: name for name in ("min", "max", "eq", "ne")
}


def _call(
    cx: Context,
    name: str,
    types: list[ValueType],
    result: ValueType,
    body: str,
    args: list[n.Expr],
    span: Span,
) -> n.Call:
    parameters = ", ".join(f"{letter}: {type}" for letter, type in zip("ab", types, strict=False))
    wanted = "_".join([name, *dict.fromkeys(type.name for type in types)])
    text = cx.unit.with_own_names(f"({parameters}) -> {result} {{ {body} }}", "a b rest up near whole")
    return n.Call(cx.unit.operator(wanted, text, span), tuple(args), span)


def _mixed(cx: Context, name: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr | None:
    """One of `_MIXED_RESULTS`, if these are its operands."""
    if integers.is_plain(cx, left, I64) and integers.is_typed_u64(cx, right):
        result, text = _MIXED_RESULTS[name]
        plain, types, text = left, [I64, U64], text.format(s="a", u="b")
    elif name in _MIRRORED and integers.is_plain(cx, right, I64) and integers.is_typed_u64(cx, left):
        result, text = _MIXED_RESULTS[_MIRRORED[name]]
        plain, types, text = right, [U64, I64], text.format(s="b", u="a")
    else:
        return None
    call = _call(cx, name, types, result, f"return {text};", [left, right], span)
    return cx.origins.mark(call, cx.origins.of(plain) if result is I64 else Origin.TYPED)


def fold(cx: Context, function: Callable[..., Any], operands: list[n.Expr], span: Span) -> n.Expr | None:
    """What Python computes, if the operands are untyped constants."""
    known = [cx.types.value(operand) for operand in operands]
    if not all(each.untyped and each.constant is not None for each in known):
        return None
    try:
        result = function(*[each.constant for each in known])
    except (ArithmeticError, ValueError) as error:
        raise refusal(f"this constant cannot be computed: {error}", "change its operands", span) from None
    if isinstance(result, complex):
        raise refusal("this constant is not a real number", "change its operands", span)
    for operand, each in zip(operands, known, strict=True):
        if each.constant == each.constant and any(isinstance(part, n.Name) for part in n.walk(operand)):
            # The program no longer shows the dependence, so it must refuse an override.
            same = n.Binary("==", operand, number("this", each.constant, span), span)
            text = n.Text("Python computed with this value; change it with the kernel's with_constants", span)
            cx.out.append(n.Evaluate(n.Call("static_assert", (same, text), span), span))
    return number("this", result, span)


def _fold_unrounded(
    cx: Context, function: Callable[..., Any], operands: list[n.Expr], span: Span
) -> n.Expr | None:
    """`fold`, where vyre would first round an integer to a float. Python compares and divides it exactly."""
    constants = [cx.types.value(operand).constant for operand in operands]
    if any(isinstance(each, int) and round_to(F64, each) != each for each in constants):
        return fold(cx, function, operands, span)
    return None


def binary(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    if symbol == "/":
        return _divide(cx, left, right, span)
    if symbol in ("//", "%"):
        return _floored(cx, symbol, left, right, span)
    if symbol in ("<<", ">>"):
        return cx.origins.mark(_shift(cx, symbol, left, right, span), cx.origins.of(left))
    if symbol == "**":
        return _power(cx, left, right, span)
    left, right = integers.alike(cx, [left, right], may_wrap=True)
    result = n.Binary(symbol, left, right, span)
    return integers.signed(cx, result) if symbol == "-" else result


def _divide(cx: Context, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    type = cx.types.common([left, right])
    if type.is_float:
        return n.Binary("/", left, right, span)
    if all(known.untyped and known.constant is not None for known in map(cx.types.value, (left, right))):
        in_floats = n.Binary("/", n.Binary("*", n.Literal(1.0, None, span), left, span), right, span)
        return _fold_unrounded(cx, operator.truediv, [left, right], span) or in_floats
    fix = "write `//` for a whole quotient, or convert first: vy.f32(a) / vy.f32(b)"
    raise refusal(f"`/` would give a float, and its operands are {type}", fix, span)


def _floored(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    name = "floor_div" if symbol == "//" else "floor_mod"
    if mixed := _mixed(cx, name, left, right, span):
        return mixed
    left, right = integers.alike(cx, [left, right])
    plain = n.Binary("/" if symbol == "//" else "%", left, right, span)
    type = cx.types.common([left, right])
    known = [cx.types.value(left), cx.types.value(right)]
    are_natural = all(each.constant is not None and each.constant >= 0 for each in known)
    is_unsigned = type.kind == "unsigned" and not all(each.untyped for each in known)
    if type.kind == "bool" or is_unsigned or (are_natural and type.is_integer):
        return plain
    if folded := fold(cx, operator.floordiv if symbol == "//" else operator.mod, [left, right], span):
        return folded
    body = (_FLOAT_BODIES if type.is_float else _INTEGER_BODIES)[name]
    return _call(cx, name, [type, type], type, body, [left, right], span)


def _shift(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    plain = n.Binary(symbol, left, right, span)
    value, count = cx.types.value(left), cx.types.value(right)
    if count.constant is not None and count.constant < 0:
        raise refusal("this shift count is negative", "shift the other way", span)
    result = cx.types.value(plain)
    if result.untyped and result.constant is not None:
        return plain
    type = result.type
    if count.constant is not None and count.constant < type.bits and not value.untyped:
        return plain
    if symbol == ">>" and type.is_signed:
        body = f"return a >> min(u64(b), {type.bits - 1});"
    else:
        body = f"return select(u64(b) < {type.bits}, a {symbol} b, 0);"
    name = "shift_left" if symbol == "<<" else "shift_right"
    return _call(cx, name, [type, count.type], type, body, [left, right], span)


def _bounded_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_CONSTANT_BITS:
        raise OverflowError("it is too large")
    return base**exponent


def _power(cx: Context, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    if folded := fold(cx, _bounded_power, [left, right], span):
        return folded
    type, exponent = cx.types.value(left).type, cx.types.value(right)
    if isinstance(exponent.constant, int) and 0 <= exponent.constant <= _LARGEST_EXPONENT:
        fold(cx, int, [right], span)
        body = f"return {' * '.join('a' * exponent.constant) or 1};"
        return _call(cx, f"power{exponent.constant}", [type], type, body, [left], span)
    if cx.types.common([left, right]).is_float:
        return n.Call("pow", (left, right), span)
    fix = f"use a constant exponent from 0 to {_LARGEST_EXPONENT}, a shift, or floats"
    raise refusal("`**` cannot take these integers", fix, span)


def integer_extreme(cx: Context, name: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    for value, limit in ((left, right), (right, left)):
        if name == "max" and _is_zero(limit):
            require_sign(cx, value, span)
    return _mixed(cx, name, left, right, span) or n.Call(name, tuple(integers.alike(cx, [left, right])), span)


def require_sign(cx: Context, value: n.Expr, span: Span) -> None:
    """`max(a - b, 0)` and `abs(a - b)` are written for a difference that can be negative."""
    if integers.is_unsigned_difference(cx, value) and integers.wraps(cx, value):
        raise _never_negative(cx.types.value(value).type, span)


def _is_zero(node: n.Expr) -> bool:
    return isinstance(node, n.Literal) and node.value == 0


def _never_negative(type: ValueType, span: Span) -> ValidationError:
    fix = "make it signed before anything is subtracted, as in vy.i64(n) - 1"
    return refusal(f"a {type} is never negative: below 0 it wraps", fix, span)


def extreme(cx: Context, name: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    """Python's `min` and `max` keep their first operand unless the second beats it, NaN or not."""
    type = cx.types.common([left, right])
    if not type.is_float:
        return integer_extreme(cx, name, left, right, span)
    folded = fold(cx, min if name == "min" else max, [left, right], span)
    body = _FLOAT_BODIES[f"first_{name}"]
    return folded or _call(cx, f"first_{name}", [type, type], type, body, [left, right], span)


def compare(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    value, limit = (left, right) if symbol in ("<", ">=") else (right, left)
    if symbol not in ("==", "!=") and _is_zero(limit):
        known = cx.types.value(value)
        if known.type.kind == "unsigned" and known.constant is None and integers.wraps(cx, value):
            raise _never_negative(known.type, span)
    name = BINARY_OPS[symbol].name
    if mixed := _mixed(cx, name, left, right, span):
        return mixed
    has_float = any(cx.types.value(operand).type.is_float for operand in (left, right))
    if has_float and (folded := _fold_unrounded(cx, getattr(operator, name), [left, right], span)):
        return folded
    left, right = integers.alike(cx, [left, right])
    return n.Binary(symbol, left, right, span)


def negate(cx: Context, operand: n.Expr, span: Span) -> n.Expr:
    result = integers.signed(cx, n.Unary("-", operand, span))
    known = cx.types.value(result)
    if known.type.kind == "unsigned" and not known.untyped and known.constant != 0:
        fix = "make it signed first, as in -vy.i64(x), or write `0 - x` to wrap"
        raise refusal(f"a {known.type} cannot be negative", fix, span)
    return result


def address(cx: Context, position: n.Expr) -> n.Expr:
    """As in text, what a thread at an edge computes from its id is out of range below zero."""
    return integers.fitted(cx, position, U64) if cx.origins.of(position) is Origin.ID else position


def index(cx: Context, base: n.Expr, position: n.Expr, span: Span) -> n.Expr:
    """`base[position]`, where a negative position counts from the end, unless it comes from an id."""
    position = address(cx, position)
    known = cx.types.value(position)
    if not known.type.is_signed or known.type.lanes > 1 or (known.constant or 0) > 0 or known.constant == 0:
        return n.Index(base, position, span)
    length: n.Expr
    if cx.types.memory(base):
        length = n.Call("len", (_first_row(base),), span)
    else:
        length = n.Literal(cx.types.value(base).type.lanes, None, span)
    if isinstance(position, n.Literal):
        return n.Index(base, n.Binary("-", length, n.Literal(-position.value, None, span), span), span)
    body = "return u64(a) + select(a < 0, b, 0);"
    return n.Index(base, _call(cx, "from_end", [known.type, U64], U64, body, [position, length], span), span)


def _first_row(base: n.Expr) -> n.Expr:
    if isinstance(base, n.Index):
        return n.Index(_first_row(base.base), n.Literal(0, None, base.span), base.span)
    return base
