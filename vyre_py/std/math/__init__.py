"""The math functions, written in vyre from exact operations, so that every device gives the same bits.

Each algorithm is written once, over a type T. The files in derived/ say what T is, and hold the constants and
polynomials for it.
"""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

from vyre_py.ir.nodes import Program
from vyre_py.ir.types import F64, ValueType

# A name with {} is a derived file, of which there is one for each type.
_EXP = ("scale", "exp", "exp_{}")
_LOG = ("decompose", "decompose_{}", "log", "log_{}")
_LOGARITHMS = (*_LOG, "pairs", "logarithms", "logarithms_{}")
_FILES = {
    **dict.fromkeys(("rcp", "rsqrt"), ("roots",)),
    "exp": _EXP,
    "exp2": ("scale", "exp2", "exp2_{}"),
    **dict.fromkeys(("log", "log2"), _LOG),
    "pow": ("pairs", "scale", "exp_{}", "decompose", "decompose_{}", "power", "power_{}"),
    **dict.fromkeys(("sin", "cos", "tan"), ("pairs", "trigonometric", "trigonometric_{}")),
    **dict.fromkeys(("asin", "acos"), ("pairs", "arcsine", "arcsine_{}")),
    **dict.fromkeys(("atan", "atan2"), ("arctangent", "arctangent_{}")),
    **dict.fromkeys(("sinh", "cosh"), ("pairs", "scale", "hyperbolic", "hyperbolic_{}")),
    "tanh": (*_EXP, "tanh", "tanh_{}"),
    "erf": (*_EXP, "erf", "erf_{}"),
    "erfc": (*_LOGARITHMS, "scale", "exp_{}", "power", "erf_{}", "erfc", "erfc_{}"),
    **dict.fromkeys(("log1p", "log10"), _LOGARITHMS),
    **dict.fromkeys(("asinh", "acosh", "atanh"), (*_LOGARITHMS, "inverse_hyperbolic")),
    "expm1": ("pairs", "scale", "exp_{}", "expm1", "expm1_{}"),
    "sigmoid": (*_EXP, "pairs", "sigmoid"),
    "hypot": ("hypot",),
    "cbrt": ("pairs", "scale", "decompose", "decompose_{}", "cbrt", "cbrt_{}"),
    "lgamma": (*_LOGARITHMS, "lgamma", "lgamma_{}"),
}


class Approximation(NamedTuple):
    function: str
    ulp: int
    """Its worst error over all f32 inputs, rounded up, as benchmarks/math_errors.py measures it."""


APPROXIMATIONS: dict[str, tuple[Approximation, ...]] = {
    "rcp": (Approximation("fast_rcp", 1),),
    "rsqrt": (Approximation("fast_rsqrt", 2),),
    "exp": (Approximation("fastest_exp", 64), Approximation("fast_exp", 4)),
    "exp2": (Approximation("fast_exp2", 3),),
    "tanh": (Approximation("fast_tanh", 2),),
    "sigmoid": (Approximation("fastest_sigmoid", 64), Approximation("fast_sigmoid", 6)),
}
"""The f32 versions that use the hardware's approximations, fastest first."""


def implementation(operation: str, type: ValueType, ulp_budget: int) -> tuple[Program, str]:
    """The program and the function in it that compute an operation on a scalar type. Halves use f32's."""
    wide = "f64" if type is F64 else "f32"
    if operation == "rem":
        return _parsed("rem"), f"rem_{wide}"
    files = ("layout_{}", *_FILES[operation])
    for approximation in APPROXIMATIONS.get(operation, ()):
        if type is not F64 and least_budget(approximation, type) <= ulp_budget:
            return _joined((*files, "approximate"), wide), approximation.function
    return _joined(files, wide), f"exact_{operation}"


def least_budget(approximation: Approximation, type: ValueType) -> int:
    # An f32 ULP is at most 2^-13 of a 16-bit float's, which leaves little beyond the last rounding.
    return 1 if type.bits == 16 else approximation.ulp


def _joined(files: tuple[str, ...], type_name: str) -> Program:
    programs = [_parsed(f"derived/{file.format(type_name)}" if "{}" in file else file) for file in files]
    return Program(tuple(item for program in programs for item in program.items))


@cache
def _parsed(name: str) -> Program:
    from vyre_py.front.parser import parse

    return parse((Path(__file__).parent / f"{name}.vyre").read_text("utf-8"), f"<std/math/{name}.vyre>")
