"""Tensor maps and swizzles. A GPU's maps are opaque, so the simulator has a format of its own."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from vyre_py.errors import LaunchError
from vyre_py.simulator.scalars import Array

CHUNK = 16
"""The bytes that a swizzle keeps together."""
MAP_BYTES = 128
MAP_ALIGNMENT = 64
MAX_RANK = 5
_MARK = b"vyre-map"
_FORMAT = struct.Struct("<8sQ3B5Q5Q5H")


def swizzled(addresses: Array, swizzle: int | Array) -> Array:
    """Where chunks lie in shared memory: the number of a 128-byte line flips the low bits of a chunk's."""
    flips: Array = addresses >> 3 & (swizzle - CHUNK) * (swizzle > 0)
    return addresses ^ flips


class TensorMap(NamedTuple):
    """Each tuple starts with the innermost axis."""

    address: int
    item_size: int
    swizzle: int
    """The bytes over which it spreads 16-byte chunks: 32, 64, 128, or 0 for none."""
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for every axis."""
    box: tuple[int, ...]

    def problem(self) -> str | None:
        """The rule of `cuTensorMapEncodeTiled` that this breaks."""
        if not 1 <= len(self.extents) == len(self.strides) == len(self.box) <= MAX_RANK:
            return "give 1 to 5 extents, a box of as many, and a stride for each but the first"
        row = self.box[0] * self.item_size
        rules = {
            "use elements of 1, 2, 4 or 8 bytes": self.item_size in (1, 2, 4, 8),
            "use a swizzle of 0, 32, 64 or 128": self.swizzle in (0, 32, 64, 128),
            "align the address to 16 bytes": 0 <= self.address < 2**64 and self.address % 16 == 0,
            "keep the extents from 1 to 2^32": all(1 <= extent <= 2**32 for extent in self.extents),
            "make the strides multiples of 16 below 2^40": all(
                0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides[1:]
            ),
            "keep the box from 1 to 256 on each axis": all(1 <= extent <= 256 for extent in self.box),
            "make a row of the box a multiple of 16 bytes": row % 16 == 0,
            "make a row of the box as wide as the swizzle": self.swizzle in (0, row),
        }
        return next((rule for rule, holds in rules.items() if not holds), None)


def encode_tensor_map(
    address: int,
    item_size: int,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    *,
    swizzle: int = 0,
) -> bytes:
    """The simulator's `cuTensorMapEncodeTiled`, with zero fill and element strides of 1.

    As there, axes go from the innermost out, and `strides` are the bytes of all but the first.
    """
    described = TensorMap(address, item_size, swizzle, tuple(extents), (item_size, *strides), tuple(box))
    if fix := described.problem():
        raise LaunchError(f"there can be no {described}", fix)
    padding = [0] * (MAX_RANK - len(extents))
    axes = *extents, *padding, *described.strides, *padding, *box, *padding
    return _FORMAT.pack(_MARK, address, item_size, swizzle, len(extents), *axes).ljust(MAP_BYTES, b"\0")


@lru_cache(maxsize=256)
def decode_tensor_map(data: bytes) -> TensorMap | None:
    """None unless `encode_tensor_map` could have made these bytes."""
    mark, address, item_size, swizzle, rank, *axes = _FORMAT.unpack_from(data)
    extents, strides, box = (tuple(axes[start:][:rank]) for start in range(0, len(axes), MAX_RANK))
    described = TensorMap(address, item_size, swizzle, extents, strides, box)
    return described if mark == _MARK and not described.problem() and strides[0] == item_size else None
