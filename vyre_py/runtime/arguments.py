"""Checks a launch before anything runs, in the same way for every device."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from vyre_py.errors import LaunchError, nearest
from vyre_py.gate.targets import MAX_GRID, MAX_WORKGROUP_EXTENTS, MAX_WORKGROUP_THREADS
from vyre_py.ir.numbers import ceil_div
from vyre_py.ir.signature import Parameter, Signature
from vyre_py.ptx.entries import Entry, Extent, RawParameter
from vyre_py.runtime import streams, tensors
from vyre_py.runtime.buffers import Buffer, StreamSource, describe, library_stream, numpy_name
from vyre_py.runtime.devices import Device
from vyre_py.runtime.memory import ALIGNMENT
from vyre_py.runtime.scalars import declared_scalar, raw_scalar, shown


class Options(NamedTuple):
    """The keywords of a launch, as they were given."""

    grid: object
    block: object
    shared: object
    stream: object
    wait: bool


class Call(NamedTuple):
    """A launch that passed every check."""

    entry: Entry
    values: tuple[bytes | Buffer, ...]
    """In declared order. A buffer is `writable` only if the kernel may write it."""
    grid: Extent
    block: Extent
    shared: int
    stream: int | StreamSource
    """The stream that was asked for, or else what gives the default one at each launch."""
    wait: bool

    @property
    def buffers(self) -> list[Buffer]:
        return [value for value in self.values if isinstance(value, Buffer)]

    def encode(
        self, staged: Mapping[tuple[int, int], int], status: int, maps: tensors.Encoder
    ) -> list[bytes]:
        """The bytes of each parameter. `staged` places the host buffers, by their address and size."""
        signature = self.entry.signature
        encoded = []
        for value in self.values:
            if isinstance(value, bytes):
                encoded.append(value)
                continue
            address = value.address if value.host is None else staged[value.address, value.nbytes]
            encoded.append(address.to_bytes(8, "little"))
            if signature:
                encoded.append(value.count.to_bytes(8, "little"))
        if signature:
            hidden = {"status": status.to_bytes(8, "little")}
            encoded += [hidden[name] for name in signature.hidden]
            encoded += tensors.encode_maps(signature, self.values, staged, maps)
        return encoded

    def host_buffers(self) -> dict[tuple[int, int], Buffer]:
        """Each piece of host memory once, by its address and size."""
        ordered = sorted(self.buffers, key=lambda buffer: buffer.writable)
        return {(buffer.address, buffer.nbytes): buffer for buffer in ordered if buffer.host is not None}

    @property
    def alignment(self) -> int:
        """What the address of a staged buffer must be a multiple of."""
        signature = self.entry.signature
        if signature is None:
            return ALIGNMENT
        sizes = (tensors.ALIGNMENT if p.tensor else p.type.size for p in signature.parameters if p.access)
        return math.lcm(*sizes, *(p.align for p in signature.parameters))


def spelling(entry: Entry) -> str:
    """A kernel's name and parameters."""
    if entry.signature is None:
        parts = [f"{p.name}: {p.type or f'{p.size} bytes'}" for p in entry.parameters]
    else:
        parts = [
            f"{p.name}: {p.access} {p.type}[]" if p.access else f"{p.name}: {p.type}"
            for p in entry.signature.parameters
        ]
    return f"{entry.name}({', '.join(parts)})"


def check_call(entry: Entry, device: Device, given: Sequence[Any], options: Options) -> Call:
    """`given` has one argument for each parameter, as `in_order` makes sure."""
    signature = entry.signature
    parameters: Sequence[Parameter | RawParameter] = signature.parameters if signature else entry.parameters
    stream: int | StreamSource
    if options.stream is None:
        stream = library_stream(given) or _default_stream
    else:
        stream = streams.stream_handle(options.stream)
    handle = stream if isinstance(stream, int) else stream(device.gpu.ordinal) if device.gpu else 0

    labels = [f"argument `{parameter.name}` of {entry.name}" for parameter in parameters]
    values = tuple(
        _declared(parameter, value, label, device, handle)
        if isinstance(parameter, Parameter)
        else _raw(parameter, value, label, device, handle)
        for parameter, value, label in zip(parameters, given, labels, strict=True)
    )
    _check_overlaps(entry, parameters, values)
    grid = _covering_grid(entry, values) if options.grid is None else _extent("grid", options.grid)
    if any(extent > most for extent, most in zip(grid, MAX_GRID, strict=True)) and 0 not in grid:
        fix = f"keep it within {MAX_GRID}, with larger workgroups or more work for each thread"
        raise LaunchError(f"the grid ({', '.join(map(shown, grid))}) of {entry.name} is too large", fix)
    if signature:
        tensors.check_tensors(signature, values)
        block, shared = _declared_block(signature, options)
    else:
        block, shared = _raw_block(entry, options.block), _byte_count(options.shared)
    return Call(entry, values, grid, block, shared, stream, bool(options.wait))


def _default_stream(_ordinal: int) -> int:
    return streams.DEFAULT


