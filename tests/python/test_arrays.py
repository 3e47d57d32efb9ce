"""N-d arrays in Python's syntax, and the examples that show them."""

import inspect
import runpy
import textwrap
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from python.test_translation import kernel_from

import vyre_py as vy

ROOT = Path(__file__).parents[2]
PRELUDE = """\
import numpy as np, vyre_py as vy
@vy.function
def last(row): return row[-1]
@vy.function
def typed_last(row: vy.In[vy.i64]) -> int: return row[len(row) - 1]
@vy.function
def width(a): return a.shape[-1]
@vy.function
def apply(f, a, r): return f(a[r])
@vy.function
def put(row, c, v): row[c] = v
@vy.function
def by_default(a, f=width): return f(a)
MEASURES, PLACE, WIDE = {"width": width}, (1, 2), True
@vy.kernel(workgroup=4)
def k(x: vy.In, y: vy.Out):
    i = vy.global_id.x
"""
CUBE = np.arange(4 * 6 * 10).reshape(4, 6, 10) ** 2
MATRIX = CUBE[:, ::-2, 3].T  # 3 x 4

# NumPy itself runs each of these for the expected values.
SAME_AS_NUMPY = [
    ("y[i] = x[2, i] + x[1][i]", MATRIX),
    ("y[i] = x[-1, -i - 1] + x[-3][~i] + x[int(i) // 2 - 2, -2]", MATRIX),
    ("a, b, c = x.shape\ny[i] = 10000 * a + 100 * b + c - 100000 * i", CUBE),
    ("y[i] = x.ndim * x.size + len(x.shape) + len(x[0]) * x[1].shape[0] + x[1].size * x.shape[-1]", CUBE),
    ("y[i] = (x.shape[0] - 5 - i) % 7", MATRIX),
    ("plane = x[i]\nrow = plane[-2]\ny[i] = row[i] + row.shape[0] + len(plane)", CUBE.T),
    ("r = 0\nrow = x[r, :]\nr += 1\ny[i] = row[i] + x[r, i]", MATRIX),
    ("s = y.dtype(0)\nfor row in x:\n    for v in row:\n        s += v\ny[i] = s", MATRIX),
    ("y[i] = last(x[1])", MATRIX),
    ("y[i] = typed_last(x[1]) + last(x[0])", MATRIX),
    ("y[i] = width(x)", CUBE),
    ("y[i] = apply(last, x, i)", MATRIX.T),
    ("put(y, i, x[0, i])", np.broadcast_to(np.arange(4), (2, 4))),
    ("y[i] = x[i]", MATRIX[1]),
    # A flat buffer would give each of these a meaning too.
    ("y[i] = len(x[1, ...]) + len(x)", MATRIX.copy()),
    ("measure = width\ny[i] = measure(x)", CUBE),
    ("y[i] = MEASURES['width'](x)", CUBE),
    ("y[i] = (width if WIDE else last)(x)", CUBE),
    ("y[i] = by_default(x)", CUBE),
    ("a = x if WIDE else y\ny[i] = a.shape[0]", CUBE),
    ("if WIDE: a = x\nelse: a = y\ny[i] = a.shape[0]", CUBE),
    ("y[i] = x.real[1, i]", MATRIX),
    ("y[i] = x['b'][2][i] + x.a[1, i]", np.rec.fromarrays([MATRIX.copy(), -MATRIX], names="a,b")),
    ("y[i] = x['v'][i][1]", np.array([([k, -k],) for k in range(4)], [("v", "i8", 2)])),
]


