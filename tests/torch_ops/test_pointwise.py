"""`pointwise`, `silu_gate` and `gelu_gate`."""

from functools import partial

import pytest
from torch_ops.layer_checks import (
    TYPES,
    assert_matches_f64,
    assert_same_bits,
    assert_same_on,
    misaligned,
    normal,
    strided,
    torch,
    with_gradients,
)

from vyre_py import LaunchError
from vyre_py.torch import gelu_gate, silu_gate
from vyre_py.torch.ops.pointwise import NAMES, pointwise

F = torch.nn.functional
THEIRS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
GATES = {"silu": silu_gate, "gelu": gelu_gate, "gelu_tanh": partial(gelu_gate, approximate="tanh")}


def theirs(name):
    return THEIRS.get(name) or getattr(torch, name)


def on_halves(gate):
    return lambda both: gate(*both.chunk(2, -1))


@pytest.mark.parametrize("name", NAMES)
def test_matches_pytorch_in_f64(name):
    x = 2 * normal(3, 100)
    x = x.abs() + 0.1 if name in ("log", "sqrt", "rsqrt") else x
    assert_matches_f64(partial(pointwise, name), theirs(name), x, ulps=4)
    edges = torch.tensor([0.0, -0.0, -1, 1e-40, 200, -200, -torch.inf, torch.nan])
    torch.testing.assert_close(pointwise(name, edges), theirs(name)(edges.double()).float(), equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype"), [("silu", torch.bfloat16), ("gelu", torch.float64), ("gelu_tanh", torch.float16)]
)
def test_gates_match_pytorch_in_f64(name, dtype):
    gate, up = 2 * normal(3, 100, dtype=dtype), normal(3, 100, dtype=dtype, seed=1)
    assert_matches_f64(GATES[name], lambda gate, up: THEIRS[name](gate) * up, gate, up)


@pytest.mark.parametrize("name", GATES)
def test_the_quick_gates_on_every_f16(name):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
    x = x[x.isfinite()]
    exact = with_gradients(THEIRS[name], x.double())
    for found, expected in zip(
        with_gradients(lambda x: GATES[name](x, torch.ones_like(x)), x), exact, strict=True
    ):
        # Half a unit in the last place, and a tenth more.
        torch.testing.assert_close(
            found.double(), expected, rtol=0.6 * 2**-10, atol=1e-5 if expected is exact[1] else 4e-8
        )


def test_layouts_change_no_bit():
    both = normal(2, 3, 80, dtype=torch.bfloat16)
    gate, up = both.chunk(2, -1)
    expected = with_gradients(silu_gate, gate.contiguous(), up.contiguous())
    for layout in (misaligned, strided, lambda x: x, lambda x: torch.cat([x, x], 1)[:, :3]):
        assert_same_bits(with_gradients(silu_gate, layout(gate), layout(up)), expected)
    assert_same_bits([silu_gate(gate[:, :2], up[:, :2])], [expected[0][:, :2]])
    assert_same_bits([silu_gate(gate[1, 2, 3], up[1, 2, 3])], [expected[0][1, 2, 3]])
    assert_same_bits(with_gradients(silu_gate, gate[:0], up[:0]), [gate[:0]] * 3)


@pytest.mark.parametrize("width", [80, 26])
def test_the_reference_finds_no_race_and_the_same_bits(width):
    assert_same_on("reference", on_halves(silu_gate), normal(3, width, dtype=torch.bfloat16))


def test_refuses():
    x = torch.ones(2, 4)
    with pytest.raises(LaunchError, match="same shape"):
        silu_gate(x, x[0])
    with pytest.raises(LaunchError, match="approximate"):
        gelu_gate(x, x, "sigmoid")
    with pytest.raises(LaunchError, match="gelu_tanh"):
        pointwise("relu", x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_gives_the_same_bits(name, dtype):
    every = torch.arange(-(1 << 15), (1 << 15) - 1).short().view(torch.bfloat16)
    assert_same_on("cuda", partial(pointwise, name), torch.cat([every.to(dtype), normal(5000, dtype=dtype)]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("name", "width"), [("silu", 2000), ("gelu", 2002), ("gelu_tanh", 2000)])
def test_gates_on_a_gpu_give_the_same_bits(name, width, dtype):
    assert_same_on("cuda", on_halves(GATES[name]), 3 * normal(33, width, dtype=dtype))
