"""Pointers, loads and stores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from vyre_py.emit.nvptx.instructions import Asm, Llvm, Load, Pointer, Store, asm
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.ir import typed as t
from vyre_py.ir.numbers import wrap
from vyre_py.ir.types import U32, U64
from vyre_py.mir.fold import never_wraps
from vyre_py.mir.nodes import TRUE, Instruction, Value, constant
from vyre_py.mir.rewriter import Rules

_MOST_DISPLACEMENT = 1 << 24
_MOST_TERMS = 8

_Linear = tuple[tuple[tuple[Value, int], ...], int]
"""An integer as an exact sum of multiples of others, and a constant."""


def pointer(b: GpuRewriter, storage: t.Storage, offset: Value, in_range: bool = True) -> Value:
    if b.rank is not None:
        return _remote_pointer(b, storage, offset, b.rank)
    return own_pointer(b, storage, offset, in_range)


def _remote_pointer(b: GpuRewriter, array: t.Storage, offset: Value, rank: Value) -> Value:
    """A generic one. The array's start is mapped, so that many accesses share that."""
    text = "cvta.shared.u64 $0, $1; mapa.u64 $0, $0, $2;"
    start = own_pointer(b, array, constant(U64, 0))
    (start,) = b.emit("target_value", (start, rank), (U64,), Asm(text, writes_early=True))
    address = b.op("add", start, b.op("mul", offset, array.type.element.size))
    return b.emit("target_value", (address,), (U64,), Llvm("inttoptr {0} to ptr", "ptr"))[0]


def own_pointer(b: GpuRewriter, storage: t.Storage, offset: Value, in_range: bool = True) -> Value:
    terms, fixed = _linear_form(b, offset) if storage.space == "shared" else ((), 0)
    if not terms or abs(fixed) > _MOST_DISPLACEMENT:
        return b.emit("target_value", (offset,), (U64,), Pointer(storage, in_range))[0]
    # With the constant kept apart, the accesses of an unrolled loop share one address register.
    # A tile's rows also differ by their swizzle, which on bytes is one instruction for a row, not two.
    # Tiles of narrower elements are read as fragments, and gain nothing.
    unit = U32.size if storage.type.layout == "tile" and storage.type.element.size == U32.size else 1
    varying = constant(U32, 0)
    for value, times in terms:
        term = _shifted(b, value, unit) if unit > 1 else b.convert(value, U32)
        varying = b.op("add", varying, b.op("mul", term, wrap(U32, times)))
    return b.emit("target_value", (varying,), (U64,), Pointer(storage, False, fixed * unit, unit > 1))[0]


def _shifted(b: GpuRewriter, value: Value, power_of_two: int) -> Value:
    """Their product as a `u32`, with any exclusive or done last."""
    if mixed := value.made_by("xor"):
        return b.op("xor", *[_shifted(b, arg, power_of_two) for arg in mixed.args])
    return b.op("mul", b.convert(value, U32), power_of_two)


def _linear_form(b: GpuRewriter, value: Value) -> _Linear:
    if value.known is not None:
        return (), value.known
    if value not in b.linear_forms:
        b.linear_forms[value] = (value.source and _combined(b, value.source)) or (((value, 1),), 0)
    return b.linear_forms[value]


def _combined(b: GpuRewriter, source: Instruction) -> _Linear | None:
    if source.op == "convert":
        (given,), type = source.args, source.result.type
        is_same = not given.type.is_float and given.facts.within(type.min, type.max)
        return _linear_form(b, given) if is_same else None
    if not source.results or not never_wraps(source):
        return None
    first, second = _linear_form(b, source.args[0]), _linear_form(b, source.args[1])
    if source.op in ("add", "sub"):
        terms, fixed = _scaled(second, -1) if source.op == "sub" else second
        return (first[0] + terms, first[1] + fixed) if len(first[0] + terms) <= _MOST_TERMS else None
    if not second[0]:
        return _scaled(first, 1 << second[1] % source.result.type.bits if source.op == "shl" else second[1])
    return _scaled(second, first[1]) if source.op == "mul" and not first[0] else None


def _scaled(form: _Linear, factor: int) -> _Linear:
    return tuple([(value, times * factor) for value, times in form[0]]), form[1] * factor


def _divide_apart(b: GpuRewriter, division: Instruction) -> Value | None:
    """Keeps a constant apart in `(x + 5) / 4` and `(x + 5) % 4`, if 4 divides `x`; or in `(x + 8) / 4`."""
    (total, divisor), addition = division.args, division.args[0].made_by("add")
    if not (divisor.known and addition and total.type.kind == "unsigned" and never_wraps(addition)):
        return None
    varying, fixed = addition.args
    if fixed.known is None or (varying.facts.multiple % divisor.known and fixed.known % divisor.known):
        return None
    return b.op("add", b.op(division.op, varying, divisor), b.op(division.op, fixed, divisor))


def _address(b: GpuRewriter, address: Instruction) -> Value:
    element = pointer(b, address.data, address.args[0])
    return b.emit("target_value", (element,), (U64,), Llvm("ptrtoint {0} to i64"))[0]


def _candidates(b: GpuRewriter, access: Instruction) -> list[tuple[Value, Value]]:
    """An accumulator must stay in registers, so a run-time index chooses among all its elements."""
    offset, guard = access.args[:2]
    if access.data.type.layout != "accumulator" or offset.known is not None:
        return []
    count = math.prod(access.data.type.shape)
    return [(b.all_of(guard, b.op("eq", offset, k)), constant(U64, k)) for k in range(count)]


def _read(b: GpuRewriter, read: Instruction) -> Sequence[Value]:
    (offset, guard, *fills), storage = read.args, read.data
    types = [fill.type for fill in fills]
    if candidates := _candidates(b, read):
        (result,) = fills
        for is_chosen, at in candidates:
            result = b.select(is_chosen, b.emit("read", (at, TRUE, *fills), types, storage)[0], result)
        return (result,)
    if guard is not TRUE:
        with b.block(types) as done:
            b.exit_unless(guard, done, fills)
            b.exit(done, b.emit("read", (offset, TRUE, *fills), types, storage))
        return done.results
    # The previous kernel may still write it when a dependent one starts.
    is_invariant = storage.type.access == "in" and not b.signature.dependent
    loaded = b.emit("target_read", (pointer(b, storage, offset),), types, Load(is_invariant))
    if storage.type.layout == "accumulator":
        # To LLVM a product is done when it starts. This keeps every use of it after the wait.
        return asm(b, "", *loaded, types=types, in_place=1)
    return loaded


def _write(b: GpuRewriter, write: Instruction) -> Sequence[Value]:
    (offset, guard, *values), storage = write.args, write.data
    if candidates := _candidates(b, write):
        for is_chosen, at in candidates:
            (old,) = b.emit("read", (at, TRUE, *values), (values[0].type,), storage)
            b.emit("write", (at, TRUE, b.select(is_chosen, values[0], old)), data=storage)
        return ()
    if storage in b.factor_arrays and values[0].type.size == U32.size:
        # To LLVM a product has read its registers when it starts. This keeps every write after the wait.
        values = [*asm(b, "mov.b32 $0, $1;", *values, types=[values[0].type])]
    with b.when(guard):
        return b.emit("target_effect", (pointer(b, storage, offset), *values), data=Store)


RULES: Rules = {
    "read": _read,
    "write": _write,
    "address": _address,
    **dict.fromkeys(("div", "rem"), _divide_apart),
}
