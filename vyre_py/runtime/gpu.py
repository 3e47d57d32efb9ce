"""The CUDA device: a loaded module and its launches."""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from vyre_py.errors import KernelFault, LaunchError, VyreError
from vyre_py.ptx.entries import Entry
from vyre_py.runtime import driver, memory, shortcuts, status_record, streams, tensors
from vyre_py.runtime.arguments import Call, check_shared
from vyre_py.runtime.backend import Backend, Shortcut
from vyre_py.runtime.devices import Device
from vyre_py.runtime.gpu_records import Records
from vyre_py.runtime.launch_block import LaunchBlock, config_bytes

_PATTERNS_PER_KERNEL = 64


class _Function(NamedTuple):
    handle: Any
    static_shared_bytes: int
    max_threads: int


class GpuBackend(Backend):
    def __init__(
        self, device: Device, entries: Mapping[str, Entry], handle: Any, spans: status_record.SiteSpans | None
    ) -> None:
        super().__init__(device, entries)
        self._gpu = device.require_gpu()
        self._handle = handle
        self._functions: dict[str, _Function] = {}
        self._shortcuts: dict[shortcuts.Pattern, Shortcut | None] = {}
        self._records = Records(self._gpu, spans)
        self._loans = streams.Loans()
        self._alive = [True]
        """Emptied on closing. Shortcuts test this, since a reference to `self` would make a cycle."""
        self._unload = weakref.finalize(self, _unload, self._gpu, handle, self._records, self._loans)
        # The end of the process frees everything: only prints and faults are worth waiting for then.
        self._unload.atexit = any(status_record.has_record(entry.signature) for entry in entries.values())

    def _function(self, call: Call) -> Any:
        """The kernel's handle, once it is known that the card has room for this launch."""
        name = call.entry.name
        function = self._functions.get(name) or self._functions.setdefault(name, self._look_up(name))
        check_shared(call, function.static_shared_bytes, self.device)
        if math.prod(call.block) > function.max_threads:
            message = f"{name} can run {function.max_threads} threads a block, not {math.prod(call.block)}"
            raise LaunchError(message, "use a smaller block, or compile the kernel for this one")
        return function.handle

    def _look_up(self, name: str) -> _Function:
        attribute = driver.api().CUfunction_attribute
        with self._gpu.housekeeping():
            handle = driver.call("cuModuleGetFunction", self._handle, name.encode())
            static = driver.call("cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
            threads = driver.call(
                "cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle
            )
            signature = self.entries[name].signature
            # Set once, to the most that any launch may ask for, so that threads cannot undo each other.
            dynamic = self._gpu.max_shared_bytes - static
            if (signature is None or signature.dynamic_shared_bytes) and dynamic > 0:
                limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.call("cuFuncSetAttribute", handle, limit, dynamic)
        return _Function(handle, static, threads)

    def _run(self, call: Call) -> KernelFault | None:
        function, ordinal = self._function(call), self._gpu.ordinal
        stream = call.stream if isinstance(call.stream, int) else call.stream(ordinal)
        buffers = call.buffers
        on_host = any(buffer.host is not None for buffer in buffers)
        with self._gpu.current():
            capturing = streams.is_capturing(stream)
            if capturing and on_host:
                message = f"{call.entry.name} was given a NumPy array during a graph capture"
                raise LaunchError(message, "pass device arrays, since a graph cannot copy from and to NumPy")
            others = {buffer.stream(ordinal) for buffer in buffers if buffer.stream} - {stream}
            # A capture cannot depend on work outside it.
            others = {other for other in others if not capturing or streams.is_capturing(other)}
            for other in others:
                streams.order(other, stream)
            if on_host or (_reports_at_once(call) and not capturing):
                return self._launch_and_wait(call, function, stream)
            self._launch_only(call, function, stream)
            if not isinstance(call.stream, int):
                for other in others:  # Nobody chose the stream, so every library must see the result.
                    streams.order(stream, other)
            if not capturing and (others or any(buffer.borrowed for buffer in buffers)):
                with self._gpu.housekeeping():
                    self._loans.hold(stream, buffers)
        return None

    def _enqueue(
        self, call: Call, function: Any, stream: int, staged: Mapping[tuple[int, int], int], status: int
    ) -> None:
        values = call.encode(staged, status, partial(tensors.driver_map, self._gpu))
        block = LaunchBlock(config_bytes(call, stream), values)
        driver.call("cuLaunchKernelEx", block.config, function, block.pointers, 0)

    def _launch_only(self, call: Call, function: Any, stream: int) -> None:
        signature = call.entry.signature
        if signature and status_record.has_record(signature):
            with self._records.standing(signature) as record:
                self._enqueue(call, function, stream, {}, record.address)
        else:
            self._enqueue(call, function, stream, {}, 0)

    def _launch_and_wait(self, call: Call, function: Any, stream: int) -> KernelFault | None:
        signature, hosts = call.entry.signature, call.host_buffers()
        alignment = math.lcm(memory.ALIGNMENT, call.alignment)
        with ExitStack() as cleanup:
            staged = {}
            for place, buffer in hosts.items():
                assert buffer.host is not None
                copy = memory.Allocation(self._gpu, buffer.nbytes + alignment - memory.ALIGNMENT)
                cleanup.callback(copy.free)
                staged[place] = copy.address + -copy.address % alignment
                # An `out` buffer goes too, since what the kernel does not write keeps its content.
                memory.upload(staged[place], buffer.host, stream)
            record = None
            if signature and status_record.has_record(signature):
                record = cleanup.enter_context(self._records.private(signature))
            self._enqueue(call, function, stream, staged, record.address if record else 0)
            for place, buffer in hosts.items():
                if buffer.writable and buffer.host is not None:
                    memory.download(buffer.host, staged[place], stream)
            driver.call("cuStreamSynchronize", stream)
            return record.collect() if record else None

    def bind(self, call: Call) -> Callable[[], None]:
        general, function = super().bind(call), self._function(call)
        if any(buffer.borrowed for buffer in call.buffers):
            # DLPack made them ready for today's stream alone, and later launches may be on another.
            stream = call.stream if isinstance(call.stream, int) else call.stream(self._gpu.ordinal)
            with self._gpu.current():
                if not streams.is_capturing(stream):
                    driver.call("cuStreamSynchronize", stream)
        return shortcuts.bound(call, self._gpu, function, self._alive, general) or general

    def shortcut(self, call: Call, arguments: Sequence[Any]) -> Shortcut | None:
        pattern = shortcuts.pattern_of(call, arguments)
        if pattern is None:
            return None
        if pattern not in self._shortcuts:
            # Generating one takes a millisecond, which a kernel that runs once should not pay.
            if len(self._shortcuts) < _PATTERNS_PER_KERNEL * len(self.entries):
                self._shortcuts[pattern] = None
            return None
        if self._shortcuts[pattern] is None:
            function = self._function(call)
            self._shortcuts[pattern] = shortcuts.checked(call, pattern, self._gpu, function, self._alive)
        return self._shortcuts[pattern]

    def _finish(self) -> KernelFault | None:
        self._gpu.synchronize()
        with self._gpu.housekeeping():
            self._loans.release_finished()
        return self._records.collect_standing()

    def _release(self) -> None:
        self._alive.clear()
        self._unload()


def _reports_at_once(call: Call) -> bool:
    """Whether a launch waits for its status record. One that only prints does not, if on device arrays."""
    signature = call.entry.signature
    if signature is None or not status_record.has_record(signature) or not call.wait:
        return False
    return signature.can_trap or not call.buffers


def _unload(gpu: driver.Gpu, handle: Any, records: Records, loans: streams.Loans) -> None:
    # It fails only where all is gone anyway: after a crash, a fork, or the driver's shutdown.
    with suppress(VyreError), gpu.housekeeping():
        with suppress(VyreError):
            if fault := records.collect_standing():
                logging.getLogger("vyre_py").warning("vyre: no synchronize() saw this fault:\n%s", fault)
        loans.wait()
        # The driver lets running launches finish first. Synchronizing here would ruin a graph capture.
        driver.call("cuModuleUnload", handle)
        records.free()
