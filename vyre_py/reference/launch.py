"""Runs a launch: cuts the grid into batches, and repeats it under other schedules where they could matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from vyre_py.errors import KernelFault
from vyre_py.gate.descriptor import KernelDescriptor
from vyre_py.reference.batch import Batch
from vyre_py.reference.code import Code, Region
from vyre_py.reference.flatten import flatten
from vyre_py.reference.races import SHADOW_BYTES, RaceDetector, can_race
from vyre_py.reference.releases import ReleaseGraph
from vyre_py.reference.scheduler import Scheduler
from vyre_py.reference.schedules import Schedule, batches_in_order
from vyre_py.reference.threads import Geometry, Threads, Triple
from vyre_py.reference.tiles import TileCopies
from vyre_py.reference.values import Array, bits_of
from vyre_py.reference.watchdog import Watchdog

BATCH_THREADS = 1 << 15
WAITING_BATCH_THREADS = 1 << 12
"""Fewer for a kernel that may spin, since each spinning thread takes a turn in every round."""
CONTENDED_BATCH_THREADS = 1 << 8
"""Fewer still while threads queue for one lock: the race check keeps every try of every thread."""
_CONTENDED_NODES_PER_THREAD = 64
BATCH_BYTES = 128 << 20
EXTRA_SCHEDULES = 6
_SCHEDULES_WORK = 1_000_000
"""After the first extra schedule, none starts once the launch has done this much work."""

_prepared: WeakKeyDictionary[KernelDescriptor, dict[str, Code]] = WeakKeyDictionary()


def run(
    descriptor: KernelDescriptor,
    kernel_name: str,
    args: Sequence[Any],
    grid: Triple,
    *,
    checks: bool = True,
    step_limit: int | None = None,
    on_print: Callable[[str], object] | None = None,
) -> None:
    """Runs a kernel over `grid` workgroups, writing its buffers in place, or raises a `KernelFault`.

    `args` are already checked: NumPy scalars, and 1-D contiguous arrays, of the declared types.
    `checks` looks for races and reads of unwritten shared memory. `step_limit` bounds the loop iterations
    of one thread. `on_print` receives each printed line.
    """
    kernel = descriptor.kernels[kernel_name]
    geometry = Geometry(grid, kernel.signature.workgroup, descriptor.subgroup_size)
    with np.errstate(all="ignore"):
        codes = _prepared.setdefault(descriptor, {})
        if kernel_name not in codes:
            codes[kernel_name] = flatten(kernel.function, kernel)
        code = codes[kernel_name]

        pairs = list(zip(code.parameters, args, strict=True))
        buffers = {where: bits_of(np.asarray(arg)) for where, arg in pairs if isinstance(where, Region)}
        scalars = [np.array([arg]) for where, arg in pairs if isinstance(where, int)]
        launch = _Launch(code, geometry, scalars, checks, step_limit)
        seeds = range(EXTRA_SCHEDULES if checks and launch.depends_on_schedule() else 0)
        initial = _copy_written(buffers) if seeds else buffers
        work = launch.run(buffers, None, on_print)
        for seed in seeds:
            try:
                work += launch.run(_copy_written(initial), Schedule(seed), None)
            except KernelFault as fault:
                fault.fix += ". It showed only when workgroups and atomics ran in another order, as they may"
                raise
            if work > _SCHEDULES_WORK:
                break


def _copy_written(buffers: dict[Region, Array]) -> dict[Region, Array]:
    return {
        region: bits if region.storage.type.access == "in" else bits.copy()
        for region, bits in buffers.items()
    }


@attrs.frozen
class _Launch:
    code: Code
    geometry: Geometry
    scalars: list[Array]
    checks: bool
    step_limit: int | None

    def depends_on_schedule(self) -> bool:
        """Whether the order of atomics can change which accesses are made, or which are ordered."""
        code, geometry = self.code, self.geometry
        if geometry.grid == geometry.workgroup == (1, 1, 1):
            return False
        synchronises = code.acquires and code.releases
        contested = [region for region in code.regions.values() if synchronises or region.atomics_index]
        return code.atomics_steer or any(can_race(region, geometry) for region in contested)

    def run(
        self,
        buffers: dict[Region, Array],
        schedule: Schedule | None,
        on_print: Callable[[str], object] | None,
    ) -> int:
        """Returns the work that it took."""
        work = 0
        detector = RaceDetector.if_needed(self.code, self.geometry, buffers) if self.checks else None
        graph = detector.order.graph if detector and self.code.waits else None
        for workgroups in self._batches(schedule, graph):
            threads = Threads(self.geometry, workgroups)
            batch = Batch(self.code, threads, buffers, schedule, detector, on_print)
            if detector:
                detector.start_batch(threads)
            try:
                Scheduler(self.code, batch, self.scalars, Watchdog(self.code, batch, self.step_limit)).run()
                batch.unit(TileCopies).finish()
            except KernelFault as fault:
                # What follows a read of garbage is no news, unless it is the write that came too late.
                if fault.kind in ("race", "not-waited") or not (detector and detector.unwritten_read):
                    raise
            if detector and detector.unwritten_read:
                raise detector.unwritten_read
            work += batch.work
            batch.drop_units()
        return work

    def _batches(self, schedule: Schedule | None, graph: ReleaseGraph | None) -> Iterator[Array]:
        """Where spinning adds to `graph`, a batch is small unless the one before it added little."""
        total, size = prod(self.geometry.grid), self.geometry.workgroup_size
        many = self._workgroups_per_batch()
        few = max(1, min(many, CONTENDED_BATCH_THREADS // size))
        most = few if graph else many
        cut = schedule.batches if schedule else batches_in_order
        batches = cut(total, lambda: most)
        for workgroups in batches:
            nodes = graph.size if graph else 0
            yield workgroups
            if graph:
                is_contended = graph.size - nodes > _CONTENDED_NODES_PER_THREAD * len(workgroups) * size
                most = few if is_contended else min(many, 4 * most)

    def _workgroups_per_batch(self) -> int:
        size = self.geometry.workgroup_size
        needed = size * (self.code.live_bytes + 1)
        for storage, region in self.code.regions.items():
            if storage.space == "private":
                needed += size * storage.type.size
            elif storage.space == "shared":
                needed += storage.type.size + region.size * SHADOW_BYTES * self.checks
        threads = WAITING_BATCH_THREADS if self.code.waits else BATCH_THREADS
        return max(1, min(threads // size, BATCH_BYTES // needed))
