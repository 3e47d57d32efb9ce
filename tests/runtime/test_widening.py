"""Wide variants of element-wise kernels. Expected values are NumPy's or the reference's."""

import ml_dtypes
import numpy as np
import pytest
from runtime.programs import build, kernel
from runtime.test_interop import assert_paths_agree

import vyre_py as vy
from vyre_py.errors import KernelFault
from vyre_py.ir.types import VALUE_TYPES
from vyre_py.mir.pipeline import verifying
from vyre_py.runtime.arrays.copies import aligned_bytes
from vyre_py.runtime.launch import spec

BF16 = ml_dtypes.bfloat16
SAXPY = """
kernel k(a: f32, x: in f32[], y: inout f32[]) workgroup(256) {
    y[global_id.x] = fma(a, x[global_id.x], y[global_id.x]);
}
"""


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(spec, "LEAST_THREADS", 1)


def numbers(count, dtype=np.float32, skip=0, seed=0):
    """They start `skip` elements past an aligned address."""
    array = aligned_bytes((count + skip) * np.dtype(dtype).itemsize).view(dtype)[skip:]
    array[:] = np.random.default_rng(seed).integers(-99, 100, count).astype(dtype)
    return array


def shapes(launched):
    """The lanes and vectors of each wide variant that has run."""
    return {widening[:2] for _, _, widening in launched._backend._variants if widening}


def run_beside_the_reference(program, device, make, **options):
    got, expected = make(), make()
    (wide,), (narrow,) = (vy.compile(program, device=each).values() for each in (device, "reference"))
    with verifying():
        wide(*got, **options)
    narrow(*expected, **options)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    return shapes(wide)


def test_only_a_large_launch_is_widened(ptx_device):
    module = build(SAXPY, ptx_device)
    for count, widened in ((2**20 - 256, set()), (2**20 - 253, {(4, 1)})):
        x, y = numbers(count), numbers(count, seed=1)
        expected = 3 * x + y
        module["k"](3.0, x, y)
        assert np.array_equal(y, expected)
        assert shapes(module["k"]) == widened
    assert module.ptx == vy.program_to_ptx_for_sm(vy.parse(SAXPY), sm=module._backend.device.target.name)
    assert ".v4." not in module.ptx


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(("skip", "shape"), [(0, (4, 1)), (1, (1, 4))])
def test_any_length_alignment_and_grid(ptx_device, skip, shape):
    saxpy = kernel(SAXPY, ptx_device)
    for of_x, of_y, grid in [
        (2048, 2048, None),
        (2051, 2051, None),
        (1901, 2302, None),
        (2999, 2999, 5),
        (2050, 2049, 10),
    ]:
        x, whole = numbers(of_x), numbers(of_y + 8, skip=skip, seed=1)
        expected, end = whole.copy(), min(of_x, of_y, 256 * (grid or 99))
        expected[:end] += 3 * x[:end]
        saxpy(3.0, x, whole[:of_y], grid=grid)
        assert whole.tolist() == expected.tolist()
    assert shapes(saxpy) == {shape}


@pytest.mark.usefixtures("any_size")
def test_ids_too_large_for_an_i32(monkeypatch):
    monkeypatch.setattr(spec, "MOST_SMALL_THREADS", 0)

    def make():
        return 3.0, numbers(1030), numbers(1030, seed=1)

    assert run_beside_the_reference(vy.parse(SAXPY), "sim", make) == {(4, 1)}
    wrapping = vy.parse(SAXPY.replace("global_id.x", "i32(global_id.x)"))
    assert run_beside_the_reference(wrapping, "sim", make, grid=5) == set()


@vy.function
def silu(v: vy.f32) -> vy.f32:
    return v / (1 + vy.exp(-v))


@vy.kernel(workgroup=128)
def swiglu(x: vy.In[vy.bf16], y: vy.InOut[vy.bf16], n: vy.i32):
    i = vy.i32(vy.workgroup_id.x) * 128 + vy.i32(vy.local_id.x)
    if i < n:
        y[i] = vy.bf16(silu(vy.f32(x[i]) / 16) * vy.f32(y[i]))


@vy.kernel(workgroup=128)
def branches(x: vy.In[vy.bf16], y: vy.InOut[vy.bf16], n: int):
    i = vy.global_id.x
    if i >= n or x[i] == 0:
        return
    if x[i] > 50:
        y[i] = x[i] * x[i] + y[i]
        y[i] -= x[0]
    elif i < n // 2:
        y[i] = vy.bf16(vy.local_id.x + vy.workgroup_id.x * vy.num_workgroups.x)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(("python", "shape"), [(swiglu, (8, 1)), (branches, (8, 1))])
@pytest.mark.parametrize("n", [1301, -5])
def test_python_kernels(ptx_device, python, shape, n):
    def make():
        return numbers(1400, BF16), numbers(1400, BF16, seed=1), n

    assert run_beside_the_reference(python.program, ptx_device, make, grid=11) == {shape}


