"""The fuzzer finds a planted bug, and cuts it down to a file test."""

import os
import time
from collections import deque

import pytest

from vyre_py.cli import main
from vyre_py.emit import writer
from vyre_py.ir.types import U16
from vyre_py.testing import filetest
from vyre_py.testing.fuzzing.case import Options
from vyre_py.testing.fuzzing.differential import run_cases
from vyre_py.testing.fuzzing.grids import Subject, grid_case
from vyre_py.testing.fuzzing.shrink import as_file_test, shrink
from vyre_py.workers import Lost, run_jobs

LOWERINGS = writer.INTRINSICS


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("VYRE_CACHE", "0")


def test_fuzz_reports_what_agreed(capsys):
    assert main(["fuzz", "--seed", "14", "--count", "5", "--device", "sim:sm_75"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("ok: 5 programs match the reference on sim:sm_75 (seeds 14 to 18, ")
    assert "fuzzing seeds 14 to 18" in err


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--count", "0"], 64),
        (["--seed", "x"], 64),
        (["--device", "tpu"], 1),
        (["--device=sim:sm_75", "--device=sim:sm_80"], 1),
    ],
)
def test_fuzz_refuses_bad_options(words, status, capsys):
    assert main(["fuzz", *words]) == status
    assert "Fix: " in capsys.readouterr().err


def test_a_mismatch_becomes_a_small_file_test(monkeypatch, tmp_path, capsys):
    path = tmp_path / "found.vyre"
    with monkeypatch.context() as patch:
        patch.setitem(LOWERINGS, "rotl", LOWERINGS["rotr"])
        assert main(["fuzz", "--seed", "0", "--device", "sim", "-o", str(path)]) == 1
        with pytest.raises(AssertionError, match="differ"):
            filetest.load(path).run("sim")
    assert "mismatch on sim" in capsys.readouterr().err
    test = filetest.load(path)
    test.run("sim")
    assert "rotl" in str(test.program())
    assert len(str(test.program()).splitlines()) <= 12
    assert len(path.read_text().splitlines()) <= 25


def test_a_grid_is_cut_to_one_row(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "add_sat", LOWERINGS["max"])
    (failure,) = run_cases([grid_case(Subject("add_sat", U16), "edges", Options())], ["sim"]).failures
    assert {argument.size for argument in shrink(failure).case.arguments} == {1}


def test_a_crash_of_the_compiler_is_blamed_on_its_kernel(monkeypatch):
    monkeypatch.delitem(LOWERINGS, "clz")
    cases = [grid_case(Subject(name, U16), "core", Options()) for name in ("ctz", "clz", "abs")]
    tally = run_cases(cases, ["sim"])
    assert [(f.case.kernel, f.stage, f.kind) for f in tally.failures] == [
        ("test_clz_u16", "compiler", "AttributeError")
    ]
    assert tally.agreed == 2
    text = as_file_test(tally.failures[0])
    monkeypatch.undo()
    filetest.read(text).run("sim")


@pytest.mark.parametrize(
    ("work", "jobs", "patience", "results"),
    [
        (abs, [-1, -2, -3], 60, [1, 2, 3]),
        (os._exit, [1], 60, [Lost("crash")]),
        (time.sleep, [1000], 0.2, [Lost("hang")]),
        (eval, ["exit(1)", "1 / 0", "3"], 60, [Lost("crash"), Lost("crash"), 3]),
    ],
)
def test_workers_answer_or_are_given_up(work, jobs, patience, results):
    answers = run_jobs(work, deque(jobs), 1, patience, is_spoilt=lambda result: result == 2)
    assert list(answers) == list(zip(jobs, results, strict=True))


def test_a_spoilt_worker_gets_no_other_job():
    jobs = deque(f"__import__('os').getpid(), {is_spoilt}" for is_spoilt in (False, True, False))
    first, second, third = (pid for _, (pid, _) in run_jobs(eval, jobs, 1, 60, lambda result: result[1]))
    assert first == second != third
