"""Floating-point arithmetic, exact and approximate. Values travel as their bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from vyre_py.simulator.arithmetic import rounding
from vyre_py.simulator.arithmetic.rounding import BF16, F16, F32, F64, FORMATS, MODES, Format
from vyre_py.simulator.decoding.opcodes import Binder, Compute, Opcode, family, pure
from vyre_py.simulator.decoding.operands import Instruction
from vyre_py.simulator.instructions.integers import pairwise
from vyre_py.simulator.machine.state import Step
from vyre_py.simulator.scalars import FLOATS, Array, Type

_EXACT: dict[str, Compute] = {
    "add": rounding.add,
    "sub": rounding.subtract,
    "mul": rounding.multiply,
    "fma": rounding.fused,
    "mad": rounding.fused,
}
_NATIVE = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_APPROXIMATE: dict[str, tuple[Compute, tuple[str, ...]]] = {
    "sin": (np.sin, ("f32",)),
    "cos": (np.cos, ("f32",)),
    "lg2": (np.log2, ("f32",)),
    "ex2": (np.exp2, ("f32", "f16", "f16x2", "bf16", "bf16x2")),
    "tanh": (np.tanh, ("f32", "f16", "f16x2", "bf16", "bf16x2")),
    "rsqrt": (lambda x: 1 / np.sqrt(x), ("f32", "f64")),
    "rcp": (lambda x: 1 / x, ("f32", "f64")),
    "sqrt": (np.sqrt, ("f32",)),
}


def saturate(format: Format, bits: Array) -> Array:
    """Clamps to [0, 1]. NaN gives +0."""
    values = format.values(bits)
    return format.bits(np.where(values > 0, np.minimum(values, 1), 0))


def rectify(format: Format, bits: Array) -> Array:
    values = format.values(bits)
    return np.where(np.isnan(values), format.storage.type(format.nan), np.where(values > 0, bits, 0))


def flushing(format: Format, compute: Compute) -> Compute:
    return lambda *operands: format.flush(compute(*map(format.flush, operands)))


def _then(compute: Compute, finish: Callable[[Array], Array]) -> Compute:
    return lambda *operands: finish(compute(*operands))


def _with_ftz(op: Opcode, format: Format, compute: Compute) -> Compute:
    return flushing(format, compute) if format in (F16, F32) and op.flag("ftz") else compute


def _lanewise(compute: Compute, type: Type, arity: int) -> Binder:
    return pure(pairwise(compute) if type.name.endswith("x2") else compute, *[type] * (arity + 1))


@family(*_EXACT, types=(*FLOATS, "f32x2"))
def _arithmetic(op: Opcode) -> Binder:
    fuses = op.name in ("fma", "mad")
    type = op.type("f32", "f64") if op.name == "mad" else op.type(*FLOATS, "f32x2")
    format = FORMATS[type.name]
    modes = MODES if format in (F32, F64) or (fuses and format is BF16) else ("rn",)
    mode = op.need(*modes) if fuses else op.take(*modes) or "rn"
    compute: Compute = partial(_EXACT[op.name], format, mode)
    if mode == "rn" and not fuses and format in (F32, F64):
        compute = partial(_native, _NATIVE[op.name], np.dtype(f"f{format.storage.itemsize}"))
    compute = _with_ftz(op, format, compute)
    if type.name in ("f16", "f16x2", "f32") and op.flag("sat"):
        compute = _then(compute, partial(saturate, format))
    elif fuses and format in (F16, BF16) and op.flag("relu"):
        compute = _then(compute, partial(rectify, format))
    return _lanewise(compute, type, 3 if fuses else 2)


def _native(operation: Compute, dtype: np.dtype[np.floating], a: Array, b: Array) -> Array:
    return operation(a.view(dtype), b.view(dtype)).view(a.dtype)


@family("div", types=FLOATS)
def _divide(op: Opcode) -> Binder:
    type = op.type("f32", "f64")
    format = FORMATS[type.name]
    mode = op.need(*MODES, "approx", "full") if format is F32 else op.need(*MODES)
    compute: Compute = partial(rounding.divide, format, mode if mode in MODES else "rn")
    if mode == "approx":
        compute = _divide_by_reciprocal
    return _lanewise(_with_ftz(op, format, compute), type, 2)


def _divide_by_reciprocal(a: Array, b: Array) -> Array:
    """The reciprocal of a divisor above 2^126 is subnormal, and is flushed."""
    x, y = F32.wide(a), F32.wide(b)
    return F32.bits(np.where(np.abs(y) > 2.0**126, x * np.copysign(0, y), x / y))


@family(*_APPROXIMATE)
def _function(op: Opcode) -> Binder:
    function, types = _APPROXIMATE[op.name]
    mode = op.need("approx", *MODES) if op.name in ("rcp", "sqrt") else op.need("approx")
    type = op.type(*types) if mode == "approx" else op.type("f32", "f64")
    format = FORMATS[type.name]
    may_flush = op.name != "tanh" and format is not F16 and (format is F32 or mode == "approx")
    flushes = bool(op.need("ftz")) if may_flush and format is BF16 else may_flush and op.flag("ftz")
    compute: Compute
    if mode != "approx":
        one = format.bits(np.ones(1))
        root = partial(rounding.square_root, format, mode)
        compute = root if op.name == "sqrt" else partial(rounding.divide, format, mode, one)
    elif format is F64 and flushes:
        compute = partial(_on_upper_word, function)
    elif format is F64 and op.name == "rcp":
        raise op.refuse()
    else:
        compute = _then(format.wide, lambda x: format.bits(function(x)))
    return _lanewise(flushing(format, compute) if flushes else compute, type, 1)


def _on_upper_word(function: Compute, a: Array) -> Array:
    """The coarse f64 approximations read and write only the upper 32 bits."""
    result = np.where(np.isnan(F64.values(a)), np.nan, function(F64.values(a >> 32 << 32)))
    return np.where(np.isnan(result), np.uint64(F64.nan), F64.bits(result)) >> 32 << 32


@family("abs", "neg", types=FLOATS)
def _sign(op: Opcode) -> Binder:
    type = op.type(*FLOATS)
    format = FORMATS[type.name]
    compute: Compute = (lambda a: a & format.sign - 1) if op.name == "abs" else (lambda a: a ^ format.sign)
    return _lanewise(_with_ftz(op, format, compute), type, 1)


@family("copysign")
def _copy_sign(op: Opcode) -> Binder:
    type = op.type("f32", "f64")
    sign = FORMATS[type.name].sign
    return _lanewise(lambda a, b: a & sign | b & sign - 1, type, 2)


def extreme(format: Format, is_min: bool, keeps_nan: bool, a: Array, b: Array) -> Array:
    x, y = format.values(a), format.values(b)
    # Equal values differ at most in the sign of zero.
    tie = a | b if is_min else a & b
    result = np.where(x == y, tie, np.where((x < y if is_min else x > y) | np.isnan(y), a, b))
    is_nan = np.isnan(x) | np.isnan(y) if keeps_nan else np.isnan(x) & np.isnan(y)
    return np.where(is_nan, format.storage.type(format.nan), result)


@family("min", "max", types=FLOATS)
def _extreme(op: Opcode) -> Binder:
    type = op.type(*FLOATS)
    format = FORMATS[type.name]
    keeps_nan, xors_sign, magnitudes = (format is not F64 and op.flag(m) for m in ("NaN", "xorsign", "abs"))
    needs_three = magnitudes and not xors_sign
    if (xors_sign and not magnitudes) or (needs_three and format is not F32):
        raise op.refuse()

    def choose(*operands: Array) -> Array:
        candidates = [operand & format.sign - 1 for operand in operands] if magnitudes else operands
        result = reduce(partial(extreme, format, op.name == "min", keeps_nan), candidates)
        if xors_sign:
            sign = (operands[0] ^ operands[1]) & format.sign
            return np.where(result == format.nan, result, result | sign)
        return result

    compute = _with_ftz(op, format, choose)
    of_two, of_three = _lanewise(compute, type, 2), _lanewise(compute, type, 3)

    def bind(inst: Instruction) -> Step:
        has_three = len(inst.texts) == 4 and format is F32 and not xors_sign
        return (of_three if needs_three or has_three else of_two)(inst)

    return bind
