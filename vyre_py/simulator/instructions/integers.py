"""Integer arithmetic, with its carry chains."""

from __future__ import annotations

from functools import partial

import numpy as np

from vyre_py.simulator.decoding.opcodes import Binder, Compute, Opcode, family, pure
from vyre_py.simulator.decoding.operands import Instruction
from vyre_py.simulator.machine.state import Step, Threads, counter
from vyre_py.simulator.scalars import B32, INTEGERS, S32, SIGNED, TYPES, U32, WORDS, Array, Type

_CARRY = counter(np.bool_)
_PAIRS = ("u16x2", "s16x2")
_VIDEO: dict[str, Compute] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vavrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
}


def pairwise(compute: Compute) -> Compute:
    """Applies a function of half-words to both halves of words."""

    def on_halves(*words: Array) -> Array:
        whole, bits = words[0].dtype, 4 * words[0].itemsize
        half = TYPES[f"b{bits}"].storage
        low = compute(*(word.astype(half) for word in words))
        high = compute(*((word >> bits).astype(half) for word in words))
        joined: Array = low.astype(whole) | high.astype(whole) << bits
        return joined

    return on_halves


def _unsigned(type: Type) -> Type:
    return TYPES[f"u{type.bits}"]


def _saturate(exact: Array) -> Array:
    return np.clip(exact, -(2**31), 2**31 - 1).astype(np.int32)


def _high_half(a: Array, b: Array) -> Array:
    bits = 8 * a.itemsize
    if bits < 64:
        product: Array = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
        return (product >> bits).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    x_low, x_high, y_low, y_high = x & 0xFFFFFFFF, x >> 32, y & 0xFFFFFFFF, y >> 32
    middle = x_high * y_low + (x_low * y_low >> 32)
    other = x_low * y_high + (middle & 0xFFFFFFFF)
    high: Array = (x_high * y_high + (middle >> 32) + (other >> 32)).view(a.dtype)
    return high - (a >> 63 & b) - (b >> 63 & a) if a.dtype.kind == "i" else high


@family("add", "sub", "addc", "subc")
def _add(op: Opcode) -> Binder:
    operation = np.add if op.name.startswith("add") else np.subtract
    if op.name == "add" and op.take(*_PAIRS):
        return pure(pairwise(np.add), B32, B32, B32)
    carries_out, carries_in = op.flag("cc"), op.name.endswith("c")
    if carries_out or carries_in:
        return _chain(op.type(*WORDS), None, operation is np.subtract, carries_in, carries_out)
    type = op.type(*INTEGERS)
    if type is S32 and op.flag("sat"):
        return pure(lambda a, b: _saturate(operation(a.astype(np.int64), b)), S32, S32, S32)
    return pure(operation, *[_unsigned(type)] * 3)


def _chain(
    type: Type, product: Compute | None, subtracts: bool, carries_in: bool, carries_out: bool
) -> Binder:
    """Subtraction is a + ~b + 1, so its flag is set when it does not borrow.

    The ISA speaks only of a borrow, but NVRTC's 128-bit division mixes the two kinds and relies on this.
    """

    def bind(inst: Instruction) -> Step:
        target, *texts = inst.operands(4 if product else 3)
        *first, second = (inst.source(text, type) for text in texts)
        result = inst.destination(target, type)

        def step(threads: Threads) -> None:
            a, b = threads[first[0]], threads[second]
            if product:
                a = product(a.view(type.dtype), threads[first[1]].view(type.dtype)).view(type.storage)
            if subtracts:
                b = ~b
            total = a + b
            value = total + (threads[_CARRY] if carries_in else subtracts)
            carry = (total < a) | (value < total)
            threads[result] = value
            if carries_out:
                threads[_CARRY] = carry

        return step

    return bind


@family("mul", "mad", "madc")
def _multiply(op: Opcode) -> Binder:
    part = op.need("lo", "hi", "wide")
    product: Compute = _high_half if part == "hi" else np.multiply
    carries_out = op.name != "mul" and part != "wide" and op.flag("cc")
    if carries_out or (op.name == "madc" and part != "wide"):
        return _chain(op.type(*WORDS), product, False, op.name == "madc", carries_out)
    result = type = op.type(*INTEGERS)
    if part == "wide":
        if type.bits == 64 or op.name == "madc":
            raise op.refuse()
        result = TYPES[f"{type.kind}{2 * type.bits}"]
        product = partial(np.multiply, dtype=result.dtype)
    elif part == "lo":
        result = type = _unsigned(type)
    if op.name == "mul":
        return pure(product, result, type, type)
    if result is S32 and part == "hi" and op.flag("sat"):
        return pure(lambda a, b, c: _saturate(product(a, b).astype(np.int64) + c), S32, S32, S32, S32)
    return pure(lambda a, b, c: product(a, b) + c, result, type, type, result)


