"""The host's side of the status record (see `ir.status`): a kernel's prints and its fault."""

from __future__ import annotations

import logging
import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from vyre_py.errors import KernelFault, Source, Span
from vyre_py.ir import status
from vyre_py.ir.signature import Signature

PRINT_WORDS = 1 << 17
"""Room for the prints of one launch: each takes a word, and one more for each value."""

SiteSpans = Callable[[str, int], Span | None]
"""Gives the source position of a kernel's site."""

Bytes = NDArray[np.uint8]


def has_record(signature: Signature | None) -> bool:
    return signature is not None and "status" in signature.hidden


def _print_capacity(signature: Signature) -> int:
    return PRINT_WORDS if any(site.kind == "print" for site in signature.sites) else 0


def record_bytes(signature: Signature) -> int:
    return status.HEADER_BYTES + 8 * _print_capacity(signature)


def fresh_header(signature: Signature) -> Bytes:
    header = np.zeros(status.HEADER_BYTES, np.uint8)
    struct.pack_into("<Q", header.data, status.PRINT_CAPACITY, _print_capacity(signature))
    return header


def host_record(signature: Signature) -> Bytes:
    record = np.zeros(record_bytes(signature), np.uint8)
    record[: status.HEADER_BYTES] = fresh_header(signature)
    return record


def _word(record: Bytes, offset: int) -> int:
    return int.from_bytes(record[offset : offset + 8].tobytes(), "little")


def used_bytes(signature: Signature, header: Bytes) -> int:
    """How much of a record the kernel has filled."""
    return status.HEADER_BYTES + 8 * min(_word(header, status.PRINT_USED), _print_capacity(signature))


def print_line(line: str) -> None:
    try:
        print(line)
    except UnicodeEncodeError:
        print(line.encode("ascii", "backslashreplace").decode())


def deliver(signature: Signature, record: Bytes, spans: SiteSpans | None) -> KernelFault | None:
    """Prints what the kernel printed, and returns its fault if it had one."""
    _print_all(signature, record)
    position = _word(record, status.FAULT) % 2**32 - 1
    if position < 0:
        return None
    if position >= len(signature.sites) or signature.sites[position].kind == "print":
        fix = 'run it with device="sim" to find the access that is out of range'
        return KernelFault(f"{signature.name} overwrote its own status record", fix, kind="address")
    site = signature.sites[position]
    span = spans(signature.name, position) if spans else Span(Source(f"<{signature.name}>", ""), site.line, 1)
    x, y, z = (_word(record, status.THREAD + 8 * axis) for axis in range(3))
    return status.site_fault(site, span, (x, y, z), _word(record, status.INDEX), _word(record, status.EXTENT))


def _print_all(signature: Signature, record: Bytes) -> None:
    words: list[int] = record[status.HEADER_BYTES : used_bytes(signature, record)].view("<u8").tolist()
    start = 0
    while start < len(words) and 0 < words[start] <= len(signature.sites):
        site = signature.sites[words[start] - 1]
        end = start + 1 + sum(type.lanes for type in site.types)
        if site.kind != "print" or end > len(words):
            break
        print_line(status.printed_line(site, words[start + 1 : end]))
        start = end
    if start < _word(record, status.PRINT_USED):
        logging.getLogger("vyre_py").warning(
            "vyre: %s printed more than fits, and lines were lost. Fix: print from fewer threads",
            signature.name,
        )
