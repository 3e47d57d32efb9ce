"""Python's operators in terms of vyre's. Where the two differ, a small function makes up the difference."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable
from math import ceil, floor, trunc
from typing import Any

from vyre_py.errors import Span, ValidationError
from vyre_py.gate import fixes
from vyre_py.ir import nodes as n
from vyre_py.ir.limits import MAX_CONSTANT_BITS
from vyre_py.ir.numbers import round_to
from vyre_py.ir.ops import LONGEST_PRODUCT
from vyre_py.ir.types import F64, I64, U64, ValueType
from vyre_py.pyfront import complexes, integers
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.origins import Facts, Origin
from vyre_py.pyfront.source import refusal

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
# For an i64 `a` and a u64 `b`, each with its result's type. Neither type holds both.
_NATURAL = "u64(select(a < 0, ~a, a))"
_SIGNED_FIRST = {
    "floor_div": (I64, f"let whole = i64({_NATURAL} / b); return select(a < 0, ~whole, whole);"),
    "floor_mod": (U64, f"let rest = {_NATURAL} % b; return select(a < 0, b - 1 - rest, rest);"),
    "min": (I64, "return select(a < 0, a, i64(min(u64(a), b)));"),
    "max": (U64, "return max(u64(max(a, 0)), b);"),
}
_REST = "let rest = i64(a % u64(abs(b))); let up = (rest != 0) & (b < 0);"
_UNSIGNED_FIRST = {
    "floor_div": (I64, f"{_REST} return i64(a / u64(abs(b))) * sign(b) - i64(up);"),
    "floor_mod": (I64, f"{_REST} return select(up, rest + b, rest);"),
    "min": (I64, "return select(b < 0, b, i64(min(a, u64(b))));"),
    "max": (U64, "return max(a, u64(max(b, 0)));"),
}
_METHODS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"},
    **{"<<": "lshift", ">>": "rshift", "&": "and", "|": "or", "^": "xor"},
    **{"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"},
}
_FUNCTIONS: dict[str, Any] = {each.__name__: each for each in (round, floor, ceil, trunc, int, float)}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def helper(
    cx: Context, name: str, args: list[n.Expr], types: list[ValueType], result: ValueType, body: str
) -> n.Call:
    """The call of a function of `a` and `b`, whose body is `.vyre` text."""
    parameters = ", ".join(f"{letter}: {type}" for letter, type in zip("ab", types, strict=False))
    wanted, span = "_".join([name, *dict.fromkeys(type.name for type in types)]), args[0].span
    args = [
        n.Call(type.name, (arg,), span)
        if type.lanes > 1 and cx.known(arg)[:2] == (type.element, False)
        else arg
        for arg, type in zip(args, types, strict=True)
    ]
    return n.Call(
        cx.unit.operator(wanted, f"({parameters}) -> {result} {{ {body} }}", span), tuple(args), span
    )


def _mixed(cx: Context, name: str, left: n.Expr, right: n.Expr) -> n.Expr | None:
    """The exact quotient, remainder or extreme, if the operands are of mixed signs."""
    integers.require_sign_bit(cx, left, right)
    if integers.of_mixed_signs(cx, left, right):
        unsigned, types, (result, body) = right, [I64, U64], _SIGNED_FIRST[name]
    elif integers.of_mixed_signs(cx, right, left):
        unsigned, types, (result, body) = left, [U64, I64], _UNSIGNED_FIRST[name]
    else:
        return None
    facts, origins = cx.origins.of(unsigned), sorted(map(cx.origin, (left, right)))
    if facts.origin is Origin.TYPED:
        if unsigned is left and name.startswith("floor"):
            return None
        call = helper(cx, name, [left, right], types, result, body)
        return cx.origins.mark(call, Facts(origins[0] if result is I64 else Origin.TYPED))
    if name.startswith("floor"):
        body = "if b == 0 { return 0; } " + body  # as for any i64
    call = helper(cx, name, [left, right], types, result, body)
    if result is U64 and facts.largest < math.inf:
        return cx.origins.mark(call, Facts(origins[origins[1] is not Origin.TYPED], U64.max))
    # A variable has no bound. Its running maximum is an i64, like the values that it is taken over.
    return call if result is I64 else integers.converted(cx, call, I64)


def fold(cx: Context, function: Callable[..., Any], operands: list[n.Expr], span: Span) -> n.Expr | None:
    """What Python computes, if the operands are untyped constants."""
    values = []
    for operand in operands:
        known, instance = cx.known(operand), cx.origins.of(operand).instance
        if not known.untyped or known.constant is None:
            return None
        if instance is not None and known.constant.__ne__(instance):  # It only stands for its class.
            return None
        values.append(known.constant if instance is None else instance)
    try:
        result = function(*values)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise refusal(f"this constant cannot be computed: {error}", "change its operands", span) from None
    if isinstance(result, complex):
        raise refusal("this constant is not a real number", "change its operands", span)
    for operand in operands:
        cx.rely_on(operand)
    return cx.number("this", result, span)


def overloaded(cx: Context, name: str, operands: list[n.Expr], span: Span) -> n.Expr | None:
    """What Python computes, if an operand's class defines the operator `__name__` anew, as `IntFlag` does."""
    methods = f"__{name}__", f"__{_MIRRORED.get(name, 'r' + name)}__"
    for operand, method in zip(operands, methods, strict=False):
        instance = cx.origins.of(operand).instance
        kind, plain = type(instance), int if isinstance(instance, int) else float
        if instance is None or getattr(kind, method, None) is getattr(plain, method, None):
            continue
        if folded := fold(cx, _FUNCTIONS.get(name) or getattr(operator, f"__{name}__"), operands, span):
            return folded
        if not _keeps_bits(cx, kind, name, operands):
            fix = f"compute this outside the kernel; or write {plain.__name__}(x), which drops its class"
            raise refusal(f"`{kind.__name__}` has its own `{method}`, which a kernel cannot run", fix, span)
        left, right = integers.alike(cx, operands, may_wrap=True)
        result = n.Binary(next(symbol for symbol in "&|^" if _METHODS[symbol] == name), left, right, span)
        facts = cx.origins.of(result)
        is_typed = facts.origin is Origin.TYPED
        return result if is_typed else cx.origins.mark(result, facts._replace(instance=instance))
    return None


