"""What a kernel asks of a launch: the rules that its numbers obey, and the bytes that it is passed.

Both are Python expressions, which `checks` evaluates and `fast_path` inlines. So a new kind of parameter is
added here alone. Only numbers from a kernel enter an expression, never its text. The names are:

    address3, size3, on_host3   of the array that is argument 3
    view3                       its `Geometry`, if it is an N-d array
    absent3                     whether it is left out, if it is optional
    number3, bits3              of a scalar there: its value if it is an integer, and its bytes
    x, y, z                     the grid
    status, tensor_map          from the device: the address of the status record, and a `MapEncoder`
"""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from types import CodeType
from typing import Any, NamedTuple

import attrs

from vyre_py.errors import LaunchError
from vyre_py.forks import cached_property
from vyre_py.gate.targets import MAX_GRID
from vyre_py.ir.intrinsics import MAX_TENSOR_EXTENT, TENSOR_ALIGNMENT
from vyre_py.ir.signature import Layout, Parameter, Signature
from vyre_py.ir.structs import scalars_of
from vyre_py.ir.types import F32
from vyre_py.ir.widening import LEAST_THREADS, LEAST_WORKGROUPS, MOST_SMALL_THREADS, Fit, may_widen
from vyre_py.ptx.entries import TENSOR_MAP_BYTES, Entry, Extent, RawParameter
from vyre_py.runtime.arrays.description import ABSENT, HOST, ArrayInfo
from vyre_py.runtime.arrays.strides import VECTOR_BYTES, Ints, geometry, overlap, overlaps_itself
from vyre_py.runtime.cuda.memory import ALIGNMENT
from vyre_py.runtime.launch.scalars import shown

_MAX_TENSOR_STRIDE = 1 << 40

Value = bytes | ArrayInfo
"""An argument of the right kind: a scalar's bytes, or an array."""
MapEncoder = Callable[[int, Ints, Ints, int, bool], bytes]
"""Makes a map from an address, the tensor's shape and its strides in bytes, and the box's rows."""
Layouts = tuple[Layout, ...]
"""One for each of `LaunchSpec.varied`."""
Variant = tuple[Layouts, Fit | None]
"""All of a launch that decides which code runs. Only a large launch has a `Fit`."""


@cache
def _optional_layout(has_elements: bool, layout: Layout | None = None) -> Layout:
    return (layout or Layout())._replace(is_empty=False if has_elements else None)


@cache
def _tensor_layout(layout: Layout) -> Layout:
    """A tensor's strides are in its map, and would seldom be worth a variant."""
    return layout._replace(contiguous=1)


FUNCTIONS = {
    "ABSENT_LAYOUT": Layout(is_empty=True),
    "Fit": Fit,
    "optional_layout": _optional_layout,
    "tensor_layout": _tensor_layout,
    "shown": shown,
    "geometry": geometry,
    "overlap": overlap,
    "overlaps_itself": overlaps_itself,
}
"""What the expressions call."""


class Rule(NamedTuple):
    test: str
    subject: str
    """What the error is about, as plain text."""
    problem: str
    """The rest of the error. This and `fix` are the insides of f-strings."""
    fix: str


class Field(NamedTuple):
    """A parameter as the hardware is passed it, with its `struct` code."""

    source: str
    code: str


