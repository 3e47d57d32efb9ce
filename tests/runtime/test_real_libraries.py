"""PyTorch, CuPy and JAX on a real GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from runtime.libraries import floats
from runtime.programs import FILL_PTX, INCREMENT, POSITIVE, SAXPY, SHOW, build, kernel
from runtime.test_nd_arrays import ADD, VIEWS, numbers

from vyre_py import runtime
from vyre_py.errors import DeviceError, KernelFault, LaunchError
from vyre_py.runtime import DeviceArray
from vyre_py.runtime.cuda import driver

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 100_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_the_linker_takes_vyres_ptx_and_its_cubin_is_cached():
    build(SAXPY, "cuda")
    assert runtime.cache_info().entries == 2


def test_the_other_ways_of_loading(monkeypatch):
    call = driver.call

    def without_the_linker(function, *arguments):
        if function == "cuLinkCreate":
            raise driver.DriverError("no linker", "none", "CUDA_ERROR_UNKNOWN")
        assert function != "cuModuleLoadData"
        return call(function, *arguments)

    x = floats(1)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "call", without_the_linker)
        kernel(INCREMENT, "cuda")(x)
    monkeypatch.setenv("VYRE_PLAIN_JIT", "1")
    kernel(INCREMENT, "cuda")(x)
    assert x.tolist() == [3]
    with pytest.raises(DeviceError, match=r"PTX 99\.0, and the driver"):
        runtime.load_ptx(FILL_PTX.replace("7.0", "99.0"), "cuda")


def test_torch_tensors(torch):
    increment = kernel(INCREMENT, "cuda", constants={"T": "bf16"})
    x = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16, device="cuda"))
    for _ in range(3):
        increment(x)
    increment(x[:0])
    assert x.tolist() == [[4, 4], [4, 4]]
    for wrong in (x.T, x.float(), x.cpu(), x.to("meta"), x.detach().to_sparse(), torch._neg_view(x)):
        with pytest.raises(LaunchError, match="`x` of increment"):
            increment(wrong)
    on_cpu = x.detach().cpu()
    kernel(INCREMENT, "sim", constants={"T": "bf16"})(on_cpu)
    assert on_cpu.tolist() == [[5, 5], [5, 5]]


def test_a_foreign_kernel_on_torch_tensors(torch):
    fill, y = runtime.load_ptx(FILL_PTX, "cuda")["fill"], torch.zeros(4, device="cuda")
    for count in (4, 3, 2, 1):
        fill(y, np.int32(count), count / 2, grid=1, block=4)
    assert y.tolist() == [0.5, 1, 1.5, 2]


def test_torch_side_streams_and_graphs(torch):
    increment, x, side = kernel(INCREMENT, "cuda"), torch.zeros(64, device="cuda"), torch.cuda.Stream()
    increment(x)
    torch.cuda.synchronize()
    other = torch.cuda.Stream()
    for launch in (
        lambda: increment(x),
        lambda: increment(x),
        increment.bind(x),
        increment.bind(x, stream=other),
    ):
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY_CYCLES)
            x.fill_(7)
            launch()
            assert not side.query()
        torch.cuda.synchronize()
        assert x.tolist() == [8] * 64
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.cuda._sleep(DELAY_CYCLES)
        x.fill_(7)
        increment(x)
    x.zero_()
    graph.replay()
    assert x.tolist() == [8] * 64


def test_loading_freeing_scratch_and_faults_under_capture(torch):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    garbage = [DeviceArray(floats(1)), build(INCREMENT, "cuda")]
    with torch.cuda.graph(graph):
        garbage.clear()
        module = build(POSITIVE + SAXPY, "cuda")
        module["positive"](x)
        with DeviceArray.zeros(4, "f32", stream=torch.cuda.current_stream()) as scratch:
            module["saxpy"](2.0, x, scratch)
            module["saxpy"](3.0, scratch, x)
    graph.replay()
    module.synchronize()
    assert x.tolist() == [14] * 4
    x.fill_(-1)
    graph.replay()
    with pytest.raises(KernelFault, match="not negative"):
        module.synchronize()


def test_a_module_and_array_may_be_collected_while_in_use(torch):
    y = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        saxpy, x = kernel(SAXPY, "cuda"), DeviceArray(floats(1, 2, 3, 4))
        saxpy(0.0, x, y)
        torch.cuda._sleep(DELAY_CYCLES)
        saxpy(2.0, x, y)
        del saxpy, x
        others = DeviceArray.zeros(4, "f32"), kernel(INCREMENT, "cuda")
        assert y.tolist() == [3, 5, 7, 9] and others


def test_threads_share_a_kernel(torch):
    saxpy, x = kernel(SAXPY, "cuda"), torch.ones(1, device="cuda")

    def work(number):
        y = torch.zeros(1, device="cuda")
        for _ in range(500):
            saxpy(float(number), x, y)
        return y.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [500 * number for number in range(8)]


def test_the_tail_of_a_buffer_past_2_gb_is_written(torch):
    x = torch.zeros(2**31 + 1024, dtype=torch.uint8, device="cuda")
    kernel(INCREMENT, "cuda", constants={"T": "u8"})(x)
    assert x[-2048:].tolist() == [1] * 2048


def test_cupy_side_streams_and_graphs(cupy, torch):
    increment, x = kernel(INCREMENT, "cuda"), cupy.zeros(64, np.float32)
    increment(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        for launch in (lambda: increment(x), lambda: increment(x, stream=side), increment.bind(x)):
            with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
                torch.cuda._sleep(DELAY_CYCLES)
            x.fill(7)
            launch()
            assert x.tolist() == [8] * 64
        side.begin_capture()
        x.fill(17)
        increment(x)
        side.end_capture().launch(side)
        assert x.tolist() == [18] * 64
    with pytest.raises(LaunchError, match="strided"):
        increment(x[::2])


def test_the_protocols_alone(cupy, torch):
    x = cupy.zeros(4, np.float32)
    kernel(INCREMENT, "cuda")(SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__))
    assert x.tolist() == [1] * 4
    y = torch.ones(2, dtype=torch.bfloat16, device="cuda")
    hidden = SimpleNamespace(__dlpack__=y.__dlpack__, __dlpack_device__=y.__dlpack_device__)
    kernel(INCREMENT, "cuda", constants={"T": "bf16"})(hidden)
    assert y.tolist() == [2, 2]
    assert torch.as_tensor(DeviceArray(floats(1, 2)), device="cuda").tolist() == [1, 2]


def test_jax_arrays_are_inputs(monkeypatch):
    monkeypatch.setenv(
        "XLA_PYTHON_CLIENT_PREALLOCATE", os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    )
    jax = pytest.importorskip("jax")
    text = "kernel widen(x: in bf16[], y: out f32[]) workgroup(4) { y[global_id.x] = f32(x[global_id.x]); }"
    widen, y = kernel(text, "cuda"), DeviceArray.zeros(2, "f32")
    x = jax.device_put(np.array([1.5, -2], jax.numpy.bfloat16))
    widen(x, y)
    assert y.numpy().tolist() == [1.5, -2]
    with pytest.raises(LaunchError, match="JAX arrays can only be inputs"):
        widen(x, jax.device_put(floats(0, 0)))


def test_a_cached_kernel_loads_without_llvm_and_exits_cleanly(tmp_path):
    path = tmp_path / "show.vyre"
    path.write_text(SHOW)
    runtime.compile(path)
    script = """
