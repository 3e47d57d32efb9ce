"""Launches on N-d arrays. Expected values are NumPy's."""

import numpy as np
import pytest
from runtime.conftest import GPUS, _device
from runtime.libraries import DlpackArray, HostDlpack, InterfaceArray
from runtime.programs import build, kernel
from runtime.test_interop import assert_paths_agree

import vyre_py as vy
from vyre_py.errors import KernelFault, LaunchError
from vyre_py.ir.signature import Layout
from vyre_py.runtime.launch import fast_path
from vyre_py.testing import assert_matches_reference

ADD = """
const THREADS = 8;
kernel add(x: in f32[rows, cols], y: inout f32[rows, cols]) workgroup(THREADS, 2) {
    y[global_id.y, global_id.x] += x[global_id.y, global_id.x];
}
"""
VIEWS = {
    "plain": lambda a: a.reshape(-1)[:36].reshape(3, 12),
    "rows": lambda a: a[1:4, 4:16],
    "unaligned": lambda a: a[1:4, 1:13],
    "fortran": lambda a: a.reshape(-1)[:36].reshape(12, 3).T,
    "transposed": lambda a: a.T[2:5, :12],
    "steps": lambda a: a[::4, 1::2],
    "reversed": lambda a: a[5:2:-1, :11:-1],
}


@pytest.fixture(params=["reference", "sim", "cpu", *GPUS])
def device(request):
    return _device(request)


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def viewed(array, view):
    part = array[...]
    part.view = view(array.view)
    return part


def test_numpy_views_are_read_and_only_their_own_elements_written(device):
    add = kernel(ADD, device)
    for name, view in VIEWS.items():
        x, y, expected = numbers(12, 24), -numbers(12, 24) / 2, -numbers(12, 24) / 2
        add(view(x), view(y))
        view(expected)[...] += view(x)
        assert y.tolist() == expected.tolist(), name


def test_broadcast_unaligned_and_empty_arrays(device):
    add, y = kernel(ADD, device), np.zeros((3, 4), np.float32)
    add(np.broadcast_to(numbers(8)[::2], (3, 4)), y)
    add(HostDlpack(numbers(4, 3).T) if device != "cuda" else numbers(4, 3).T, y)
    records = np.ones((3, 4), [("tag", "u1"), ("value", "f4")])
    add(y, records["value"])
    assert records["value"].tolist() == (1 + numbers(8)[::2] + numbers(4, 3).T).tolist()
    assert (records["tag"] == 1).all()
    add(y[:0], y[:0])


def test_views_of_one_array_that_share_no_element_may_all_be_written(device):
    text = """kernel k(a: inout f32[r, c] align(16), b: inout f32[r, c], flat: inout f32[]) workgroup(3, 2) {
        let i = global_id.y; let j = global_id.x;
        let old = a[i, j]; a[i, j] = b[i, j]; b[i, j] = old;
        if i == 0 && j == 0 { flat[0] = -1.0; }
    }"""
    swap, whole = kernel(text, device), numbers(17)[1:].reshape(2, 8)
    swap(whole[:, 0:6:2], whole[:, 1:6:2], whole[0, 6:], grid=1)
    assert whole.tolist() == [[2, 1, 4, 3, 6, 5, -1, 8], [10, 9, 12, 11, 14, 13, 15, 16]]
    with pytest.raises(LaunchError, match=r"`a` and `b` of k overlap"):
        swap(whole[:, 0:6:2], whole[:, 2:5], whole[0, 6:], grid=1)
    with pytest.raises(LaunchError, match=r"`b` and `flat` of k overlap"):
        swap(whole[:, 0:6:2], whole[:, 1:6:2], whole[0, 5:], grid=1)


def test_refusals_name_the_cause():
    text = """kernel k(a: in f32[m, n], x: in f32[n, 2] contiguous(1) align(8),
                       y: out f32[m, m] multiple_of(2)) workgroup(1) { y[0, 0] = a[0, 0] + x[0, 0]; }"""
    k, plain = kernel(text, "reference"), {"a": numbers(2, 3), "x": numbers(3, 2), "y": numbers(2, 2)}
    windows = np.lib.stride_tricks.sliding_window_view(numbers(3), 2, writeable=True)
    for change, words in [
        ({"a": numbers(6)}, "`a` of k is `in f32[m, n]`, and was given an array of shape (6,)"),
        ({"a": numbers(2, 4)}, "axis 1 of `a` and axis 0 of `x` are both `n` in k, but are 4 and 3, in"),
        ({"y": numbers(2, 4)}, "axis 0 of `a` and axis 1 of `y` are both `m`"),
        ({"x": numbers(3, 4)}, "axis 1 has 2 elements"),
        ({"x": numbers(2, 3).T}, "(4, 12) bytes, and is declared contiguous(1)"),
        ({"x": numbers(3, 3)[:, :2]}, "(12, 4) bytes, and is declared align(8)"),
        ({"a": numbers(3, 3), "y": numbers(3, 3)}, "last extent is declared multiple_of(2)"),
        ({"y": windows}, "`y` of k is `out`, and is a broadcast or self-overlapping view"),
    ]:
        with pytest.raises(LaunchError) as refusal:
            k(**plain | change, grid=1)
        assert words in str(refusal.value)


