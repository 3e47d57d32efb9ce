"""`embedding`."""

import pytest
from torch_ops.layer_checks import TYPES, assert_same_bits, assert_same_on, normal, strided, torch

from vyre_py import LaunchError
from vyre_py.torch import embedding


def tokens_with(*counts):
    """Token i comes `counts[i]` times."""
    tokens = torch.repeat_interleave(torch.tensor(counts))
    return tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]


# On both sides of the count from which the other kernel sums a row.
TOKENS = tokens_with(3, 0, 128, 129, 1, 700, 127, 0)


@pytest.mark.parametrize("padding", [None, 0, -3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_is_summed_in_order(dtype, padding):
    weight, dy = normal(8, 40, dtype=dtype).requires_grad_(), normal(len(TOKENS), 40, dtype=dtype)
    expected = torch.zeros(8, 40)
    for token, row in zip(TOKENS.tolist(), dy, strict=True):
        expected[token] += row
    if padding is not None:
        expected[padding] = 0
    for tokens, slopes in (TOKENS, dy), (strided(TOKENS.int().view(4, -1)), strided(dy.view(4, -1, 40))):
        y = embedding(tokens, weight, padding)
        assert torch.equal(y, weight[tokens])
        assert_same_bits(torch.autograd.grad(y, weight, slopes), [expected.to(dtype)])


def test_the_reference_finds_no_race_and_the_same_bits():
    assert_same_on("reference", lambda w: embedding(TOKENS, w), normal(8, 40, dtype=torch.bfloat16))


def test_no_token():
    weight = torch.ones(3, 4, requires_grad=True)
    embedding(TOKENS[:0], weight).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize(
    "keywords", [{"max_norm": 1.0}, {"sparse": True}, {"scale_grad_by_freq": True}, {"padding_idx": 8}]
)
def test_refuses_by_name(keywords):
    with pytest.raises(LaunchError, match=next(iter(keywords))):
        embedding(TOKENS, torch.ones(8, 4), **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "width"), [*((dtype, 2048) for dtype in TYPES), (torch.bfloat16, 77)])
def test_a_gpu_gives_the_same_bits(dtype, width):
    tokens = tokens_with(*range(125, 132), 3000, 0, 200, *[1] * 90)
    assert_same_on("cuda", lambda w: embedding(tokens.to(w.device), w, 9), normal(110, width, dtype=dtype))