@family("mul24", "mad24")
def _multiply_24(op: Opcode) -> Binder:
    shift = 16 if op.need("lo", "hi") == "hi" else 0
    type = op.type("u32", "s32")

    def product(a: Array, b: Array) -> Array:
        exact: Array = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
        return (exact >> shift).astype(type.dtype)

    if op.name == "mul24":
        return pure(product, type, type, type)
    if type is S32 and shift and op.flag("sat"):
        return pure(lambda a, b, c: _saturate(product(a, b).astype(np.int64) + c), S32, S32, S32, S32)
    return pure(lambda a, b, c: product(a, b) + c, type, type, type, type)


@family("sad")
def _sum_of_difference(op: Opcode) -> Binder:
    return pure(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, *[op.type(*INTEGERS)] * 4)


@family("div", "rem")
def _divide(op: Opcode) -> Binder:
    type, wants_quotient = op.type(*INTEGERS), op.name == "div"

    def divide(a: Array, b: Array) -> Array:
        x, y = np.abs(a).view(type.storage), np.abs(b).view(type.storage)
        result = (x // y if wants_quotient else x % y).view(type.dtype)
        if type.signed:
            result = np.where((a ^ b if wants_quotient else a) < 0, -result, result)
        # The ISA leaves division by zero to the machine. All ones will not pass for a guarded result.
        return np.where(b == 0, ~type.dtype.type(0), result)

    return pure(divide, type, type, type)


@family("abs", "neg")
def _sign(op: Opcode) -> Binder:
    return pure(np.abs if op.name == "abs" else np.negative, *[op.type(*SIGNED)] * 2)


@family("min", "max")
def _extreme(op: Opcode) -> Binder:
    choose: Compute = np.minimum if op.name == "min" else np.maximum
    name = op.need(*INTEGERS, *_PAIRS)
    type = TYPES[name.removesuffix("x2")]
    if name in ("s32", "s16x2") and op.flag("relu"):
        choose = partial(lambda inner, a, b: np.maximum(inner(a, b), 0), choose)
    if name in _PAIRS:
        halves = pairwise(lambda a, b: choose(a.view(type.dtype), b.view(type.dtype)).view(np.uint16))
        return pure(halves, B32, B32, B32)
    return pure(choose, type, type, type)


def _field(word: Array, bits: int, k: int) -> Array:
    """Field `k` of a word, extended as the word's type is."""
    return word << (32 - bits * (k + 1)) >> (32 - bits)


@family("dp4a", "dp2a")
def _dot_product(op: Opcode) -> Binder:
    first_byte = 2 if op.name == "dp2a" and op.need("lo", "hi") == "hi" else 0
    a_type, b_type = op.type("u32", "s32"), op.type("u32", "s32")
    a_bits = 8 if op.name == "dp4a" else 16

    def dot(a: Array, b: Array, total: Array) -> Array:
        for k in range(32 // a_bits):
            x, y = _field(a, a_bits, k), _field(b, 8, first_byte + k)
            total = total + x.view(np.uint32) * y.view(np.uint32)
        return total

    return pure(dot, U32, a_type, b_type, U32)


@family(*(f"{name}{lanes}" for name in _VIDEO for lanes in (2, 4)))
def _video(op: Opcode) -> Binder:
    """The packed video instructions, in their plain form: without selectors or a write mask."""
    operation, bits = _VIDEO[op.name[:-1]], 32 // int(op.name[-1])
    result, a_type, b_type = (op.type("u32", "s32") for _ in range(3))
    ending = op.take("sat", "add")
    least = -(2 ** (bits - 1)) if result.signed else 0

    def compute(a: Array, b: Array, c: Array) -> Array:
        total = c if ending == "add" else np.zeros(1, np.uint32)
        for k in range(32 // bits):
            lane = operation(_field(a, bits, k).astype(np.int32), _field(b, bits, k).astype(np.int32))
            if ending == "sat":
                lane = np.clip(lane, least, least + 2**bits - 1)
            word = lane.view(np.uint32)
            total = total + (word if ending == "add" else (word & 2**bits - 1) << k * bits)
        return total

    return pure(compute, U32, a_type, b_type, U32)
