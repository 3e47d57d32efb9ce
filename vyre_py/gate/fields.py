"""The fields of a struct, in a value or in memory."""

from __future__ import annotations

import attrs

from vyre_py.errors import Span, printable
from vyre_py.gate import fixes
from vyre_py.gate.findings import Findings, Refused, refuse
from vyre_py.gate.folding import evaluate
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.structs import Field, StructType, scalars_of
from vyre_py.ir.types import BOOL, ValueType

MOVING_OPS = frozenset({"select", "shuffle", "shuffle_xor", "shuffle_up", "shuffle_down"})
"""These only move their operands, and so take structs too."""


def require_no_struct(type: ValueType, owner: str, span: Span | None) -> None:
    if isinstance(type, StructType):
        raise refuse(
            "type-mismatch", f"{owner} cannot take the struct {type}", fixes.for_struct(type, BOOL), span
        )


def _find(findings: Findings, type: ValueType, name: str, span: Span | None) -> Field:
    if not isinstance(type, StructType):
        fix = "take a lane with v[k]" if type.lanes > 1 else f"remove `.{name}`"
        raise refuse("wrong-kind", f"{type} is no struct, and has no field `{printable(name)}`", fix, span)
    fields = {field.name: field for field in type.fields}
    if name not in fields:
        fix = findings.suggest(name, fields, "use one of " + ", ".join(fields))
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


def in_memory(findings: Findings, element: t.Element, name: str, span: Span | None) -> t.Element:
    """Only the field is accessed."""
    found = _find(findings, element.type, name, span)
    return t.Element(span, found.type, _narrowed(element.reference, found.first))


def of_value(findings: Findings, value: t.Expr, name: str, span: Span | None) -> t.Expr:
    found = _find(findings, value.type, name, span)
    if isinstance(value, t.Field):
        return t.Field(span, found.type, value.struct, value.first + found.first)
    is_constant = all(isinstance(part, (t.Struct, t.Vector, t.Constant)) for part in t.walk(value))
    if is_constant and isinstance(value, t.Struct) and isinstance(value.type, StructType):
        return attrs.evolve(value.fields[value.type.fields.index(found)], span=span)
    return t.Field(span, found.type, value, found.first)


def of_whole_array(array: t.Reference, name: str, span: Span | None) -> Refused:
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
