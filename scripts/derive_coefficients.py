"""Derives every constant, polynomial and table of the math library, and writes vyre_py/std/math/derived/.

    python scripts/derive_coefficients.py

A polynomial is a weighted least-squares fit at Chebyshev nodes, which comes close to the minimax one. Its
coefficients are rounded one at a time, lowest first, and the higher ones make up for each rounding.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from mpmath import mp, mpf

DIRECTORY = Path(__file__).resolve().parent.parent / "vyre_py" / "std" / "math" / "derived"
HEADER = "# Written by scripts/derive_coefficients.py: change that, not this."
WORKING_BITS = 320
NODES = 96
MOST_TERMS = 30

Curve = Callable[[mpf], mpf]


@dataclass(frozen=True)
class Format:
    width: int
    precision: int
    max_exponent: int
    short_reduction_exponent: int
    """Below 2 to this power, three words of pi/2 are enough for the argument closest to a multiple of it."""

    def round(self, value: mpf) -> mpf:
        with mp.workprec(self.precision):
            return +mpf(value)

    def literal(self, value: mpf) -> str:
        number = np.dtype(f"f{self.width // 8}").type(float(self.round(value)))
        if 1e-4 <= abs(number) < 1e16 or number == 0:
            return np.format_float_positional(number, trim="0")
        return np.format_float_scientific(number, trim="0", exp_digits=1).replace("+", "")

    def constants(self, **values: mpf) -> str:
        return "\n".join(f"const {name} = {self.literal(value)};" for name, value in values.items())

    def words(self, name: str, value: mpf, count: int = 2) -> str:
        """Constants whose sum is `value` to `count` times the precision."""
        parts = {}
        for suffix in ("", "_LOW", "_LOWEST")[:count]:
            parts[name + suffix] = self.round(value)
            value -= parts[name + suffix]
        return self.constants(**parts)

    def polynomial(
        self, name: str, meaning: str, curve: Curve, weight: Curve, low: mpf, high: mpf, ulp: float = 0.25
    ) -> str:
        """The shortest polynomial whose error, times `weight`, stays under `ulp` of the finest ULP."""
        unit = mpf(2) ** -self.precision
        coefficients, error = fit(self, curve, weight, mpf(low), mpf(high), ulp * unit)
        first, *rest = [self.literal(coefficient) for coefficient in reversed(coefficients)]
        lines = [
            f"# {meaning} on [{float(low):.4g}, {float(high):.4g}]. "
            f"The fit adds up to {float(error / unit):.2g} ULP.",
            f"fn {name}(x: T) -> T {{",
            f"    var sum: T = {first};",
            *[f"    sum = fma(sum, x, {coefficient});" for coefficient in rest],
            "    return sum;",
            "}",
        ]
        return "\n".join(lines)


F32 = Format(32, 24, 127, 17)
F64 = Format(64, 53, 1023, 36)


def fit(
    format: Format, curve: Curve, weight: Curve, low: mpf, high: mpf, tolerance: mpf
) -> tuple[list[mpf], mpf]:
    """The coefficients, lowest first, and their worst weighted error at the nodes."""
    nodes = [low + (high - low) * (1 + mp.cospi((k + mpf(0.5)) / NODES)) / 2 for k in range(NODES)]
    values, weights = [curve(x) for x in nodes], [weight(x) for x in nodes]
    moments, projections = [], []
    terms = [w * w for w in weights]
    for _ in range(2 * MOST_TERMS):
        moments.append(mp.fsum(terms))
        projections.append(mp.fdot(terms, values))
        terms = [term * x for term, x in zip(terms, nodes, strict=True)]
    for count in range(2, MOST_TERMS):
        coefficients = solve_rounded(
            format, [[*moments[k : k + count], projections[k]] for k in range(count)]
        )
        worst = max(
            abs(w * (horner(coefficients, x) - value))
            for x, value, w in zip(nodes, values, weights, strict=True)
        )
        if worst <= tolerance:
            return coefficients, worst
    raise ArithmeticError(f"{MOST_TERMS} terms do not reach the tolerance")


def horner(coefficients: list[mpf], x: mpf) -> mpf:
    total = mpf(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def solve_rounded(format: Format, rows: list[list[mpf]]) -> list[mpf]:
    """Solves the normal equations. Eliminating from the top leaves row k with the unknowns 0 to k alone."""
    for pivot in reversed(range(len(rows))):
        for k in range(pivot):
            factor = rows[k][pivot] / rows[pivot][pivot]
            rows[k] = [a - factor * b for a, b in zip(rows[k], rows[pivot], strict=True)]
    solution: list[mpf] = []
    for k, row in enumerate(rows):
        solution.append(format.round((row[-1] - mp.fdot(row[:k], solution)) / row[k]))
    return solution


def odd_tail(f: Format, name: str, function: Curve, high: float, ulp: float = 0.25) -> str:
    """P with function(r) = r + r^3 P(r^2)."""

    def curve(x: mpf) -> mpf:
        return (function(mp.sqrt(x)) / mp.sqrt(x) - 1) / x

    meaning = f"({name}(r) - r) / r^3 at x = r^2"
    return f.polynomial(f"{name}_tail", meaning, curve, lambda x: x / (1 + x * curve(x)), 0, high**2, ulp)


def even_tail(f: Format, name: str, function: Curve, high: float) -> str:
    """P with function(r) = 1 + r^2 P(r^2)."""

    def curve(x: mpf) -> mpf:
        return (function(mp.sqrt(x)) - 1) / x

    meaning = f"({name}(r) - 1) / r^2 at x = r^2"
    return f.polynomial(f"{name}_tail", meaning, curve, lambda x: x / (1 + x * curve(x)), 0, high**2)


def layout(f: Format) -> list[str]:
    types = f"type T = f{f.width};\ntype Bits = u{f.width};\ntype Signed = i{f.width};"
    sizes = {"WIDTH": f.width, "FRACTION_BITS": f.precision - 1, "BIAS": f.max_exponent}
    return [
        types,
        "\n".join(f"const {name} = {size};" for name, size in sizes.items()),
        "# Added to a small number, this rounds it to a whole one and leaves that in the low bits.\n"
        + f.constants(ROUNDER=3 * 2 ** (f.precision - 2)),
        "\n".join([f.words("LN2", mp.ln2), f.words("LOG2_E", 1 / mp.ln2), f.words("HALF_PI", mp.pi / 2, 3)]),
    ]


def exp(f: Format) -> list[str]:
    return [
        f.constants(
            EXP_IS_ZERO=mp.floor(-(f.max_exponent + f.precision) * mp.ln2),
            EXP_IS_INFINITE=mp.ceil((f.max_exponent + 1) * mp.ln2),
        ),
        f.polynomial(
            "exp_tail",
            "(exp(x) - 1 - x) / x^2",
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: x**2 / mp.exp(x),
            -0.3467,
            0.3467,
        ),
    ]


def exp2(f: Format) -> list[str]:
    return [
        f.polynomial(
            "exp2_tail", "(2^x - 1) / x", lambda x: (2**x - 1) / x, lambda x: x / 2**x, -0.5, 0.5, ulp=0.3
        )
    ]


def decompose(f: Format) -> list[str]:
    return [f.constants(LEAST_NORMAL=mpf(2) ** (1 - f.max_exponent), SQRT_HALF=mp.sqrt(0.5))]


def log(f: Format) -> list[str]:
    return [
        f.polynomial(
            "log_tail",
            "(log(1 + x) - x) / x^2",
            lambda x: (mp.log1p(x) - x) / x**2,
            lambda x: x**2 / mp.log1p(x),
            mp.sqrt(0.5) - 1,
            mp.sqrt(2) - 1,
        )
    ]


def power(f: Format) -> list[str]:
    def curve(x: mpf) -> mpf:
        u = mp.sqrt(x)
        return (2 * mp.atanh(u / 2) - u - u**3 / 12) / u**5

    # The exponential turns a relative error of the logarithm into one as many times larger as its argument.
    gain = (f.max_exponent + 1) * mp.ln2
    meaning = "(2 atanh(u / 2) - u - u^3 / 12) / u^5 at x = u^2"
    return [
        f.words("TWELFTH", mpf(1) / 12),
        f.polynomial("atanh_tail", meaning, curve, lambda x: gain * x**2, 0, 0.3432**2),
    ]


def trigonometric(f: Format) -> list[str]:
    # A word of zeros for the places before the point, then what the largest exponent's window reaches.
    count = (f.max_exponent - f.precision - 1 + f.width) // f.width + 4
    with mp.workprec(count * f.width + 64):
        bits = int(mp.floor(mp.ldexp(2 / mp.pi, (count - 1) * f.width)))
    words = [bits >> f.width * k & (1 << f.width) - 1 for k in reversed(range(count))]
    rows = [f"    {word:#0{f.width // 4 + 2}x}," for word in words]
    return [
        f.constants(TWO_OVER_PI=2 / mp.pi, SHORT_REDUCTION_LIMIT=2**f.short_reduction_exponent),
        "\n".join([f"const TWO_OVER_PI_BITS: Bits[{count}] = [", *rows, "];"]),
        odd_tail(f, "sin", mp.sin, 0.795),
        even_tail(f, "cos", mp.cos, 0.795),
    ]


def arcsine(f: Format) -> list[str]:
    return [odd_tail(f, "asin", mp.asin, 0.5)]


def arctangent(f: Format) -> list[str]:
    return [odd_tail(f, "atan", mp.atan, 1, ulp=0.15)]


def hyperbolic(f: Format) -> list[str]:
    return [
        f.constants(COSH_IS_INFINITE=mp.ceil((f.max_exponent + 2) * mp.ln2)),
        odd_tail(f, "sinh", mp.sinh, 0.3467),
        even_tail(f, "cosh", mp.cosh, 0.3467),
    ]


def tanh(f: Format) -> list[str]:
    end = 0.75
    return [f.constants(TANH_SERIES_END=end), odd_tail(f, "tanh", mp.tanh, end)]


def erf(f: Format) -> list[str]:
    end = next(k for k in range(1, 10) if mp.erfc(k) < mpf(2) ** -(f.precision + 1))
    return [
        f.constants(ERF_IS_ONE=end),
        f.polynomial(
            "erf_tail",
            "erf(r) / r - 1 at x = r^2",
            lambda x: mp.erf(mp.sqrt(x)) / mp.sqrt(x) - 1,
            lambda x: mp.sqrt(x) / mp.erf(mp.sqrt(x)),
            0,
            1,
        ),
        f.polynomial(
            "log_erfc",
            "log(erfc(1 + x))",
            lambda x: mp.log(mp.erfc(1 + x)),
            # The floor keeps the fit close at the far end, where the result must round to exactly 1.
            lambda x: max(mp.erfc(1 + x), mpf(2) ** (4 - f.precision)),
            0,
            end - 1,
        ),
    ]


def erfc(f: Format) -> list[str]:
    end = next(k for k in range(1, 30) if mp.erfc(k) < mpf(2) ** -(f.max_exponent + f.precision))
    centre = mpf(3)

    def curve(q: mpf) -> mpf:
        a = centre * (1 + q) / (1 - q)
        return mp.log(mp.erfc(a) * (1 + 2 * a)) + a * a

    meaning = "log(erfc(a) (1 + 2 a)) + a^2 at x = (a - ERFC_CENTRE) / (a + ERFC_CENTRE)"
    low, high = ((a - centre) / (a + centre) for a in (0.5, end))
    return [
        f.constants(ERFC_IS_ZERO=end, ERFC_CENTRE=centre),
        f.polynomial("erfc_rest", meaning, curve, lambda _: 1, low, high, ulp=0.15),
    ]


def expm1(f: Format) -> list[str]:
    return [
        f.polynomial(
            "expm1_tail",
            "(exp(x) - 1 - x) / x^2",
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: x**2 / mp.expm1(x),
            -0.3467,
            0.3467,
            ulp=0.1,
        )
    ]


def logarithms(f: Format) -> list[str]:
    return [f.words("LOG10_E", 1 / mp.ln10)]


def cbrt(f: Format) -> list[str]:
    return [
        f.constants(CBRT_TWO=mp.cbrt(2), CBRT_HALF=mp.cbrt(0.5)),
        f.polynomial(
            "rough_inverse_cbrt",
            "(1 + x)^(-1/3)",
            lambda x: 1 / mp.cbrt(1 + x),
            lambda x: mp.cbrt(1 + x),
            mp.sqrt(0.5) - 1,
            mp.sqrt(2) - 1,
            # Newton's step leaves 8 times the square of this error.
            ulp=2 ** (f.precision / 2 - 4),
        ),
    ]


def lgamma(f: Format) -> list[str]:
    def stirling(x: mpf) -> mpf:
        a = 1 / mp.sqrt(x)
        return a * (mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2)

    pair, start = replace(f, precision=2 * f.precision + 1), 8
    tolerance = mpf(2) ** -(pair.precision + 2)
    tail, _ = fit(pair, lambda z: (mp.rgamma(1 + z) - 1) / z, lambda z: z, mpf(-0.5), mpf(0.5), tolerance)
    rows = [f"    [{f.literal(term)}, {f.literal(term - f.round(term))}]," for term in (mpf(1), *tail)]
    # Beyond this, even the floats beside a pole give a logarithm far below 0.
    reflection = next(k for k in (16, 32) if mp.factorial(k) > 2 ** (1.5 * f.precision))
    return [
        f.constants(
            STIRLING_START=start,
            STIRLING_CONSTANT=(mp.log(2 * mp.pi) - 1) / 2,
            REFLECTION_START=-reflection,
        ),
        "\n".join(
            [
                "# The coefficients of 1 / gamma(1 + z) on [-0.5, 0.5], lowest first, each in two words.",
                f"const INVERSE_GAMMA_TERMS = {len(rows)};",
                "const INVERSE_GAMMA: T[INVERSE_GAMMA_TERMS][2] = [",
                *rows,
                "];",
            ]
        ),
        f.polynomial(
            "stirling_tail",
            "a (lgamma(a) - (a - 1/2) log(a) + a - log(2 pi) / 2) at x = 1 / a^2",
            stirling,
            lambda x: mp.sqrt(x) / start,
            0,
            start**-2,
            ulp=0.05,
        ),
        even_tail(f, "sinc", mp.sincpi, 0.5),
    ]


PARTS = (
    *(layout, exp, exp2, expm1, decompose, log, logarithms, power, cbrt),
    *(trigonometric, arcsine, arctangent, hyperbolic, tanh, erf, erfc, lgamma),
)


def _text(part: Callable[[Format], list[str]], format: Format) -> str:
    imports = [] if part is layout else [f'import "layout_f{format.width}.vyre";']
    return "\n\n".join([HEADER, *imports, *part(format)]) + "\n"


def derive() -> dict[str, str]:
    """The text of each file, by its name."""
    with mp.workprec(WORKING_BITS):
        return {
            f"{part.__name__}_f{format.width}.vyre": _text(part, format)
            for part in PARTS
            for format in (F32, F64)
        }


if __name__ == "__main__":
    for file_name, text in derive().items():
        (DIRECTORY / file_name).write_text(text)
