"""The checked call, which is the same on every device."""

import copy
import pickle
import re
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from runtime.libraries import HostDlpack, floats
from runtime.programs import INCREMENT, POSITIVE, SAXPY, SHOW, build, kernel

from vyre_py import runtime
from vyre_py.errors import DeviceError, KernelFault, LaunchError, ValidationError, VyreError
from vyre_py.front.parser import parse
from vyre_py.runtime import DeviceArray
from vyre_py.runtime.launch import status_record

STORE = "type T = f32; kernel store(v: T, y: out T[]) workgroup(1) { y[0] = v; }"
COUNT = "kernel count(n: inout u32[]) workgroup(2) { atomic_add(n, 0, 1); }"


def test_the_grid_covers_the_longest_buffer_written(device):
    x, y = np.arange(40, dtype=np.float32), np.ones((7, 10), np.float32)
    kernel(SAXPY, device)(2.0, x, y)
    assert y.ravel().tolist() == [2 * i + 1 for i in range(40)] + [1] * 30


def test_arguments_may_be_named(device):
    y = floats(1, 1)
    kernel(SAXPY, device)(3, y=y, x=floats(1, 2))
    assert y.tolist() == [4, 7]


def test_an_out_buffer_keeps_what_is_not_written(device):
    y = floats(1, 2, 3)
    kernel(STORE, device)(9.0, y, grid=1)
    assert y.tolist() == [9, 2, 3]


def test_empty_arrays_and_grids(device):
    saxpy, y = kernel(SAXPY, device), floats(1)
    for shape in [(0,), (3, 0)]:
        saxpy(2.0, np.zeros(shape, np.float32), np.zeros(shape, np.float32))
        saxpy(2.0, np.zeros(shape, np.float32), y)
    saxpy(2.0, floats(5), y, grid=(4, 0))
    assert y.tolist() == [1]


def test_grids_of_three_axes(device):
    count, n = kernel(COUNT, device), np.zeros((), np.uint32)
    count(n, grid=(2, np.int64(3), 4), block=2)
    assert n == 48
    with pytest.raises(LaunchError, match="needs a grid"):
        count(n)


def read_only(array):
    array.flags.writeable = False
    return array


def test_wrong_calls_are_refused_before_anything_runs(device):
    saxpy, x, y = kernel(SAXPY, device), floats(1, 1, 1, 1), floats(1, 2, 3, 4)
    cases = [
        ((2.0, x), {}, "takes 3 arguments, and was given 2: nothing for `y`"),
        ((2.0, x, y, y), {}, "was given 4"),
        ((2.0, x, y), {"x": x}, "`x` of saxpy is given twice"),
        ((2.0, x, y), {"gird": 1}, "did you mean `grid`"),
        ((2.0, x.astype(np.float64), y), {}, "`x` .* array of float64"),
        ((2.0, x.astype(">f4"), y), {}, "`x` .* >f4"),
        ((2.0, x.astype(object), y), {}, "`x` .* object"),
        ((2.0, [1.0], y), {}, "`x` .* type list"),
        ((2.0, x, y[::2]), {}, "`y` of saxpy is a strided"),
        ((2.0, x.reshape(2, 2).T, y), {}, "`x` of saxpy is a strided or transposed"),
        ((2.0, x, read_only(y.copy())), {}, "`y` .* read-only"),
        ((2.0, y, y), {}, "`x` and `y` of saxpy overlap"),
        ((2.0, y[:3], y[2:]), {}, "overlap"),
        ((x, x, y), {}, "`a` of saxpy is a scalar"),
        (("2", x, y), {}, "`a` of saxpy is a scalar"),
        ((1e39, x, y), {}, "does not fit f32"),
        ((10**5000, x, y), {}, "does not fit f32"),
        ((2.0, x, y), {"block": 64}, "compiled for workgroups of"),
        ((2.0, x, y), {"shared": 64}, "its own shared memory"),
        ((2.0, x, y), {"stream": "default"}, "not a CUDA stream"),
        ((2.0, x, y), {"stream": 7}, "not a CUDA stream"),
        *[((2.0, x, y), {"grid": grid}, "too large") for grid in (2**31, (1, 65536), (1, 1, 10**5000))],
        *[((2.0, x, y), {"grid": grid}, "one to three") for grid in (-1, 1.0, (), (1, 1, 1, 1), True, "4")],
    ]
    for arguments, options, message in cases:
        with pytest.raises(LaunchError, match=message) as refusal:
            saxpy(*arguments, **options)
        assert "\nFix: " in str(refusal.value)
    assert y.tolist() == [1, 2, 3, 4]
    saxpy(2.0, read_only(y[:2]), y[2:])
    assert y.tolist() == [1, 2, 5, 8]


