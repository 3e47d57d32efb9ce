"""A stand-in for `cuda.bindings.driver`, whose GPU is the simulator.

It is as strict as the driver's documentation allows: work on a stream runs only when something waits for it,
calls need the right context, and a call that is unsafe during a graph capture ruins the capture.
"""

import ctypes
import itertools
import os
import re
import struct
import threading
from collections import deque
from contextlib import contextmanager, suppress
from functools import cache, partial

import numpy as np
from cuda.bindings import driver as real
from cuda.bindings import nvjitlink

from vyre_py import simulator
from vyre_py.errors import KernelFault, LaunchError

UNSAFE_IN_CAPTURE = {"cuMemAlloc", "cuMemFree", "cuModuleLoadData", "cuModuleUnload", "cuEventQuery"}
NEED_NO_CONTEXT = re.compile(r"cu(Init|Device|Driver|Get|Ctx(Push|GetCurrent)|Thread|Pointer)")
STATIC_SHARED = re.compile(r"^\s*\.shared .*\[(\d+)\]", re.MULTILINE)
_accepted_by_bindings = set()


class Refusal(Exception):
    """Carries the name of a CUresult, without its prefix."""


@cache
def has_real_driver():
    try:
        real.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


def check_against_bindings(name, arguments):
    """The bindings convert the arguments, and raise TypeError, before they find that there is no driver."""
    shape = name, *map(type, arguments)
    if shape not in _accepted_by_bindings and not has_real_driver():
        with suppress(RuntimeError):
            getattr(real, name)(*arguments)
        _accepted_by_bindings.add(shape)


@cache
def machine_code(image, architecture):
    """A real cubin, or None and the assembler's log."""
    handle = nvjitlink.create(1, [f"-arch={architecture}"])
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, image, len(image), "ptx")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        return bytes(cubin), b""
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(handle) + 1)
        nvjitlink.get_error_log(handle, log)
        return None, bytes(log)
    finally:
        nvjitlink.destroy(handle)


class Stream:
    def __init__(self):
        self.queue = deque()
        self.graph = None

    def put(self, work):
        (self.queue if self.graph is None else self.graph).append(work)

    def drain(self, until=lambda: False):
        while self.queue and not until():
            self.queue.popleft()()


class Event:
    stream, done = None, True

    def finish(self):
        self.done = True

    def wait(self):
        if self.stream:
            self.stream.drain(lambda: self.done)


