"""The two launch paths on which a microsecond counts.

Each handles only the plain case. On anything else it does nothing, and the general path in `arguments` and
`gpu` then launches or words the error. So a shortcut may refuse too much, but must never accept too much.
"""

from __future__ import annotations

import itertools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vyre_py.gate.targets import MAX_GRID
from vyre_py.ir.signature import Parameter, Signature
from vyre_py.ptx.entries import TENSOR_MAP_BYTES, Extent, RawParameter
from vyre_py.runtime import driver, streams, tensors
from vyre_py.runtime.arguments import Call
from vyre_py.runtime.backend import Shortcut
from vyre_py.runtime.buffers import Buffer, cupy_stream, torch_stream
from vyre_py.runtime.device_array import DeviceArray
from vyre_py.runtime.launch_block import CONFIG_FORMAT, LaunchBlock, config_bytes

_STREAMS_REMEMBERED = 64


def bound(
    call: Call, gpu: driver.Gpu, function: Any, alive: list[bool], general: Callable[[], None]
) -> Callable[[], None] | None:
    """A launch with nothing left to do but find the stream, if this call is that simple."""
    buffers, signature, source = call.buffers, call.entry.signature, call.stream
    if 0 in call.grid or (signature and signature.hidden):
        return None
    if any(b.host is not None or b.borrowed or b.stream not in (None, source) for b in buffers):
        return None
    api = driver.api()
    launch_kernel, current_context, context = api.cuLaunchKernelEx, api.cuCtxGetCurrent, int(gpu.context)
    current_stream = (lambda _ordinal: source) if isinstance(source, int) else source
    values, ordinal = call.encode({}, 0, partial(tensors.driver_map, gpu)), gpu.ordinal
    closable = [buffer.owner for buffer in buffers if isinstance(buffer.owner, DeviceArray)]
    blocks: dict[int, LaunchBlock] = {}  # Never written again, so threads can share them.

    def launch() -> None:
        result, current = current_context()
        if result or not alive or int(current) != context:
            return general()
        if closable and not all(array.address for array in closable):
            return general()
        stream = current_stream(ordinal)
        try:
            block = blocks[stream]
        except KeyError:
            if len(blocks) >= _STREAMS_REMEMBERED:
                blocks.clear()
            block = blocks[stream] = LaunchBlock(config_bytes(call, stream), values)
        (result,) = launch_kernel(block.config, function, block.pointers, 0)
        if result:
            raise driver.failure("cuLaunchKernelEx", result)

    return launch


class Pattern(NamedTuple):
    """The calls that one generated shortcut serves."""

    kernel: str
    library: str
    types: tuple[type, ...]
    """Of the arguments of a kernel that has no signature to say what they are."""
    block: Extent
    shared: int


class _Library(NamedTuple):
    """Python expressions about an array `{a}`."""

    usable: str
    address: str
    length: str


_LIBRARIES = {
    "torch": _Library(
        "{a}.is_cuda and {a}.get_device() == ordinal and {a}.is_contiguous() and not {a}.is_neg()",
        "{a}.data_ptr()",
        "{a}.numel()",
    ),
    "cupy": _Library("{a}.device.id == ordinal and {a}.flags.c_contiguous", "{a}.data.ptr", "{a}.size"),
    "vyre": _Library("{a}._gpu is gpu", "{a}.address", "{a}.size"),
}
_STRUCT_CODES = {"bool": "?", "f16": "e", "f32": "f", "f64": "d"} | {
    f"{sign}{bits}": code.upper() if sign == "u" else code
    for sign in "ius"
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}

_TEMPLATE = """
def shortcut(arguments, grid, block, shared, stream):
    try:
        {names}, = arguments
        if not ({usable}):
            return False
        {reads}
        if not ({facts}):
            return False
        y = z = 1
        if grid is None:
            x = {covering}
        elif type(grid) is int:
            x = grid
        elif type(grid) is tuple:
            x, y, z = grid + (1,) * (3 - len(grid))
            if not (grid and type(x) is type(y) is type(z) is int):
                return False
            if not (0 < y <= {most_y} and 0 < z <= {most_z}):
                return False
        else:
            return False
        {choose_stream}
        result, current = current_context()
        if result or not alive or int(current) != context or not 0 < x <= {most_x}:
            return False
        memory = idle.pop() if idle else new_block()
        pack(memory.data, 0, x, y, z, {block}, {shared}, handle, {packed})
    except Exception:
        return False
    result, = launch_kernel(memory.config, function, memory.pointers, 0)
    idle.append(memory)
    if result:
        raise failure("cuLaunchKernelEx", result)
    return True
"""
_OWN_STREAM = "handle = 0 if stream is None else stream_handle(stream)"
_LIBRARY_STREAM = """handle = current_stream(ordinal)
        if stream is not None and stream_handle(stream) != handle:
            return False"""


