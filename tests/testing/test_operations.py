"""Every operation on every type, and every conversion, on edge values: the devices equal the reference."""

import numpy as np
import pytest

from vyre_py.gate.targets import SUBGROUP_SIZES
from vyre_py.ir.ops import OPS
from vyre_py.ir.types import BF16, F16, FP8, I8, SCALARS, U8
from vyre_py.testing.fuzzing.case import Options
from vyre_py.testing.fuzzing.differential import run_cases
from vyre_py.testing.fuzzing.grids import SUBJECTS, Subject, grid_case

DEVICES = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]


def options_for(subject):
    yield Options()
    if subject.group == "subgroup":
        yield Options(75, 32)
        yield Options(80, SUBGROUP_SIZES[SUBJECTS.index(subject) % 5])
    elif {BF16, *FP8} & {*subject} and subject.group != "math":
        yield Options(75)


@pytest.mark.parametrize("on", DEVICES)
@pytest.mark.parametrize("name", [*OPS, "convert", "bitcast"])
def test_operation(name, on):
    subjects = [subject for subject in SUBJECTS if subject.name == name]
    cases = [
        grid_case(subject, "core" if subject.group == "math" else "edges", options)
        for subject in subjects
        for options in options_for(subject)
    ]
    tally = run_cases(cases, [on])
    assert not tally.failures, tally.failures[0]
    assert tally.agreed == len(cases) > 0
    assert tally.pairs == ({(name, type.name) for type in OPS[name].types} if name in OPS else set())


def test_every_conversion_is_a_subject():
    assert len({subject for subject in SUBJECTS if subject.name == "convert"}) == len(SCALARS) ** 2


def test_exhaustive_grids_are_small_enough_to_make():
    for subject in SUBJECTS:
        if subject.can_be_exhaustive:
            assert sum(type.bits for type in subject.operands) <= 24, subject


@pytest.mark.parametrize(
    "subject", [Subject("div", I8), Subject("shl", U8), Subject("add_carry", U8)], ids=str
)
def test_exhaustive_grids_hold_every_pair(subject):
    a, b, *_ = grid_case(subject, "all", Options()).arguments
    assert len(set(zip(a.tolist(), b.tolist(), strict=True))) == 256 * 256


def test_exhaustive_grids_hold_every_16_bit_input():
    a, _ = grid_case(Subject("sqrt", F16), "all", Options()).arguments
    assert np.array_equal(a.view(np.uint16), np.arange(1 << 16))
