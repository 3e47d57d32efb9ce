"""The struct types that NumPy's structured types, named tuples and dataclasses stand for."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from vyre_py.ir import nodes as n
from vyre_py.ir.structs import StructType, struct_type
from vyre_py.ir.types import LANE_COUNTS, ValueType

UNNAMED = "Record"

_Lookup = Callable[[Any], ValueType | None]


class NoStruct(Exception):
    """Why a type that has fields cannot be a struct, and the fix."""


def has_fields(value: object) -> bool:
    if isinstance(value, np.dtype):
        return bool(value.names)
    is_named_tuple = isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields")
    return is_named_tuple or (isinstance(value, type) and dataclasses.is_dataclass(value))


def struct_for(value: Any, lookup: _Lookup) -> StructType:
    """`lookup` gives the type that a field without fields of its own has."""
    if not isinstance(value, np.dtype):
        try:
            hints = typing.get_type_hints(value)
        except NameError as error:
            raise NoStruct(f"an annotation cannot be read: {error}", "define its types globally") from None
        names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
        return struct_type(value.__name__, [_member(name, hints.get(name), lookup) for name in names])
    fields: Any = value.fields
    members = [_member(name, fields[name][0], lookup) for name in value.names or ()]
    offsets = [fields[name][1] for name in value.names or ()]
    for is_packed in (not value.isalignedstruct, value.isalignedstruct):
        type = struct_type(UNNAMED, members, is_packed)
        if type.size == value.itemsize and [field.offset for field in type.fields] == offsets:
            return type
    fix = "pass the array with all its fields, or copy it with numpy.lib.recfunctions.repack_fields"
    raise NoStruct("its fields are neither packed nor laid out as by align=True", fix)


def _member(name: str, given: Any, lookup: _Lookup) -> tuple[str, ValueType]:
    if not n.NAME.fullmatch(name) or name in n.NO_FIELD_NAMES:
        raise NoStruct(
            f"a field cannot be named `{name}`", "rename it, with an ASCII name that is no keyword"
        )
    if has_fields(given):
        return name, struct_for(given, lookup)
    base, shape = (given.base, given.shape) if isinstance(given, np.dtype) else (given, ())
    type = lookup(base) if getattr(base, "isnative", True) else None
    if type and not shape:
        return name, type
    if type and not type.is_struct and len(shape) == 1 and shape[0] in LANE_COUNTS:
        return name, type.with_lanes(shape[0])
    fix = "make each field a number, a struct, or a vector of 2, 3, 4, 8 or 16 numbers"
    raise NoStruct(f"its field `{name}` is {given}", fix)
