"""Runs the launches of a file test, and checks its refusals."""

from __future__ import annotations

import io
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from vyre_py import runtime
from vyre_py.errors import KernelFault, ParseError, Source, Span, ValidationError
from vyre_py.front.parser import parse
from vyre_py.gate import check
from vyre_py.ir.nodes import Kernel, Program
from vyre_py.ir.signature import Parameter
from vyre_py.ir.structs import scalars_of
from vyre_py.runtime.arrays.strides import c_strides
from vyre_py.testing.filetest.launches import Array, Fault, Launch, Options
from vyre_py.testing.filetest.words import ANY, array_of, bits_in, is_nan, read_bits, spell
from vyre_py.testing.strided import has_written_gaps, strided_copy

_UNSET_BYTE = 0xA5


@attrs.frozen
class FileTest:
    source: Source
    launches: list[Launch]
    refusals: list[Options]
    findings: list[tuple[int, str]]
    """The line and code of each."""

    def check_refusals(self) -> None:
        """Raises `AssertionError` unless the gate finds exactly what is marked."""
        for options in self.refusals:
            found, account = [], "The program is accepted."
            try:
                check(self.program(), options.config, options.sm or 90, options.subgroup_size)
            except ValidationError as error:
                found = [(each.span.line if each.span else 0, each.code) for each in error.findings]
                account = str(error)
            missing, extra = sorted({*self.findings} - {*found}), sorted({*found} - {*self.findings})
            if missing or extra:
                heading = f"{self.source.name} ({options}): not found {missing}, not marked {extra}"
                raise AssertionError(f"{heading}\n{account}")

    def run(self, device: str, sm: str | None = None) -> None:
        """Makes every launch, and raises `AssertionError` with all that differs.

        `sm` is the target of the launches that name none. Launches with equal options share a module.
        """
        kind = runtime.find_device(device).kind
        program, failures = self.program(), []
        modules: dict[Options, runtime.Module] = {}
        with ExitStack() as stack:
            for launch in self.launches:
                for options in launch.options if not launch.only or kind in launch.only else ():
                    if options not in modules:
                        launched = self._launched(program, options)
                        modules[options] = stack.enter_context(_load(launched, options, device, sm))
                    place = f"{self.source.name}:{launch.line}: {launch.kernel} on {device} ({options})"
                    turns = max([1, *(len(array.strides) for array in launch.arrays.values())])
                    for turn in range(turns):
                        where = f"{place}, strides {turn + 1} of {turns}" if turns > 1 else place
                        failures += [f"{where}: {x}" for x in self._failures(launch, modules[options], turn)]
        if failures:
            raise AssertionError("\n".join(failures))

    def program(self) -> Program:
        return parse(self.source.text, self.source.name)

    def _launched(self, program: Program, options: Options) -> Program:
        """Without the kernels that never run with these options, and so need not be valid under them."""
        names = {launch.kernel for launch in self.launches if options in launch.options}
        if names >= {*program.kernel_names} or not names <= {*program.kernel_names}:
            return program
        return Program(tuple(i for i in program.items if not isinstance(i, Kernel) or i.name in names))

    def _failures(self, launch: Launch, module: runtime.Module, turn: int) -> Iterator[str]:
        kernel = module[launch.kernel]
        assert kernel.signature is not None
        parameters = kernel.signature.parameters
        span = Span(self.source, launch.line, 1)
        if unknown := {*launch.given, *launch.expected, *launch.arrays} - {
            parameter.name for parameter in parameters
        }:
            raise ParseError(f"{launch.kernel} has no parameter `{min(unknown)}`", "correct the name", span)
        arguments = [_argument(launch, parameter, span) for parameter in parameters]
        for position, parameter in enumerate(parameters):
            if parameter.name in launch.arrays:
                arguments[position] = _laid_out(
                    arguments[position], launch.arrays[parameter.name], turn, span
                )
        fault = None
        with redirect_stdout(io.StringIO()) as printed:
            try:
                kernel(*arguments, grid=launch.grid)
            except KernelFault as error:
                fault = error
        if fault or launch.fault:
            if not (fault and launch.fault and self._is_expected(fault, launch.fault)):
                yield f"expected {launch.fault or 'no fault'}, but got {fault or 'none'}"
            return
        lines = sorted(printed.getvalue().splitlines())
        wanted = sorted(line for text in launch.prints for line in (text + "\n").splitlines())
        if lines != wanted:
            missing, extra = Counter(wanted) - Counter(lines), Counter(lines) - Counter(wanted)
            yield f"did not print {list(missing)[:5]}, and printed {list(extra)[:5]}"
        for parameter, array in zip(parameters, arguments, strict=True):
            if parameter.access:
                words = launch.expected.get(parameter.name, launch.given.get(parameter.name, []))
                yield from _differences(parameter, read_bits(parameter.type, words, span), array)
            if parameter.name in launch.arrays and has_written_gaps(array):
                yield f"something was written between or around the elements of `{parameter.name}`"

    def _is_expected(self, fault: KernelFault, wanted: Fault) -> bool:
        return (
            fault.kind == wanted.kind
            and (wanted.on or "") in self.source.line(fault.line or 0)
            and wanted.thread in (None, fault.thread)
            and wanted.text in (None, fault.text)
        )


