"""Every math function is inside its bound, and gives the same bits on every device."""

import math
from functools import cache

import numpy as np
import pytest

import vyre_py as vy
from benchmarks import math_samples as ms
from vyre_py.runtime import assemble

each_function = pytest.mark.parametrize("name", ms.FUNCTIONS)
wide_types = pytest.mark.parametrize("type", ["f32", "f64"])


@cache
def on_reference(name, type):
    arguments = ms.samples(name, type, 2000)
    return arguments, ms.evaluate(name, type, arguments, "reference")


def assert_within(bound, errors, arguments):
    worst = errors.argmax()
    assert errors[worst] <= bound, f"at {[float(column[worst]).hex() for column in arguments]}"


@each_function
@wide_types
def test_error_against_mpmath(name, type):
    arguments, results = on_reference(name, type)
    assert_within(ms.promised_ulp(name), ms.errors_against_mpmath(name, arguments, results), arguments)


@each_function
@wide_types
@pytest.mark.parametrize("other", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_same_bits_as_the_reference(name, type, other):
    arguments, results = on_reference(name, type)
    assert ms.same_bits(ms.evaluate(name, type, arguments, other), results)


@each_function
@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_every_half_is_nearly_correctly_rounded(name, type):
    x = np.arange(1 << 16, dtype=np.uint16).view(ms.DTYPES[type])
    arguments = [x] if name in ms.ONE_ARGUMENT else [x, np.random.default_rng(0).permutation(x)]
    results = ms.evaluate(name, type, arguments, "reference")
    with np.errstate(all="ignore"):
        errors = ms.errors_against_f64(np, results.astype(np.float64), ms.in_f64(name, arguments), type)
    assert_within(0.501, errors, arguments)


@each_function
@wide_types
def test_assembles_without_a_stack(name, type):
    ptx = vy.program_to_ptx_for_sm(ms.program(name, type), None, 80)
    assert assemble(ptx, 80).kernels["apply"].stack_bytes == 0
    assert ".approx" not in ptx
    assert type == "f64" or "f64" not in ptx


@wide_types
def test_results_that_a_float_can_hold_are_exact(type):
    def evaluate(name, *arguments):
        return ms.evaluate(
            name, type, [np.array(a, ms.DTYPES[type]) for a in arguments], "reference"
        ).tolist()

    info = np.finfo(ms.DTYPES[type])
    exponents = list(range(info.minexp - info.nmant, info.maxexp))
    powers = [math.ldexp(1, exponent) for exponent in exponents]
    assert evaluate("exp2", exponents) == powers
    assert evaluate("log2", powers) == exponents
    assert evaluate("pow", [2] * len(powers), exponents) == powers

    pairs = [(x, y) for x in range(-300, 300) for y in range(25) if abs(x**y) < 2 ** (info.nmant + 1)]
    assert evaluate("pow", *zip(*pairs, strict=True)) == [x**y for x, y in pairs]
    x = np.random.default_rng(0).lognormal(0, 10, 5000).astype(ms.DTYPES[type])
    assert evaluate("pow", x, np.ones_like(x)) == x.tolist()

    tens = [k for k in range(23) if 5**k < 2 ** (info.nmant + 1)]
    assert evaluate("log10", [10.0**k for k in tens]) == tens
    roots = [math.ldexp(k, shift) for k in range(-255, 256) for shift in (-45, 0, 30)]
    assert evaluate("cbrt", [root * root * root for root in roots]) == roots
    triples = [(m * m - k * k, 2 * m * k, m * m + k * k) for m in range(45) for k in range(m)]
    a, b, c = np.array(triples).T * float(info.smallest_subnormal)
    assert evaluate("hypot", a, b) == c.tolist()
    assert evaluate("hypot", x, np.zeros_like(x)) == x.tolist()
    assert evaluate("lgamma", [1, 2]) == [0, 0]

    for name in ("exp", "cos", "cosh", "erfc"):
        assert evaluate(name, [0.0, -0.0]) == [1, 1]
    for name in ("tanh", "erf"):
        assert evaluate(name, [20, -1e30, math.inf]) == [1, -1, 1]


@wide_types
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_bounded_functions_stay_inside_one(name, type):
    assert np.nanmax(np.abs(on_reference(name, type)[1])) == 1


def test_the_measures_see_each_kind_of_error():
    x = np.array([1, 0, -1, np.inf, 4, 4], np.float32)
    wrong = np.array([1 + 3 * 2.0**-23, -np.inf, 1, 1e-45, np.nan, 0.5], np.float32)
    expected = [3, np.inf, np.inf, np.inf, np.inf, 0]
    assert ms.errors_against_mpmath("rsqrt", [x], wrong).tolist() == expected
    assert ms.errors_against_f64(np, wrong.astype(float), ms.in_f64("rsqrt", [x]), "f32").tolist() == expected
