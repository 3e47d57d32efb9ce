import json
import sys
from pathlib import Path

import numpy as np
import pytest

KERNELS = """\
import vyre_py as vy
from sizes_beside import THREADS

print("loaded")
SCALE = 2.0

@vy.kernel(workgroup=THREADS, config=vy.DispatchConfig(bounds="trap"))
def scale(y: vy.InOut[vy.f32]):
    y[vy.global_id.x] *= SCALE

@vy.kernel(workgroup=32)
def racy(y: vy.Out[vy.u32]):
    y[0] = vy.u32(vy.global_id.x)

text = vy.parse("kernel one(y: out u8[]) workgroup(8) { y[global_id.x] = 1; }")

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


@pytest.fixture(autouse=True)
def files(vyre):
    Path("lib").mkdir()
    Path("lib/k.py").write_text(KERNELS)
    Path("lib/sizes_beside.py").write_text("THREADS = 4\n")
    yield
    sys.modules.pop("sizes_beside", None)


def test_a_kernel_brings_its_options_and_flags_override_them(vyre):
    path = list(sys.path)
    status, ptx, err = vyre("compile lib/k.py:scale")
    assert (status, err) == (0, "loaded\n") and '"workgroup":[4,1,1]' in ptx and '"kind":"bounds"' in ptx
    ptx = vyre("compile lib/k.py:scale --bounds zero -D THREADS=96 --subgroup 8").out
    assert '"workgroup":[96,1,1],"subgroup_size":8' in ptx and '"kind":"bounds"' not in ptx
    assert ".entry one(" in vyre("compile lib/k.py:text").out and sys.path == path


def test_run_check_and_report(vyre):
    np.save("y.npy", np.float32([1, 2, 3, 4]))
    result = vyre("run lib/k.py --kernel scale -D SCALE=0.5 --inout y.npy --device sim")
    assert json.loads(result.out)["launches"] == 1 and np.load("y.npy").tolist() == [0.5, 1, 1.5, 2]
    assert vyre("check lib/k.py:scale --device sim").out.startswith("scale: ok")
    race = vyre("check lib/k.py:racy --device reference")
    assert race.status == 1 and "FAULT (race)" in race.out and "k.py:13" in race.err
    assert "k.py:9: y[vy.global_id.x] *= SCALE" in vyre("report lib/k.py:scale").out


def test_wrong_names_and_broken_files(vyre):
    vyre("compile lib/k.py").fails(1, "has 3 kernels", "scale, racy, text")
    vyre("compile lib/k.py:scael").fails(1, "did you mean `scale`?")
    vyre("compile lib/k.py:SCALE").fails(1, "is a float")
    vyre("compile lib/k.py:scale -D SCAL=1").fails(1, "did you mean `SCALE`?")
    vyre("compile missing.py:k").fails(1, "cannot read missing.py")
    for text, words in [("\n1 / 0", "bad.py:2 raised ZeroDiv"), ("def", "line 1"), ("exit(0)", "SystemExit")]:
        Path("bad.py").write_text(text)
        vyre("check bad.py:k").fails(1, words)
    vyre("compile lib/k.py:scale -o lib/k.py").fails(64, "would replace the source")
    assert Path("lib/k.py").read_text() == KERNELS


def test_definitions_give_a_generic_kernel_its_types(vyre):
    Path("g.py").write_text("""import vyre_py as vy
@vy.kernel(workgroup=4)
def k(x: vy.In, Narrow: vy.Const, y: vy.Out):
    i, j = vy.global_id.y, vy.global_id.x
    y[i, j] = y.dtype(Narrow(x[i, j]))
""")
    vyre("check g.py").fails(1, "comes from an argument", "-D")
    vyre("check g.py -D Narrow=u8 -D x=f33 -D y=f32").fails(1, "`x`", '"bf16[_, _]"')
    np.save("x.npy", np.int32([[1, 258], [3, 260]]))
    assert not vyre("run g.py -D x=i32 -D y=f32 -D Narrow=u8 --in x.npy --out y.npy:2,2 --device sim").status
    assert np.load("y.npy").tolist() == [[1, 2], [3, 4]]
    line = "run g.py -D x=int32 -D y=float32 -D Narrow=vy.sign --in x.npy --out y.npy:2,2 --device reference"
    assert not vyre(line).status
    assert np.load("y.npy").tolist() == [[1, 1], [1, 1]]
