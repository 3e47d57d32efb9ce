"""Complex numbers: structs of `real` and `imag`, with a small function for each operator."""

from __future__ import annotations

import cmath
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vyre_py.errors import Span
from vyre_py.gate import fixes
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.ops import LONGEST_PRODUCT
from vyre_py.ir.structs import COMPLEX, StructType
from vyre_py.ir.types import BOOL, F32, F64, ValueType
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.source import refusal
from vyre_py.pyfront.unit import number

# In these, Z is the complex type. In a name, `c` stands for a complex operand and `r` for a real one.
_BODIES = {
    "add_cc": "return Z(a.real + b.real, a.imag + b.imag);",
    "add_cr": "return Z(a.real + b, a.imag);",
    "add_rc": "return Z(a + b.real, b.imag);",
    "sub_cc": "return Z(a.real - b.real, a.imag - b.imag);",
    "sub_cr": "return Z(a.real - b, a.imag);",
    "sub_rc": "return Z(a - b.real, 0 - b.imag);",
    "mul_cc": "return Z(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real);",
    "mul_cr": "return Z(a.real * b, a.imag * b);",
    "mul_rc": "return Z(a * b.real, a * b.imag);",
    "truediv_cr": "return Z(a.real / b, a.imag / b);",
    # Smith's method, in which no square can overflow.
    "truediv_cc": """
        if abs(b.real) >= abs(b.imag) {
            let ratio = select(b.real == 0, 0, b.imag / b.real);
            let whole = b.real + b.imag * ratio;
            return Z((a.real + a.imag * ratio) / whole, (a.imag - a.real * ratio) / whole);
        }
        let ratio = b.real / b.imag;
        let whole = b.real * ratio + b.imag;
        return Z((a.real * ratio + a.imag) / whole, (a.imag * ratio - a.real) / whole);""",
    "eq_cc": "return (a.real == b.real) & (a.imag == b.imag);",
    "ne_cc": "return (a.real != b.real) | (a.imag != b.imag);",
    "neg_c": "return Z(-a.real, -a.imag);",
    "conjugate_c": "return Z(a.real, -a.imag);",
    "abs_c": "return hypot(a.real, a.imag);",
    "phase_c": "return atan2(a.imag, a.real);",
    "is_nan_c": "return is_nan(a.real) | is_nan(a.imag);",
    "is_inf_c": "return is_inf(a.real) | is_inf(a.imag);",
    "is_finite_c": "return is_finite(a.real) & is_finite(a.imag);",
    "rect_rr": "return Z(a * cos(b), a * sin(b));",
    "exp_c": """
        let whole = exp(a.real);
        return Z(whole * cos(a.imag), select(a.imag == 0, a.imag, whole * sin(a.imag)));""",
    "log_c": "return Z(log(hypot(a.real, a.imag)), atan2(a.imag, a.real));",
    "sin_c": "return Z(sin(a.real) * cosh(a.imag), cos(a.real) * sinh(a.imag));",
    "cos_c": "return Z(cos(a.real) * cosh(a.imag), -sin(a.real) * sinh(a.imag));",
    # The part that is found by a sum has no cancellation, and the other follows from it.
    "sqrt_c": """
        let whole = sqrt(0.5 * abs(a.real) + hypot(0.5 * a.real, 0.5 * a.imag));
        let rest = select(whole == 0, 0, abs(a.imag) / (2 * whole));
        return select(a.real < 0, Z(rest, copysign(whole, a.imag)), Z(whole, copysign(rest, a.imag)));""",
    "pow_cc": """
        if (a.real == 0) & (a.imag == 0) { return Z(pow(abs(a.real), b.real), 0); }
        let near = Z(log(hypot(a.real, a.imag)), atan2(a.imag, a.real));
        let whole = exp(b.real * near.real - b.imag * near.imag);
        let rest = b.real * near.imag + b.imag * near.real;
        return Z(whole * cos(rest), whole * sin(rest));""",
}
_REAL_RESULTS = ("abs", "phase")
_TRUTHS = ("eq", "ne", "is_nan", "is_inf", "is_finite")
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "**": "pow", "==": "eq", "!=": "ne"}
_SUMS = ("subgroup_add", "subgroup_scan_add", "workgroup_add", "workgroup_scan_add")
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_OPERATORS.values(), "neg", "abs")},
    **{name: getattr(cmath, name) for name in ("phase", "rect", "exp", "log", "sin", "cos", "sqrt")},
    **{f"is_{name}": getattr(cmath, f"is{name}") for name in ("nan", "inf", "finite")},
    "conjugate": lambda z: z.conjugate(),
}