def in_order(entry: Entry, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    names = [parameter.name for parameter in (entry.signature or entry).parameters]
    for name in named:
        if name not in names:
            near = nearest(name, [*names, *Options._fields])
            fix = f"did you mean `{near}`?" if near else f"call it as {spelling(entry)}"
            if name == "device":
                fix = "choose the device when you compile or load: vy.compile(program, device=...)"
            raise LaunchError(f"{entry.name} has no parameter `{name}`", fix)
        if names.index(name) < len(positional):
            raise LaunchError(f"argument `{name}` of {entry.name} is given twice", "give it once")
    if (count := len(positional) + len(named)) != len(names):
        missing = [f"`{name}`" for name in names[len(positional) :] if name not in named]
        message = f"{entry.name} takes {len(names)} argument{'s' * (len(names) != 1)}, and was given {count}"
        message += f": nothing for {', '.join(missing)}" if missing else ""
        raise LaunchError(message, f"call it as {spelling(entry)}")
    return (*positional, *(named[name] for name in names[len(positional) :]))


def _declared(parameter: Parameter, value: Any, label: str, device: Device, stream: int) -> bytes | Buffer:
    if parameter.access is None:
        return declared_scalar(parameter, value, label)
    expected = numpy_name(parameter.type)
    buffer = describe(value, label, device, stream)
    if buffer is None:
        message = f"{label} is a buffer of {parameter.type}, and was given {shown(value)}"
        raise LaunchError(message, f"pass a NumPy array or a device array of {expected}")
    if buffer.type_name != expected:
        message = f"{label} is a buffer of {parameter.type}, and was given an array of {buffer.type_name}"
        raise LaunchError(message, f"pass an array of {expected}; nothing is converted implicitly")
    if parameter.is_written and not buffer.writable:
        fix = "pass a writable array, such as a copy; JAX arrays can only be inputs"
        raise LaunchError(f"{label} is `{parameter.access}`, and was given a read-only array", fix)
    if buffer.count % parameter.multiple_of:
        message = f"{label} has {buffer.count} elements, and is declared multiple_of({parameter.multiple_of})"
        raise LaunchError(message, "pad the array, or drop the declaration")
    # A host array is staged at an aligned address, wherever it lies itself.
    alignment = math.lcm(parameter.align, parameter.type.size)
    if buffer.host is None and buffer.count and buffer.address % alignment:
        message = f"{label} must be aligned to {alignment} bytes, and starts at {buffer.address:#x}"
        raise LaunchError(message, "pass a fresh array rather than a slice of one")
    return buffer._replace(writable=parameter.is_written)


def _raw(parameter: RawParameter, value: Any, label: str, device: Device, stream: int) -> bytes | Buffer:
    buffer = describe(value, label, device, stream)
    if buffer is None or parameter.size != 8 or parameter.type == "f64":
        return raw_scalar(parameter, value, label)
    return buffer


def _check_overlaps(
    entry: Entry, parameters: Sequence[Parameter | RawParameter], values: Sequence[bytes | Buffer]
) -> None:
    buffers = [(k, value) for k, value in enumerate(values) if isinstance(value, Buffer)]
    written = [(k, buffer) for k, buffer in buffers if buffer.writable]
    for (i, a), (j, b) in itertools.product(written, buffers):
        if i == j or max(a.address, b.address) >= min(a.address + a.nbytes, b.address + b.nbytes):
            continue
        # Other compilers' kernels may alias, as long as staging keeps the relation between the two.
        if entry.signature is None and (a.host is None or (a.address, a.nbytes) == (b.address, b.nbytes)):
            continue
        first, second = (parameters[k].name for k in sorted((i, j)))
        message = f"arguments `{first}` and `{second}` of {entry.name} overlap, and one of them is writable"
        raise LaunchError(message, "pass a copy of one; to work in place, declare a single `inout` buffer")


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


def _covering_grid(entry: Entry, values: Sequence[Any]) -> Extent:
    signature = entry.signature
    if signature is None or not signature.covers:
        reason = "it is not an element-wise kernel" if signature else "it has no vyre signature"
        fix = "say how many workgroups to run, as in grid=4 or grid=(4, 2)"
        raise LaunchError(f"{entry.name} needs a grid, since {reason}", fix)
    longest = max(values[position].count for position in signature.covers)
    return ceil_div(longest, signature.workgroup[0]), 1, 1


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


def _byte_count(given: Any) -> int:
    with suppress(TypeError):
        if (count := operator.index(0 if given is None else given)) >= 0:
            return count
    raise LaunchError(f"shared is {shown(given)}", "give a number of bytes from 0 up")


def check_shared(call: Call, static_bytes: int, device: Device) -> None:
    """For a back end to call, since only it knows the kernel's static shared memory."""
    most = device.gpu.max_shared_bytes if device.gpu else device.target.max_shared_bytes
    if static_bytes + call.shared > most:
        need = f"{static_bytes} static and {shown(call.shared)} dynamic bytes of shared memory"
        message = f"{call.entry.name} needs {need}, and a block on {device.name} can have {most} in all"
        raise LaunchError(message, "use less shared memory")