import sys
import numpy as np
from vyre_py import runtime
module, x = runtime.compile(sys.argv[1]), runtime.DeviceArray(np.ones(1, np.float32))
module["show"](x, grid=1)
print("llvmlite" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\nx = 1.0, of 1\n", "")


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_views_on_the_general_and_the_fast_path(name):
    library, add = pytest.importorskip(name), kernel(ADD, "cuda")
    expected, start = numbers(12, 24), numbers(12, 24)
    x, y = (library.from_dlpack(DeviceArray(start, "cuda")) for _ in range(2))
    for _ in range(4):
        for view in (view for key, view in VIEWS.items() if (name, key) != ("torch", "reversed")):
            add(view(x), view(y))
            view(expected)[...] += view(start)
    add.bind(library.broadcast_to(x[1, :8], (12, 8)), y[:, 8:16])()
    add(y[:, 0::2], y[:, 1::2])
    expected[:, 8:16] += start[1, :8]
    expected[:, 1::2] += expected[:, 0::2]
    assert y.tolist() == expected.tolist()


def test_a_jax_array_has_a_shape(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, y = pytest.importorskip("jax"), DeviceArray.zeros((3, 4), "f32")
    kernel(ADD, "cuda")(jax.device_put(numbers(4, 3)).T, y)
    assert y.numpy().tolist() == numbers(4, 3).T.tolist()
