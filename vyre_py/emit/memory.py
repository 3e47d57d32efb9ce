"""Loads and stores, with the bounds and alignment checks that the facts do not remove."""

from __future__ import annotations

import math
from functools import partial, reduce

import attrs

from vyre_py.emit.conversions import Cell, as_parts, convert, convert_scalar, from_parts, lanes, part_type
from vyre_py.emit.integers import binary, both, compare, linear_form, resize, select
from vyre_py.emit.values import LLVM_TYPES, TRUE, Operand, Value, Vector, constant
from vyre_py.emit.writer import Writer
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import PANEL_BYTES
from vyre_py.ir.numbers import wrap
from vyre_py.ir.types import BOOL, U8, U16, U32, U64, ValueType

POINTER_TYPES = {
    "global": "ptr addrspace(1)",
    "table": "ptr addrspace(1)",
    "shared": "ptr addrspace(3)",
    "private": "ptr",
}
MAX_LENGTH = 1 << 62
_WIDEST_BYTES = 16
_MOST_FIXED_OFFSET = 1 << 24
_ZERO = constant(U64, 0)


@attrs.frozen
class View:
    """A buffer, an array, or a part of an array that its leading indices select."""

    storage: t.Storage
    base: str
    align: int
    extents: tuple[Value, ...]
    """Of the axes that are still open; all but a buffer's are constants."""
    offset: Value = _ZERO
    """In elements from `base`."""
    in_range: Value = TRUE
    swizzle: Value = _ZERO
    """For a row of a tile, what its columns are exclusive-ored with."""

    @property
    def element(self) -> ValueType:
        """As it is in memory."""
        return as_stored(self.storage.type.element)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of an array, whose extents are constants."""
        return tuple([extent.facts.low for extent in self.extents])


def as_stored(type: ValueType) -> ValueType:
    """A `bool` is a byte in memory and among parameters."""
    return U8 if type is BOOL else type


def position(w: Writer, index: Value) -> Value:
    """An index as a `u64`. A negative one becomes larger than any length."""
    return resize(w, index, U64)


def select_part(w: Writer, view: View, index: Value, checked: bool) -> View:
    """`view[index]`: a row, or with no axis left, an element."""
    at, inner, swizzle = position(w, index), view.extents[1:], _ZERO
    if view.storage.type.layout == "tile" and len(inner) < 2:
        step, swizzle = _step_in_tile(w, view, at)
    else:
        step = binary(w, "mul", at, math.prod(view.shape[1:])) if inner else at
    offset = step if view.offset.known == 0 else binary(w, "add", view.offset, step)
    in_range = both(w, view.in_range, compare(w, "lt", at, view.extents[0])) if checked else view.in_range
    return View(view.storage, view.base, view.align, inner, offset, in_range, swizzle)


def _step_in_tile(w: Writer, view: View, at: Value) -> tuple[Value, Value]:
    """In a panel, the 16-byte pieces of each row are permuted by the row's number modulo 8."""
    width, piece = PANEL_BYTES // view.element.size, _WIDEST_BYTES // view.element.size
    if len(view.extents) == 2:
        return binary(w, "mul", at, width), binary(w, "mul", binary(w, "and", at, 7), piece)
    rows = (view.storage.type.shape or ())[-2]
    panel = binary(w, "mul", binary(w, "div", at, width), rows * width)
    return binary(w, "add", panel, binary(w, "xor", binary(w, "rem", at, width), view.swizzle)), _ZERO


def address(w: Writer, view: View, in_range: bool = True) -> str:
    """The typed pointer to the start of a view."""
    if view.storage.space == "private" and view.offset.known is None:
        w.module.has_rolled_private_access = True
    pointer = POINTER_TYPES[view.storage.space]
    element = LLVM_TYPES[view.element]
    terms, fixed = linear_form(view.offset)
    if view.storage.space != "shared" or not terms or abs(fixed) > _MOST_FIXED_OFFSET:
        how = "getelementptr" + " inbounds" * in_range
        return f"{pointer} " + w.assign(f"{how} {element}, {pointer} {view.base}, {view.offset}")
    # With the constant kept apart, the accesses of an unrolled loop share one address register.
    key = (view.base, element, *[(value.ref, value.type, times) for value, times in terms])
    if key not in w.addresses:
        products = [binary(w, "mul", resize(w, value, U32), wrap(U32, times)) for value, times in terms]
        varying = reduce(partial(binary, w, "add"), products)
        w.addresses[key] = w.assign(f"getelementptr {element}, {pointer} {view.base}, {varying}")
    return f"{pointer} " + w.assign(f"getelementptr {element}, {pointer} {w.addresses[key]}, i32 {fixed}")


