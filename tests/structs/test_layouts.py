"""Structs in memory and as arguments, held against NumPy's own layouts."""

import collections
import pickle
import types

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.cli import main
from vyre_py.testing import assert_matches_reference

DEVICES = ["reference", "sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SOURCE = """
struct Inner {packed} {{ small: u8; wide: f64; }}
struct Outer {packed} {{ flag: bool; pos: f32x3; inner: Inner; half: f16; }}

kernel bump(add: Outer, x: inout Outer[rows, cols]) workgroup(4, 2) {{
    var item = x[global_id.y, global_id.x];
    item.pos += add.pos;
    item.inner.wide *= add.inner.wide;
    item.flag ^= add.flag;
    x[global_id.y, global_id.x] = item;
    x[global_id.y, global_id.x].inner.small += add.inner.small;
}}
"""


def outer(align, wide="f8", names=("flag", "pos", "inner", "half")):
    inner = np.dtype([("small", "u1"), ("wide", wide)], align=align)
    formats = ["?", ("f4", 3), inner, "f2", "u1"][: len(names)]
    return np.dtype(list(zip(names, formats, strict=True)), align=align)


def bump(align, device="reference"):
    return vy.compile(vy.parse(SOURCE.format(packed="" if align else "packed")), device=device)["bump"]


ADD = (True, (1, 2, 3), (5, 2.0), 0.0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("align", [False, True])
def test_a_strided_view_changes_as_in_numpy_and_keeps_its_padding(align, device):
    dtype = outer(align)
    memory = np.full(30 * dtype.itemsize, 0xAB, np.uint8)
    whole = memory.view(dtype).reshape(5, 6)
    whole["flag"], whole["half"] = np.arange(6) % 2, 1.5
    whole["pos"], whole["inner"]["wide"] = np.arange(90).reshape(5, 6, 3), np.arange(6) / 3
    expected = memory.copy()
    view = expected.view(dtype).reshape(5, 6)[::-2, 1:].T
    view["pos"] += np.float32([1, 2, 3])
    view["inner"]["wide"] *= 2
    view["inner"]["small"] += 5
    view["flag"] ^= True
    bump(align, device)(ADD, whole[::-2, 1:].T)
    assert memory.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (outer(False), "field `pos` is at byte 4, but the array's is at byte 1"),
        (outer(True, wide="i8"), "field `inner.wide` is f64, but the array's is int64"),
        (outer(True, wide=">f8"), "field `inner.wide` is f64|byte order"),
        (outer(True, names=("flag", "at", "inner", "half")), "has no field `pos`, only flag, at, inner"),
        (outer(True, names=("flag", "pos", "inner", "half", "more")), "has a field `more` that Outer lacks"),
        (np.float32, "was given an array of float32"),
    ],
)
def test_a_mismatch_names_the_field_and_its_fix_works(dtype, message):
    kernel = bump(True)
    with pytest.raises(vy.LaunchError, match=message) as caught:
        kernel(ADD, np.zeros((1, 1), dtype))
    if spelt := caught.value.fix.partition("pass an array of ")[2]:
        assert eval(spelt.partition(";")[0]) == outer(True)


def test_trailing_padding_must_agree():
    source = "struct P { a: f64; b: u8; } kernel k(x: in P[]) workgroup(1) { }"
    with pytest.raises(vy.LaunchError, match="16 bytes, but 9 in the array: the padding after `b`"):
        vy.compile(vy.parse(source), device="reference")["k"](
            np.zeros(1, "f8,u1").view([("a", "f8"), ("b", "u1")]), grid=1
        )


def test_every_way_to_give_a_struct():
    kernel, names = bump(True), outer(True).names
    named = dict(zip(names, ADD, strict=True))
    reordered = collections.namedtuple("Reordered", names[::-1])(**named)
    for given in (ADD, named, reordered, types.SimpleNamespace(**named), np.array(ADD, outer(False))[()]):
        x = np.zeros((1, 1), outer(True))
        kernel(given, x)
        assert (x["pos"].tolist(), x["inner"]["small"].item()) == ([[[1, 2, 3]]], 5)
    for given, message in [
        (1.0, "is the struct Outer, and was given a value of type float"),
        (ADD[:3], "tuple with 3 items"),
        ({**named, "more": 1}, "has no field `more`"),
        ({"flag": True}, "nothing for its field `pos`"),
        ({**named, "pos": (1, 2)}, "`add.pos` of bump is f32x3"),
        ({**named, "inner": (256, 0.0)}, "`add.inner.small` of bump is 256, which does not fit u8"),
    ]:
        with pytest.raises(vy.LaunchError, match=message):
            kernel(given, x)


def test_ptx_carries_the_layout_and_only_structs_need_the_new_version():
    program = vy.parse(
        SOURCE.format(packed="packed").replace("[rows, cols]", "[]").replace("global_id.y, ", "")
    )
    assert pickle.loads(pickle.dumps(program)) == vy.parse(str(program)) == program
    ptx = vy.program_to_ptx(program)
    assert ptx.startswith("// vyre-signature 2 ")
    with pytest.raises(vy.LaunchError, match="field `pos` is at byte 1"):
        vy.load_ptx(ptx, "sim")["bump"](ADD, np.zeros(1, outer(True)), grid=1)
    with pytest.raises(vy.ParseError, match="damaged"):
        vy.load_ptx(ptx.replace('"f32x3",1', '"f32x3",2'), "sim")
    inside = "struct P { a: u8; } kernel k(y: out u8[]) workgroup(1) { y[0] = P(1).a; }"
    assert vy.program_to_ptx(vy.parse(inside)).startswith("// vyre-signature 1 ")


def test_neighbouring_fields_move_together():
    source = "struct P { pos: f32x3; id: u32; } kernel k(x: in P[], y: out P[]) workgroup(32) {{ }}"
    ptx = vy.program_to_ptx(vy.parse(source.replace("{ }}", "y[global_id.x] = x[global_id.x]; }")))
    assert (ptx.count("ld.global"), ptx.count("st.global")) == (1, 1)


@pytest.mark.parametrize(
    ("other", "racing"),
    [("x[1].mass", None), ("x[1].pos[0]", None), ("x[1].pos[2]", r"x\[1\].pos\[2\]"), ("f(x[1])", "pos")],
)
@pytest.mark.parametrize("where", ["buffer", "shared"])
def test_races_are_by_field(where, other, racing):
    declared = "shared x: P[2]; x[local_id.x] = P(0, 0); barrier();" if where == "shared" else ""
    source = f"""
        struct P {{ pos: f32x3; mass: f32; }}
        fn f(p: P) -> f32 {{ return p.mass; }}
        kernel k({"given" if declared else "x"}: inout P[], y: out f32[]) workgroup(2) {{
            {declared}
            if local_id.x == 0 {{ x[1].pos[2] = 1; }} else {{ y[0] = {other}; }}
        }}"""
    kernel = vy.compile(vy.parse(source), device="reference")["k"]
    arguments = np.zeros(2, [("pos", "f4", 3), ("mass", "f4")]), np.ones(1, np.float32)
    if racing:
        with pytest.raises(vy.KernelFault, match=f"race on `.*{racing}"):
            kernel(*arguments, grid=1)
    else:
        kernel(*arguments, grid=1)
        assert arguments[1][0] == 0


def test_the_tools_make_up_structs():
    assert_matches_reference(vy.parse(SOURCE.format(packed="packed")))


def test_builder():
    b = vy.Builder()
    particle = b.struct("Particle", {"pos": "f32x3", "mass": "f32"})
    with b.kernel("k", {"x": "inout Particle[]", "y": "out Particle[]"}, workgroup=2) as (x, y):
        i = b.let("i", b.local_id.x)
        before = x[i]
        p = b.var("p", particle(x[i].pos * 2.0, 1.0))
        p.pos[1] += x[i].mass
        x[i].pos[0] = p["mass"]
        x[i].mass += 1.0
        b.atomic_add(x.mass, i, 10.0)
        b.atomic_add(x[i].pos, 2, 20.0)
        y[i].pos = p.pos
        y[i].mass = before.mass
        with pytest.raises(vy.ValidationError, match="cannot be changed"):
            before.mass = 0.0
        assert not hasattr(before, "ndim")
    program = b.build()
    assert "x[i].mass += 1.0;" in str(program) and vy.parse(str(program)) == program
    x = np.array([((1, 2, 3), 4), ((5, 6, 7), 8)], [("pos", "f4", 3), ("mass", "f4")])
    y = np.zeros_like(x)
    vy.compile(program, device="reference")["k"](x, y, grid=1)
    assert x.view("f4").tolist() == [1, 2, 23, 15, 1, 6, 27, 19]
    assert y.view("f4").tolist() == [2, 8, 6, 4, 10, 20, 14, 8]


def test_builder_keeps_a_field_as_the_place_of_an_atomic():
    b = vy.Builder()
    b.struct("Cell", {"force": "f32x3"})
    with b.kernel("k", {"x": "inout Cell[]", "y": "out f32[]"}, workgroup=1) as (x, y):
        force = x[0].force
        first = b.atomic_add(force, 1, 2.0)
        second = b.atomic_add(force, 1, 4.0)
        y[0] = second - first
    x, y = np.array([((1, 1, 1),)], [("force", "f4", 3)]), np.zeros(1, "f4")
    vy.compile(b.build(), device="reference")["k"](x, y, grid=1)
    assert (x.view("f4").tolist(), y[0]) == ([1, 7, 1], 2)


@pytest.mark.parametrize("field", ["mass", "pos"])
def test_builder_refuses_an_element_that_was_assigned_through(field):
    b = vy.Builder()
    b.struct("Particle", {"pos": "f32x3", "mass": "f32"})
    with b.kernel("k", {"x": "inout Particle[]"}, workgroup=1) as (x,):
        p = x[0]
        if field == "mass":
            p.mass = 2.0
        else:
            p.pos[1] += 2.0
        with pytest.raises(vy.ValidationError, match="changed the place"):
            x[1] = p


SCALE = """
struct Line { slope: f32; flag: bool; offset: f64; }
kernel scale(line: Line, y: inout f32[]) workgroup(256) {
    y[global_id.x] = y[global_id.x] * line.slope + f32(line.offset);
}
"""


def test_the_driver_is_passed_each_scalar(gpu):
    """The stand-in runs what the real assembler accepted, and the second launch finds a variant loaded."""
    y = vy.DeviceArray(np.ones(1 << 16, np.float32), "cuda")
    with vy.compile(vy.parse(SCALE), device="cuda") as module:
        module["scale"]((2, True, 1), y)
        module["scale"]({"slope": 3, "flag": False, "offset": 0.5}, y)
        module["scale"].bind((1, True, 1), y)()
        assert (y.numpy() == 10.5).all()
    y.close()


def test_the_command_line_takes_a_struct_from_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scale.vyre").write_text(SCALE)
    np.save("y.npy", np.float32([1, 2]))
    np.save(
        "line.npy", np.array((2, True, 1), np.dtype([("slope", "f4"), ("flag", "?"), ("offset", "f8")], True))
    )
    assert main(["run", "scale.vyre", "--in", "line.npy", "--inout", "y.npy", "--device", "sim"]) == 0
    assert np.load("y.npy").tolist() == [3, 5]
    assert main(["report", "scale.vyre", "--json"]) == 0
    assert '"line": "(' in capsys.readouterr().out
