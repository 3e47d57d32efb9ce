"""Translates the calls that make a struct or a complex number, their methods, and `cmath`."""

from __future__ import annotations

import ast
import cmath
import inspect
from typing import Any

import numpy as np

from vyre_py.ir import nodes as n
from vyre_py.ir.structs import StructType
from vyre_py.ir.types import F32, F64, ValueType
from vyre_py.pyfront import complexes, integers, records, structs
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.expressions import expression, operands, type_named

_FUNCTIONS: list[tuple[Any, str]] = [
    *((getattr(cmath, name), name) for name in ("exp", "log", "sqrt", "sin", "cos", "phase", "rect")),
    *((getattr(cmath, f"is{name}"), f"is_{name}") for name in ("nan", "inf", "finite")),
    *((np.conjugate, "conjugate"), (np.angle, "phase"), (np.real, "real"), (np.imag, "imag")),
]


def call(cx: Context, node: ast.Call) -> n.Expr | None:
    """None for any other call."""
    outer = cx.captured(node.func)
    if outer is None and isinstance(node.func, ast.Attribute):
        is_method = node.func.attr in ("copy", "conj", "conjugate") and not (node.args or node.keywords)
        return _method(cx, node.func) if is_method else None
    if outer is None:
        return None
    if outer.value is complex:
        return _complex(cx, node)
    if name := next((name for function, name in _FUNCTIONS if function is outer.value), None):
        return _function(cx, node, name)
    if getattr(outer.value, "__module__", None) == "cmath":
        fix = "write it with cmath's exp, log, sqrt, sin, cos, phase and rect"
        raise cx.refuse(node, f"a kernel cannot call `{ast.unparse(node.func)}`", fix)
    spelt = type_named(cx, node.func)
    type = cx.resolved(n.TypeName(spelt)) if spelt else None
    return _construct(cx, node, type, outer.value) if isinstance(type, StructType) else None


def _method(cx: Context, method: ast.Attribute) -> n.Expr | None:
    value, span = expression(cx, method.value), cx.span(method)
    if cx.checker.memory(value):
        return None
    if method.attr == "copy":
        return value
    if complexes.common_type(cx, [value]):
        return complexes.call(cx, "conjugate", [value], span)
    return None if cx.known(value).type.is_struct else value


def _arguments(cx: Context, node: ast.Call, *counts: int) -> list[n.Expr]:
    if node.keywords or len(node.args) not in counts:
        wanted = " or ".join(map(str, counts))
        raise cx.refuse(
            node, f"in a kernel, `{ast.unparse(node.func)}` takes {wanted} values", "list them in order"
        )
    return operands(cx, node.args)


def _type_for(cx: Context, args: list[n.Expr]) -> ValueType:
    """That of the complex ones among them, or else the one that has their type for its parts."""
    is_wide = any(cx.known(arg).type is F64 for arg in args)
    return complexes.common_type(cx, args) or complexes.of_parts(cx, F64 if is_wide else F32, args[0].span)


def _complex(cx: Context, node: ast.Call) -> n.Expr:
    """`complex(a, b)` has parts of their type."""
    args, span = _arguments(cx, node, 1, 2), cx.span(node)
    parts = [known.constant for known in map(cx.known, args) if known.untyped and known.constant is not None]
    if len(parts) == len(args):
        for arg in args:
            cx.rely_on(arg)
        return complexes.constant(cx, complex(*parts), span)
    type = _type_for(cx, args)
    return complexes.fitted(cx, args[0], type) if len(args) == 1 else n.Call(type.name, tuple(args), span)


def _function(cx: Context, node: ast.Call, name: str) -> n.Expr:
    args, span = _arguments(cx, node, 2 if name == "rect" else 1), cx.span(node)
    if name in ("conjugate", "real") and not complexes.common_type(cx, args):
        return args[0]
    if name in ("real", "imag"):
        value = (
            args[0] if complexes.common_type(cx, args) else complexes.fitted(cx, args[0], _type_for(cx, args))
        )
        return structs.field(cx, value, name, span)
    return complexes.operation(cx, name, args, _type_for(cx, args), span)


def _construct(cx: Context, node: ast.Call, type: StructType, callee: Any) -> n.Expr:
    span, names = cx.span(node), [field.name for field in type.fields]
    values = operands(cx, [*node.args, *(keyword.value for keyword in node.keywords)])
    if len(node.args) == len(values) == 1 and type.is_complex:
        return complexes.converted(cx, values[0], type, span)
    if len(node.args) == len(values) == 1 < len(names) and cx.known(values[0]).type.is_struct:
        return n.Call(type.name, (values[0],), span)
    # They are evaluated as written, and passed as declared.
    values = [cx.pin(value) for value in values] if node.keywords else values
    keys = [*names[: len(node.args)], *(str(keyword.arg) for keyword in node.keywords)]
    given = dict(zip(keys, values, strict=False))
    is_class = inspect.isclass(callee) and records.has_fields(callee)
    for name, parameter in inspect.signature(callee).parameters.items() if is_class else ():
        if name not in given and parameter.default is not parameter.empty:
            given[name] = expression(cx, ast.copy_location(ast.Constant(parameter.default), node))
    if len(set(keys)) != len(values) or sorted(given) != sorted(names):
        fix = f"give each field once: {ast.unparse(node.func)}({', '.join(names)})"
        raise cx.refuse(node, f"these are not the fields of {type}", fix)
    return n.Call(type.name, tuple([integers.stored(cx, given[f.name], f.type) for f in type.fields]), span)
