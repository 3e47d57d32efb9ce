"""Every example assembles, and computes what NumPy does."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.cli import main
from vyre_py.runtime import assemble

EXAMPLES = Path(__file__).parent.parent / "examples"
LEAST_SM = {"attention": 80}


def load(name, device):
    return vy.compile(vy.load(EXAMPLES / f"{name}.vyre"), device=device)


def whole_numbers(*shape):
    """Floats whose sums and products are exact, in any order."""
    return np.random.default_rng(sum(shape)).integers(-9, 10, shape).astype(np.float32)


@pytest.mark.parametrize("sm", [75, 80, 89, 90, 100, 120])
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.vyre")), ids=lambda path: path.stem)
def test_assembles_without_spills(path, sm):
    program = vy.load(path)
    sm = "sm_90a" if path.stem.startswith("hopper") else max(sm, LEAST_SM.get(path.stem, sm))
    kernels = assemble(vy.program_to_ptx_for_sm(program, None, sm), sm).kernels
    assert {name: used.stack_bytes for name, used in kernels.items()} == dict.fromkeys(
        program.kernel_names, 0
    )


@pytest.mark.parametrize(("kernel", "grid"), [("saxpy", None), ("saxpy4", 3)])
def test_saxpy(device, kernel, grid):
    x, y = whole_numbers(2, 2051)
    expected = 3 * x + y
    load("saxpy", device)[kernel](3.0, x, y, grid=grid)
    np.testing.assert_array_equal(y, expected)


def test_reduction(device):
    x, partial, total = whole_numbers(50_001), np.zeros(3, np.float32), np.zeros(1, np.float32)
    kernel = load("reduction", device)["sum"]
    kernel(x, partial, grid=3)
    kernel(partial, total, grid=1)
    assert total[0] == x.sum(dtype=np.float64)


def test_transpose(device):
    x, y = whole_numbers(70, 131), np.zeros((131, 70), np.float32)
    load("transpose", device)["transpose"](70, 131, x, y, grid=(3, 2))
    np.testing.assert_array_equal(y, x.T)


def test_histogram(device):
    data, counts = np.random.default_rng(0).integers(0, 256, 5000, np.uint8), np.zeros(256, np.uint32)
    load("histogram", device)["histogram"](data, counts, grid=3)
    np.testing.assert_array_equal(counts, np.bincount(data, minlength=256))


def test_scan(device):
    x = np.random.default_rng(0).integers(0, 2**32, 1000, np.uint32)
    y, totals, scanned, top = (np.zeros(size, np.uint32) for size in (1000, 4, 4, 1))
    module = load("scan", device)
    module["scan_blocks"](x, y, totals, grid=4)
    module["scan_blocks"](totals, scanned, top, grid=1)
    module["add_offsets"](scanned, y, grid=4)
    np.testing.assert_array_equal(y, np.cumsum(x, dtype=np.uint32))


def test_matmul(device):
    a, b, c = whole_numbers(19, 37), whole_numbers(37, 33), np.zeros((19, 33), np.float32)
    load("matmul", device)["matmul"](19, 37, 33, a, b, c, grid=(3, 2))
    np.testing.assert_array_equal(c, a @ b)


def test_monte_carlo(monkeypatch):
    monkeypatch.setenv("VYRE_DEVICE", "cpu")
    estimates = runpy.run_path(str(EXAMPLES / "monte_carlo.py"))["out"]
    # Each is 4 / 1000 of a binomial count.
    spread = np.sqrt(np.pi * (4 - np.pi) / 1000)
    assert abs(estimates.mean() - np.pi) < 3 * spread / np.sqrt(len(estimates))
    assert abs(estimates.std() / spread - 1) < 0.06


def test_demo():
    done = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True, check=True)
    assert "match the reference" in done.stdout


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.vyre")), ids=lambda path: path.stem)
def test_check_passes_with_made_up_arguments(path):
    assert main(["check", str(path)]) == 0
