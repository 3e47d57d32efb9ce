"""`row_sum`."""

import math

import pytest
from torch_ops.layer_checks import TYPES, assert_same_bits, assert_same_on, misaligned, normal, strided, torch
from torch_ops.row_checks import INF, NAN, assert_same_in_every_tiling

from vyre_py.torch.ops.sums import row_sum


@pytest.mark.parametrize("scale", [1e-42, 1e-20, 1, 1e35])
@pytest.mark.parametrize("width", [1, 7, 20000])
def test_it_is_the_exact_sum_rounded_but_for_40_bits_of_the_largest_term(width, scale):
    x = scale * normal(3, width)
    exact = torch.tensor([math.fsum(row) for row in x.tolist()], dtype=torch.float64)
    error = width**0.5 * 2**-40 * x.abs().max().item() + 2**-149
    torch.testing.assert_close(row_sum(x).double(), exact, rtol=2**-24, atol=error)


def test_neither_order_zeros_nor_layout_change_a_bit():
    x = normal(2, 3, 1000) ** 5
    others = x.flip(-1), torch.nn.functional.pad(x, (13, 999)), misaligned(x), strided(x)
    assert_same_bits(map(row_sum, others), [row_sum(x)] * 4)


def test_special_values():
    x = torch.tensor(
        [[1, INF], [-INF, 1], [INF, -INF], [NAN, INF], [3e38, 3e38], [3e38, -3e38], [-0.0, -0.0]]
    )
    found = map(row_sum, (x, torch.ones(2, 0), torch.ones(0, 2)))
    assert_same_bits(found, [torch.tensor([INF, -INF, NAN, NAN, INF, 0, 0]), torch.zeros(2), torch.zeros(0)])


def test_every_tiling_has_no_race_and_the_same_bits():
    assert_same_in_every_tiling(row_sum, normal(3, 1101))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
def test_a_gpu_has_the_bits_of_the_cpu(dtype):
    for width in (3, 128, 1001, 50257, 1 << 20):
        assert_same_on("cuda", row_sum, normal(5, width, dtype=dtype))
