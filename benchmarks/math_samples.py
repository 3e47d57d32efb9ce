"""Inputs for the math functions, and their errors against mpmath. The tests use these too."""

import itertools
import math
from functools import cache

import ml_dtypes
import numpy as np
from mpmath import mp, mpf

import vyre_py as vy
from vyre_py.ir.ops import OPS

FUNCTIONS = [op.name for op in OPS.values() if op.group == "math"]
ONE_ARGUMENT = [name for name in FUNCTIONS if len(OPS[name].operands) == 1]
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}

_MPMATH = {
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "exp2": lambda x: 2**x,
    "log2": lambda x: mp.log(x, 2),
    "pow": mp.power,
    "cbrt": lambda x: mp.cbrt(abs(x)),
    "lgamma": lambda x: mp.loggamma(x).real,
    "erfc": lambda x: mp.erfc(max(min(x, 99), -99)),
}


def _lgamma(x):
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


_NUMPY = {
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "lgamma": np.vectorize(_lgamma, otypes=[np.float64]),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}
_HARDEST_REDUCTIONS = {"f32": 16367173 * 2.0**72, "f64": 6381956970095103 * 2.0**797}
"""The floats closest to a multiple of pi/2."""


def promised_ulp(name):
    return 4 if name in ("pow", "tan") else 2


def program(name, type):
    """One kernel, `apply`, which takes the function's arguments and then the results."""
    inputs = "ab"[: len(OPS[name].operands)]
    parameters = "".join(f"{input}: in {type}[], " for input in inputs)
    call = f"{name}({', '.join(f'{input}[global_id.x]' for input in inputs)})"
    return vy.parse(
        f"kernel apply({parameters}y: out {type}[]) workgroup(256) {{ y[global_id.x] = {call}; }}"
    )


def compiled(name, type, device, budget=0):
    return vy.compile(program(name, type), vy.DispatchConfig(ulp_budget=budget), device=device)["apply"]


def evaluate(name, type, arguments, device, budget=0):
    results = np.zeros_like(arguments[0])
    compiled(name, type, device, budget)(*arguments, results)
    return results


def in_f64(name, arguments):
    """What NumPy gives in f64, with C's special values."""
    with np.errstate(all="ignore"):
        return (_NUMPY.get(name) or getattr(np, name))(*[a.astype(np.float64) for a in arguments])


def errors_against_f64(xp, results, exact, type):
    """The errors in ULP of a narrower type, whose `results` come as f64. `xp` is NumPy or PyTorch.

    Infinity counts as the power of two after the largest float. A wrong NaN or sign is an infinite error.
    """
    info = ml_dtypes.finfo(DTYPES[type])
    beyond = 2.0**info.maxexp
    size = xp.clip(xp.abs(exact), float(info.smallest_normal), float(info.max))
    ulp = (size.view(xp.int64) & (0x7FF << 52)).view(xp.float64) * float(info.eps)
    errors = xp.abs(xp.clip(results, -beyond, beyond) - xp.clip(exact, -beyond, beyond)) / ulp
    is_wrong = xp.isnan(results) | (xp.signbit(results) != xp.signbit(exact))
    is_wrong |= ((exact == 0) | xp.isinf(exact)) & (results != exact)
    errors = xp.where(is_wrong, math.inf, errors)
    return xp.where(xp.isnan(exact), xp.where(xp.isnan(results), 0.0, math.inf), errors)


def errors_against_mpmath(name, arguments, results):
    """The errors in ULP, counted likewise. Special values, overflow and underflow to 0 are NumPy's in f64."""
    info = np.finfo(results.dtype)
    function = _MPMATH.get(name) or getattr(mp, name)
    beyond = mp.ldexp(1, info.maxexp)

    def error(result, rough, *point):
        if math.isnan(rough) or math.isnan(result):
            return 0 if math.isnan(rough) and math.isnan(result) else math.inf
        if name == "lgamma" and abs(rough) < 1e-9:
            # Python's is too rough beside a zero even to give the sign.
            rough = float(function(mpf(point[0])))
        if math.copysign(1, result) != math.copysign(1, rough):
            return math.inf
        if all(0 < abs(value) < math.inf for value in (rough, *point)):
            exact = abs(function(*map(mpf, point)))
        elif rough == 0 and all(0 < abs(value) < math.inf for value in point):
            exact = 0 if result == 0 else abs(function(*map(mpf, point)))
        elif abs(rough) in (0, 0.5, 1, 2, math.inf):
            return 0 if result == rough else math.inf
        elif name == "hypot":
            exact = mpf(rough)
        else:
            # All other values at a zero or an infinity are multiples of pi/4.
            exact = mp.pi / 4 * round(abs(rough) / (math.pi / 4))
        exponent = min(max(mp.frexp(exact)[1] - 1, info.minexp), info.maxexp - 1) if exact else info.minexp
        distance = abs(min(mpf(abs(result)), beyond) - min(exact, beyond))
        return float(mp.ldexp(distance, info.nmant - exponent))

    columns = [column.tolist() for column in (results, in_f64(name, arguments), *arguments)]
    with mp.workprec(100):
        return np.array([error(*row) for row in zip(*columns, strict=True)], np.float64)


