"""Structs: declaring one, making one, and naming a field for an atomic."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.gate import fixes
from vyre_py.gate.expressions import Expressions
from vyre_py.gate.fields import require_no_struct
from vyre_py.gate.findings import refuse, require_arguments
from vyre_py.gate.untyped import Value
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.structs import MAX_SCALARS, StructType, scalars_of, struct_type
from vyre_py.ir.types import ValueType


def declared(node: n.Struct, types: Sequence[ValueType]) -> StructType:
    names = [field.name for field in node.fields]
    if not names:
        raise refuse("bad-type", f"`{node.name}` has no fields", "add one, as in `x: f32;`", node.span)
    for position, field in enumerate(node.fields):
        if field.name in names[:position]:
            message = f"`{node.name}` has two fields named `{field.name}`"
            raise refuse("duplicate-name", message, "rename one", field.span)
    if sum(len(scalars_of(type)) for type in types) > MAX_SCALARS:
        message = f"a struct holds at most {MAX_SCALARS} scalars"
        raise refuse("too-large", message, "keep some fields in buffers of their own", node.span)
    return struct_type(node.name, zip(names, types, strict=True), node.is_packed)


def _members(type: ValueType) -> list[tuple[str, ValueType]]:
    return [(scalar.path, scalar.type) for scalar in scalars_of(type)]


def construct(checker: Expressions, node: n.Call, type: StructType) -> t.Expr:
    values = checker.values(node.args)
    match values:
        case [t.Expr() as same] if same.type.is_struct and _members(same.type) == _members(type):
            return t.Convert(node.span, type, same)
    require_arguments(node, len(type.fields), usage=", ".join(field.name for field in type.fields))
    pairs = zip(type.fields, values, strict=True)
    fields = [
        checker.coerce(value, field.type, f"the field `{field.name}` of {type}") for field, value in pairs
    ]
    return t.Struct(node.span, type, tuple(fields))


def names_a_field(checker: Expressions, node: n.Expr) -> bool:
    while isinstance(node, n.Index):
        node = node.base
    is_member = isinstance(node, n.Member) and isinstance(
        checker.scope.find(node.owner, node.span), (t.Storage, t.Reference)
    )
    return is_member or isinstance(node, n.Field)


def atomic_element(
    checker: Expressions, node: n.Call, args: Sequence[n.Expr]
) -> tuple[t.Element, list[Value]]:
    """What `b.mass, i` or `b[i].force, k` names, and the values after them."""
    row, path = args[0], list[str]()
    while isinstance(row, n.Field):
        path, row = [row.name, *path], row.base
    if isinstance(row, n.Member):
        path = [row.name, *path]
        row = n.Name(row.owner, row.span)
    place: n.Expr = n.Index(args[0], args[1], node.span)
    if path and isinstance(checker.check(row), t.Reference):
        place = n.Index(row, args[1], node.span)
        for name in path:
            place = n.Field(place, name, node.span)
    element = checker.check(place)
    if not (isinstance(element, t.Element) and element.reference.part and element.type.lanes == 1):
        fix = f"write {fixes.call(node.name, 'b.mass, i, ...', node.span)} for a scalar field, "
        fix += f"or {fixes.call(node.name, 'b[i].force, k, ...', node.span)} for a lane"
        raise refuse("wrong-kind", f"`{node.name}` needs one scalar in a buffer or an array", fix, node.span)
    require_no_struct(element.type, f"`{node.name}`", node.span)
    struct = element.reference.storage.type.element
    scalar = scalars_of(struct)[element.reference.part.first]
    if scalar.offset % scalar.type.size or struct.size % scalar.type.size:
        aligned = f"aligned to {scalar.type.size} bytes"
        message = f"`{node.name}` needs `{scalar.path[1:]}` {aligned}, and in a packed {struct} it may not be"
        raise refuse(
            "access", message, "do not pack the struct, and make its dtype with align=True", node.span
        )
    return element, checker.values(args[2:])
