"""Habits from CUDA, Numba, Triton, Rust and Python get an error that gives vyre's way."""

from collections.abc import Iterable

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.cli import main
from vyre_py.ir import foreign_names
from vyre_py.pyfront.builtins import NAMES
from vyre_py.testing import assert_matches_reference

KERNEL = "kernel k(n: u32, x: in f32[], y: out f32[]) workgroup(32) {{\n{}\n}}"


def fix_for(action):
    with pytest.raises(vy.VyreError) as caught:
        action()
    return caught.value.fix


@pytest.mark.parametrize(
    ("statement", "fix"),
    [
        ("int i = 0;", "`let x: f32 = 1.0;`"),
        ("__shared__ float t[64];", "`shared tile: f32[64];`"),
        ("shared f32 t[64];", "`shared tile: f32[64];`"),
        ("atomic_add(y, 0, 1.0);", "declare it `inout`"),
        ("if (n > 0) y[0] = 1.0;", "between `{` and `}`"),
        ("if (n > 0) and (n < 9) { }", "`&&`"),
        ("if n > 0 { };", "remove this `;`"),
        ("do { } while (true);", "`while true { }`"),
        ("switch (n) { }", "`else if`"),
        ("var match = 0; match = 1 +;", "write a value here"),
        ("for i in 0..=n { }", "`a..b + 1`"),
        ("y[0] = if n > 0 { 1.0 } else { 2.0 };", "select("),
        ("y[0] = (float)n;", "f32(x)"),
        ("y[0] = math.exp(x[0]);", "there are no methods"),
        ("atomicAdd(&y[0], 1.0);", "atomic_add(b, i, 1)"),
        ("shared t: [f32; 8];", "f32[64]"),
        ("let v = x[0:4];", "load(b, i, 4)"),
        ("let a, b = 1, 2;", "one name at a time"),
        ("y[0] = x[0][1];", "`x: in f32[rows, cols]`, or write x[row * columns + column]"),
        ("y[0] = load(x, 0, 4);", "store(b, i, v)"),
        ("var sum = 0; sum += x[0];", "drops the fraction"),
        ("y[0] = -INFINITY;", "f32.INF"),
        ("y[0] = __shfl_down_sync(0xffffffff, x[0], 1);", "`shuffle_down`"),
        ("y[0] = block_sum(x[0]);", "`workgroup_add`"),
        ("let a: uint32_t = 1;", "`u32`"),
        ("let a: float32 = 1.0;", "`f32`"),
    ],
)
def test_in_a_kernel(statement, fix):
    assert fix in fix_for(lambda: vy.program_to_ptx(vy.parse(KERNEL.format(statement))))


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("__global__ void k(float *x) { }", "vy.load_cuda"),
        ("import numpy as np", "looks like Python"),
        ("saxpy.vyre", "vy.load"),
        ("N = 4", "`const N = 4;`"),
        ("kernel k(float* x) workgroup(1) { }", "`x: in f32[]`"),
        ("kernel k(n: u32, x: *f32) workgroup(1) { }", "`x: in f32[]`"),
        ("kernel k(in: in f32[]) workgroup(1) { }", "reserved word"),
    ],
)
def test_at_the_top_of_a_file(text, fix):
    assert fix in fix_for(lambda: vy.parse(text))


def test_every_suggested_name_exists():
    assert set(foreign_names._SPELLINGS) <= set(NAMES)


@vy.kernel(workgroup=8, subgroup_size=8, config=vy.DispatchConfig(bounds="trap"))
def spread(y: vy.InOut[vy.f32]):
    y[vy.global_id.x] = vy.subgroup_add(y[vy.global_id.x])


@vy.kernel(workgroup=32)
def synchronises(y: vy.Out[vy.f32]):
    vy.syncthreads()


@vy.kernel(workgroup=32)
def allocates(y: vy.Out[vy.f32]):
    y[0] = np.zeros(4)[0]


@vy.kernel(workgroup=32)
def casts(y: vy.InOut[vy.f32]):
    y[0] = y[0].astype(vy.f32)


def test_in_a_python_kernel():
    assert "`barrier`" in fix_for(lambda: synchronises.program)
    assert "vy.private(" in fix_for(lambda: allocates.program)
    assert "vy.f32(x)" in fix_for(lambda: casts.program)
    assert "vy.In[vy.f32]" in fix_for(lambda: vy.f32[:])
    with pytest.raises(AttributeError, match="vyre calls it `f32`"):
        _ = vy.float32
    with pytest.raises(AttributeError, match="vyre calls it `kernel`"):
        _ = vy.jit


def test_another_librarys_function_in_a_python_kernel():
    torch = pytest.importorskip("torch")

    @vy.kernel(workgroup=1)
    def positive(y: vy.InOut[vy.f32]):
        y[0] = torch.where(y[0] > 0, y[0], 0)

    assert fix_for(lambda: positive.program) == "use vy.select"


def test_in_a_launch():
    kernel, y = spread.module("sim")["spread"], np.ones(8, np.float32)
    for launched in (kernel, spread):
        assert "grid=4" in fix_for(lambda k=launched: k[1, 8](y))
        assert not isinstance(launched, Iterable)
    assert "rounds up" in fix_for(lambda: kernel(y, grid=len(y) / 8))
    assert "vy.compile(program, device=" in fix_for(lambda: kernel(y, device="reference"))
    assert ".program" in fix_for(lambda: vy.compile(spread))
    assert "vy.parse" in fix_for(lambda: vy.compile(KERNEL.format("")))


def test_a_python_kernel_is_checked_with_its_own_options():
    assert_matches_reference(spread, np.ones(8, np.float32), devices="sim")
    with pytest.raises(vy.KernelFault) as caught:
        assert_matches_reference(spread, np.ones(7, np.float32), devices="sim")
    assert caught.value.kind == "bounds"


@pytest.mark.parametrize(
    ("words", "fix"),
    [("compile k.vyre -arch=sm_90", "`--sm`"), ("run k.vyre 40 x.npy", "--u64 40 --in x.npy")],
)
def test_on_the_command_line(words, fix, capsys):
    assert main(words.split()) == 64
    assert fix in capsys.readouterr().err
