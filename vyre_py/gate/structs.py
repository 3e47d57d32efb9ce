"""Structs: making one, and naming its fields, in a value or in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from vyre_py.errors import Span, printable
from vyre_py.gate import fixes
from vyre_py.gate.findings import Refused, refuse, require_arguments
from vyre_py.gate.folding import evaluate
from vyre_py.gate.untyped import Value
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.structs import MAX_SCALARS, Field, StructType, scalars_of, struct_type
from vyre_py.ir.types import BOOL, ValueType

if TYPE_CHECKING:
    from vyre_py.gate.expressions import Expressions

MOVING_OPS = frozenset({"select", "shuffle", "shuffle_xor", "shuffle_up", "shuffle_down"})
"""These only move their operands, and so take structs too."""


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


def construct(checker: Expressions, node: n.Call, type: StructType) -> t.Expr:
    values = checker.values(node.args)
    match values:
        case [t.Expr() as same] if same.type is type:
            return t.Convert(node.span, type, same)
    require_arguments(node, len(type.fields), usage=", ".join(field.name for field in type.fields))
    pairs = zip(type.fields, values, strict=True)
    fields = [
        checker.coerce(value, field.type, f"the field `{field.name}` of {type}") for field, value in pairs
    ]
    return t.Struct(node.span, type, tuple(fields))


def require_no_struct(type: ValueType, owner: str, span: Span | None) -> None:
    if isinstance(type, StructType):
        raise refuse(
            "type-mismatch", f"{owner} cannot take the struct {type}", fixes.for_struct(type, BOOL), span
        )


def _find(checker: Expressions, type: ValueType, name: str, span: Span | None) -> Field:
    if not isinstance(type, StructType):
        fix = "take a lane with v[k]" if type.lanes > 1 else f"remove `.{name}`"
        raise refuse("wrong-kind", f"{type} is no struct, and has no field `{printable(name)}`", fix, span)
    fields = {field.name: field for field in type.fields}
    if name not in fields:
        fix = checker.findings.suggest(name, fields, "use one of " + ", ".join(fields))
        raise refuse("unknown-name", f"{type} has no field `{printable(name)}`", fix, span)
    return fields[name]


def is_place(node: n.Expr) -> bool:
    """Whether it is written as an element, or as a part of one."""
    while isinstance(node, n.Field):
        node = node.base
    return isinstance(node, n.Index)


def _narrowed(reference: t.Reference, first: int) -> t.Reference:
    before = reference.part.first if reference.part else 0
    return attrs.evolve(reference, part=t.Part(reference.span, before + first))


def field(checker: Expressions, base: n.Expr, name: str, span: Span | None) -> t.Expr:
    """Of a struct in memory, only the field is accessed."""
    owner = checker.check(base)
    if isinstance(owner, t.Reference):
        raise _of_all_elements(owner, name, span)
    if isinstance(owner, t.Element) and is_place(base):
        found = _find(checker, owner.type, name, span)
        return t.Element(span, found.type, _narrowed(owner.reference, found.first))
    value = checker.settle(checker.as_value(owner, base))
    found = _find(checker, value.type, name, span)
    if isinstance(value, t.Field):
        return t.Field(span, found.type, value.struct, value.first + found.first)
    if isinstance(value, t.Struct) and all(
        isinstance(x, (t.Struct, t.Vector, t.Constant)) for x in t.walk(value)
    ):
        assert isinstance(value.type, StructType)
        return attrs.evolve(value.fields[value.type.fields.index(found)], span=span)
    return t.Field(span, found.type, value, found.first)


def _of_all_elements(array: t.Reference, name: str, span: Span | None) -> Refused:
    message = f"`{array.storage.name}` has no field `{printable(name)}`: only a struct in it can have one"
    return refuse("wrong-kind", message, f"index it first: {array.storage.name}[i].{name}", span)


def lane(vector: t.Element, index: t.Expr, span: Span | None) -> t.Element:
    """One lane of a vector field in memory."""
    known, lanes = evaluate(index), vector.type.lanes
    if known is not None and 0 <= known < lanes:
        return t.Element(span, vector.type.element, _narrowed(vector.reference, int(known)))
    assert vector.reference.part
    storage, first = vector.reference.storage, vector.reference.part.first
    name = storage.name + scalars_of(storage.type.element)[first].path.removesuffix("[0]")
    part = t.Part(span, first, index, lanes, name)
    return t.Element(span, vector.type.element, attrs.evolve(vector.reference, part=part))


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