def is_number(value: object) -> bool:
    return isinstance(value, (complex, np.complexfloating))


def of_parts(cx: Context, part: ValueType, span: Span | None) -> ValueType:
    return cx.unit.declared(COMPLEX[part], span)


def part_of(type: ValueType) -> ValueType:
    assert isinstance(type, StructType)
    return type.fields[0].type


def constant(cx: Context, value: Any, span: Span, type: ValueType | None = None) -> n.Expr:
    """Python's own takes the type of its context. With none it is a complex64, as a float is an `f32`."""
    if isinstance(value, np.generic):
        type = of_parts(cx, F32 if value.itemsize == 8 else F64, span)
    parts = [number("this", float(part), span) for part in (value.real, value.imag)]
    node = n.Call((type or of_parts(cx, F32, span)).name, tuple(parts), span)
    if not type:
        cx.unit.plain_complex[id(node)] = node, complex(value)
    return node


def plain_value(cx: Context, node: n.Expr) -> complex | None:
    return cx.unit.plain_complex.get(id(node), (None, None))[1]


def _complex_type(cx: Context, node: n.Expr) -> ValueType | None:
    checked = cx.checker.check(node) if cx.unit.structs else None
    type = checked.type if isinstance(checked, t.Expr) else None
    return type if isinstance(type, StructType) and type.is_complex else None


def common_type(cx: Context, nodes: Sequence[n.Expr]) -> ValueType | None:
    """If any of them is complex, the type that they take together."""
    types = [(type, node) for node in nodes if (type := _complex_type(cx, node))]
    if written := [type for type, node in types if plain_value(cx, node) is None]:
        return written[0]
    if not types:
        return None
    is_wide = any(isinstance(each := cx.checker.check(node), t.Expr) and each.type is F64 for node in nodes)
    return of_parts(cx, F64 if is_wide else F32, nodes[0].span)


def fitted(cx: Context, node: n.Expr, type: ValueType) -> n.Expr:
    """A plain complex number, or a real one that loses nothing, as `type`. The gate refuses the rest."""
    span, own = node.span, cx.unit.declared(type, node.span)
    if (plain := plain_value(cx, node)) is not None and span:
        return constant(cx, plain, span, own)
    if not cx.checker.memory(node) and _is_real(cx, node, type):
        return n.Call(own.name, (node, n.Literal(0, None, span)), span)
    return node


def _is_real(cx: Context, node: n.Expr, type: ValueType) -> bool:
    known = cx.known(node)
    return known.untyped or known.type is part_of(type)


def converted(cx: Context, node: n.Expr, type: ValueType, span: Span) -> n.Expr:
    """`np.complex128(x)`"""
    if plain_value(cx, node) is not None:
        return fitted(cx, node, type)
    if not _complex_type(cx, node):
        return fitted(cx, n.Call(part_of(type).name, (node,), span), type)
    source = cx.pin(node)
    parts = [n.Call(part_of(type).name, (n.field_of(source, name, span),), span) for name in ("real", "imag")]
    return n.Call(type.name, tuple(parts), span)


def _folded(cx: Context, name: str, args: Sequence[n.Expr], span: Span) -> n.Expr | None:
    values = []
    for arg in args:
        plain, known = plain_value(cx, arg), cx.known(arg)
        if plain is None and not (known.untyped and known.constant is not None):
            return None
        values.append(known.constant if plain is None else plain)
    try:
        result = _IN_PYTHON[name](*values)
    except (ArithmeticError, ValueError) as error:
        raise refusal(f"this constant cannot be computed: {error}", "change its operands", span) from None
    for arg in args:
        if plain_value(cx, arg) is None:
            cx.rely_on(arg)
    return constant(cx, result, span) if is_number(result) else cx.number("this", result, span)


