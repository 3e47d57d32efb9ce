"""`rope_frequencies`, `rope_tables` and `rope`."""

import mpmath
import pytest
from torch_ops.layer_checks import (
    TYPES,
    assert_matches_f64,
    assert_rounded,
    assert_same_bits,
    assert_same_on,
    misaligned,
    normal,
    strided,
    torch,
)

from vyre_py import LaunchError
from vyre_py.torch import rope, rope_frequencies, rope_tables
from vyre_py.torch.ops import launching

BF16 = torch.bfloat16


def heads(dtype=BF16, size=32, length=5):
    return [normal(2, length, count, size, dtype=dtype).transpose(1, 2) for count in (4, 2)]


def tables(batch, size=32, length=5, dtype=torch.float32):
    """No true tables, so that a mix-up of the halves shows."""
    return [normal(batch, length, size, dtype=dtype, seed=seed) for seed in (1, 2)]


def turned(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]


@pytest.mark.parametrize(("size", "base"), [(128, 500000.0), (80, 10000), (2, 1e6)])
def test_frequencies_are_correctly_rounded(size, base):
    with mpmath.workprec(200):
        exact = [mpmath.power(base, mpmath.mpf(-i) / size) for i in range(0, size, 2)]
    with mpmath.workprec(24), torch.device("meta"):
        assert rope_frequencies(size, base).tolist() == [float(+value) for value in exact]


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_tables(dtype, monkeypatch):
    positions, frequencies = torch.tensor([[0, 1, 7], [4095, 131071, 9999999]]).T, rope_frequencies(32, 1e4)
    angles = (positions[..., None].float() * frequencies).double().repeat(1, 1, 2)
    cos, sin = rope_tables(positions, frequencies, 1.25, dtype)
    assert cos.dtype == sin.dtype == dtype
    assert_rounded(cos, 1.25 * angles.cos(), ulps=2)
    assert_rounded(sin, 1.25 * angles.sin(), ulps=2)
    assert rope_tables(positions[:0], frequencies)[0].shape == (0, 2, 32)
    monkeypatch.setattr(launching, "home", lambda _: "reference")
    assert_same_bits(rope_tables(positions, frequencies, 1.25, dtype), (cos, sin))


@pytest.mark.parametrize("batch", [1, 2])
def test_matches_pytorch_in_f64(batch):
    both = tables(batch)
    assert_matches_f64(
        lambda q, k: rope(q, k, *both), lambda q, k: (turned(q, *both), turned(k, *both)), *heads()
    )


def test_the_reference_finds_no_race_and_the_same_bits():
    assert_same_on("reference", lambda q, k: rope(q, k, *tables(2)), *heads())


def test_keeps_the_layout_which_changes_no_bit():
    arguments = *heads(), *tables(2)
    expected = rope(*arguments)
    assert [y.stride() for y in expected] == [x.stride() for x in heads()]
    for layout in (misaligned, strided):
        assert_same_bits(rope(*map(layout, arguments)), expected)
    for tokens in (slice(3, 4), slice(0)):
        assert_same_bits(
            rope(*(x[1:, ..., tokens, :] for x in arguments)), [y[1:, :, tokens] for y in expected]
        )


def test_second_derivatives():
    both, inputs = tables(1, 4, 1), [x.requires_grad_() for x in heads(torch.float64, 4, 1)]
    assert torch.autograd.gradgradcheck(lambda q, k: rope(q, k, *both), inputs, fast_mode=True)


def test_refuses():
    (q, k), (cos, sin) = heads(), tables(2)
    with pytest.raises(LaunchError, match="shapes"):
        rope(q, k, cos[..., :16], sin[..., :16])
    with pytest.raises(LaunchError, match="one type"):
        rope(q, k.float(), cos, sin)
    with pytest.raises(LaunchError, match="gradients of cos and sin"):
        rope(q, k, cos.requires_grad_(), sin)[0].sum().backward()
    with pytest.raises(LaunchError, match="rope_tables does not support derivatives"):
        rope_tables(torch.arange(3), torch.ones(2, requires_grad=True))[0].sum().backward()
    with pytest.raises(LaunchError, match="even"):
        rope_frequencies(7, 1e4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "size"), [*((dtype, 128) for dtype in TYPES), (BF16, 80), (BF16, 6)])
def test_a_gpu_gives_the_same_bits(dtype, size):
    positions, frequencies = torch.arange(66).view(2, 33) ** 3, rope_frequencies(size, 1e6)

    def function(q, k):
        return rope(q, k, *rope_tables(positions.to(q.device), frequencies.to(q.device), 1.1, dtype))

    assert_same_on("cuda", function, *heads(dtype, size, 33))
    assert_same_on("cuda", lambda q, k: function(misaligned(q), strided(k)), *heads(dtype, size, 33))
