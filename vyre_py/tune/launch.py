"""Runs a plan as one kernel: the grid in waves, and in each wave the chunks in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack

from vyre_py.errors import KernelFault, ParseError
from vyre_py.gate.targets import find_target
from vyre_py.ir.config import whole_number
from vyre_py.ir.numbers import ceil_div
from vyre_py.ir.types import VALUE_TYPES
from vyre_py.ptx.entries import Entry, Extent, read_entries, up_to_first_body
from vyre_py.runtime import loading
from vyre_py.runtime.arrays.device_array import DeviceArray
from vyre_py.runtime.arrays.libraries import describe_array
from vyre_py.runtime.backends.gpu import staged
from vyre_py.runtime.compiling.choice import Choice, read_choice
from vyre_py.runtime.compiling.cubin import read_cubin
from vyre_py.runtime.devices import Device, find_device
from vyre_py.runtime.launch.backend import Backend
from vyre_py.runtime.launch.checks import Launch
from vyre_py.runtime.launch.spec import Value
from vyre_py.runtime.module import Kernel, Loaded, Module
from vyre_py.tune.chunks import GRID_ARGUMENTS, Chunk, PlanContents, scratch_argument

Arguments = dict[str, Value]


class ChunkedKernel(Loaded, Kernel):
    """A plan on a device. `close`, `with` or collection unloads it."""

    __slots__ = ("_key",)  # PyTorch 2.6 traces only the slots that the class itself lists.


def load_plan(plan: PlanContents, device: str, scratch_bytes: int) -> ChunkedKernel:
    limit = whole_number("scratch_bytes", scratch_bytes, 0)
    backend = _PlanBackend(plan, find_device(device), limit)
    return ChunkedKernel(backend, backend.specs[plan.signature.name])


def _load_chunk(plan: PlanContents, chunk: Chunk, device: Device) -> Module:
    if device.kind not in ("cuda", "sim"):  # Only these run PTX.
        config = chunk.config(plan.config)
        return loading.compile(chunk.program, config, device.name, plan.signature.subgroup_size)
    # Who chooses an assembler may be avoiding the one that made the plan's cubins.
    is_free = read_choice(None) == Choice()
    if is_free and chunk.cubin and device.gpu and device.gpu.sm == find_target(plan.sm).sm:
        read_cubin(chunk.cubin)  # The driver would read past the end of one that is cut short.
        entries = read_entries(up_to_first_body(chunk.ptx))
        return loading.load_machine_code(chunk.cubin, device, entries, chunk.ptx)
    return loading.load_ptx(chunk.ptx, device.name, name=f"<{chunk.name}>")


def wave_shape(grid: Extent, most_workgroups: int) -> Extent:
    """A box of at most so many workgroups that cuts the grid into few waves, all about as large."""
    shape = []
    for extent in grid:
        waves = ceil_div(extent, max(1, most_workgroups))
        shape.append(ceil_div(extent, waves))
        most_workgroups //= shape[-1]
    x, y, z = shape
    return x, y, z


def _waves(grid: Extent, shape: Extent) -> Iterator[tuple[Extent, Extent]]:
    """The first workgroup and the size of each wave."""
    for z, y, x in itertools.product(*(range(0, grid[axis], shape[axis]) for axis in (2, 1, 0))):
        yield (x, y, z), (min(shape[0], grid[0] - x), min(shape[1], grid[1] - y), min(shape[2], grid[2] - z))


class _PlanBackend(Backend):
    def __init__(self, plan: PlanContents, device: Device, scratch_bytes: int) -> None:
        super().__init__(device, {plan.signature.name: Entry(plan.signature.name, (), plan.signature)})
        self._plan = plan
        self._backends = [_load_chunk(plan, chunk, device)._backend for chunk in plan.chunks]
        for chunk, backend in zip(plan.chunks, self._backends, strict=True):
            signature = backend.specs[chunk.name].entry.signature if chunk.name in backend.specs else None
            if signature is None or len(signature.parameters) != len(chunk.arguments):
                raise ParseError(f"the code of {chunk.name} does not fit its plan", "tune the kernel again")
        per_thread = sum(VALUE_TYPES[type].size * count for type, count in plan.scratch.items())
        self._most_workgroups = scratch_bytes // (per_thread * plan.signature.threads) if per_thread else None

    def _run(self, launch: Launch) -> KernelFault | None:
        stream = launch.stream_on(self.device)
        shape = (
            launch.grid if self._most_workgroups is None else wave_shape(launch.grid, self._most_workgroups)
        )
        with ExitStack() as cleanup:
            if self.device.gpu:
                cleanup.enter_context(self.device.gpu.current())
                launch = cleanup.enter_context(staged(launch, self.device, stream))  # Once for all chunks.
            names = [parameter.name for parameter in self._plan.signature.parameters]
            arguments: Arguments = dict(zip(names, launch.values, strict=True))
            for type, slots in self._plan.scratch.items():
                size = slots * self._plan.signature.threads * math.prod(shape)
                scratch = DeviceArray.empty(size, type, self.device.name, stream=stream)
                buffer = describe_array(cleanup.enter_context(scratch))
                assert buffer
                arguments[scratch_argument(type)] = buffer
            return self._run_waves(launch, shape, arguments)

    def _run_waves(self, launch: Launch, shape: Extent, arguments: Arguments) -> KernelFault | None:
        for first, size in _waves(launch.grid, shape):
            for name, number in zip(GRID_ARGUMENTS, first + launch.grid, strict=True):
                arguments[name] = number.to_bytes(4, "little")
            for chunk, backend in zip(self._plan.chunks, self._backends, strict=True):
                values = tuple([arguments[name] for name in chunk.arguments])
                # Always waiting for one that can trap keeps the next from reading what was never saved.
                own = Launch(backend.specs[chunk.name], values, size, launch.block, 0, launch.stream, True)
                if (fault := backend._run_variant(own)) is not None:  # The whole launch has been checked.
                    backend.reword(fault, own.entry)
                    return self._as_in_whole(fault, chunk, first)
        return None

    def _as_in_whole(self, fault: KernelFault, chunk: Chunk, first: Extent) -> KernelFault:
        """Names the thread by its place in the whole grid, and the line in the kernel's own source."""
        if fault.thread:
            places = zip(fault.thread, first, self._plan.signature.workgroup, strict=True)
            x, y, z = (inside + workgroup * extent for inside, workgroup, extent in places)
            fault.message = fault.message.replace(str(fault.thread), str((x, y, z)), 1)
            fault.thread = x, y, z
        if origin := chunk.origins.get(fault.line or 0):
            fault.span = origin.span()
        return fault

    def _finish(self) -> KernelFault | None:
        faults = []
        for chunk, backend in zip(self._plan.chunks, self._backends, strict=True):
            try:
                backend.synchronize()
            except KernelFault as fault:
                faults.append(self._as_in_whole(fault, chunk, (0, 0, 0)))
        return faults[0] if faults else None

    def _release(self) -> None:
        for backend in self._backends:
            backend.close()
