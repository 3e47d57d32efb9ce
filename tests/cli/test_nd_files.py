import json
from pathlib import Path

import numpy as np
import pytest

TRANSPOSE = """kernel flip(x: in f32[rows, cols], y: out f32[cols, rows]) workgroup(32) {
    y[global_id.x, global_id.y] = x[global_id.y, global_id.x];
}"""


@pytest.fixture(autouse=True)
def files(vyre):
    Path("flip.vyre").write_text(TRANSPOSE)
    np.save("x.npy", np.float32([[1, 2, 3], [4, 5, 6]]))


def test_an_output_is_given_its_shape(vyre):
    assert vyre("run flip.vyre --in x.npy --out y.npy:3,2 --device sim").status == 0
    assert np.load("y.npy").tolist() == [[1, 4], [2, 5], [3, 6]]
    vyre("run flip.vyre --in x.npy --out y.npy:24 --device sim").fails(1, "--out Y.npy:COLS,ROWS")
    vyre("run flip.vyre --in x.npy --out y.npy:2,3 --device sim").fails(1, "are both `cols`")


@pytest.mark.parametrize("bounds", ["zero", "trap"])
def test_made_up_arrays_agree_on_their_extents(vyre, bounds):
    status, out, _ = vyre(f"check flip.vyre --device sim --bounds {bounds}")
    assert status == 0 and out.startswith("flip: ok") and "x: f32[" in out


def test_the_report_counts_sectors(vyre):
    (line,) = json.loads(vyre("report flip.vyre --json").out)["kernels"]["flip"]["lines"]
    assert {kind: each["sectors_per_request"] for kind, each in line["global"].items()} == {
        "load": 4,
        "store": 32,
    }
