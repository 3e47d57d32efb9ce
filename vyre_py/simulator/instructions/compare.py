"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from vyre_py.simulator.arithmetic.rounding import F16, F32, FORMATS
from vyre_py.simulator.decoding.opcodes import Binder, Compute, Opcode, family, pure
from vyre_py.simulator.decoding.operands import Instruction
from vyre_py.simulator.instructions.bits import LOGIC
from vyre_py.simulator.machine.state import Step, Threads
from vyre_py.simulator.scalars import BITS, FLOATS, INTEGERS, PRED, S32, Array, Type

_EQUALITY: dict[str, Compute] = {"eq": np.equal, "ne": np.not_equal}
_ORDER = _EQUALITY | {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNSIGNED = _ORDER | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT: dict[str, Compute] = _ORDER | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_RELATIONS = {"b": _EQUALITY, "s": _ORDER, "u": _UNSIGNED, "f": _FLOAT}
_SELECTABLE = (*BITS, *INTEGERS, "f32", "f64")

# One answer, or for a packed type one for each half, the low half first.
_Comparison: TypeAlias = Callable[[Array, Array], list[Array]]


def _comparison(op: Opcode, type: Type) -> _Comparison:
    relation = _RELATIONS[type.kind][op.need(*_RELATIONS[type.kind])]
    if type.kind != "f":
        return lambda a, b: [relation(a.view(type.dtype), b.view(type.dtype))]
    format = FORMATS[type.name]
    flushes = format in (F16, F32) and op.flag("ftz")

    def compare(a: Array, b: Array) -> Array:
        if flushes:
            a, b = format.flush(a), format.flush(b)
        return relation(format.values(a), format.values(b))

    if type.name.endswith("x2"):
        return lambda a, b: [compare((a >> n).astype(np.uint16), (b >> n).astype(np.uint16)) for n in (0, 16)]
    return lambda a, b: [compare(a, b)]


@family("setp")
def _set_predicate(op: Opcode) -> Binder:
    type = op.type(*BITS, *INTEGERS, *FLOATS)
    compare, logic = _comparison(op, type), op.take(*LOGIC)

    def bind(inst: Instruction) -> Step:
        texts = inst.operands(4 if logic else 3)
        a, b = inst.source(texts[1], type), inst.source(texts[2], type)
        c = inst.source(texts[3], PRED) if logic else None
        first, second = inst.pair(texts[0], PRED, PRED)

        def step(threads: Threads) -> None:
            answers = compare(threads[a], threads[b])
            if second and len(answers) == 1:
                answers.append(~answers[0])
            if logic and c:
                answers = [LOGIC[logic](answer, threads[c]) for answer in answers]
            threads[first] = answers[0]
            if second:
                threads[second] = answers[1]

        return step

    return bind


@family("set")
def _set(op: Opcode) -> Binder:
    result = op.type("u16", "s16", "u32", "s32", "f32", "f16", "bf16", "f16x2", "bf16x2")
    type = op.type(*BITS, *INTEGERS, *FLOATS)
    compare, logic = _comparison(op, type), op.take(*LOGIC)
    packed = type.name.endswith("x2")
    if type.name in ("f16", "bf16"):
        others: tuple[str, ...] = (type.name, "u16", "s16", "bf16")
    else:
        others = (type.name,) if packed else ("f32", "f16", "bf16")
    if result.name not in ("u32", "s32", *others):
        raise op.refuse()
    ones = 2 ** (16 if packed else result.bits) - 1
    true = int(FORMATS[result.name].bits(np.ones(1))[0]) if result.kind == "f" else ones

    def compute(a: Array, b: Array, *other: Array) -> Array:
        answers = [LOGIC[logic](answer, *other) if logic else answer for answer in compare(a, b)]
        words: list[Array] = [
            answer.astype(result.storage) * (true << 16 * k) for k, answer in enumerate(answers)
        ]
        return words[0] | words[-1]

    return pure(compute, result, type, type, *[PRED] * bool(logic))


@family("selp")
def _select(op: Opcode) -> Binder:
    type = op.type(*_SELECTABLE)

    def select(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b)

    return pure(select, type, type, type, PRED)


@family("slct")
def _select_by_sign(op: Opcode) -> Binder:
    type, selector = op.type(*_SELECTABLE), op.type("s32", "f32")
    flushes = selector is not S32 and op.flag("ftz")

    def select(a: Array, b: Array, c: Array) -> Array:
        value = c if selector is S32 else F32.values(F32.flush(c) if flushes else c)
        return np.where(value >= 0, a, b)

    return pure(select, type, type, type, selector)


@family("testp")
def _test(op: Opcode) -> Binder:
    type = op.type("f32", "f64")
    format = FORMATS[type.name]
    least = 2.0**format.least_exponent
    tests: dict[str, Compute] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        # The ISA counts zero as normal.
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= least) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < least) & (x != 0),
    }
    test = tests[op.need(*tests)]
    return pure(lambda a: test(format.values(a)), PRED, type)