BODIES = {
    "y[i] = x[i] * random.uniform(f32, 7, 0, i);": (4, 4),
    "y[i] = x[i] * random.uniform(f32x4, 7, 0, i / 4)[i % 4] + f32(i >> 1);": (4, 4),
    "y[i] = x[i] + few[i % 3] + load_or(few, 9, 2.0);": (4, 4),
    "var v = x[i]; for k in 0..3 { if v > 50.0 { break; } v += x[i]; } y[i] = v;": (4, 4),
    "var a: f32[2]; a[i % 2] += x[i]; y[i] = a[0] - a[1];": (4, 4),
    "if i > 700 { return; } if 600 >= i { y[i] = 1.0; } else { y[i] = x[i]; }": (4, 4),
    "y[i] = x[i - 1] + x[i + 1];": (1, 4),
    "y[i] = few[i];": None,
    "y[1023 - i] = x[i];": None,
    "y[u8(i)] = 1.0;": None,
    "y[i] = subgroup_max(x[i]);": None,
    "y[i] = f32(lane_id);": None,
    "atomic_add(y, i, x[i]);": None,
    "while y[i] < x[i] { y[i] += 9.0; }": None,
    "shared s: f32[64]; s[local_id.x] = x[i]; y[i] = s[local_id.x];": None,
}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("body", BODIES)
def test_what_is_widened(body):
    program = vy.parse(f"""
        import std.random as random;
        kernel k(x: in f32[], few: in f32[], y: inout f32[]) workgroup(64) {{ let i = global_id.x; {body} }}
    """)

    def make():
        return numbers(1100), numbers(3, seed=2), numbers(1090, seed=1)

    assert run_beside_the_reference(program, "sim", make, grid=17) == {BODIES[body]} - {None}


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("source", "target", "lanes"),
    [("u8", "bool", 16), ("bool", "f16", 8), ("f32", "f16", 4), ("i16", "f64", 2)],
)
def test_the_widest_element_sets_the_lanes(source, target, lanes):
    text = f"""kernel k(x: in {source}[], y: out {target}[]) workgroup(512) {{
        y[global_id.x] = {target}(x[global_id.x]);
    }}"""
    x, y = (numbers(2005, VALUE_TYPES[name].dtype, seed=len(name)) for name in (source, target))
    (cast := kernel(text, "sim"))(x, y)
    assert y.tolist() == x.astype(y.dtype).tolist()
    assert shapes(cast) == {(lanes, 1)}


@pytest.mark.usefixtures("any_size")
def test_nd_arrays(ptx_device):
    add = kernel(
        """kernel k(x: in f32[rows, cols], bias: in f32[cols], y: inout f32[rows, cols]) workgroup(64, 4) {
            y[global_id.y, global_id.x] += x[global_id.y, global_id.x] + bias[global_id.x];
        }""",
        ptx_device,
    )
    for view in (np.s_[:, :301], np.s_[:, 1:302], np.s_[::-1, :602:2], np.s_[:, :]):
        x, y = numbers(6 * 604).reshape(6, -1), numbers(6 * 604, seed=1).reshape(6, -1)
        bias, expected = numbers(x[view].shape[1], seed=2), y.copy()
        expected[view] += x[view] + bias
        add(x[view], bias, y[view])
        assert y.tolist() == expected.tolist()
    assert shapes(add) == {(4, 1), (1, 4)}


@pytest.mark.usefixtures("any_size")
def test_faults_name_the_thread_as_written():
    with pytest.raises(KernelFault) as trapped:
        kernel(SAXPY, "sim", bounds="trap")(1.0, numbers(2047), numbers(2048))
    assert trapped.value.thread == (2047, 0, 0)
    with pytest.raises(KernelFault) as crashed:
        kernel(SAXPY, "sim", bounds="unchecked")(1.0, numbers(2047), numbers(2048))
    assert crashed.value.thread == (2047, 0, 0)


@pytest.mark.usefixtures("any_size")
def test_the_fast_path_widens_as_the_general_path_does(gpu, library):
    x, y = library.make(gpu, numbers(4096)), library.make(gpu, numbers(4096))
    changes = [{"x": x[1:]}, {"x": x[:9]}, {"y": y[:2049]}, {"grid": 3}, {"grid": 5}, {"grid": (16, 2)}]
    assert_paths_agree(gpu, lambda: kernel(SAXPY, "cuda"), {"a": 2.0, "x": x, "y": y}, changes)
    saxpy = kernel(SAXPY, "cuda")
    gpu.launches.clear()
    for _ in range(4):
        saxpy(1.0, x, y, grid=13)
    assert [launch[0] for launch in gpu.launches] == [(4, 1, 1)] * 4
    assert y.read() == (numbers(4096) * np.where(np.arange(4096) < 13 * 256, 5, 1)).tolist()


@pytest.mark.usefixtures("any_size")
def test_the_first_wide_launch_may_be_captured(gpu, library):
    saxpy, stream = kernel(SAXPY, "cuda"), gpu.new_stream()
    x, y = (vy.DeviceArray(numbers(1024), "cuda") for _ in range(2))
    with gpu.capture(stream) as replay:
        saxpy(1.0, x, y, stream=stream)
    replay()
    gpu.drain()
    assert np.asarray(y).tolist() == (2 * numbers(1024)).tolist()
    assert shapes(saxpy) == {(4, 1)}
