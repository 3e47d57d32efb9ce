"""Decorated functions become the same programs as text, or are refused at their Python line."""

from __future__ import annotations

import runpy
import textwrap
from typing import Annotated

import numpy as np
import pytest

import vyre_py as vy

THREADS = 64
T = vy.bf16
Aligned = Annotated[vy.In[vy.f32], vy.align(16)]
HALF = vy.f16(0.5)
WEIGHTS = [0.25, 0.75]


def test_saxpy_is_the_text():
    @vy.kernel(workgroup=256)
    def saxpy(a: vy.f32, x: vy.In[vy.f32], y: vy.InOut[vy.f32]):
        i = vy.global_id.x
        y[i] = vy.fma(a, x[i], y[i])

    assert saxpy.program == vy.parse("""
        kernel saxpy(a: f32, x: in f32[], y: inout f32[]) workgroup(256) {
            let i = global_id.x;
            y[i] = fma(a, x[i], y[i]);
        }""")


def test_an_index_from_an_id_is_the_text():
    @vy.kernel(workgroup=32)
    def edges(x: vy.In[vy.f32], y: vy.Out[vy.f32]):
        i = vy.global_id.x
        y[i] = x[i - 1] + x[len(x) - 1 - i] + vy.load_or(x, i - 2, 1.0)

    assert edges.program == vy.parse("""
        kernel edges(x: in f32[], y: out f32[]) workgroup(32) {
            let i = global_id.x;
            y[i] = x[i - 1] + x[len(x) - 1 - i] + load_or(x, i - 2, 1.0);
        }""")


