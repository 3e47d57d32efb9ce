"""Findings that no line of a file test can mark, and the text of diagnostics.

To update the pinned diagnostics: VYRE_UPDATE_PINS=1 pytest -k pinned
"""

import contextlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.gate import check
from vyre_py.gate.findings import CODES
from vyre_py.testing import filetest

HERE = Path(__file__).parent
REFUSED = sorted((HERE.parent / "filetests" / "refused").glob("*.vyre"))
PROGRAM = vy.parse("const N = 4; type T = f32; kernel k(y: out T[]) workgroup(N) { y[0] = 1; }")


def codes(*arguments):
    with pytest.raises(vy.ValidationError) as caught:
        vy.program_to_ptx_for_sm_and_subgroup(*arguments)
    return [finding.code for finding in caught.value.findings]


@pytest.mark.parametrize("sm", [0, -80, 60, 77, 122, "sm_80a", "ampere", "", None, 80.0, True])
def test_unknown_target(sm):
    assert codes(PROGRAM, None, sm, 32) == ["unknown-target"]


@pytest.mark.parametrize("sm", [90, "90", "sm_90", np.int64(90)])
def test_spellings_of_a_target(sm):
    assert ".target sm_90\n" in vy.program_to_ptx_for_sm(PROGRAM, None, sm)


@pytest.mark.parametrize("width", [0, -1, 3, 24, 64, "32", 32.0, None, True])
def test_bad_subgroup_size(width):
    assert codes(PROGRAM, None, 80, width) == ["bad-subgroup-size"]


@pytest.mark.parametrize("constants", [{"M": 1}, {"k": 1}, {"N": "1; const X = 2"}, {"N": ""}, {"T": 3}])
def test_bad_override(constants):
    assert codes(PROGRAM, vy.DispatchConfig(constants=constants), 80, 32) == ["bad-option"]


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": "wrap"},
        {"ulp_budget": -1},
        {"ulp_budget": 1.5},
        {"constants": [1]},
        {"constants": {"N": None}},
        {"constants": {"N": [1 << 5000]}},
    ],
)
def test_bad_config(options):
    with pytest.raises(vy.ValidationError, match=r"error\[bad-option\]"):
        vy.DispatchConfig(**options)


@pytest.mark.parametrize("odd", [-(10**5000), [10**5000], np.array([32, 32]), "x" * 999], ids=type)
def test_any_wrong_option_gets_a_short_message(odd):
    for attempt in (
        lambda: vy.program_to_ptx_for_sm(PROGRAM, None, odd),
        lambda: vy.program_to_ptx_for_sm_and_subgroup(PROGRAM, None, 80, odd),
        lambda: vy.DispatchConfig(bounds=odd),
        lambda: vy.DispatchConfig(ulp_budget=odd),
        lambda: vy.DispatchConfig(lineinfo=odd),
        lambda: vy.kernel(workgroup=1, subgroup_size=odd),
        lambda: vy.function(odd),
    ):
        with pytest.raises(vy.ValidationError) as caught:
            attempt()
        assert len(caught.value.message) < 120


def test_a_type_overrides_as_its_name_does():
    assert vy.DispatchConfig(constants={"T": vy.bf16}) == vy.DispatchConfig(constants={"T": "bf16"})


def test_arguments_of_the_wrong_kind():
    assert codes("kernel k() workgroup(1) { }", None, 80, 32) == ["bad-option"]
    assert codes(PROGRAM, 90, 80, 32) == ["bad-option"]


def test_every_finding_comes_at_once():
    found = codes(vy.parse("const A = b;\nconst C: u8 = 256;"), vy.DispatchConfig(constants={"D": 1}), 0, 3)
    expected = "unknown-target bad-subgroup-size bad-option no-kernel unknown-name does-not-fit"
    assert found == expected.split()


def test_a_loop_that_counts_down_is_not_silent(caplog):
    text = "kernel k(n: u64) workgroup(1) {{ for i in {}..0 step -1 {{ }} }}"
    check(vy.parse(text.format(10)))
    assert "<string>:1:53: a loop with a negative step runs no iteration. Fix: count up" in caplog.text
    with pytest.raises(vy.ValidationError, match="Fix: count up"):
        check(vy.parse(text.format("n")))


def test_a_limit_is_the_targets_own():
    program = vy.parse("kernel k() workgroup(1) { shared s: u8[200000]; }")
    assert check(program, None, 90, 32).kernels["k"].signature.dynamic_shared_bytes == 200000
    assert codes(program, None, 80, 32) == ["target-limit"]


def test_every_code_has_a_test():
    marked = {code for path in REFUSED for _, code in filetest.load(path).findings}
    assert marked | {"unknown-target", "bad-subgroup-size", "bad-option", "no-kernel"} >= set(CODES)


def diagnostics(path):
    test = filetest.load(path)
    with contextlib.chdir(path.parent):
        program = vy.parse(test.source.text, path.name)
    with pytest.raises(vy.ValidationError) as caught:
        check(program, None, test.refusals[0].sm or 90, 32)
    return caught.value


@pytest.mark.parametrize("path", REFUSED, ids=lambda path: path.stem)
def test_diagnostics_are_pinned(path, pinned):
    pinned(HERE / "diagnostics" / f"{path.stem}.txt", f"{diagnostics(path)}\n")


def test_an_error_survives_pickling():
    error = diagnostics(REFUSED[0])
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_flood_of_findings_is_cut_short():
    body = "".join(f"let v{k} = unknown{k};\n" for k in range(500))
    with pytest.raises(vy.ValidationError) as caught:
        vy.program_to_ptx(vy.parse(f"kernel k() workgroup(1) {{\n{body}}}"))
    assert len(caught.value.findings) == 500
    assert "400 more findings" in str(caught.value)
