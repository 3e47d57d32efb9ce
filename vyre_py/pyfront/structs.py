"""Translates the fields of structs: `p.mass`, `x[i].mass`, and NumPy's `x["mass"][i]`."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from functools import reduce

from vyre_py.errors import Span
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.structs import StructType
from vyre_py.ir.types import ValueType
from vyre_py.pyfront import complexes, flow
from vyre_py.pyfront.context import Context


def fields(value: n.Expr, path: Sequence[str], span: Span | None) -> n.Expr:
    return reduce(lambda base, name: n.field_of(base, name, span), path, value)


def split_view(cx: Context, node: n.Expr) -> tuple[n.Expr, list[str]] | None:
    """The array and the fields of `x.mass`, which only an index or an atomic can use."""
    path: list[str] = []
    while isinstance(node, n.Field):
        path, node = [node.name, *path], node.base
    if isinstance(node, n.Member) and isinstance(cx.checker.scope.find(node.owner, node.span), _ARRAYS):
        path = [node.name, *path]
        node = n.Name(node.owner, node.span)
    memory = cx.checker.memory(node) if path else None
    return (node, path) if memory and memory.element.is_struct else None


_ARRAYS = (t.Storage, t.Reference)


def value_type_of(cx: Context, node: n.Expr) -> ValueType:
    """An element of an `Out` has a type too, though it cannot be read."""
    checked = cx.checker.check(node)
    return checked.type if isinstance(checked, t.Element) else cx.known(node).type


def type_of(cx: Context, node: n.Expr) -> ValueType:
    """Of a value, or of the elements of an array."""
    array, path = split_view(cx, node) or (node, [])
    if not (memory := cx.checker.memory(array)):
        return value_type_of(cx, node)
    first = reduce(lambda row, _: n.Index(row, n.Literal(0), node.span), range(memory.rank), array)
    return value_type_of(cx, fields(first, path, node.span)) if path else memory.element


def field(cx: Context, value: n.Expr, name: str, span: Span) -> n.Expr:
    if (plain := complexes.plain_value(cx, value)) is not None and name in ("real", "imag"):
        return cx.number("this", getattr(plain, name), span)
    type_of(cx, result := n.field_of(value, name, span))  # Refuses a field that is not there.
    return result


def is_in_struct(cx: Context, place: n.Expr) -> bool:
    """Whether it is a field, or a lane of one."""
    place = place.base if isinstance(place, n.Index) else place
    if isinstance(place, n.Member):
        owner = cx.checker.scope.find(place.owner, place.span)
        return isinstance(owner, t.Variable) and owner.type.is_struct
    return isinstance(place, n.Field)


def require_own(cx: Context, target: ast.expr, place: n.Expr) -> None:
    """In Python, `p = x[i]` and then `p.mass = 0` changes `x`. In a kernel it would change a copy."""
    root, tree = flow.root_of(target), cx.definition.tree
    if isinstance(cx.checker.check(place), t.Element) or not isinstance(root, ast.Name):
        return
    sources = [value for name, value in flow.assignments(tree.body) if name == root.id]
    is_parameter = any(parameter.arg == root.id for parameter in flow.parameters(tree))
    is_alias = any(isinstance(value, (ast.Name, ast.Attribute, ast.Subscript)) for value in sources)
    if is_alias or is_parameter:
        message = f"in Python this would also change what `{root.id}` was taken from, and here it would not"
        fix = "assign to the element, as in x[i].mass = v; or change a copy with its own name: q = p.copy()"
        raise cx.refuse(target, message, fix)


def fitted(cx: Context, node: n.Expr, type: ValueType) -> n.Expr:
    """`node` for a struct `type`. A mismatch is left for the gate to refuse."""
    return complexes.fitted(cx, node, type) if isinstance(type, StructType) and type.is_complex else node


def adopted(cx: Context, call: n.Call) -> n.Expr:
    """The result of an imported function, as a struct that this program can name."""
    type = cx.known(call).type
    own = cx.unit.declared(type, call.span)
    return call if own is type else n.Call(own.name, (call,), call.span)
