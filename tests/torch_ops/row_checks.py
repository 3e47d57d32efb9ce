"""What the tests of softmax, cross-entropy, sums and sampling share."""

from contextlib import contextmanager

import pytest
from torch_ops.layer_checks import assert_same_bits, torch, with_gradients

from vyre_py.torch.ops import rows, sampling

INF, NAN = torch.inf, torch.nan


@contextmanager
def on_the_reference(tiling=None):
    """It looks for races, has the GPU's tilings, and compiles far sooner than device "cpu"."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (rows, sampling):
            patch.setattr(module, "home", lambda _: "reference")
        if tiling:
            patch.setattr(rows, "_tiling", lambda *_: tiling)
        rows._plan.cache_clear()
        yield
    rows._plan.cache_clear()


def assert_same_in_every_tiling(function, x):
    """Also in a small tiling, in which a short row has several tiles."""
    expected = with_gradients(function, x)
    for tiling in (None, rows.Tiling(64, 2)):
        with on_the_reference(tiling):
            assert_same_bits(with_gradients(function, x), expected)


def assert_replays(function, *inputs):
    """A CUDA graph that was captured on zeros gives the results for `inputs`."""
    static, graph = [torch.zeros_like(x, device="cuda") for x in inputs], torch.cuda.CUDAGraph()
    function(*static)
    with torch.cuda.graph(graph):
        results = function(*static)
    for place, x in zip(static, inputs, strict=True):
        place.copy_(x)
    graph.replay()
    assert_same_bits(results, function(*inputs))


BACKENDS = [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
