"""Every error that vyre raises, and the source positions that they point at."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from vyre_py.forks import cached_property

_EXCERPT_WIDTH = 120
_FINDINGS_SHOWN = 100
_SHOWN_WIDTH = 80


class Source:
    """A named text whose lines end in a line feed. Fixes are spelt for its `front_end`."""

    def __init__(
        self, name: str, text: str, front_end: Literal["text", "builder", "python"] = "text"
    ) -> None:
        self.name = name
        self.text = text
        self.front_end = front_end

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    def line(self, number: int) -> str:
        return self._lines[number - 1] if 0 < number <= len(self._lines) else ""

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.name, self.text, self.front_end)


class Span(NamedTuple):
    """A position in a source. Lines and columns count from 1."""

    source: Source
    line: int
    column: int

    def __str__(self) -> str:
        return f"{printable(self.source.name)}:{self.line}:{self.column}"

    def line_from(self, other: Span | None) -> str:
        """Such as "line 7", with the file's name if `other` is in another."""
        is_near = other is None or other.source.name == self.source.name
        return f"line {self.line}" + ("" if is_near else f" of {printable(self.source.name)}")

    def excerpt(self) -> str:
        """The source line with a caret under the column, or "" if the text is not at hand."""
        text = self.source.line(self.line).rstrip()
        if not text:
            return ""
        start = max(0, self.column - _EXCERPT_WIDTH // 2) if len(text) > _EXCERPT_WIDTH else 0
        end = start + _EXCERPT_WIDTH
        before = ("..." if start else "") + printable(text[start : self.column - 1])
        after = printable(text[self.column - 1 : end]) + ("..." if end < len(text) else "")
        return f"    {before}{after}\n    {' ' * len(before)}^"


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.replace("\t", "    "))


def shown(value: object) -> str:
    """A short spelling of whatever a caller passed."""
    try:
        text = repr(value)
    except ValueError:  # Python spells no integer of thousands of digits.
        return "a huge number"
    return text if len(text) <= _SHOWN_WIDTH else text[: _SHOWN_WIDTH - 3] + "..."


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is probably a misspelling of."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower()[:200], by_lower, n=1, cutoff=0.65)
    return by_lower[matches[0]] if matches else None


def _render(message: str, fix: str, span: Span | None) -> str:
    head = [f"{span}: {message}", span.excerpt()] if span else [message]
    return "\n".join([*filter(None, head), f"Fix: {fix}"])


class VyreError(Exception):
    """The base of all vyre errors: what went wrong, where, and how to fix it."""

    def __init__(self, message: str, fix: str, span: Span | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self.span = span

    def __str__(self) -> str:
        return _render(self.message, self.fix, self.span)

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses have constructors of their own, which the default pickling would call wrongly.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class ParseError(VyreError):
    """Text that is not a `.vyre` program, or not PTX."""


class Finding(NamedTuple):
    """One reason for which a program is refused. `code` is stable across releases."""

    code: str
    message: str
    fix: str
    span: Span | None = None

    def __str__(self) -> str:
        return _render(f"error[{self.code}]: {self.message}", self.fix, self.span)


class ValidationError(VyreError):
    """A program, target or option that is refused. `findings` holds every reason."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        first = self.findings[0]
        super().__init__(first.message, first.fix, first.span)

    def __str__(self) -> str:
        texts = [str(finding) for finding in self.findings[:_FINDINGS_SHOWN]]
        if hidden := len(self.findings) - len(texts):
            texts.append(_render(f"{hidden} more findings are not shown", "mend those above first", None))
        return "\n\n".join(texts)


class LaunchError(VyreError):
    """Arguments or a grid that a kernel cannot be launched with. Nothing has run."""


class KernelFault(VyreError):
    """A kernel went wrong while it ran.

    `kind` names the fault ("trap", "assert", "bounds", "race", "deadlock", ...), `text` is the text of a
    trap or assert, and `thread` is the global id of the thread at fault.
    """

    def __init__(
        self,
        message: str,
        fix: str,
        span: Span | None = None,
        *,
        kind: str,
        text: str | None = None,
        thread: tuple[int, int, int] | None = None,
    ) -> None:
        super().__init__(message, fix, span)
        self.kind = kind
        self.text = text
        self.thread = thread

    @property
    def line(self) -> int | None:
        return self.span.line if self.span else None


class DeviceError(VyreError):
    """A device, its driver or the assembler is missing, or refused the work."""


class CompilerBug(VyreError):
    """vyre broke one of its own rules."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message, "this is a bug in vyre; please report it with the program", span)
