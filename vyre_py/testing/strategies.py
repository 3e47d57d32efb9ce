"""Hypothesis strategies: whole programs with their inputs, inputs for a given kernel, and values."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vyre_py.errors import VyreError
from vyre_py.gate.targets import find_target
from vyre_py.ir.config import DispatchConfig, bad_option, whole_number
from vyre_py.ir.types import SCALARS, VALUE_TYPES, ValueType
from vyre_py.pyfront.builtins import type_named_by
from vyre_py.runtime.compiling.compiler import Compilation, ProgramOrPath
from vyre_py.runtime.module import Dimensions
from vyre_py.runtime.python_kernel import PythonKernel
from vyre_py.testing.compare import with_own_options
from vyre_py.testing.flow import ADDRESSES, Flow
from vyre_py.testing.fuzzing.case import Case
from vyre_py.testing.fuzzing.choices import Choices
from vyre_py.testing.fuzzing.edges import CORE, edge_bits, from_patterns
from vyre_py.testing.fuzzing.expressions import PAIRS
from vyre_py.testing.fuzzing.programs import DEFAULT_SIZE, any_options, generate
from vyre_py.testing.inputs import Inputs, make_inputs

try:
    from hypothesis import strategies as st
except ImportError:
    raise VyreError("the strategies need hypothesis", 'pip install "hypothesis>=6.100"') from None

__all__ = ["Case", "Inputs", "inputs", "programs", "values"]

_LARGEST_SIZE = 400
"""Hypothesis gives up on an example that takes many more choices."""
_MOST_PLANTED = 24


def programs(size: int = DEFAULT_SIZE) -> st.SearchStrategy[Case]:
    """Valid programs, free of races, each with arguments on which every device must give the same bits.

    A program's length grows with `size`.
    """
    return _programs(whole_number("size", size, 1, _LARGEST_SIZE))


@st.composite
def _programs(draw: st.DrawFn, size: int) -> Case:
    choose = Choices(lambda count: draw(st.integers(0, count - 1)))
    options, focus = any_options(choose), choose.pick(PAIRS)
    return generate(choose, "generated", options, focus, size, has_arrays=choose.chance(50))


def values(type: object) -> st.SearchStrategy[Any]:
    """NumPy scalars of a type such as "f32", `vy.f32` or `np.float32`, most of them edge values."""
    scalar = VALUE_TYPES.get(type) if isinstance(type, str) else type_named_by(type)
    if scalar is None or scalar not in SCALARS:
        raise bad_option(f"there is no scalar type {type!r}", "choose " + ", ".join(map(str, SCALARS)))
    edges, most = edge_bits(scalar), 1 if scalar.kind == "bool" else scalar.unsigned.max
    bits = st.sampled_from(edges[:CORE]) | st.sampled_from(edges) | st.integers(0, most)
    return bits.map(lambda pattern: from_patterns(scalar, [pattern])[0])


def inputs(
    program: ProgramOrPath | PythonKernel,
    kernel: str | None = None,
    *,
    grid: Dimensions = None,
    config: DispatchConfig | None = None,
    subgroup_size: int | None = None,
) -> st.SearchStrategy[Inputs]:
    """Arguments and a grid for a kernel, with edge values among its data.

    Every stated fact holds. Sizes, indices and counters stay such that the kernel has real work.
    """
    program, config, subgroup_size = with_own_options(program, config, subgroup_size)
    descriptor = Compilation(program, config, find_target("sm_90a"), subgroup_size).descriptor
    names = list(descriptor.kernels)
    if kernel not in names and (kernel is not None or len(names) > 1):
        message = "the program has several kernels" if kernel is None else f"there is no kernel {kernel!r}"
        raise bad_option(message, f"name one of {', '.join(names[:20])}")
    name = kernel or names[0]
    checked = descriptor.kernels[name]
    flow = Flow(checked.function)
    counters = flow.atomics_on()
    data = [
        (position, declared)
        for position, declared in enumerate(checked.signature.parameters)
        if (parameter := checked.function.parameters[position]) not in counters
        and (declared.type.is_float or (declared.access and ADDRESSES not in flow.reached_from([parameter])))
    ]

    @st.composite
    def planted(draw: st.DrawFn) -> Inputs:
        made = make_inputs(descriptor, name, draw(st.integers(0, 2**32 - 1)), grid)
        arguments = list(made.arguments)
        for position, declared in data:
            if declared.access:
                _plant(draw, declared.type, arguments[position])
            elif draw(st.booleans()):
                arguments[position] = draw(values(declared.type))
        return Inputs(tuple(arguments), made.grid)

    return planted()


def _plant(draw: st.DrawFn, type: ValueType, array: NDArray[np.generic]) -> None:
    places = st.integers(0, array.size - 1)
    for place, value in draw(st.lists(st.tuples(places, values(type)), max_size=_MOST_PLANTED)):
        array.flat[place] = value
