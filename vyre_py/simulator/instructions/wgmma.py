"""`wgmma` and `setmaxnreg`.

A product reads shared memory, and is computed, at the wait that needs it. Until then each accumulator holds
a NaN that names the product and the register. Such a ticket may be moved, since compilers leave moves there
for the assembler to remove, or given to the next product. Any other use of it shows as wrong data.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import attrs
import numpy as np

from vyre_py.simulator.arithmetic.rounding import FORMATS, Format
from vyre_py.simulator.arithmetic.tensor_core import multiply_accumulate
from vyre_py.simulator.decoding.errors import malformed, quoted
from vyre_py.simulator.decoding.literals import integer
from vyre_py.simulator.decoding.opcodes import Opcode, instruction, nothing
from vyre_py.simulator.decoding.operands import Instruction
from vyre_py.simulator.instructions.collectives import aligned
from vyre_py.simulator.instructions.cp_async import commit, groups_left_pending
from vyre_py.simulator.machine import access
from vyre_py.simulator.machine.state import CTA, TID, WARP, Batch, Slot, Step, Threads, counter
from vyre_py.simulator.machine.tensor_map import CHUNK, swizzled
from vyre_py.simulator.scalars import B32, B64, F32, PRED, WARP_SIZE, Array

_WARPS = 4
_SHAPES = {f"m64n{columns}k16": columns for columns in range(8, 257, 8)}
_SWIZZLES = np.array([0, 128, 64, 32])
_CHUNK_TYPE = np.dtype(f"V{CHUNK}")
_COMMITS = counter()

_REGISTER_BITS, _TICKETS = 7, 1 << 14
_FIRST_TICKET = 0xFFA00000 >> _REGISTER_BITS


class _Matrices(NamedTuple):
    """For each warp, 16-bit elements as [row of A or column of B, k], which lie in chunks of 8."""

    chunks: Array
    places: Array
    """In `chunks`: [warp, row, k / 8], or if `transposed` [warp, k, row / 8]."""
    transposed: bool
    negated: bool

    def read(self, warps: Array) -> Array:
        bits = self.chunks.take(self.places[warps]).view(np.uint16)
        return (bits.swapaxes(1, 2) if self.transposed else bits) ^ np.uint16(0x8000 * self.negated)


@attrs.define(eq=False)
class _Wgmma:
    """One instruction of some warps. `pending` says for which of them it has yet to land."""

    ticket: int
    format: Format
    warps: Array
    groups: Array
    pending: Array
    a: _Matrices
    b: _Matrices
    sums: Array
    """[register, warp, lane]: the accumulator before, and once it has landed, after."""

    def land(self, which: Array) -> None:
        # Register 4 j + 2 h + i of lane 4 g + t is at row 8 h + g, column 8 j + 2 t + i.
        count = len(which)
        c = self.sums[:, which].reshape(-1, 2, 2, count, 8, 4).transpose(3, 1, 4, 0, 5, 2)
        a, b = self.a.read(which).transpose(1, 2, 0), self.b.read(which).transpose(2, 1, 0)
        d = multiply_accumulate(self.format, a, b, c.reshape(count, 16, -1).transpose(1, 2, 0))
        d = d.transpose(2, 0, 1).reshape(c.shape).transpose(3, 1, 5, 0, 2, 4)
        self.sums[:, which] = d.reshape(-1, count, WARP_SIZE)
        self.pending[which] = False


class _InFlight:
    def __init__(self, batch: Batch) -> None:
        self._warps = batch.ctas * batch.cta_warps
        self._issued = 0
        self.products: list[_Wgmma] = []

    def new_ticket(self) -> int:
        self._issued += 1
        return _FIRST_TICKET + self._issued % _TICKETS

    def land(self, warps: Array, groups: Array) -> dict[int, _Wgmma]:
        """Lands what each of `warps` committed before its entry in `groups`, and returns that by ticket."""
        complete = np.zeros(self._warps, np.int64)
        complete[warps] = groups
        landed: dict[int, _Wgmma] = {}
        for product in self.products:
            _redeem(product.sums, product.warps, landed)
            due = np.flatnonzero(product.pending & (product.groups < complete[product.warps]))
            if len(due):
                product.land(due)
                landed[product.ticket] = product
        self.products = [product for product in self.products if product.pending.any()]
        return landed


def _redeem(values: Array, warps: Array, landed: dict[int, _Wgmma]) -> None:
    """Puts results in the place of their tickets, in `values` of [register, warp, lane]."""
    tickets, registers = np.divmod(values[:, :, 0], 1 << _REGISTER_BITS)
    for ticket in landed.keys() & set(tickets[tickets >= _FIRST_TICKET].tolist()):
        product = landed[ticket]
        theirs = np.minimum(np.searchsorted(product.warps, warps), len(product.warps) - 1)
        is_ready = (product.warps[theirs] == warps) & ~product.pending[theirs]
        rows, columns = np.nonzero((tickets == ticket) & is_ready & (registers < len(product.sums)))
        values[rows, columns] = product.sums[registers[rows, columns], theirs[columns]]


def _by_warp(threads: Threads, slots: list[Slot]) -> Array:
    """Registers as [register, warp, lane]."""
    values = np.empty((len(slots), threads.count), np.uint32)
    for row, slot in zip(values, slots, strict=True):
        row[:] = threads[slot]
    return values.reshape(len(slots), -1, WARP_SIZE)


def _of_warps(threads: Threads, slot: Slot) -> Array:
    """A value that the lanes of a warp agree on."""
    return threads.each(threads[slot])[::WARP_SIZE]


def _chunk_addresses(descriptors: Array, first_rows: Array, rows: int, transposed: bool) -> Array:
    """The ISA's canonical layouts, in the shape of `_Matrices.places`."""
    fields = descriptors.view(np.int64)[:, None, None]
    start, leading, stride = ((fields >> bit & 0x3FFF) * CHUNK for bit in (0, 16, 32))
    swizzle = _SWIZZLES[fields >> 62 & 3]
    width = np.maximum(swizzle, CHUNK)
    if transposed:
        k = np.arange(16)[:, None]
        repeat, within = np.divmod(2 * (first_rows[:, None, None] + np.arange(0, rows, 8)), width)
        along_rows, along_k = np.where(swizzle, leading, stride), np.where(swizzle, stride, leading)
        offsets = (repeat * along_rows + within) + (k // 8 * along_k + k % 8 * width)
    else:
        row = first_rows[:, None, None] + np.arange(rows)[:, None]
        offsets = row // 8 * stride + row % 8 * width + np.arange(2) * np.where(swizzle, CHUNK, leading)
    # The base offset says at which 128-byte line the pattern starts.
    base = (fields >> 49 & 7) * 128
    return swizzled(start + offsets - base, swizzle) + base


def _in_shared(
    threads: Threads, slot: Slot, first_rows: Array, rows: int, transposed: bool, negated: bool
) -> _Matrices:
    descriptors = _of_warps(threads, slot)
    differs = threads[slot] != descriptors.repeat(WARP_SIZE)
    if differs.any():
        message = "gives `wgmma` another matrix descriptor than the rest of its warp"
        raise threads.fault("member-mask", message, "compute it from values that a warpgroup shares", differs)
    addresses = _chunk_addresses(descriptors, first_rows, rows, transposed)
    leaders = np.arange(0, threads.count, WARP_SIZE).repeat(addresses[0].size)
    flat = addresses.ravel().view(np.uint64)
    places = np.empty(flat.size, np.int64)
    for piece in access.locate(threads.subset(leaders), "shared", flat, _CHUNK_TYPE, 1, writing=False):
        places[piece.where] = piece.first
    return _Matrices(piece.elements, places.reshape(addresses.shape), transposed, negated)


def _in_registers(threads: Threads, slots: list[Slot], negated: bool) -> _Matrices:
    """Register 2 j + h of lane 4 g + t holds row 8 h + g, at k = 8 j + 2 t and the next."""
    words = _by_warp(threads, slots).reshape(2, 2, -1, 8, 4).transpose(2, 1, 3, 0, 4)
    chunks = words.ravel().view(_CHUNK_TYPE)
    return _Matrices(chunks, np.arange(chunks.size).reshape(-1, 16, 2), False, negated)


def _choice(text: str, no: int, yes: int) -> bool:
    if integer(text) not in (no, yes):
        raise malformed(f"{quoted(text)} is neither {no} nor {yes}")
    return integer(text) == yes


@instruction("wgmma.mma_async")
def _multiply(op: Opcode, inst: Instruction) -> Step:
    op.need_all("sync", "aligned")
    shape, *types = op.modifiers or [""]
    if shape not in _SHAPES or types not in (["f32", name, name] for name in ("f16", "bf16")):
        raise op.refuse()
    columns, format = _SHAPES[shape], FORMATS[types[1]]
    op.modifiers.clear()
    a_is_shared = len(inst.elements(inst.operands(7, 8)[1])) == 1
    d_text, a_text, b_text, keeps_text, *constants = inst.operands(7 + a_is_shared)
    a_negated, b_negated = (_choice(text, 1, -1) for text in constants[:2])
    a_transposed, b_transposed = (_choice(text, 0, 1) for text in ["0", *constants[2:]][-2:])
    a_slots = [inst.source(a_text, B64)] if a_is_shared else inst.sources(a_text, B32, 4)
    b_slot, keeps = inst.source(b_text, B64), inst.source(keeps_text, PRED)
    inst.sources(d_text, F32, columns // 2)
    accumulators = inst.destinations(d_text, F32, columns // 2)
    inst.usage.accumulators.update(accumulators)
    positions = np.arange(len(accumulators), dtype=np.uint32)[:, None]

    def issue(threads: Threads) -> None:
        first_rows = _of_warps(threads, TID) // WARP_SIZE % _WARPS * 16
        if a_is_shared:
            a = _in_shared(threads, a_slots[0], first_rows, 16, a_transposed, a_negated)
        else:
            a = _in_registers(threads, a_slots, a_negated)
        b = _in_shared(threads, b_slot, np.zeros_like(first_rows), columns, b_transposed, b_negated)
        sums = _by_warp(threads, accumulators)
        sums *= threads.each(threads[keeps]).reshape(-1, WARP_SIZE)
        in_flight = threads.batch.state(_InFlight)
        ticket, pending = in_flight.new_ticket(), np.ones(len(first_rows), bool)
        warps, groups = _of_warps(threads, WARP), _of_warps(threads, _COMMITS).copy()
        in_flight.products.append(_Wgmma(ticket, format, warps, groups, pending, a, b, sums))
        threads.update(zip(accumulators, positions + (ticket << _REGISTER_BITS), strict=True))

    return aligned(inst, issue, _WARPS)


@instruction("wgmma.fence", "wgmma.commit_group")
def _fence_or_commit(op: Opcode, inst: Instruction) -> Step:
    op.need_all("sync", "aligned")
    inst.operands(0)
    return aligned(inst, nothing if op.name == "wgmma.fence" else partial(commit, _COMMITS), _WARPS)


@instruction("wgmma.wait_group")
def _wait_group(op: Opcode, inst: Instruction) -> Step:
    op.need_all("sync", "aligned")
    still_pending = groups_left_pending(inst)
    # Asked for at the first wait, when the whole function has been read.
    holders: Callable[[], list[Slot]] = cache(inst.usage.accumulators_and_copies)

    def wait(threads: Threads) -> None:
        warps = _of_warps(threads, WARP)
        landed = threads.batch.state(_InFlight).land(warps, _of_warps(threads, _COMMITS) - still_pending)
        if landed and holders():
            values = _by_warp(threads, holders())
            _redeem(values, warps, landed)
            threads.update(zip(holders(), values.reshape(len(values), -1), strict=True))

    return aligned(inst, wait, _WARPS)


class _RegisterPools:
    """Registers a thread: what each warp has, and what the warps of each workgroup have given up."""

    def __init__(self, batch: Batch) -> None:
        self.held = [batch.grid.registers or 0] * (batch.ctas * batch.cta_warps)
        self.free = [0] * batch.ctas


@instruction("setmaxnreg")
def _set_registers(op: Opcode, inst: Instruction) -> Step:
    claims = op.need("inc", "dec") == "inc"
    op.need_all("sync", "aligned")
    op.type("u32")
    wanted = integer(inst.operands(1)[0])
    if wanted not in range(24, 257, 8):
        raise malformed(f"a thread cannot have {wanted} registers", "use a multiple of 8 from 24 to 256")

    def change(threads: Threads) -> Array | None:
        if threads.batch.grid.registers is None:
            return None
        pools, waiting = threads.batch.state(_RegisterPools), []
        for warp, group in zip(_of_warps(threads, WARP), _of_warps(threads, CTA), strict=True):
            more = wanted - pools.held[warp]
            if more < 0 if claims else more > 0:
                message = f"goes from {pools.held[warp]} registers to {wanted} with {quoted(op.text)}"
                fix = "use .inc to claim registers, and .dec to give them up"
                raise threads.fault("registers", message, fix, threads[WARP] == warp)
            waiting.append(more > pools.free[group])
            if not waiting[-1]:
                pools.held[warp] = wanted
                pools.free[group] -= more
        return np.repeat(waiting, WARP_SIZE)

    return aligned(inst, change, _WARPS)
