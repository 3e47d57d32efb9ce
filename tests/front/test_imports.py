"""Imports as files on a disk: where errors point, what the cache sees, and what is stored."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.front.formatter import format_source
from vyre_py.testing import filetest
from vyre_py.tune import read_plan

FILETESTS = Path(__file__).parents[1] / "filetests"
MAIN = 'import "lib/a.vyre" as a;\nkernel k(y: inout u32[]) workgroup(1) {\n    y[0] = a.f(y[0]);\n}\n'


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()

    def write(b, a='import "b.vyre";\nfn f(x: u32) -> u32 { return g(x); }'):
        for name, text in {"main.vyre": MAIN, "lib/a.vyre": a, "lib/b.vyre": b}.items():
            (tmp_path / name).write_text(text)

    return write


def adding(number):
    return f"fn g(x: u32) -> u32 {{ return x + {number}; }}"


def result(kernel):
    y = np.array([5], np.uint32)
    kernel(y, grid=1)
    return y[0]


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("\n\nfn g( {", "lib/b.vyre:3:7", "expected"),
        ("\nfn g(x: u32) -> u32 { return z; }", "lib/b.vyre:2:30", "`z` is not declared"),
        ('\n import "c.vyre";', "lib/b.vyre:2:2", 'cannot import "c.vyre"'),
        ('import "../lib";', "lib/b.vyre:1:1", "no file is at"),
        ('import "\0";', "lib/b.vyre:1:1", "no file is at"),
        ("import std.goldylocks;", "lib/b.vyre:1:1", "did you mean `std.goldilocks`"),
        ("import std.math;", "lib/b.vyre:1:1", "are builtins"),
        ('from "c.vyre" import f;', "lib/b.vyre:1:6", "write `import std.random;`"),
        (
            "import std.random as r; fn g(x: u32) -> u32 {\nreturn philox(x); }",
            "lib/b.vyre:2:8",
            "`r.philox`?",
        ),
        ("import std;", "lib/b.vyre:1:11", "write `import std.random;`"),
        ("import std.goldilocks with x;", "lib/b.vyre:1:23", "`with (NAME = VALUE)`"),
        ("fn g() { import std.goldilocks; }", "lib/b.vyre:1:10", "outside any function"),
        ('import "b.vyre";', "lib/b.vyre:1:1", "circle: lib/b.vyre imports lib/b.vyre"),
        (
            'import "../main.vyre";',
            "lib/b.vyre:1:1",
            "main.vyre imports lib/a.vyre imports lib/b.vyre imports main.vyre",
        ),
        (adding(1) + '\nstatic_assert(false, "no");', "lib/b.vyre:2:1", "static assertion failed"),
    ],
)
def test_an_error_is_at_its_own_file_and_line(write, text, place, words):
    write(text)
    with pytest.raises((vy.ParseError, vy.ValidationError)) as caught:
        vy.compile("main.vyre", device="reference")
    assert str(caught.value.span) == place
    assert words in str(caught.value)


def test_a_fault_is_at_its_own_file_and_line(write, device):
    write('fn g(x: u32) -> u32 {\n\n\n\n    assert(x > 9, "too small");\n    return x;\n}')
    with pytest.raises(vy.KernelFault) as caught:
        result(vy.compile("main.vyre", device=device)["k"])
    assert str(caught.value).startswith("lib/b.vyre:5:5")
    assert 'assert(x > 9, "too small");' in str(caught.value)


def test_a_race_names_the_file_of_the_call(write):
    write("fn g(x: u32) -> u32 { shared s: u32[1]; return s[0]; }")
    with pytest.raises(vy.KernelFault, match=r"line 2 of lib/a\.vyre, from line 3 of main\.vyre"):
        result(vy.compile("main.vyre", device="reference")["k"])


def test_only_an_import_is_one(write):
    text = '# import "none.vyre";\nkernel k() workgroup(1) { let import = 1; trap("import std.none;"); }'
    assert vy.parse(text).kernel_names == ("k",)
    assert len(vy.parse("import # why\n std . # so\n goldilocks;").imported) == 1


@pytest.mark.parametrize("device", ["sim", "cpu"])
@pytest.mark.parametrize("given", [str, vy.load, lambda path: vy.Program(vy.load(path).items)])
def test_the_cache_sees_a_change_in_any_file(write, given, device, monkeypatch, tmp_path):
    monkeypatch.setenv("VYRE_CACHE", str(tmp_path / "cache"))
    for number in (1, 2):
        write(adding(number))
        assert result(vy.compile(given("main.vyre"), device=device)["k"]) == 5 + number


def test_a_cache_hit_needs_no_parser(write, monkeypatch, tmp_path):
    monkeypatch.setenv("VYRE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(vy.__file__).parents[1]))
    write(adding(1))
    ptx = vy.runtime.compile_to_ptx(vy.load("main.vyre"))
    script = "import sys, vyre_py.runtime as r; print(r.compile_to_ptx('main.vyre'), 'lark' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{ptx} False\n"


def test_a_program_keeps_its_files_as_they_were(write):
    write(adding(1))
    program = vy.load("main.vyre")
    write(adding(2))
    assert vy.load("main.vyre") != program
    assert result(vy.compile(pickle.loads(pickle.dumps(program)), device="reference")["k"]) == 6


def test_a_file_that_many_import_is_read_once(tmp_path):
    for level in range(40):
        (tmp_path / f"{level}.vyre").write_text(
            f'import "{level + 1}.vyre" as a; import "./{level + 1}.vyre" as b;'
        )
    (tmp_path / "40.vyre").write_text("")
    program = vy.parse('import "0.vyre"; kernel k() workgroup(1) { }', str(tmp_path / "main.vyre"))
    vy.compile(pickle.loads(pickle.dumps(program)), device="reference")
    for level in range(40, 70):
        (tmp_path / f"{level}.vyre").write_text(f'import "{level + 1}.vyre";')
    with pytest.raises(vy.ParseError, match="nested more than 64 deep"):
        vy.load(tmp_path / "0.vyre")


def test_endless_instances_are_refused():
    text = "fn f(N: const) { f(N + 1); } kernel k() workgroup(1) { f(0); }"
    with pytest.raises(vy.ValidationError, match="call `f` in a branch of a `const if`"):
        vy.compile(vy.parse(text), device="reference")


def test_formatting_reads_no_other_file():
    messy = 'import "none.vyre"as a with(N=-1,T=f32);import std . none;'
    messy += "fn f [T,N](x:a.T,g:fn){const if N>1{a . h(x);}}"
    assert format_source(messy) == (
        'import "none.vyre" as a with (N = -1, T = f32);\nimport std.none;\n'
        "fn f[T, N](x: a.T, g: fn) { const if N > 1 { a.h(x); } }\n"
    )


def test_a_stored_plan_needs_no_other_file(write, tmp_path):
    write('fn g[T](x: T) -> T { var v = x; while v < 90 { v *= 2; }\n\n assert(v != 96, "odd"); return v; }')
    vy.tune_chunks("main.vyre", chunk=2).save("plan")
    for path in (tmp_path / "lib").iterdir():
        path.unlink()
    kernel = read_plan("plan").load("reference")
    assert result(kernel) == 160
    with pytest.raises(vy.KernelFault, match=r"lib/b\.vyre:3:2"):
        kernel(np.array([3], np.uint32), grid=1)


KEPT = """
import "{imported}/scale.vyre";
import "{imported}/settings.vyre";
import "{imported}/scale.vyre" as other with (FACTOR = N + 1, STEPS = OWN, finish = less);
const N = 4;
const OWN: u32[2] = [8, 9];
fn max(a: u32, b: u32) -> u32 {{ return 77; }}
fn less(x: u32) -> u32 {{ return x - 1; }}
fn loop[T](v: T, STEP: const, HOW: const, f: fn, g: fn) -> T {{
    var sum = v;
    let FACTOR = other.stepped(1) + other.STEPS[0];
    while sum < 1000 {{
        const if HOW == "up" {{ sum = g(f(sum), 0) + STEP + FACTOR; }} else {{ nowhere(); }}
    }}
    return sum;
}}
kernel k(y: inout u32[]) workgroup(1) {{
    y[0] = loop(y[0], 2u32, "up", other.scale, abs_diff) + max(1, 2)
        + loop(shifted(y[0]), 3, "up", scale, abs_diff);
}}
"""


def test_chunks_keep_the_meaning_of_every_name():
    def loop(value, step, f):
        return value if value >= 1000 else loop(f(value) + step + 17, step, f)

    program = vy.parse(KEPT.format(imported=(FILETESTS.parent / "imported").as_posix()))
    plan = vy.tune_chunks(program, chunk=2, config=vy.DispatchConfig(constants={"N": 6, "OFFSET": 1}))
    assert (
        result(plan.load("reference")) == loop(5, 2, lambda x: 7 * x - 1) + loop(6, 3, lambda x: 2 * x) + 77
    )
    assert not any("import" in chunk.source for chunk in plan.chunks)


def test_a_kernel_that_calls_generic_functions_is_cut():
    program = filetest.load(FILETESTS / "generics.vyre").program()
    y = np.zeros(7, np.uint32)
    plan = vy.tune_chunks(program, kernel="parameters", chunk=3)
    plan.load("reference")(np.array([100, 20, 200, 3], np.uint8), y, grid=1)
    assert y.tolist() == [400000, 3, 200, 2000, 243, 1107, 5]


def test_an_imported_table_has_a_shape(write):
    write("const K: u32[2, 7] = [[0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0]];")
    body = "y[0] = u32(10 * len(b.K.shape) + b.K.shape[1]);"
    program = vy.parse(f'import "lib/b.vyre" as b; kernel k(y: out u32[]) workgroup(1) {{ {body} }}')
    assert result(vy.compile(program, device="reference")["k"]) == 27


@pytest.mark.parametrize("use", ["let s: b.S = y[0];", "b.f(y);"])
def test_structs_of_one_name_are_told_apart(write, use):
    write("struct S { a: f32; } fn f(x: in S[]) { }")
    text = f'import "lib/b.vyre" as b; struct S {{ a: u8; }} kernel k(y: in S[]) workgroup(1) {{ {use} }}'
    with pytest.raises(vy.ValidationError, match=r"S \{ a: f32; \} and S \{ a: u8; \}"):
        vy.program_to_ptx(vy.parse(text))
