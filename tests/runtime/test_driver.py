"""Loading, contexts, lifetimes and failures, against the stand-in for the driver."""

import logging
import multiprocessing
import re
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from runtime.libraries import floats
from runtime.programs import FILL_PTX, INCREMENT, POSITIVE, SAXPY, build, kernel

from vyre_py import runtime
from vyre_py.errors import DeviceError, KernelFault, LaunchError
from vyre_py.runtime import DeviceArray, devices
from vyre_py.runtime.compiling import assembler, cache
from vyre_py.runtime.cuda import driver


def fill_works(**options):
    y = floats(0)
    runtime.load_ptx(FILL_PTX, "cuda", **options)["fill"](y, 1, 2.0, grid=1, block=1)
    return y.tolist() == [2]


def loads(gpu):
    return [name for name in gpu.calls if name in ("cuLinkAddData", "cuModuleLoadDataEx", "cuModuleLoadData")]


def test_a_miss_links_and_a_hit_only_loads(gpu):
    assert fill_works() and fill_works()
    assert loads(gpu) == ["cuLinkAddData", "cuModuleLoadData", "cuModuleLoadData"]
    assert not gpu.links


def test_another_driver_or_card_misses(gpu):
    assert fill_works()
    for change in ({"version": 13060}, {"sm": 89}):
        vars(gpu).update(change)
        driver._state.gpus.clear()
        assert fill_works()
    assert gpu.calls.count("cuLinkAddData") == 3


def test_a_cubin_that_the_driver_refuses_is_rebuilt(gpu, cache_folder):
    assert fill_works()
    (entry,) = cache_folder.iterdir()
    key = entry.name.partition(".")[0]
    good = cache.fetch(key)
    cache.store(key, b"\x7fELF of another day")
    assert fill_works()
    assert cache.fetch(key) == good


def test_the_second_and_third_ways_of_loading(gpu):
    gpu.fail("cuLinkComplete", "UNKNOWN", times=2)
    assert fill_works()
    assert loads(gpu) == ["cuLinkAddData", "cuModuleLoadDataEx"]
    assert gpu.jit_target.name == "CU_TARGET_COMPUTE_90"
    gpu.fail("cuModuleLoadDataEx", "INVALID_VALUE")
    assert fill_works()
    assert loads(gpu)[2:] == ["cuLinkAddData", "cuModuleLoadDataEx", "cuModuleLoadData"]
    assert not gpu.links and runtime.cache_info().entries == 0


def test_the_linker_is_passed_over_where_it_would_drop_an_instruction(gpu):
    build("kernel k() workgroup(256) { set_registers(64); }", "cuda")
    assert loads(gpu) == ["cuModuleLoadDataEx"]


def test_an_option_goes_straight_to_the_last_way(gpu, monkeypatch):
    assert fill_works(plain_jit=True)
    monkeypatch.setenv("VYRE_PLAIN_JIT", "1")
    assert fill_works()
    assert loads(gpu) == ["cuModuleLoadData"] * 2


def test_a_refusal_has_the_log_and_a_private_dump(any_gpu):
    ptx = FILL_PTX.replace("mad.wide", "mud.wide")
    with pytest.raises(DeviceError, match=r"line 15.*mud") as caught:
        runtime.load_ptx(ptx, any_gpu)
    dump = Path(re.search(r"saved in (.*)", str(caught.value))[1])
    assert dump.read_text() == ptx and stat.S_IMODE(dump.stat().st_mode) == 0o600
    assert runtime.cache_info().entries == 0


def test_ptx_too_new_names_both_versions(gpu):
    gpu.version, gpu.newest_ptx = 13000, (9, 0)
    with pytest.raises(DeviceError, match=r"PTX 9\.1, and the driver \(CUDA 13\.0\) reads PTX up to 9\.0"):
        runtime.load_ptx(FILL_PTX.replace("7.0", "9.1"), "cuda")


@pytest.mark.parametrize(
    ("sm", "target"), [(75, "sm_75"), (90, "sm_90a"), (105, "sm_103"), (107, "sm_107"), (150, "sm_121")]
)
def test_the_target_comes_from_the_card(gpu, sm, target):
    gpu.sm = sm
    assert runtime.find_device("cuda").target.name == target


def test_a_card_newer_than_the_table_runs(gpu):
    if assembler.assembler_version() < (12, 9):
        pytest.skip("the stand-in needs an assembler that knows sm_121")
    gpu.sm, x = 150, floats(1)
    kernel(INCREMENT, "cuda")(x)
    assert x.tolist() == [2] and gpu.jit_target is None


def test_cards_that_are_too_old_or_not_there(gpu):
    gpu.sm = 61
    with pytest.raises(DeviceError, match=r"capability 6\.1"):
        runtime.find_device("cuda")
    with pytest.raises(DeviceError, match="choose among cuda:0, cuda:1"):
        runtime.find_device("cuda:2")


def test_auto_takes_the_gpu_whose_context_is_current(gpu):
    assert runtime.gpu_unavailable_reason() is None
    assert runtime.find_device().name == "cuda:0"
    gpu.thread.contexts.append(0x101)
    assert runtime.find_device().name == "cuda:1"


def test_without_a_gpu_auto_says_once_that_it_simulates(gpu, caplog):
    gpu.fail("cuInit", "NO_DEVICE")
    devices._announce_simulator.cache_clear()
    assert [build(SAXPY, "auto").device for _ in range(2)] == ["sim:sm_90a"] * 2
    assert caplog.text.count("the driver finds no GPU") == 1
    with pytest.raises(DeviceError, match="finds no GPU"):
        build(SAXPY, "cuda")
    assert "install an NVIDIA driver" in runtime.diagnose()[0].fix


