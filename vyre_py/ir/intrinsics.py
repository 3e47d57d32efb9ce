"""The table of asynchronous and tensor-core builtins. `docs/tensor-cores.md` gives their meaning."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import attrs

from vyre_py.ir.effects import Effect
from vyre_py.ir.types import Access

FRAGMENT = 16
"""The rows and columns of a fragment, unless it is given another depth."""
FRAGMENT_LANES = 8
DEPTH_BYTES = 32
"""What one instruction takes of a row of `a`, whatever the type."""
TF32_MASK = 0xFFFFE000
"""The bits of an f32 that a tensor core reads."""
WARP = 32
WARPGROUP = 128
PANEL_BYTES = 128
"""A tile is stored as panels of this width, one after another, each swizzled."""
MAX_TENSOR_EXTENT = 1 << 30
MAX_CLUSTER = 8
"""The workgroups that every card with clusters can place together."""
MAX_TENSOR_AXES = 5
TENSOR_ALIGNMENT = 16
"""Of a tensor, and of each of its rows."""

Role = Literal[
    "row",
    "block",
    "tile",
    "factor",
    "tensor",
    "accumulator",
    "phase_barrier",
    "integer",
    "coordinate",
    "rank",
    "value",
    "fragment",
    "sums",
    "flag",
]
"""The type of an operand.