def _load(program: Program, options: Options, device: str, sm: str | None) -> runtime.Module:
    sm, kind = options.sm or sm, runtime.find_device(device).kind
    if sm and kind == "cuda":
        ptx = runtime.compile_to_ptx(program, options.config, sm, options.subgroup_size)
        return runtime.load_ptx(ptx, device)
    return runtime.compile(program, options.config, f"{kind}:{sm}" if sm else device, options.subgroup_size)


def _argument(launch: Launch, parameter: Parameter, span: Span) -> Any:
    name, type = parameter.name, parameter.type
    if name not in launch.given and name in launch.expected and parameter.access:
        count = len(read_bits(type, launch.expected[name], span)) // len(scalars_of(type))
        return np.full(count * type.size, 1 if type.kind == "bool" else _UNSET_BYTE, "u1").view(type.dtype)
    bits = read_bits(type, launch.given.get(name, [ANY] * len(scalars_of(type))), span)
    if None in bits or not (parameter.access or len(bits) == len(scalars_of(type))):
        fix = f"add the line `#:   {name} = {'VALUES' if parameter.access else 'VALUE'}`"
        raise ParseError(f"this launch does not say what `{name}` is", fix, span)
    array = array_of(type, bits)
    return array if parameter.access else array[0]


def _laid_out(values: NDArray[Any], array: Array, turn: int, span: Span) -> NDArray[Any]:
    if values.size != math.prod(array.shape):
        message = f"this launch gives {values.size} values for the shape {array.shape}"
        raise ParseError(message, "list every element, in C order", span)
    choices = array.strides or [c_strides(array.shape, 1)]
    return strided_copy(values.reshape(array.shape), choices[turn % len(choices)], array.offset)


def _differences(parameter: Parameter, wanted: list[int | None], array: NDArray[Any]) -> Iterator[str]:
    name, got, each = parameter.name, bits_in(parameter.type, array), len(scalars_of(parameter.type))
    if len(wanted) != len(got):
        yield f"`{name}` has {array.size} elements, and {len(wanted) // each} are expected"
        return
    wrong = [
        f"{name}[{k // each}]{path} is {spell(type, bits)} ({bits:#x}), not {spell(type, right)} ({right:#x})"
        for k, (((type, _, path), bits), right) in enumerate(zip(got, wanted, strict=True))
        if right is not None and bits != right and not (is_nan(type, bits) and is_nan(type, right))
    ]
    if wrong:
        yield "; ".join(wrong[:4]) + f" ({len(wrong)} of {len(got)} differ)"
