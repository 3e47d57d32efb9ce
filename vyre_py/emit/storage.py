"""Places a kernel's arrays and tables in memory."""

from __future__ import annotations

import math

from vyre_py.emit import memory
from vyre_py.emit.integers import binary, compare
from vyre_py.emit.memory import View
from vyre_py.emit.values import LLVM_TYPES, constant
from vyre_py.emit.writer import Writer
from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.gate.kernels import ARRAY_ALIGNMENT, TILE_ALIGNMENT
from vyre_py.ir import typed as t
from vyre_py.ir.limits import MOST_ZEROED_ONE_BY_ONE
from vyre_py.ir.numbers import to_bits
from vyre_py.ir.types import U32, U64, MemoryType, ValueType


def array_view(w: Writer, kernel: CheckedKernel, storage: t.Storage) -> View:
    if storage.space == "shared":
        base = _shared(w, kernel, kernel.shared[storage], storage.type.size)
    elif storage.space == "table":
        base = w.module.global_for(storage, lambda: _table(storage))
    else:
        element = LLVM_TYPES[memory.as_stored(storage.type.element)]
        base = w.allocate(f"[{math.prod(storage.type.shape or ())} x {element}]", ARRAY_ALIGNMENT)
    return _view(storage, base)


def broadcast_view(w: Writer, kernel: CheckedKernel, type: ValueType) -> View:
    """The shared memory through which `workgroup_broadcast` passes a value."""
    offset = kernel.broadcast_offset
    assert offset is not None
    storage = t.Storage("broadcast", MemoryType(type.element, (type.lanes,)), "shared", None)
    return _view(storage, _shared(w, kernel, offset, kernel.shared_bytes - offset))


def _view(storage: t.Storage, base: str) -> View:
    return View(
        storage, base, ARRAY_ALIGNMENT, tuple(constant(U64, extent) for extent in storage.type.shape or ())
    )


def _shared(w: Writer, kernel: CheckedKernel, offset: int, size: int) -> str:
    if not kernel.signature.dynamic_shared_bytes:
        # A global of its own tells LLVM and ptxas that the array overlaps no other.
        definition = f"internal addrspace(3) global [{size} x i8] undef, align {ARRAY_ALIGNMENT}"
        return w.module.global_for((kernel, offset), lambda: definition)
    arena = w.module.global_for(
        "dynamic", lambda: f"external addrspace(3) global [0 x i8], align {TILE_ALIGNMENT}"
    )
    return f"getelementptr (i8, ptr addrspace(3) {arena}, i64 {offset})"


def _table(table: t.Storage) -> str:
    element = table.type.element
    content = b"".join(to_bits(element, value).to_bytes(element.size, "little") for value in table.values)
    escaped = "\\" + content.hex("\\")
    return f'internal addrspace(1) constant [{len(content)} x i8] c"{escaped}", align {ARRAY_ALIGNMENT}'


def zero(w: Writer, array: View) -> None:
    count = math.prod(array.storage.type.shape or ())
    flat = View(array.storage, array.base, array.align, (constant(U64, count),))
    nothing = constant(array.storage.type.element, 0)
    if count <= MOST_ZEROED_ONE_BY_ONE:
        for position in range(count):
            memory.store(w, flat, constant(U64, position), nothing, checked=False)
        return
    counter, again, after = w.slot(U32), w.label(), w.label()
    w.set(counter, constant(U32, 0))
    w.enter(again)
    current = w.get(counter)
    memory.store(w, flat, current, nothing, checked=False)
    following = binary(w, "add", current, 1)
    w.set(counter, following)
    w.branch(compare(w, "lt", following, count), again, after)
    w.enter(after)
