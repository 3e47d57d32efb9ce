"""The launches of one call share a stream, with the stand-in for the driver."""

from functools import cache

import numpy as np
import pytest
from runtime.conftest import cache_folder, current, gpu, library  # noqa: F401

import vyre_py as vy
from vyre_py.kernels import attention
from vyre_py.kernels.attention import hopper, plans, portable, problem, programs


@pytest.fixture(autouse=True)
def fresh_kernels(monkeypatch):
    """What is cached for "cuda:0" belongs to one driver."""
    for module, name in [
        (programs, "_module"),
        (portable, "plan"),
        (hopper, "is_fastest"),
        (problem, "_found"),
    ]:
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(plans, "plans", {})


@pytest.mark.parametrize("library", ["cupy"], indirect=True)
@pytest.mark.parametrize("foreign", ["q", "k"])
def test_a_split_decode_step_is_on_the_stream_of_its_one_cupy_array(gpu, library, foreign):  # noqa: F811
    lengths = {"q": 1, "k": 1025, "v": 1025, "out": 1}
    arrays = {name: np.ones((1, 1, length, 8), np.float16) for name, length in lengths.items()}
    arrays = {
        name: library.make(gpu, x) if name == foreign else vy.DeviceArray(x, "cuda")
        for name, x in arrays.items()
    }
    library.current = gpu.new_stream()
    attention.forward(**arrays)
    assert [stream for *_, stream, _ in gpu.launches] == [library.current] * 2
