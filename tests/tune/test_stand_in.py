"""A plan's GPU paths, against the driver's stand-in."""

import gc
import json

import numpy as np
import pytest
from runtime.conftest import gpu  # noqa: F401

import vyre_py as vy
from benchmarks.air_expressions import evaluate_row, generate, random_inputs
from vyre_py.kernels import air

TEXT = """kernel k(x: in u32[], y: inout u32[]) workgroup(32) {
    var v = y[global_id.x];
    unroll for j in 0..6 { v = v * v + x[global_id.x]; }
    y[global_id.x] = v;
}"""


def expected(x, y):
    for _ in range(6):
        y = y.astype(object) ** 2 % 2**32 + x
    return (y % 2**32).tolist()


@pytest.fixture
def plan(gpu, monkeypatch):  # noqa: F811
    monkeypatch.setenv("VYRE_CACHE", "off")
    return vy.tune_chunks(vy.parse(TEXT), chunk=4)


def test_numpy_arrays_go_to_the_gpu_once_and_cubins_are_not_built_again(gpu, plan):  # noqa: F811
    x, y = np.arange(100, dtype=np.uint32), np.arange(100, 200, dtype=np.uint32)
    wanted = expected(x, y)
    plan.load("cuda", scratch_bytes=256)(x, y)
    assert y.tolist() == wanted
    assert (gpu.calls.count("cuMemcpyHtoDAsync"), gpu.calls.count("cuMemcpyDtoHAsync")) == (2, 1)
    assert "cuLinkCreate" not in gpu.calls


def test_a_launch_on_device_arrays_does_not_wait(gpu, plan):  # noqa: F811
    host = np.arange(100, dtype=np.uint32)
    x, y, kernel = (
        vy.DeviceArray(host, "cuda"),
        vy.DeviceArray(host, "cuda"),
        plan.load("cuda", scratch_bytes=256),
    )
    gpu.calls.clear()
    kernel(x, y, stream=gpu.new_stream())
    assert not [call for call in gpu.calls if "Synchronize" in call]
    assert y.numpy().tolist() == expected(host, host)


def test_an_evaluator_built_and_then_from_the_cache(gpu, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("VYRE_CACHE", str(tmp_path / "cache"))
    content, path = generate(30, columns=10), tmp_path / "air.json"
    path.write_text(json.dumps(content))
    inputs = random_inputs(content, 4)
    wanted = [evaluate_row(content["code"], inputs, row, 1) for row in range(4)]
    for _ in range(2):
        evaluator = air.load(path).compile(1, 1, "cuda", chunk=20)
        assert evaluator(**inputs).T.tolist() == wanted
        assert gc.isenabled()
