"""Other libraries' arrays and streams, against the stand-in for the driver."""

import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from runtime.libraries import DlpackArray, HostDlpack, InterfaceArray, floats
from runtime.programs import FILL_PTX, INCREMENT, POSITIVE, SAXPY, build, kernel

from vyre_py import runtime
from vyre_py.errors import KernelFault, LaunchError
from vyre_py.runtime import DeviceArray
from vyre_py.runtime.launch import fast_path


def test_a_launch_is_asynchronous_and_copies_nothing(gpu, library):
    x = library.make(gpu, np.array([256, 1], ml_dtypes.bfloat16))
    increment = kernel(INCREMENT, "cuda", constants={"T": "bf16"})
    increment(x)
    assert x.view.tolist() == [256, 1]
    assert x.read() == [256, 2]
    assert not [name for name in gpu.calls if name.startswith("cuMem")]


@pytest.mark.parametrize("way", ["first call", "later call", "bound"])
def test_the_default_stream_is_the_librarys_current_one(gpu, library, way):
    increment, x = kernel(INCREMENT, "cuda"), library.make(gpu, floats(0))
    launch = increment.bind(x) if way == "bound" else lambda: increment(x)
    if way == "later call":
        launch()
        launch()
        gpu.drain()
    library.current = gpu.new_stream()
    x.fill_on(library.current, 7)
    launch()
    assert x.read() == [8]
    with gpu.capture(library.current) as replay:
        x.fill_on(library.current, 17)
        launch()
    assert x.read() == [8]
    replay()
    assert x.read() == [18]


@pytest.mark.parametrize("bind", [False, True])
def test_a_chosen_stream_waits_for_the_librarys(gpu, library, bind):
    increment, x = kernel(INCREMENT, "cuda"), library.make(gpu, floats(0))
    chosen, library.current = gpu.new_stream(), gpu.new_stream()
    increment(x)
    increment(x)
    x.fill_on(library.current, 7)
    increment.bind(x, stream=chosen)() if bind else increment(x, stream=chosen)
    assert gpu.launches[-1][3] == chosen
    assert x.read() == [8]


def test_every_spelling_of_a_stream(gpu, current):
    increment, x, handle = kernel(INCREMENT, "cuda"), DeviceArray(floats(0), "cuda"), gpu.new_stream()
    spellings = [
        handle,
        gpu.CUstream(handle),
        SimpleNamespace(cuda_stream=handle),
        SimpleNamespace(ptr=handle, wait_event=None),
        SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
    ]
    for stream in spellings:
        increment(x, stream=stream)
    assert [launch[3] for launch in gpu.launches] == [handle] * 5


def test_under_capture_a_fault_waits_for_synchronize(gpu, library):
    x, library.current = library.make(gpu, floats(1)), gpu.new_stream()
    garbage = [DeviceArray(floats(1), "cuda"), build(SAXPY, "cuda")]
    with gpu.capture(library.current) as replay:
        garbage.clear()
        module = build(POSITIVE, "cuda")
        module["positive"](x)
        with pytest.raises(LaunchError, match="NumPy array during a graph capture"):
            module["positive"](floats(1), stream=library.current)
    replay()
    module.synchronize()
    assert x.read() == [2]
    for _ in range(2):
        x.fill_on(library.current, -1)
        replay()
        with pytest.raises(KernelFault, match="not negative"):
            module.synchronize()


def test_scratch_lives_in_the_order_of_its_stream(gpu, library):
    saxpy, y, library.current = kernel(SAXPY, "cuda"), library.make(gpu, floats(1)), gpu.new_stream()
    with (
        gpu.capture(library.current) as replay,
        DeviceArray.zeros(1, "f32", stream=library.current) as scratch,
    ):
        saxpy(2.0, y, scratch)
        saxpy(3.0, scratch, y)
    replay()
    assert y.read() == [7] and len(gpu.allocations) == 1


