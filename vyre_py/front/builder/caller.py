"""Finds the line of Python that called the builder."""

from __future__ import annotations

import linecache
import sys
from types import CodeType, FrameType

from vyre_py.errors import Finding, Source, Span, ValidationError

_Position = tuple[int | None, int | None, int | None, int | None]


def calling_frame() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_globals.get("__package__") == __package__ and (outer := frame.f_back):
        frame = outer
    return frame


class Spans:
    """Gives the caller's position, working each out only once."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        # By identity, since hashing code takes time in proportion to its length.
        self._codes: dict[int, tuple[CodeType, list[_Position], dict[int, Span]]] = {}

    def here(self) -> Span:
        return self.of(calling_frame())

    def of(self, frame: FrameType) -> Span:
        code = frame.f_code
        if id(code) not in self._codes:
            self._codes[id(code)] = code, list(code.co_positions()), {}
        _, positions, spans = self._codes[id(code)]
        if frame.f_lasti not in spans:
            line, _, offset, _ = positions[frame.f_lasti // 2]
            spans[frame.f_lasti] = self._span(frame, line or frame.f_lineno, offset or 0)
        return spans[frame.f_lasti]

    def _span(self, frame: FrameType, line: int, offset: int) -> Span:
        name = frame.f_code.co_filename
        if name not in self._sources:
            linecache.checkcache(name)
            self._sources[name] = Source(name, "".join(linecache.getlines(name, frame.f_globals)), "builder")
        return span_at(self._sources[name], line, offset)


def span_at(source: Source, line: int, offset: int) -> Span:
    """Python gives a column as an offset in UTF-8 bytes."""
    if not source.text.isascii():
        offset = len(source.line(line).encode(errors="replace")[:offset].decode(errors="ignore"))
    return Span(source, line, offset + 1)


def misuse(message: str, fix: str, span: Span | None = None) -> ValidationError:
    return ValidationError([Finding("builder-misuse", message, fix, span or Spans().here())])


class UnknownName(ValidationError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` and notebooks can probe a builder."""

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(misuse(message, fix).findings)
