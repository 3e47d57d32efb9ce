"""What each release wrote still opens and runs. The files under `stored/` are never made anew."""

from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.runtime import find_device
from vyre_py.tune import read_plan

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(params=["sim:sm_90a", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    if request.param == "cuda" and find_device("cuda").target.sm != 90:
        pytest.skip("the stored code is for Hopper")
    return request.param


@pytest.fixture(params=["vyre", "ptx"])
def module(request, release, hopper):
    return load(release / f"kernels.{request.param}", hopper)


def load(path, hopper):
    return (
        vy.compile(vy.load(path), device=hopper)
        if path.suffix == ".vyre"
        else vy.load_ptx(path.read_text(), hopper)
    )


def test_checked_call_print_and_trap(module, capsys):
    x, y = np.uint32([2, 8, 6]), np.zeros(3, np.uint32)
    module["halve"](4, x, y)
    assert (y.tolist(), capsys.readouterr().out) == ([4, 16, 12], "x = 8\n")
    with pytest.raises(vy.LaunchError, match="multiple_of"):
        module["halve"](3, x, y)
    with pytest.raises(vy.KernelFault) as caught:
        module["halve"](4, np.uint32([2, 8, 7]), y)
    assert (caught.value.text, caught.value.line, caught.value.thread) == ("x is even", 3, (2, 0, 0))


def test_tensor_maps(module):
    x, y = np.arange(96, dtype=np.float32), np.zeros(96, np.float32)
    module["copy"](3, x, y, grid=1)
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/arrays.*")), ids=lambda p: f"{p.parent.name}/{p.name}")
def test_the_second_version_of_signatures(path, hopper):
    module, x, y = (
        load(path, hopper),
        np.arange(24, dtype=np.float32).reshape(4, 6)[:, ::2],
        np.zeros((3, 4), "f"),
    )
    for extra in None, np.float32([100]):
        module["transform"]((0.5, -3), x, y, extra, grid=1)
        np.testing.assert_array_equal(y, x.T / 2 - 3 + (0 if extra is None else 100))
    numbers = np.arange(256, dtype=np.uint32)
    module["swap"](numbers, grid=2)
    module["reverse"](numbers[:64], grid=2)
    assert numbers.tolist() == [*range(191, 127, -1), *range(192, 256), *range(128)]


def test_plan(release, hopper):
    x, y = np.arange(40, dtype=np.uint32), np.zeros(40, np.uint32)
    read_plan(release / "plan").load(hopper)(x, y)
    for k in range(6):
        x = x * x + k
    np.testing.assert_array_equal(y, x)
