"""Reads the kernels of a cubin, and checks that it is whole: the driver is told no size, and trusts it."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from vyre_py.errors import ParseError
from vyre_py.ptx.entries import Entry, Extent, RawParameter

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_MACHINE_CUDA = 190
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE, _NO_BITS = 2, 8
_RESERVING_SECTIONS = (
    b".nv.shared",
    b".nv.local",
    b".nv.global",
    b".nv.merc.nv.shared",
    b".nv.merc.nv.global",
)
_FUNCTION, _IS_KERNEL = 2, 0x10
_SIZED_ATTRIBUTE = 4
_MAX_THREADS, _REQUIRED_BLOCK, _PARAMETER, _LARGE_PARAMETER = 0x05, 0x10, 0x17, 0x45
_STACK_BYTES, _REGISTERS = 0x12, 0x2F
_UNKNOWN = 0xFFFFFFFF


class _Contents(NamedTuple):
    sections: dict[bytes, bytes]
    kernels: dict[int, bytes]
    """Their names, by their index among the symbols."""


def read_cubin(data: object) -> dict[str, Entry]:
    fix = "pass the bytes of a whole .cubin file; PTX is loaded with load_ptx"
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise ParseError(f"the cubin is a {type(data).__name__}", fix)
    image = bytes(data)
    if not image.startswith(_ELF_64_LITTLE_ENDIAN) or image[18:20] != struct.pack("<H", _MACHINE_CUDA):
        raise ParseError("this is not a cubin", fix)
    try:
        sections, kernels = _contents(image)
        entries = [_entry(name.decode(), sections[b".nv.info." + name]) for name in kernels.values()]
        return {entry.name: entry for entry in entries}
    except (struct.error, ValueError, IndexError, KeyError):
        raise ParseError("this cubin is cut short or damaged", fix) from None


def linked_use(cubin: bytes) -> dict[str, dict[str, int]]:
    """Each kernel's `registers` and `stack_bytes`, with the functions that it calls, where they are known."""
    sections, kernels = _contents(cubin)
    use: dict[str, dict[str, int]] = {name.decode(): {} for name in kernels.values()}
    for attribute, value in _attributes(sections.get(b".nv.info", b"")):
        if attribute in (_REGISTERS, _STACK_BYTES):
            symbol, amount = struct.unpack("<II", value)
            if symbol in kernels and amount != _UNKNOWN:
                what = "registers" if attribute == _REGISTERS else "stack_bytes"
                use[kernels[symbol].decode()][what] = amount
    return use


def _slice(image: bytes, start: int, size: int) -> bytes:
    if start + size > len(image):
        raise ValueError("past the end")
    return image[start : start + size]


def _string(table: bytes, start: int) -> bytes:
    return table[start : table.index(b"\0", start)]


def _contents(image: bytes) -> _Contents:
    segments_at, sections_at = struct.unpack_from("<QQ", image, 32)
    segment_size, segments, _, count, names_index = struct.unpack_from("<5H", image, 54)
    _slice(image, segments_at, segment_size * segments)
    # With very many sections, these two numbers are kept in the first.
    first = _SECTION.unpack(_slice(image, sections_at, _SECTION.size))
    count, names_index = count or first[5], first[6] if names_index == 0xFFFF else names_index
    headers = list(_SECTION.iter_unpack(_slice(image, sections_at, count * _SECTION.size)))
    names = _slice(image, *headers[names_index][4:6])
    contents = {}
    for name_at, kind, _, _, start, size, *_ in headers[1:]:
        name = _string(names, name_at)
        if kind != _NO_BITS and not name.startswith(_RESERVING_SECTIONS):
            contents[name] = _slice(image, start, size)
    kernels = {}
    for _, kind, _, _, start, size, link, *_ in headers:
        if kind != _SYMBOL_TABLE:
            continue
        strings = _slice(image, *headers[link][4:6])
        symbols = _SYMBOL.iter_unpack(_slice(image, start, size))
        for index, (name_at, info, other, section, _, _) in enumerate(symbols):
            if info & 0xF == _FUNCTION and other & _IS_KERNEL and section:
                kernels[index] = _string(strings, name_at)
    return _Contents(contents, kernels)


def _attributes(info: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, position)
        position += 4
        if form == _SIZED_ATTRIBUTE:
            yield attribute, _slice(info, position, size)
            position += size


def _entry(name: str, info: bytes) -> Entry:
    sizes = {}
    required: Extent | None = None
    most = 1024
    for attribute, value in _attributes(info):
        if attribute in (_PARAMETER, _LARGE_PARAMETER):
            _, ordinal, _, packed = struct.unpack("<IHHI", value)
            sizes[ordinal] = packed >> 18 if attribute == _PARAMETER else packed & 0xFFFF
        elif attribute == _REQUIRED_BLOCK:
            x, y, z = struct.unpack("<3I", value)
            required = x, y, z
        elif attribute == _MAX_THREADS:
            most = math.prod(struct.unpack("<3I", value))
    parameters = tuple(RawParameter(f"{name}_param_{k}", sizes[k]) for k in range(len(sizes)))
    return Entry(name, parameters, None, required, most)