def operation(cx: Context, name: str, args: Sequence[n.Expr], type: ValueType, span: Span) -> n.Expr:
    """A call of the function `name` of `_BODIES`. Where it has none for a real operand, that is widened."""
    if folded := _folded(cx, name, args, span):
        return folded
    for arg in args:
        if plain_value(cx, arg) is None and cx.known(arg).type is not type and not _is_real(cx, arg, type):
            raise _mismatch(cx.known(arg).type, type, span)
    kinds = "".join("c" if _complex_type(cx, arg) else "r" for arg in args)
    kinds = kinds if f"{name}_{kinds}" in _BODIES else "c" * len(args)
    types = [type if kind == "c" else part_of(type) for kind in kinds]
    args = [fitted(cx, arg, type) if kind == "c" else arg for arg, kind in zip(args, kinds, strict=True)]
    result = BOOL if name in _TRUTHS else part_of(type) if name in _REAL_RESULTS else type
    body = _BODIES[f"{name}_{kinds}"].replace("Z(", f"{type}(")
    if "hypot" in body:
        cx.unit.reserve("hypot")
    parameters = ", ".join(f"{letter}: {each}" for letter, each in zip("ab", types, strict=False))
    wanted = "_".join([name, *dict.fromkeys(each.name for each in types)])
    return n.Call(
        cx.unit.operator(wanted, f"({parameters}) -> {result} {{ {body} }}", span), tuple(args), span
    )


def _mismatch(given: ValueType, type: ValueType, span: Span) -> Exception:
    if isinstance(given, StructType) and given.is_complex:
        fix = "convert the complex64 operand: np.complex128(z); start a variable as np.complex128(0), not 0j"
    elif given.is_struct or given.lanes > 1:
        fix = "take one field or lane of it"
    else:
        fix = f"convert the {given} operand: {fixes.conversion([given], part_of(type), span)}"
        fix += "; or the other: np.complex128(z)" * (given is F64)
    return refusal(f"the operands differ in type: {type} and {given}", fix, span)


def binary(cx: Context, symbol: str, left: n.Expr, right: n.Expr, span: Span) -> n.Expr:
    type = common_type(cx, [left, right])
    if symbol not in _OPERATORS or type is None:
        raise refusal(f"complex numbers have no `{symbol}`", "use z.real, z.imag or abs(z)", span)
    exponent = cx.known(right).constant if symbol == "**" and plain_value(cx, left) is None else None
    if not (isinstance(exponent, int) and abs(exponent) <= LONGEST_PRODUCT):
        return operation(cx, _OPERATORS[symbol], [left, right], type, span)
    cx.rely_on(right)
    one = constant(cx, 1, span, type)
    base = product = cx.temporary(left) if abs(exponent) != 1 else left
    for _ in range(abs(exponent) - 1):
        product = operation(cx, "mul", [product, base], type, span)
    return (
        product if exponent > 0 else operation(cx, "truediv", [one, product], type, span) if exponent else one
    )


def applied(cx: Context, name: str, operand: n.Expr, span: Span) -> n.Expr:
    return operand if name == "pos" else call(cx, "~" if name == "invert" else name, [operand], span)


def call(cx: Context, name: str, args: Sequence[n.Expr], span: Span) -> n.Expr:
    """A function that is given a complex number, by its name in the language."""
    type = common_type(cx, args)
    assert type
    if name == "pow" and len(args) == 2:
        return binary(cx, "**", args[0], args[1], span)
    if name in _SUMS and len(args) == 1:
        value = cx.pin(fitted(cx, args[0], type))
        parts = tuple([n.field_of(value, part, span) for part in ("real", "imag")])
        sums = cx.temporary(n.Call(name, (n.Call(f"{part_of(type)}x2", parts, span),), span))
        return n.Call(type.name, tuple([n.Index(sums, n.Literal(k, None, span), span) for k in (0, 1)]), span)
    if f"{name}_{'c' * len(args)}" not in _BODIES:
        fix = "write it with z.real and z.imag, or with exp, log, sqrt, sin and cos, which do"
        raise refusal(f"in a kernel, `{name}` takes no complex number", fix, span)
    return operation(cx, name, args, type, span)
