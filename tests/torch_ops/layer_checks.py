"""What the tests of the layers' operators share."""

import pytest

torch = pytest.importorskip("torch")

from vyre_py.torch.ops import launching  # noqa: E402

TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def with_gradients(function, *inputs):
    """The results, and then the inputs' gradients. Those of the results are exact in every type."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    slopes = [normal(*y.shape, dtype=torch.bfloat16, seed=9).half().to(y) for y in results]
    return [y.detach() for y in results] + list(torch.autograd.grad(results, inputs, slopes))


def assert_rounded(found, exact, ulps=8):
    """One rounding to the result's type, after arithmetic that errs by `ulps` of the largest value."""
    assert found.shape == exact.shape
    real = torch.finfo(launching.real_type(found.dtype))
    largest = max(exact.abs().max().item(), 1e-3) if exact.numel() else 0
    rtol = torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.double(), exact, rtol=rtol, atol=ulps * real.eps * largest)


def assert_matches_f64(ours, theirs, *inputs, ulps=8):
    exact = with_gradients(theirs, *(x.double() for x in inputs))
    for found, expected in zip(with_gradients(ours, *inputs), exact, strict=True):
        assert_rounded(found, expected, ulps)


def assert_same_bits(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == b.dtype and a.shape == b.shape
        a, b = (x.cpu().nan_to_num(7.0, torch.inf, -torch.inf).flatten().contiguous() for x in (a, b))
        assert torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def assert_same_on(device, function, *inputs):
    """The CPU's bits, on "cuda" or "reference". That looks for races, in the GPU's layout of threads."""
    expected = with_gradients(function, *inputs)
    with pytest.MonkeyPatch.context() as patch:
        if device == "reference":
            patch.setattr(launching, "home", lambda _: device)
        else:
            inputs = [x.to(device) for x in inputs]
        for _ in range(1 if device == "reference" else 4):  # The third launch takes another path.
            assert_same_bits(with_gradients(function, *inputs), expected)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def strided(x):
    return torch.stack([x, x], -1)[..., 0]
