"""PTX's fundamental types, and the NumPy types that hold them."""

from __future__ import annotations

from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

WARP_SIZE = 32
JUNK_BYTE = 0xCD


@attrs.frozen(eq=False)
class Type:
    """A register holds `storage`, which is unsigned or bool. Instructions see it as `dtype`.

    Only signed integers have a `dtype` of their own: floats travel as their bits.
    """

    name: str
    kind: str
    bits: int
    storage: DType
    dtype: DType

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def signed(self) -> bool:
        return self.kind == "s"


def _type(name: str, kind: str, bits: int) -> Type:
    storage = np.dtype(f"u{bits // 8}")
    return Type(name, kind, bits, storage, np.dtype(f"i{bits // 8}") if kind == "s" else storage)


_FLOAT_BITS = {"f16": 16, "bf16": 16, "f32": 32, "f64": 64, "f16x2": 32, "bf16x2": 32, "tf32": 32}
_FLOAT_BITS |= {"f32x2": 64, "e4m3x2": 16, "e5m2x2": 16}

TYPES = {f"{kind}{bits}": _type(f"{kind}{bits}", kind, bits) for kind in "bus" for bits in (8, 16, 32, 64)}
TYPES |= {name: _type(name, "f", bits) for name, bits in _FLOAT_BITS.items()}
TYPES["pred"] = Type("pred", "pred", 1, np.dtype(bool), np.dtype(bool))

PRED, B32, B64 = TYPES["pred"], TYPES["b32"], TYPES["b64"]
U32, U64, S32, F32 = TYPES["u32"], TYPES["u64"], TYPES["s32"], TYPES["f32"]

BITS = ("b16", "b32", "b64")
UNSIGNED = ("u16", "u32", "u64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = UNSIGNED + SIGNED
WORDS = ("u32", "s32", "u64", "s64")
FLOATS = ("f16", "bf16", "f32", "f64", "f16x2", "bf16x2")


def junk(dtype: DType) -> Array:
    """What is read where nothing was written. Not zero, so that a program cannot lean on it."""
    if dtype.kind == "b":
        return np.ones(1, bool)
    return np.full(dtype.itemsize, JUNK_BYTE, np.uint8).view(dtype)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
