"""The expected values are those that ptxas 13.5 puts in a cubin."""

import numpy as np
import pytest
from simulator.harness import execute, kernel_text

from vyre_py.errors import ParseError
from vyre_py.simulator import parse_ptx

CONSTANTS = {
    "010": 8,
    "8U": 8,
    "0b101U": 5,
    "0X1fU": 31,
    "0x00000000000000001": 1,
    "010 * 010 + WARP_SZ": 96,
    "-7 / 2": -3,
    "-8U / 2": 2**63 - 4,
    "-1 / 2U": 2**63 - 1,
    "-1 >> 1U": -1,
    "-1U >> 1": 2**63 - 1,
    "~0 >> 1": 2**63 - 1,
    "0xFFFFFFFFFFFFFFFF >> 1": 2**63 - 1,
    "(0x7FFFFFFFFFFFFFFF + 1) / 2": -(2**62),
    "(1 << 63) >> 1": -(2**62),
    "1 << 65": 2,
}


@pytest.mark.parametrize(("text", "value"), CONSTANTS.items())
def test_constants_as_operands_and_as_initial_values(text, value):
    out = np.zeros(2, np.int64)
    body = f"mov.u64 %d1, {text}; st.u64 [%a0], %d1; ld.global.u64 %d1, [g]; st.u64 [%a0+010], %d1;"
    execute(body, out, before=f".global .u64 g = {text};")
    assert out.tolist() == [value, value]


@pytest.mark.parametrize("text", ["09", "8u", "0b2", "1 2", "1 / 0"])
def test_what_is_no_integer(text):
    with pytest.raises(ParseError, match="not an integer"):
        parse_ptx(kernel_text(f"mov.u64 %d1, {text};"))


@pytest.mark.parametrize("eight", ["010", "8U", "0x8", "0b1000"])
def test_numbers_in_directives(eight):
    before = f'.file {eight} "k.cu"\n.global .align {eight} .u8 g[{eight}] = {{0177400(0x1234)}};'
    body = f".reg .b32 %x<{eight}>;\n.loc {eight} {eight} {eight}\nld.global.u8 %x7, [g]; st.u32 [%a0], %x7;"
    out = np.zeros(1, np.uint32)
    execute(body, out, before=before)
    assert out.tolist() == [0x12]
    with pytest.raises(ParseError, match="not a declared register"):
        execute(body.replace("%x7", "%x8"), out, before=before)
    text = kernel_text("").replace("size 64", "size 0100").replace(") {", f") .reqntid {eight} {{")
    assert parse_ptx(text).entries["k"].required_block == (8, 1, 1)
