import json
import os
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from vyre_py import runtime

SAXPY = "run saxpy.vyre --f32 2 --in x.npy --inout y.npy"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def arrays(vyre):
    np.save("x.npy", X)
    np.save("y.npy", np.ones_like(X))


def test_a_result_that_cannot_be_shown_changes_no_file(vyre, monkeypatch):
    before = sorted(os.listdir())
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", None)
        assert vyre(f"{SAXPY} --device sim").status == 1
    assert (np.load("y.npy") == 1).all() and sorted(os.listdir()) == before


@pytest.mark.parametrize(("repeat", "applied"), [(1, 1), (3, 4)])
def test_a_warm_up_comes_only_before_repeats(vyre, device, repeat, applied):
    status, out, err = vyre(f"{SAXPY} --device {device} --repeat {repeat}")
    assert (status, err, out.count("\n")) == (0, "", 1)
    result = json.loads(out)
    assert (result.pop("gpu_us", 0) > 0) == (device == "cuda")
    assert result.pop("per_launch_us") == pytest.approx(result.pop("total_ms") * 1000 / repeat, abs=0.01)
    assert result.pop("device").startswith(device)
    assert result == {"launches": repeat, "input_copies": 1}
    assert np.load("y.npy").tolist() == (1 + applied * 2 * X).tolist()


@pytest.mark.parametrize(("name", "is_npy"), [("x.dat", True), ("x.csv", False), ("x.npz", False)])
def test_a_file_that_only_passes_for_raw_bytes_gets_a_warning(vyre, name, is_npy):
    Path(name).write_bytes(Path("x.npy").read_bytes() if is_npy else b"1.0\n2.0\n")
    status, _, err = vyre(f"run saxpy.vyre --device sim --f32 2 --in {name} --inout y.npy")
    assert status == 0 and f"{name} is taken as raw f32 bytes" in err


def test_the_commands_of_the_manual_work(vyre):
    root = Path(__file__).parents[2]
    shutil.copytree(root / "examples", "examples")
    lines = re.findall(r"^vyre-ptx (.*)", (root / "docs" / "cli.md").read_text("utf-8"), re.MULTILINE)
    assert lines and [line for line in lines if vyre(line).status] == []


def test_every_scalar_type_and_negative_values(vyre):
    given = {
        "bool": ("true", 1),
        "i8": ("-128", -128),
        "i16": ("-0x10", -16),
        "i32": ("-007", -7),
        "i64": ("-5000000000", -5e9),
        "u8": ("255", 255),
        "u16": ("0xffff", 65535),
        "u32": ("4000000000", 4e9),
        "u64": ("9223372036854775808", 2.0**63),
        "f16": ("-inf", -np.inf),
        "bf16": ("259", 260),
        "f32": ("1.00000005960464477539062500001", 1 + 2**-23),
        "f64": ("-1e-3", -0.001),
    }
    parameters = "".join(f"a_{name}: {name}, " for name in given)
    body = "".join(f"y[{k}] = f64(a_{name});" for k, name in enumerate(given))
    Path("k.vyre").write_text(f"kernel k({parameters} y: out f64[]) workgroup(1) {{ {body} }}")
    flags = " ".join(f"--{name} {text}" for name, (text, _) in given.items())
    assert vyre(f"run k.vyre --device sim --grid 1 {flags} --out a:b.npy:112").status == 0
    assert np.load("a:b.npy").tolist() == [*(value for _, value in given.values()), 0]


def test_raw_files_and_arrays_as_numpy_saves_them(vyre):
    np.save("x.npy", np.asfortranarray(X.astype(">f4")))
    assert vyre("run saxpy.vyre --device sim --f32 1 --in x.npy --out y.bin:24").status == 0
    assert np.fromfile("y.bin", np.float32).tolist() == [0, 1, 2, 3, 4, 5]
    np.save("x.npy", X.astype(ml_dtypes.bfloat16))
    assert vyre("run saxpy.vyre -D T=bf16 --device reference --bf16 2 --in x.npy --inout x.npy").status == 0
    assert np.load("x.npy").view(ml_dtypes.bfloat16).tolist() == (3 * X).tolist()
    Path("empty").touch()
    assert vyre("run saxpy.vyre --device sim --f32 1 --in empty --out y.bin:0").status == 0
    assert Path("y.bin").read_bytes() == b""


