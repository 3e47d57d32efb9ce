"""Types and compile-time values come from the arguments."""

import math
import sys
import textwrap
from typing import Optional, TypeVar

import ml_dtypes
import numpy as np
import pytest
from python.test_translation import kernel_from

import vyre_py as vy
from vyre_py.runtime import python_kernel
from vyre_py.testing import assert_matches_reference

T = TypeVar("T")
ON = {"device": "reference"}


@vy.function
def square(v):
    return v * v


@vy.function
def relu(v):
    return max(v, 0)


@vy.kernel(workgroup=32)
def saxpy(a: T, x: vy.In[T], y: vy.InOut[T]):
    i = vy.global_id.x
    y[i] = a * square(x[i]) + y[i]


@vy.kernel(workgroup=32)
def layer(x: vy.In, y: vy.Out, bias: vy.In | None = None, act: vy.Const = None, scale: vy.Const[int] = 1):
    i = vy.global_id.x
    wide = vy.f64 if x.dtype in (np.float64, vy.i64) else vy.f32
    v = wide(x[i]) * scale
    if bias is not None:
        v += wide(bias[i])
    if act == "negate":
        v = -v
    elif act is not None:
        v = act(v)
    y[i] = y.dtype(v)


X = np.float32([-2, -1, 0.5, 3])


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.uint64]
)
def test_one_kernel_serves_every_type(dtype):
    x, y = np.arange(5).astype(dtype), np.ones(5, dtype)
    saxpy(3, x, y, **ON)
    assert y.tolist() == [1, 4, 13, 28, 49]


def test_on_every_device(device):
    y = np.zeros(4, np.float64)
    layer(X.astype(np.float16), y, np.int8([1, 2, 3, 4]), relu, 2, device=device)
    assert y.tolist() == [0, 0, 4, 10]


def test_an_instance_is_the_text():
    assert saxpy.with_constants(x="bf16").program == vy.parse("""
        fn square(v: bf16) -> bf16 { return v * v; }
        kernel saxpy(a: bf16, x: in bf16[], y: inout bf16[]) workgroup(32) {
            let i = global_id.x;
            y[i] = a * square(x[i]) + y[i];
        }""")
    assert layer.specialize(X, X.astype(np.int16), act="negate", scale=3).program == vy.parse("""
        kernel layer(x: in f32[], y: out i16[]) workgroup(32) {
            let i = global_id.x;
            var v = f32(x[i]) * 3;
            v = -v;
            y[i] = i16(v);
        }""")


def test_a_specialised_kernel_follows_a_later_default():
    later = layer.specialize(X, X.copy()).with_constants(scale=7)
    assert "f32(x[i]) * 7" in str(later.program)
    assert "f32(x[i]) * 3" in str(layer.specialize(X, X.copy(), scale=3).with_constants(scale=7).program)


def test_each_variant_is_translated_once(monkeypatch):
    tenth = np.full(4, 0.1)
    calls = [
        (X, {}, X),
        (tenth, {}, tenth),
        (X, {"bias": X}, 2 * X),
        (X, {"bias": tenth, "scale": -2}, -2 * X + np.float32(0.1)),
        (X, {"act": square}, X * X),
        (X, {"act": relu}, np.maximum(X, 0)),
        (X, {"act": math.fabs}, abs(X)),
        (X, {"act": vy.floor}, np.floor(X)),
        (np.repeat(X, 2)[::-2], {"act": "negate"}, -X[::-1]),
    ]
    for round_number in range(3):
        for x, options, expected in calls:
            y = np.zeros(4)
            layer(x, y, **options, **ON)
            assert y.tolist() == expected.tolist()
            layer.with_constants(scale=5)(X, y, **ON)
            assert y.tolist() == (5 * X).tolist()
        if round_number:
            monkeypatch.setattr(python_kernel, "translate", None)


def test_values_that_python_takes_for_equal_are_told_apart():
    @vy.kernel(workgroup=1)
    def first(y: vy.Out[vy.f32], values: vy.Const):
        y[0] = values[0]

    y, changing = np.ones(1, np.float32), [1.0]
    for values in [(0.0,), (-0.0,), changing, changing, np.float32([7])]:
        changing[0] += 1
        first(y, values, grid=1, **ON)
        assert y.tobytes() == np.float32(values[0]).tobytes()


