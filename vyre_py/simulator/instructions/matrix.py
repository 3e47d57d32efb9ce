"""Warp-wide matrix fragments: `ldmatrix`, `stmatrix`, `movmatrix` and `mma`.

A register holds part of an 8x8 matrix of 16-bit elements: lane L has row L / 4, columns 2 (L % 4) and
the next. Larger fragments are made of such matrices.
"""

from __future__ import annotations

import numpy as np

from vyre_py.simulator.arithmetic.rounding import FORMATS
from vyre_py.simulator.arithmetic.tensor_core import multiply_accumulate
from vyre_py.simulator.decoding.opcodes import Binder, Opcode, family
from vyre_py.simulator.decoding.operands import Site
from vyre_py.simulator.instructions.collectives import Teams, collective
from vyre_py.simulator.machine import access
from vyre_py.simulator.machine.state import LANE, WARP, Step, Threads
from vyre_py.simulator.scalars import B32, F32, U64, WARP_SIZE, Array


def _whole_warps(teams: Teams) -> Threads:
    threads = teams.threads
    if threads.count != WARP_SIZE * (int(teams.team[-1]) + 1):
        short = np.bitwise_count(threads.batch.live_lanes[threads[WARP]]) < WARP_SIZE
        message = "executes a matrix instruction in a warp that lacks some of its 32 lanes"
        raise threads.fault("member-mask", message, "launch whole warps, and let no lane exit early", short)
    return threads


def _matrices(threads: Threads, register: Array) -> Array:
    """A register as [warp, row, column]."""
    return np.ascontiguousarray(threads.each(register)).view(np.uint16).reshape(-1, 8, 8)


def _register(matrices: Array) -> Array:
    return np.ascontiguousarray(matrices).reshape(-1).view(np.uint32)


@family("ldmatrix", "stmatrix")
def _load_or_store(op: Opcode) -> Binder:
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        op.need(modifier)
    count, transposes = int(op.need("x1", "x2", "x4")[1]), op.flag("trans")
    space = "shared" if op.take("shared", "shared::cta") else "generic"
    loads = op.name == "ldmatrix"

    def gives_a_row(threads: Threads) -> Array:
        """Lanes 8 k to 8 k + 7 give the addresses of the rows of matrix k."""
        return threads[LANE] < 8 * count

    def row_owners(teams: Teams, address: Array) -> tuple[Threads, Array]:
        threads = _whole_warps(teams)
        positions = np.flatnonzero(gives_a_row(threads))
        return threads.subset(positions), threads.each(address)[positions]

    def bind(site: Site) -> Step:
        fragment, place = site.operands(2)[:: 1 if loads else -1]
        inner, value = operand = site.address(place, space)
        site.touch("matrix load" if loads else "matrix store", operand, 16, gives_a_row)
        address = site.computed(U64, value)

        def load(teams: Teams, addresses: Array) -> list[Array]:
            owners, rows = row_owners(teams, addresses)
            words = np.stack(access.load(owners, inner, rows, B32.storage, 4), axis=1)
            matrices = words.view(np.uint16).reshape(-1, count, 8, 8)
            return [_register(m.swapaxes(1, 2) if transposes else m) for m in matrices.swapaxes(0, 1)]

        def store(teams: Teams, addresses: Array, *registers: Array) -> list[Array]:
            owners, rows = row_owners(teams, addresses)
            matrices = np.stack([_matrices(teams.threads, register) for register in registers], axis=1)
            words = _register(matrices.swapaxes(2, 3) if transposes else matrices).reshape(-1, 4)
            access.store(owners, inner, rows, list(words.T))
            return []

        if loads:
            return collective(site, load, None, [address], site.destinations(fragment, B32, count))
        return collective(site, store, None, [address, *site.sources(fragment, B32, count)], [])

    return bind


@family("movmatrix")
def _transpose(op: Opcode) -> Binder:
    for modifier in ("sync", "aligned", "m8n8", "trans", "b16"):
        op.need(modifier)

    def transpose(teams: Teams, register: Array) -> list[Array]:
        return [_register(_matrices(_whole_warps(teams), register).swapaxes(1, 2))]

    def bind(site: Site) -> Step:
        target, source = site.operands(2)
        return collective(site, transpose, None, [site.source(source, B32)], [site.destination(target, B32)])

    return bind


@family("mma")
def _multiply_accumulate(op: Opcode) -> Binder:
    for modifier in ("sync", "aligned", "m16n8k16"):
        op.need(modifier)
    # The order of layouts and types says which operand each belongs to.
    if op.modifiers not in (["row", "col", "f32", name, name, "f32"] for name in ("f16", "bf16")):
        raise op.refuse()
    format = FORMATS[op.modifiers[3]]
    op.modifiers.clear()

    def multiply(teams: Teams, *registers: Array) -> list[Array]:
        threads = _whole_warps(teams)
        blocks = [_matrices(threads, register).transpose(1, 2, 0) for register in registers[:6]]
        warps = threads.count // WARP_SIZE
        a, b = np.empty((16, 16, warps), np.uint16), np.empty((16, 8, warps), np.uint16)
        a[:8, :8], a[8:, :8], a[:8, 8:], a[8:, 8:] = blocks[:4]
        b[:8], b[8:] = (block.swapaxes(0, 1) for block in blocks[4:])
        # Accumulator k of lane L is at row L / 4 + 8 (k / 2), column 2 (L % 4) + k % 2.
        places = [np.s_[row : row + 8, column::2] for row in (0, 8) for column in (0, 1)]
        c = np.empty((16, 8, warps), np.uint32)
        for place, register in zip(places, registers[6:], strict=True):
            c[place] = threads.each(register).reshape(warps, 8, 4).transpose(1, 2, 0)
        d = multiply_accumulate(format, a, b, c)
        return [d[place].transpose(2, 0, 1).ravel() for place in places]

    def bind(site: Site) -> Step:
        d, a, b, c = site.operands(4)
        sources = site.sources(a, B32, 4) + site.sources(b, B32, 2) + site.sources(c, F32, 4)
        return collective(site, multiply, None, sources, site.destinations(d, F32, 4))

    return bind
