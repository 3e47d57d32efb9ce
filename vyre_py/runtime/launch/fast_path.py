"""The two GPU launch paths on which a microsecond counts.

Each handles only the plain case, and leaves the rest to the general path, which also words the errors.
What is checked and passed comes from the `LaunchSpec`, and how an array is read from its `Library`.
"""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from vyre_py.ir.signature import Parameter
from vyre_py.ptx.entries import RawParameter
from vyre_py.runtime.arrays.description import ABSENT, HOST, ArrayInfo
from vyre_py.runtime.arrays.device_array import DeviceArray
from vyre_py.runtime.arrays.libraries import StridedView
from vyre_py.runtime.arrays.strides import VECTOR_BYTES
from vyre_py.runtime.cuda import driver, streams
from vyre_py.runtime.cuda.launch_block import CONFIG, LaunchBlock, attributes
from vyre_py.runtime.cuda.tensor_maps import driver_map
from vyre_py.runtime.launch.backend import FastPath
from vyre_py.runtime.launch.checks import Launch
from vyre_py.runtime.launch.residency import most_resident
from vyre_py.runtime.launch.scalars import declared_scalar
from vyre_py.runtime.launch.spec import FUNCTIONS, Variant
from vyre_py.runtime.torch_compile import is_traced

_BLOCKS_KEPT = 256
_MISSES_TO_FORGET = 1 << 15
"""So that a program's new loop takes the place of its old one."""
_STRUCT_CODES = {"bool": "?", "f16": "e", "f32": "f", "f64": "d"} | {
    f"{sign}{bits}": code.upper() if sign == "u" else code
    for sign in "ius"
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
}

_TEMPLATE = """
def fast_path(arguments, grid, block, shared, stream):
    try:
        {names}, = {arguments}
        if not (alive and {matches}):
            return False
        {reads}
        if grid is None or type(grid) is int:
            x, y, z = grid, 1, 1
        elif type(grid) is tuple:
            x, y, z = grid + (1,) * (3 - len(grid))
            if not (grid and type(x) is type(y) is type(z) is int and y > 0 < z):
                return False
        else:
            return False
        {choose_stream}
        # A loop meets the same numbers again. A block in `checked` is never written, so threads share it.
        numbers = {addresses}, {sizes}, x, y, z, handle
        memory = known = checked.get(numbers)
        if known is None:
            # A model meets the same shapes again, at other addresses. Only their alignment picks a variant.
            sizes = {sizes}, x, y, z, {alignments}
            plan = planned.get(sizes)
            if plan is None:
                {views}
                if x is None:
                    x, y, z = {covering}
                if not (x > 0 < y * z and {size_rules}):
                    return False
                variant = {variant}
                function, factor = functions[variant]
                idle = idle_blocks[variant]
                if len(planned) >= {kept}:
                    planned.clear()
                planned[sizes] = {derived}x, y, z, function, factor, idle
            else:
                {derived}x, y, z, function, factor, idle = plan
            if not ({address_rules}):
                return False
            memory = idle.pop() if idle else new_block(function)
            # Only a wide variant has the last parameter. The driver reads no more than a kernel has.
            pack(memory.data, 0, -(-x // factor), y, z, {block}, {shared}, handle, {attributes}, {fields}, x)
    except Exception:
        return False
    {mark_written}
    if {lacks_context} memory.try_launch():
        memory.launch()
    if known is None:
        if len(checked) < {kept}:
            checked[numbers] = memory
        else:
            idle.append(memory)
            if not next(misses) % {forget}:
                checked.clear()
    return True
"""
_OWN_STREAM = "handle = 0 if stream is None else stream_handle(stream)"
_LIBRARY_STREAM = """handle = current_stream(ordinal)
        if stream is not None and stream_handle(stream) != handle:
            return False"""
# PyTorch and CuPy leave their context current, so there it is cheaper to try again if the driver refuses.
_LACKS_CONTEXT = "int(current_context()[1] or 0) != context or"


def _is_plain(launch: Launch) -> bool:
    """Whether there is nothing to copy, to wait for or to keep alive."""
    signature, arrays = launch.entry.signature, launch.buffers
    if 0 in launch.grid or launch.maps or (signature and signature.hidden):
        return False
    if any(array.device == HOST or array.library.is_borrowed for array in arrays):
        return False
    return len({array.stream for array in arrays} - {None}) <= 1