def test_the_fast_path_agrees_with_the_general_path(gpu, library):
    text = """kernel k(a: f32, n: i8 multiple_of(2), on: bool, h: f16, x: in f32[] align(8),
                       y: out f32[] multiple_of(2)) workgroup(2) { y[global_id.x] = a; }"""
    x, y = library.make(gpu, np.zeros(8, np.float32)), library.make(gpu, np.zeros(6, np.float32))
    plain = {"a": 0.1, "n": -2, "on": True, "h": 0.1, "x": x, "y": y}
    changes = [
        *[
            {"a": a}
            for a in (3, -0.0, 2**60 + 2**36 + 1, 1e39, 3.4028235e38, np.inf, np.float32(0.1), True, "1")
        ],
        *[{"n": n} for n in (3, 128, -130, 2.0, False, np.int64(4), np.int8(-4), np.int8(3))],
        *[{"on": on} for on in (False, 2, 1, np.True_)],
        *[{"h": h} for h in (65519.0, 65520.0, 2.0**-25, 1 + 2.0**-11 + 2.0**-40)],
        *[{"x": other} for other in (x[1:], x[2:], x[::2], x[:0], y, y[4:], floats(1), None)],
        *[{"y": other} for other in (y[:3], y[:0], x[6:], library.make(gpu, np.zeros(2, np.int32)))],
        {"x": x[:4], "y": x[4:]},
        {"x": library.make(gpu, floats(1), ordinal=1)},
        *[{"grid": g} for g in (2, 0, -1, True, 2**31, (1, 2), (1, 2, 3), (), (1, 0), (1, 65536), (1,) * 4)],
        *[{"grid": g} for g in ((1, 1, 65536), (1.0,), [2])],
        {"stream": 9},
    ]

    assert_paths_agree(gpu, lambda: kernel(text, "cuda"), plain, changes)


def test_the_fast_path_for_foreign_kernels_agrees_too(gpu, library):
    y = library.make(gpu, np.zeros(8, np.float32))
    changes = [
        *[{"out": out} for out in (y[1:], y[::2], y[:0], None, library.make(gpu, floats(1), ordinal=1))],
        *[{"count": n} for n in (2, -1, 2**32, 1.0, np.int32(2), np.uint32(2), np.int64(1), np.float32(1))],
        *[{"value": v} for v in (3, 2**60 + 2**36 + 1, 1e39, np.float32(0.1), np.float64(1), True)],
        *[{"block": block} for block in (4, 4.0, (4,), (4, 1, 1), (4, True), (2, 2), None, 2000)],
        *[{"shared": shared} for shared in (0, 0.0, 64, 2**20)],
        {"grid": None},
    ]
    for count, value in [(1, 0.5), (np.int32(1), np.float32(0.5))]:
        plain = {"out": y, "count": count, "value": value, "grid": 1, "block": 4}
        assert_paths_agree(gpu, lambda: runtime.load_ptx(FILL_PTX, "cuda")["fill"], plain, changes)


def assert_paths_agree(gpu, load, plain, changes):
    def outcome(launch, named):
        gpu.launches.clear()
        gpu.calls.clear()
        try:
            launch(**named)
        except LaunchError as error:
            return str(error)
        finally:
            gpu.streams[0].queue.clear()
        # A staged array is at a new address each time.
        return [launch[:4] if "cuMemAlloc" in gpu.calls else launch for launch in gpu.launches]

    warm, cold = load(), load()
    for change in changes:
        for _ in range(3):
            outcome(warm, plain)
        assert gpu.calls == ["cuLaunchKernelEx"]
        general = outcome(lambda **named: cold.bind(**named)(), plain | change)
        assert outcome(warm, plain | change) == general, change


def test_arrays_elsewhere_are_refused(gpu, library):
    increment = kernel(INCREMENT, "cuda:0")
    elsewhere = [make(gpu, floats(1), ordinal=1) for make in (library.make, InterfaceArray, DlpackArray)]
    for array in (*elsewhere, DeviceArray(floats(1), "cuda:1")):
        with pytest.raises(LaunchError, match="`x` of increment is on cuda:1, and the kernel is on cuda:0"):
            increment(array)
        with pytest.raises(LaunchError, match="the kernel is on sim"):
            kernel(INCREMENT, "sim")(array)
    for array in (HostDlpack(floats(1)), DeviceArray(floats(1), "sim")):
        with pytest.raises(LaunchError, match="is on the CPU"):
            increment(array)


