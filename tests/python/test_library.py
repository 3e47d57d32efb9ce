"""Python kernels call what `.vyre` files hold."""

from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy

TESTS = Path(__file__).parents[1]
scale = vy.library(TESTS / "imported" / "scale.vyre")
wide = vy.library(TESTS / "imported" / "scale.vyre", T=vy.f32, FACTOR=5, finish=vy.sqrt)
generics = vy.library(TESTS / "filetests" / "generics.vyre")
field = vy.library("std.goldilocks")
gl_mul = field.gl_mul


def launched(kernel, y, device="reference"):
    assert vy.parse(str(kernel.program)) == kernel.program
    vy.compile(kernel.program, device=device)[kernel.program.kernel_names[0]](y, grid=1)
    return y.tolist()


def test_functions_constants_and_types(device):
    @vy.kernel(workgroup=1)
    def k(y: vy.InOut[wide.T]):
        goldilocks = 3  # the name that the import would have
        y[0] = wide.scale(y[0]) + vy.f32(scale.scale(goldilocks))
        y[1] = wide.T(scale.STEPS[vy.local_id.x + 1] + scale.FACTOR)
        low, _, high = field.gl3_add(1, 2, 3, field.GL_P - 1, 0, goldilocks)
        y[2] = vy.f32(gl_mul(b=high, a=low + 7))
        for i in range(2, 0, -1):
            y[3] += vy.f32(gl_mul(i, i))

    assert launched(k, np.float32([20, 0, 0, 0]), device) == [16, 4, 42, 5]


@vy.function
def difference(a: vy.u32, b: vy.u32) -> vy.u32:
    return a - b


def test_generic_functions(device):
    @vy.kernel(workgroup=1)
    def k(y: vy.InOut[vy.u32]):
        x = vy.private(vy.u8, (2, 3))
        generics.number(x)
        y[0] = generics.fold(x[1], 3, vy.u32, generics.times)
        y[1] = generics.fold(x[1], N=2, Sum=vy.u32, op=vy.max)
        y[2] = generics.fold(y, 2, vy.u32, difference)
        y[3] = generics.reduce(y[0], 2, "sum") + generics.total(vy.load_vector(y, 0, 2))
        y[4] = vy.u32(generics.larger(vy.local_id.x - 1, len(y)))

    assert launched(k, np.zeros(5, np.uint32), device) == [60, 4, 56, 126, 5]


@vy.function
def digits(a, b):
    return 10 * a + b


def test_a_generic_function_takes_its_types_from_the_file(device):
    @vy.function
    def joined(x, wide):
        return generics.fold(x, 3, wide, digits)

    @vy.kernel(workgroup=1)
    def k(y: vy.InOut[vy.u8]):
        y[3] = joined(y, vy.u8) // 2
        y[4] = vy.u8(joined(y, vy.f32) / 2)
        y[5] = vy.u8(generics.forwarded(y, digits))

    assert launched(k, np.uint8([3, 4, 6, 0, 0, 0]), device)[3:] == [346 % 256 // 2, 346 // 2, 34]


def test_the_files_parameters_tell_an_n_d_array(tmp_path):
    (tmp_path / "a.vyre").write_text("fn corner[T](a: in T[m, n]) -> T { return a[m - 1, n - 2]; }")
    library = vy.library(tmp_path / "a.vyre")

    @vy.kernel(workgroup=1)
    def k(x: vy.In, y: vy.Out):
        y[0] = library.corner(x)

    k(x := np.arange(6).reshape(2, 3).T, y := np.zeros(1, int), grid=1, device="reference")
    assert y[0] == x[-1, -2]


def test_an_array_of_records_is_one_of_the_files_structs(tmp_path):
    (tmp_path / "a.vyre").write_text("""
        struct Place { x: f32; y: f32; }
        struct Body { at: Place; mass: f32; }
        fn moment(bodies: in Body[]) -> f32 { return bodies[0].mass * bodies[1].at.y; }""")
    library = vy.library(tmp_path / "a.vyre")

    @vy.kernel(workgroup=1)
    def k(bodies: vy.In, y: vy.Out):
        y[0] = library.moment(bodies[1])

    bodies = (
        np.arange(12, dtype="f4").view([("at", [("x", "f4"), ("y", "f4")]), ("mass", "f4")]).reshape(2, 2)
    )
    k(bodies, y := np.zeros(1, "f4"), grid=1, device="reference")
    assert y[0] == bodies[1, 0]["mass"] * bodies[1, 1]["at"]["y"]
    assert vy.parse(str(program := k.specialize(bodies, y).program)) == program


def test_python_reads_the_constants(tmp_path):
    assert (scale.FACTOR, wide.FACTOR, scale.T, scale.STEPS.tolist()) == (2, 5, vy.u32, [1, 2])
    assert repr(field.GL_P) == repr(np.uint64(2**64 - 2**32 + 1))
    (tmp_path / "a.vyre").write_text("const WARPS = 256 / subgroup_size; const PAIR = u8x2(1, 2);")
    file = vy.library(tmp_path / "a.vyre")
    assert file.PAIR.tolist() == [1, 2]
    with pytest.raises(vy.ValidationError, match="depends on `subgroup_size`"):
        file.WARPS  # noqa: B018


def test_wrong_use_gets_its_cause():
    with pytest.raises(AttributeError, match="did you mean `scale`"):
        scale.scael  # noqa: B018
    with pytest.raises(vy.ValidationError, match="runs only in a kernel"):
        scale.scale(1)
    with pytest.raises(vy.ValidationError, match=r"test_library\.py.*declares no `FACTRO`"):
        vy.library(TESTS / "imported" / "scale.vyre", FACTRO=1)
    with pytest.raises(vy.ValidationError, match="the factor is positive"):
        vy.library(TESTS / "imported" / "scale.vyre", FACTOR=0)

    @vy.function
    def generic(a):
        return a

    @vy.kernel(workgroup=1)
    def few(y: vy.Out[vy.u64]):
        y[0] = gl_mul(1)

    @vy.kernel(workgroup=1)
    def mistyped(y: vy.Out[vy.u64]):
        y[0] = gl_mul(1, vy.f32(2))

    @vy.kernel(workgroup=1)
    def unannotated(y: vy.InOut[vy.u32]):
        y[0] = generics.fold(y, 2, vy.u32, generic)

    causes = {few: r"gl_mul\(a, b\)", mistyped: "must be u64, but is f32", unannotated: "annotate"}
    for kernel, cause in causes.items():
        with pytest.raises(vy.ValidationError, match=cause):
            vy.compile(kernel.program, device="reference")