def bound(
    launch: Launch, gpu: driver.Gpu, function: Any, alive: list[bool], general: Callable[[], None]
) -> Callable[[], None]:
    """A launch with nothing left to do but find the stream if it is that simple, and else `general`."""
    source = launch.stream
    if not _is_plain(launch) or any(array.stream not in (None, source) for array in launch.buffers):
        return general
    current_context, context = driver.api().cuCtxGetCurrent, int(gpu.context)
    has_context = any(array.stream for array in launch.buffers)
    current_stream = (lambda _ordinal: source) if isinstance(source, int) else source
    values, ordinal, marks = launch.pack(0, partial(driver_map, gpu)), gpu.ordinal, launch.write_marks()
    closable = [array.value for array in launch.buffers if isinstance(array.value, DeviceArray)]
    blocks: dict[int, LaunchBlock] = {}  # Never written again, so threads can share them.

    def run() -> None:
        if is_traced() or not alive or (closable and not all(array.address for array in closable)):
            return general()
        stream = current_stream(ordinal)
        try:
            block = blocks[stream]
        except KeyError:
            if len(blocks) >= _BLOCKS_KEPT:
                blocks.clear()
            config = CONFIG.pack(
                *launch.grid,
                *launch.block,
                launch.shared,
                stream,
                *attributes(gpu, launch.is_cooperative, launch.is_dependent, launch.cluster),
            )
            block = blocks[stream] = LaunchBlock(gpu, function, config, values)
        for mark, arrays in marks:
            mark(arrays)
        lacks_context = not has_context and int(current_context()[1] or 0) != context
        if lacks_context or block.try_launch():
            block.launch()

    return run


def pattern(launch: Launch, arguments: Sequence[Any]) -> Hashable | None:
    """Equal for the calls that one fast path serves, and None if none can."""
    if all(array.library is ABSENT for array in launch.buffers) or not _is_plain(launch):
        return None
    # A cluster that the signature fixes is the same in every launch, and the spec's rules check the grid.
    if (launch.cluster and not launch.entry.signature) or launch.asks_cooperative:
        return None
    kinds = [
        (value.library, value.dtype, type(given) is StridedView)
        if isinstance(value, ArrayInfo)
        else _struct_code(parameter, type(given))
        for parameter, value, given in zip(launch.spec.parameters, launch.values, arguments, strict=True)
    ]
    types = () if launch.entry.signature else tuple(map(type, arguments))
    return (launch.entry.name, launch.block, launch.shared, *kinds, *types) if all(kinds) else None


def _struct_code(parameter: Parameter | RawParameter, kind: type) -> str | None:
    """For a scalar of a Python type that the general path has accepted here."""
    if isinstance(parameter, Parameter) and parameter.type.is_struct:
        return f"{parameter.type.size}s"
    if isinstance(parameter, Parameter) or kind in (int, float):
        return _STRUCT_CODES.get(str(parameter.type))
    if issubclass(kind, (np.integer, np.floating)):
        return _STRUCT_CODES.get(f"{np.dtype(kind).kind}{8 * np.dtype(kind).itemsize}")
    return None


def _scalar_types(parameter: Parameter | RawParameter, kind: type) -> tuple[type, ...]:
    """Those that `struct` turns into the general path's bytes, or refuses."""
    if isinstance(parameter, RawParameter):
        return (float, int) if kind in (int, float) and parameter.type in ("f32", "f64") else (kind,)
    type = parameter.type
    return *((float, int) if type.is_float else (int,) if type.is_integer else (bool,)), type.dtype.type


def _scalar_matches(k: int, types: tuple[type, ...]) -> str:
    # `struct` rounds a float once. A large int would be rounded twice.
    exact = f" and abs(a{k}) <= {2**53}" * (float in types)
    tests = [f"type(a{k}) is a{k}_type{i}" + exact * (kind is int) for i, kind in enumerate(types)]
    return f"({' or '.join(tests)})"


