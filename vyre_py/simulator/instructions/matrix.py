"""Warp-wide matrix fragments: `ldmatrix`, `stmatrix`, `movmatrix` and `mma`.

A register holds part of an 8x8 matrix of 16-bit elements: lane L has row L / 4, columns 2 (L % 4) and
the next. Larger fragments are made of such matrices.
"""

from __future__ import annotations

import numpy as np

from vyre_py.simulator.arithmetic.rounding import FORMATS
from vyre_py.simulator.arithmetic.tensor_core import multiply_accumulate
from vyre_py.simulator.decoding.opcodes import Opcode, instruction
from vyre_py.simulator.decoding.operands import Instruction
from vyre_py.simulator.instructions.collectives import aligned
from vyre_py.simulator.machine import access
from vyre_py.simulator.machine.state import LANE, Slot, Step, Threads
from vyre_py.simulator.scalars import B32, F32, WARP_SIZE, Array


def _matrices(threads: Threads, register: Slot) -> Array:
    """A register as [warp, row, column]."""
    return np.ascontiguousarray(threads.each(threads[register])).view(np.uint16).reshape(-1, 8, 8)


def _register(matrices: Array) -> Array:
    return np.ascontiguousarray(matrices).reshape(-1).view(np.uint32)


@instruction("ldmatrix", "stmatrix")
def _load_or_store(op: Opcode, inst: Instruction) -> Step:
    op.need_all("sync", "aligned", "m8n8", "b16")
    count, transposes = int(op.need("x1", "x2", "x4")[1]), op.flag("trans")
    space = "shared" if op.take("shared", "shared::cta") else "generic"
    loads = op.name == "ldmatrix"
    fragment, place = inst.operands(2)[:: 1 if loads else -1]
    inner, address = operand = inst.address(place, space)
    registers = (inst.destinations if loads else inst.sources)(fragment, B32, count)

    def gives_a_row(threads: Threads) -> Array:
        """Lanes 8 k to 8 k + 7 give the addresses of the rows of matrix k."""
        return threads[LANE] < 8 * count

    def step(threads: Threads) -> None:
        positions = np.flatnonzero(gives_a_row(threads))
        owners, rows = threads.subset(positions), threads.each(address(threads))[positions]
        if loads:
            words = np.stack(access.load(owners, inner, rows, B32.storage, 4), axis=1)
            matrices = words.view(np.uint16).reshape(-1, count, 8, 8)
            for register, matrix in zip(registers, matrices.swapaxes(0, 1), strict=True):
                threads[register] = _register(matrix.swapaxes(1, 2) if transposes else matrix)
        else:
            matrices = np.stack([_matrices(threads, register) for register in registers], axis=1)
            words = _register(matrices.swapaxes(2, 3) if transposes else matrices).reshape(-1, 4)
            access.store(owners, inner, rows, list(words.T))

    inst.touch("matrix load" if loads else "matrix store", operand, 16, gives_a_row)
    return aligned(inst, step)


@instruction("movmatrix")
def _transpose(op: Opcode, inst: Instruction) -> Step:
    op.need_all("sync", "aligned", "m8n8", "trans", "b16")
    d, a = inst.operands(2)
    source, result = inst.source(a, B32), inst.destination(d, B32)

    def transpose(threads: Threads) -> None:
        threads[result] = _register(_matrices(threads, source).swapaxes(1, 2))

    return aligned(inst, transpose)


@instruction("mma")
def _multiply_accumulate(op: Opcode, inst: Instruction) -> Step:
    op.need_all("sync", "aligned", "m16n8k16")
    # The order of layouts and types says which operand each belongs to.
    if op.modifiers not in (["row", "col", "f32", name, name, "f32"] for name in ("f16", "bf16")):
        raise op.refuse()
    format = FORMATS[op.modifiers[3]]
    op.modifiers.clear()
    d, a, b, c = inst.operands(4)
    registers = inst.sources(a, B32, 4) + inst.sources(b, B32, 2) + inst.sources(c, F32, 4)
    results = inst.destinations(d, F32, 4)

    def multiply(threads: Threads) -> None:
        blocks = [_matrices(threads, register).transpose(1, 2, 0) for register in registers[:6]]
        warps = threads.count // WARP_SIZE
        a, b = np.empty((16, 16, warps), np.uint16), np.empty((16, 8, warps), np.uint16)
        a[:8, :8], a[8:, :8], a[:8, 8:], a[8:, 8:] = blocks[:4]
        b[:8], b[8:] = (block.swapaxes(0, 1) for block in blocks[4:])
        # Accumulator k of lane L is at row L / 4 + 8 (k / 2), column 2 (L % 4) + k % 2.
        places = [np.s_[row : row + 8, column::2] for row in (0, 8) for column in (0, 1)]
        c = np.empty((16, 8, warps), np.uint32)
        for place, register in zip(places, registers[6:], strict=True):
            c[place] = threads.each(threads[register]).reshape(warps, 8, 4).transpose(1, 2, 0)
        d = multiply_accumulate(format, a, b, c)
        for place, result in zip(places, results, strict=True):
            threads[result] = d[place].transpose(2, 0, 1).ravel()

    return aligned(inst, multiply)
