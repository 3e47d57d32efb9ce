"""Logic, shifts and bit fields."""

from __future__ import annotations

import numpy as np

from vyre_py.simulator.decoding.literals import integer
from vyre_py.simulator.decoding.opcodes import Binder, Compute, Opcode, family, instruction, pure
from vyre_py.simulator.decoding.operands import Instruction
from vyre_py.simulator.machine.state import Step, Threads
from vyre_py.simulator.scalars import B32, BITS, INTEGERS, PRED, S32, U32, WORDS, Array, DType

LOGIC: dict[str, Compute] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# Each mode of prmt is a table of ordinary selectors, indexed by the low two bits of c.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _count(amount: Array, dtype: DType) -> Array:
    """A shift count. NumPy, like PTX, shifts every bit out when it is the width."""
    return np.minimum(amount, 8 * dtype.itemsize).astype(dtype)


def _ones(length: Array, dtype: DType) -> Array:
    ones: Array = ~(~dtype.type(0) << _count(length, dtype))
    return ones


def bit_length(value: Array) -> Array:
    shift = 1
    while shift < 8 * value.itemsize:
        value = value | value >> shift
        shift *= 2
    return np.bitwise_count(value).astype(np.uint32)


def _joined(low: Array, high: Array) -> Array:
    joined: Array = high.astype(np.uint64) << 32 | low
    return joined


@family("and", "or", "xor")
def _logic(op: Opcode) -> Binder:
    return pure(LOGIC[op.name], *[op.type(*BITS, "pred")] * 3)


@family("not")
def _not(op: Opcode) -> Binder:
    return pure(np.invert, *[op.type(*BITS, "pred")] * 2)


@family("cnot")
def _c_not(op: Opcode) -> Binder:
    return pure(lambda a: (a == 0).astype(a.dtype), *[op.type(*BITS)] * 2)


@instruction("lop3")
def _lookup_logic(op: Opcode, inst: Instruction) -> Step:
    op.type("b32")
    combine = op.take("and", "or")
    texts = inst.operands(6 if combine else 5)
    inputs, table = [inst.source(text, B32) for text in texts[1:4]], integer(texts[4])
    other = inst.source(texts[5], PRED) if combine else None
    result, flag = inst.pair(texts[0], B32, PRED) if combine else (inst.destination(texts[0], B32), None)

    def step(threads: Threads) -> None:
        a, b, c = ((~threads[slot], threads[slot]) for slot in inputs)
        value: Array = np.zeros(1, np.uint32)
        for row in range(8):
            if table >> row & 1:
                value = value | a[row >> 2] & b[row >> 1 & 1] & c[row & 1]
        if combine and flag and other:
            threads[flag] = LOGIC[combine](value != 0, threads[other])
        threads[result] = value

    return step


@family("shl", "shr")
def _shift(op: Opcode) -> Binder:
    type = op.type(*BITS) if op.name == "shl" else op.type(*BITS, *INTEGERS)
    shift = np.left_shift if op.name == "shl" else np.right_shift
    return pure(lambda a, amount: shift(a, _count(amount, type.dtype)), type, type, U32)


@family("shf")
def _funnel_shift(op: Opcode) -> Binder:
    left, clamps = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp"

    def shift(low: Array, high: Array, amount: Array) -> Array:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        shifted: Array = _joined(low, high) >> (32 - amount if left else amount)
        return shifted.astype(np.uint32)

    return pure(shift, op.type("b32"), B32, B32, U32)


@family("popc")
def _population(op: Opcode) -> Binder:
    return pure(lambda a: np.bitwise_count(a).astype(np.uint32), U32, op.type("b32", "b64"))


@family("clz")
def _leading_zeros(op: Opcode) -> Binder:
    return pure(lambda a: 8 * a.itemsize - bit_length(a), U32, op.type("b32", "b64"))


@family("bfind")
def _find_top_bit(op: Opcode) -> Binder:
    as_shift, type = op.flag("shiftamt"), op.type(*WORDS)

    def find(a: Array) -> Array:
        length = bit_length(np.where(a < 0, ~a, a).view(type.storage))
        return np.where(length == 0, length - 1, type.bits - length) if as_shift else length - 1

    return pure(find, U32, type)


@family("fns")
def _find_nth_set(op: Opcode) -> Binder:
    def find(mask: Array, base: Array, offset: Array) -> Array:
        found = np.full(1, 0xFFFFFFFF, np.uint32)
        wanted, seen = np.maximum(np.abs(offset.astype(np.int64)), 1), np.zeros(1, np.int64)
        for distance in range(32):
            place = base.astype(np.int64) + distance * np.sign(offset)
            is_set = (place >= 0) & (place < 32) & (mask >> (place & 31) & 1 == 1)
            seen = seen + is_set
            found = np.where(is_set & (seen == wanted), place.astype(np.uint32), found)
        return found

    return pure(find, op.type("b32"), B32, U32, S32)


@family("brev")
def _reverse(op: Opcode) -> Binder:
    def reverse(a: Array) -> Array:
        return _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype)

    return pure(reverse, *[op.type("b32", "b64")] * 2)


@family("bfe")
def _extract(op: Opcode) -> Binder:
    type = op.type(*WORDS)

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = start & 0xFF, length & 0xFF
        shifted = a >> _count(start, type.dtype)
        spare = _count(type.bits - np.minimum(length, type.bits), type.dtype)
        field: Array = shifted << spare >> spare
        return field

    return pure(extract, type, type, U32, U32)


@family("bfi")
def _insert(op: Opcode) -> Binder:
    type = op.type("b32", "b64")

    def insert(field: Array, word: Array, start: Array, length: Array) -> Array:
        start = _count(start & 0xFF, type.dtype)
        mask = _ones(length & 0xFF, type.dtype) << start
        return word & ~mask | field << start & mask

    return pure(insert, type, type, type, U32, U32)


@family("bmsk")
def _mask(op: Opcode) -> Binder:
    keep = 31 if op.need("clamp", "wrap") == "wrap" else 0xFFFFFFFF
    type = op.type("b32")
    return pure(lambda at, n: _ones(n & keep, type.dtype) << _count(at & keep, type.dtype), B32, U32, U32)


@family("szext")
def _extend(op: Opcode) -> Binder:
    keep = 31 if op.need("clamp", "wrap") == "wrap" else 0xFFFFFFFF
    type = op.type("u32", "s32")

    def extend(a: Array, width: Array) -> Array:
        spare = 32 - _count(width & keep, type.dtype)
        extended: Array = a << spare >> spare
        return extended

    return pure(extend, type, type, U32)


@family("prmt")
def _permute(op: Opcode) -> Binder:
    mode = op.take(*_PERMUTE_MODES)
    table = np.array(_PERMUTE_MODES[mode], np.uint32) if mode else None

    def permute(a: Array, b: Array, control: Array) -> Array:
        source = _joined(a, b)
        result: Array = np.zeros(1, np.uint32)
        if table is not None:
            control = table[control & 3]
        for k in range(4):
            selector = control >> 4 * k
            byte = (source >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
            if (selector & 8).any():
                byte = np.where(selector & 8, (byte >> 7) * 0xFF, byte)
            result = result | byte << 8 * k
        return result

    return pure(permute, op.type("b32"), B32, B32, B32)
