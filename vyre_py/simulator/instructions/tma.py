"""`cp.async.bulk.tensor`: boxes of a tensor, copied to and from shared memory as late as a program allows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import attrs
import numpy as np

from vyre_py.simulator.decoding.errors import malformed, quoted
from vyre_py.simulator.decoding.opcodes import Binder, Opcode, family, instruction
from vyre_py.simulator.decoding.operands import Instruction, split
from vyre_py.simulator.instructions.cp_async import commit, groups_left_pending
from vyre_py.simulator.instructions.mbarrier import find_barriers
from vyre_py.simulator.instructions.movement import SHARED, without_cache_policy
from vyre_py.simulator.machine import access
from vyre_py.simulator.machine.state import Batch, Step, Threads, counter
from vyre_py.simulator.machine.tensor_map import CHUNK, MAP_ALIGNMENT, TensorMap, decode_tensor_map, swizzled
from vyre_py.simulator.scalars import JUNK_BYTE, U32, Array

_BOX_ALIGNMENT = 128
_COMMITS = counter()


class _Box(NamedTuple):
    """One copy. Its arrays are bytes, with the innermost axis last."""

    shape: tuple[int, ...]
    inside: tuple[slice, ...]
    """The part of the box that lies in the tensor."""
    tensor: Array
    """That part, in global memory."""
    shared: Array
    """Rows of one chunk each."""
    order: Array
    """The row of `shared` for each chunk of the box."""

    def land(self, data: Array) -> int:
        self.shared[self.order] = data.reshape(-1, CHUNK)
        return data.size


def _read_map(thread: Threads, space: str, address: Array) -> TensorMap:
    half = np.dtype(f"V{MAP_ALIGNMENT}")
    halves = [access.load(thread, space, address + start, half)[0] for start in (0, MAP_ALIGNMENT)]
    described = decode_tensor_map(b"".join(part.tobytes() for part in halves))
    if described is None:
        fix = "pass one from vyre_py.simulator.encode_tensor_map; a GPU driver's maps are opaque"
        raise thread.fault("tensor-map", "copies through something that is not a tensor map", fix)
    return described


def _find_box(thread: Threads, tensor: TensorMap, corner: list[int], address: int, storing: bool) -> _Box:
    if corner[0] * tensor.item_size % CHUNK:
        message = f"copies a box that starts {corner[0] * tensor.item_size} bytes into a row"
        raise thread.fault("misaligned", message, f"start it at a multiple of {CHUNK} bytes")
    if address % _BOX_ALIGNMENT:
        message = f"copies a box at the misaligned address {address:#x} in shared memory"
        raise thread.fault("misaligned", message, f"align the address to {_BOX_ALIGNMENT} bytes")
    if storing and min(corner) < 0:
        raise thread.fault("bounds", f"stores a box at {corner}", "use coordinates that are not negative")

    # The innermost axis is counted in bytes from here on.
    starts, extents, box = (
        [*axes[:0:-1], axes[0] * tensor.item_size] for axes in (corner, tensor.extents, tensor.box)
    )
    strides = [*tensor.strides[:0:-1], 1]
    inside, counts, first, size = [], [], tensor.address, 1
    for start, extent, length, stride in zip(starts, extents, box, strides, strict=True):
        low = max(start, 0)
        count = max(min(start + length, extent) - low, 0)
        inside.append(slice(low - start, low - start + count))
        counts.append(count)
        first += low * stride
        size += (count - 1) * stride
    part: Array = np.empty(counts, np.uint8)
    if part.size:
        memory = access.span(thread, "global", first, size, writing=storing)
        part = np.ndarray(counts, np.uint8, memory.data, strides=strides)

    shared = access.span(thread, "shared", address, prod(box), writing=not storing)
    order = swizzled(np.arange(address, address + shared.size, CHUNK), tensor.swizzle) - address
    return _Box(tuple(box), tuple(inside), part, shared.reshape(-1, CHUNK), order // CHUNK)


def _bind_boxes(
    inst: Instruction, shared_text: str, tensor_text: str, rank: int, storing: bool
) -> Callable[[Threads], Iterator[_Box]]:
    """Gives the box of each thread in turn."""
    parts = split(tensor_text[1:-1]) if tensor_text[:1] + tensor_text[-1:] == "[]" else []
    if len(parts) != 2:
        raise malformed(f"{quoted(tensor_text)} is not a place in a tensor", "write it as [map, {x, y}]")
    space, map_address = inst.address(f"[{parts[0]}]", "generic")
    coordinates = inst.sources(parts[1], U32, rank)
    shared_address = inst.address(shared_text, "shared").value

    def boxes(threads: Threads) -> Iterator[_Box]:
        for position in range(threads.count):
            thread = threads.subset(np.array([position]))
            tensor = _read_map(thread, space, map_address(thread))
            if len(tensor.extents) != rank:
                message = f"gives {rank} coordinates in a tensor of rank {len(tensor.extents)}"
                raise thread.fault("tensor-map", message, "match the instruction to the map")
            corner = [int(thread[slot].view(np.int32)[0]) for slot in coordinates]
            yield _find_box(thread, tensor, corner, int(shared_address(thread)[0]), storing)

    return boxes


@attrs.define(eq=False)
class _Store:
    box: _Box
    group: int
    data: Array | None = None

    def read(self) -> Array:
        if self.data is None:
            self.data = self.box.shared[self.box.order].reshape(self.box.shape)
        return self.data

    def write(self) -> None:
        self.box.tensor[...] = self.read()[self.box.inside]


def _stores(batch: Batch) -> dict[int, list[_Store]]:
    """Those in flight, by thread."""
    stores: dict[int, list[_Store]] = defaultdict(list)

    def finish() -> None:
        for of_one_thread in stores.values():
            for store in of_one_thread:
                store.write()

    batch.at_end.append(finish)
    return stores


@family("cp.async.bulk.tensor")
def _copy(op: Opcode) -> Binder:
    rank = int(op.need("1d", "2d", "3d", "4d", "5d")[0])
    storing = op.need("global", *SHARED) == "global"
    op.need(*(["shared::cta"] if storing else ["global"]))
    op.need("bulk_group" if storing else "mbarrier::complete_tx::bytes")
    op.flag("tile")
    hinted = op.flag("L2::cache_hint")

    def bind_load(inst: Instruction) -> Step:
        target, source, barrier_text = without_cache_policy(inst, 3, hinted)
        boxes = _bind_boxes(inst, target, source, rank, storing)
        barrier = inst.address(barrier_text, "shared")

        def step(threads: Threads) -> None:
            barriers, which = find_barriers(threads, barrier)
            for choice, box in zip(which.tolist(), boxes(threads), strict=True):
                data = np.zeros(box.shape, np.uint8)
                data[box.inside] = box.tensor
                # The old content may be gone from now on, which shows if it was still in use.
                box.shared.fill(JUNK_BYTE)
                barriers[choice].in_flight.append(partial(box.land, data))

        return step

    def bind_store(inst: Instruction) -> Step:
        target, source = without_cache_policy(inst, 2, hinted)
        boxes = _bind_boxes(inst, source, target, rank, storing)

        def step(threads: Threads) -> None:
            groups = threads.each(threads[_COMMITS]).tolist()
            for thread, group, box in zip(threads.index.tolist(), groups, boxes(threads), strict=True):
                threads.batch.state(_stores)[thread].append(_Store(box, group))

        return step

    return bind_store if storing else bind_load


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
