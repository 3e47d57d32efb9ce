"""Translates calls: of types, vyre's builtins, and Python's own."""

from __future__ import annotations

import ast
import inspect
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from vyre_py.errors import Span
from vyre_py.gate import fixes
from vyre_py.gate.fields import MOVING_OPS
from vyre_py.ir import nodes as n
from vyre_py.ir.builtins import CALLABLES
from vyre_py.ir.foreign_names import UFUNCS, vyre_name
from vyre_py.ir.ops import NAMED_OPS, ORDERS
from vyre_py.ir.types import F64
from vyre_py.pyfront import complexes, indices, integers, operators, shapes, structs
from vyre_py.pyfront.builtins import NAMES, Builtin
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.expressions import expression, operands, type_named
from vyre_py.pyfront.unit import number

_WHOLE: dict[Any, str] = {round: "round", math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc"}
_MATH: dict[Any, str] = {
    **{getattr(math, name): name for name in NAMED_OPS if hasattr(math, name) and name != "fma"},
    **{math.isnan: "is_nan", math.isinf: "is_inf", math.isfinite: "is_finite"},
    **{math.fabs: "abs", math.fmod: "%"},
}
ACCESSES = {"load", "load_or", "store", *(name for name, op in NAMED_OPS.items() if op.group == "atomic")}
_PLACES = {
    "shared": "assign it to a name: tile = vy.shared(vy.f32, 32)",
    "private": "assign it to a name: sums = vy.private(vy.f32, 8)",
    "unroll": "loop over it: for i in vy.unroll(range(4))",
    "limits": "take one of them: vy.limits(vy.f32).MAX",
}
_INSTEAD = {
    **dict.fromkeys(("shape", "size", "numel", "ndim", "dim"), "write x.shape[k], x.size or x.ndim"),
    **dict.fromkeys(("finfo", "iinfo"), "write vy.limits(x.dtype).MAX, or MIN"),
    "stride": "index each axis, as in x[r, c], which takes any strides",
    "isinstance": "compare types, as in `x.dtype == vy.f64` or `x.dtype in (vy.f16, vy.bf16)`",
}


def call(cx: Context, node: ast.Call) -> n.Expr:
    span, outer = cx.span(node), cx.captured(node.func)
    callee: Any = outer.value if outer else None
    if isinstance(callee, Builtin):
        return _builtin(cx, node, callee.name)
    type = type_named(cx, node.func)
    if type and not node.keywords:
        return _conversion(cx, node, callee, type)
    spelt = ast.unparse(node.func)
    if outer and callee is None:
        expression(cx, node.func)
    is_python = inspect.isbuiltin(callee) and (callee in _MATH or callee in _WHOLE or callee in _PYTHON)
    ufunc = UFUNCS.get(callee.__name__) if isinstance(callee, np.ufunc) else None
    if not type and not is_python and not ufunc:
        name = getattr(callee, "__name__", "")
        if not inspect.isfunction(callee) and (last := spelt.rpartition(".")[2]) in _INSTEAD:
            fix = _INSTEAD[last]
        elif name == "load" or (name in NAMES and not inspect.isfunction(callee)):
            fix = f"use vy.{'load_vector' if name == 'load' else name}"
        elif (ours := vyre_name(name)) and not inspect.isfunction(callee):
            fix = f"use vy.{ours}"
        elif name in ("zeros", "empty"):
            fix = "declare an array with vy.private(vy.f32, 8) or vy.shared(vy.f32, 8)"
        elif spelt.endswith((".astype", ".to")):
            fix = "convert with the type's name, as in vy.f32(x)"
        elif name == "<lambda>":
            fix = "write it with `def`, under @vy.function"
        elif "random" in spelt.split("."):
            fix = 'call `uniform` or `normal` of vy.library("std.random")'
        elif inspect.isfunction(callee):
            fix = "put @vy.function on it"
        else:
            fix = "compute it outside the kernel, or write it with loops and vy's builtins"
        raise cx.refuse(node, f"a kernel cannot call `{spelt:.80}`", fix)
    if node.keywords:
        fix = "pass values in order, and write out what an option such as `key=` does"
        raise cx.refuse(node, f"in a kernel, `{spelt}` takes no arguments by name", fix)
    if callee in _PYTHON:
        return _PYTHON[callee](cx, node)
    args = operands(cx, node.args)
    if complexes.common_type(cx, args):
        return complexes.call(cx, ufunc or spelt, args, span)
    if callee in _WHOLE:
        _require(cx, node, 1)
        if own := operators.overloaded(cx, _WHOLE[callee], args, span):
            return own
        if cx.known(args[0]).type.is_integer:
            return operators.unary(cx, "pos", args[0], span)
        whole = n.Call("i64", (n.Call(_WHOLE[callee], tuple(args), span),), span)
        return operators.fold(cx, callee, args, span) or whole
    return _math(cx, node, ufunc or _MATH[callee], partial(_as_python, callee) if ufunc else callee, args)


def _as_python(ufunc: np.ufunc, *values: float) -> Any:
    """A result that takes its context's type, as `math`'s does."""
    with np.errstate(all="ignore"):
        return ufunc(*values).item()


def _math(cx: Context, node: ast.Call, name: str, function: Callable[..., Any], args: list[n.Expr]) -> n.Expr:
    span, spelt = cx.span(node), ast.unparse(node.func)
    if function is not math.hypot or len(args) < 2:
        _require(cx, node, 2 if name == "%" else len(NAMED_OPS[name].operands))
    if folded := operators.fold(cx, function, args, span):
        return folded
    if not (given := cx.checker.common(args)).is_float:
        fix = fixes.for_operands([given], F64.with_lanes(given.lanes), span)
        raise cx.refuse(node, f"in a kernel, `{spelt}` takes floats", fix)
    if name == "%":
        return n.Binary("%", args[0], args[1], span)
    cx.unit.reserve(name)
    first = n.Call(name, tuple(args[:2]), span)
    return reduce(lambda so_far, arg: n.Call(name, (so_far, arg), span), args[2:], first)


def _require(cx: Context, node: ast.Call, count: int) -> None:
    if len(node.args) != count:
        message = f"in a kernel, `{ast.unparse(node.func)}` cannot take {len(node.args)} arguments"
        raise cx.refuse(node, message, f"give it {count}, and write out what any other does")


def _conversion(cx: Context, node: ast.Call, callee: Any, type: str) -> n.Expr:
    span = cx.span(node)
    match node.args:
        case [ast.Constant(str(word))] if callee is float and word.lower().lstrip("+-") in ("inf", "nan"):
            return number("this", float(word), span)
    args = operands(cx, node.args)
    if len(args) == 1:
        integers.require_digits(cx, args[0], cx.resolved(n.TypeName(type)), span)
    converted = n.Call(type, tuple(args), span)
    if callee not in (int, float) or len(args) != 1:
        return converted
    own = operators.fold(cx, callee, args, span) or operators.overloaded(cx, callee.__name__, args, span)
    return own or converted


def _builtin(cx: Context, node: ast.Call, name: str) -> n.Expr:
    if name not in CALLABLES:
        fix = _PLACES.get(name, "use it without ( ), or in an annotation or a declaration")
        raise cx.refuse(node, f"`vy.{name}(...)` is not a value", fix)
    if any(keyword.arg != "order" for keyword in node.keywords):
        raise cx.refuse(node, f"`vy.{name}` takes its arguments in order", "leave their names out")
    if name in ACCESSES and len(node.args) > 1 and isinstance(node.args[1], ast.Tuple):
        fix = f"name the row, as in {ast.unparse(node.func)}(x[r], c, ...)"
        raise cx.refuse(node.args[1], f"`{ast.unparse(node.func)}` takes one index", fix)
    cx.unit.reserve(name)
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    args = cx.in_order([partial(_argument, cx, name, arg) for arg in given])
    is_access = name in ACCESSES and name != "load_or" and len(args) > 1
    if is_access and indices.is_negative_address(cx, args[1], given[1]):
        message = f"this index is negative, and `{ast.unparse(node.func)}` does not count from the end"
        raise cx.refuse(given[1], message, "add the length to it, as in len(x) - 1 - i")
    return _applied(cx, name, args, cx.span(node))


def _applied(cx: Context, name: str, args: list[n.Expr], span: Span) -> n.Expr:
    """The call of a builtin, with the plain integers among its arguments fitted to the others."""
    op = NAMED_OPS.get(name)
    if op and op.group != "atomic" and name not in MOVING_OPS and complexes.common_type(cx, args):
        return complexes.call(cx, name, args, span)
    if name in ACCESSES and len(args) > 1 and structs.split_view(cx, args[0]):
        type = structs.type_of(cx, args[0])
        args = [args[0], indices.address(cx, args[1]), *[integers.fitted(cx, v, type) for v in args[2:]]]
    elif name in ACCESSES and len(args) > 1 and (memory := cx.checker.memory(args[0])):
        values = args[2:] if name == "load" else [integers.stored(cx, v, memory.element) for v in args[2:]]
        args = [args[0], indices.address(cx, args[1]), *values]
    elif op and op.group != "atomic" and len(args) == len(op.operands):
        if name in ("min", "max") and cx.checker.common(args).is_integer:
            return operators.integer_extreme(cx, name, args[0], args[1], span)
        if name == "abs":
            operators.require_sign(cx, args[0], span)
            integers.require_sign_bit(cx, *args)
        generic = [arg for arg, role in zip(args, op.operands, strict=True) if role == "T"]
        alike = iter(integers.alike(cx, generic, may_wrap=name == "select"))
        args = [next(alike) if role == "T" else arg for arg, role in zip(args, op.operands, strict=True)]
    return n.Call(name, tuple(args), span)


def _argument(cx: Context, callee: str, node: ast.expr) -> n.Expr:
    text = text_of(cx, node)
    if text is None:
        return expression(cx, node)
    is_order = text in ORDERS and callee not in ("trap", "static_assert")
    return n.Name(text, cx.span(node)) if is_order else n.Text(text, cx.span(node))


def text_of(cx: Context, node: ast.expr) -> str | None:
    outer = cx.captured(node)
    return outer.value if outer and isinstance(outer.value, str) else None


def _print(cx: Context, node: ast.Call) -> n.Expr:
    texts, shown = [], []
    for arg in node.args:
        pieces = []
        for part in arg.values if isinstance(arg, ast.JoinedStr) else [arg]:
            if isinstance(part, ast.FormattedValue):
                if part.format_spec or part.conversion == ord("a"):
                    raise cx.refuse(arg, "a kernel prints values as they are", "leave the format out")
                part = part.value
            if (text := text_of(cx, part)) is None:
                shown.append(part)
            pieces.append("{}" if text is None else text.replace("{", "{{").replace("}", "}}"))
        texts.append("".join(pieces))
    span = cx.span(node)
    return n.Call("print", (n.Text(" ".join(texts), span), *operands(cx, shown)), span)


def _extreme(name: str, cx: Context, node: ast.Call) -> n.Expr:
    if len(node.args) < 2:
        raise cx.refuse(node, f"in a kernel, `{name}` takes two values or more", "loop over an array")
    result, *others = operands(cx, node.args)
    for other in others:
        result = operators.extreme(cx, name, result, other, cx.span(node))
    return result


def _same(name: str, cx: Context, node: ast.Call) -> n.Expr:
    span, table = cx.span(node), cx.captured(node.args[0]) if name == "len" and len(node.args) == 1 else None
    if table and isinstance(table.value, (tuple, list)) and not table.value:  # No table can be empty.
        cx.unit.captures.watch(table.value)
        return cx.number(name, 0, span)
    if name == "len" and node.args and isinstance(shape := shapes.written_out(cx, node.args[0]), ast.Tuple):
        return cx.number(name, len(shape.elts), span)
    args = operands(cx, node.args)
    return operators.overloaded(cx, name, args[:1], span) or _applied(cx, name, args, span)


def _pow(cx: Context, node: ast.Call) -> n.Expr:
    _require(cx, node, 2)
    base, exponent = operands(cx, node.args)
    return operators.binary(cx, "**", base, exponent, cx.span(node))


def _sum(cx: Context, node: ast.Call) -> n.Expr:
    _require(cx, node, 1)
    (vector,) = operands(cx, node.args)
    if cx.checker.memory(vector) or cx.known(vector).type.lanes == 1:
        raise cx.refuse(node, "in a kernel, `sum` takes a vector", "add up arrays with `for` loops")
    cx.unit.reserve("vector_sum")
    return n.Call("vector_sum", (vector,), cx.span(node))


_PYTHON: dict[Any, Callable[[Context, ast.Call], n.Expr]] = {
    print: _print,
    pow: _pow,
    sum: _sum,
    min: partial(_extreme, "min"),
    max: partial(_extreme, "max"),
    abs: partial(_same, "abs"),
    len: partial(_same, "len"),
}
