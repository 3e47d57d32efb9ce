"""The sectors, bank conflicts and wavefronts of one instruction's addresses, warp by warp."""

from __future__ import annotations

import numpy as np

from vyre_py.ir.intrinsics import WARP
from vyre_py.simulator.observing import Lanes
from vyre_py.simulator.scalars import Array

SECTOR_BYTES = 32
BANK_BYTES = 4
BANKS = 32
ABSENT = -1
_LANES = np.arange(WARP)


def by_warp(lanes: Lanes) -> Array:
    """The values as [warp, lane], with `ABSENT` for a lane that takes no part."""
    rows = np.cumsum(np.diff(lanes.warp, prepend=lanes.warp[0]) != 0)
    table = np.full((int(rows[-1]) + 1, WARP), ABSENT, np.int64)
    # A wild address, which is about to fault, must not pass for an absent lane.
    table[rows, lanes.lane] = lanes.value.astype(np.int64) & np.iinfo(np.int64).max
    return table


def sectors(addresses: Array) -> Array:
    """The sectors that each warp touches."""
    count: Array = _distinct(addresses // SECTOR_BYTES)[1].sum(axis=1)
    return count


def least_sectors(addresses: Array, size: int) -> Array:
    """The sectors that would hold each warp's bytes, if they lay side by side."""
    count: Array = -(-_distinct(addresses)[1].sum(axis=1) * size // SECTOR_BYTES)
    return count


def ways(addresses: Array, size: int) -> Array:
    """[warp, part]: the most words that one bank must give. A part is 128 bytes' worth of lanes."""
    return _wavefronts(addresses, size, BANKS * BANK_BYTES // max(size, BANK_BYTES))


def load_wavefronts(addresses: Array, size: int) -> Array:
    """Of each warp's load. Where lanes read in pairs, two parts are served as one."""
    apart: Array = ways(addresses, size).sum(axis=1)
    if size <= BANK_BYTES:
        return apart
    is_paired = np.zeros(len(addresses), bool)
    for distance in (1, 2):
        partners = addresses[:, _LANES ^ distance]
        is_paired |= ((addresses == partners) | (addresses == ABSENT) | (partners == ABSENT)).all(axis=1)
    return np.where(
        is_paired, _wavefronts(addresses, size, 2 * BANKS * BANK_BYTES // size).sum(axis=1), apart
    )


def stride(addresses: Array) -> int | None:
    """The bytes from one lane of a warp to the next, if most neighbours agree on that."""
    steps = np.diff(addresses[addresses != ABSENT])
    values, counts = np.unique(steps, return_counts=True)
    return int(values[counts.argmax()]) if len(steps) and 2 * counts.max() > len(steps) else None


def _wavefronts(addresses: Array, size: int, lanes: int) -> Array:
    # An aligned wide access takes neighbouring banks together, so they count as one wide bank.
    width = max(size, BANK_BYTES)
    words, is_new = _distinct((addresses // width).reshape(-1, lanes))
    slots = np.arange(len(words))[:, None] * BANKS + words % (BANKS * BANK_BYTES // width)
    loads = np.bincount(slots[is_new], minlength=len(words) * BANKS)
    most: Array = loads.reshape(len(addresses), -1, BANKS).max(axis=2)
    return most


def _distinct(table: Array) -> tuple[Array, Array]:
    """Each row in order, and a mask of the first of each of its values."""
    ordered = np.sort(table, axis=1)
    return ordered, np.diff(ordered, axis=1, prepend=ABSENT) != 0
