"""The expected texts are those of the C library's printf."""

import ctypes
import itertools
import math
import platform
import struct

import numpy as np
import pytest
from simulator.harness import execute

VPRINTF = ".extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 arguments);"


@pytest.mark.parametrize(
    ("format", "values", "expected"),
    [
        ("%#x|%#X|%#08x", [0, 171, 255], "0|0XAB|0x0000ff"),
        ("%#6o|%#.0o|%#o", [8, 0, 0], "   010|0|0"),
        ("%.0d|%06.2d|%05d|%.3d", [0, 7, -42, -5], "|    07|-0042|-005"),
        ("%+u|% d|%-+5d|%u|%hhd", [3, 4, 5, -1, 255], "3| 4|+5   |4294967295|-1"),
        ("%*d|%.*d|", [-4, 7, -1, 0], "7   |0|"),
    ],
)
def test_integers(format, values, expected, capsys):
    text = np.frombuffer(format.encode() + b"\0", np.uint8)
    execute("call (%r1), vprintf, (%a0, %a1);", text, np.array(values, np.int32), before=VPRINTF)
    assert capsys.readouterr().out == expected


def both_printfs(conversion, value, capsys):
    """What the simulator and the C library print for `value`, under every set of flags and some sizes."""
    flags = ["".join(some) for count in range(6) for some in itertools.combinations("-+ #0", count)]
    sizes = ["", "12", ".0", ".3", "24.14"]
    formats = [f"%{flag}{size}{conversion}|".encode() for flag in flags for size in sizes]
    if isinstance(value, bytes):
        passed, before = value, f".global .u8 s[] = {{{', '.join(map(str, value))}, 0}};"
        store = " ".join(f"st.u64 [%a1+{8 * k}], %d1;" for k in range(len(formats)))
        packed, body = bytes(8), f"cvta.global.u64 %d1, s; {store}"
    elif isinstance(value, float):
        passed, packed, before, body = ctypes.c_double(value), struct.pack("<d", value), "", ""
    else:
        size = 8 if conversion[0] in "lzps" else 4
        passed, packed = ctypes.c_int64(value), (value % 2 ** (8 * size)).to_bytes(size, "little")
        before = body = ""
    expected, room = b"", ctypes.create_string_buffer(1000)
    for format in formats:
        count = ctypes.CDLL(None).snprintf(room, len(room), format, passed)
        expected += room.raw[:count]
    text, values = (np.frombuffer(bytearray(data), np.uint8) for data in (b"".join(formats) + b"\0", packed))
    body += "call (%r1), vprintf, (%a0, %a1);"
    execute(body, text, np.tile(values, len(formats)), before=VPRINTF + before)
    return capsys.readouterr().out.split("|"), expected.decode("utf-8", "replace").split("|")


FLOATS = [0.0, -0.0, 1.5, 2.5, -0.1, 1.999999, 1e-5, 1e100, 5e-324, math.inf, -math.inf, math.nan, -math.nan]
VALUES = {
    "e E f F g G a A": FLOATS,
    "d i u o x X hhd hx lld zu lx": [0, 8, -1, 2**31, 2**63 + 255],
    "c": [65, 0x141],
    "p": [0, 0xABC],
    "s": [0, b"word", "größer".encode()],
}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs the GNU C library")
@pytest.mark.parametrize(
    ("conversion", "values"), [(one, values) for names, values in VALUES.items() for one in names.split()]
)
def test_against_the_c_library(conversion, values, capsys):
    for value in values:
        printed, expected = both_printfs(conversion, value, capsys)
        assert printed == expected