class ThreadState(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class StandIn:
    """`calls` lists what was called. `fail(name, error, times)` makes the next calls of a function fail."""

    def __init__(self):
        self.sm, self.version, self.newest_ptx, self.count = 90, 13050, (9, 9), 2
        self.max_shared = 227 * 1024
        self.calls, self.launches, self.callbacks, self.ptx_of_cubin = [], [], [], {}
        self.allocations, self.modules, self.functions, self.events, self.links = {}, {}, {}, {}, {}
        self.streams = {0: Stream()}
        self.memory = simulator.Memory()
        self.thread = ThreadState()
        self.capture_ruined = False
        self._process = os.getpid()
        self._crash = None
        self._failures = {}
        self._handles = itertools.count(0x10000, 16)
        self._lock = threading.RLock()

    def fail(self, name, error, times=1):
        self._failures[name] = [error] * times

    def __getattr__(self, name):
        if name.startswith(("CU", "cuuint")):
            return getattr(real, name)
        if name.startswith("cu"):
            return partial(self._call, name, getattr(self, f"_{name}"))
        raise AttributeError(name)

    def _call(self, name, function, *arguments):
        check_against_bindings(name, arguments)
        with self._lock:
            self.calls.append(name)
            try:
                if os.getpid() != self._process:
                    raise Refusal("NOT_INITIALIZED")
                if self._failures.get(name):
                    raise Refusal(self._failures[name].pop())
                if not NEED_NO_CONTEXT.match(name):
                    self._check_context(name)
                value = function(*arguments)
            except Refusal as refusal:
                values = re.split(r"-------\s+CUresult|See Also", getattr(real, name).__doc__)[1]
                return getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * values.count(" : ")
        values = () if value is None else value if isinstance(value, tuple) else (value,)
        return real.CUresult.CUDA_SUCCESS, *values

    def _check_context(self, name):
        if not self.thread.contexts:
            raise Refusal("INVALID_CONTEXT")
        if self._crash and name != "cuCtxPopCurrent":
            raise Refusal(self._crash)
        strict = self.thread.capture_mode != real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        unsafe = name == "cuCtxSynchronize" or (strict and name in UNSAFE_IN_CAPTURE)
        if unsafe and any(stream.graph is not None for stream in self.streams.values()):
            self._ruin_capture("STREAM_CAPTURE_UNSUPPORTED")

    def _ruin_capture(self, error):
        self.capture_ruined = True
        raise Refusal(error)

    # What tests use in place of another library.

    def new_stream(self):
        handle = next(self._handles)
        self.streams[handle] = Stream()
        return handle

    def allocate(self, size, ordinal=0):
        room = np.full(size + 256, 0xA5, np.uint8)
        data = room[-room.ctypes.data % 256 :][:size]
        address = self.memory.map(data, True)
        self.allocations[address] = data, ordinal
        return address

    def bytes_at(self, address, size):
        for start, (data, _) in list(self.allocations.items()):
            if start <= int(address) and int(address) + size <= start + data.size:
                return data[int(address) - start :][:size]
        raise Refusal("INVALID_VALUE")

    def drain(self):
        for stream in list(self.streams.values()):
            stream.drain()

    @contextmanager
    def capture(self, handle):
        """Yields a function that replays what was put on the stream meanwhile."""
        stream = self.streams[handle]
        stream.graph = graph = []
        yield lambda: stream.queue.extend(graph)
        stream.graph = None
        assert not self.capture_ruined

    # Devices and contexts.

    def _cuInit(self, flags):
        assert flags == 0

    def _cuGetErrorString(self, result):
        return result.name.removeprefix("CUDA_ERROR_").lower().replace("_", " ").encode()

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return self.count

    def _cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def _cuDeviceGetName(self, size, device):
        return b"Stand-in GPU\0".ljust(size)

    def _cuDeviceTotalMem(self, device):
        return 80 << 30

    def _cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.sm // 10,
            "COMPUTE_CAPABILITY_MINOR": self.sm % 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.max_shared,
            "MEMORY_POOLS_SUPPORTED": 1,
            "MULTIPROCESSOR_COUNT": 4,
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(0x100 + int(device))

    def _cuCtxPushCurrent(self, context):
        self.thread.contexts.append(int(context))

    def _cuCtxPopCurrent(self):
        return real.CUcontext(self.thread.contexts.pop())

    def _cuCtxGetCurrent(self):
        return real.CUcontext(self.thread.contexts[-1] if self.thread.contexts else 0)

    def _cuCtxGetDevice(self):
        return real.CUdevice(self.thread.contexts[-1] - 0x100)

    def _cuCtxSynchronize(self):
        self.drain()
        self._check_context("")

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.thread.capture_mode = self.thread.capture_mode, mode
        return before

    # Streams and events.

    def _stream(self, handle):
        if int(handle) not in self.streams:
            raise Refusal("INVALID_HANDLE")
        return self.streams[int(handle)]

    def _cuStreamCreate(self, flags):
        return real.CUstream(self.new_stream())

    def _cuStreamSynchronize(self, handle):
        if self._stream(handle).graph is not None:
            self._ruin_capture("STREAM_CAPTURE_UNSUPPORTED")
        self._stream(handle).drain()
        self._check_context("")

    def _cuStreamIsCapturing(self, handle):
        return real.CUstreamCaptureStatus(int(self._stream(handle).graph is not None))

    def _cuStreamWaitEvent(self, handle, event, flags):
        stream, event = self._stream(handle), self.events[int(event)]
        if stream.graph is not None and event.stream.graph is None:
            self._ruin_capture("STREAM_CAPTURE_ISOLATION")
        stream.put(event.wait)

    def _cuEventCreate(self, flags):
        handle = next(self._handles)
        self.events[handle] = Event()
        return real.CUevent(handle)

    def _cuEventRecord(self, event, handle):
        event = self.events[int(event)]
        event.stream, event.done = self._stream(handle), False
        event.stream.put(event.finish)

    def _cuEventQuery(self, event):
        if not self.events[int(event)].done:
            raise Refusal("NOT_READY")

    def _cuEventSynchronize(self, event):
        self.events[int(event)].wait()

    def _cuEventElapsedTime(self, start, end):
        self._cuEventQuery(start)
        self._cuEventQuery(end)
        return 0.25

    def _cuEventDestroy(self, event):
        del self.events[int(event)]

    # Memory.

    def _cuMemAlloc(self, size):
        if not 0 < size < 2**32:
            raise Refusal("OUT_OF_MEMORY" if size else "INVALID_VALUE")
        return real.CUdeviceptr(self.allocate(size, int(self._cuCtxGetDevice())))

    def _cuMemPoolCreate(self, properties):
        assert (int(properties.allocType), int(properties.location.type)) == (1, 1)
        assert properties.location.id == int(self._cuCtxGetDevice())
        return real.CUmemoryPool(next(self._handles))

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        assert isinstance(value, real.cuuint64_t)

    def _cuMemAllocFromPoolAsync(self, size, pool, handle):
        return self._cuMemAlloc(size)

    def _release(self, address):
        del self.allocations[int(address)]
        self.memory.regions = [region for region in self.memory.regions if region.start != int(address)]

    def _cuMemFree(self, address):
        self.drain()
        self._release(address)

    def _cuMemFreeAsync(self, address, handle):
        self._stream(handle).put(partial(self._release, address))

    def _cuPointerGetAttribute(self, attribute, address):
        for start, (data, ordinal) in self.allocations.items():
            if start <= address < start + data.size:
                return ordinal
        raise Refusal("INVALID_VALUE")

    def _cuMemsetD8Async(self, address, value, size, handle):
        self._stream(handle).put(partial(self.bytes_at(address, size).fill, value))

    def _cuMemcpyHtoDAsync(self, address, host, size, handle):
        data = np.frombuffer(ctypes.string_at(host, size), np.uint8)
        self._stream(handle).put(partial(np.copyto, self.bytes_at(address, size), data))

    def _cuMemcpyDtoDAsync(self, target, source, size, handle):
        self._stream(handle).put(partial(np.copyto, self.bytes_at(target, size), self.bytes_at(source, size)))

    def _cuMemcpyDtoHAsync(self, host, address, size, handle):
        self._cuStreamSynchronize(handle)  # A copy to pageable memory returns only once it is done.
        ctypes.memmove(host, self.bytes_at(address, size).ctypes.data, size)

    def _cuTensorMapEncodeTiled(self, type, rank, address, extents, strides, box, steps, *modes):
        interleave, swizzle, _, fill = (mode.name.rpartition("_")[2] for mode in modes)
        extents, strides, box, steps = ([int(n) for n in axes] for axes in (extents, strides, box, steps))
        assert (interleave, fill, steps, len(extents)) == ("NONE", "NONE", [1] * rank, rank)
        size = int(re.search(r"\d+$", type.name)[0]) // 8
        span = 0 if swizzle == "NONE" else int(swizzle[:-1])
        try:
            encoded = simulator.encode_tensor_map(address, size, extents, strides, box, swizzle=span)
        except LaunchError:
            raise Refusal("INVALID_VALUE") from None
        made = real.CUtensorMap()
        ctypes.memmove(made.getPtr(), encoded, len(encoded))
        return made

    # Modules and launches.

    def _jit(self, image, names=(), values=()):
        options = {name.name: value for name, value in zip(names, values, strict=True)}
        assert image.endswith(b"\0")
        if tuple(map(int, re.search(rb"\.version (\d+)\.(\d+)", image).groups())) > self.newest_ptx:
            raise Refusal("UNSUPPORTED_PTX_VERSION")
        self.jit_target = options.get("CU_JIT_TARGET")
        cubin, log = machine_code(image, "sm_90a" if self.sm == 90 else f"sm_{min(self.sm, 121)}")
        if cubin is None:
            size = min(len(log), options.get("CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES", 0))
            options.get("CU_JIT_ERROR_LOG_BUFFER", bytearray())[:size] = log[:size]
            raise Refusal("INVALID_PTX")
        self.ptx_of_cubin[cubin] = image[:-1].decode()
        return cubin

    def _cuLinkCreate(self, count, names, values):
        assert count == len(names)
        handle = next(self._handles)
        self.links[handle] = {"options": (names, values)}
        return real.CUlinkState(handle)

    def _cuLinkAddData(self, state, kind, image, size, name, count, names, values):
        link = self.links[int(state)]
        link["cubin"] = np.frombuffer(bytearray(self._jit(image[:size], *link["options"])), np.uint8)

    def _cuLinkComplete(self, state):
        cubin = self.links[int(state)]["cubin"]
        return cubin.ctypes.data, cubin.size

    def _cuLinkDestroy(self, state):
        self.links.pop(int(state)).get("cubin", np.zeros(1)).fill(0)

    def _cuModuleLoadDataEx(self, image, count, names, values):
        assert count == len(names)
        cubin = image if image.startswith(b"\x7fELF") else self._jit(image, names, values)
        if cubin not in self.ptx_of_cubin:
            raise Refusal("INVALID_IMAGE")
        handle, ptx = next(self._handles), self.ptx_of_cubin[cubin]
        self.modules[handle] = simulator.parse_ptx(ptx, "<ptx>", card=self.sm), ptx, self.thread.contexts[-1]
        return real.CUmodule(handle)

    def _cuModuleLoadData(self, image):
        return self._cuModuleLoadDataEx(image, 0, [], [])

    def _cuModuleUnload(self, module):
        self.drain()
        del self.modules[int(module)]

    def _cuModuleGetFunction(self, module, name):
        parsed, ptx, _ = self.modules[int(module)]
        if name.decode() not in parsed.entries:
            raise Refusal("NOT_FOUND")
        handle, static = next(self._handles), sum(map(int, STATIC_SHARED.findall(ptx)))
        self.functions[handle] = {
            "module": int(module),
            "name": name.decode(),
            "SHARED_SIZE_BYTES": static,
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": 48 * 1024 - static,
            "MAX_THREADS_PER_BLOCK": 1024,
        }
        return real.CUfunction(handle)

    def _cuFuncGetAttribute(self, attribute, function):
        return self.functions[int(function)][attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")]

    def _cuFuncSetAttribute(self, function, attribute, value):
        function = self.functions[int(function)]
        if value + function["SHARED_SIZE_BYTES"] > self.max_shared:
            raise Refusal("INVALID_VALUE")
        function[attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return 128 // threads

    def _cuGetProcAddress(self, symbol, version, flags):
        assert symbol == b"cuLaunchKernelEx"

        def launch(config, function, pointers, extra):
            arguments = real.CUlaunchConfig(_ptr=config), real.CUfunction(function), pointers, extra or 0
            return int(self.cuLaunchKernelEx(*arguments)[0])

        self.callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(launch))
        return ctypes.cast(self.callbacks[-1], ctypes.c_void_p).value, real.CUdriverProcAddressQueryResult(0)

    def _cuLaunchKernelEx(self, config, function, pointers, extra):
        # The bindings list only the attributes that were set through them.
        first, stride = ctypes.c_void_p.from_address(config.getPtr() + 40).value, 72
        listed = [real.CUlaunchAttribute(_ptr=first + stride * k) for k in range(config.numAttrs)]
        given = {each.id.name.removeprefix("CU_LAUNCH_ATTRIBUTE_"): each.value for each in listed}
        cooperative, cluster = "COOPERATIVE" in given and given.pop("COOPERATIVE").cooperative == 1, None
        if "CLUSTER_DIMENSION" in given:
            size = given.pop("CLUSTER_DIMENSION").clusterDim
            cluster = size.x, size.y, size.z
        given.pop("PROGRAMMATIC_STREAM_SERIALIZATION", None)  # An early start changes no result.
        assert (given, extra) == ({}, 0)
        gx, gy, gz = config.gridDimX, config.gridDimY, config.gridDimZ
        bx, by, bz = config.blockDimX, config.blockDimY, config.blockDimZ
        shared, handle = config.sharedMemBytes, config.hStream
        function = self.functions[int(function)]
        parsed, _, context = self.modules[function["module"]]
        if context != self.thread.contexts[-1]:
            raise Refusal("INVALID_HANDLE")
        if 0 in (gx, gy, gz) or shared > function["MAX_DYNAMIC_SHARED_SIZE_BYTES"]:
            raise Refusal("INVALID_VALUE")
        sizes = [parameter.size for parameter in parsed.entries[function["name"]].parameters]
        addresses = struct.unpack(f"{len(sizes)}P", ctypes.string_at(pointers, 8 * len(sizes)))
        values = list(map(ctypes.string_at, addresses, sizes))
        self.launches.append(((gx, gy, gz), (bx, by, bz), shared, int(handle), values))

        def run():
            try:
                launch = parsed, function["name"], (gx, gy, gz), (bx, by, bz), values, self.memory
                simulator.launch(*launch, shared_bytes=shared, cluster=cluster, cooperative=cooperative)
            except KernelFault:
                self._crash = "ILLEGAL_ADDRESS"

        self._stream(handle).put(run)
