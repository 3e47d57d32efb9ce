"""`**`, NumPy's functions and `sympy.lambdify` on a builder's values."""

import numpy as np
import pytest
import sympy

import vyre_py as vy

S, T = sympy.symbols("s t", real=True)


def evaluate(function, *columns, device="reference"):
    b, type = vy.Builder(), {"float32": "f32", "float64": "f64", "int32": "i32"}[columns[0].dtype.name]
    parameters = {f"x{k}": f"in {type}[]" for k in range(len(columns))}
    with b.kernel("k", {**parameters, "y": f"out {type}[]"}, workgroup=32) as (*inputs, y):
        y[b.global_id.x] = function(b, *[x[b.global_id.x] for x in inputs])
    program = b.build()
    assert vy.parse(str(program)) == program
    vy.compile(program, device=device)["k"](*columns, results := np.zeros_like(columns[0]))
    return results.tolist()


@pytest.mark.parametrize("exponent", [0, 1, 2, np.int8(5), 16])
def test_small_powers_are_products(exponent):
    x = [-3, 0, 2]
    assert evaluate(lambda b, v: v**exponent, np.int32(x)) == [v ** int(exponent) for v in x]


def test_other_powers_are_pow():
    x = np.float32([4, 0.25])
    assert evaluate(lambda b, v: v**-2 + v**0.5, x) == [2.0625, 16.5]
    assert evaluate(lambda b, v: v**17, x) == [2.0**34, 2.0**-34]
    assert evaluate(lambda b, v: 16**v + np.float32(16) ** v, x) == [131072, 4]
    with pytest.raises(vy.ValidationError, match=r"`pow` takes .*not i32"):
        evaluate(lambda b, v: v**v, np.int32([2]))


def test_a_power_of_a_variable_is_its_value_then():
    def body(b, v):
        s = b.var("s", v)
        first = s**1
        s **= 3
        with b.for_("i", 0, 1):
            s **= 2
        return s + first

    assert evaluate(body, np.int32([2])) == [66]


def test_a_numpy_scalar_may_stand_on_the_left():
    def body(b, v):
        return np.where(np.int32(3) < v, np.int32(7) - v, (np.int32(1) << v) | (np.int32(9) % v))

    assert evaluate(body, np.int32([2, 5])) == [5, 2]


def test_numpy_functions_that_only_hold_values_still_take_them():
    assert evaluate(lambda b, v: np.stack([v, v + 1]).sum() + np.ndim(v), np.int32([2])) == [5]


SMOOTH = (
    sympy.exp(-(S**2) / 2) / sympy.sqrt(2 * sympy.pi) + sympy.asinh(T) * S ** sympy.Rational(3, 2) / T**3
) + sympy.atan2(S, T) * sympy.Abs(sympy.log(S)) ** T
SPECIAL = sympy.erfc(S) + sympy.loggamma(T) + sympy.Max(S, T) + 2**S
CHOICES = sympy.Piecewise((S**2, S < 1), (sympy.sign(T - 2), T > S), (1 / S, True)) + sympy.Min(S, T, 1)


@pytest.mark.parametrize(
    ("expression", "modules", "dtype"),
    [
        (SMOOTH + SPECIAL, lambda b: b, np.float32),
        (SMOOTH + SPECIAL + CHOICES, lambda b: [b, "numpy"], np.float32),
        (SMOOTH + CHOICES, lambda b: "numpy", np.float64),
    ],
    ids=["builder", "both", "numpy"],
)
def test_lambdify(expression, modules, dtype, device):
    s, t = np.array([[0.5, 1.25, 3], [0.75, 2.5, 1.5]], dtype)
    results = evaluate(
        lambda b, *xs: sympy.lambdify((S, T), expression, modules(b))(*xs), s, t, device=device
    )
    exact = [
        expression.subs({S: sympy.Rational(float(u)), T: sympy.Rational(float(v))})
        for u, v in zip(s, t, strict=True)
    ]
    np.testing.assert_allclose(results, [float(value.evalf(30)) for value in exact], 8 * np.finfo(dtype).eps)


def test_a_program_s_own_names_hide_the_math_functions():
    b = vy.Builder()
    b.const("log10", 3)
    b.alias("cbrt", "u32")
    with b.function("sigmoid", {"y": "out u32[]", "v": b.cbrt}) as (y, v):
        y[0] = v
    with b.kernel("k", {"y": "out u32[]"}, workgroup=1) as (y,):
        b.sigmoid(y, b.cbrt(b.log10))
    vy.compile(b.build(), device="reference")["k"](y := np.zeros(1, np.uint32), grid=1)
    assert y[0] == 3
