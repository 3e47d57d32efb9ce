"""The external functions that the driver provides: `vprintf` and `__assertfail`."""

from __future__ import annotations

import re
import sys
from typing import Any, NamedTuple

import numpy as np

from vyre_py.simulator import access
from vyre_py.simulator.calls import places, read_frame, write_frame
from vyre_py.simulator.memory import MODULE_BASE
from vyre_py.simulator.scalars import U32, U64, round_up
from vyre_py.simulator.state import Step, Threads

_CONVERSION = re.compile(
    r"%([-+ #0]*)(\*|[0-9]{0,4})(?:\.(\*|[0-9]{0,4}))?(hh|h|ll|l|z|j|t)?([diouxXcspeEfFgGaA%])"
)
_INTEGER_BITS = {None: 32, "hh": 8, "h": 16}
_MOST_WIDTH = 9999


def _read(thread: Threads, address: int, code: str) -> Any:
    return access.load(thread, "generic", np.array([address % 2**64], np.uint64), np.dtype(code))[0].item()


def _string(thread: Threads, address: int) -> str:
    text = bytearray()
    while byte := _read(thread, address + len(text), "u1"):
        text.append(byte)
    return text.decode("utf-8", "replace")


class _Formatter:
    """Formats one thread's arguments as C's printf does."""

    def __init__(self, thread: Threads, arguments: int) -> None:
        self._thread = thread
        self._next = arguments
        self.count = 0

    def _argument(self, code: str) -> Any:
        size = int(code[1])
        self._next = round_up(self._next, size) + size
        self.count += 1
        return _read(self._thread, self._next - size, code)

    def _number(self, text: str | None) -> int | None:
        if text == "*":
            return max(-_MOST_WIDTH, min(int(self._argument("i4")), _MOST_WIDTH))
        return None if text is None else int(text or 0)

    def convert(self, match: re.Match[str]) -> str:
        flags, width_text, precision_text, length, letter = match.groups()
        if letter == "%":
            return "%"
        width, precision = self._number(width_text), self._number(precision_text)
        if precision is not None and precision < 0:
            precision = None
        layout = f"%{flags}{width or ''}"
        exact = layout if precision is None else f"{layout}.{precision}"
        if letter == "s":
            address = self._argument("u8")
            return f"{exact}s" % (_string(self._thread, address) if address else "(null)")
        if letter == "p":
            return f"{layout}s" % hex(self._argument("u8"))
        if letter == "c":
            return f"{layout}s" % chr(self._argument("u4") & 0xFF)
        if letter in "aA":
            text = re.sub(r"\.?0*p", "p", self._argument("f8").hex())
            return f"{layout}s" % (text if letter == "a" else text.upper())
        if letter in "eEfFgG":
            return str(f"{exact}{letter}" % self._argument("f8"))
        bits = _INTEGER_BITS.get(length, 64)
        value = self._argument("u8" if bits == 64 else "u4") % 2**bits
        if letter in "di" and value >> (bits - 1):
            value -= 2**bits
        return _integer_text(value, letter, flags + "-" * ((width or 0) < 0), abs(width or 0), precision)


def _integer_text(value: int, letter: str, flags: str, width: int, precision: int | None) -> str:
    """Python's `%` differs from C's on zeros, on the signs of unsigned values, and on octal."""
    digits = format(abs(value), letter if letter in "oxX" else "d")
    if precision is not None:
        digits = digits.lstrip("0").zfill(precision)
    prefix = ""
    if letter in "di":
        prefix = "-" if value < 0 else next((sign for sign in "+ " if sign in flags), "")
    elif "#" in flags and letter == "o" and not digits.startswith("0"):
        prefix = "0"
    elif "#" in flags and letter in "xX" and value:
        prefix = f"0{letter}"
    if "-" in flags:
        return (prefix + digits).ljust(width)
    if "0" in flags and precision is None:
        return prefix + digits.zfill(width - len(prefix))
    return (prefix + digits).rjust(width)


def _vprintf(threads: Threads) -> None:
    result, *offsets, _ = places([4, 8, 8])
    formats, arguments = (read_frame(threads, offset, U64.storage).tolist() for offset in offsets)
    templates: dict[int, str] = {}
    counts = np.zeros(threads.count, U32.storage)
    for position, address in enumerate(formats):
        thread = threads.subset(np.array([position]))
        if address not in templates or address < MODULE_BASE:
            templates[address] = _string(thread, address)
        formatter = _Formatter(thread, arguments[position])
        sys.stdout.write(_CONVERSION.sub(formatter.convert, templates[address]))
        counts[position] = formatter.count
    write_frame(threads, result, counts)


def _assert_fail(threads: Threads) -> None:
    thread = threads.subset(np.array([0]))
    text_at, file_at, line_at, *_ = places([8, 8, 4])
    text, file = (_string(thread, read_frame(thread, at, U64.storage).item()) for at in (text_at, file_at))
    line = read_frame(thread, line_at, U32.storage).item()
    message = f"fails the assertion {text!r} at {file!r}, line {line}"
    raise thread.fault("assert", message, "pass arguments for which the assertion holds", text=text)


class SystemCall(NamedTuple):
    result_sizes: tuple[int, ...]
    parameter_sizes: tuple[int, ...]
    step: Step


SYSTEM_CALLS = {
    "vprintf": SystemCall((4,), (8, 8), _vprintf),
    "__assertfail": SystemCall((), (8, 8, 4, 8, 8), _assert_fail),
}
