"""Runs a plan as one kernel: the grid in waves, and in each wave the chunks in turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack

from vyre_py.errors import KernelFault, LaunchError, ParseError
from vyre_py.gate.targets import as_integer, find_target
from vyre_py.ir.config import bad_option
from vyre_py.ir.types import VALUE_TYPES
from vyre_py.ptx.entries import Entry, Extent, read_entries, up_to_first_body
from vyre_py.runtime import driver, loading, memory, streams
from vyre_py.runtime.arguments import Call
from vyre_py.runtime.backend import Backend
from vyre_py.runtime.buffers import Buffer, describe
from vyre_py.runtime.cubin import read_cubin
from vyre_py.runtime.device_array import DeviceArray
from vyre_py.runtime.devices import Device, find_device
from vyre_py.runtime.module import Kernel, Loaded, Module
from vyre_py.tune.chunks import GRID_ARGUMENTS, Chunk, PlanContents, scratch_argument

Arguments = dict[str, bytes | Buffer]


class ChunkedKernel(Loaded, Kernel):
    """A plan on a device. `close`, `with` or collection unloads it."""

    __slots__ = ()


def load_plan(plan: PlanContents, device: str, scratch_bytes: int) -> ChunkedKernel:
    limit = as_integer(scratch_bytes)
    if limit is None or limit < 0:
        raise bad_option("scratch_bytes is not a whole number from 0 up", "give a number of bytes")
    backend = _PlanBackend(plan, find_device(device), limit)
    return ChunkedKernel(backend, backend.entries[plan.signature.name])


def _load_chunk(plan: PlanContents, chunk: Chunk, device: Device) -> Module:
    if device.kind == "reference":
        config = chunk.config(plan.config)
        return loading.compile(chunk.program, config, device.name, plan.signature.subgroup_size)
    if chunk.cubin and device.gpu and device.gpu.sm == find_target(plan.sm).sm:
        read_cubin(chunk.cubin)  # The driver would read past the end of one that is cut short.
        entries = read_entries(up_to_first_body(chunk.ptx))
        return loading.load_machine_code(chunk.cubin, device, entries, chunk.ptx)
    return loading.load_ptx(chunk.ptx, device.name, name=f"<{chunk.name}>")


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def wave_shape(grid: Extent, most_workgroups: int) -> Extent:
    """A box of at most so many workgroups that cuts the grid into few waves, all about as large."""
    shape = []
    for extent in grid:
        waves = _ceil_div(extent, max(1, most_workgroups))
        shape.append(_ceil_div(extent, waves))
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
        self._threads = math.prod(plan.signature.workgroup)
        self._backends = [_load_chunk(plan, chunk, device)._backend for chunk in plan.chunks]
        for chunk, backend in zip(plan.chunks, self._backends, strict=True):
            signature = backend.entries[chunk.name].signature if chunk.name in backend.entries else None
            if signature is None or len(signature.parameters) != len(chunk.arguments):
                raise ParseError(f"the code of {chunk.name} does not fit its plan", "tune the kernel again")
        each = self._threads * sum(VALUE_TYPES[type].size * count for type, count in plan.scratch.items())
        self._most_workgroups = scratch_bytes // each if each else None

    def _run(self, call: Call) -> KernelFault | None:
        gpu = self.device.require_gpu() if self.device.kind == "cuda" else None
        stream = call.stream if isinstance(call.stream, int) else call.stream(gpu.ordinal) if gpu else 0
        arguments: Arguments = {
            parameter.name: value
            for parameter, value in zip(self._plan.signature.parameters, call.values, strict=True)
        }
        shape = call.grid if self._most_workgroups is None else wave_shape(call.grid, self._most_workgroups)
        with ExitStack() as cleanup:
            staged = {}
            if gpu:
                cleanup.enter_context(gpu.current())
                staged = self._upload(call, stream, cleanup)
            for name, value in arguments.items():
                if isinstance(value, Buffer) and (copy := staged.get((value.address, value.nbytes))):
                    arguments[name] = value._replace(address=copy.address, host=None, owner=copy)
            for type, slots in self._plan.scratch.items():
                size = slots * self._threads * math.prod(shape)
                scratch = cleanup.enter_context(
                    DeviceArray.empty(size, type, self.device.name, stream=stream)
                )
                buffer = describe(scratch, "scratch memory", self.device, stream)
                assert buffer
                arguments[scratch_argument(type)] = buffer
            fault = self._run_waves(call, shape, arguments)
            if staged:
                _download(call, staged, stream)
            return fault

    def _upload(self, call: Call, stream: int, cleanup: ExitStack) -> dict[tuple[int, int], DeviceArray]:
        """Copies the host's arrays to the GPU once for all chunks."""
        hosts, staged = call.host_buffers(), {}
        if hosts and streams.is_capturing(stream):
            message = f"{call.entry.name} was given a NumPy array during a graph capture"
            raise LaunchError(message, "pass device arrays, since a graph cannot copy from and to NumPy")
        for place, buffer in hosts.items():
            assert buffer.host is not None
            copy = DeviceArray.empty(buffer.nbytes, "u8", self.device.name, stream=stream)
            staged[place] = cleanup.enter_context(copy)
            memory.upload(copy.address, buffer.host, stream)
        return staged

    def _run_waves(self, call: Call, shape: Extent, arguments: Arguments) -> KernelFault | None:
        for first, size in _waves(call.grid, shape):
            for name, number in zip(GRID_ARGUMENTS, first + call.grid, strict=True):
                arguments[name] = number.to_bytes(4, "little")
            for chunk, backend in zip(self._plan.chunks, self._backends, strict=True):
                values = tuple([arguments[name] for name in chunk.arguments])
                try:
                    # Always waiting for one that can trap keeps the next from reading what was never saved.
                    backend.launch(
                        Call(backend.entries[chunk.name], values, size, call.block, 0, call.stream, True)
                    )
                except KernelFault as fault:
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


def _download(call: Call, staged: Mapping[tuple[int, int], DeviceArray], stream: int) -> None:
    for place, buffer in call.host_buffers().items():
        if buffer.writable and buffer.host is not None:
            memory.download(buffer.host, staged[place].address, stream)
    driver.call("cuStreamSynchronize", stream)
