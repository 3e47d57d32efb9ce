"""Operations across a subgroup or workgroup.

Each takes the size of the group first. Its operands hold whole groups, one after another.
"""

from __future__ import annotations

import numpy as np

from vyre_py.reference.values import Array, Function


def _groups(size: int, value: Array) -> Array:
    return value.reshape(*value.shape[:-1], -1, size)


def _to_all(size: int, results: Array) -> Array:
    return results if results.shape[-1] == 1 else results.repeat(size, axis=-1)


def butterfly(combine: Function, size: int, value: Array) -> Array:
    # `combine` commutes, so the upper lanes of each stage would repeat the lower ones.
    lanes = _groups(size, value)
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = combine(lanes[..., :half], lanes[..., half:])
    return _to_all(size, lanes[..., 0])


def scan(combine: Function, size: int, value: Array) -> Array:
    lanes = _groups(size, value).copy()
    for level in range(size.bit_length() - 1):
        distance = 1 << level
        lanes[..., distance:] = combine(lanes[..., distance:], lanes[..., :-distance])
    return lanes.reshape(value.shape)


def pairwise(combine: Function, size: int, value: Array) -> Array:
    level = _groups(size, value)
    while paired := level.shape[-1] & -2:
        pairs = combine(level[..., 0:paired:2], level[..., 1:paired:2])
        level = np.concatenate([pairs, level[..., paired:]], axis=-1)
    return _to_all(size, level[..., 0])


def pairwise_scan(combine: Function, size: int, value: Array) -> Array:
    sums = _groups(size, value).copy()
    for level in range((size - 1).bit_length()):
        upper = np.flatnonzero(np.arange(size) >> level & 1)
        sums[..., upper] = combine(sums[..., upper], sums[..., (upper >> level << level) - 1])
    return sums.reshape(value.shape)


def any_of(size: int, value: Array) -> Array:
    return _to_all(size, np.asarray(_groups(size, value).any(axis=-1)))


def all_of(size: int, value: Array) -> Array:
    return ~any_of(size, ~value)


def ballot(size: int, value: Array) -> Array:
    bits = _groups(size, value).astype(np.uint32) << np.arange(size, dtype=np.uint32)
    return _to_all(size, bits.sum(axis=-1, dtype=np.uint32))


def first(size: int, value: Array) -> Array:
    return _to_all(size, value[..., ::size])


def shuffle(size: int, value: Array, lane: Array) -> Array:
    return value[..., (np.arange(len(lane)) & -size) | (lane.astype(np.int64) & (size - 1))]


def shuffle_xor(size: int, value: Array, mask: Array) -> Array:
    return value[..., np.arange(len(mask)) ^ (mask.astype(np.int64) & (size - 1))]


def shuffle_by(direction: int, size: int, value: Array, distance: Array) -> Array:
    own = np.arange(len(distance))
    source = own + direction * np.maximum(np.minimum(distance, size).astype(np.int64), -size)
    return value[..., np.where(source // size == own // size, source, own)]