@pytest.mark.parametrize(
    ("type", "dtype", "accepted", "refused"),
    [
        ("i8", np.int8, {-128: -128, np.int64(127): 127}, [128, -129, 1.0, True]),
        ("u64", np.uint64, {2**64 - 1: 2**64 - 1}, [-1, 2**64]),
        ("bool", np.bool_, {True: True, np.False_: False}, [2, 1.0]),
        ("f16", np.float16, {65519.0: 65504, -np.inf: -np.inf}, [65520.0]),
        # Through f32 or f64, these would be rounded twice.
        ("bf16", ml_dtypes.bfloat16, {16842753: 16908288, ml_dtypes.bfloat16(3): 3}, [1e39]),
        ("f32", np.float32, {2**60 + 2**36 + 1: 2**60 + 2**37}, [1j, None]),
    ],
)
def test_scalars_must_fit(device, type, dtype, accepted, refused):
    store, y = kernel(STORE, device, constants={"T": type}), np.zeros(1, dtype)
    for value, expected in accepted.items():
        store(value, y, grid=1)
        assert y.tolist() == [expected]
    for value in refused:
        with pytest.raises(LaunchError, match="`v` of store"):
            store(value, y, grid=1)


def test_a_negative_zero_keeps_its_sign(device):
    y = floats(1)
    kernel(STORE, device)(-0.0, y, grid=1)
    assert y.tobytes() == struct.pack("<f", -0.0)


def test_facts_are_checked_and_host_arrays_staged(device):
    text = """kernel k(n: u64 multiple_of(8), x: inout f32[] align(16) multiple_of(4)) workgroup(1) {
        store(x, 0, load(x, 0, 4) + f32x4(f32(n)));
    }"""
    k = kernel(text, device)
    for offset in (0, 1, 4, 8):
        x = np.zeros(32, np.uint8)[offset : offset + 16].view(np.float32)
        k(8, x, grid=1)
        assert x.tolist() == [8] * 4
    with pytest.raises(LaunchError, match=r"`n` of k is 12, .*multiple_of\(8\)"):
        k(12, x, grid=1)
    with pytest.raises(LaunchError, match="`x` of k has 3 elements"):
        k(8, x[:3], grid=1)


def test_a_fault_names_its_text_line_and_thread(device):
    positive = kernel(POSITIVE, device)
    with pytest.raises(KernelFault) as caught:
        positive(floats(0, 0, 0, 0, 0, 0, -1, 0))
    fault = caught.value
    assert (fault.kind, fault.text, fault.line, fault.thread) == ("assert", "not negative", 3, (6, 0, 0))
    assert str(fault).startswith("k.vyre:3:5: ")
    x = DeviceArray(floats(1, 2), device)
    positive(x)
    assert x.numpy().tolist() == [2, 3]
    with pytest.raises(KernelFault):
        positive(DeviceArray(floats(-1), device))


def test_a_bounds_fault_names_its_index(device):
    with pytest.raises(KernelFault, match="index 31, extent 31"):
        kernel(INCREMENT, device, bounds="trap")(np.zeros(31, np.float32))


