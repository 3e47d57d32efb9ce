"""`atom` and `red`. Threads that meet at one address take effect in the order of their numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from vyre_py.simulator.arithmetic import rounding
from vyre_py.simulator.arithmetic.rounding import F32, FORMATS
from vyre_py.simulator.checks.checker import checks_of
from vyre_py.simulator.decoding.opcodes import Compute, Opcode, instruction
from vyre_py.simulator.decoding.operands import Instruction
from vyre_py.simulator.instructions.floats import extreme, flushing
from vyre_py.simulator.instructions.integers import pairwise
from vyre_py.simulator.instructions.movement import SCOPES, SHARED, take_space, without_cache_policy
from vyre_py.simulator.machine import access
from vyre_py.simulator.machine.state import Step, Threads
from vyre_py.simulator.scalars import B64, FLOATS, WORDS, Array, Type, junk

_HALVES = ("f16", "bf16", "f16x2", "bf16x2")
OPERAND_TYPES = dict.fromkeys(("and", "or", "xor", "exch"), ("b32", "b64")) | {
    "add": WORDS + FLOATS,
    "min": WORDS + _HALVES,
    "max": WORDS + _HALVES,
    "inc": ("u32",),
    "dec": ("u32",),
    "cas": ("b16", "b32", "b64"),
}
ASSOCIATIVE: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_WRAPPING: dict[str, Compute] = {
    "inc": lambda old, top: np.where(old >= top, 0, old + 1),
    "dec": lambda old, top: np.where((old == 0) | (old > top), top, old - 1),
}


class _Queues(NamedTuple):
    """Operations sorted by address. Each address has a queue, of `lengths` from `starts`."""

    starts: Array
    lengths: Array


# Takes the queues, the value at each address and the operands; gives the value after each operation.
_Scan = Callable[..., Array]


def _scan_associative(combine: np.ufunc, queues: _Queues, initial: Array, operand: Array) -> Array:
    place = np.arange(len(operand)) - queues.starts.repeat(queues.lengths)
    total, distance = operand.copy(), 1
    while distance < queues.lengths.max():
        merged = combine(total[:-distance], total[distance:])
        np.copyto(total[distance:], merged, where=place[distance:] >= distance)
        distance *= 2
    after: Array = combine(initial.repeat(queues.lengths), total)
    return after


def _scan_in_turn(combine: Compute, queues: _Queues, initial: Array, operand: Array) -> Array:
    """The first of every queue, then the second of every queue, and so on."""
    after = np.empty_like(operand)
    position, left, value = queues.starts, queues.lengths, initial
    while len(position):
        for _ in range(turns := int(left.min())):
            after[position] = value = combine(value, operand[position])
            position = position + 1
        goes_on = left > turns
        position, left, value = position[goes_on], left[goes_on] - turns, value[goes_on]
    return after


def _scan_float_sum(queues: _Queues, initial: Array, operand: Array) -> Array:
    """Float addition is not associative, so each sum is formed strictly in order."""
    if len(queues.starts) > queues.lengths.max():
        return _scan_in_turn(np.add, queues, initial, operand)
    after = operand.copy()
    after[queues.starts] += initial
    for start, length in zip(queues.starts.tolist(), queues.lengths.tolist(), strict=True):
        np.add.accumulate(after[start : start + length], out=after[start : start + length])
    return after


def _scan_swap(queues: _Queues, initial: Array, expected: Array, new: Array) -> Array:
    """Skips to the next operation in each queue that changes the value, until there is none."""
    queue, current = np.arange(len(initial)).repeat(queues.lengths), initial.copy()
    changer = np.full(len(new), -1)
    latest = np.full(len(initial), -1)
    candidates = np.flatnonzero(expected != new)
    while len(hits := candidates[expected[candidates] == current[queue[candidates]]]):
        winners = hits[np.diff(queue[hits], prepend=-1) != 0]
        changer[winners] = latest[queue[winners]] = winners
        current[queue[winners]] = new[winners]
        candidates = candidates[candidates > latest[queue[candidates]]]
    changer = np.maximum.accumulate(changer)
    return np.where(changer >= queues.starts[queue], new[changer], initial[queue])


def _apply(scan: _Scan, elements: Array, index: Array, operands: list[Array]) -> Array:
    """Performs the operations, and returns the value that each one found."""
    order = np.argsort(index, kind="stable")
    places = index[order]
    starts = np.flatnonzero(np.diff(places, prepend=-1))
    queues = _Queues(starts, np.diff(starts, append=len(index)))
    initial = elements[places[starts]]
    after = scan(queues, initial, *(operand[order] for operand in operands))
    elements[places[starts]] = after[starts + queues.lengths - 1]
    before = np.roll(after, 1)
    before[starts] = initial
    found = np.empty_like(before)
    found[order] = before
    return found


def _may_be_subnormal(bits: Array) -> bool:
    """Sums of f32 values that are all zero or at least 2^-103 are multiples of the least normal."""
    return bool(((bits << 1) - 1 < (24 << 24) - 1).any())


def perform(
    name: str,
    type: Type,
    piece: access.Piece,
    index: Array,
    operands: list[Array],
    wanted: bool,
    flushes: bool = True,
) -> Array:
    elements, dtype = piece.elements, type.dtype
    scan: _Scan
    if type.name in _HALVES:
        format = FORMATS[type.name]
        add, choose = partial(rounding.add, format, "rn"), partial(extreme, format, name == "min", False)
        half = add if name == "add" else choose
        scan = partial(_scan_in_turn, pairwise(half) if type.bits == 32 else half)
    elif (
        type.name == "f32"
        and flushes
        and piece.space == "global"
        and (_may_be_subnormal(operands[0]) or _may_be_subnormal(elements[index]))
    ):
        scan = partial(_scan_in_turn, flushing(F32, partial(rounding.add, F32, "rn")))
    elif name in ASSOCIATIVE:
        if type.kind == "f":
            dtype = np.dtype(f"f{type.size}")
        if not wanted:
            ASSOCIATIVE[name].at(elements.view(dtype), index, operands[0].view(dtype))
            return junk(type.storage)
        scan = _scan_float_sum if type.kind == "f" else partial(_scan_associative, ASSOCIATIVE[name])
    elif name in _WRAPPING:
        scan = partial(_scan_in_turn, _WRAPPING[name])
    else:
        scan = _scan_swap if name == "cas" else lambda queues, initial, new: new
    found = _apply(scan, elements.view(dtype), index, [each.view(dtype) for each in operands])
    return found.view(type.storage)


def _swap_pairs(piece: access.Piece, operands: Array) -> Array:
    """`exch` or `cas` of 128 bits. The axes of `operands` are the operand, the half and the thread."""
    found: Array = np.empty_like(operands[0])
    for position, first in enumerate(piece.first.tolist()):
        found[:, position] = pair = piece.elements[first : first + 2]
        if len(operands) == 1 or (pair == operands[0, :, position]).all():
            pair[:] = operands[-1, :, position]
    return found


@instruction("atom", "red")
def _atomic(op: Opcode, inst: Instruction) -> Step:
    returns = op.name == "atom"
    op.take("relaxed", "release", *(("acquire", "acq_rel") if returns else ()))
    op.take(*SCOPES)
    space = take_space(op, ("global", *SHARED))
    name = op.need(*(name for name in OPERAND_TYPES if returns or name not in ("exch", "cas")))
    is_wide = name in ("cas", "exch") and op.flag("b128")
    type = B64 if is_wide else op.type(*OPERAND_TYPES[name])
    if type.name in _HALVES:
        op.need("noftz")
    count = op.vector("v2", "v4", "v8") if type.kind == "f" else 1 + is_wide
    hinted = op.flag("L2::cache_hint")
    texts = without_cache_policy(inst, 2 + returns + (name == "cas"), hinted)
    inner, address = operand = inst.address(texts[returns], space)
    inst.touch("atomic", operand, count * type.size)
    sources = [inst.sources(text, type, count) for text in texts[returns + 1 :]]
    results = inst.destinations(texts[0], type, count) if returns else []
    registers_read = inst.usage.registers_read
    inst.polls, inst.contends = returns, name in ("cas", "exch")

    def step(threads: Threads) -> None:
        wanted = not registers_read.isdisjoint(results)
        found = np.empty((count, threads.count), type.storage)
        places = threads.each(address(threads))
        for piece in access.locate(threads, inner, places, type.storage, count, writing=True):
            if piece.space == "local":
                message = "uses an atomic operation on local memory"
                raise threads.fault("bounds", message, "point it at global or shared memory")
            operands = np.array(
                [[threads.each(threads[slot])[piece.where] for slot in one] for one in sources]
            )
            if is_wide:
                found[:, piece.where] = _swap_pairs(piece, operands)
            else:
                for k in range(count):
                    found[k, piece.where] = perform(
                        name, type, piece, piece.first + k, list(operands[:, k]), wanted
                    )
            if checks := checks_of(threads):
                wrote = (found[:, piece.where] == operands[0]).all(axis=0) if name == "cas" else None
                checks.atomic(threads, piece, count, wrote)
        threads.update(zip(results, found, strict=False))

    return step
