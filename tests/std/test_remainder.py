"""Float `%` is exact, as C's fmod."""

import numpy as np
import pytest

import vyre_py as vy
from benchmarks import math_samples as ms


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_equals_fmod(type, device):
    x, y = ms.samples("atan2", type, 2000)
    body = "{ x[global_id.x] %= y[global_id.x]; }"
    text = f"kernel k(x: inout {type}[], y: in {type}[]) workgroup(256) {body}"
    with np.errstate(all="ignore"):
        expected = np.fmod(x, y)
    vy.compile(vy.parse(text), device=device)["k"](x, y)
    assert ms.same_bits(x, expected)
