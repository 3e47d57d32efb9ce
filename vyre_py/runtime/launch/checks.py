"""Checks a launch before anything runs, in the same way for every device."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from vyre_py.errors import LaunchError, nearest
from vyre_py.gate.targets import MAX_WORKGROUP_EXTENTS, MAX_WORKGROUP_THREADS
from vyre_py.ir.foreign_names import about_other_fp8
from vyre_py.ir.signature import Parameter, Signature
from vyre_py.ir.structs import StructType
from vyre_py.ir.widening import Widening
from vyre_py.ptx.entries import TENSOR_MAP_BYTES, Entry, Extent, RawParameter
from vyre_py.runtime.arrays.description import (
    ABSENT,
    HOST,
    ArrayInfo,
    Place,
    StreamSource,
    WriteMark,
    numpy_name,
)
from vyre_py.runtime.arrays.libraries import NUMPY, describe_array, stream_of, stream_source
from vyre_py.runtime.cuda import streams
from vyre_py.runtime.cuda.tensor_maps import MapLayout
from vyre_py.runtime.devices import Device
from vyre_py.runtime.launch import structs
from vyre_py.runtime.launch.host_blocks import HostBlock, joined
from vyre_py.runtime.launch.scalars import declared_scalar, raw_scalar, shown
from vyre_py.runtime.launch.spec import LaunchSpec, MapEncoder, Value, Variant
from vyre_py.runtime.launch.tensor_map import TensorMap

_MAX_CLUSTER = 16


class Options(NamedTuple):
    """The keywords of a launch, as they were given."""

    grid: object
    block: object
    shared: object
    stream: object
    wait: bool
    cluster: object = None
    cooperative: object = False


class Launch(NamedTuple):
    """A launch that passed every check."""

    spec: LaunchSpec
    values: tuple[Value, ...]
    """In declared order. An array is `writable` only if the kernel may write it."""
    grid: Extent
    block: Extent
    shared: int
    stream: int | StreamSource
    """The stream that was asked for, or else what gives the default one at each launch."""
    wait: bool
    cluster: Extent | None = None
    asks_cooperative: bool = False
    maps: tuple[tuple[int, TensorMap], ...] = ()
    """The arguments that are tensor maps, with their positions. Each one's value is its array."""

    @property
    def entry(self) -> Entry:
        return self.spec.entry

    @property
    def is_cooperative(self) -> bool:
        return self.spec.signature.cooperative if self.spec.signature else self.asks_cooperative

    @property
    def is_dependent(self) -> bool:
        return self.spec.signature is not None and self.spec.signature.dependent

    @property
    def buffers(self) -> list[ArrayInfo]:
        return [value for value in self.values if isinstance(value, ArrayInfo)]

    @property
    def variant(self) -> Variant:
        return self.spec.variant_of(self.values, self.grid)

    def widened(self, spec: LaunchSpec, widening: Widening) -> Launch:
        """The launch of a wide variant that does the same."""
        x, y, z = self.grid
        values = (*self.values, x.to_bytes(8, "little"))
        return self._replace(spec=spec, values=values, grid=(-(-x // widening.factor), y, z))

    def stream_on(self, device: Device) -> int:
        if isinstance(self.stream, int):
            return self.stream
        return self.stream(device.gpu.ordinal) if device.gpu else streams.DEFAULT

    def pack(self, status: int, tensor_map: MapEncoder) -> list[bytes]:
        """The bytes of each parameter."""
        return self.spec.pack(self.values, status, tensor_map)

    def with_maps(
        self, encode: Callable[[MapLayout], bytes], place: Callable[[TensorMap, bytes], int]
    ) -> Launch:
        """With the bytes of each tensor map, or for a pointer the address at which `place` puts them."""
        values: list[Any] = list(self.values)
        for k, tensor_map in self.maps:
            values[k] = encode(tensor_map._layout(values[k]))
            if self.entry.parameters[k].size != TENSOR_MAP_BYTES:
                values[k] = place(tensor_map, values[k]).to_bytes(8, "little")
        return self._replace(values=tuple(values), maps=())

    def counted_writes(self) -> dict[WriteMark, list[int]]:
        """The positions of the written arrays, for each library that keeps count of writes."""
        positions: dict[WriteMark, list[int]] = {}
        for k, value in enumerate(self.values):
            if isinstance(value, ArrayInfo) and value.library.mark_written and k in self.spec.written:
                positions.setdefault(value.library.mark_written, []).append(k)
        return positions

    def write_marks(self) -> list[tuple[WriteMark, list[Any]]]:
        """The calls that tell those libraries of this launch."""
        values: Sequence[Any] = self.values
        return [(mark, [values[k].value for k in ks]) for mark, ks in self.counted_writes().items()]

    def pinned(self) -> Launch:
        """The same launch, holding its arrays' present memory, for use after the caller has gone on."""
        values = [
            value.library.pinned(value) if isinstance(value, ArrayInfo) else value for value in self.values
        ]
        return self._replace(values=tuple(values))

    def host_buffers(self) -> dict[Place, ArrayInfo]:
        """Each piece of host memory once."""
        on_host = [array for array in self.buffers if array.device == HOST]
        return {array.span: array for array in sorted(on_host, key=lambda array: array.writable)}

    def host_blocks(self, others: Sequence[ArrayInfo] = ()) -> list[HostBlock]:
        """The arrays of another compiler's kernel may overlap each other, and `others` that it can reach."""
        if self.spec.signature:
            return list(map(HostBlock.of, self.host_buffers().values()))
        return joined([*(array for array in self.buffers if array.device == HOST), *others])

    def relocated(self, addresses: Mapping[Place, int], device: str) -> Launch:
        """The same launch on copies of the host buffers, at these addresses of a device."""
        values = [
            value._replace(address=addresses[value.span] + value.address - value.span[0], device=device)
            if isinstance(value, ArrayInfo) and value.device == HOST
            else value
            for value in self.values
        ]
        return self._replace(values=tuple(values))


def check_launch(spec: LaunchSpec, device: Device, given: Sequence[Any], options: Options) -> Launch:
    """`given` has one argument for each parameter, as `in_order` makes sure."""
    arrays = [value._array if isinstance(value, TensorMap) else value for value in given]
    handle = stream_of(arrays, device, options.stream)
    stream = handle if options.stream is not None else stream_source(arrays) or _default_stream
    values = tuple(
        _declared(parameter, value, spec.label(k), device, handle)
        if isinstance(parameter, Parameter)
        else _raw(parameter, value, spec.label(k), device, handle)
        for k, (parameter, value) in enumerate(zip(spec.parameters, given, strict=True))
    )
    grid = spec.check(values, None if options.grid is None else _extent("grid", options.grid))
    if spec.signature:
        return Launch(
            spec, values, grid, *_declared_block(spec.signature, options), stream, bool(options.wait)
        )
    block, shared = _raw_block(spec.entry, options.block), _byte_count(options.shared)
    return Launch(
        spec,
        values,
        grid,
        block,
        shared,
        stream,
        bool(options.wait),
        cluster=_cluster(spec.entry, device, grid, options.cluster),
        asks_cooperative=bool(options.cooperative),
        maps=tuple((k, value) for k, value in enumerate(given) if isinstance(value, TensorMap)),
    )


def _default_stream(_ordinal: int) -> int:
    return streams.DEFAULT


def in_order(spec: LaunchSpec, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    kernel, names = spec.entry.name, [parameter.name for parameter in spec.parameters]
    for name in named:
        if name not in names:
            near = nearest(name, [*names, *Options._fields[: 5 if spec.signature else None]])
            fix = f"did you mean `{near}`?" if near else f"call it as {spec}"
            if name == "device":
                fix = "choose the device when you compile or load: vy.compile(program, device=...)"
            raise LaunchError(f"{kernel} has no parameter `{name}`", fix)
        if names.index(name) < len(positional):
            raise LaunchError(f"argument `{name}` of {kernel} is given twice", "give it once")
    if (count := len(positional) + len(named)) != len(names):
        left_out = [name for name in names[len(positional) :] if name not in named]
        missing = [f"`{name}`" for name in left_out if names.index(name) not in spec.optional]
        if left_out and not missing:
            return (*positional, *map(named.get, names[len(positional) :]))
        message = f"{kernel} takes {len(names)} argument{'s' * (len(names) != 1)}, and was given {count}"
        message += f": nothing for {', '.join(missing)}" if missing else ""
        raise LaunchError(message, f"call it as {spec}")
    return (*positional, *(named[name] for name in names[len(positional) :]))


def as_buffer(value: Any, label: str, device: Device, stream: int) -> ArrayInfo | None:
    """`value` as an array that the device can reach, or None if it is no array."""
    array = describe_array(value, label, stream)
    if array is None:
        return None
    if array.device not in (device.name if device.gpu else HOST, None) and array.library is not NUMPY:
        place = "the CPU" if array.device == HOST else str(array.device)
        fix = f"move it to {device.name}, or pass a NumPy array" if device.gpu else "pass a NumPy array"
        fix += f', or compile with device="{place}"' if place.startswith("cuda") else ""
        raise LaunchError(f"{label} is on {place}, and the kernel is on {device.name}", fix)
    if array.size and not array.address:
        raise LaunchError(f"{label} has no memory behind it", "pass an array that holds data")
    return array if array.device or device.gpu else array._replace(device=HOST)


def _check_contiguous(array: ArrayInfo, label: str, other_fix: str) -> None:
    if array.strides is not None:
        fix = f"pass a C-contiguous copy, {array.library.contiguous_copy}, and copy a result back from it"
        raise LaunchError(f"{label} is a strided or transposed view", fix + other_fix)


def _declared(parameter: Parameter, value: Any, label: str, device: Device, stream: int) -> Value:
    if parameter.access is None:
        return declared_scalar(parameter, value, label)
    expected = numpy_name(parameter.type)
    if value is None and parameter.optional:
        place, shape = None if device.gpu else HOST, (0,) * max(len(parameter.shape), 1)
        return ArrayInfo(None, ABSENT, place, 0, shape, None, 0, expected, parameter.type.size, False)
    array = as_buffer(value, label, device, stream)
    if array is None:
        message = f"{label} is a buffer of {parameter.type}, and was given {shown(value)}"
        fix = f"pass a NumPy array or a device array of {expected}"
        raise LaunchError(message, fix + "; or declare the buffer optional" * (value is None))
    if not parameter.shape:
        declare = "; or give the parameter axes, since an N-d array takes any strides"
        _check_contiguous(array, label, "" if parameter.tensor else declare)
    if isinstance(parameter.type, StructType):
        structs.check_layout(parameter.type, array, label)
    elif array.dtype != expected:
        message = f"{label} is a buffer of {parameter.type}, and was given an array of {array.dtype}"
        message += about_other_fp8(array.dtype)
        raise LaunchError(message, f"pass an array of {expected}; nothing is converted implicitly")
    if parameter.is_written and not array.writable:
        fix = "pass a writable array, such as a copy; JAX arrays can only be inputs"
        raise LaunchError(f"{label} is `{parameter.access}`, and was given a read-only array", fix)
    return array if parameter.is_written else array._replace(writable=False)


def _raw(parameter: RawParameter, value: Any, label: str, device: Device, stream: int) -> Value:
    if isinstance(value, TensorMap):
        if parameter.size not in (8, TENSOR_MAP_BYTES):
            fix = "declare it `const __grid_constant__ CUtensorMap`, or as a pointer to one"
            raise LaunchError(f"{label} takes {parameter.size} bytes, and was given a tensor map", fix)
        _require_hopper(device, f"{label} is a tensor map")
        return cast(ArrayInfo, as_buffer(value._array, label, device, stream))
    if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.names and parameter.type is None:
        value = value[()]
    array = as_buffer(value, label, device, stream)
    if array is None or parameter.size != 8 or parameter.type == "f64":
        return raw_scalar(parameter, value, label)
    return array


def _extent(what: str, given: Any) -> Extent:
    items = list(given) if isinstance(given, (tuple, list)) or getattr(given, "ndim", 0) == 1 else [given]
    with suppress(TypeError):
        numbers = [operator.index(item) for item in items if not isinstance(item, bool)]
        if 1 <= len(numbers) == len(items) <= 3 and min(numbers) >= 0:
            x, y, z = (*numbers, 1, 1)[:3]
            return x, y, z
    fix = f"give one to three whole numbers from 0 up, as in {what}=4 or {what}=(4, 2)"
    if any(isinstance(item, float) for item in items):
        fix += "; (n + 255) // 256 divides and rounds up"
    raise LaunchError(f"{what} is ({', '.join(map(shown, items[:8]))})", fix)


def _declared_block(signature: Signature, options: Options) -> tuple[Extent, int]:
    if options.block is not None and _extent("block", options.block) != signature.workgroup:
        message = f"{signature.name} is compiled for workgroups of {signature.workgroup}, not for this block"
        raise LaunchError(message, "leave out block, or change the kernel's workgroup(...)")
    if _byte_count(options.shared) not in (0, signature.dynamic_shared_bytes):
        raise LaunchError(f"{signature.name} declares its own shared memory", "leave out shared")
    return signature.workgroup, signature.dynamic_shared_bytes


def _raw_block(entry: Entry, given: object) -> Extent:
    block = entry.required_block if given is None else _extent("block", given)
    if block is None:
        fix = "say how many threads a block has, as in block=256"
        raise LaunchError(f"{entry.name} needs a block, since it has no vyre signature", fix)
    if entry.required_block not in (None, block):
        raise LaunchError(f"{entry.name} requires a block of {entry.required_block}", "leave out block")
    most, most_z = min(entry.max_threads, MAX_WORKGROUP_THREADS), MAX_WORKGROUP_EXTENTS[2]
    if not 1 <= math.prod(block) <= most or block[2] > most_z:
        fix = f"use 1 to {most} threads in all, and at most {most_z} along z"
        raise LaunchError(f"{entry.name} cannot run with a block of ({', '.join(map(shown, block))})", fix)
    return block


def _cluster(entry: Entry, device: Device, grid: Extent, given: object) -> Extent | None:
    cluster = entry.required_cluster if given is None else _extent("cluster", given)
    if cluster is None:
        if entry.needs_cluster:
            raise LaunchError(f"{entry.name} needs a cluster", "say how many blocks one has, as in cluster=2")
        return None
    _require_hopper(device, f"{entry.name} is launched in clusters")
    if entry.required_cluster not in (None, cluster):
        raise LaunchError(f"{entry.name} requires a cluster of {entry.required_cluster}", "leave out cluster")
    most = min(entry.max_cluster or _MAX_CLUSTER, _MAX_CLUSTER)
    if not 1 <= math.prod(cluster) <= most:
        message = f"{entry.name} cannot run with a cluster of ({', '.join(map(shown, cluster))})"
        raise LaunchError(message, f"use 1 to {most} blocks in all")
    if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        message = f"the grid {grid} of {entry.name} is no whole number of clusters of {cluster}"
        raise LaunchError(message, "round each axis up to a multiple of the cluster's; a grid counts blocks")
    return cluster


def _require_hopper(device: Device, what: str) -> None:
    if device.target.sm < 90:
        fix = 'use a GPU of sm_90 or later, or device="sim:sm_90a"'
        raise LaunchError(f"{what}, which {device.target.name} cannot do", fix)


def _byte_count(given: Any) -> int:
    with suppress(TypeError):
        if (count := operator.index(0 if given is None else given)) >= 0:
            return count
    raise LaunchError(f"shared is {shown(given)}", "give a number of bytes from 0 up")


def check_shared(launch: Launch, static_bytes: int, device: Device) -> None:
    """For a back end to call, since only it knows the kernel's static shared memory."""
    most = device.gpu.max_shared_bytes if device.gpu else device.target.max_shared_bytes
    if static_bytes + launch.shared > most:
        need = f"{static_bytes} static and {shown(launch.shared)} dynamic bytes of shared memory"
        message = f"{launch.entry.name} needs {need}, and a block on {device.name} can have {most} in all"
        raise LaunchError(message, "use less shared memory")
