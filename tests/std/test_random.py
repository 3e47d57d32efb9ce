"""Variates are what the manual defines, and have their distributions."""

import math
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import vyre_py as vy
from benchmarks.math_samples import DTYPES

SEED = 0xFEDCBA9876543210


@cache
def draw(function, type, device, count=512):
    """The words and the variates, a row for each index."""
    lanes = 2 if type == "f64" else 4
    text = f"""
    import std.random as rng;
    kernel draw(words: out u32[], y: out {type}[]) workgroup(256) {{
        let i = global_id.x;
        store(words, 4 * i, rng.random_bits({SEED}, 7, i));
        store(y, {lanes} * i, rng.{function}({type}x{lanes}, {SEED}, 7, i));
    }}"""
    words, y = np.zeros(4 * count, np.uint32), np.zeros(lanes * count, DTYPES[type])
    vy.compile(vy.parse(text), device=device)["draw"](words, y, grid=count // 256)
    return words.view(f"u{16 // lanes}").reshape(count, lanes), y.astype(np.float64).reshape(count, lanes)


@pytest.mark.parametrize("type", DTYPES)
def test_normal_variates_are_box_and_mullers(type):
    words, y = draw("normal", type, "reference")
    unit = 2.0 ** (-8 * words.itemsize)
    u = (words[:, ::2] + 0.5) * unit
    radius = np.sqrt(-2 * np.log(u))
    exact = (radius * np.exp(2j * np.pi * words[:, 1::2] * unit)).view(np.float64)
    # Rounding u moves a small radius most.
    computing = np.finfo(np.float64 if type == "f64" else np.float32).eps * (8 * radius + 1 / radius)
    assert (
        abs(y - exact) <= computing.repeat(2, 1) + abs(exact) * float(ml_dtypes.finfo(DTYPES[type]).eps)
    ).all()


@pytest.mark.parametrize("type", ["bf16", "f32", "f64"])
def test_every_device_gives_the_same_bits(type, device):
    assert draw("normal", type, device)[1].tobytes() == draw("normal", type, "reference")[1].tobytes()


@pytest.mark.parametrize("type", ["f32", "f64"])
@pytest.mark.parametrize("function", ["uniform", "normal"])
def test_distribution(function, type):
    y = draw(function, type, "reference", 1 << 14)[1]
    below = np.sort(y, axis=None)
    if function == "normal":
        below = np.array([math.erfc(-x / math.sqrt(2)) / 2 for x in below])
    # Kolmogorov and Smirnov's statistic, and correlations between lanes and indices, at about 1 in 1,000.
    assert abs(below - np.arange(y.size) / y.size).max() < 1.95 / math.sqrt(y.size)
    neighbours = np.corrcoef(np.hstack([y[:-1], y[1:]]).T)
    assert abs(np.triu(neighbours, 1)).max() < 4.1 / math.sqrt(len(y))


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_a_narrow_uniform_never_rounds_up_to_one(type):
    y = draw("uniform", type, "reference", 1 << 14)[1]
    assert (y.min(), y.max()) == (0, 1 - float(ml_dtypes.finfo(DTYPES[type]).epsneg))


def test_python_kernels_and_builders_draw_what_text_does():
    rng = vy.library("std.random")

    @vy.kernel(workgroup=256)
    def python(y: vy.Out[vy.f32]):
        y[vy.global_id.x] = rng.normal(vy.f32, SEED, 7, vy.global_id.x)

    b = vy.Builder()
    imported = b.import_("std.random")
    with b.kernel("built", {"y": "out f32[]"}, workgroup=256) as (y,):
        y[b.global_id.x] = imported.normal(b.f32, SEED, 7, b.global_id.x)

    for name, program in {"python": python.program, "built": b.build()}.items():
        vy.compile(program, device="reference")[name](y := np.zeros(512, np.float32))
        assert y.tolist() == draw("normal", "f32", "reference")[1][:, 0].tolist()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("uniform(u32, 1, 2, 3)", "random_bits gives integers"),
        ("normal(f64x4, 1, 2, 3)", "at most two f64"),
        ("uniform(f32x8, 1, 2, 3)", "four narrower floats"),
        ("normal(f32, 0.5, 2, 3)", "are integers"),
    ],
)
def test_wrong_use(call, cause):
    program = vy.parse(f'import std.random; kernel k() workgroup(1) {{ print("{{}}", {call}); }}')
    with pytest.raises(vy.ValidationError, match=cause) as refused:
        vy.program_to_ptx(program)
    assert len(refused.value.findings) == 1
