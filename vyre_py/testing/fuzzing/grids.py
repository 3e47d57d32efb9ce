"""One small kernel for each operation and type, and for each conversion, on grids of operands."""

from __future__ import annotations

import math
from itertools import combinations
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vyre_py.ir.ops import OPS, role_type
from vyre_py.ir.types import BOOL, F32, INTEGERS, SCALARS, U8, ValueType
from vyre_py.testing.fuzzing.case import Case, Options
from vyre_py.testing.fuzzing.edges import CORE, edge_values, from_patterns, ordinary_values, rich_values
from vyre_py.testing.fuzzing.expressions import PAIRS, spell

Detail = Literal["core", "edges", "all"]
"""The operands: the main edge values, all of them and some random ones, or every value there is."""

_Columns = list[NDArray[Any]]
_WORKGROUP = 64
_RANDOM_ROWS = 2048
_MOST_CORE_ROWS = 512


class Subject(NamedTuple):
    """An operation on `type`, or a "convert" or "bitcast" from it to `target`."""

    name: str
    type: ValueType
    target: ValueType | None = None

    @property
    def group(self) -> str:
        return "conversion" if self.target else OPS[self.name].group

    @property
    def operands(self) -> list[ValueType]:
        """An atomic's first is the element in memory."""
        if self.target:
            return [self.type]
        # Counts and lanes take turns at the integer types. Types of 8 bits get a byte, for all pairs.
        count = INTEGERS[SCALARS.index(self.type) * 3 % len(INTEGERS)]
        if self.type.bits == 8 and self.type is not BOOL:
            count = self.type if self.type.is_integer else U8
        roles = "T" * (self.group == "atomic") + OPS[self.name].operands
        return [count if r in "NL" else BOOL if r == "C" else role_type(r, self.type) for r in roles]

    @property
    def can_be_exhaustive(self) -> bool:
        if self.type.bits == 8:
            return self.type is not BOOL or len(self.operands) == 1
        return self.type.bits == 16 and len(self.operands) == 1

    def __str__(self) -> str:
        return "_".join(str(part) for part in self if part)


SUBJECTS = (
    *(Subject(op.name, type) for op, type in PAIRS),
    *(Subject("convert", source, target) for source in SCALARS for target in SCALARS),
    *(Subject("bitcast", a, b) for a in SCALARS for b in SCALARS if a.size == b.size and BOOL not in (a, b)),
)


def grid_case(subject: Subject, detail: Detail, options: Options) -> Case:
    columns = _without_variation(subject, _columns(subject, detail))
    names = list("abc"[: len(columns)])
    parameters = [f"{name}: in {type}[]" for name, type in zip(names, subject.operands, strict=True)]
    operands = [f"{name}[thread]" for name in names]
    results = (subject.target,) if subject.target else OPS[subject.name].result_types(subject.type)
    if subject.group == "atomic":
        parameters[0], operands[0] = f"a: inout {subject.type}[]", "a, thread"
    if subject.target:
        call = f"{subject.target}(" if subject.name == "convert" else f"bitcast({subject.target}, "
        value = f"{call}{operands[0]})"
    else:
        value = spell(OPS[subject.name], operands)
    outputs = ["result", "carry"][: len(results)]
    parameters += [f"{name}: out {type}[]" for name, type in zip(outputs, results, strict=True)]
    if len(results) == 2:
        body = f"let (low, high) = {value};\n    result[thread] = low;\n    carry[thread] = high;"
    else:
        body = f"{'result[thread] = ' * len(results)}{value};"
    kernel, rows = f"test_{subject}", len(columns[0])
    source = (
        f"kernel {kernel}({', '.join(parameters)}) workgroup({_WORKGROUP}) {{\n"
        f"    let thread = global_id.x;\n    {body}\n}}\n"
    )
    arguments = (*columns, *(np.zeros(rows, type.dtype) for type in results))
    return Case(kernel, source, arguments, (math.ceil(rows / _WORKGROUP), 1, 1), options)


def _product(axes: _Columns) -> _Columns:
    """Every combination, the first operand changing fastest."""
    places = np.indices([len(axis) for axis in axes[::-1]]).reshape(len(axes), -1)[::-1]
    return [axis[place] for axis, place in zip(axes, places, strict=True)]


def _joined(*blocks: _Columns) -> _Columns:
    return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


def _every_value(type: ValueType) -> NDArray[Any]:
    return from_patterns(type, range(2 if type is BOOL else 1 << type.bits))


def _columns(subject: Subject, detail: Detail) -> _Columns:
    types, random = subject.operands, np.random.default_rng(SUBJECTS.index(subject))
    is_reduction = subject.group in ("subgroup", "workgroup") and len(types) == 1
    if detail == "all":
        if is_reduction and subject.type.bits == 8:
            return [_side_by_side(_every_value(subject.type))]
        return _exhaustive(types, random)
    if is_reduction:
        return [_lanes(subject.type, detail, random)]
    is_whole = len(types) == 1 or (len(types) == 2 and detail == "edges")
    columns = _product([edge_values(type, None if is_whole else CORE) for type in types])
    if detail == "edges":
        return _joined(columns, [rich_values(type, _RANDOM_ROWS, random) for type in types])
    chosen = np.sort(random.permutation(len(columns[0]))[:_MOST_CORE_ROWS])
    return [column[chosen] for column in columns]


def _exhaustive(types: list[ValueType], random: np.random.Generator) -> _Columns:
    """Of three numbers, every pair of each two, with a random third."""
    if len(types) < 3 or BOOL in types:
        return _product([_every_value(type) for type in types])
    blocks = []
    for first, second in combinations(range(3), 2):
        block = [rich_values(type, 1 << 2 * type.bits, random) for type in types]
        block[first], block[second] = _product([_every_value(types[0])] * 2)
        blocks.append(block)
    return _joined(*blocks)


def _side_by_side(values: NDArray[Any]) -> NDArray[Any]:
    """Every pair of values in neighbouring lanes."""
    return np.stack(_product([values, values]), axis=1).reshape(-1)


def _lanes(type: ValueType, detail: Detail, random: np.random.Generator) -> NDArray[Any]:
    """Whole workgroups: of one value, of one value but in one thread, of numbers, and of edge values."""
    first, second = edge_values(type, 2)
    alike = np.repeat(np.array([first, second] * 2, type.dtype), _WORKGROUP)
    alike[2 * _WORKGROUP + 37], alike[3 * _WORKGROUP + 6] = second, first
    ordinary = ordinary_values(type, 2 * _WORKGROUP, random)
    pairs = _side_by_side(edge_values(type, CORE if detail == "edges" else 8))
    return np.concatenate(
        [alike, ordinary, rich_values(type, _RANDOM_ROWS * (detail == "edges"), random), pairs]
    )


def _without_variation(subject: Subject, columns: _Columns) -> _Columns:
    """Drops the rows whose results the language leaves open."""
    is_open: Any
    with np.errstate(all="ignore"):
        if subject.name in ("copysign", "bitcast") and subject.type.is_float:
            is_open = np.isnan(columns[-1])
        elif subject.name == "atomic_add" and subject.type is F32:
            sizes = np.abs([*columns, columns[0] + columns[1]])
            is_open = ((sizes > 0) & (sizes < np.finfo(np.float32).tiny)).any(axis=0)
        else:
            return columns
    return [column[~is_open] for column in columns]
