"""Launches to the text of a file test."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from vyre_py.ir.config import DispatchConfig
from vyre_py.ir.nodes import Program
from vyre_py.ir.signature import Signature
from vyre_py.testing.filetest.launches import Array, Launch, Options
from vyre_py.testing.filetest.words import spell_values

_WIDTH = 110


def record(
    signature: Signature,
    before: Sequence[Any],
    after: Sequence[Any],
    grid: int | Sequence[int] | None = None,
    config: DispatchConfig | None = None,
    sm: str | None = None,
) -> Launch:
    """The launch that is given the arguments `before`, and must leave them as `after`."""
    options = Options(config or DispatchConfig(), sm, signature.subgroup_size)
    extents = None if grid is None else tuple(np.atleast_1d(grid).tolist())
    launch = Launch(signature.name, [options], extents)
    for parameter, given, left in zip(signature.parameters, before, after, strict=True):
        launch.given[parameter.name] = spell_values(parameter.type, given)
        if parameter.shape:
            strides = tuple(stride // given.itemsize for stride in given.strides)
            lowest = np.lib.array_utils.byte_bounds(given)[0]
            launch.arrays[parameter.name] = Array(given.shape, (strides,), lowest % 16 // given.itemsize)
        if parameter.is_written:
            launch.expected[parameter.name] = spell_values(parameter.type, left)
    return launch


def write(program: Program | str, launches: Iterable[Launch], comment: str = "") -> str:
    """The text of a file test."""
    heading = "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines())
    blocks = ["\n".join(_launch_lines(each, options)) for each in launches for options in each.options]
    return heading + "\n\n".join([str(program).rstrip(), *blocks]) + "\n"


def _launch_lines(launch: Launch, options: Options) -> Iterator[str]:
    yield f"#: run {launch.kernel}{_spell_options(grid=launch.grid, only=launch.only or None)} {options}"
    for name, array in launch.arrays.items():
        strides = " strides=" * bool(array.strides) + "|".join(",".join(map(str, s)) for s in array.strides)
        yield f"#:   array {name}{_spell_options(shape=array.shape)}{strides} offset={array.offset}"
    for sign, values in (("=", launch.given), ("->", launch.expected)):
        for name, words in values.items():
            start = f"#:   {name} {sign} "
            width = max(_WIDTH - len(start), 1)
            rows = textwrap.wrap(" ".join(words), width, break_long_words=False, break_on_hyphens=False)
            yield from ((start + row).rstrip() for row in rows or [""])
    yield from (f"#:   prints {json.dumps(text)}" for text in launch.prints)
    if fault := launch.fault:
        yield f"#:   fault {fault.kind}{_spell_options(on=fault.on, thread=fault.thread, text=fault.text)}"


def _spell_options(**named: str | tuple[object, ...] | None) -> str:
    return "".join(
        f" {name}={json.dumps(value) if isinstance(value, str) else ','.join(map(str, value))}"
        for name, value in named.items()
        if value is not None
    )
