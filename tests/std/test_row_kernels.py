"""The softmax and layer-norm examples, against NumPy in f64."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS = 3
each_length = pytest.mark.parametrize("cols", [4, 1000, 4096, 5204])


@cache
def example(name, device):
    program = vy.load(EXAMPLES / f"{name}.vyre")
    return vy.compile(program, vy.DispatchConfig(bounds="trap"), device=device)[name]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@each_length
def test_softmax(cols, device):
    x = normal(ROWS, cols)
    x[0] -= 500
    x[1, ::3] = -np.inf
    x[2, -1] = 200
    y = np.full_like(x, np.nan)
    example("softmax", device)(cols, x, y, grid=ROWS)
    weights = np.exp(x.astype(np.float64) - x.max(1, keepdims=True))
    np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=2e-6, atol=1e-45)


@each_length
def test_layer_norm(cols, device):
    x, (gain, bias) = normal(ROWS, cols), normal(2, cols)
    x[0] += 100
    x[1] = 2
    y = np.full_like(x, np.nan)
    example("layer_norm", device)(cols, 1e-2, x, gain, bias, y, grid=ROWS)
    wide = x.astype(np.float64)
    scaled = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-2)
    np.testing.assert_allclose(y, scaled * gain + bias, rtol=0, atol=1e-4)


def test_a_row_length_that_is_no_multiple_of_four_is_refused():
    x = normal(ROWS, 7)
    with pytest.raises(vy.LaunchError, match="multiple of 4"):
        example("softmax", "sim")(7, x, np.zeros_like(x), grid=ROWS)
