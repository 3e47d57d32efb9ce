"""A loaded PTX module."""

from __future__ import annotations

import attrs

from vyre_py.errors import Source
from vyre_py.simulator.decoding.control_flow import Block
from vyre_py.simulator.decoding.symbols import Variable
from vyre_py.simulator.machine.memory import Region
from vyre_py.simulator.machine.state import Dim3


@attrs.frozen(eq=False)
class Entry:
    """A kernel. `shared` is the shared variables that it or its callees name."""

    name: str
    parameters: tuple[Variable, ...]
    required_block: Dim3 | None
    most_threads: int | None
    most_registers: int | None
    shared: tuple[Variable, ...] = attrs.field(repr=False)
    start: Block = attrs.field(repr=False)
    local_size: int = attrs.field(repr=False)
    registers: int = attrs.field(repr=False)
    contends: bool = attrs.field(repr=False)


@attrs.frozen(eq=False)
class PtxModule:
    """The kernels of one PTX text, and the variables that persist between their launches."""

    source: Source = attrs.field(repr=False)
    target: str
    entries: dict[str, Entry]
    addresses: dict[Variable, int] = attrs.field(repr=False)
    regions: dict[str, list[Region]] = attrs.field(repr=False)
