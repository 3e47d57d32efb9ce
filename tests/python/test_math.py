"""Python's and NumPy's spellings of the math functions."""

import math

import numpy as np
import pytest

import vyre_py as vy

X = np.array([0.125, 0.5, 0.75])


@pytest.mark.parametrize(
    "function",
    [
        *(math.log1p, math.expm1, math.log10, math.cbrt, math.erfc, math.lgamma, math.asinh, math.atanh),
        *(
            np.log1p,
            np.expm1,
            np.log10,
            np.cbrt,
            np.arcsinh,
            np.arctanh,
            np.arccos,
            np.sqrt,
            np.floor,
            np.abs,
        ),
    ],
    ids=repr,
)
def test_a_function_gives_what_python_does(function):
    @vy.kernel(workgroup=3)
    def apply(x: vy.InOut[float]):
        x[vy.local_id.x] = function(x[vy.local_id.x]) + function(0.25)

    apply(y := X.copy(), grid=1, device="reference")
    np.testing.assert_allclose(y, [function(x) + function(0.25) for x in X], rtol=1e-15)


def test_constants_take_the_type_of_their_context_and_hypot_takes_several():
    @vy.kernel(workgroup=1)
    def apply(x: vy.InOut[vy.f32]):
        x[0] = math.hypot(x[0], x[1], x[2]) * np.sqrt(4) + np.arccosh(x[3]) + math.acosh(x[3])
        x[1] = np.hypot(x[2], 5.0) + np.power(x[1], 2.0)

    apply(x := np.float32([3, 4, 12, 1]), grid=1, device="reference")
    assert x.tolist() == [26, 29, 12, 1]


@vy.function
def sigmoid(x: float) -> float:
    return x + 100.0


def test_a_program_keeps_its_own_names():
    log10 = 3.0

    @vy.kernel(workgroup=1)
    def cbrt(hypot: float, y: vy.Out[float]):
        erfc = sigmoid(hypot)
        y[0] = erfc + log10

    config = vy.DispatchConfig(constants={"log10": 5.0})
    vy.compile(cbrt.program, config, device="reference")["cbrt"](hypot=1.0, y=(y := np.zeros(1)), grid=1)
    assert y[0] == 106


def test_own_names_do_not_hide_the_builtins_that_are_called():
    @vy.kernel(workgroup=1)
    def both(hypot: float, y: vy.Out[float]):
        log10 = math.log10(100.0 * hypot / 3.0)
        y[0] = sigmoid(log10) + vy.sigmoid(hypot - 3.0) + np.hypot(hypot, 4.0)

    both(hypot=3.0, y=(y := np.zeros(1)), grid=1, device="reference")
    assert y[0] == 107.5
