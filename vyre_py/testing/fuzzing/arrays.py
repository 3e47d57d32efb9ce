"""Generates N-d arrays with any strides, and accesses to them near the edges of their axes."""

from __future__ import annotations

import math

from vyre_py.ir.types import I32, I64, U32, U64, ValueType
from vyre_py.runtime.arrays.strides import geometry
from vyre_py.testing.fuzzing import accesses
from vyre_py.testing.fuzzing.draft import Draft, Memory, Varies
from vyre_py.testing.fuzzing.edges import rich_values
from vyre_py.testing.fuzzing.expressions import any_type, index
from vyre_py.testing.fuzzing.values import bind
from vyre_py.testing.strided import strided_copy

_EXTENTS = (4, 1, 2, 3, 5, 8, 16)


def _strides(d: Draft, shape: tuple[int, ...], may_broadcast: bool) -> list[int]:
    form = d.choose.weighted({"packed": 3, "padded": 2, "any": 4})
    axes, strides, reach = list(range(len(shape))), [0] * len(shape), 1
    while axes:
        axis = axes.pop(d.choose.below(len(axes)) if form == "any" else -1)
        step = d.choose.pick((1, -1, 2, -3, *[0] * may_broadcast)) if form == "any" else 1
        strides[axis] = step * reach
        reach = reach * max(1, abs(step)) * shape[axis] + d.choose.pick((0, 1, 4, 16)) * (form != "packed")
    return strides


def _declare(d: Draft, access: str, type: ValueType, shape: tuple[int, ...]) -> str:
    name, offset = d.fresh("nd"), d.choose.weighted({0: 3, 1: 1})
    values = rich_values(type, math.prod(shape), d.random).reshape(shape)
    array = strided_copy(values, _strides(d, shape, access == "in"), offset)
    true = geometry(shape, array.strides, array.itemsize).layouts[array.ctypes.data % 16 == 0]
    facts = [f" {fact}({n})" for fact in true._fields[:3] if (n := getattr(true, fact))] * d.choose.chance(30)
    axes = ", ".join(d.choose.pick((f"extent{extent}", "_", str(extent))) for extent in shape)
    d.parameters[name] = f"{name}: {access} {type}[{axes}]{''.join(facts)}", array
    return name


def _new_input(d: Draft) -> Memory:
    type = any_type(d, vectors=False)
    shape = tuple(d.choose.pick(_EXTENTS) for _ in range(d.choose.between(1, 3)))
    return Memory(_declare(d, "in", type, shape), type, shape, Varies.NEVER, is_open=True)


def load(d: Draft) -> None:
    d.body.memories.append(_new_input(d))
    accesses.load_from(d, d.body.memories[-1])


def store(d: Draft) -> None:
    """Each thread owns a row, unless the array is too short to have it."""
    type, access = any_type(d, vectors=False), d.choose.pick(("out", "inout"))
    own = tuple(d.choose.pick(_EXTENTS[:-1]) for _ in range(d.choose.weighted({1: 3, 2: 1})))
    missing = d.choose.below(2) if d.may_stray and d.threads > 1 else 0
    if d.choose.chance(50):
        row = _declare(d, access, type, (d.all_threads - missing, *own)) + "[thread]"
    else:
        row = _declare(d, access, type, (math.prod(d.grid), d.threads - missing, *own)) + "[group, me]"
    if d.choose.chance(50):
        view = d.fresh("row")
        d.line(f"let {view} = {row};")
        row = view
    memory = Memory(row, type, own, writable=True, is_open=True)
    accesses.store_to(d, memory, can_read=access == "inout")
    d.body.memories += [memory] * (access == "inout")


def tally(d: Draft) -> None:
    op = d.choose.pick(accesses.COMMUTING)
    type = d.choose.pick([type for type in op.types if type.is_integer])
    rows, count = d.choose.pick(_EXTENTS), d.choose.pick(_EXTENTS)
    name = _declare(d, "inout", type, (rows, count))
    accesses.contend(d, op, f"{name}[{index(d, rows, 1, Varies.BY_LANE)}]", type, count)


def load_near_edge(d: Draft) -> None:
    """Under a loop or a condition that keeps the index in range, or just fails to."""
    memory, type = _new_input(d), d.choose.pick((U64, I64, U64, I32, U32))
    axis, lanes = d.choose.below(len(memory.shape)), d.choose.weighted({1: 4, 2: 1, 4: 1})
    i, loaded, size = d.fresh("at"), d.fresh("loaded"), memory.shape[axis]
    extent, low = f"{type}({memory.name}.shape[{axis}])", d.choose.below(3)
    indices = [index(d, each, 1, Varies.BY_LANE) for each in memory.shape]
    indices[axis] = f"{i} {d.choose.pick('+-')} {d.choose.below(3)}"
    row = memory.name + "".join(f"[{each}]" for each in indices[:-1])
    body = f"{{ {loaded} = load({row}, {indices[-1]}, {lanes}); }}"
    d.spend(12 * lanes)
    d.line(f"var {loaded}: {memory.type.with_lanes(lanes)};")
    if d.choose.chance(30):
        step = d.choose.pick((1, lanes))
        d.line(f"for {i} in {low}..{extent} - {d.choose.between(0, min(size, 2))} step {step} {body}")
    else:
        d.line(f"let {i} = {type}(me % {size + 4}) - 2;")
        end = f"{i} + {d.choose.below(3)} {{}} {extent} - {d.choose.below(3)}"
        inside = f"{i} {d.choose.pick(('>', '>=', '!='))} {low} && {end.format(d.choose.pick(('<', '<=')))}"
        outside = f"{i} {d.choose.pick(('<', '=='))} {low} || {end.format(d.choose.pick(('>=', '>', '==')))}"
        d.line(f"if {inside} {body}" if d.choose.chance(50) else f"if !({outside}) {body}")
    bind(d, loaded, memory.type.with_lanes(lanes))
