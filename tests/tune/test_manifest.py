"""A manifest that is not the one that was written is refused, with a digest or without."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.tune import read_plan

STORED = Path(__file__).parents[1] / "stored/0.1.0/plan"
SUMS = """kernel k(a: in u32[], b: in u32[], y: out u32[]) workgroup(32) {
    var v = a[global_id.x] - b[global_id.x];
    v = v * v + 1; v = v * v + 2; v = v * v + 3; y[global_id.x] = v;
}"""


def swap(items, first, second):
    items[first], items[second] = items[second], items[first]


def in_signature(old, new):
    return lambda m: m.update(signature=m["signature"].replace(old, new))


DAMAGE = {
    "last chunk lost": lambda m: m["chunks"].pop(),
    "first chunk lost": lambda m: m["chunks"].pop(0),
    "no chunks": lambda m: m["chunks"].clear(),
    "chunk twice": lambda m: m["chunks"].append(m["chunks"][-1]),
    "chunks swapped": lambda m: swap(m["chunks"], 0, 1),
    "another's files": lambda m: m["chunks"][0].update(files=m["chunks"][1]["files"]),
    "another's cubin": lambda m: m["chunks"][0]["files"].update(cubin=m["chunks"][1]["files"]["cubin"]),
    "arguments swapped": lambda m: swap(m["chunks"][0]["arguments"], 0, 1),
    "argument lost": lambda m: m["chunks"][0]["arguments"].pop(),
    "another axis": lambda m: m["chunks"][0].update(
        arguments=[name.replace("first_x", "first_y") for name in m["chunks"][0]["arguments"]]
    ),
    "other slots": lambda m: m["scratch"].update(u32=m["scratch"]["u32"] + 1),
    "other target": lambda m: m.update(sm="sm_80"),
    "other workgroup": in_signature("[32,1,1]", "[64,1,1]"),
    "other type": in_signature('"u32"', '"f32"'),
}


def edit(folder, change, **layout):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest, **layout))


@pytest.fixture(scope="module")
def plan():
    return vy.tune_chunks(vy.parse(SUMS), chunk=3)


@pytest.fixture(params=["new", "0.1.0"])
def folder(request, plan, tmp_path):
    if request.param == "new":
        plan.save(tmp_path)
        return tmp_path
    return shutil.copytree(STORED, tmp_path / "plan")


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_refused(folder, damage):
    edit(folder, DAMAGE[damage])
    with pytest.raises(vy.ParseError, match="damaged"):
        read_plan(folder)


def test_the_layout_of_the_json_is_free(folder, caplog):
    before = read_plan(folder)
    edit(folder, lambda _: None, indent=2, sort_keys=True)
    assert read_plan(folder) == before and not caplog.records


def test_the_digest_covers_what_no_chunk_tells(plan, tmp_path):
    plan.save(tmp_path)
    edit(tmp_path, lambda m: m["config"].update(bounds="trap"))
    with pytest.raises(vy.ParseError, match="not what was written"):
        read_plan(tmp_path)


def test_a_plan_with_a_longer_ones_files_beside_it_runs_with_a_warning(tmp_path, caplog):
    folder = shutil.copytree(STORED, tmp_path / "plan")
    (folder / "chain_chunk2-0123456789abcdef.vyre").touch()
    y = np.zeros(1, np.uint32)
    read_plan(folder).load("sim")(np.uint32([0]), y)
    assert y[0] == (((1 + 2) ** 2 + 3) ** 2 + 4) ** 2 + 5
    assert "chain_chunk2-0123456789abcdef.vyre is not in the manifest" in caplog.text