@pytest.mark.parametrize("on_device", [False, True])
def test_without_waiting_synchronize_raises_once(device, on_device):
    module = build(POSITIVE, device)
    x = DeviceArray(floats(-1), device) if on_device else floats(-1)
    module["positive"](x, wait=False)
    module["positive"](floats(1))
    with pytest.raises(KernelFault, match="not negative"):
        module.synchronize()
    module.synchronize()


def test_closing_reports_a_fault_that_nobody_saw(device):
    with pytest.raises(KernelFault), build(POSITIVE, device) as module:
        module["positive"](DeviceArray(floats(-1), device), wait=False)
    with pytest.raises(LaunchError, match="closed"):
        module["positive"](floats(1))
    module.close()


def test_prints_reach_stdout_once(device, capsys):
    module = build(SHOW, device)
    module["show"](floats(0.1, 2), grid=2)
    assert capsys.readouterr().out == "x = 0.1, of 2\n" * 2
    module["show"](DeviceArray(floats(7), device), grid=1)
    module.synchronize()
    module.synchronize()
    assert capsys.readouterr().out == "x = 7.0, of 1\n"


def test_prints_that_do_not_fit_are_lost_with_a_warning(ptx_device, capsys, caplog, monkeypatch):
    monkeypatch.setattr(status_record, "PRINT_WORDS", 10)
    kernel(SHOW, ptx_device)(floats(1), grid=5)
    assert capsys.readouterr().out == "x = 1.0, of 1\n" * 3
    assert "lines were lost" in caplog.text


def test_a_bound_launch_sees_new_content_and_a_closed_array(device):
    x = DeviceArray(floats(0, 1), device)
    launch = kernel(INCREMENT, device).bind(x)
    launch()
    x.copy_from(x.numpy() * 10)
    launch()
    assert np.asarray(x).tolist() == [11, 21]
    x.close()
    with pytest.raises(LaunchError, match="closed"):
        launch()


def test_a_bound_launch_copies_numpy_arrays_each_time(device):
    x = floats(0)
    launch = kernel(INCREMENT, device).bind(x)
    launch()
    x *= 5
    launch()
    assert x.tolist() == [6]


def test_shared_memory_above_48_kb(device):
    text = """kernel far(y: out u32[]) workgroup(2) {
        shared s: u32[25000];
        s[24999 - local_id.x] = u32(local_id.x) + 5;
        barrier();
        y[global_id.x] = s[24998 + local_id.x];
    }"""
    y = np.zeros(2, np.uint32)
    kernel(text, device)(y, grid=1)
    assert y.tolist() == [6, 5]


