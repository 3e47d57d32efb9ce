"""No command line destroys a file that it was not asked to write."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

RUN = "run saxpy.vyre --device sim --f32 2"
TWO = "kernel k(y: out f32[], z: out f32[]) workgroup(1) { y[global_id.x] = 1.0; z[global_id.x] = 2.0; }"
X = np.float32([1, 2, 3])


@pytest.fixture(autouse=True)
def files(vyre):
    np.save("x.npy", X)
    np.savez("x.npz", X, X)
    array = Path("x.npy").read_bytes()
    contents = {"two.npy": array * 2, "tail.npy": array + b"notes", "x.dat": array, "x.csv": b"1.0\n2.0\n"}
    for name, content in (contents | {"two.vyre": TWO.encode(), "y.bin": X.tobytes()}).items():
        Path(name).write_bytes(content)
    os.symlink("saxpy.vyre", "soft")
    os.link("saxpy.vyre", "hard")
    os.symlink("x.npy", "soft.npy")
    os.link("y.bin", "hard.bin")
    os.symlink("new.bin", "dangling")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        (f"{RUN} --in x.npy --inout two.npy", 1, "a second array"),
        (f"{RUN} --in x.npy --inout tail.npy", 1, "5 bytes after its array"),
        (f"{RUN} --in x.npy --inout x.npz", 1, "would lose data"),
        (f"{RUN} --in x.npy --inout x.csv", 1, "would lose data"),
        (f"{RUN} --in x.npy --inout x.dat", 1, "would lose data"),
        (f"{RUN} --in x.npy --out x.npy:4", 64, "would replace the input"),
        (f"{RUN} --in soft.npy --out ./x.npy:4", 64, "would replace the input"),
        (f"{RUN} --in y.bin --out hard.bin:4", 64, "would replace the input"),
        (f"{RUN} --in x.npy --out soft:4", 64, "would replace the source"),
        (f"{RUN} --in x.npy --inout two.vyre", 64, "would replace the source"),
        ("run two.vyre --device sim --out new.bin:4 --out dangling:4", 64, "two outputs"),
        ("run two.vyre --device sim --inout y.bin --inout hard.bin", 64, "two outputs"),
        ("run two.vyre --device sim --out=-:4 --out /dev/stdout:4", 64, "two outputs"),
        ("compile saxpy.vyre -o soft", 64, "would replace the source"),
        ("compile saxpy.vyre -o hard", 64, "would replace the source"),
        ("compile -o saxpy.vyre two.vyre", 64, "would replace the source saxpy.vyre"),
    ],
)
def test_what_would_lose_data_is_refused(vyre, line, status, words):
    before = contents()
    vyre(line).fails(status, words)
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "stream", "file", "mode"),
    [
        ("compile - -o saxpy.vyre", "stdin", "saxpy.vyre", "r"),
        ("compile - -o hard", "stdin", "saxpy.vyre", "r"),
        ("run - --device sim --f32 2 --in x.npy --out soft:4", "stdin", "saxpy.vyre", "r"),
        ("compile saxpy.vyre", "stdout", "saxpy.vyre", "a"),
        (f"{RUN} --in y.bin --out=-:4", "stdout", "y.bin", "a"),
    ],
)
def test_a_redirection_hides_nothing(vyre, monkeypatch, line, stream, file, mode):
    before = contents()
    with open(file, mode) as opened, monkeypatch.context() as patch:
        patch.setattr(sys, stream, opened)
        vyre(line).fails(64, "would replace")
    assert contents() == before


def test_a_descriptor_is_not_written_back_to(vyre):
    with open("y.bin", "r+b") as opened:
        vyre(f"{RUN} --in x.npy --inout /dev/fd/{opened.fileno()}").fails(64, "the shell has it open")
    assert Path("y.bin").read_bytes() == X.tobytes()


def test_two_outputs_share_a_device_but_not_a_pipe(vyre):
    assert vyre("run two.vyre --device sim --out /dev/null:4 --out /dev/null:4").status == 0
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)):
        vyre("run two.vyre --device sim --out pipe:4 --out pipe:4").fails(64, "two outputs")


def test_an_input_with_two_arrays_gets_a_warning(vyre):
    status, _, err = vyre(f"{RUN} --in two.npy --inout y.bin")
    assert status == 0 and "a second array" in err
    assert np.fromfile("y.bin", np.float32).tolist() == [3, 6, 9]


@pytest.mark.parametrize("array", [np.float32(5), np.full((3, 1), 5, ">f4"), np.full((1, 3), 5, "f4").T])
def test_an_array_is_written_back_in_its_shape(vyre, array):
    np.save("y.npy", array)
    assert vyre("run saxpy.vyre --device sim --f32 0 --in x.npy --inout y.npy").status == 0
    assert np.load("y.npy").tolist() == array.tolist()


def test_tuning_does_not_remove_its_own_source(vyre):
    assert vyre("tune saxpy.vyre -o plan").status == 0
    before = contents()
    vyre(f"tune {next(Path('plan').glob('*.vyre'))} -o plan").fails(64, "part of the plan")
    assert contents() == before
