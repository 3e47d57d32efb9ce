"""`ulp_budget` picks a hardware approximation only where its error fits."""

import numpy as np
import pytest

import vyre_py as vy
from benchmarks import math_samples as ms
from vyre_py.ir.ops import LIBRARY_OPS
from vyre_py.std.math import APPROXIMATIONS

each_approximation = pytest.mark.parametrize(
    ("name", "budget"), [(name, one.ulp) for name, several in APPROXIMATIONS.items() for one in several]
)


def ptx(name, type, budget):
    return vy.program_to_ptx(ms.program(name, type), vy.DispatchConfig(ulp_budget=budget))


def worst_error(name, type, arguments, device, budget):
    results = ms.evaluate(name, type, arguments, device, budget)
    with np.errstate(all="ignore"):
        return ms.errors_against_f64(np, results.astype(np.float64), ms.in_f64(name, arguments), type).max()


@each_approximation
def test_an_approximation_starts_at_its_own_error(name, budget):
    assert ".approx" in ptx(name, "f32", budget)
    assert ptx(name, "f32", budget) != ptx(name, "f32", budget - 1)


@each_approximation
def test_errors_and_special_values_fit_the_budget(name, budget, device):
    assert worst_error(name, "f32", ms.samples(name, "f32", 20_000), device, budget) <= budget


@pytest.mark.parametrize("name", APPROXIMATIONS)
@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_halves_fit_a_budget_of_one(name, type, device):
    assert ".approx" in ptx(name, type, 1)
    assert ".approx" not in ptx(name, type, 0)
    x = np.arange(1 << 16, dtype=np.uint16).view(ms.DTYPES[type])
    assert worst_error(name, type, [x], device, 1) <= 1


@pytest.mark.parametrize(("name", "type"), [("exp", "f64"), ("rcp", "f64"), ("log2", "f32"), ("sin", "f32")])
def test_no_budget_changes_what_has_no_approximation(name, type):
    assert ptx(name, type, 1 << 40) == ptx(name, type, None)


@pytest.mark.parametrize("name", LIBRARY_OPS)
def test_a_program_cannot_call_the_hardware_itself(name):
    program = vy.parse(f"kernel k(x: inout f32[]) workgroup(1) {{ x[0] = {name}(x[0]); }}")
    with pytest.raises(vy.ValidationError, match=name):
        vy.program_to_ptx(program, vy.DispatchConfig(ulp_budget=1000))
