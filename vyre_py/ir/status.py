"""The status record, through which a kernel reports a fault and prints, and what the host makes of it.

The host zeroes the header, sets the capacity, and passes the record's address. All is little-endian.
The layout belongs to the signature format: stored PTX depends on it.
"""

from __future__ import annotations

from collections.abc import Iterable

from vyre_py.errors import KernelFault, Span, printable
from vyre_py.ir.numbers import format_number, from_bits
from vyre_py.ir.signature import Site

FAULT = 0
"""u32: 1 + the position in `Signature.sites` of the first fault, or 0."""
GRID_BARRIER = 4
"""u32: the counter of `grid_barrier()`, in a kernel that can trap."""
THREAD = 8
"""Three u64: the global id of the thread at fault."""
INDEX = 32
"""u64: the bits of the index that was out of range."""
EXTENT = 40
"""u64: the extent that it was checked against."""
PRINT_USED = 48
"""u64: the words that prints have asked for, which may pass the capacity."""
PRINT_CAPACITY = 56
"""u64: the words that follow the header."""
HEADER_BYTES = 64
"""Then come the prints, in u64 words: 1 + the site's position, and the bits of each lane of each argument.

A print that does not fit whole writes nothing but a 0 in its first word, if that word fits.
"""


def printed_line(site: Site, lane_bits: Iterable[int]) -> str:
    """The text of a print, given the bits of each lane of each argument."""
    bits = iter(lane_bits)
    text = [site.texts[0]]
    for type, after in zip(site.types, site.texts[1:], strict=True):
        lanes = [format_number(type.element, from_bits(type.element, next(bits))) for _ in range(type.lanes)]
        text += [lanes[0] if type.lanes == 1 else f"({', '.join(lanes)})", after]
    return "".join(text)


def site_fault(
    site: Site, span: Span | None, thread: tuple[int, int, int], index_bits: int = 0, extent: int = 0
) -> KernelFault:
    """The error for a trap, a failed assert or an access out of range; the same on every device."""
    text = site.texts[0]
    if site.kind == "bounds":
        index = from_bits(site.types[0], index_bits)
        axis = "" if site.axis is None else f" on axis {site.axis}"
        message = (
            f"thread {thread} accessed `{printable(text)}` out of range{axis}: index {index}, extent {extent}"
        )
        if 0 <= index < extent:
            message += ", which the later lanes pass"
        fix = 'check the index first, read with load_or, or compile with bounds="zero"'
        return KernelFault(message, fix, span, kind="bounds", thread=thread)
    what = "trapped" if site.kind == "trap" else "failed an assert"
    fix = "give the kernel the input that it expects, or correct the condition"
    message = f"thread {thread} {what}: {printable(text)}"
    return KernelFault(message, fix, span, kind=site.kind, text=text, thread=thread)
