"""Imports, generic functions and `const if` through `Builder`."""

from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy

SCALE = Path(__file__).parents[1] / "imported" / "scale.vyre"


def run(b, y, device="reference", **constants):
    program = b.build()
    assert vy.parse(str(program)) == program
    vy.compile(program, vy.DispatchConfig(constants=constants), device)["k"](y, grid=1)
    return y.tolist()


def test_an_imported_file_has_attributes(device):
    b = vy.Builder()
    times = b.const("TIMES", 4)
    with b.function("negated", {"v": "f32"}, returns="f32") as (v,):
        b.return_(-v)
    plain = b.import_(SCALE)
    other = b.import_(SCALE, "other", T=b.f32, FACTOR=times + 1, finish=b.negated)
    field = b.import_("std.goldilocks")
    with b.kernel("k", {"y": f"out {other.T}[]"}, workgroup=1) as (y,):
        y[0] = other.scale(other.T(3))
        y[1] = b.f32(plain.scale(plain.STEPS[1]) + plain.FACTOR)
        low, _, _ = field.gl3_add(1, 2, 3, field.GL_P - 1, 0, 0)
        y[2] = b.f32(low + other.T.BITS - 23)
    assert run(b, np.zeros(3, np.float32), device) == [-15, 6, 9]


def test_an_included_program_brings_its_imports():
    b = vy.Builder()
    text = 'import "scale.vyre"; import "scale.vyre" as s with (FACTOR = 3); fn f() -> T { return scale(1); }'
    for _ in range(2):
        b.include(vy.parse(text, SCALE.with_name("other.vyre")))
    with b.kernel("k", {"y": "out T[]"}, workgroup=1) as (y,):
        y[0] = b.f() + 10 * b.s.scale(1) + 100 * b.scale(b.FACTOR)
    y = np.zeros(1, np.uint32)
    vy.compile(b.build(), device="reference")["k"](y, grid=1)
    assert y[0] == 432


@pytest.mark.parametrize(("type", "expected"), [("f32", [7.5, 24, 2, 32]), ("i16", [6, 24, 2, 16])])
def test_generic_functions(type, expected, device):
    b = vy.Builder()
    element = b.alias("E", "f32")
    with b.function("total", {"v": "vec(T, N)"}, returns="T", infer=("T", "N")) as (v,):
        total = b.var("sum", type=b.T)
        with b.for_("k", 0, b.N, unroll=True) as k:
            total += v[k]
        with b.const_if(b.T.is_(b.f32)):
            b.return_(total + 1.5)
        with b.elif_(b.T.IS_INTEGER):
            b.return_(total & 0xFF)
        with b.else_():
            b.trap("never")
    with b.function("product", {"a": "T", "c": "T"}, returns="T", infer="T") as (a, c):
        b.return_(a * c)
    parameters = {"N": "const", "R": "type", "op": "fn", "HOW": "const"}
    with b.function("fold", parameters, returns="R") as (count, result, op, how):
        with b.const_if(b.or_(count == 2, how.is_("stop"))):
            b.return_(result(count))
        with b.else_():
            b.return_(op(result(count), b.fold(count - 1, result, op, how)))
    with b.kernel("k", {"y": "inout E[]"}, workgroup=1) as (y,):
        y[0] = b.total(b.load(y, 0, 4))
        y[1] = b.fold(4, element, b.product, "go")
        y[2] = b.fold(4, element, b.min, "go")
        y[3] = b.fold(element.BITS, element, b.min, "stop")
    assert run(b, np.arange(4).astype(getattr(vy, type).dtype), device, E=type) == expected


def test_wrong_use_names_its_line():
    b = vy.Builder()
    with pytest.raises(vy.ParseError, match=r"test_builder_generics\.py:\d+:\d+: there is no `std.none`"):
        b.import_("std.none")
    with pytest.raises(vy.ValidationError, match="did you mean `scale`"):
        b.import_(SCALE).scael  # noqa: B018
    with b.kernel("k", workgroup=1), pytest.raises(vy.ValidationError, match="inside a kernel"):
        b.import_(SCALE)


@pytest.mark.parametrize("name", ["struct", "const_if", "import_", "f32x3", "sigmoid"])
def test_a_programs_own_names_hide_those_newer_than_the_first_release(name):
    b = vy.Builder()
    with b.function(name, {"a": "inout u32[]"}, returns="u32") as (a,):
        a[1] += 1
        b.return_(a[1])
    with b.kernel("k", {"y": "inout u32[]"}, workgroup=1) as (y,):
        once = getattr(b, name)(y)
        y[0] = once + once
    assert run(b, np.zeros(2, np.uint32)) == [2, 1]
    b = vy.Builder()
    assert b.const(name, 3) is getattr(b, name)


@pytest.mark.parametrize(("mode", "expected"), [("max", 1), ('"max"', 1), ("OTHER", 2), ("sum", 0)])
def test_a_text_is_overridden_with_or_without_quotes(mode, expected):
    b = vy.Builder()
    b.include(vy.parse('const MODE = "sum"; const OTHER = "min";'))
    with b.kernel("k", {"y": "out u32[]"}, workgroup=1) as (y,):
        y[0] = b.u32(b.MODE.is_("max")) + 2 * b.u32(b.MODE.is_("min"))
    assert run(b, np.zeros(1, np.uint32), MODE=mode) == [expected]


def test_a_type_is_overridden_by_a_dtype():
    import ml_dtypes

    torch = pytest.importorskip("torch")
    given = [np.float16, np.dtype("u1"), np.dtype(bool), ml_dtypes.bfloat16, torch.int64, torch.bfloat16]
    names = [vy.DispatchConfig(constants={"T": dtype}).constants["T"] for dtype in given]
    assert names == ["f16", "u8", "bool", "bf16", "i64", "bf16"]
    for dtype in (np.dtype(">f4"), np.complex64, float):
        with pytest.raises(vy.ValidationError, match="cannot be set"):
            vy.DispatchConfig(constants={"T": dtype})