@pytest.mark.parametrize("callers", [[], [0x101], [0x100]])
def test_the_callers_context_is_left_as_it_was(gpu, callers):
    gpu.thread.contexts[:] = callers
    with build(INCREMENT, "cuda:0") as module, DeviceArray(floats(0), "cuda:0") as x:
        for launch in (lambda: module["increment"](x), module["increment"].bind(x)) * 3:
            launch()
            assert gpu.thread.contexts == callers
        assert x.numpy().tolist() == [6]
    assert gpu.thread.contexts == callers
    assert gpu.calls.count("cuModuleGetFunction") == 1


def test_collection_frees_modules_and_memory(gpu, current):
    module, x = build(POSITIVE + INCREMENT, "cuda"), DeviceArray(floats(0), "cuda")
    module["positive"](floats(1))
    module["increment"](x)
    module["increment"](x)
    launch = module["increment"].bind(x)
    del module, x
    launch()
    assert len(gpu.modules) == 1
    del launch
    assert not gpu.modules and not gpu.allocations


def test_a_closed_module_refuses_every_way_of_launching(gpu, current):
    module, x = build(INCREMENT, "cuda"), DeviceArray(floats(0), "cuda")
    module["increment"](x)
    module["increment"](x)
    bound = module["increment"].bind(x)
    module.close()
    assert not gpu.modules
    for launch in (bound, lambda: module["increment"](x), module.synchronize):
        with pytest.raises(LaunchError, match="closed"):
            launch()


def test_a_collected_module_logs_its_unseen_fault(gpu, caplog):
    x = DeviceArray(floats(-1), "cuda")
    with caplog.at_level(logging.WARNING):
        kernel(POSITIVE, "cuda")(x, wait=False)
    assert "not negative" in caplog.text


@pytest.mark.parametrize("failing", ["cuMemAlloc", "cuMemcpyHtoDAsync", "cuLaunchKernelEx"])
def test_a_failed_launch_leaks_nothing(gpu, failing):
    saxpy, y = kernel(SAXPY, "cuda"), floats(1)
    gpu.fail(failing, "OUT_OF_MEMORY")
    with pytest.raises(DeviceError, match=f"{failing}.*\nFix: free GPU memory"):
        saxpy(2.0, floats(1), y)
    assert not gpu.allocations and not gpu.thread.contexts
    saxpy(2.0, floats(1), y)
    assert y.tolist() == [3]


def test_a_crash_is_a_fault_that_points_to_the_simulator(gpu):
    y = floats(0)
    with pytest.raises(KernelFault, match=r'(?s)ILLEGAL_ADDRESS.*device="sim"'):
        runtime.load_ptx(FILL_PTX, "cuda")["fill"](y, 4, 1.0, grid=1, block=4)
    assert y.tolist() == [0]


def launch_in_child(inherited, results):
    compiled = build(SAXPY, "auto")
    messages = [compiled.device, len(runtime.assemble(compiled.ptx, "sm_90a").kernels)]
    for launch in (inherited, lambda: compiled["saxpy"](2.0, floats(1), floats(1))):
        try:
            launch()
        except DeviceError as error:
            messages.append("forked" in error.message and "spawn" in error.fix)
    results.send(messages)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_compiling_works_and_launching_explains(any_gpu):
    x = DeviceArray(floats(1), any_gpu)
    inherited = kernel(INCREMENT, any_gpu).bind(x)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=launch_in_child, args=(inherited, sender), daemon=True)
    with runtime.find_device(x.device).gpu.current():
        child.start()
    assert receiver.poll(60) and receiver.recv() == ["cuda:0", 1, True, True]
    child.join()
    inherited()
    assert x.numpy().tolist() == [2]


def test_a_parent_that_started_cuda_by_another_library(gpu):
    gpu.fail("cuInit", "NOT_INITIALIZED")
    with pytest.raises(DeviceError, match="forked"):
        kernel(INCREMENT, "auto")(floats(1))


def test_importing_starts_nothing():
    script = """
import sys
import vyre_py.runtime as runtime
for name in runtime.__all__:
    getattr(runtime, name)
print([name for name in ("cuda.bindings", "llvmlite", "lark", "vyre_py.simulator") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_timer_waits_for_its_stream(any_gpu):
    x, increment = DeviceArray(np.zeros(64, np.float32), any_gpu), kernel(INCREMENT, any_gpu)
    with runtime.GpuTimer(any_gpu) as timer:
        increment(x)
    assert timer.milliseconds > 0
    with pytest.raises(DeviceError, match="needs a GPU"):
        runtime.GpuTimer("sim")


def test_the_doctor_lists_what_is_there(any_gpu, cache_folder):
    found = {diagnosis.subject: diagnosis for diagnosis in runtime.diagnose()}
    assert re.search(r"compute capability \d+\.\d, \d+ GiB, target sm_", found["cuda:0"].finding)
    assert str(cache_folder) in found["cache"].finding
    assert [found[subject].fix for subject in ("driver", "assembler", "LLVM", "cache")] == [None] * 4


def test_no_call_is_made_that_is_sure_to_fail(gpu):
    assert fill_works()
    assert "cuCtxGetDevice" not in gpu.calls