def _keeps_bits(cx: Context, kind: type, name: str, operands: list[n.Expr]) -> bool:
    """A flag's `&`, `|` and `^` are an `int`'s, unless it drops unknown bits or the result is negative."""
    if name not in ("and", "or", "xor") or getattr(kind, "_boundary_", enum.CONFORM) is enum.CONFORM:
        return False
    is_flags = getattr(kind, f"__{name}__") is getattr(enum.Flag, f"__{name}__")
    return is_flags and (name == "and" or not any(integers.is_plain(cx, each, I64) for each in operands))


def _fold_unrounded(
    cx: Context, function: Callable[..., Any], operands: list[n.Expr], span: Span
) -> n.Expr | None:
    """`fold`, where vyre would first round an integer to a float. Python compares and divides it exactly."""
    constants = [cx.known(operand).constant for operand in operands]
    if any(isinstance(each, int) and round_to(F64, each) != each for each in constants):
        return fold(cx, function, operands, span)
    return None


def binary(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    if complexes.common_type(cx, [left, right]):
        return complexes.binary(cx, symbol, left, right, span)
    if own := overloaded(cx, _METHODS[symbol], [left, right], span):
        return own
    if symbol == "/":
        return _divide(cx, left, right, span)
    if symbol in ("//", "%"):
        return _floored(cx, symbol, left, right, span)
    if symbol in ("<<", ">>"):
        return _shift(cx, symbol, left, right, span)
    if symbol == "**":
        return _power(cx, left, right, span)
    if symbol == "&" and any(I64.max < (cx.known(each).constant or 0) for each in (left, right)):
        left, right = integers.fitted(cx, left, U64), integers.fitted(cx, right, U64)
    left, right = integers.alike(cx, [left, right], may_wrap=True)
    result = n.Binary(symbol, left, right, span)
    return integers.signed(cx, result) if symbol == "-" else result


def dot(cx: Context, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    if any(cx.checker.memory(side) or cx.known(side).type.lanes == 1 for side in (left, right)):
        raise refusal("in a kernel, `@` takes two vectors", "write a loop, or use vy.mma", span)
    cx.unit.reserve("vector_sum")
    return n.Call("vector_sum", (n.Binary("*", left, right, span),), span)


def _divide(cx: Context, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    known = [cx.known(left), cx.known(right)]
    if any(each.type.is_float for each in known):
        return n.Binary("/", left, right, span)
    if all(each.untyped and each.constant is not None for each in known):
        in_floats = n.Binary("/", n.Binary("*", n.Literal(1.0, None, span), left, span), right, span)
        return _fold_unrounded(cx, operator.truediv, [left, right], span) or in_floats
    type = cx.checker.common([left, right])
    types = [type if each.untyped else each.type for each in known]
    fix = f"{fixes.for_operands(types, F64.with_lanes(type.lanes), span)}; or write `//`, which rounds down"
    raise refusal(f"`/` would give a float, and its operands are {type}", fix, span)


def _floored(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    name = "floor_div" if symbol == "//" else "floor_mod"
    if mixed := _mixed(cx, name, left, right):
        return mixed
    left, right = integers.alike(cx, [left, right])
    plain = n.Binary("/" if symbol == "//" else "%", left, right, span)
    type = cx.checker.common([left, right])
    known = [cx.known(left), cx.known(right)]
    are_natural = all(each.constant is not None and each.constant >= 0 for each in known)
    is_unsigned = type.kind == "unsigned" and not all(each.untyped for each in known)
    if type.kind == "bool" or is_unsigned or (are_natural and type.is_integer):
        return plain
    if folded := fold(cx, operator.floordiv if symbol == "//" else operator.mod, [left, right], span):
        return folded
    body = (_FLOAT_BODIES if type.is_float else _INTEGER_BODIES)[name]
    return helper(cx, name, [left, right], [cx.checker.common([left, right], f"`{symbol}`")] * 2, type, body)


def _shift(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    plain = n.Binary(symbol, left, right, span)
    value, count = cx.known(left), cx.known(right)
    if count.constant is not None and count.constant < 0:
        raise refusal("this shift count is negative", "shift the other way", span)
    result = cx.known(plain)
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
    return cx.origins.mark(
        helper(cx, name, [left, right], [type, count.type], type, body), Facts(cx.origin(left))
    )


def _bounded_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and abs(base) > 1 and exponent * math.log2(abs(base)) > MAX_CONSTANT_BITS:
        raise OverflowError("it is too large")
    return base**exponent


def _power(cx: Context, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    if folded := fold(cx, _bounded_power, [left, right], span):
        return folded
    type, exponent = cx.known(left).type, cx.known(right)
    if isinstance(exponent.constant, int) and 0 <= exponent.constant <= LONGEST_PRODUCT:
        cx.rely_on(right)
        body = f"return {' * '.join('a' * exponent.constant) or 1};"
        return helper(cx, f"power{exponent.constant}", [left], [type], type, body)
    if cx.checker.common([left, right]).is_float:
        return n.Call("pow", (left, right), span)
    fix = f"use a constant exponent from 0 to {LONGEST_PRODUCT}, a shift, or floats"
    raise refusal("`**` cannot take these integers", fix, span)


def integer_extreme(cx: Context, name: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    for value, limit in ((left, right), (right, left)):
        if name == "max" and _is_zero(limit):
            require_sign(cx, value, span)
    return _mixed(cx, name, left, right) or n.Call(name, tuple(integers.alike(cx, [left, right])), span)


def require_sign(cx: Context, value: n.Expr, span: Span) -> None:
    """`max(a - b, 0)` and `abs(a - b)` are written for a difference that can be negative."""
    if integers.is_unsigned_difference(cx, value) and integers.wraps(cx, value):
        raise _never_negative(cx.known(value).type, span)


def _is_zero(node: n.Expr) -> bool:
    return isinstance(node, n.Literal) and node.value == 0


def _never_negative(type: ValueType, span: Span) -> ValidationError:
    fix = f"make it signed before anything is subtracted: {fixes.conversion([type], I64, span)}"
    return refusal(f"a {type} is never negative: below 0 it wraps", fix, span)


def extreme(cx: Context, name: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    """Python's `min` and `max` keep their first operand unless the second beats it, NaN or not."""
    if complexes.common_type(cx, [left, right]):
        raise refusal("complex numbers have no order", "compare z.real, z.imag or abs(z)", span)
    if any(cx.origins.of(each).instance is not None for each in (left, right)):
        if folded := fold(cx, min if name == "min" else max, [left, right], span):
            return folded
        overloaded(cx, "lt" if name == "min" else "gt", [right, left], span)
    if not cx.checker.common([left, right]).is_float:
        return integer_extreme(cx, name, left, right, span)
    if folded := fold(cx, min if name == "min" else max, [left, right], span):
        return folded
    type = cx.checker.common([left, right], f"`{name}`")
    call = helper(cx, f"first_{name}", [left, right], [type, type], type, _FLOAT_BODIES[f"first_{name}"])
    return cx.origins.mark(call, cx.origins.choice([left, right]))


def compare(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    if complexes.common_type(cx, [left, right]):
        return complexes.binary(cx, symbol, left, right, span)
    if own := overloaded(cx, _METHODS[symbol], [left, right], span):
        return own
    value, limit = (left, right) if symbol in ("<", ">=") else (right, left)
    if symbol not in ("==", "!=") and _is_zero(limit):
        known = cx.known(value)
        if known.type.kind == "unsigned" and known.constant is None and integers.wraps(cx, value):
            raise _never_negative(known.type, span)
    function = getattr(operator, _METHODS[symbol])
    if symbol not in ("==", "!="):
        integers.require_sign_bit(cx, left, right)
    if integers.of_mixed_signs(cx, left, right) or integers.of_mixed_signs(cx, right, left):
        return _compare_mixed(cx, symbol, [cx.pin(left), cx.pin(right)], span)
    has_float = any(cx.known(operand).type.is_float for operand in (left, right))
    if has_float and (folded := _fold_unrounded(cx, function, [left, right], span)):
        return folded
    a, b = cx.known(left), cx.known(right)
    if has_float and a.untyped and b.untyped and None in (a.constant, b.constant) and a.type.lanes == 1:
        left = n.Call("f64", (left,), span)  # With no context they would be compared in f32.
    left, right = integers.alike(cx, [left, right])
    return n.Binary(symbol, left, right, span)


def _compare_mixed(cx: Context, symbol: str, operands: list[n.Expr], span: Span) -> n.Expr:
    """A negative operand is the lesser. Any other is compared as a `u64`."""
    side = [cx.known(operand).type for operand in operands].index(I64)
    signed = n.Call("i64", (operands[side],), span)
    is_negative = n.Binary("<", signed, n.Literal(0, None, span), span)
    if_negative = getattr(operator, _METHODS[symbol])(*((0, -1) if side else (-1, 0)))
    operands[side] = n.Call("u64", (signed,), span)
    otherwise = n.Binary(symbol, operands[0], operands[1], span)
    return n.Call("select", (is_negative, n.Literal(if_negative, None, span), otherwise), span)


def unary(cx: Context, name: str, operand: n.Expr, span: Span) -> n.Expr:
    if complexes.common_type(cx, [operand]):
        return complexes.applied(cx, name, operand, span)
    if own := overloaded(cx, name, [operand], span):
        return own
    if name == "pos":
        return cx.origins.mark(operand, cx.origins.of(operand)._replace(instance=None))
    if name == "invert":
        return integers.signed(cx, n.Unary("~", operand, span))
    result = integers.signed(cx, n.Unary("-", operand, span))
    known = cx.known(result)
    if known.type.kind == "unsigned" and not known.untyped and known.constant != 0:
        fix = f"make it signed first: {fixes.conversion([known.type], I64, span)}; or write `0 - x` to wrap"
        raise refusal(f"a {known.type} cannot be negative", fix, span)
    return result
