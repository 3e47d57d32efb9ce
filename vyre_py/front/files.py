"""Reads source files as people save them."""

from __future__ import annotations

import codecs
import os

from vyre_py.errors import ParseError, printable
from vyre_py.ir.limits import MAX_SOURCE_BYTES

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SNIFFED_BYTES = 4096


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
    check_size(len(data), name)
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    head = data[:_SNIFFED_BYTES]
    if encoding is None and head.count(0) * 4 > len(head):
        # Mostly ASCII in UTF-16 with no mark: every other byte is zero.
        encoding = "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            message = f"{printable(name)} looks like {encoding.upper()}, but is cut short or is not text"
            raise ParseError(message, "save the source again, as UTF-8") from None
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return normalise(text)


def normalise(text: str) -> str:
    """`text` with line feeds, and without a byte order mark or an old editor's end-of-file mark."""
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def check_size(size: int, name: str) -> None:
    if size > MAX_SOURCE_BYTES:
        message = f"{printable(name)} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB"
        raise ParseError(message, "split the program, and pass large data in buffers")