def _array_types(library: str) -> tuple[type, ...]:
    """Exact types: a subclass may mean anything by the attributes that a shortcut reads."""
    if library == "vyre":
        return (DeviceArray,)
    module = sys.modules.get(library)
    if module is None:
        return ()
    return (module.Tensor, module.nn.Parameter) if library == "torch" else (module.ndarray,)


def _raw_code(parameter: RawParameter, kind: type) -> str | None:
    """The `struct` code for a scalar of a type that the general path has accepted here."""
    if kind in (int, float):
        return _STRUCT_CODES.get(parameter.type or "")
    if issubclass(kind, (np.integer, np.floating)):
        dtype = np.dtype(kind)
        return _STRUCT_CODES.get(f"{dtype.kind}{8 * dtype.itemsize}")
    return None


def pattern_of(call: Call, arguments: Sequence[Any]) -> Pattern | None:
    """What `checked` needs to know of a call, if it can serve it."""
    entry, types = call.entry, tuple(map(type, arguments))
    arrays = {kind for kind, value in zip(types, call.values, strict=True) if isinstance(value, Buffer)}
    library = next((name for name in _LIBRARIES if arrays and arrays.issubset(_array_types(name))), None)
    if library is None:
        return None
    if entry.signature is None:
        plain = all(
            kind in arrays or _raw_code(p, kind) for p, kind in zip(entry.parameters, types, strict=True)
        )
    else:
        plain = not entry.signature.hidden
        plain &= all(p.access or p.type.name in _STRUCT_CODES for p in entry.signature.parameters)
        types = ()
    return Pattern(entry.name, library, types, call.block, call.shared) if plain else None


class _Code:
    """The parts of a shortcut. Only numbers from a kernel enter them, never its text."""

    def __init__(self, library: str) -> None:
        self.library = library
        self.usable: list[str] = []
        self.reads: list[str] = []
        self.facts: list[str] = []
        self.packed: list[str] = []
        self.format = CONFIG_FORMAT
        self.covering = "0"
        self.constants: dict[str, Any] = {}

    def pass_value(self, expression: str, code: str) -> None:
        self.packed.append(expression)
        self.format += code

    def pass_array(self, k: int) -> None:
        spelling = _LIBRARIES[self.library]
        self.usable += [f"type(a{k}) in array_types", spelling.usable.format(a=f"a{k}")]
        self.reads.append(f"p{k} = " + spelling.address.format(a=f"a{k}"))
        self.facts.append(f"p{k}")
        self.pass_value(f"p{k}", "Q")


def _declared_parameter(code: _Code, k: int, parameter: Parameter, value: bytes | Buffer) -> None:
    type = parameter.type
    if isinstance(value, Buffer):
        code.pass_array(k)
        is_torch = code.library == "torch"
        code.constants[f"dtype{k}"] = (
            getattr(sys.modules["torch"], value.type_name) if is_torch else type.dtype
        )
        code.usable.append(f"a{k}.dtype {'is' if is_torch else '=='} dtype{k}")
        code.reads.append(f"n{k} = " + _LIBRARIES[code.library].length.format(a=f"a{k}"))
        code.facts.append(f"not p{k} % {math.lcm(parameter.align, type.size)}")
        code.pass_value(f"n{k}", "Q")
    else:
        code.constants[f"type{k}"] = type.dtype.type
        python = _is_float(k) if type.is_float else f"type(a{k}) is {'int' if type.is_integer else 'bool'}"
        code.usable.append(f"({python} or type(a{k}) is type{k})")
        code.pass_value(f"a{k}", _STRUCT_CODES[type.name])
    if parameter.multiple_of != 1:
        code.facts.append(f"not {code.packed[-1]} % {parameter.multiple_of}")


def _is_float(k: int) -> str:
    # `struct` refuses what is out of range, and rounds a float once. A large int would be rounded twice.
    return f"type(a{k}) is float or type(a{k}) is int and abs(a{k}) <= {2**53}"


