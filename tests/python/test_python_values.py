"""Corners where a kernel could quietly differ from Python: each gives Python's value, or is refused."""

import runpy
import textwrap
import types

import numpy as np
import pytest

import vyre_py as vy

FILE = """\
import enum, math, numpy as np, vyre_py as vy
class Flag(enum.IntFlag):
    A = 1
    B = 2
class Odd(int):
    def __add__(self, other): return 99
Z, BACK, NOTHING, ODD, MOST, FLAGS = 0, -3, None, Odd(3), 2**63 - 1, (Flag.A, Flag.B)
EMPTY, PRIMES, HUGE, MASKED = [], (2, 3, 5, 7), (2**63, 1, 2**64 - 1, 5), np.ma.array([1, 2], mask=[0, 1])
@vy.function
def tenfold(v: int = BACK, w: int = ~Flag.A) -> int: return v * 10 + w
@vy.kernel(workgroup=4)
def k(x: vy.In[int], y: vy.InOut[int]):
    i = vy.global_id.x
"""
X = [1, 2, -3, 4]

FROM_THE_END = [
    *("x[-i - 1]", "x[~i]", "x[-1 - i]", "x[-(i + 1)]", "x[-i]", "x[+(-i)]", "x[-1 * i - 1]"),
    *("x[BACK - i % 2]", "x[-abs(i - 2)]", "x[min(-i, -1)]", "x[-i if i > 1 else i]", "PRIMES[-i - 1]"),
    *("y[-i - 1] = x[i]", "y[~i] += x[i]", "j = -i - 1\ny[i] = x[j]", "j = i\nj *= -1\ny[i] = x[j]"),
    *("x[(-1) ** 3 * i]", "x[round(-i)]", "x[-i & -1]", "j = 0\nj -= i\ny[i] = x[j]"),
    "j = 0\nfor _ in range(i): j -= 1\ny[i] = x[j]",
    "for j in range(-2, 0):\n    y[i] += x[j - i % 2]",
]
PAST_63_BITS = [
    *(f"(i << 62) {symbol} x[i]" for symbol in ("<", "<=", ">", ">=", "==", "!=", "%")),
    *("x[i] < i * 2**62", "min(i << 62, x[i])", "max(i << 62, x[i]) > 5", "x[i] // ((i << 62) + 1)"),
    *("(1 << (60 + i)) > x[i]", "2**63 + i > x[i]", "HUGE[i] > x[i]", "HUGE[i] > i - 1"),
    *("v = i\nv <<= 62\ny[i] = int(v > x[i])", "((i - 1) & 0xFFFFFFFFFFFFFFFF) >> 60"),
    # These never read a sign that was lost.
    *("((1 << (60 + i)) - 1) >> 58", "((i * 0x5851F42D4C957F2D - 1) >> 32) & 0xFF"),
    "for j in range(2): y[i] += int((j << 62) - 1 > 0)",
    "h = i * 0x5851F42D4C957F2D - 1\nh &= 0xFF\ny[i] = int(h > 50)",
    "d = MOST\nif i > 1: d = i - 3\ny[i] = int(d != MOST and d + 1 > 0)",
]
SUBCLASSES = [
    *("15 & ~Flag.A", "x[i] & ~Flag.A", "~(Flag.A | Flag.B)", "~FLAGS[0]", "~(Flag.A + 0)", "~int(Flag.A)"),
    *("v = Flag.A\ny[i] = ~v", "a, b = FLAGS\ny[i] = ~a", "i | Flag.B", "tenfold()", "ODD + 1", "ODD * i"),
]
NEVER_RUN = [
    *("5 // Z if Z != 0 else 7", "Z != 0 and 5 // Z > 1", "Z == 0 or 5 // Z > 1", "0 < Z < 5 // Z"),
    *("1 << BACK if BACK >= 0 else 1", "math.log(Z) if Z > 0 else 3", "NOTHING if Z > 0 else 2"),
    *("if Z != 0: y[i] = 5 // Z\nelse: y[i] = 7", "if Z == 0: y[i] = 7; return\ny[i] = 5 // Z"),
    *("y[i] = 1\nwhile Z != 0: y[i] = 5 // Z", "y[i] = 1\nfor j in range(Z): y[i] = 5 // Z"),
    *("EMPTY[0] if len(EMPTY) > 0 else 7", "y[i] = 1\nfor j in range(len(EMPTY)): y[i] += EMPTY[j]"),
    "v = Z\ny[i] = 5 // v if v != 0 else 7",
]
FLOATS = ["(16777217.0 if i > 1 else 0.3) > 16777216.0", "math.floor(16777217.5 if i > 1 else 0.5)"]

