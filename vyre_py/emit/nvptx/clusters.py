"""The barriers of a cluster, and the scope that its phase barriers need."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.emit.nvptx.instructions import asm
from vyre_py.emit.nvptx.rewriter import GpuRewriter
from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.ir import typed as t
from vyre_py.ir.effects import Effect
from vyre_py.mir.nodes import Function, Value, walk
from vyre_py.mir.opcodes import OPCODES, Operands
from vyre_py.mir.passes.clusters import CLUSTER_ACCESSES
from vyre_py.mir.rewriter import Rules

_ARRIVALS = frozenset({"cluster_arrive", "tile_multicast"})
_REMOTE = frozenset({*_ARRIVALS, *CLUSTER_ACCESSES})
_TILE_OPERATIONS = frozenset({"tile_load", "tile_multicast", "tile_store", "tile_add", "mma_async"})


def reaches_others(kernel: CheckedKernel) -> bool:
    """Whether its workgroups must start together and end together, so that each one's memory is there."""
    return kernel.signature.cluster > 1 and not kernel.intrinsics.isdisjoint(_REMOTE)


def must_meet_at_end(kernel: CheckedKernel, function: Function) -> bool:
    """Not if a `cluster_barrier()` of its own follows every access to another workgroup.

    A multicast may land later than that.
    """
    if not reaches_others(kernel) or "tile_multicast" in kernel.intrinsics:
        return reaches_others(kernel)
    barriers = [k for k, step in enumerate(function.body) if step.op == "cluster_barrier"]
    return not barriers or any(step.op in _REMOTE for step in walk(function.body[barriers[-1] :]))


def plain_accesses(function: Function) -> dict[t.Storage, Effect]:
    found: dict[t.Storage, Effect] = {}
    for step in walk(function.body):
        if isinstance(step.data, Operands) and step.op not in _TILE_OPERATIONS:
            for storage, _ in step.data.places:
                found[storage] = found.get(storage, Effect.NONE) | OPCODES[step.op].effects
    return found


def needs_cluster_scope(b: GpuRewriter, function: Function) -> bool:
    """Whether an arrival at another workgroup may have to order an ordinary access with one made there.

    That costs a fence as wide as the GPU. A pipeline of tile operations alone does without.
    """
    if b.signature.cluster == 1 or b.kernel.intrinsics.isdisjoint(_ARRIVALS):
        return False
    multicast = {step.data.places[0].storage for step in walk(function.body) if step.op == "tile_multicast"}
    return not b.kernel.intrinsics.isdisjoint(CLUSTER_ACCESSES) or any(
        storage in multicast
        or (storage.type.access != "in" and storage.space == "global" and Effect.WRITES in effects)
        for storage, effects in b.plainly_accessed.items()
    )


def arrive(b: GpuRewriter, order: str = "release") -> Sequence[Value]:
    return asm(b, f"barrier.cluster.arrive.{order};")


def wait(b: GpuRewriter) -> Sequence[Value]:
    return asm(b, "barrier.cluster.wait;")


def _barrier(b: GpuRewriter, _: object) -> Sequence[Value]:
    if b.signature.cluster == 1:
        return b.emit("barrier", data="workgroup")
    arrive(b)
    return wait(b)


RULES: Rules = {"cluster_barrier": _barrier, **CLUSTER_ACCESSES}