def _declared(code: _Code, call: Call, signature: Signature) -> None:
    code.usable.append("block is None and shared is None")
    for k, (parameter, value) in enumerate(zip(signature.parameters, call.values, strict=True)):
        _declared_parameter(code, k, parameter, value)
    buffers = [(k, parameter) for k, parameter in enumerate(signature.parameters) if parameter.access]
    for (i, a), (j, b) in itertools.combinations(buffers, 2):
        if a.is_written or b.is_written:
            code.facts.append(f"(p{i} + n{i} * {a.type.size} <= p{j} or p{j} + n{j} * {b.type.size} <= p{i})")
    shapes, shapes_fit, maps = tensors.shortcut_source(signature)
    code.reads += shapes
    code.facts += shapes_fit
    for expression in maps:
        code.pass_value(expression, f"{TENSOR_MAP_BYTES}s")
    if lengths := [f"n{k}" for k in signature.covers]:
        longest = lengths[0] if len(lengths) == 1 else f"max({', '.join(lengths)})"
        code.covering = f"({longest} + {call.block[0] - 1}) // {call.block[0]}"


def _raw(code: _Code, call: Call, types: Sequence[type]) -> None:
    # By repr, since 256.0 and True equal integers, and are not valid.
    block = call.block
    spellings: list[object] = [block[:axes] for axes in (1, 2, 3) if math.prod(block[axes:]) == 1]
    spellings += [block[0]] * (len(spellings) == 3) + [None] * (call.entry.required_block is not None)
    code.constants["blocks"] = set(map(repr, spellings))
    shared = f"type(shared) is int and shared == {call.shared}" + " or shared is None" * (not call.shared)
    code.usable += ["repr(block) in blocks", f"({shared})"]
    for k, (parameter, kind) in enumerate(zip(call.entry.parameters, types, strict=True)):
        if isinstance(call.values[k], Buffer):
            code.pass_array(k)
            code.usable += [f"not a{k}.is_conj()"] * (code.library == "torch")
            continue
        code.constants[f"type{k}"] = kind
        is_python_float = kind in (int, float) and parameter.type in ("f32", "f64")
        code.usable.append(f"({_is_float(k)})" if is_python_float else f"type(a{k}) is type{k}")
        code.pass_value(f"a{k}", str(_raw_code(parameter, kind)))


def checked(call: Call, pattern: Pattern, gpu: driver.Gpu, function: Any, alive: list[bool]) -> Shortcut:
    """Straight-line code that checks and launches the calls of a pattern, of which `call` is one."""
    code = _Code(pattern.library)
    if call.entry.signature:
        _declared(code, call, call.entry.signature)
    else:
        _raw(code, call, pattern.types)
    source = _TEMPLATE.format(
        names=", ".join(f"a{k}" for k in range(len(call.values))),
        usable=" and ".join(code.usable),
        reads="; ".join(code.reads),
        facts=" and ".join(code.facts),
        covering=code.covering,
        choose_stream=_OWN_STREAM if pattern.library == "vyre" else _LIBRARY_STREAM,
        packed=", ".join(code.packed),
        block=", ".join(map(str, call.block)),
        shared=call.shared,
        most_x=MAX_GRID[0],
        most_y=MAX_GRID[1],
        most_z=MAX_GRID[2],
    )
    head, blank = bytes(struct.calcsize(CONFIG_FORMAT)), [bytes(p.size) for p in call.entry.parameters]
    names: dict[str, Any] = code.constants | {
        "alive": alive,
        "array_types": _array_types(pattern.library),
        "context": int(gpu.context),
        "current_context": driver.api().cuCtxGetCurrent,
        "current_stream": torch_stream() if pattern.library == "torch" else cupy_stream,
        "driver_map": tensors.driver_map,
        "failure": driver.failure,
        "function": function,
        "gpu": gpu,
        "idle": [],
        "launch_kernel": driver.api().cuLaunchKernelEx,
        "new_block": lambda: LaunchBlock(head, blank),
        "ordinal": gpu.ordinal,
        "pack": struct.Struct(code.format).pack_into,
        "stream_handle": streams.stream_handle,
    }
    exec(compile(source, "<vyre launch shortcut>", "exec"), names)
    shortcut: Shortcut = names.pop("shortcut")
    return shortcut
