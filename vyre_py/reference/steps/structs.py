"""The steps on structs. Each scalar of one has a `u64` cell, so that races are found field by field.

A value has its cells on an axis before that of the threads, as a vector has its lanes. In memory, the cells
of an element are neighbours.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from vyre_py.ir.structs import StructType, scalars_of
from vyre_py.ir.types import BOOL, ValueType
from vyre_py.reference.values import CELL, UNSIGNED, Array, bits_of, spread


def cells_of(value: Array) -> Array:
    return np.atleast_2d(bits_of(value).astype(CELL, copy=False))


def value_of(type: ValueType, cells: Array) -> Array:
    """A `bool` in memory is any byte but 0."""
    if isinstance(type, StructType):
        truths = np.array([[scalar.type is BOOL] for scalar in type.scalars])
        return np.where(truths, cells != 0, cells) if truths.any() else cells
    lanes: Array = (
        cells != 0 if type.element is BOOL else cells.astype(UNSIGNED[type.element.size]).view(type.dtype)
    )
    return lanes if type.lanes > 1 else lanes[0]


def struct(*fields: Array) -> Array:
    threads = max(field.shape[-1] for field in fields)
    return np.concatenate([spread(cells_of(field), threads) for field in fields])


def read_field(type: ValueType, first: int, cells: Array) -> Array:
    return value_of(type, cells[first : first + len(scalars_of(type))])


def replace_field(first: int, cells: Array, value: Array) -> Array:
    new = cells_of(value)
    return struct(cells[:first], new, cells[first + len(new) :])


def locate(size: int, chosen: Array, elements: Array, lane: Array | int = 0) -> Array:
    """The offsets of the `chosen` cells, in elements of `size` cells."""
    offsets: Array = elements * size + lane + chosen
    return offsets


def _unpacked(type: ValueType, records: Array) -> Array:
    """The cells of some structs, a row for each."""
    return np.stack([bits_of(scalar.within(records)).astype(CELL) for scalar in scalars_of(type)], axis=1)


def argument(type: ValueType, record: np.generic) -> Array:
    return value_of(type, _unpacked(type, np.frombuffer(record.tobytes(), f"V{type.size}")).T)


@contextmanager
def as_cells(type: ValueType, records: Array) -> Iterator[Array]:
    """Only what changes is written back, since other views may own what lies between a view's elements."""
    before = _unpacked(type, records)
    cells = before.copy()
    try:
        yield cells.ravel()
    finally:
        for scalar, old, new in zip(scalars_of(type), before.T, cells.T, strict=True):
            if (changed := old != new).any():
                bits_of(scalar.within(records))[changed] = new[changed]
