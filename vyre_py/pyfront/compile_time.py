"""What is worked out while a kernel is translated: types, strings, functions, `None`, and tests of them."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vyre_py.errors import ValidationError
from vyre_py.gate.findings import Refused
from vyre_py.ir import nodes as n
from vyre_py.ir.ops import AXIS_BUILTINS, PLAIN_BUILTINS
from vyre_py.pyfront import structs
from vyre_py.pyfront.builtins import Builtin, Type, type_named_by
from vyre_py.pyfront.context import Capture, Context
from vyre_py.pyfront.expressions import condition, expression, type_named

_TESTS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    **dict.fromkeys((ast.Eq, ast.Is), operator.eq),
    **dict.fromkeys((ast.NotEq, ast.IsNot), operator.ne),
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def is_object(value: Any) -> bool:
    """Whether no variable of the language could hold it."""
    if isinstance(value, Builtin):
        return value.name not in (*PLAIN_BUILTINS, *AXIS_BUILTINS)
    return isinstance(value, type) or not (
        isinstance(value, (int, float, complex)) or _is_numpy_scalar(value)
    )


def _is_numpy_scalar(value: Any) -> bool:
    return getattr(value, "shape", None) == () and hasattr(value, "item")


def object_named(cx: Context, node: ast.expr) -> Capture | None:
    if isinstance(node, ast.Call) and cx.builtin(node) == "vec" and (name := type_named(cx, node)):
        return Capture(Type(name), None)
    outer = cx.captured(node)
    return outer if outer and is_object(outer.value) else None


def derive(cx: Context, node: ast.expr) -> Capture | None:
    """The value of an expression that only the translator can compute."""
    match node:
        case ast.Attribute(base, "dtype"):
            return Capture(Type.of(structs.type_of(cx, _unevaluated(cx, base)).element), None)
        case ast.Attribute(base, "ndim") if memory := cx.checker.memory(_unevaluated(cx, base)):
            return Capture(memory.rank, None)
        case ast.Call(callee, [argument], []) if (outer := cx.captured(callee)) and outer.value is type:
            return Capture(Type.of(structs.value_type_of(cx, _unevaluated(cx, argument))), None)
        case ast.Compare(left, [op], [right]) if type(op) in _TESTS:
            return _test(cx, left, op, right)
        case ast.IfExp(test, body, orelse) if _is_surely_object(cx, body) or _is_surely_object(cx, orelse):
            truth = condition(cx, test)
            if (holds := cx.known(truth).constant) is None:
                fix = "choose by a constant, such as a vy.Const parameter; or call each in its own branch"
                raise cx.refuse(test, "a type, string or function cannot be chosen at run time", fix)
            cx.rely_on(truth)
            return object_named(cx, body if holds else orelse)
    return None


def _is_surely_object(cx: Context, node: ast.expr) -> bool:
    with suppress(ValidationError, Refused), cx.collecting():  # Dead code need not be valid.
        return object_named(cx, node) is not None
    return False


def _unevaluated(cx: Context, node: ast.expr) -> n.Expr:
    cx.unit.reads_types = True
    with cx.collecting():
        return expression(cx, node)


def _test(cx: Context, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Capture | None:
    objects = [outer for side in (left, right) if (outer := object_named(cx, side))]
    if not objects and isinstance(op, (ast.Eq, ast.NotEq)):
        return None
    if isinstance(op, (ast.Is, ast.IsNot)) and [outer.value for outer in objects if outer.value is None]:
        both = len(objects) == 2 and all(outer.value is None for outer in objects)
        for side in (left, right):
            if not object_named(cx, side):
                cx.checker.check(expression(cx, side))
        return Capture(both == isinstance(op, ast.Is), None)
    a, b = _compared(cx, left), _compared(cx, right)
    is_member = isinstance(op, (ast.In, ast.NotIn))
    if is_member and not isinstance(b, tuple):
        raise cx.refuse(right, "in a kernel, `in` takes a tuple or a list", "list the values")
    kinds = {type(each) for each in (a, *(b if is_member else [b]))}
    if {Type, str} <= kinds:
        raise cx.refuse(right, "a type is never equal to a string", "write the type, as in vy.f32")
    return Capture(bool(_TESTS[type(op)](a, b)), None)


def _compared(cx: Context, node: ast.expr) -> Any:
    if isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        return tuple(_compared(cx, item) for item in node.elts)
    if name := type_named(cx, node):
        cx.unit.reads_types = True
        return Type.of(cx.resolved(n.TypeName(name)))
    if outer := object_named(cx, node):
        cx.unit.captures.watch(outer.value)
        return tuple(map(_canonical, outer.value)) if isinstance(outer.value, (tuple, list)) else outer.value
    value = expression(cx, node)
    if cx.checker.memory(value) or (constant := cx.known(value).constant) is None:
        fix = "compare numbers with ==, !=, <, <=, > or >=, and a buffer with `is None`"
        raise cx.refuse(node, f"`{ast.unparse(node):.80}` is not known at compile time", fix)
    cx.rely_on(value)
    return constant


def _canonical(value: Any) -> Any:
    return Type.of(named) if (named := type_named_by(value)) else value