A `row` is written as an array with one axis and an index, and a `block` as one with two axes and a corner.
A `coordinate` is an unsigned integer. A `fragment` is a vector of the intrinsic's element type, and `sums`
8 lanes of `f32` or `i32`. A `factor` is a tile, or a `var` array of fragments. A `flag` is a `bool` that all
threads of the scope share; it comes last, and is true if it is left out. A `rank` is an integer that names
workgroups of the cluster, and a `value` has the element type, in any number of lanes.
"""
Need = Literal["atomic", "shared", "private", "input", "buffer"]
"""The kind of memory that an operation works on."""


class Operand(NamedTuple):
    role: Role
    access: Access | None = None
    """What is done to it, if it is memory."""
    need: Need | None = None
    can_fault: bool = True
    """Whether an index out of range follows the bounds mode. If not, it is always guarded."""

    @property
    def is_written(self) -> bool:
        return self.access in ("out", "inout")

    @property
    def open_indices(self) -> int:
        """How many of its last indices are arguments of the intrinsic, and not a choice of the array."""
        return {"row": 1, "block": 2}.get(self.role, 0)


@attrs.frozen(eq=False, repr=False)
class Intrinsic:
    """`usage` names the arguments as written. A last one that is no operand is a constant `count`."""

    name: str
    usage: str
    needs: Literal["any", "sm_80", "sm_90a"]
    operands: tuple[Operand, ...] = ()
    result: Role | None = None
    scope: Literal["subgroup", "warpgroup", "cluster"] | None = None
    """The threads that must reach it together, with the same indices."""
    has_optional_count: bool = False

    @property
    def has_optional_argument(self) -> bool:
        return self.has_optional_count or any(operand.role == "flag" for operand in self.operands)

    @property
    def gives_value(self) -> bool:
        return self.result is not None

    @property
    def effects(self) -> Effect:
        effects = Effect.COLLECTIVE if self.scope else Effect.NONE
        if any(operand.access in ("in", "inout") for operand in self.operands):
            effects |= Effect.READS
        if any(operand.is_written for operand in self.operands):
            effects |= Effect.WRITES
        return effects if self.gives_value else effects | Effect.ORDERS

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return intrinsic, (self.name,)


_COPY = (Operand("row", "out", "shared"), Operand("row", "in", "input", can_fault=False))
_READ_ROW = Operand("row", "in", "shared")
_READ_BLOCK = Operand("block", "in", "shared")
_FRAGMENT = Operand("fragment")
_CORNER = (Operand("coordinate"), Operand("coordinate"))
_READ_TILE = Operand("tile", "in")
_READ_TENSOR = Operand("tensor", "in", "input", can_fault=False)
_WRITTEN_TENSOR = Operand("tensor", "out", "buffer", can_fault=False)
_UPDATED_TENSOR = _WRITTEN_TENSOR._replace(access="inout")
_BARRIER = Operand("phase_barrier")
_RANK = Operand("rank")

_TABLE = (
    Intrinsic("async_copy", "row, index, buffer, index, count", "sm_80", _COPY),
    Intrinsic("prefetch", "buffer, index", "sm_80", (Operand("row", None, "buffer", can_fault=False),)),
    Intrinsic("grid_dependency_wait", "", "any"),
    Intrinsic("launch_dependents", "", "any"),
    Intrinsic("async_commit", "", "sm_80"),
    Intrinsic("async_wait", "groups", "sm_80"),
    Intrinsic("load_fragment_a", "array, row, col", "sm_80", (_READ_BLOCK,), "fragment", "subgroup", True),
    Intrinsic("load_fragment_b", "array, row, col", "sm_80", (_READ_BLOCK,), "fragment", "subgroup", True),
    Intrinsic(
        "store_fragment",
        "array, row, col, fragment",
        "sm_80",
        (Operand("block", "out", "shared"), _FRAGMENT),
        scope="subgroup",
    ),
    Intrinsic("mma", "a, b, c", "sm_80", (_FRAGMENT, _FRAGMENT, Operand("sums")), "sums", "subgroup"),
    Intrinsic(
        "tile_load",
        "tile, tensor, row, col, barrier",
        "sm_90a",
        (Operand("tile", "out"), _READ_TENSOR, *_CORNER, _BARRIER),
    ),
    Intrinsic("tile_store", "tensor, row, col, tile", "sm_90a", (_WRITTEN_TENSOR, *_CORNER, _READ_TILE)),
    Intrinsic("tile_add", "tensor, row, col, tile", "sm_90a", (_UPDATED_TENSOR, *_CORNER, _READ_TILE)),
    Intrinsic("tile_store_wait", "stores", "sm_90a"),
    Intrinsic("arrive", "barrier", "sm_90a", (_BARRIER,)),
    Intrinsic("wait", "barrier, phases", "sm_90a", (_BARRIER, Operand("integer"))),
    Intrinsic("async_fence", "", "sm_90a"),
    Intrinsic(
        "mma_async",
        "accumulator, a, b",
        "sm_90a",
        (Operand("accumulator", "inout"), Operand("factor", "in"), _READ_TILE, Operand("flag")),
        scope="warpgroup",
    ),
    Intrinsic("mma_wait", "products", "sm_90a", scope="warpgroup"),
    Intrinsic("warpgroup_barrier", "", "sm_90a", scope="warpgroup"),
    Intrinsic("set_registers", "registers", "sm_90a", scope="warpgroup"),
    Intrinsic("cluster_barrier", "", "sm_90a", scope="cluster"),
    Intrinsic("cluster_load", "rank, row, index, lanes", "sm_90a", (_RANK, _READ_ROW), "value"),
    Intrinsic("cluster_store", "rank, row, index, value", "sm_90a", (_RANK, _COPY[0], Operand("value"))),
    Intrinsic("cluster_arrive", "rank, barrier", "sm_90a", (_RANK, _BARRIER)),
    Intrinsic(
        "tile_multicast",
        "ranks, tile, tensor, row, col, barrier",
        "sm_90a",
        (_RANK, Operand("tile", "out"), _READ_TENSOR, *_CORNER, _BARRIER),
    ),
)
INTRINSICS = {row.name: row for row in _TABLE}
MARKERS = {
    "transposed": "an array of load_fragment_a, load_fragment_b or mma_async",
    "tf32": "a factor of mma or mma_async",
}
"""These look like calls, but only say how an argument is read. Each has the place where it may stand."""


def intrinsic(name: str) -> Intrinsic:
    return INTRINSICS[name]