class LaunchSpec:
    """`ptx` tells which arrays a kernel without a signature only reads."""

    def __init__(self, entry: Entry, ptx: str | None = None) -> None:
        self.entry = entry
        self.signature = signature = entry.signature
        self.parameters: Sequence[Parameter | RawParameter] = (signature or entry).parameters
        self._ptx = None if signature else ptx

    def label(self, k: int) -> str:
        return f"argument `{self.parameters[k].name}` of {self.entry.name}"

    def __str__(self) -> str:
        """The kernel's name and parameters."""
        if self.signature is None:
            parts = [f"{p.name}: {p.type or f'{p.size} bytes'}" for p in self.entry.parameters]
        else:
            parts = [f"{p.name}: {p.declared}" for p in self.signature.parameters]
        return f"{self.entry.name}({', '.join(parts)})"

    @cached_property
    def written(self) -> frozenset[int]:
        """The positions of the arguments that the kernel may write."""
        if self.signature:
            return frozenset(k for k, p in enumerate(self.signature.parameters) if p.is_written)
        from vyre_py.ptx.writes import written_parameters

        names = [parameter.name for parameter in self.parameters]
        written = written_parameters(self._ptx, self.entry.name, names) if self._ptx else set(names)
        return frozenset(k for k, name in enumerate(names) if name in written)

    @cached_property
    def arrays(self) -> dict[int, Parameter]:
        """The N-d arrays, by position."""
        return {k: p for k, p in enumerate(self.signature.parameters if self.signature else ()) if p.shape}

    @cached_property
    def optional(self) -> frozenset[int]:
        """The positions of the buffers that may be left out."""
        parameters = self.signature.parameters if self.signature else ()
        return frozenset(k for k, p in enumerate(parameters) if p.optional)

    @cached_property
    def varied(self) -> dict[int, Parameter]:
        """The buffers for whose `Layout` a variant is compiled, by position."""
        parameters = self.signature.parameters if self.signature else ()
        return {k: p for k, p in enumerate(parameters) if p.shape or p.optional}

    @cached_property
    def variant(self) -> str:
        """The `Variant` of a call."""
        layouts = "".join(_layout(k, parameter) + ", " for k, parameter in self.varied.items())
        if self.signature is None or not self.least_widened:
            return f"(({layouts}), None)"
        threads = f"x * {self.signature.workgroup[0]}"
        buffers = "".join(
            _fit(k, p, threads) + ", " for k, p in enumerate(self.signature.parameters) if p.access
        )
        is_large = f"x * y * z >= {self.least_widened} and x >= {LEAST_WORKGROUPS}"
        return f"(({layouts}), Fit({threads} <= {MOST_SMALL_THREADS}, ({buffers})) if {is_large} else None)"

    @cached_property
    def least_widened(self) -> int | None:
        """The workgroups from which on a launch may be widened."""
        signature = self.signature
        return -(-LEAST_THREADS // signature.threads) if signature and may_widen(signature) else None

    def variant_of(self, values: Sequence[Value], grid: Extent) -> Variant:
        if not self.varied and math.prod(grid) < (self.least_widened or math.inf):
            return (), None
        names = self._names(values)
        names["x"], names["y"], names["z"] = grid
        variant: Variant = eval(_compiled(self.variant), names)
        return variant

    @cached_property
    def alignment(self) -> int:
        """What the address of a host array's copy must be a multiple of."""
        if self.signature is None:
            return ALIGNMENT
        buffers = [p for p in self.signature.parameters if p.access]
        return math.lcm(
            *(math.lcm(p.align, TENSOR_ALIGNMENT if p.tensor else p.type.alignment) for p in buffers)
        )

    @cached_property
    def covering_grid(self) -> str | None:
        """The `x, y, z` of an element-wise kernel that is given no grid."""
        if (signature := self.signature) is None or not signature.covers:
            return None
        covered = [
            [f"view{k}.shape[{axis}]" for axis in signature.parameters[k].grid] or [f"size{k}"]
            for k in signature.covers
        ]
        counts = []
        for axis, threads in enumerate(signature.workgroup):
            sizes = [extents[axis] for extents in covered if axis < len(extents)]
            longest = f"max({', '.join(sizes)})" if len(sizes) > 1 else "".join(sizes)
            counts.append(f"({longest} + {threads - 1}) // {threads}" if sizes else "1")
        return ", ".join(counts)

    @cached_property
    def shape_rules(self) -> list[Rule]:
        """These come before all else, which counts on the ranks."""
        return list(_shape_rules(self))

    @cached_property
    def rules(self) -> list[Rule]:
        rules: list[Rule] = []
        if signature := self.signature:
            for k, parameter in enumerate(signature.parameters):
                rules += _strided_tensor_rules(k, parameter, self.label(k)) if parameter.is_tensor else ()
                rules += (_array_rules if parameter.shape else _parameter_rules)(k, parameter, self.label(k))
            rules += _overlap_rules(signature)
            for k, parameter in enumerate(signature.parameters):
                rules += _tensor_rules(k, signature, self.label(k)) if parameter.tensor else ()
            if (size := signature.cluster) > 1:
                problem = f"has {{shown(x)}} workgroups along x: no whole number of clusters of {size}"
                fix = f"round it up to a multiple of {size}; a grid counts workgroups"
                rules.append(Rule(f"x % {size} == 0", f"the grid of {self.entry.name}", problem, fix))
        most_x, most_y, most_z = MAX_GRID
        test = f"x <= {most_x} and y <= {most_y} and z <= {most_z} or not x * y * z"
        problem = "is too large: ({shown(x)}, {shown(y)}, {shown(z)})"
        fix = f"keep it within {MAX_GRID}, with larger workgroups or more work for each thread"
        return [*rules, Rule(test, f"the grid of {self.entry.name}", problem, fix)]

    @cached_property
    def fields(self) -> list[Field]:
        if (signature := self.signature) is None:
            return [Field(f"bits{k}", f"{p.size}s") for k, p in enumerate(self.entry.parameters)]
        fields = []
        for k, parameter in enumerate(signature.parameters):
            if parameter.shape:
                axes = range(len(parameter.shape))
                fields += [Field(f"address{k}", "Q"), *(Field(f"view{k}.shape[{i}]", "Q") for i in axes)]
                fields += [Field(f"view{k}.strides[{i}]", "q") for i in axes]
            elif parameter.access:
                fields += [Field(f"address{k}", "Q"), Field(f"size{k}", "Q")]
            elif parameter.type.is_struct:
                for type, at, _ in scalars_of(parameter.type):
                    fields.append(Field(f"bits{k}[{at}:{at + type.size}]", f"{type.size}s"))
            else:
                fields.append(Field(f"bits{k}", f"{parameter.type.size}s"))
        fields += [Field("status", "Q")] * len(signature.hidden)
        for wanted in signature.tensor_maps:
            k, tensor = wanted.buffer, signature.parameters[wanted.buffer]
            holds_sums = tensor.access == "inout" and tensor.type is F32
            source = f"tensor_map(address{k}, {_axes(k, signature)}, {wanted.rows}, {holds_sums})"
            fields.append(Field(source, f"{TENSOR_MAP_BYTES}s"))
        return fields

    @cached_property
    def _readers(self) -> dict[str, str]:
        """Each name of an argument, as an expression about the `values`."""
        readers = {}
        for k, parameter in enumerate(self.parameters):
            value = f"values[{k}]"
            if not isinstance(parameter, Parameter):
                readers[f"bits{k}"] = f"raw_bits({value})"
            elif parameter.access:
                readers |= {f"address{k}": f"{value}.address", f"size{k}": f"{value}.size"}
                readers[f"on_host{k}"] = f"{value}.device == HOST"
                readers |= {f"view{k}": f"{value}.geometry"} if k in self.arrays else {}
                readers |= {f"absent{k}": f"{value}.library is ABSENT"} if k in self.optional else {}
            else:
                readers[f"bits{k}"] = value
                readers[f"number{k}"] = (
                    f"int.from_bytes({value}, 'little', signed={parameter.type.is_signed})"
                )
        return readers

    @cached_property
    def _names(self) -> Callable[[Sequence[Value]], dict[str, Any]]:
        items = "".join(f"{name!r}: {reader}, " for name, reader in self._readers.items())
        return _function("values", f"{{{items}**FUNCTIONS}}")

    @cached_property
    def _all_rules(self) -> CodeType:
        return _compiled(" and ".join(f"({rule.test})" for rule in self.rules))

    def check(self, values: Sequence[Value], grid: Extent | None) -> Extent:
        """Raises for the first rule that is broken. Returns the grid, worked out if none was given."""
        names = self._names(values)
        _enforce(self.shape_rules, names)
        if grid is None:
            if self.covering_grid is None:
                reason = "it is not an element-wise kernel" if self.signature else "it has no vyre signature"
                fix = "say how many workgroups to run, as in grid=4 or grid=(4, 2)"
                raise LaunchError(f"{self.entry.name} needs a grid, since {reason}", fix)
            grid = eval(_compiled(self.covering_grid), names)
        names["x"], names["y"], names["z"] = grid
        if not eval(self._all_rules, names):
            _enforce(self.rules, names)
        return grid

    @cached_property
    def pack(self) -> Callable[[Sequence[Value], int, MapEncoder], list[bytes]]:
        """Gives the bytes of each field, from the values, `status` and `tensor_map`."""
        fields = ", ".join(f"pack({code!r}, {source})" for source, code in self.fields)
        inlined = re.sub(r"\w+", lambda word: self._readers.get(word[0], word[0]), fields)
        return _function("values, status, tensor_map", f"[{inlined}]")


def _raw_bits(value: Value) -> bytes:
    return value if isinstance(value, bytes) else value.address.to_bytes(8, "little")


def _function(parameters: str, expression: str) -> Callable[..., Any]:
    """Straight-line code, since a plan launches hundreds of chunks with hundreds of arguments each."""
    known = {
        "ABSENT": ABSENT,
        "FUNCTIONS": FUNCTIONS,
        "HOST": HOST,
        "pack": struct.pack,
        "raw_bits": _raw_bits,
    }
    function: Callable[..., Any] = eval(_compiled(f"lambda {parameters}: {expression}"), known)
    return function


@lru_cache(maxsize=1024)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<vyre launch rule>", "eval")


def _enforce(rules: Sequence[Rule], names: dict[str, Any]) -> None:
    for rule in rules:
        if not eval(_compiled(rule.test), names):
            problem, fix = (eval(f"f{text!r}", names) for text in (rule.problem, rule.fix))
            raise LaunchError(f"{rule.subject} {problem}", fix)


def _layout(k: int, parameter: Parameter) -> str:
    if parameter.is_tensor:
        return f"tensor_layout(view{k}.layouts[1])"
    layout = f"view{k}.layouts[not address{k} % {VECTOR_BYTES}]" if parameter.shape else ""
    if parameter.optional:
        return f"ABSENT_LAYOUT if absent{k} else optional_layout(size{k} > 0, {layout})"
    return layout


def _fit(k: int, parameter: Parameter, threads: str) -> str:
    length, is_aligned = f"size{k}", f"not address{k} % {VECTOR_BYTES}"
    if parameter.shape:
        length = f"view{k}.shape[-1]"
        is_aligned += f" and view{k}.contiguous > 0 and not view{k}.pitches[1] % {VECTOR_BYTES}"
    return f"(4 * {length} >= 3 * {threads}) * (1 + ({is_aligned}))"


def _shape_rules(spec: LaunchSpec) -> Iterator[Rule]:
    first_uses: dict[str, tuple[int, int]] = {}
    # Required arrays come first, so that each name is bound by one that is there.
    for k, parameter in sorted(spec.arrays.items(), key=lambda item: item[1].optional):
        unless_absent = f" or absent{k}" * parameter.optional
        subject, rank = f"{spec.label(k)} is `{parameter.declared}`,", len(parameter.shape)
        problem = f"and was given an array of shape {{view{k}.shape}}"
        fix = f"pass an array with {rank} ax{'i' if rank == 1 else 'e'}s, reshaped if need be"
        yield Rule(f"len(view{k}.shape) == {rank}", subject, problem, fix)
        for axis, extent in enumerate(parameter.shape):
            here = f"view{k}.shape[{axis}]"
            if isinstance(extent, int):
                fix = f"pass an array whose axis {axis} has {extent} elements"
                yield Rule(f"{here} == {extent}{unless_absent}", subject, problem, fix)
            elif extent and (first := first_uses.setdefault(extent, (k, axis))) != (k, axis):
                rule = _same_extent(spec, extent, first, (k, axis))
                yield rule._replace(test=rule.test + unless_absent)


def _same_extent(spec: LaunchSpec, name: str, first: tuple[int, int], second: tuple[int, int]) -> Rule:
    (i, a), (j, b) = first, second
    test = f"view{i}.shape[{a}] == view{j}.shape[{b}]"
    places = " and ".join(f"axis {axis} of `{spec.parameters[k].name}`" for k, axis in (first, second))
    problem = f"are {{view{i}.shape[{a}]}} and {{view{j}.shape[{b}]}}"
    problem += f", in shapes {{view{i}.shape}} and {{view{j}.shape}}" if i != j else ""
    fix = "pass arrays that agree; one may be transposed, or two arguments swapped"
    return Rule(test, f"{places} are both `{name}` in {spec.entry.name}, but", problem, fix)


def _array_rules(k: int, parameter: Parameter, label: str) -> Iterator[Rule]:
    view, contiguous, align = f"view{k}", parameter.contiguous, parameter.align
    has, fix = f"has strides of {{{view}.byte_strides}} bytes", "pass a contiguous copy"
    problem = f"{has}, which are no whole elements"
    yield Rule(f"{view}.has_whole_strides or on_host{k}", label, problem, fix)
    if parameter.is_written:
        problem = f"is `{parameter.access}`, and is a broadcast or self-overlapping view: it {has}"
        yield Rule(f"not overlaps_itself({view})", label, problem, f"{fix}, in which each element is its own")
    fix += ", or drop the declaration"
    if contiguous:
        problem = f"{has}, and is declared contiguous({contiguous})"
        yield Rule(f"{view}.contiguous >= {contiguous}", label, problem, fix)
    fix = "pad its rows, or drop the declaration"
    if align != 1:
        problem = f"{has}, and is declared align({align})"
        yield Rule(f"not {view}.pitches[{contiguous}] % {align}", label, problem, fix)
    if (step := parameter.multiple_of) != 1:
        problem = f"has shape {{{view}.shape}}, and its last extent is declared multiple_of({step})"
        yield Rule(f"not {view}.shape[-1] % {step}", label, problem, fix)
    yield from _parameter_rules(k, attrs.evolve(parameter, multiple_of=1), label)


def _parameter_rules(k: int, parameter: Parameter, label: str) -> Iterator[Rule]:
    if (step := parameter.multiple_of) != 1:
        declared = f"and is declared multiple_of({step})"
        if parameter.access:
            fix = "pad the array, or drop the declaration"
            yield Rule(f"not size{k} % {step}", label, f"has {{size{k}}} elements, {declared}", fix)
        else:
            fix = f"pass a multiple of {step}, or drop the declaration"
            yield Rule(f"not number{k} % {step}", label, f"is {{number{k}}}, {declared}", fix)
    if parameter.access:
        alignment = math.lcm(parameter.align, parameter.type.alignment)
        yield _aligned(
            k, alignment, label, f"must be aligned to {alignment} bytes, and starts at {{address{k}:#x}}"
        )


def _aligned(k: int, alignment: int, label: str, problem: str) -> Rule:
    # A host array is copied to an aligned address, wherever it lies itself.
    test = f"not address{k} % {alignment} or on_host{k} or not size{k}"
    return Rule(test, label, problem, "pass a fresh array rather than a slice of one")


def _place(k: int, parameter: Parameter) -> tuple[str, str, str]:
    """Where a buffer's bytes start and end, and its `Geometry`."""
    if parameter.shape:
        return f"address{k} + view{k}.start", f"address{k} + view{k}.end", f"view{k}"
    size = parameter.type.size
    return f"address{k}", f"address{k} + size{k} * {size}", f"geometry((size{k},), None, {size})"


def _overlap_rules(signature: Signature) -> Iterator[Rule]:
    buffers = [(k, parameter) for k, parameter in enumerate(signature.parameters) if parameter.access]
    written = [(k, parameter) for k, parameter in buffers if parameter.is_written]
    for (i, a), (j, b) in itertools.product(written, buffers):
        if b.is_written and j <= i:
            continue
        (a_start, a_end, a_view), (b_start, b_end, b_view) = _place(i, a), _place(j, b)
        test = f"{a_end} <= {b_start} or {b_end} <= {a_start} or not size{i} * size{j}"
        if a.shape or b.shape:
            test += f" or not overlap({a_view}, {b_view}, address{j} - address{i})"
        test += "".join(f" or absent{k}" for k, parameter in ((i, a), (j, b)) if parameter.optional)
        first, second = (a, b) if i < j else (b, a)
        subject = f"arguments `{first.name}` and `{second.name}` of {signature.name}"
        fix = "pass a copy of one; to work in place, declare a single `inout` buffer"
        yield Rule(test, subject, "overlap, and one of them is writable", fix)


def _extents(k: int, signature: Signature) -> list[str]:
    """A tensor's rows and columns."""
    names = [parameter.name for parameter in signature.parameters]
    extents = signature.parameters[k].tensor
    return [f"number{names.index(extent)}" if isinstance(extent, str) else str(extent) for extent in extents]


def _axes(k: int, signature: Signature) -> str:
    """A tensor's shape, and its strides in bytes."""
    if (parameter := signature.parameters[k]).is_tensor:
        return f"view{k}.shape, view{k}.byte_strides"
    (rows, cols), size = _extents(k, signature), parameter.type.size
    return f"({rows}, {cols}), ({cols} * {size}, {size})"


def _strided_tensor_rules(k: int, parameter: Parameter, label: str) -> Iterator[Rule]:
    """These precede the rules of an N-d array, whose fixes would name facts that `tensor` only implies."""
    view, subject, step = f"view{k}", f"{label} is a tensor,", TENSOR_ALIGNMENT // parameter.type.size
    shape, strides = f"and has shape {{{view}.shape}}", f"and has strides of {{{view}.byte_strides}} bytes"
    fix = "give it extents from 1 to 2^30; skip the launch if it is empty"
    yield Rule(f"size{k} and max({view}.shape) <= {MAX_TENSOR_EXTENT}", subject, shape, fix)
    fix = "pass a copy whose last axis is contiguous; or pass its transpose, and use transposed(tile)"
    yield Rule(f"{view}.contiguous", subject, f"{strides}, so its last axis is not contiguous", fix)
    test = f"not {view}.start and max({view}.byte_strides) < {_MAX_TENSOR_STRIDE}"
    yield Rule(test, subject, f"{strides}, which must be from 0 to 2^40", "pass a contiguous copy")
    fix = f"pad its rows to a multiple of {step} elements"
    problem = f"{strides}, so its rows are not aligned to {TENSOR_ALIGNMENT} bytes"
    yield Rule(f"not {view}.pitches[1] % {TENSOR_ALIGNMENT}", subject, problem, fix)
    if parameter.is_written:
        problem = f"{shape}; a tile_store writes rows in whole pieces of {TENSOR_ALIGNMENT} bytes"
        yield Rule(f"not {view}.shape[-1] % {step}", subject, problem, fix)


def _tensor_rules(k: int, signature: Signature, label: str) -> Iterator[Rule]:
    parameter, (rows, cols) = signature.parameters[k], _extents(k, signature)
    subject = f"{label} is a tensor({', '.join(map(str, parameter.tensor))}),"
    here = f"here {{{rows}}} x {{{cols}}}"
    test = f"0 < {rows} <= {MAX_TENSOR_EXTENT} and 0 < {cols} <= {MAX_TENSOR_EXTENT}"
    yield Rule(test, subject, here, "give it from 1 to 2^30 rows and columns; skip the launch if it is empty")
    fix = f"pass an array of at least {{{rows} * {cols}}} elements, or the shape that it has"
    yield Rule(f"{rows} * {cols} <= size{k}", subject, f"{here}, and has only {{size{k}}} elements", fix)
    step, not_aligned = TENSOR_ALIGNMENT // parameter.type.size, f"not aligned to {TENSOR_ALIGNMENT} bytes"
    fix = f"pad its rows to a multiple of {step} elements"
    yield Rule(f"not {cols} % {step}", subject, f"{here}, so its rows are {not_aligned}", fix)
    problem = f"{here}, and starts at {{address{k}:#x}}, which is {not_aligned}"
    yield _aligned(k, TENSOR_ALIGNMENT, subject, problem)
