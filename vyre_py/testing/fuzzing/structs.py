"""Generates structs of any layout, and takes them through variables, calls, arrays and buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from vyre_py.ir.ops import OPS
from vyre_py.ir.structs import StructType, struct_type
from vyre_py.ir.types import BOOL, ValueType
from vyre_py.testing.fuzzing.draft import Draft, Varies
from vyre_py.testing.fuzzing.edges import rich_values
from vyre_py.testing.fuzzing.expressions import any_type, expression, index, leaf
from vyre_py.testing.fuzzing.values import bind, observe, update_symbol
from vyre_py.testing.inputs import structs_of

_LANE = Varies.BY_LANE
_MOST_SHARED_BYTES = 4096


def use_struct(d: Draft) -> None:
    type, name = _declare(d, may_nest=True), d.fresh("record")
    d.line(f"var {name}: {type};" if d.choose.chance(10) else f"var {name} = {_made(d, type)};")
    moves: dict[Callable[[Draft, StructType, str], None], int] = {
        _update: 3,
        _through_call: 2,
        _chosen: 2,
        _through_buffer: 8 * d.in_kernel,
        _through_private: 3 * d.has_arrays,
        _through_shared: 4 * d.can_meet(Varies.NEVER),
    }
    for _ in range(d.choose.between(1, 3)):
        d.spend(3 * len(type.scalars))
        d.choose.weighted(moves)(d, type, name)
    _observe(d, type, name)


def _declare(d: Draft, *, may_nest: bool) -> StructType:
    members = []
    for k in range(d.choose.between(1, 4 if may_nest else 2)):
        scalar = any_type(d, vectors=False).with_lanes(d.choose.weighted({1: 12, 2: 2, 3: 2, 4: 1}))
        members.append((f"f{k}", _declare(d, may_nest=False) if may_nest and d.choose.chance(15) else scalar))
    type = struct_type(f"{d.name}_{d.fresh('Struct')}", members, d.choose.chance(40))
    fields = " ".join(f"{name}: {member};" for name, member in members)
    d.items[type.name] = f"struct {type}{' packed' * type.is_packed} {{ {fields} }}"
    return type


def _made(d: Draft, type: ValueType) -> str:
    if not isinstance(type, StructType):
        return leaf(d, type, _LANE)
    return f"{type}({', '.join(_made(d, field.type) for field in type.fields)})"


def _observe(d: Draft, type: ValueType, text: str) -> None:
    if isinstance(type, StructType):
        for field in type.fields:
            _observe(d, field.type, f"{text}.{field.name}")
    else:
        observe(d, *bind(d, text, type))


def _part(d: Draft, type: ValueType) -> tuple[str, ValueType]:
    """A field at some depth, or a lane of one."""
    path = ""
    while isinstance(type, StructType) and (not path or d.choose.chance(70)):
        field = d.choose.pick(type.fields)
        path, type = f"{path}.{field.name}", field.type
    if type.lanes > 1 and d.choose.chance(60):
        return f"{path}[{index(d, type.lanes, 1, _LANE)}]", type.element
    return path, type


def _update(d: Draft, type: StructType, place: str) -> None:
    path, part = _part(d, type)
    if part.is_struct:
        d.line(f"{place}{path} = {_made(d, part)};")
    else:
        d.line(f"{place}{path} {update_symbol(d, part)} {expression(d, part, _LANE, 1)};")


def _through_call(d: Draft, type: StructType, name: str) -> None:
    function, field = f"{d.name}_{d.fresh('swap')}", d.choose.pick(type.fields)
    body = f"var t = s; if c {{ t.{field.name} = v; return t; }} return s;"
    d.items[function] = f"fn {function}(s: {type}, c: bool, v: {field.type}) -> {type} {{ {body} }}"
    d.line(f"{name} = {function}({name}, {leaf(d, BOOL, _LANE)}, {_made(d, field.type)});")


def _chosen(d: Draft, type: StructType, name: str) -> None:
    other = _made(d, type)
    if d.in_kernel and d.choose.chance(50):
        other = d.fresh("given")
        d.parameters[other] = f"{other}: {type}", _content(d, type, 1)[0]
    elif d.can_meet(Varies.BY_SUBGROUP):
        other = f"shuffle_xor({name}, 1)"
    d.line(f"{name} = select({leaf(d, BOOL, _LANE)}, {name}, {other});")


def _content(d: Draft, type: StructType, count: int) -> NDArray[Any]:
    return structs_of(type, count, lambda scalar: rich_values(scalar, count, d.random))


def _through(d: Draft, type: StructType, name: str, row: str, at: str) -> None:
    """Changes an element that the thread owns, and reads some of it back."""
    place = f"{row}[{at}]"
    if d.choose.chance(60):
        d.line(f"{place} = {name};")
    for _ in range(d.choose.below(3)):
        _update(d, type, place)
    path, part = _part(d, type)
    _observe(d, part, place + path)
    d.line(f"{name} = {f'load_or({row}, {at}, {name})' if d.choose.chance(20) else place};")


def _through_buffer(d: Draft, type: StructType, name: str) -> None:
    count = max(1, d.all_threads - d.may_stray)
    buffer = d.buffer(d.fresh("records"), "inout", type, count, _content(d, type, count))
    _through(d, type, name, buffer, "thread")
    op = OPS[d.choose.pick(("atomic_max", "atomic_exchange"))]
    for field in type.fields:
        if field.type.is_integer and field.type in op.types and not type.is_packed:
            call = f"{op.name}({buffer}.{field.name}, thread, {leaf(d, field.type, _LANE)})"
            bind(d, call, field.type)


def _through_private(d: Draft, type: StructType, name: str) -> None:
    array = d.fresh("records")
    d.line(f"var {array}: {type}[2][3];")
    _through(d, type, name, f"{array}[me % 2]", index(d, 3, 1, _LANE))


def _through_shared(d: Draft, type: StructType, name: str) -> None:
    if type.size * d.threads > _MOST_SHARED_BYTES:
        return
    array = d.fresh("records")
    d.line(f"shared {array}: {type}[{d.threads}];")
    d.line("barrier();")
    d.line(f"{array}[me] = {name};")
    _through(d, type, name, array, "me")
    d.line("barrier();")
    d.line(f"{name} = {array}[(me + 1) % {d.threads}];")