def test_the_tools_take_a_generic_kernel():
    y = np.zeros(4, np.float16)
    assert_matches_reference(layer, X, y, None, relu, devices="sim")
    assert_matches_reference(layer.with_constants(x="bf16[_]", y=vy.f32, act=square), devices="sim")
    tuned = vy.autotune(layer, {"scale": [0.5, 3]}, X, y, None, relu, device="sim")
    assert "vy.Const[int]" in tuned.trials[0].skipped
    tuned(X, y, None, relu)
    assert y.tolist() == [0, 0, 1.5, 9]


PRELUDE = """\
import math, numpy as np, vyre_py as vy
from typing import *
T, N, MODE, TAPS, TYPE = TypeVar("T"), 3, "max", (1, 10, 100), vy.i16
@vy.function
def lerp(a, b, t=0.5): return a + (b - a) * t
@vy.function
def left(i): return i - 1
@vy.function
def at(row, i): return row[i]
@vy.function
def split(i, n): return i // n, i % n
@vy.function
def clipped(v):
    if v > 2:
        return 0
    return v
@vy.function
def distance(a, b):
    if a > b:
        return a
    return a - b
@vy.function
def power(v, k):
    if k == 0:
        return 1
    return v * power(v, k - 1)
@vy.function
def lanes(x): return 16 // x.dtype.itemsize
@vy.function
def total(v):
    result = v.dtype(0)
    for k in vy.unroll(range(len(v))):
        result += v[k]
    return result
@vy.function
def halvings(n):
    count = 0
    while n > 0:
        n //= 2
        count += 1
    return count
@vy.function
def apply(f, v): return f(v)
@vy.function
def plus(v, other=None):
    if other is None:
        other = 100
    return v + other
@vy.function
def larger(a: T, b: T) -> T: return max(a, b)
@vy.function
def pick(v, mode: vy.Const[str]): return v if mode == "max" else undefined
@vy.function
def forever(v, k): return forever(v, k + 1)
@vy.function
def ragged(v):
    if v > 0:
        return v, v
    return v
FUNCTIONS = {"max": clipped}
@vy.kernel(workgroup=4)
def k(x: vy.In, y: vy.Out, none: Optional[vy.In[vy.f32]] = None, n: vy.Const = -2, u: vy.u32 | None = 5):
    i = vy.global_id.x
"""
# With x = [1, 2, 3, 4] in f64.
VALUES = {
    "lerp(x[i], 0, t=0.1)": [v + (0 - v) * 0.1 for v in (1, 2, 3, 4)],
    "lerp(vy.f16x2(1, 3), vy.f16(5))[1]": [4] * 4,
    "x[i] * lerp(0.1, 0.1)": [v * 0.1 for v in (1, 2, 3, 4)],
    "left(i)": [-1, 0, 1, 2],
    "x[left(i)] + 10 * at(x, i - 2)": [0, 1, 12, 23],
    "at(x, -i - 1)": [4, 3, 2, 1],
    "x[n] + at(TAPS, 1)": [13] * 4,
    "q, r = split(i, 2); (r - 1) % 3 + 10 * q": [2, 0, 12, 10],
    "clipped(x[i]) + y.dtype(clipped(vy.i8(i)))": [1, 3, 2, 0],
    "distance(i, len(x) // 2)": [-2, -1, 0, 3],
    "power(x[i], N)": [1, 8, 27, 64],
    "m = vy.private(x.dtype, lanes(x)); m[0] = x[0]; m[1] = x[i]; total(m)": [2, 3, 4, 5],
    "total(vy.load_vector(x, 0, 4)) + total(vy.vec(x.dtype, 2)(1))": [12] * 4,
    "halvings(i) + halvings(8)": [4, 5, 6, 6],
    "apply(vy.sqrt, x[i] * x[i]) + apply(clipped, x[i]) + FUNCTIONS[MODE](x[0])": [3, 5, 4, 5],
    "plus(x[i]) + plus(x[i], x[0]) + plus(x[0], none)": [204, 206, 208, 210],
    "larger(2, x[i])": [2, 2, 3, 4],
    "pick(x[i], MODE)": [1, 2, 3, 4],
    "none[i] if none is not None else u": [5] * 4,
    "V = type(vy.load_vector(x, 0, 2)); V(1, 2)[1] if TYPE == np.int16 and n in (-2, 7) else undefined": [2]
    * 4,
    "n -= vy.i64(i); n": [-2, -3, -4, -5],
}
REFUSED = {
    "y[i] = §none[i]": "is None here.*if none is not None",
    "y[i] = §vy.f32(i)": r"`y` holds f64 in this call.*y\.dtype\(",
    "§none(1)": "is None here",
    "t = vy.f32 if §i > 0 else vy.f64": "chosen at run time",
    "t = vy.f32\nif i > 0: §t = vy.f64": "cannot change in a branch",
    "if i > 0: §t = vy.f32\nv = t(1)": "only at compile time",
    "v = x.dtype == §'float64'": "never equal to a string",
    "v = §i in (1, 2)": "not known at compile time",
    "v = pick(1, §i)": "must be known at compile time",
    "v = pick(1, §2)": r"vy.Const\[str\], and was given 2",
    "v = larger(x[i], vy.f32(§1))": "must be f64, but is f32",
    "v = lerp(x[i], vy.f32(1))": r"differ in type: f32 and f64, in the call of `lerp` at .*user.py:\d+:9",
    "v = forever(1, 0)": "calls itself",
    "v = ragged(i)": "as many in each",
}


