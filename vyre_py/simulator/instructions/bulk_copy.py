"""`cp.async.bulk` and `st.async`, and their reductions. Data moves as late as a program allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import attrs
import numpy as np

from vyre_py.simulator.checks.asynchronous import Flight
from vyre_py.simulator.checks.checker import checks_of
from vyre_py.simulator.decoding.opcodes import Opcode, instruction, nothing
from vyre_py.simulator.decoding.operands import Address, Instruction
from vyre_py.simulator.instructions import atomics
from vyre_py.simulator.instructions.cp_async import commit, groups_left_pending
from vyre_py.simulator.instructions.mbarrier import InFlight, MBarrier, find_barriers, report_landing
from vyre_py.simulator.instructions.movement import SHARED, take_space, without_cache_policy
from vyre_py.simulator.machine import access, clusters
from vyre_py.simulator.machine.access import Piece
from vyre_py.simulator.machine.state import CTA, Batch, Step, Threads, counter
from vyre_py.simulator.machine.tensor_map import CHUNK
from vyre_py.simulator.scalars import JUNK_BYTE, TYPES, U32, Array, DType, Type

REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
CHUNKS = np.dtype(f"V{CHUNK}")
_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_COMMITS = counter()


class Reduction(NamedTuple):
    name: str
    type: Type
    flushes: bool = True
    """Whether an f32 sum in global memory takes subnormals as zeros."""


@attrs.define(eq=False)
class Copy:
    """Moves `data`, which the `sources` fill in, to the `targets`. A piece's `where` is a part of `data`."""

    issuer: Threads
    data: Array
    sources: list[Piece]
    targets: list[Piece]
    reduction: Reduction | None = None
    group: int = 0
    reading: Sequence[Flight] = ()
    writing: Sequence[Flight] = ()

    def start(self) -> None:
        if checks := checks_of(self.issuer):
            self.reading = checks.start("read", self.issuer.index, self.sources)
            self.writing = checks.start("write", self.issuer.index, self.targets)
            for piece in self.sources:
                if piece.space == "shared" and self.targets and self.targets[0].space == "global":
                    checks.require_stored_defined(self.issuer, piece, self._is_stored()[piece.where])

    def _is_stored(self) -> Array:
        """A box may reach beyond its tensor."""
        stored = np.zeros(len(self.data), bool)
        for piece in self.targets:
            stored[piece.where] = True
        return stored

    def read(self) -> None:
        for piece in self.sources:
            self.data[piece.where] = piece.elements[piece.first]
        if checks := checks_of(self.issuer):
            checks.land(self.reading)
        self.sources, self.reading = [], ()

    def write(self) -> int:
        """Returns the bytes that an mbarrier counts."""
        self.read()
        for piece in self.targets:
            if self.reduction:
                name, type, flushes = self.reduction
                atomics.perform(name, type, piece, piece.first, [self.data[piece.where]], False, flushes)
            else:
                piece.elements[piece.first] = self.data[piece.where]
        if checks := checks_of(self.issuer):
            checks.land(self.writing)
        return self.data.nbytes


def locate_units(
    thread: Threads, space: str, addresses: Array, unit: DType, *, writing: bool, at: Array | None = None
) -> list[Piece]:
    """One end of a single thread's copy. `at` says which units of the data these are, if not all."""
    if not len(addresses):
        return []
    repeated = thread.subset(np.zeros(len(addresses), np.int64))
    pieces = access.locate(repeated, space, addresses, unit, 1, writing=writing)
    return pieces if at is None else [piece._replace(where=at[piece.where]) for piece in pieces]


def one_by_one(threads: Threads) -> Iterator[Threads]:
    return (threads.subset(np.array([position])) for position in range(threads.count))


def _report_to(barrier: MBarrier, copy: Copy) -> None:
    """Issues a copy to shared memory, which lands when a thread tests the barrier."""
    copy.start()
    if all(piece.space == "global" for piece in copy.sources):
        copy.read()
    if not copy.reduction:
        # The old content may be gone from now on, which shows if it was still in use.
        for piece in copy.targets:
            piece.elements[piece.first] = np.full(piece.elements.itemsize, JUNK_BYTE, "u1").view(
                copy.data.dtype
            )
    barrier.in_flight.append(InFlight(partial(_land, copy, barrier)))


def _land(copy: Copy, barrier: MBarrier) -> int:
    if copy.sources and clusters.has_exited(copy.issuer.batch)[copy.issuer[CTA][0]]:
        message = (
            "started a copy from its block's shared memory, and the block exited before anyone awaited it"
        )
        raise copy.issuer.fault("bounds", message, "end the kernel with cluster.sync(), after the wait")
    size = copy.write()
    report_landing(copy.issuer, barrier)
    return size


def _stores(batch: Batch) -> dict[int, list[Copy]]:
    """The copies to global memory that are in flight, by thread."""
    stores: dict[int, list[Copy]] = defaultdict(list)

    def finish() -> None:
        for of_one_thread in stores.values():
            for store in of_one_thread:
                if (checks := checks_of(store.issuer)) and store.reading:
                    checks.never_waited(store.reading[0])
                store.write()

    batch.at_end.append(finish)
    return stores


