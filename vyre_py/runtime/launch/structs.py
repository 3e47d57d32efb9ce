"""Arguments of struct types: whether an array has the layout, and the bytes of a single struct."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from vyre_py.errors import LaunchError
from vyre_py.ir.structs import StructType
from vyre_py.ir.types import ValueType
from vyre_py.runtime.arrays.description import ArrayInfo


def check_layout(type: StructType, array: ArrayInfo, label: str) -> None:
    given = getattr(array.value, "dtype", None)
    if not isinstance(given, np.dtype) and array.dtype in ("complex64", "complex128"):
        given = np.dtype(array.dtype)
    subject = f"{label} is a buffer of {type}"
    if not isinstance(given, np.dtype) or not _fields(given) or (given.kind == "c" and type.is_complex):
        if array.dtype == str(type.dtype):
            return
        message = f"{subject}, and was given an array of {array.dtype}"
    elif difference := _first_difference(type, given):
        message = f"{subject}, and {difference}"
    else:
        return
    raise LaunchError(message, f"pass an array of {spelling(type)}; nothing is converted implicitly")


def spelling(type: StructType) -> str:
    """Of its dtype, in Python."""

    def member(name: str, type: ValueType) -> str:
        written = spelling(type) if isinstance(type, StructType) else repr(type.dtype.name)
        return f"({name!r}, {written}{f', {type.lanes}' * (type.lanes > 1)})"

    if type.is_complex:
        return f"np.{type.dtype}"
    members = ", ".join(member(*field[:2]) for field in type.fields)
    return f"np.dtype([{members}]{', align=True' * (not type.is_packed)})"


def _fields(dtype: np.dtype[Any]) -> dict[str, tuple[np.dtype[Any], int]]:
    """The type and offset of each. A complex number has two."""
    if dtype.kind == "c":
        part = np.dtype(f"f{dtype.itemsize // 2}").newbyteorder(dtype.byteorder)
        return {"real": (part, 0), "imag": (part, part.itemsize)}
    fields: Any = dtype.fields
    return {name: fields[name][:2] for name in dtype.names or ()}


@lru_cache(maxsize=256)
def _first_difference(type: StructType, given: np.dtype[Any]) -> str | None:
    return next(_differences(type, given, ""), None)


def _differences(type: StructType, given: np.dtype[Any], path: str) -> Iterator[str]:
    fields = _fields(given)
    for name, wanted, offset, _ in type.fields:
        subject = f"its field `{path}{name}`"
        if name not in fields:
            yield f"the array has no field `{path}{name}`, only {', '.join(_fields(given))}"
            return
        dtype, at = fields.pop(name)
        shape = (wanted.lanes,) * (wanted.lanes > 1)
        if isinstance(wanted, StructType) and _fields(dtype):
            yield from _differences(wanted, dtype, f"{path}{name}.")
        elif (dtype.base, dtype.shape) != (wanted.dtype, shape):
            has = f"{dtype.base}{list(dtype.shape) or ''}"
            yield f"{subject} is {wanted}, but the array's is {has}"
        if at != offset:
            yield f"{subject} is at byte {offset}, but the array's is at byte {at}"
    for name in fields:
        yield f"the array has a field `{path}{name}` that {type} lacks"
    if given.itemsize != type.size:
        subject = f"its field `{path[:-1]}`" if path else "each element"
        cause = f"the padding after `{path}{type.fields[-1].name}` differs"
        yield f"{subject} has {type.size} bytes, but {given.itemsize} in the array: {cause}"


def members(type: ValueType, given: Any, label: str) -> Iterator[tuple[ValueType, int, Any, str]]:
    """Each scalar of a struct that is passed by value: its type, offset, value and label."""
    if isinstance(type, StructType):
        names = [field.name for field in type.fields]
        parts = [(field.type, field.offset, f".{field.name}") for field in type.fields]
        values = _by_name(type, names, given, label)
    elif type.lanes > 1:
        parts = [(type.element, k * type.element.size, f"[{k}]") for k in range(type.lanes)]
        values = list(given) if isinstance(given, (tuple, list)) or getattr(given, "ndim", 0) == 1 else []
        if len(values) != type.lanes:
            raise LaunchError(
                f"{label} is {type}, and was not given {type.lanes} numbers", "pass a tuple of them"
            )
    else:
        yield type, 0, given, label
        return
    for (part, start, path), value in zip(parts, values, strict=True):
        name, _, rest = label.rpartition("` of ")
        for scalar, offset, number, inner in members(part, value, f"{name}{path}` of {rest}"):
            yield scalar, start + offset, number, inner


def _by_name(type: StructType, names: list[str], given: Any, label: str) -> list[Any]:
    """From a NumPy record, a mapping, a tuple in the fields' order, or an object with such attributes."""
    if isinstance(given, np.void) and given.dtype.names:
        given = {name: given[name] for name in given.dtype.names}
    elif isinstance(given, tuple) and hasattr(given, "_asdict"):
        given = given._asdict()
    fix = f"pass a NumPy record, a dict or a tuple with {', '.join(names)}"
    if isinstance(given, Mapping):
        for name in [*names, *given]:
            if name not in names or name not in given:
                problem = "was given nothing for its field" if name in names else "has no field"
                raise LaunchError(f"{label} is the struct {type}, and {problem} `{name}`", fix)
        return [given[name] for name in names]
    if isinstance(given, (tuple, list)) and len(given) == len(names):
        return list(given)
    if type.is_complex:
        fix = "pass a complex number"
    if isinstance(given, numbers.Complex) == type.is_complex and not isinstance(given, bool):
        with suppress(AttributeError):
            return [getattr(given, name) for name in names]
    count = f" with {len(given)} items" if isinstance(given, (tuple, list)) else ""
    message = f"{label} is the struct {type}, and was given a value of type {given.__class__.__name__}{count}"
    raise LaunchError(message, fix)
