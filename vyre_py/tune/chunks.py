"""A kernel cut into chunks, with their code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import attrs

from vyre_py.errors import Source, Span
from vyre_py.ir.config import DispatchConfig
from vyre_py.ir.signature import Signature
from vyre_py.runtime.compiling.assembler import Resources

if TYPE_CHECKING:
    from vyre_py.ir.nodes import Program

GRID_ARGUMENTS = tuple(f"@{what}_{axis}" for what in ("first", "grid") for axis in "xyz")
"""The first workgroup of a wave, and the size of the whole grid."""

_LONGEST_KEPT_LINE = 400


def scratch_argument(type_name: str) -> str:
    return f"@scratch_{type_name}"


class Origin(NamedTuple):
    """A position in the kernel's source, with only its own line of that source."""

    file: str
    line: int
    column: int
    text: str

    @classmethod
    def of(cls, span: Span) -> Origin:
        text = span.source.line(span.line)
        return cls(span.source.name, span.line, span.column, text if len(text) <= _LONGEST_KEPT_LINE else "")

    def span(self) -> Span:
        return Span(Source(self.file, "\n" * (self.line - 1) + self.text), self.line, self.column)


@attrs.frozen(repr=False)
class Chunk:
    """One of the kernels that a plan runs in turn. Without an assembler it has no `cubin` or `resources`."""

    name: str
    source: str
    arguments: tuple[str, ...]
    """For each parameter, the name of one of the whole kernel's, or with an @ what the launcher supplies."""
    constants: tuple[str, ...]
    """The constants and types in `source` that the plan's configuration overrides."""
    origins: Mapping[int, Origin]
    """Where each line of `source` that may fault came from."""
    ptx: str = ""
    cubin: bytes | None = None
    resources: Resources | None = None

    @property
    def program(self) -> Program:
        from vyre_py.front.parser import parse

        return parse(self.source, f"<{self.name}>")

    def config(self, whole: DispatchConfig) -> DispatchConfig:
        return attrs.evolve(whole, constants={name: whole.constants[name] for name in self.constants})

    def __repr__(self) -> str:
        return f"<Chunk {self.name}>"


@attrs.frozen(repr=False)
class PlanContents:
    """All that is stored of a `Plan`, and all that its launch needs."""

    signature: Signature
    config: DispatchConfig
    sm: str
    chunk: int
    chunks: tuple[Chunk, ...]
    scratch: Mapping[str, int]
    """The slots that each thread has in scratch memory, by the name of their scalar type."""