def test_device_views_are_not_copied_and_reach_the_fast_path(gpu, library, monkeypatch):
    add = kernel(ADD, "cuda")
    x, y, expected = library.make(gpu, numbers(12, 24)), library.make(gpu, numbers(12, 24)), numbers(12, 24)
    for turn in range(3):
        for view in VIEWS.values():
            add(viewed(x, view), viewed(y, view))
            view(expected)[...] += view(numbers(12, 24))
        if turn == 1:
            monkeypatch.setattr(fast_path, "pattern", None)  # The general path would call it.
    assert y.read() == expected.tolist()
    assert not [name for name in gpu.calls if name.startswith("cuMem")]
    chosen = {layouts[0] for _, layouts, _ in add._backend._variants}
    assert chosen == {Layout(*facts, fits_i32=True) for facts in ((2, 16, 4), (1, 16, 4), (1,), ())}


def test_the_fast_path_agrees_with_the_general_path(gpu, library):
    x, y = library.make(gpu, numbers(12, 24)), library.make(gpu, numbers(12, 24))
    broadcast = viewed(y, lambda a: np.broadcast_to(a[0, :12], (3, 12)))
    others = [*(viewed(y, view) for view in VIEWS.values()), broadcast, y[0], y[:3], y[:0], x[:3, 12:]]
    changes = [{name: other} for name in "xy" for other in [*others, x[:3, 11:23]]]
    changes += [{"grid": grid} for grid in (1, (2, 2), (1, 0))]
    assert_paths_agree(gpu, lambda: kernel(ADD, "cuda"), {"x": x[:3, :12], "y": y[:3, :12]}, changes)


@pytest.mark.parametrize("kind", [DlpackArray, InterfaceArray])
def test_views_through_the_protocols(gpu, kind):
    y = vy.DeviceArray(np.zeros((3, 12), np.float32), "cuda")
    kernel(ADD, "cuda")(viewed(kind(gpu, numbers(12, 24)), VIEWS["reversed"]), y)
    assert y.numpy().tolist() == VIEWS["reversed"](numbers(12, 24)).tolist()


def test_a_bound_launch_sees_the_present_content(device):
    x, y = numbers(3, 8), np.zeros((3, 8), np.float32)
    launch = kernel(ADD, device).bind(x[:, ::2], y[::-1, 4:])
    launch()
    x += 100
    launch()
    assert y[::-1].tolist() == np.hstack([np.zeros((3, 4)), 2 * numbers(3, 8)[:, ::2] + 100]).tolist()


def test_a_variant_reports_and_closes_with_its_module(gpu, library):
    module = build('kernel k(x: in f32[n]) workgroup(1) { assert(x[0] > 0.0, "zero"); }', "cuda")
    module["k"].bind(library.make(gpu, numbers(4)), grid=1, wait=False)()
    assert len(gpu.modules) == 2
    with pytest.raises(KernelFault, match="zero"):
        module.synchronize()
    module.close()
    assert not gpu.modules


def test_stored_ptx_takes_any_strides():
    y = np.zeros((3, 12), np.float32)
    vy.load_ptx(vy.program_to_ptx(vy.parse(ADD)), "sim")["add"](VIEWS["reversed"](numbers(12, 24)), y)
    assert y.tolist() == VIEWS["reversed"](numbers(12, 24)).tolist()


def test_comparing_and_tuning_keep_the_strides(gpu, library):
    x, y = VIEWS["reversed"](numbers(12, 24)), library.make(gpu, numbers(12, 24))
    arguments = x, viewed(y, VIEWS["steps"])
    strides = [step.to_bytes(8, "little", signed=True) for step in (-24, -1, 96, 2)]
    assert_matches_reference(vy.parse(ADD), *arguments, devices="cuda")
    assert [gpu.launches[-1][4][k] for k in (3, 4, 8, 9)] == strides
    results = []
    vy.autotune(vy.parse(ADD), {"THREADS": [4]}, *arguments, accept=lambda x, y: not results.append(y))
    assert [gpu.launches[-1][4][k] for k in (8, 9)] == strides[2:]
    assert results[0].tolist() == (x + VIEWS["steps"](numbers(12, 24))).tolist()
    assert y.read() == numbers(12, 24).tolist()
