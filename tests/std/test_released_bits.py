"""The default math functions keep the bits that they were released with.

The digests are what this file prints as a script, with a checkout of the release as PYTHONPATH.
Never make them anew: if one differs, fix the function.
"""

import hashlib
import itertools
import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np

import vyre_py as vy
from vyre_py.ir.ops import OPS

DIGESTS = Path(__file__).parents[1] / "data" / "math_0.1.0.json"
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
SHARE = 2048


def operand(dtype, position):
    """Every half, or random bits and numbers of each useful size. No library's version affects them."""
    noise = hashlib.shake_128(bytes([position]))
    if dtype.itemsize == 2:
        order = np.argsort(np.frombuffer(noise.digest(4 << 16), "<u4"), kind="stable")
        return order.astype(np.uint16).view(dtype)
    bits = np.frombuffer(noise.digest(8 * 8 * SHARE), "<i8").reshape(8, SHARE)
    unit, shift = (bits[1:] >> 11) / 2.0**52, (bits[0] % 48).astype(np.int32)
    numbers = [np.ldexp(unit[0], shift), np.ldexp(unit[1], -shift), 1 + np.ldexp(unit[2], -shift // 2)]
    numbers += [unit[3] * 1.25, unit[4] * 8, np.rint(unit[5] * 80) / 2, unit[6] * np.finfo(dtype).maxexp]
    return np.concatenate([bits[0].view(dtype)[:SHARE], *(part.astype(dtype) for part in numbers)])


def operands(dtype, count):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, math.inf, math.nan, info.smallest_subnormal, info.smallest_normal, info.max]
    edges = [sign * float(size) for size in sizes for sign in (1, -1)]
    combined = np.array(list(itertools.product(edges, repeat=count))).astype(dtype)
    return [np.concatenate([combined[:, k], operand(dtype, k)]) for k in range(count)]


def digest(name, type):
    arguments = operands(np.dtype(DTYPES[type]), len(OPS[name].operands))
    names, y = "ab"[: len(arguments)], np.zeros_like(arguments[0])
    parameters = "".join(f"{each}: in {type}[], " for each in names)
    call = f"{name}({', '.join(f'{each}[global_id.x]' for each in names)})"
    text = f"kernel apply({parameters}y: out {type}[]) workgroup(256) {{ y[global_id.x] = {call}; }}"
    vy.compile(vy.parse(text), device="reference")["apply"](*arguments, y)
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(y)  # Which NaN it is, is not promised.
    return hashlib.sha256(is_nan.tobytes() + y[~is_nan].tobytes()).hexdigest()[:16]


def test_the_math_functions_give_the_bits_of_release_0_1_0():
    released = json.loads(DIGESTS.read_text())
    assert len(released) == 18 * len(DTYPES)
    assert {key: digest(*key.split()) for key in released} == released


if __name__ == "__main__":
    functions = [name for name, op in OPS.items() if op.group == "math"]
    print(json.dumps({f"{n} {type}": digest(n, type) for n in functions for type in DTYPES}, indent=0))