class Direction:
    """What all bulk copies have in common: their state spaces, and how they report that they are done."""

    def __init__(self, op: Opcode) -> None:
        self.target, self.source = op.need("global", *SHARED), op.need("global", "shared::cta")
        self.is_store = self.target == "global"
        if self.source == self.target:
            raise op.refuse()
        op.need("bulk_group" if self.is_store else _COMPLETE_TX)
        self._multicasts = self.source == "global" and op.flag("multicast::cluster")
        self._hinted = op.flag("L2::cache_hint")

    def bind(
        self, inst: Instruction, count: int, describe: Callable[..., Callable[[Threads, Array | None], Copy]]
    ) -> Step:
        """`describe` takes the first `count` operands. What it returns makes the copy of a thread, to its
        own target or to the same place in the workgroup of a given rank.
        """
        texts = without_cache_policy(inst, count + (not self.is_store) + self._multicasts, self._hinted)
        make = describe(*texts[:count])

        def store(threads: Threads) -> None:
            for thread in one_by_one(threads):
                copy = make(thread, None)
                copy.start()
                copy.group = int(thread[_COMMITS][0])
                threads.batch.state(_stores)[int(thread.index[0])].append(copy)

        if self.is_store:
            return store
        barrier = inst.address(texts[count], self.target)
        mask = inst.source(texts[-1], TYPES["b16"]) if self._multicasts else None

        def load(threads: Threads) -> None:
            for thread in one_by_one(threads):
                for rank in _ranks(int(thread[mask][0])) if mask else [None]:
                    (found,), _ = find_barriers(thread, Address("shared", partial(moved, barrier, rank)))
                    _report_to(found, make(thread, rank))

        return load


def _ranks(mask: int) -> list[Array | None]:
    return [np.array([rank]) for rank in range(mask.bit_length()) if mask >> rank & 1]


def moved(address: Address, rank: Array | None, thread: Threads) -> Array:
    value = address.value(thread)
    return value if rank is None else clusters.in_rank(thread, value, rank)


def _take_reduction(op: Opcode) -> Reduction:
    name = op.need(*REDUCTIONS)
    type = op.type(*atomics.OPERAND_TYPES[name])
    if type.name in ("f16", "bf16"):
        op.flag("noftz")
    return Reduction(name, type)


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def _copy_bytes(op: Opcode, inst: Instruction) -> Step:
    direction = Direction(op)
    reduction = _take_reduction(op) if op.name == "cp.reduce.async.bulk" else None
    unit = reduction.type.storage if reduction else CHUNKS

    def describe(
        target_text: str, source_text: str, size_text: str
    ) -> Callable[[Threads, Array | None], Copy]:
        target, source = (
            inst.address(target_text, direction.target),
            inst.address(source_text, direction.source),
        )
        size_slot = inst.source(size_text, U32)

        def make(thread: Threads, rank: Array | None) -> Copy:
            size, to, start = int(thread[size_slot][0]), moved(target, rank, thread), source.value(thread)
            for what, value in (("size", size), ("source", int(start[0])), ("destination", int(to[0]))):
                if value % CHUNK:
                    message = (
                        f"starts a bulk copy whose {what} is {value % CHUNK} past a multiple of 16 bytes"
                    )
                    raise thread.fault("misaligned", message, "align both addresses and the size to 16 bytes")
            # One end is in shared memory, so a longer copy faults within this much.
            offsets = np.arange(
                0, min(size, thread.batch.grid.shared_size + CHUNK), unit.itemsize, dtype="u8"
            )
            sources = locate_units(thread, source.space, start + offsets, unit, writing=False)
            targets = locate_units(thread, target.space, to + offsets, unit, writing=True)
            return Copy(thread, np.empty(len(offsets), unit), sources, targets, reduction)

        return make

    return direction.bind(inst, 3, describe)


@instruction("st.async", "red.async")
def _store_registers(op: Opcode, inst: Instruction) -> Step:
    op.need(_COMPLETE_TX)
    op.take("weak", "relaxed")
    op.flag("cluster")
    space = take_space(op, ("shared::cluster",))
    reduction = _take_reduction(op) if op.name == "red.async" else None
    type = (
        reduction.type if reduction else op.type(*(kind + bits for kind in "busf" for bits in ("32", "64")))
    )
    count = 1 if reduction else op.vector("v2", "v4")
    place, value, barrier_text = inst.operands(3)
    target, barrier = inst.address(place, space), inst.address(barrier_text, space)
    slots = inst.sources(value, type, count)

    def step(threads: Threads) -> None:
        barriers, which = find_barriers(threads, barrier)
        for choice, found in enumerate(barriers):
            some = threads.subset(np.flatnonzero(which == choice))
            data = np.stack([some.each(some[slot]) for slot in slots], axis=1)
            unit = type.storage if count == 1 else np.dtype(f"V{count * type.size}")
            pieces = access.locate(some, target.space, some.each(target.value(some)), unit, 1, writing=True)
            _report_to(found, Copy(some, data.view(unit)[:, 0], [], pieces, reduction))

    return step


@instruction("cp.async.bulk.prefetch")
def _prefetch(op: Opcode, inst: Instruction) -> Step:
    op.need_all("L2", "global")
    place, size = without_cache_policy(inst, 2, op.flag("L2::cache_hint"))
    inst.address(place, "global")
    inst.source(size, U32)
    return nothing


@instruction("cp.async.bulk.commit_group")
def _commit_group(op: Opcode, inst: Instruction) -> Step:
    inst.operands(0)
    return partial(commit, _COMMITS)


@instruction("cp.async.bulk.wait_group")
def _wait_group(op: Opcode, inst: Instruction) -> Step:
    only_reads = op.flag("read")
    still_pending = groups_left_pending(inst)

    def step(threads: Threads) -> None:
        stores = threads.batch.state(_stores)
        complete = threads.each(threads[_COMMITS] - still_pending)
        for position in np.flatnonzero(np.isin(threads.index, list(stores))):
            in_flight = stores[int(threads.index[position])]
            due = [store for store in in_flight if store.group < complete[position]]
            for store in due:
                (store.read if only_reads else store.write)()
            if not only_reads:
                del in_flight[: len(due)]

    return step
