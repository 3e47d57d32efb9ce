"""`cp.async.bulk.tensor`, which copies boxes of a tensor, and the instructions that make tensor maps."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from vyre_py.simulator.decoding.errors import malformed, quoted
from vyre_py.simulator.decoding.literals import integer
from vyre_py.simulator.decoding.opcodes import Opcode, instruction, nothing
from vyre_py.simulator.decoding.operands import Address, Instruction, split
from vyre_py.simulator.instructions import atomics
from vyre_py.simulator.instructions.bulk_copy import (
    CHUNKS,
    REDUCTIONS,
    Copy,
    Direction,
    Reduction,
    locate_units,
    moved,
)
from vyre_py.simulator.instructions.collectives import aligned
from vyre_py.simulator.instructions.movement import SCOPES, take_space, without_cache_policy
from vyre_py.simulator.machine import access
from vyre_py.simulator.machine.state import LANE, Slot, Step, Threads
from vyre_py.simulator.machine.tensor_map import (
    CHUNK,
    FIELD_OFFSETS,
    FIELDS,
    MAP_ALIGNMENT,
    MAP_BYTES,
    MARK,
    TensorMap,
    decode_tensor_map,
    swizzled,
)
from vyre_py.simulator.scalars import TYPES, U32, Array, round_up

_BOX_ALIGNMENT = 128
_HALF_MAP = np.dtype(f"V{MAP_ALIGNMENT}")
_NAN_FILL = 0x7FF7
"""In every 16 bits, whatever the type."""


def _load_halves(threads: Threads, place: Address) -> list[Array]:
    address = place.value(threads)
    return [access.load(threads, place.space, address + start, _HALF_MAP)[0] for start in (0, MAP_ALIGNMENT)]


def _read_map(thread: Threads, place: Address, rank: int) -> TensorMap:
    tensor = decode_tensor_map(b"".join(half.tobytes() for half in _load_halves(thread, place)))
    if tensor is None:
        fix = "pass a vy.TensorMap, or make one with tensormap.replace; a GPU driver's maps are opaque"
        raise thread.fault("tensor-map", "copies through something that is not a tensor map", fix)
    if problem := _problem(tensor):
        raise thread.fault("tensor-map", f"copies through the invalid {tensor}", problem)
    if len(tensor.extents) != rank:
        message = f"gives {rank} coordinates in a tensor of rank {len(tensor.extents)}"
        raise thread.fault("tensor-map", message, "match the instruction to the map")
    return tensor


_problem = lru_cache(maxsize=256)(TensorMap.problem)


def _check_box(thread: Threads, tensor: TensorMap, corner: list[int], address: int, storing: bool) -> None:
    if corner[0] * tensor.item_size % CHUNK:
        message = f"copies a box that starts {corner[0] * tensor.item_size} bytes into a row"
        raise thread.fault("misaligned", message, f"start it at a multiple of {CHUNK} bytes")
    if address % _BOX_ALIGNMENT:
        message = f"copies a box at the misaligned address {address:#x} in shared memory"
        raise thread.fault("misaligned", message, f"align the address to {_BOX_ALIGNMENT} bytes")
    if storing and min(corner) < 0:
        raise thread.fault("bounds", f"stores a box at {corner}", "use coordinates that are not negative")
    if tensor.box_bytes > thread.batch.grid.shared_size:
        message = f"copies a box of {tensor.box_bytes} bytes, which is more than its shared memory"
        raise thread.fault("bounds", message, "use a smaller box, or more shared memory")


def _units_inside(tensor: TensorMap, corner: list[int], unit: int) -> tuple[Array, Array]:
    """The units of a box that lie in the tensor: their numbers in the box, and their addresses."""
    steps = (unit // tensor.item_size, *tensor.steps[1:])
    numbers, offsets, below = np.zeros(1, np.int64), np.zeros(1, np.int64), 1
    for start, extent, length, stride, step in zip(
        corner, tensor.extents, tensor.box, tensor.strides, steps, strict=True
    ):
        along = np.arange(start, start + length, step)
        inside = np.flatnonzero((along >= 0) & (along < extent))
        numbers = np.add.outer(inside * below, numbers).ravel()
        offsets = np.add.outer(along[inside] * stride, offsets).ravel()
        below *= len(along)
    return numbers, offsets.view(np.uint64) + tensor.address


def _reduction(thread: Threads, name: str, tensor: TensorMap) -> Reduction:
    type = TYPES[tensor.element.removesuffix(".ftz")]
    allowed = atomics.OPERAND_TYPES[name]
    if type.name not in allowed and (type.kind == "f" or f"b{type.bits}" not in allowed):
        message = f"reduces with .{name} through a tensor map of {tensor.element}"
        raise thread.fault("tensor-map", message, f"use a map of {' or '.join(allowed)}")
    return Reduction(name, type, tensor.element.endswith(".ftz"))


def _box_copy(
    thread: Threads,
    tensor: TensorMap,
    corner: list[int],
    address: Array,
    storing: bool,
    operation: str | None,
) -> Copy:
    _check_box(thread, tensor, corner, int(address[0]), storing)
    reduction = _reduction(thread, operation, tensor) if operation else None
    if storing:  # The hardware writes whole chunks, also past the end of a row.
        row = round_up(tensor.extents[0], CHUNK // tensor.item_size)
        tensor = tensor._replace(extents=(row, *tensor.extents[1:]))
    whole_chunks = not reduction and tensor.extents[0] * tensor.item_size % CHUNK == 0
    unit = CHUNKS if whole_chunks else np.dtype(f"u{tensor.item_size}")
    numbers, addresses = _units_inside(tensor, corner, unit.itemsize)
    in_tensor = locate_units(thread, "global", addresses, unit, writing=storing, at=numbers)
    places = swizzled(int(address[0]) + np.arange(0, tensor.box_bytes, unit.itemsize), tensor.swizzle)
    in_shared = locate_units(thread, "shared", places.view(np.uint64), unit, writing=not storing)
    data = np.full(tensor.box_bytes // 2, _NAN_FILL * tensor.fills_nan, np.uint16).view(unit)
    if storing:
        return Copy(thread, data, in_shared, in_tensor, reduction)
    return Copy(thread, data, in_tensor, in_shared)


def _bind_place(inst: Instruction, text: str, rank: int) -> tuple[Address, list[Slot]]:
    parts = split(text[1:-1]) if text[:1] + text[-1:] == "[]" else []
    if len(parts) != 2:
        raise malformed(f"{quoted(text)} is not a place in a tensor", "write it as [map, {x, y}]")
    return inst.address(f"[{parts[0]}]", "generic"), inst.sources(parts[1], U32, rank)


def _take_rank(op: Opcode) -> int:
    op.flag("tile")
    return int(op.need("1d", "2d", "3d", "4d", "5d")[0])


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _copy_box(op: Opcode, inst: Instruction) -> Step:
    rank, direction = _take_rank(op), Direction(op)
    storing = direction.is_store
    operation = op.need(*REDUCTIONS) if "reduce" in op.name else None
    if not storing and (operation or direction.source != "global"):
        raise op.refuse()

    def describe(target: str, source: str) -> Callable[[Threads, Array | None], Copy]:
        place, coordinates = _bind_place(inst, target if storing else source, rank)
        shared = inst.address(source, direction.source) if storing else inst.address(target, direction.target)

        def make(thread: Threads, to_rank: Array | None) -> Copy:
            corner = [int(thread[slot].view(np.int32)[0]) for slot in coordinates]
            tensor = _read_map(thread, place, rank)
            return _box_copy(thread, tensor, corner, moved(shared, to_rank, thread), storing, operation)

        return make

    return direction.bind(inst, 2, describe)


@instruction("cp.async.bulk.prefetch.tensor")
def _prefetch(op: Opcode, inst: Instruction) -> Step:
    op.need_all("L2", "global")
    rank = _take_rank(op)
    _bind_place(inst, without_cache_policy(inst, 1, op.flag("L2::cache_hint"))[0], rank)
    return nothing


@instruction("tensormap.replace")
def _replace_field(op: Opcode, inst: Instruction) -> Step:
    op.need_all("tile", "b1024")
    name, space = op.need(*FIELD_OFFSETS), take_space(op, ("global", "shared::cta"))
    field, type = FIELDS[name], op.type("b64" if name in ("global_address", "global_stride") else "b32")
    place, *axis_text, text = inst.operands(3 if field.shape else 2)
    axis = integer(axis_text[0]) if axis_text else 0
    if axis_text and not 0 <= axis < field.shape[0]:
        raise malformed(f"a tensor map has no axis {axis}")
    offset = FIELD_OFFSETS[name] + axis * field.base.itemsize
    (inner, address), value = inst.address(place, space), inst.source(text, type)

    def step(threads: Threads) -> None:
        # A value that is too large stays invalid.
        stored = np.minimum(threads[value].astype(np.uint64), np.iinfo(field.base).max).astype(field.base)
        access.store(threads, inner, address(threads), [np.array([MARK], np.uint64)])
        access.store(threads, inner, address(threads) + offset, [stored])

    return step


@instruction("tensormap.cp_fenceproxy")
def _copy_map(op: Opcode, inst: Instruction) -> Step:
    op.need_all("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned")
    op.need(*SCOPES)
    target_text, source_text, size = inst.operands(3)
    if integer(size) != MAP_BYTES:
        raise malformed(f"a tensor map has {MAP_BYTES} bytes, not {integer(size)}")
    target, source = inst.address(target_text, "global"), inst.address(source_text, "shared::cta")

    def copy(threads: Threads) -> None:
        leaders = threads.subset(np.flatnonzero(threads[LANE] == 0))
        for k, half in enumerate(_load_halves(leaders, source)):
            access.store(leaders, "global", target.value(leaders) + k * MAP_ALIGNMENT, [half])

    return aligned(inst, copy)


@instruction("fence.proxy.tensormap::generic")
def _fence(op: Opcode, inst: Instruction) -> Step:
    op.need(*SCOPES)
    if op.need("release", "acquire") == "acquire":
        inst.address(inst.operands(2)[0], "generic")
    else:
        inst.operands(0)
    return nothing