def test_the_array_interface_orders_its_stream_both_ways(gpu):
    increment, x = kernel(INCREMENT, "cuda"), InterfaceArray(gpu, floats(0))
    x.stream = gpu.new_stream()
    x.fill_on(x.stream, 7)
    increment(x)
    gpu.streams[x.stream].drain()
    assert x.view.tolist() == [8]


def test_what_the_protocols_refuse(gpu):
    increment, square = kernel(INCREMENT, "cuda"), np.zeros((4, 4), np.float32)
    for make in (InterfaceArray, DlpackArray):
        for array, message in [(make(gpu, square)[:, :2], "strided"), (make(gpu, np.zeros(1)), "float64")]:
            with pytest.raises(LaunchError, match=message):
                increment(array)
    for change, message in [
        ({"read_only": True}, "read-only"),
        ({"mask": 1}, "masked"),
        ({"base": 64}, "no GPU"),
    ]:
        array = InterfaceArray(gpu, square)
        vars(array).update(change)
        with pytest.raises(LaunchError, match=message):
            increment(array)
    with pytest.raises(LaunchError, match="memory cannot be used"):
        increment(SimpleNamespace(__cuda_array_interface__={}))


def test_dlpack_is_told_the_stream_and_its_array_outlives_the_launch(gpu):
    module, x, stream = build(INCREMENT, "cuda"), DlpackArray(gpu, floats(1, 2)), gpu.new_stream()
    module["increment"](x)
    assert x.asked_stream == 1
    module["increment"](x, stream=stream)
    assert x.asked_stream == stream
    view, alive = x.view, weakref.ref(x)
    del x
    assert alive()
    module.synchronize()
    assert view.tolist() == [3, 4] and not alive() and not gpu.events


def test_a_device_array_exports_the_interface(gpu):
    x = DeviceArray(floats(1, 2), "cuda")
    kernel(INCREMENT, "cuda")(SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__))
    assert x.numpy().tolist() == [2, 3]
    assert not hasattr(DeviceArray(floats(1), "sim"), "__cuda_array_interface__")


def test_a_repeated_launch_is_not_mistaken_for_another(gpu, library, monkeypatch):
    monkeypatch.setattr(fast_path, "_BLOCKS_KEPT", 4)
    monkeypatch.setattr(fast_path, "_MISSES_TO_FORGET", 3)
    fill = kernel("kernel fill(a: f32, y: out f32[]) workgroup(1) { y[global_id.x] = a; }", "cuda")
    y = library.make(gpu, floats(9, 9, 9))
    values = [1.0, 1.0, 0.0, 0.0, -0.0, 0.0, np.float32(-0.0), *range(6), 5, 0, 4]
    for value, part in [*((value, slice(3)) for value in values), (4, slice(2)), (4, slice(1, 3))]:
        y.view[:] = expected = floats(9, 9, 9)
        expected[part] = value
        fill(value, y[part])
        assert floats(*y.read()).tobytes() == expected.tobytes()


def test_known_shapes_at_other_addresses_are_checked_anew(gpu, library):
    text = "kernel copy(x: in f32[n] align(32), y: out f32[n]) workgroup(4) {"
    copy = kernel(text + " y[global_id.x] = x[global_id.x]; }", "cuda")
    both = library.make(gpu, floats(*range(24)))
    for start in 0, 0, 8:
        copy(both[start : start + 4], both[16:20])
        assert both.read()[16:20] == list(range(start, start + 4))
    with pytest.raises(LaunchError, match="aligned"):
        copy(both[4:8], both[16:20])
    with pytest.raises(LaunchError, match="overlap"):
        copy(both[16:20], both[16:20])