def special_values(name, type):
    """Zeros, infinities, NaN, the ends of each range and small numbers; every pair, for two arguments."""
    info = ml_dtypes.finfo(DTYPES[type])
    ends = [info.smallest_subnormal, info.smallest_normal, info.max, 1 + info.eps, 1 - info.epsneg]
    odd_to_even = [2 / float(info.eps) - 1, 2 / float(info.eps)]
    sizes = [0, 0.5, 1, 1.5, 2, 3, math.inf, math.nan, *map(float, ends), *odd_to_even]
    points = itertools.product([*sizes, *(-size for size in sizes)], repeat=len(OPS[name].operands))
    return [np.array(column, np.float64).astype(DTYPES[type]) for column in zip(*points, strict=True)]


def hard_cases(name, type):
    """The floats round the places where a function changes its method, overflows or nearly cancels."""
    info = np.finfo(DTYPES[type])
    exponents = np.array([info.maxexp, info.maxexp + 1, info.minexp, info.minexp - info.nmant - 1], float)
    centres = [0.5, 0.75, 1, 4, 6, 32, math.sqrt(0.5), math.sqrt(2), *exponents, *exponents * math.log(2)]
    centres += [math.log(2) * k / 2 for k in (1, 3, info.nmant, info.nmant + 2)]
    if name in ("sin", "cos", "tan"):
        hardest = _HARDEST_REDUCTIONS[type]
        centres = [2.0**17, 2.0**36, hardest, 2 * hardest, *np.arange(1, 9) * math.pi / 4]
        centres += [k * math.pi / 2 for k in _closest_multiples(info.nmant + 1, range(1, 44))]
    if name == "lgamma":
        centres = [*np.arange(1, 18) / 2, 16, 32, *_zeros_of_lgamma()]
    if name in ("log1p", "asinh", "acosh"):
        centres += [math.sqrt(2) - 1, 1 - math.sqrt(0.5), info.eps / 2, info.eps**0.5, 2 / info.eps, 2.0**28]
    x = _around(np.array(centres, DTYPES[type]), np.arange(-2, 3)[:, None]).ravel()
    x = np.concatenate([x, -x])
    return [x] if name in ONE_ARGUMENT else [x, np.roll(x, 7)]


def _closest_multiples(precision, exponents):
    """For each binade, a k whose k pi/2 is very near a float, from a continued fraction."""
    with mp.workprec(200):
        for exponent in exponents:
            rest, (before, k) = mp.frac(mp.ldexp(mp.pi / 2, precision - exponent)), (0, 1)
            while (following := int(1 / rest) * k + before) * mp.pi / 2 < 2**exponent:
                rest, before, k = mp.frac(1 / rest), k, following
            yield k


@cache
def _zeros_of_lgamma():
    """The sizes of the negative ones that f64 can tell from a pole."""
    with mp.workprec(100):
        starts = [n + side / mp.factorial(n) for n in range(3, 19) for side in (-1, 1)]
        roots = [mp.findroot(lambda a: mp.rgamma(-a) ** 2 - 1, a, solver="newton") for a in (2.45, *starts)]
    return list(map(float, roots))


def _around(values, steps):
    integer = np.dtype(f"i{values.itemsize}")
    return (values.view(integer) + steps.astype(integer)).view(values.dtype)


def random_samples(name, type, count, seed=0):
    """Equal shares of any bits, of ordinary sizes, of the neighbourhood of 1, and of the function's range."""
    rng, dtype, share = np.random.default_rng(seed), np.dtype(DTYPES[type]), count // 5
    info = np.finfo(dtype)
    reach = (info.nmant - info.minexp + 2) * (1 if name in ("exp2", "pow") else math.log(2))
    reach = {"erfc": math.sqrt(reach), "lgamma": 40}.get(name, reach)

    def mixed():
        signs = rng.choice([-1, 1], share)
        parts = [
            np.frombuffer(rng.bytes(share * dtype.itemsize), dtype),
            signs * 2 ** rng.uniform(-40, 40, share),
            rng.uniform(-1.2, 1.2, share),
            1 + signs * 2 ** rng.uniform(-info.nmant, 0, share),
            rng.uniform(-1, 1, share) * rng.choice([2, 7, reach], share),
        ]
        return np.concatenate([part.astype(dtype) for part in parts])

    with np.errstate(all="ignore"):
        x = mixed()
        if name in ONE_ARGUMENT:
            return [x]
        # Two unrelated numbers nearly always give a trivial result, so most pairs are aimed.
        is_aimed = rng.random(len(x)) < 0.8
        if name == "pow":
            aimed = rng.uniform(-reach, reach, len(x)) / np.log2(np.abs(x), dtype=np.float64)
            aimed = np.where(x < 0, np.rint(aimed), aimed)
        else:
            aimed = x * rng.uniform(-4, 4, len(x))
        return [x, np.where(is_aimed, aimed.astype(dtype), rng.permutation(mixed()))]


def samples(name, type, count, seed=0):
    """The special values, the hard cases, and `count` random inputs."""
    groups = special_values(name, type), hard_cases(name, type), random_samples(name, type, count, seed)
    return [np.concatenate(columns) for columns in zip(*groups, strict=True)]


def same_bits(a, b):
    """Whether two arrays are identical but for the signs and payloads of NaNs."""
    unsigned = f"u{a.itemsize}"
    with np.errstate(invalid="ignore"):
        return bool(((a.view(unsigned) == b.view(unsigned)) | (np.isnan(a) & np.isnan(b))).all())