@pytest.mark.parametrize(("body", "x"), SAME_AS_NUMPY, ids=[body for body, _ in SAME_AS_NUMPY])
def test_indices_and_shapes_are_numpys(body, x, tmp_path):
    kernel = kernel_from(tmp_path, PRELUDE + textwrap.indent(body, "    "))
    y, expected = np.zeros((2, 4), np.int64)
    kernel(x, y, grid=1, device="reference")
    for i in range(4):
        names = {**kernel.__wrapped__.__globals__, "x": x, "y": expected, "i": i}
        exec(body.replace("y.dtype(", "int("), names)
    assert y.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i, 0] = x[0, 0]", "`y` has 1 axis.*as many axes"),
        ("y[i] = x[0, 0, 0]", "`x` has 2 axes"),
        ("y[i] = x[x.shape[0]]", "index it on every axis"),
        ("m = vy.private(vy.f32, (2, 2))\nm[0] = 1", "is no element: it has 1 axis more"),
        ("y[i] = x.shape[2]", "no entry 2"),
        ("y[i] = x[0].shape[1]", "no entry 1"),
        ("a, b, c = x.shape", "has 2 axes, not 3"),
        ("x.shape[0] = 1", "cannot assign"),
        ("y[i] = i.shape[0]", "has no shape"),
        ("y[i] = x[:, 0][i]", "slice the argument"),
        ("row = x[0]\nif i > 0: row = x[1]\ny[i] = row[0]", "cannot hold an array or a row"),
        ("x[0, 0] = 1", "cannot be written"),
        ("y[i] = x[0, :]", "found the array `x`"),
        ("y[i, :] = 1", "`y` has fewer axes"),
        ("y[i] = x[PLACE]", "`PLACE` cannot be an index"),
        ("y[i] = x[..., 1]", "one integer for each axis"),
        ("a, b = x.shape[:2]", "take one extent"),
        ("vy.atomic_add(y, (0, 1), 1)", "takes one index.*name the row"),
        ("a = x[0] if i > 0 else x[1]\ny[i] = a[0]", "cannot be chosen at run time"),
        ("if x: y[i] = 1", "x is not None"),
        ("y[i] = x.size(0)", r"write x.shape\[k\]"),
        ("y[i] = np.shape(x)[0]", r"write x.shape\[k\]"),
        ("t = 0.0\nt += x[0, 0]", r"t = x.dtype\(0\)"),
        ("y[i] = np.iinfo(x.dtype).max", "vy.limits"),
        ("y[i] = np.random.rand()", "std.random"),
        ("if x.dtype.is_floating_point: y[i] = 1", "IS_FLOAT"),
    ],
)
def test_wrong_use_gets_its_cause(body, message, tmp_path):
    kernel = kernel_from(tmp_path, PRELUDE + textwrap.indent(body, "    "))
    with pytest.raises(vy.ValidationError, match="(?s)" + message):
        kernel(MATRIX, np.zeros(4, np.int64), grid=1, device="reference")


def test_each_axis_has_its_own_edge_and_the_grid_covers_the_output(device):
    @vy.kernel(workgroup=(4, 2))
    def shifted(x: vy.In[vy.i64], y: vy.Out[vy.i64]):
        r, c = vy.global_id.y, vy.global_id.x
        y[r, c] = x[r, c - 1] + x[r + 1, c]

    x, y = CUBE[1], np.zeros((10, 6), np.int64).T
    shifted(x, y, device=device)
    assert y.tolist() == (np.pad(x, 1)[1:-1, :-2] + np.pad(x, 1)[2:, 1:-1]).tolist()
    assert shifted.program == vy.parse("""
        kernel shifted(x: in i64[_, _], y: out i64[_, _]) workgroup(4, 2) {
            let r = global_id.y;
            let c = global_id.x;
            y[r, c] = x[r, c - 1] + x[r + 1, c];
        }""")


def test_the_rank_is_the_arguments():
    @vy.kernel(workgroup=1)
    def corner(x: vy.In, y: vy.Out):
        if x.ndim == 2:
            y[0] = x[-1, -1]
        else:
            y[0] = x[-1, -1, -1]

    for x in (CUBE, MATRIX, CUBE):
        corner(x, y := np.zeros(1, np.int64), grid=1, device="reference")
        assert y[0] == x.flat[-1]


def test_named_extents_are_checked():
    @vy.kernel(workgroup=4)
    def matvec(
        a: Annotated[vy.In, vy.shape("rows", "cols")],
        x: Annotated[vy.In, vy.shape("cols")],
        y: Annotated[vy.Out, vy.shape("rows", None, "copies")],
        copies: vy.Const = 1,
    ):
        cols, total = len(x), y.dtype(0)
        for c in range(cols):
            total += a[vy.global_id.x, c] * scaled(x[c], y)
        y[vy.global_id.x, 0, 0] = total

    @vy.function
    def scaled(v, array):
        rows = array.shape[2]
        return v * array.dtype(rows)

    y = np.zeros((3, 1, 1), np.int64)
    matvec(MATRIX, MATRIX[0], y, grid=1, device="reference")
    assert y.ravel().tolist() == (MATRIX @ MATRIX[0]).tolist()
    with pytest.raises(vy.LaunchError, match=r"(?s)`cols`"):
        matvec(MATRIX.T, MATRIX[0], y, grid=1, device="reference")
    with pytest.raises(vy.LaunchError, match="`y`"):
        matvec(MATRIX, MATRIX[0], y, 2, grid=1, device="reference")


@pytest.mark.parametrize("where", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["rms_norm", "stencil", "nbody", "rope"])
def test_an_example_matches_numpy(name, where, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](where)
    assert "match NumPy" in capsys.readouterr().out


def test_the_tutorial_shows_the_kernels_that_are_timed():
    example = runpy.run_path(str(ROOT / "examples" / "rms_norm.py"))
    for name in ("rms_norm", "fast_rms_norm"):
        assert inspect.getsource(example[name].__wrapped__) in (ROOT / "docs" / "tutorial.md").read_text()
