"""How long code takes, in about the time of one vector instruction.

A worker subtracts that from its fuel, and polls when none is left. Too low a figure delays Ctrl-C and the
limit on work, and too high a one ends a sound launch early.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from vyre_py.emit.host import approximate
from vyre_py.ir.effects import Effect
from vyre_py.mir.nodes import Function, Instruction
from vyre_py.mir.opcodes import OPCODES

TO_RESUME_A_GANG = 8
_OF_PRODUCTS = {"mma": 4000, "mma_async": 20_000}
_OF_AN_APPROXIMATION = 100
_OF_A_COLLECTIVE = 32
_OF_AN_ATOMIC = 32
"""For each thread, since they take turns. A `print` is one too."""
_BYTES_IN_A_VECTOR = 32
_LEAST_FOR_A_BRANCH = 64
"""A shorter branch is charged whether or not it is taken, which needs no code of its own."""


def cost(instruction: Instruction, width: int) -> int:
    """Of a gang of `width` threads, before lowering, and without any body."""
    op, data = instruction.op, instruction.data
    if op in _OF_PRODUCTS:
        return _OF_PRODUCTS[op]
    if op in approximate.RULES:
        return _OF_AN_APPROXIMATION
    if op == "print" or op.startswith("atomic_"):
        return _OF_AN_ATOMIC * width
    if op == "zero" and data.space == "private":
        return int(math.prod(data.type.shape))
    if op in ("tile_load", "tile_store", "tile_add"):
        (tile,) = [place.storage.type for place in data.places if place.storage.type.layout == "tile"]
        return int(math.prod(tile.shape[-2:]) * tile.element.size // _BYTES_IN_A_VECTOR)
    return _OF_A_COLLECTIVE if Effect.COLLECTIVE in OPCODES[op].effects else 1


def charges(function: Function, width: int) -> dict[Instruction, int]:
    """What an iteration of each loop uses, and each long `if` within a loop when it is taken."""
    found: dict[Instruction, int] = {}

    def total(body: Sequence[Instruction], is_in_a_loop: bool) -> int:
        used = 0
        for instruction in body:
            inside = total(instruction.body or (), is_in_a_loop or instruction.op == "loop")
            pays_itself = instruction.op == "if" and is_in_a_loop and inside >= _LEAST_FOR_A_BRANCH
            if pays_itself or instruction.op == "loop":
                found[instruction] = inside
            used += cost(instruction, width) + (0 if pays_itself else inside)
        return used

    total(function.body, False)
    return found