def load(w: Writer, row: View, index: Value, fill: Operand, checked: bool) -> Operand:
    """What is at `row[index]`, in as many lanes as `fill`, which stands in for those out of range."""
    type = fill.type
    if type.lanes == 1:
        return _load_element(w, select_part(w, row, index, checked), lanes(w, fill)[0])
    _, is_wide, needs_lanes = plan_wide(w, row, index, type, checked)

    def by_lanes() -> Operand:
        if not needs_lanes:
            return fill
        elements = zip(_lane_views(w, row, index, type.lanes, checked), lanes(w, fill), strict=True)
        return Vector(type, [_load_element(w, element, otherwise) for element, otherwise in elements])

    if is_wide.known is not None:
        return _load_wide(w, row, index, type) if is_wide.known else by_lanes()
    result = Cell(w, type, scratch=True)
    w.either(is_wide, lambda: result.set(_load_wide(w, row, index, type)), lambda: result.set(by_lanes()))
    return result.get()


def store(w: Writer, row: View, index: Value, value: Operand, checked: bool) -> None:
    if isinstance(value, Value):
        _store_element(w, select_part(w, row, index, checked), value)
        return
    _, is_wide, needs_lanes = plan_wide(w, row, index, value.type, checked)

    def by_lanes() -> None:
        if needs_lanes:
            elements = _lane_views(w, row, index, value.type.lanes, checked)
            for element, lane in zip(elements, lanes(w, value), strict=True):
                _store_element(w, element, lane)

    w.either(is_wide, lambda: _store_wide(w, row, index, value), by_lanes)


def is_all_inside(w: Writer, index: Value, count: int, extent: Value) -> Value:
    """Whether all of `index .. index + count` is below `extent`."""
    at = position(w, index)
    if min(at.facts.multiple, extent.facts.multiple) >= count:
        return compare(w, "lt", at, extent)
    return compare(w, "lt", at, binary(w, "sub", binary(w, "max", extent, count - 1), count - 1))


def is_aligned(w: Writer, view: View, size: int) -> Value:
    offset_is_aligned = view.offset.facts.multiple * view.element.size >= size
    if offset_is_aligned and view.align >= size:
        return TRUE
    start = _ZERO
    if view.align < size:
        start = w.value(U64, f"ptrtoint {POINTER_TYPES[view.storage.space]} {view.base} to i64")
    if not offset_is_aligned:
        start = binary(w, "add", start, binary(w, "mul", view.offset, view.element.size))
    return compare(w, "eq", binary(w, "and", start, size - 1), 0)


def plan_wide(w: Writer, row: View, index: Value, type: ValueType, checked: bool) -> tuple[View, Value, bool]:
    """Where a wide access starts, when it may be made, and whether otherwise single lanes may be in range."""
    start = select_part(w, row, index, checked=False)
    if row.storage.space == "private":
        return start, constant(BOOL, False), True
    aligned = is_aligned(w, start, min(type.size, _WIDEST_BYTES))
    inside = is_all_inside(w, index, type.lanes, row.extents[0]) if checked else TRUE
    is_all_or_none = (
        inside.known == 1 or min(index.facts.multiple, row.extents[0].facts.multiple) >= type.lanes
    )
    return start, both(w, both(w, row.in_range, inside), aligned), not (is_all_or_none and aligned.known == 1)


def first_position(w: Writer, index: Value, count: int) -> Value:
    """The position of the first of `count` elements. A huge index does not wrap round to the start."""
    first = position(w, index)
    may_wrap = not index.type.is_signed and first.facts.high > U64.max - count
    return binary(w, "min", first, MAX_LENGTH) if may_wrap else first