def _shape_matches(launch: Launch) -> str:
    """Whether `block` and `shared` say what they said in this launch."""
    if launch.entry.signature:
        return "block is None and shared is None"
    # By repr, since 256.0 and True equal integers, and are not valid.
    block = launch.block
    spellings: list[object] = [block[:axes] for axes in (1, 2, 3) if math.prod(block[axes:]) == 1]
    spellings += [block[0]] * (len(spellings) == 3) + [None] * (launch.entry.required_block is not None)
    shared = f"type(shared) is int and shared == {launch.shared}" + " or shared is None" * (not launch.shared)
    return f"repr(block) in {set(map(repr, spellings))} and ({shared})"


def _is_settled(test: str, absent: set[str]) -> bool:
    """Whether a rule that has held once holds in every call that leaves out the arrays at these positions."""
    excuses, about = re.findall(r" or absent(\d+)", test), re.findall(r"\b[a-z_]+(\d+)\b", test)
    return not absent.isdisjoint(excuses) or (bool(about) and absent.issuperset(about))


def generate(
    launch: Launch,
    arguments: Sequence[Any],
    gpu: driver.Gpu,
    functions: Mapping[Variant, tuple[Any, int]],
    alive: list[bool],
) -> FastPath:
    """Straight-line code that checks and launches the calls of this one's pattern.

    `functions` has the variants that are loaded, each with its `Widening.factor`, and may gain more.
    """
    spec = launch.spec
    tests = [rule.test for rule in (*spec.shape_rules, *spec.rules)]
    absent = {str(k) for k in spec.optional if getattr(launch.values[k], "library", None) is ABSENT}
    rules = [f"({test})" for test in tests if not (absent and _is_settled(test, absent))]
    used = set(re.findall(r"\w+", " ".join([*rules, spec.variant, *(field.source for field in spec.fields)])))
    matches, reads, views, packed_as = [_shape_matches(launch)], [], [], {}
    numbers: list[str] = []
    derived: list[str] = []
    arrays: dict[int, str] = {}
    names: dict[str, Any] = dict(FUNCTIONS)
    for k, (parameter, value, given) in enumerate(
        zip(spec.parameters, launch.values, arguments, strict=True)
    ):
        if isinstance(value, ArrayInfo) and value.library is ABSENT:
            matches.append(f"a{k} is None")
            names |= {f"absent{k}": True, f"on_host{k}": False, f"view{k}": value.geometry}
            names[f"address{k}"] = names[f"size{k}"] = 0
        elif isinstance(value, ArrayInfo):
            inline, is_view = value.library.inline(value), type(given) is StridedView
            a = arrays[k] = f"whole{k}" if is_view else f"a{k}"
            names |= {f"{a}_{name}": constant for name, constant in inline.constants.items()}
            names[f"on_host{k}"] = names[f"absent{k}"] = False
            matches += [f"type(a{k}) is StridedView and ({a} := a{k}[0]) is not None"] * is_view
            matches.append(inline.matches.format(a=a))
            wanted = {f"address{k}": inline.address}
            own = f"geometry({a}.shape, {inline.strides.format(a=a)}, {value.itemsize}, {inline.stride_unit})"
            if is_view:
                wanted |= {f"shape{k}": f"a{k}[1]", f"strides{k}": f"a{k}[2]", f"room{k}": inline.size}
                views.append(f"view{k} = geometry(shape{k}, strides{k}, {value.itemsize})")
                rules.append(f"view{k}.lies_in({own}) and min(shape{k}, default=0) >= 0")
                rules += [f"view{k}.contiguous == len(shape{k})"] * (
                    k not in spec.arrays and bool(spec.signature)
                )
            elif k in spec.arrays:
                wanted |= {f"shape{k}": "{a}.shape", f"strides{k}": inline.strides}
                views.append(
                    f"view{k} = geometry(shape{k}, strides{k}, {value.itemsize}, {inline.stride_unit})"
                )
            else:
                matches.append(inline.is_contiguous.format(a=a))
                wanted |= {f"size{k}": inline.size} if f"size{k}" in used else {}
            views += [f"size{k} = view{k}.size"] * (f"shape{k}" in wanted)
            derived += [f"view{k}", f"size{k}"] * (f"shape{k}" in wanted)
            reads += [f"{name} = {read.format(a=a)}" for name, read in wanted.items()]
            numbers += wanted
            rules.append(f"address{k} and " + inline.once.format(a=a))
            packed_as[f"bits{k}"] = f"address{k}", "Q"
        elif isinstance(parameter, Parameter) and parameter.type.is_struct:
            names[f"encode{k}"] = partial(declared_scalar, parameter, label=spec.label(k))
            reads.append(f"bits{k} = encode{k}(a{k})")
            numbers.append(f"bits{k}")
        else:
            types = _scalar_types(parameter, type(given))
            names |= {f"a{k}_type{i}": kind for i, kind in enumerate(types)}
            matches.append(_scalar_matches(k, types))
            if f"number{k}" in used:  # A product of NumPy scalars would wrap.
                views.append(f"number{k} = int(a{k})")
                derived.append(f"number{k}")
            is_real = any(issubclass(kind, (float, np.floating)) for kind in types)
            numbers.append(f"a{k} or str(a{k})" if is_real else f"a{k}")  # 0.0 and -0.0 are equal.
            packed_as[f"bits{k}"] = f"a{k}", str(_struct_code(parameter, type(given)))
    if launch.is_cooperative:
        names["most_resident"] = partial(most_resident, gpu, math.prod(launch.block), launch.shared)
        rules.append(f"x * y * z <= most_resident(functions[{spec.variant}][0])")
    marks = []
    for i, (mark, positions) in enumerate(launch.counted_writes().items()):
        names[f"mark{i}"] = mark
        marks.append(f"mark{i}(({''.join(f'{arrays[k]}, ' for k in positions)}))")
    sources, codes = zip(*(packed_as.get(field.source, field) for field in spec.fields), strict=True)
    current_stream = next((array.stream for array in launch.buffers if array.stream), None)
    addresses = [name for name in numbers if name.startswith("address")]
    padded = f"*arguments, *[None] * ({len(arguments)} - len(arguments))"
    source = _TEMPLATE.format(
        arguments=padded if len(arguments) - 1 in spec.optional else "arguments",
        names=", ".join(f"a{k}" for k in range(len(arguments))),
        matches=" and ".join(matches),
        reads="; ".join(reads),
        addresses=", ".join(addresses),
        sizes=", ".join(name for name in numbers if name not in addresses) or "0",
        alignments=", ".join(f"{name} % {VECTOR_BYTES}" for name in addresses),
        derived="".join(f"{name}, " for name in derived),
        kept=_BLOCKS_KEPT,
        forget=_MISSES_TO_FORGET,
        views="; ".join(views),
        covering=spec.covering_grid or "0, 0, 0",
        variant=spec.variant,
        size_rules=" and ".join(rule for rule in rules if "address" not in rule),
        address_rules=" and ".join(rule for rule in rules if "address" in rule),
        choose_stream=_LIBRARY_STREAM if current_stream else _OWN_STREAM,
        block=", ".join(map(str, launch.block)),
        shared=launch.shared,
        attributes=", ".join(
            map(str, attributes(gpu, launch.is_cooperative, launch.is_dependent, launch.cluster))
        ),
        fields=", ".join(sources),
        mark_written="; ".join(marks),
        lacks_context="" if current_stream else _LACKS_CONTEXT,
    )
    blank = [bytes(parameter.size) for parameter in launch.entry.parameters] + [bytes(8)]
    names |= {
        "StridedView": StridedView,
        "alive": alive,
        "context": int(gpu.context),
        "current_context": driver.api().cuCtxGetCurrent,
        "current_stream": current_stream,
        "gpu": gpu,
        "checked": {},
        "planned": {},
        "functions": functions,
        "idle_blocks": defaultdict(list),
        "misses": itertools.count(1),
        "new_block": partial(LaunchBlock, gpu, config=bytes(CONFIG.size), values=blank),
        "ordinal": gpu.ordinal,
        "pack": struct.Struct(CONFIG.format + "".join(codes) + "Q").pack_into,
        "stream_handle": streams.stream_handle,
        "tensor_map": partial(driver_map, gpu),
    }
    exec(compile(source, "<vyre fast path>", "exec"), names)
    fast_path: FastPath = names.pop("fast_path")
    return fast_path