def test_declarations_are_the_text():
    @vy.function
    def clear(m: Annotated[vy.Out[vy.f32], vy.shape(2, 4)]) -> None:
        m[0, 1] = vy.limits(vy.f32).MAX

    @vy.kernel(workgroup=(THREADS // 2, 2), min_workgroups=2)
    def everything(
        sign: Annotated[vy.u32, vy.multiple_of(8)], x: Aligned, y: vy.Out[T], n: vy.InOut[np.uint32]
    ) -> None:
        tile = vy.shared(T, (2, THREADS))
        sums = vy.private(vy.f32, (2, 4))
        clear(sums)
        v = vy.load_vector(x, 0, 4)
        for k in vy.unroll(range(4)):
            v[k] *= WEIGHTS[k % 2]
        for k in vy.unroll(range(1, sign, 2), 4):
            vy.atomic_add(n, k, 1, order="release")
        tile[vy.local_id.y][vy.lane_id] = T(HALF)
        vy.barrier()
        assert sign > 0
        vy.store(y, 0, vy.vec(T, 4)(v) + vy.bitcast(vy.bf16x4, vy.u64.MAX))

    assert everything.program == vy.parse("""
        const THREADS = 64;
        type T = bf16;
        const WEIGHTS: f32[2] = [0.25, 0.75];
        const HALF = 0.5f16;
        fn clear(m: out f32[2][4]) { m[0][1] = f32.MAX; }
        kernel everything(sign_1: u32 multiple_of(8), x: in f32[] align(16), y: out T[], n: inout u32[])
                workgroup(THREADS / 2, 2) min_workgroups(2) {
            shared tile: T[2][THREADS];
            var sums: f32[2][4];
            clear(sums);
            var v = load(x, 0, 4);
            unroll for k in 0..4 { v[k] *= WEIGHTS[k % 2]; }
            unroll(4) for k in 1..sign_1 step 2 { atomic_add(n, k, 1, release); }
            tile[local_id.y][lane_id] = T(HALF);
            barrier();
            assert(sign_1 > 0, "sign > 0");
            store(y, 0, bf16x4(v) + bitcast(bf16x4, u64.MAX));
        }""")
    assert vy.parse(str(everything.program)) == everything.program
    everything.module("reference")


def test_hopper_declarations_are_the_text():
    @vy.kernel(workgroup=128)
    def tiles(rows: vy.u32, x: Annotated[vy.In[vy.bf16], vy.tensor("rows", 64)]):
        a = vy.shared(vy.tile(vy.bf16, 64, 64), 2)
        full = vy.shared(vy.phase_barrier(1))
        acc = vy.private(vy.accumulator(64, 64))
        if vy.local_id.x == 0:
            vy.tile_load(a[0], x, 0, 0, full)
        vy.wait(full, 1)
        vy.mma_async(acc, a[0], vy.transposed(a[0]))
        vy.mma_wait(0)

    assert tiles.program == vy.parse("""
        kernel tiles(rows: u32, x: in bf16[] tensor(rows, 64)) workgroup(128) {
            shared a: tile(bf16, 64, 64)[2];
            shared full: phase_barrier(1);
            var acc: accumulator(64, 64);
            if local_id.x == 0 { tile_load(a[0], x, 0, 0, full); }
            wait(full, 1);
            mma_async(acc, a[0], transposed(a[0]));
            mma_wait(0);
        }""")
    tiles(64, np.zeros((64, 64), vy.bf16), grid=1, device="reference")


def test_names_that_the_language_reserves_are_respelt():
    a, rest = 3, 2

    @vy.kernel(workgroup=1)
    def kernel(var: vy.i32, max: vy.Out[vy.i32]):
        é = var // a
        shared = vy.max(é, rest)
        max[0] = shared % a + é

    y = np.zeros(1, np.int32)
    kernel(var=-10, max=y, grid=1, device="sim")
    assert y[0] == 2 % 3 + -10 // 3
    assert vy.parse(str(kernel.program)) == kernel.program


def test_evaluated_and_quoted_annotations(tmp_path):
    text = """import vyre_py as vy
def make(T, block):
    @vy.kernel(workgroup=block)
    def k(a: "T", y: "vy.Out[T]") -> "None":
        y[0] = a * block[1]
    return k
k = make(vy.f64, (4, 2))"""
    assert kernel_from(tmp_path, text).with_constants(block=(8, 3)).program == vy.parse(
        "type T = f64; kernel k(a: T, y: out T[]) workgroup(8, 3) { y[0] = a * 3; }"
    )


def test_an_override_cannot_miss_what_python_computed():
    bits = 3

    @vy.kernel(workgroup=1)
    def power(y: vy.Out[vy.u32]):
        y[0] = 2**bits

    y = np.zeros(1, np.uint32)
    power.with_constants(bits=5)(y, grid=1, device="reference")
    assert y[0] == 32
    with pytest.raises(vy.ValidationError, match="with_constants"):
        vy.program_to_ptx(power.program, vy.DispatchConfig(constants={"bits": 5}))


PRELUDE = """\
import math, numpy as np, vyre_py as vy
TEXT, RAGGED, THING, EMPTY, TENTHS = "a", [[1], [2, 3]], object(), (), (0.1, 0.2)
def plain(v): return v
@vy.function
def again(v: vy.f32) -> vy.f32: return again(v)
@vy.kernel(workgroup=32)
def k(n: vy.i32, u: vy.u32, f: vy.f32, x: vy.In[vy.f32], y: vy.Out[vy.f32]):
"""

# `§` marks the place that the error must point at.
REFUSED = {
    "y[0] = vy.f32(§n / 2)": "write `//`",
    "if §n: pass": "x != 0",
    "b = §n and u > 0": "x != 0",
    "b = not §f": "x != 0",
    "if n > 0: v = f\ny[0] = §v": "give `v` a value before",
    "for i in range(n): pass\ny[§i] = f": "give `i` a value before",
    "for i in range(n):\n    y[0] = §v\n    v = f": "give `v` a value before",
    "s = 0\n§s += f": r"s = vy.f32\(0\)",
    "s = vy.u64(0)\n§s = -1": r"s = vy.i64\(0\)",
    "s = 0\ns -= 1\n§s = vy.u64(u)": r"s = vy.u64\(0\)",
    "s = 0\nfor i in range(4):\n    v = §s - 1\n    s += vy.u64(u)": r"vy.u64\(0\) wraps",
    "s = len(x) & (1 << 64) - 1\nv = §s - 1": r"vy.u64\(0\) wraps",
    "v = §max(u - 1, 0)": "signed",
    "v = §abs(u - 1)": "signed",
    "s = 0.0\ns += 0.1\nv = §float(s)": "x: float = ",
    "v = §vy.f64(TENTHS[n])": "NumPy array",
    "for i in range(u): v = §vy.max(0, i - 1)": "signed",
    "if §u - 1 >= 0: pass": "signed",
    "v = §-u": "signed",
    "v = §n << -1": "other way",
    "v = §n ** n": "constant exponent",
    "v = §2 ** 10 ** 9": "change its operands",
    "v = §(-1) ** 0.5": "change its operands",
    "v = §math.sqrt(n)": r"vy.f32\(x\)",
    "v = §math.log(f, 2)": "give it 1",
    "v = §round(f, 2)": "give it 1",
    "v = §np.sign(f)": "use vy.sign",
    "v = §vy.load(x, 0, 4)": "vy.load_vector",
    "v = §plain(f)": "@vy.function",
    "v = §sum(x)": "loops",
    "v = §vy.fmaa(f, f, f)": "did you mean `fma`",
    "v = §global_id.x": "vy.global_id",
    "v = §vy.global_id.w": "x",
    "v = §x.shape": "one extent",
    "v = x[§0:4]": "load_vector",
    "v = §[1, 2]": "vy.private",
    "y[0] = §TEXT": "capture numbers",
    "y[0] = §THING": "capture numbers",
    "v = §RAGGED[n]": "rows of one length",
    "v = §EMPTY[n]": "rows of one length",
    "v = f\n§v = x": "name of its own",
    "§x[0] = f": "vy.Out or vy.InOut",
    "v = §y[0]": "vy.InOut",
    "y[0] = §n": r"vy.f32\(",
    "v = §vy.shared(vy.f32)": "vy.shared",
    "v = vy.shared(vy.f32, §u)": "captured numbers",
    "a, b = §f": "one name to each",
    "for i in §range(0, 4, 0): pass": "positive or negative",
    "for i in §enumerate(x): pass": "range",
    "§for i in range(4): pass\nelse: pass": "flag",
    "§return f": "buffer",
    "§try: pass\nfinally: pass": "use assignments",
    "print(§f'{f:.2f}')": "format",
    "é = 1; v = §n / n": "write `//`",
    "if vy.lane_id == 0: §vy.barrier()": "",
}


def kernel_from(folder, text):
    path = folder / "user.py"
    path.write_text(text, encoding="utf-8")
    return runpy.run_path(str(path))["k"]


@pytest.mark.parametrize("body", REFUSED)
def test_refusals_point_at_python(body, tmp_path):
    marked = PRELUDE + textwrap.indent(body, "    ")
    before = marked.partition("§")[0].split("\n")
    with pytest.raises(vy.ValidationError) as caught:
        kernel_from(tmp_path, marked.replace("§", "")).module("reference")
    assert f"user.py:{len(before)}:{len(before[-1]) + 1}:" in str(caught.value)
    caught.match("Fix: .*" + REFUSED[body])


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        (PRELUDE + "    y[0] = again(f)", "use a loop"),
        ("@vy.kernel\ndef k(): pass", "workgroup=256"),
        ("@vy.kernel(workgroup='a')\ndef k(): pass", "workgroup=256"),
        ("@vy.kernel(workgroup=1)\ndef k(x): pass", "annotate it"),
        ("@vy.kernel(workgroup=1)\ndef k(x: list): pass", "vy.In"),
        ("@vy.kernel(workgroup=1)\ndef k(x: vy.In): pass", "specialize"),
        ("@vy.kernel(workgroup=1)\ndef k(*x: int): pass", "plainly"),
        ("@vy.kernel(workgroup=1)\ndef k() -> int: pass", "vy.Out"),
        ("@vy.kernel(workgroup=1)\nasync def k(): pass", "async"),
        ("k = vy.kernel(workgroup=1)(lambda: None)", "`def`"),
        ("exec('@vy.kernel(workgroup=1)\\ndef k(): pass')", "in a file"),
        ("vy.barrier()", "@vy.kernel"),
    ],
)
def test_refused_definitions(text, fix, tmp_path):
    with pytest.raises(vy.ValidationError, match=f"Fix: .*{fix}"):
        kernel_from(tmp_path, "import vyre_py as vy\n" + text).module("reference")
