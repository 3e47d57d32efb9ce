"""Follows the first fix of each type error by rote, and compares what then runs with exact arithmetic."""

import itertools
import operator
import re
import runpy
from fractions import Fraction

import numpy as np
import pytest

import vyre_py as vy

TYPES = ["i8", "u8", "i32", "u32", "i64", "u64", "f16", "bf16", "f32", "f64"]
PREFIXES = {"text": "", "builder": "b.", "python": "vy."}
FILES = {
    "text": "kernel k(p: in {p}[], q: in {q}[], y: out {y}[]) workgroup(4) {{"
    " let i = global_id.x; y[i] = {value}; }}",
    "builder": """import vyre_py as vy
b = vy.Builder()
with b.kernel("k", dict(p="in {p}[]", q="in {q}[]", y="out {y}[]"), workgroup=4) as (p, q, y):
    i = b.global_id.x
    y[i] = {value}
program = b.build()""",
    "python": """import vyre_py as vy
@vy.kernel(workgroup=4)
def k(p: vy.In[vy.{p}], q: vy.In[vy.{q}], y: vy.Out[vy.{y}]):
    i = vy.global_id.x
    y[i] = {value}
program = k.program""",
}


def follow_fixes(front_end, folder, form, operands, types, p, q):
    """Runs `y[i] = form(operands)`. `operands` maps each one's text to its type, if it has one."""
    operands, outside, fixes = list(operands.items()), "{}", []
    for attempt in range(4):
        text = FILES[front_end].format(**types, value=outside.format(form.format(*(a for a, _ in operands))))
        try:
            (path := folder / f"{attempt}.py").write_text(text)
            program = vy.parse(text) if front_end == "text" else runpy.run_path(str(path))["program"]
            kernel = vy.compile(program, device="reference")["k"]
        except vy.ValidationError as error:
            fixes.append(fix := error.findings[0].fix.split("; or ")[0])
        else:
            y = np.zeros(4, getattr(vy, types["y"]))
            kernel(p, q, y, grid=1)
            return y.tolist(), fixes
        if match := re.match(rf"convert each (.*) operand: ({PREFIXES[front_end]}(\w+))\(x\)", fix):
            named = match[1].split(" and ")
            operands = [(f"{match[2]}({a})", match[3]) if t in named else (a, t) for a, t in operands]
        elif match := re.match(r"declare its destination (\w+)", fix):
            types = types | {"y": match[1]}
        else:
            outside = re.match(rf"convert it: ({PREFIXES[front_end]}\w+)\(x\)", fix)[1] + f"({outside})"
    raise AssertionError(f"the fixes lead nowhere: {fixes}")


def extremes(name):
    """Values that any narrowing would change. Those of 64 bits stay within what an f64 holds exactly."""
    dtype = np.dtype(getattr(vy, name))
    if name[0] in "iu":
        limits = np.iinfo(dtype)
        return np.array([max(limits.min, 1 - 2**53), min(limits.max, 2**53 - 1), 3, 1], dtype)
    return np.array([-1 / 3, {"f16": 6e4, "f64": 1e300}.get(name, 1e30), 2.7, 1e-3]).astype(dtype)


def exact(array):
    return [Fraction(each) for each in array.tolist()]


@pytest.mark.parametrize("front_end", FILES)
def test_any_two_types_keep_their_values(front_end, tmp_path):
    for first, second in itertools.permutations(TYPES, 2):
        p, q, form = extremes(first), extremes(second), PREFIXES[front_end] + "min({}, {})"
        types, operands = {"p": first, "q": second, "y": first}, {"p[i]": first, "q[i]": second}
        y, fixes = follow_fixes(front_end, tmp_path, form, operands, types, p, q)
        assert list(map(Fraction, y)) == list(map(min, exact(p), exact(q))), (types, fixes)
        assert ("which" in fixes[0]) == ({first, second} in LOSSY), (types, fixes)


# No type holds both, and the fix must say so.
LOSSY = [{"u64", other} for other in TYPES if other[0] != "u"] + [{"i64", t} for t in TYPES if "f" in t]


@pytest.mark.parametrize("front_end", FILES)
@pytest.mark.parametrize(
    ("form", "function", "operands", "p", "q", "y"),
    [
        ("{} * {}", operator.mul, {"p[i]": "i32", "q[i]": "i64"}, "i32", "i64", "i64"),
        ("{1} * {0}", operator.mul, {"p[i]": "i32", "q[i]": "i64"}, "i32", "i64", "i32"),
        ("{} < {}", operator.lt, {"p[i]": "i32", "q[i]": "u32"}, "i32", "u32", "u8"),
        ("{} * {}", operator.mul, {"i": "u64", "q[i]": "f32"}, "u64", "f32", "f32"),
        ("{} * 0.5", lambda a, _: a / 2, {"p[i]": "i32"}, "i32", "i32", "i32"),
        ("{} + 3000000000", lambda a, _: a + 3_000_000_000, {"p[i]": "i32"}, "i32", "i32", "i32"),
        ("{} > -1", lambda a, _: a > -1, {"p[i]": "u32"}, "u32", "u32", "bool"),
    ],
)
def test_mixed_arithmetic_is_exact(front_end, form, function, operands, p, q, y, tmp_path):
    values = {"i32": [-7, 2**24 + 1, 3, 1], "i64": [2**33 + 1, -5, 2**40, 1], "u32": [1, 2**32 - 1, 0, 9]}
    values |= {"u64": range(4), "f32": [0.1, 0.25, 1e-3, 0.7]}
    a, b = (np.array(values[name], getattr(vy, name)) for name in (p, q))
    found, fixes = follow_fixes(front_end, tmp_path, form, operands, {"p": p, "q": q, "y": y}, a, b)
    assert fixes
    assert list(map(Fraction, found)) == list(map(function, exact(a), exact(b))), fixes


def test_pythons_true_division(tmp_path):
    p, q = np.int32([2**24 + 1, -7, 1, 9]), np.int32([1, 2, 3, -4])
    types, operands = dict.fromkeys("pqy", "i32"), {"p[i]": "i32", "q[i]": "i32"}
    assert follow_fixes("python", tmp_path, "{} / {}", operands, types, p, q)[0] == (p / q).tolist()
