"""Reads source files as people save them."""

from __future__ import annotations

import codecs
import math
import os
from typing import NamedTuple

from vyre_py.errors import ParseError, printable
from vyre_py.ir.limits import MAX_SOURCE_BYTES

# Latin-1 takes any byte, so comments may be in a code page that Windows-1252 has holes for.
_ENCODINGS = ["ascii", "utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be", "cp1252", "latin_1"]


class Saved(NamedTuple):
    """A file's bytes are `mark + text.encode(encoding)`."""

    mark: bytes
    text: str
    encoding: str


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, its lines ending in line feeds."""
    if not isinstance(path, (str, os.PathLike)):
        raise ParseError(f"expected the path of a file, not a {type(path).__name__}", "give a str or a Path")
    name = os.fsdecode(path)
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        fix = "to compile text, use vy.parse" if "{" in name else "check the path and its permissions"
        if "{" in name and "\n" in name:
            raise ParseError("expected a path, but found source text", fix) from None
        raise ParseError(f"cannot read {printable(name[:200])}: {reason}", fix) from None
    return decode(data, name)


def decode(data: bytes, name: str) -> str:
    return normalise(as_saved(data, name).text)


def as_saved(data: bytes, name: str) -> Saved:
    check_size(len(data), name)
    if data.isascii() and b"\0" not in data:  # Detection would take longer than parsing.
        return Saved(b"", data.decode(), "ascii")
    from charset_normalizer import from_bytes

    body = data.removeprefix(codecs.BOM_UTF8)
    readings = from_bytes(body, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    # The library ranks readings as prose, which code with symbols is not. A wrong one has fewer spaces.
    encoding = max(readings, key=lambda reading: str(reading).count(" ") / (len(str(reading)) or 1)).encoding
    text = body.decode(encoding)
    if text.count("\0") * 4 > len(text):
        message = f"{printable(name)} is not text, or is UTF-16 or UTF-32 that is cut short"
        raise ParseError(message, "save the source again, as UTF-8")
    return Saved(data[: len(data) - len(body)], text, encoding)


def normalise(text: str) -> str:
    """`text` with line feeds, and without a byte order mark or an old editor's end-of-file mark."""
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def check_size(size: int, name: str) -> None:
    if size > MAX_SOURCE_BYTES:
        message = f"{printable(name)} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB"
        raise ParseError(message, "split the program, and pass large data in buffers")