def launched(folder, body):
    y = np.zeros(4)
    kernel = kernel_from(folder, PRELUDE + textwrap.indent(body, "    "))
    kernel(np.float64([1, 2, 3, 4]), y, grid=1, **ON)
    program = kernel.specialize(y, y).program
    assert vy.parse(str(program)) == program
    return y.tolist()


@pytest.mark.parametrize("text", VALUES)
def test_generic_functions_keep_pythons_meaning(text, tmp_path):
    *before, value = text.split("; ")
    assert launched(tmp_path, "\n".join([*before, f"y[i] = y.dtype({value})"])) == VALUES[text]


@pytest.mark.parametrize("body", REFUSED)
def test_wrong_use_gets_its_cause(body, tmp_path):
    with pytest.raises(vy.ValidationError, match="(?s)" + REFUSED[body]) as caught:
        launched(tmp_path, body.replace("§", ""))
    if "§" in body:
        before = (PRELUDE + textwrap.indent(body, "    ")).partition("§")[0].split("\n")
        assert f"user.py:{len(before)}:{len(before[-1]) + 1}:" in str(caught.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layer(X), "nothing for `y`"),
        (lambda: layer(X, X, x=X), "given twice"),
        (lambda: layer(X, X, scal=2), "did you mean `scale`"),
        (lambda: layer(None, X), "`x` of layer is a buffer, and was given None"),
        (lambda: layer([1.0], X), "a value of type list"),
        (lambda: layer(X.astype("M8[s]"), X), "no type of vyre's"),
        (lambda: layer(X, X.copy(), act=lambda v: v), "cannot call `act`"),
        (lambda: saxpy(1, X, X.astype(np.float64)), "an array of float64"),
        (lambda: layer.program, "specialize"),
    ],
)
def test_wrong_arguments(call, message):
    with pytest.raises(vy.VyreError, match=message):
        call()


def test_an_override_cannot_miss_a_test_of_a_type():
    element = vy.f32

    @vy.kernel(workgroup=1)
    def size(y: vy.Out[vy.u8]):
        y[0] = 0 if element == vy.f16 else element.itemsize

    for given, expected in [(vy.f32, 4), ("f16", 0), (np.int64, 8)]:
        size.with_constants(element=given)(y := np.ones(1, np.uint8), grid=1, **ON)
        assert y[0] == expected
    with pytest.raises(vy.ValidationError, match="with_constants"):
        vy.program_to_ptx(size.program, vy.DispatchConfig(constants={"element": "f16"}))


def test_an_alias_of_an_optional_parameter():
    maybe = Optional[vy.In[vy.f32]]  # noqa: UP045

    @vy.kernel(workgroup=4)
    def copy(x: maybe, y: vy.Out):
        y[vy.global_id.x] = 7 if x is None else x[vy.global_id.x]

    for x, expected in [(None, [7] * 4), (X, X.tolist())]:
        copy(x, y := np.zeros(4, np.float32), **ON)
        assert y.tolist() == expected


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is new in 3.12")
def test_type_parameters(tmp_path):
    text = """import vyre_py as vy
def make(threads):
    @vy.kernel(workgroup=threads)
    def k[T](a: T, y: vy.Out[T]):
        y[vy.global_id.x] = a * T(2)
    return k
k = make(2)"""
    kernel_from(tmp_path, text)(0.1, y := np.zeros(2), **ON)
    assert y.tolist() == [0.2, 0.2]
