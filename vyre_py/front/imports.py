"""Finds and reads the files that a text imports. It needs no parser, so that a cache hit does not either."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import attrs

from vyre_py.errors import ParseError, Source, Span, nearest, printable
from vyre_py.front import files
from vyre_py.ir.limits import MAX_IMPORT_DEPTH

STD = Path(__file__).resolve().parents[1] / "std"

_GAP = r"(?>[\s\ufeff]|#[^\n]*+)*+"
_TEXT = r'"(?>[^"\\\n]|\\.)*+"'
_IMPORT = re.compile(rf"#[^\n]*+|{_TEXT}|\bimport\b{_GAP}(?:({_TEXT})|std{_GAP}\.{_GAP}(\w++))")


@attrs.frozen(eq=False, repr=False)
class File:
    """A text, and all that it imports, as they were at one moment."""

    source: Source
    imports: dict[str, File]
    """By what follows `import`: `std.random`, or a path in its quotes."""
    digest: str
    """Covers the names and texts of them all."""


def gather(source: Source) -> File:
    """Paths start from the folder of `source.name`, or for a name such as `<string>` from the current one."""
    if "import" not in source.text:
        return _file(source, {})
    is_named = not source.name.startswith("<") and "\0" not in source.name
    return _Reader().gather(
        source, os.path.realpath(source.name) if is_named else os.path.join(os.curdir, "<>")
    )


def read(target: str, span: Span | None, fill: Mapping[str, str] | None) -> File:
    """What `import target;` reads, from the current folder."""
    return _Reader(fill).follow(target, "", os.curdir, span)


def std_file_with(function: str) -> str | None:
    """Such as `std.random` for `philox`."""
    declaration = re.compile(rf"^fn (?!_){re.escape(function)}\b", re.MULTILINE)
    paths = [path for path in sorted(STD.glob("*.vyre")) if declaration.search(_std_source(str(path)).text)]
    return f"std.{paths[0].stem}" if paths else None


def _file(source: Source, imports: dict[str, File]) -> File:
    parts = [source.name, *(file.digest for file in imports.values()), source.text]
    return File(
        source, imports, hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()
    )


class _Reader:
    def __init__(self, fill: Mapping[str, str] | None = None) -> None:
        self._fill = fill or {}
        self._done: dict[str, File] = {}
        self._open: dict[str, str] = {}
        """The name of each file that waits for the next, by its real path."""

    def gather(self, source: Source, path: str) -> File:
        self._open[path] = source.name
        folder = os.path.dirname(path)
        imports = {
            target: self.follow(target, source.name, folder, span) for target, span in _targets(source)
        }
        del self._open[path]
        return _file(source, imports)

    def follow(self, target: str, importer: str, folder: str, span: Span | None) -> File:
        for blank, text in self._fill.items():
            target = target.replace(blank, text)
        try:
            path = (_find_once if _is_std(folder) else _find)(target, folder)
            if path not in self._done:
                self._check_room(path)
                self._done[path] = self.gather(_source(path, target, importer), path)
        except ParseError as error:
            error.span = error.span or span
            raise
        return self._done[path]

    def _check_room(self, path: str) -> None:
        if path in self._open:
            circle = [*self._open.values()][[*self._open].index(path) :]
            message = "files import each other in a circle: " + " imports ".join([*circle, circle[0]])
            raise ParseError(printable(message), "move what they share into a file of its own")
        if len(self._open) > MAX_IMPORT_DEPTH:
            raise ParseError(f"imports are nested more than {MAX_IMPORT_DEPTH} deep", "merge some files")


def _targets(source: Source) -> Iterator[tuple[str, Span]]:
    text, line, counted = source.text, 1, 0
    for match in _IMPORT.finditer(text):
        if match.lastindex:
            start = match.start()
            line, counted = line + text.count("\n", counted, start), start
            yield match[1] or f"std.{match[2]}", Span(source, line, start - text.rfind("\n", 0, start))


def _find(target: str, folder: str) -> str:
    if target.startswith("std."):
        known = sorted(f"std.{path.stem}" for path in STD.glob("*.vyre"))
        if target not in known:
            near = nearest(target[4:], [name[4:] for name in known])
            fix = f"did you mean `std.{near}`?" if near else f"choose among {', '.join(known)}"
            fix = "remove the import: the math functions are builtins" if target == "std.math" else fix
            raise ParseError(f"there is no `{printable(target[:80])}`", fix)
        return str(STD / f"{target[4:]}.vyre")
    path = os.path.join(folder, target[1:-1])
    if not os.path.isfile(path):
        fix = "give the path from the importing file's folder, with / between its parts and .vyre at its end"
        raise ParseError(
            f"cannot import {printable(target[:200])}: no file is at {printable(path[:400])}", fix
        )
    return os.path.realpath(path)


_find_once = cache(_find)


def _is_std(path: str) -> bool:
    return path.startswith(f"{STD}{os.sep}")


def _source(path: str, target: str, importer: str) -> Source:
    if _is_std(path):
        return _std_source(path)
    name = os.path.normpath(os.path.join(os.path.dirname(importer), target[1:-1]))
    return Source(name if os.path.realpath(name) == path else path, files.read_text(path))


@cache
def _std_source(path: str) -> Source:
    return Source(f"<std/{Path(path).relative_to(STD).as_posix()}>", files.read_text(path))
