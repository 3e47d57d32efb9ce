"""Translates the call of a function that `vy.library` imported."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from functools import partial
from typing import NoReturn, cast

from vyre_py.errors import Span
from vyre_py.gate.declarations import is_memory
from vyre_py.gate.scope import Bindings, Generic
from vyre_py.ir import nodes as n
from vyre_py.ir.types import ValueType
from vyre_py.pyfront import flow, integers, structs
from vyre_py.pyfront.builtins import Builtin
from vyre_py.pyfront.calls import text_of
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.expressions import expression
from vyre_py.pyfront.library import LibraryFunction
from vyre_py.pyfront.source import Definition, definition_of
from vyre_py.pyfront.unit import Restart

Translate = Callable[[Context, ast.expr, Definition], str | None]
"""Gives the program's name for a `@vy.function` that is passed, unless it needs types."""


def call(cx: Context, node: ast.Call, callee: LibraryFunction, translate: Translate) -> n.Expr:
    declared = {parameter.name: parameter for parameter in callee.node.parameters}
    given = dict(zip(declared, node.args, strict=False)) | {str(k.arg): k.value for k in node.keywords}
    if given.keys() != declared.keys() or len(node.args) + len(node.keywords) != len(declared):
        fix = f"call it as {ast.unparse(node.func)}({', '.join(declared)})"
        raise cx.refuse(node, f"these are not the arguments of `{callee.node.name}`", fix)
    probed: list[ast.expr] = []

    def passed(cx: Context, written: ast.expr, definition: Definition) -> str:
        if name := translate(cx, written, definition):
            return name
        probed.append(written)
        return _probe(cx, written, definition)

    makers = [partial(_argument, cx, declared[name], written, passed) for name, written in given.items()]
    args = dict(zip(given, cx.in_order(makers), strict=True))
    if node.keywords:
        # They are evaluated as written, and passed as declared.
        args |= {name: cx.pin(arg) for name, arg in args.items() if not declared[name].is_compile_time}
    alike: dict[n.TypeName, list[str]] = {}
    for parameter, type in zip(declared.values(), callee.types, strict=True):
        if is_memory(parameter.type):
            if type and type.is_struct:
                cx.unit.prefer(type)
        elif type:
            value = integers.stored(cx, args[parameter.name], type)
            if type.is_struct and cx.known(value).type is not type:
                # This program may know the file's struct by another name.
                value = n.Call(f"{cx.unit.imported(callee.item)}.{parameter.type.name}", (value,), value.span)
            args[parameter.name] = value
        elif not parameter.is_compile_time:
            alike.setdefault(parameter.type, []).append(parameter.name)
    for names in alike.values():
        args.update(zip(names, integers.alike(cx, [args[name] for name in names]), strict=True))
    name = f"{cx.unit.imported(callee.item)}.{callee.node.name}"
    call = n.Call(name, tuple([args[name] for name in declared]), cx.span(node))
    if probed:
        cx.checker.check(call)
        cx.unit.check_imported_bodies()
        message = (
            f"`{ast.unparse(probed[0]):.80}` is generic, and `{callee.node.name}` does not give it types"
        )
        raise cx.refuse(probed[0], message, "annotate each of its parameters with a type")
    return structs.adopted(cx, call) if len(callee.node.results) == 1 else call


def _probe(cx: Context, node: ast.expr, definition: Definition) -> str:
    """Stands for a generic function. Its first call notes the types, and starts the translation again."""
    names = [argument.arg for argument in flow.parameters(definition.tree)]

    def called(types: Bindings, _span: Span | None) -> NoReturn:
        cx.unit.called_with[cx.key, node] = [cast(ValueType, types[name]) for name in names]
        raise Restart

    parameters = tuple(n.Parameter(name, None, n.TypeName(name)) for name in names)
    header = n.Function(name := cx.fresh("probe"), parameters, (), (), None, tuple(names))
    cx.checker.scope.declare(name, Generic(name, header, called), None)
    return name


def _argument(
    cx: Context,
    parameter: n.Parameter,
    node: ast.expr,
    translate: Callable[[Context, ast.expr, Definition], str],
) -> n.Expr:
    span = cx.span(node)
    if parameter.type.name == "const" and (text := text_of(cx, node)) is not None:
        return n.Text(text, span)
    if parameter.type.name != "fn":
        return expression(cx, node)
    outer = cx.captured(node)
    function = outer.value if outer else None
    if isinstance(function, LibraryFunction):
        return n.Member(cx.unit.imported(function.item), function.node.name, span)
    if isinstance(function, Builtin):
        cx.unit.reserve(function.name)
        return n.Name(function.name, span)
    if definition := definition_of(function):
        return n.Name(translate(cx, node, definition), span)
    fix = "pass a builtin such as vy.max, a function of a vy.library, or one under @vy.function"
    fix = "put @vy.function on it" if inspect.isfunction(function) else fix
    raise cx.refuse(node, f"`{ast.unparse(node):.80}` cannot be passed for `{parameter.name}`", fix)