def _lane_views(w: Writer, row: View, index: Value, count: int, checked: bool) -> list[View]:
    first = first_position(w, index, count)
    return [select_part(w, row, binary(w, "add", first, lane), checked) for lane in range(count)]


def _load_element(w: Writer, element: View, fill: Value) -> Value:
    if element.in_range.known == 0:
        return fill
    if element.in_range.known == 1:
        return _read(w, element)
    result = w.scratch(fill.type)
    w.set(result, fill)
    with w.when(element.in_range):
        w.set(result, _read(w, element))
    return w.get(result)


def _read(w: Writer, element: View) -> Value:
    storage, known = element.storage, element.offset.known
    if storage.space == "table" and known is not None and known < len(storage.values):
        return constant(storage.type.element, storage.values[known])
    if storage.type.layout == "accumulator" and known is None:
        result = constant(element.element, 0)
        for is_chosen, candidate in _candidates(w, element):
            result = select(w, is_chosen, _read(w, candidate), result)
        return result
    instruction = f"load {LLVM_TYPES[element.element]}, {address(w, element)}, align {element.element.size}"
    value = w.value(element.element, instruction + _invariance(storage))
    if storage.type.layout == "accumulator":
        # To LLVM a product is done when it starts. This keeps every use of it after the wait.
        (value,) = w.asm("", [value.type], value, effects=True, in_place=1)
    return convert_scalar(w, value, storage.type.element)


def _candidates(w: Writer, element: View) -> list[tuple[Value, View]]:
    """An accumulator must stay in registers, so a run-time index chooses among all its elements."""
    return [
        (
            both(w, element.in_range, compare(w, "eq", element.offset, k)),
            attrs.evolve(element, offset=constant(U64, k), in_range=TRUE),
        )
        for k in range(math.prod(element.storage.type.shape or ()))
    ]


def _store_element(w: Writer, element: View, value: Value) -> None:
    if element.storage.type.layout == "accumulator" and element.offset.known is None:
        for is_chosen, candidate in _candidates(w, element):
            _store_element(w, candidate, select(w, is_chosen, value, _read(w, candidate)))
    elif element.in_range.known != 0:
        with w.when(element.in_range):
            stored = convert_scalar(w, value, element.element)
            w.do(f"store {stored}, {address(w, element)}, align {element.element.size}")


def _invariance(storage: t.Storage) -> str:
    """Lets a load go through the read-only cache."""
    return ", !invariant.load !0" if storage.type.access == "in" else ""


def _chunks(w: Writer, row: View, index: Value, type: ValueType) -> tuple[ValueType, int, list[str]]:
    """A wide access as instructions of at most 16 bytes: their scalar type, its count, and their operands."""
    part = U16 if type.size == 2 else part_type(type)
    size, first = min(type.size, _WIDEST_BYTES), position(w, index)
    lanes_each = size // type.element.size
    starts = [first] + [binary(w, "add", first, k) for k in range(lanes_each, type.lanes, lanes_each)]
    operands = [f"{address(w, select_part(w, row, start, checked=False))}, align {size}" for start in starts]
    return part, size // part.size, operands


def _load_wide(w: Writer, view: View, index: Value, type: ValueType) -> Operand:
    stored_type = view.element.with_lanes(type.lanes)
    part, count, operands = _chunks(w, view, index, stored_type)
    chunk_type = f"<{count} x {LLVM_TYPES[part]}>"
    loaded = []
    for operand in operands:
        chunk = w.assign(f"load {chunk_type}, {operand}{_invariance(view.storage)}")
        loaded += [w.value(part, f"extractelement {chunk_type} {chunk}, i32 {k}") for k in range(count)]
    return convert(w, from_parts(w, loaded, stored_type), type)


def _store_wide(w: Writer, view: View, index: Value, value: Vector) -> None:
    stored = convert(w, value, view.element.with_lanes(value.type.lanes))
    part, count, operands = _chunks(w, view, index, stored.type)
    chunk_type = f"<{count} x {LLVM_TYPES[part]}>"
    remaining = iter(as_parts(w, stored, part))
    for operand in operands:
        chunk = "poison"
        for k in range(count):
            chunk = w.assign(f"insertelement {chunk_type} {chunk}, {next(remaining)}, i32 {k}")
        w.do(f"store {chunk_type} {chunk}, {operand}")