def test_ptx_from_vyre_keeps_its_signature(vyre):
    vyre("compile saxpy.vyre -o k.ptx")
    assert vyre("run k.ptx --device sim --f32 2 --in x.npy --inout y.npy").status == 0
    assert np.load("y.npy").tolist() == (1 + 2 * X).tolist()


def test_a_cubin_takes_pointers_and_counts(vyre, any_gpu):
    vyre(f"compile saxpy.vyre --sm {runtime.find_device('cuda').target.name} --emit cubin -o k.cubin")
    assert (
        vyre("run k.cubin --grid 1 --block 32 --f32 2 --in x.npy --u64 6 --inout y.npy --u64 6").status == 0
    )
    assert np.load("y.npy").tolist() == (1 + 2 * X).tolist()


def test_cuda_with_rotating_inputs(vyre, ptx_device):
    pytest.importorskip("cuda.bindings.nvrtc")
    Path("k.cu").write_text("""extern "C" __global__ void k(int by, int* x, long long* log) {
        extern __shared__ long long staged[];
        staged[0] = x[0]++;
        log[0] += by * SCALE;
        log[log[0] / -6] = staged[0];
    }""")
    line = f"run k.cu --device {ptx_device} -D SCALE=2 --grid 1 --block 1 --shared 8"
    status, out, _ = vyre(f"{line} --i32 -3 --in x.npy --out log.npy:56 --repeat 5 --rotate-input 1:4")
    assert (status, json.loads(out)["input_copies"]) == (0, 4)
    assert np.load("log.npy").dtype == np.uint8
    # Each launch logs how often its copy of the input was used before.
    assert np.load("log.npy").view(np.int64).tolist() == [-36, 0, 0, 0, 0, 1, 1]
    assert np.load("x.npy").tolist() == X.tolist()
    vyre(f"{line} --i64 -3 --in x.npy --out log.npy:56").fails(1, "takes 4 bytes")
    vyre(f"{line} --f32 -3 --in x.npy --out log.npy:56").fails(1, "--f32")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--f32 2 --inout y.npy", "--f32 A --in X --inout Y"),
        ("--f64 2 --in x.npy --inout y.npy", "`a` of saxpy is `f32`"),
        ("--f32 2 --in x.npy --in y.npy", "`inout f32[]`"),
        ("--f32 2 --out x.bin:4 --inout y.npy", "`in f32[]`"),
        ("--f32 2 --in missing --inout y.npy", "cannot read missing"),
        ("--f32 2 --in double.npy --inout y.npy", "holds float64"),
        ("--f32 2 --in cut.npy --inout y.npy", "not a whole .npy"),
        ("--f32 2 --in objects.npy --inout y.npy", "not a whole .npy"),
        ("--f32 2 --in x.npy --out z.npy:7", "multiple of 4"),
        ("--f32 2 --in x.npy --inout y.npy --kernel saxby", "did you mean `saxpy`"),
        ("--f32 2 --in x.npy --inout y.npy --bounds trap", "saxpy.vyre:6:"),
        ("--f32 2 --in x.npy --inout y.npy --device tpu", "no device"),
    ],
)
def test_a_failed_run_writes_nothing(vyre, line, words):
    np.save("double.npy", np.ones(6))
    np.save("objects.npy", np.array([None]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    vyre(f"run saxpy.vyre --device sim {line}").fails(1, words)
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_one_unwritable_output_keeps_the_others_from_being_written(vyre):
    Path("k.vyre").write_text("kernel k(y: inout f32[], z: out f32[]) workgroup(1) { y[0] = 9.0; }")
    vyre("run k.vyre --device sim --grid 1 --inout y.npy --out missing/z:4").fails(1, "missing/z")
    assert np.load("y.npy")[0, 0] == 1 and len(os.listdir()) == 4


def test_several_kernels_prints_and_the_step_limit(vyre):
    Path("k.vyre").write_text("""
        kernel hello() workgroup(1) { print("hello {}", workgroup_id.y); }
        kernel endless(y: inout u32[]) workgroup(1) { while y[1] == 0 { y[0] += 1; } }""")
    vyre("run k.vyre --device sim").fails(1, "--kernel: hello, endless")
    vyre("run k.vyre --device sim --kernel hello").fails(1, "--grid 4")
    _, out, err = vyre("run k.vyre --device sim --kernel hello --grid 1,2")
    assert json.loads(out)["launches"] == 1 and sorted(err.splitlines()) == ["hello 0", "hello 1"]
    vyre("run k.vyre --device reference --kernel endless --grid 1 --out y:8 --step-limit 50").fails(1, "50")
