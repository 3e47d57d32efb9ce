"""The expected texts are those of the C library's printf."""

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