REFUSED = {
    "(i << 62) - 1 > 0": "no type holds both",
    "((i << 62) - 1) >> 60": "no type holds both",
    "(i * 2**62 - 1) % 7": "no type holds both",
    "float(-(i << 62)) < 0": "no type holds both",
    "(len(x) << 61) + i - 1 > 0": "no type holds both",
    "for j in range(4): y[i] += int((j << 62) - 1 > 0)": "no type holds both",
    "for j in range(3, -1, -1): y[i] += int((j << 62) - 1 > 0)": "no type holds both",
    "HUGE[i] - 1 > 0": "no type holds both",
    "v = -1\nif i > 0: v = i << 62\ny[i] = max(v, 0)": "no type holds both",
    "~(Flag.A & i)": "its own `__invert__`",
    "v = 1\nif i > 1: v = Flag.B\ny[i] = ~v": "its own `__invert__`",
    "ODD + i": "its own `__add__`",
    "MASKED[i]": "not indexed as a table",
    "y[i] = vy.atomic_add(y, -i - 1, 1)": "does not count from the end",
    "5 // Z if Z == 0 else 7": "divided by zero",
}


def kernel_of(body, folder):
    path = folder / "user.py"
    path.write_text(FILE + textwrap.indent(body if "y[" in body else f"y[i] = int({body})", "    "))
    return runpy.run_path(str(path))["k"]


def in_python(kernel):
    function, y = kernel.__wrapped__, [0] * 4
    for i in range(4):
        ids = types.SimpleNamespace(global_id=types.SimpleNamespace(x=i))
        types.FunctionType(function.__code__, function.__globals__ | {"vy": ids})(X, y)
    return y


def launched(kernel, device="reference"):
    y = np.zeros(4, np.int64)
    kernel(np.int64(X), y, grid=1, device=device)
    return y.tolist()


@pytest.mark.parametrize("body", [*FROM_THE_END, *PAST_63_BITS, *SUBCLASSES, *NEVER_RUN, *FLOATS])
def test_gives_pythons_value(body, tmp_path):
    kernel = kernel_of(body, tmp_path)
    assert launched(kernel) == in_python(kernel)


def test_on_every_device(device, tmp_path):
    terms = [each[0] for each in (FROM_THE_END, SUBCLASSES, NEVER_RUN)] + ["int((i << 62) > x[i]) * 100"]
    kernel = kernel_of(" + ".join(f"({term})" for term in terms), tmp_path)
    assert launched(kernel, device) == in_python(kernel)


@pytest.mark.parametrize("body", REFUSED)
def test_refuses_what_it_cannot_give(body, tmp_path):
    with pytest.raises(vy.ValidationError, match=REFUSED[body]):
        launched(kernel_of(body, tmp_path))


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("x[i - 1]", [0, 1, 2, -3]),
        ("x[Z - i]", [1, 0, 0, 0]),  # So that `y[N - 1 - i]` has one writer, whatever N is.
        ("j = 0\nj += 1\nj -= i\ny[i] = x[j]", [2, 1, 0, 0]),
    ],
)
def test_a_difference_of_ids_is_out_of_range_below_zero(body, wanted, tmp_path):
    assert launched(kernel_of(body, tmp_path)) == wanted


def test_a_list_that_was_empty_is_followed(tmp_path):
    kernel = kernel_of("EMPTY[0] if len(EMPTY) > 0 else 7", tmp_path)
    assert (launched(kernel), launched(kernel.with_constants(EMPTY=[3]))) == ([7] * 4, [3] * 4)
    kernel.__wrapped__.__globals__["EMPTY"].append(5)
    assert launched(kernel) == [5] * 4


def test_skipped_code_follows_its_constant(tmp_path):
    kernel = kernel_of("5 // Z if Z != 0 else 7", tmp_path)
    assert (launched(kernel), launched(kernel.with_constants(Z=2))) == ([7] * 4, [5 // 2] * 4)
    with pytest.raises(vy.ValidationError, match="with_constants"):
        vy.program_to_ptx(kernel.program, vy.DispatchConfig(constants={"Z": 2}))
