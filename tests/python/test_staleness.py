"""A kernel runs the code that Python loaded, with the values that Python would read now."""

import os
import runpy
import types

import numpy as np
import pytest

import vyre_py as vy

FACTORY = """\
import vyre_py as vy
A, B = 11, 2222
def make():
    @vy.function
    def value(v: vy.i64 = 0) -> vy.i64:
        return v + A
    @vy.kernel(workgroup=1)
    def k(y: vy.Out[vy.i64]):
        y[0] = value() * 1 + 0
    return k
"""


def stored(kernel):
    y = np.zeros(1, np.int64)
    kernel(y, grid=1, device="reference")
    return y[0]


@pytest.mark.parametrize("lazy", ["", "from __future__ import annotations\n"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("+ 0", "+ 9"), ("+ 0", "+ 0.0"), ("* 1", "- 1"), ("v + A", "v + B"), ("v: vy.i64", "v: vy.u64")),
        *(("-> vy.i64", "-> vy.i32"), ("vy.Out", "vy.InOut"), ("A, B", "\nA, B"), ("return k", "return (")),
    ],
)
def test_an_edited_file_is_refused(old, new, lazy, tmp_path):
    path = tmp_path / "user.py"
    path.write_text(lazy + FACTORY)
    make = runpy.run_path(str(path))["make"]
    earlier = make()
    path.write_text(lazy + FACTORY.replace(old, new) + "\n")
    with pytest.raises(vy.ValidationError, match="has changed since Python compiled it"):
        make()
    assert stored(earlier) == 11


@pytest.mark.parametrize(
    ("old", "new"), [("= 0)", "= 5)"), ("workgroup=1", "workgroup=2"), ("11,", "12,"), ("+ 0", "+ 0  # why")]
)
def test_an_edit_that_python_has_the_answer_to_changes_nothing(old, new, tmp_path):
    path = tmp_path / "user.py"
    path.write_text(FACTORY)
    make = runpy.run_path(str(path))["make"]
    path.write_text(FACTORY.replace(old, new) + "\n")
    assert stored(make()) == 11  # Two threads would race.


@pytest.mark.parametrize("start", ["try: {}\nfinally: pass", "for _ in [0]: {}", "{0}\n{0}; B = 1"])
def test_an_unedited_file_is_taken_wherever_it_imports(start, tmp_path):
    path = tmp_path / "user.py"
    first, rest = FACTORY.replace("value() * 1", "vy.max(value(), 1)").split("\n", 1)
    path.write_text(f"{start.format(first)}\n{rest}")
    assert stored(runpy.run_path(str(path))["make"]()) == 11


def test_a_reload_follows_an_edit_that_keeps_the_size_and_time_stamp(tmp_path):
    path = tmp_path / "user.py"
    for added in (0, 9):
        path.write_text(FACTORY.replace("+ 0", f"+ {added}"))
        os.utime(path, (1e9, 1e9))
        assert stored(runpy.run_path(str(path))["make"]()) == 11 + added


def test_follows_all_that_it_captures():
    scale, table, options = 2, [[1, 2], [3, 4]], {"cell": np.array(5), "inner": types.SimpleNamespace(k=1)}

    @vy.function
    def inner(v: int = 1) -> int:
        return v * scale + table[1][0] + int(len(table))  # noqa: RUF046

    @vy.function
    def outer() -> int:
        return inner() + options["cell"] * options["inner"].k

    @vy.kernel(workgroup=1)
    def k(y: vy.Out[int]):
        y[0] = outer()

    seen = set()

    def agrees():
        seen.add(int(outer()))
        return stored(k) == outer()

    assert agrees()
    scale = 3
    assert agrees()
    inner.__defaults__ = (7,)
    assert agrees()
    table[1][0] = 30
    assert agrees()
    table.append([5, 6])
    assert agrees()
    options["cell"][()] = 50
    assert agrees()
    options["inner"].k = 2
    assert agrees()
    options["inner"] = types.SimpleNamespace(k=3)
    assert agrees()
    assert len(seen) == 8


THREADS, SCALE = 1, 2


@vy.function
def scaled(v: int) -> int:
    return v * SCALE


def test_a_tuned_kernel_follows_the_values_that_were_not_tuned(monkeypatch):
    @vy.kernel(workgroup=THREADS)
    def k(y: vy.Out[int]):
        y[vy.global_id.x] = scaled(THREADS)

    y = np.zeros(4, np.int64)
    tuned = vy.autotune(k, {"THREADS": [4]}, y, device="sim")
    for value in (2, 5):
        monkeypatch.setitem(globals(), "SCALE", value)
        monkeypatch.setitem(globals(), "THREADS", value)
        tuned(y)
        assert y.tolist() == [4 * value] * 4
