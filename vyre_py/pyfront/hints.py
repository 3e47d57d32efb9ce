"""Translates the types of parameters, results, variables and arrays."""

from __future__ import annotations

import ast
import typing
from typing import Annotated, Any

import attrs

from vyre_py.ir import nodes as n
from vyre_py.pyfront.builtins import FACTS, LAYOUTS, Applied, In, InOut, Out
from vyre_py.pyfront.calls import text_of
from vyre_py.pyfront.context import Context
from vyre_py.pyfront.expressions import expression, type_named
from vyre_py.pyfront.source import unquoted


def syntax_of(value: Any, place: ast.AST) -> ast.expr:
    """An evaluated object as if it were written at `place`."""
    origin = typing.get_origin(value)
    node: ast.expr
    if origin is not None:
        node = ast.Subscript(syntax_of(origin, place), syntax_of(typing.get_args(value), place))
    elif isinstance(value, Applied):
        node = ast.Call(
            syntax_of(value.builtin, place), [syntax_of(arg, place) for arg in value.arguments], []
        )
    elif isinstance(value, (tuple, list)):
        node = ast.Tuple([syntax_of(item, place) for item in value])
    else:
        node = ast.Constant(value)
    return ast.copy_location(node, place)


def _written_out(cx: Context, node: ast.expr) -> ast.expr:
    """`node` with quotes taken off, or with the alias that it names spelt out."""
    outer = cx.captured(node)
    if outer is None:
        return node
    if quoted := unquoted(outer.value):
        for part in ast.walk(quoted):
            ast.copy_location(part, node)
        return _written_out(cx, quoted) if isinstance(node, ast.Constant) else quoted
    is_compound = typing.get_origin(outer.value) or isinstance(outer.value, Applied)
    return syntax_of(outer.value, node) if is_compound else node


def _generic(cx: Context, node: ast.expr) -> tuple[Any, list[ast.expr]]:
    if isinstance(node, ast.Subscript) and (outer := cx.captured(node.value)):
        return outer.value, node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return None, []


def value_type(cx: Context, node: ast.expr) -> n.TypeName:
    name = type_named(cx, _written_out(cx, node))
    if name is None:
        fix = "write a type such as vy.f32, or for a buffer vy.In[vy.f32], vy.Out[...] or vy.InOut[...]"
        raise cx.refuse(node, f"`{ast.unparse(node):.80}` is not a type of values", fix)
    return n.TypeName(name, span=cx.span(node))


def element_type(cx: Context, node: ast.expr) -> n.TypeName:
    node = _written_out(cx, node)
    if isinstance(node, ast.Call) and (word := cx.builtin(node)) in LAYOUTS:
        return n.TypeName(str(word), tuple(expression(cx, arg) for arg in node.args), (), cx.span(node))
    return value_type(cx, node)


def sizes(cx: Context, node: ast.expr) -> tuple[n.Expr, ...]:
    """One size, or a tuple of them."""
    if (outer := cx.captured(node)) and isinstance(outer.value, (tuple, list)):
        cx.unit.captures.watch(outer.value)
        node = syntax_of(outer.value, node)
    items = node.elts if isinstance(node, (ast.Tuple, ast.List)) else [node]
    return tuple(expression(cx, item) for item in items)


def parameter(cx: Context, argument: ast.arg) -> n.Parameter:
    name, span = argument.arg, cx.span(argument)
    if argument.annotation is None:
        fix = f"annotate it, as in `{name}: vy.f32` or `{name}: vy.In[vy.f32]`"
        raise cx.refuse(argument, f"the parameter `{name}` has no type", fix)
    node, notes = _written_out(cx, argument.annotation), list[ast.expr]()
    generic, args = _generic(cx, node)
    while generic is Annotated:
        node, notes = _written_out(cx, args[0]), args[1:] + notes
        generic, args = _generic(cx, node)
    is_memory = any(generic is kind for kind in (In, Out, InOut)) and len(args) == 1
    type = value_type(cx, args[0] if is_memory else node)
    extents: tuple[n.Expr | None, ...] = (None,) if is_memory else ()
    facts = []
    for note in (_written_out(cx, note) for note in notes if text_of(cx, note) is None):
        word = cx.builtin(note)
        if not isinstance(note, ast.Call) or word not in (*FACTS, *LAYOUTS, "shape"):
            fix = "use vy.align(n), vy.multiple_of(n), vy.tensor(rows, cols) or vy.shape(...)"
            raise cx.refuse(note, "this says nothing about a parameter", fix)
        if word in FACTS:
            facts.append(n.Call(str(word), tuple(_fact(cx, arg) for arg in note.args), cx.span(note)))
        elif word == "shape":
            extents = tuple(size for arg in note.args for size in sizes(cx, arg))
        else:
            type, extents = element_type(cx, note), () if extents == (None,) else extents
    access = generic.access if is_memory else None
    return n.Parameter(cx.spelling[name], access, attrs.evolve(type, extents=extents), tuple(facts), span)


def _fact(cx: Context, node: ast.expr) -> n.Expr:
    name = text_of(cx, node)
    return expression(cx, node) if name is None else n.Name(cx.spelling.get(name, name), cx.span(node))


def results(cx: Context, annotation: ast.expr | None) -> tuple[n.TypeName, ...]:
    node = annotation and _written_out(cx, annotation)
    if node is None or (isinstance(node, ast.Constant) and node.value is None):
        return ()
    generic, args = _generic(cx, node)
    return tuple(value_type(cx, each) for each in (args if generic is tuple else [node]))