def test_threads_get_their_own_results_and_faults(device):
    positive = kernel(POSITIVE, device)

    def work(number):
        x = floats(number if number % 2 else -1)
        try:
            positive(x)
        except KernelFault:
            return None
        return x[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == [n + 1 if n % 2 else None for n in range(16)]


def test_a_module_is_a_mapping_that_lists_its_names(device):
    module = build(SAXPY + INCREMENT, device)
    assert list(module) == ["saxpy", "increment"]
    assert "saxpy" in module and module.get("other") is None
    assert module.device.startswith(device) and ".entry saxpy" in module.ptx
    with pytest.raises(LaunchError, match="which has: saxpy, increment\nFix: did you mean `saxpy`"):
        module["saxpi"]
    with pytest.raises(LaunchError, match="cannot be pickled"):
        pickle.dumps(module)


def test_device_arrays(device):
    x = DeviceArray(np.arange(6, dtype=np.float32).reshape(2, 3).T, device)
    twin = copy.copy(x)
    kernel(INCREMENT, device)(x)
    assert x.numpy().tolist() == [[1, 4], [2, 5], [3, 6]]
    assert twin.numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert DeviceArray.zeros(2, "bf16", device).numpy().tolist() == [0, 0]
    assert DeviceArray.empty((3, 0), np.int8, device).numpy().shape == (3, 0)
    for wrong in (
        lambda: x.copy_from(floats(1)),
        lambda: DeviceArray.empty(-1, "f32", device),
        lambda: DeviceArray.empty(1, "nothing", device),
        lambda: DeviceArray([object()], device),
        lambda: DeviceArray.empty(2**55, "u8", device),
    ):
        with pytest.raises(VyreError):
            wrong()


def test_views_of_a_device_array_share_its_memory_and_its_end(device):
    increment, x = kernel(INCREMENT, device), DeviceArray.zeros((4, 2), "f32", device)
    tail = x[1:]
    for view in (tail, tail[1:9], x[-1], x[0][1], x[3:1]):
        increment(view)
    x[0].close()
    assert x.numpy().tolist() == [[0, 1], [1, 1], [2, 2], [3, 3]]
    assert tail[0].numpy().tolist() == [1, 1]
    for index in (4, slice(None, None, 2), (0, 0), 1.0):
        with pytest.raises(LaunchError, match="no such view"):
            x[index]
    with pytest.raises(LaunchError, match="overlap"):
        kernel(SAXPY, device)(2.0, x[2], tail)
    x.close()
    with pytest.raises(LaunchError, match="closed"):
        increment(tail)


@pytest.mark.parametrize("device", ["sim", "reference"])
def test_host_arrays_of_other_libraries_on_the_cpu(device):
    saxpy, y = kernel(SAXPY, device), np.ones((2, 2), np.float32)
    saxpy(2.0, HostDlpack(read_only(floats(1, 2, 3, 4))), HostDlpack(y))
    assert y.tolist() == [[3, 5], [7, 9]]
    for wrong, message in [(y.T, "strided"), (read_only(y.copy()), "read-only"), (y.astype(bool), "of bool")]:
        with pytest.raises(LaunchError, match=message):
            saxpy(2.0, floats(1), HostDlpack(wrong))


@pytest.mark.parametrize("device", ["sim", "reference"])
def test_the_step_limit_stops_an_endless_loop(device):
    program = parse("kernel spin(x: inout u32[]) workgroup(1) { while x[0] != 1 { x[0] += 2; } }")
    with pytest.raises(KernelFault, match="50") as caught:
        runtime.compile(program, device=device, step_limit=50)["spin"](np.zeros(1, np.uint32), grid=1)
    assert ('"reference"' in caught.value.fix) == (device == "sim")


def test_wrong_arguments_of_compile():
    program = parse(SAXPY)
    for device in ("gpu", "cuda:x", None):
        with pytest.raises(DeviceError, match="no device called"):
            runtime.compile(program, device=device)
    for options in ({"config": "cuda"}, {"subgroup_size": 3}, {"subgroup_size": "8"}, {"step_limit": 0}):
        with pytest.raises(ValidationError):
            runtime.compile(program, device="sim", **options)
    for wrong in (SAXPY, None):
        with pytest.raises(VyreError, match=r"vy\.parse"):
            runtime.compile(wrong, device="sim")
    assert ".target sm_80" in runtime.compile(program, device="sim:sm_80").ptx
    assert runtime.compile(program, device="sim:80").device == "sim:sm_80"


def test_what_users_hold_shows_only_what_the_manual_describes():
    module = build(SAXPY, "sim")
    manual = (Path(__file__).parents[2] / "docs" / "runtime.md").read_text("utf-8")
    for held in (module, module["saxpy"], DeviceArray.zeros(1, "f32", "sim")):
        names = {name for name in dir(held) if not name.startswith("_")} - set(dir(Mapping))
        assert [name for name in names if not re.search(rf"\.{name}\b", manual)] == []
    assert [name for name in runtime.__all__ if getattr(runtime, name).__name__ not in manual] == []
