"""Autotuning, with no GPU, on the stand-in driver, and on a GPU."""

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.emit import writer
from vyre_py.runtime import find_device

TEXT = """
const THREADS = 32;
const EACH = 1;
kernel bump(x: in f32[], y: inout f32[]) workgroup(THREADS) {
    for k in 0..EACH { y[global_id.x * EACH + k] += x[global_id.x * EACH + k]; }
}"""
THREADS = 32


def grid(constants, x, y):
    return -(-x.size // (constants["THREADS"] * constants.get("EACH", 1)))


def arrays(size=200):
    return np.arange(size, dtype=np.float32), np.ones(size, np.float32)


@pytest.fixture
def timed(gpu, monkeypatch):
    """A stand-in GPU on which 64 threads are fastest."""
    blocks, launch = [], gpu._cuLaunchKernelEx

    def note(config, *rest):
        blocks.append(config.blockDimX)
        return launch(config, *rest)

    monkeypatch.setattr(gpu, "_cuLaunchKernelEx", note)
    monkeypatch.setattr(gpu, "_cuEventElapsedTime", lambda *_: 20.0 + abs(blocks[-1] - 64))
    return blocks


def test_without_a_gpu_the_first_that_passes_wins():
    x, y = arrays()
    tuned = vy.autotune(
        vy.parse(TEXT), {"THREADS": [2048, 64], "EACH": [2, 1]}, x, y, grid=grid, device="sim"
    )
    assert tuned.constants == {"THREADS": 64, "EACH": 2}
    assert [bool(trial.skipped) for trial in tuned.trials] == [True, True, False, False]
    assert "Fix:" in tuned.trials[0].skipped
    assert "* THREADS=64, EACH=2: correct, not timed" in str(tuned)
    assert (y == 1).all()
    tuned(x, y)
    assert (y == x + 1).all()


@pytest.mark.parametrize("on_device", [False, True])
def test_the_fastest_wins_and_arguments_are_kept(timed, on_device):
    x, y = (vy.DeviceArray(array) if on_device else array for array in arrays())
    tuned = vy.autotune(vy.parse(TEXT), {"THREADS": [32, 64, 128]}, x, y, grid=grid)
    assert tuned.constants == {"THREADS": 64}
    assert [trial.milliseconds for trial in tuned.trials] == [52, 20, 84]
    assert (np.asarray(y) == 1).all()
    tuned(x, y)
    assert (np.asarray(y) == np.asarray(x) + 1).all()


def test_the_winner_is_remembered_by_card_size_and_program(timed, monkeypatch):
    def is_remembered(size=200, text=TEXT, **options):
        timed.clear()
        tuned = vy.autotune(vy.parse(text), {"THREADS": [32, 64]}, *arrays(size), grid=grid, **options)
        assert tuned.constants == {"THREADS": 64}
        assert bool(timed) == bool(tuned.trials)
        return not timed

    assert not is_remembered()
    assert is_remembered()
    assert not is_remembered(remember=False)
    assert not is_remembered(size=199)
    assert not is_remembered(text=TEXT.replace("+=", "-="))
    monkeypatch.setattr(find_device("cuda").gpu, "name", "Another card")
    assert not is_remembered()


def test_every_run_starts_from_the_arguments(timed):
    text = """const THREADS = 32;
        kernel once(y: inout u32[]) workgroup(THREADS) {
            if global_id.x == 0 { assert(y[0] == 7, "ran twice"); y[0] = 8; }
        }"""
    tuned = vy.autotune(vy.parse(text), {"THREADS": [32, 64]}, np.uint32([7]), grid=1)
    assert [trial.skipped for trial in tuned.trials] == [None, None]


def test_a_racing_candidate_is_never_timed(timed):
    text = (
        "const THREADS = 32; kernel k(y: out u64[]) workgroup(THREADS) { y[global_id.x % 32] = global_id.x; }"
    )
    y = np.zeros(32, np.uint64)
    tuned = vy.autotune(vy.parse(text), [{"THREADS": 64}, {"THREADS": 32}], y, grid=1)
    assert tuned.constants == {"THREADS": 32}
    assert "race" in tuned.trials[0].skipped
    assert 64 not in timed


def test_a_miscompiled_candidate_is_refused(monkeypatch):
    monkeypatch.setitem(writer.INSTRUCTIONS, "add", writer.INSTRUCTIONS["sub"])
    with pytest.raises(vy.VyreError, match="`y` differs"):
        vy.autotune(vy.parse(TEXT), {"THREADS": [32]}, *arrays(100_000), grid=grid, device="sim")


def test_accept_judges_the_small_run():
    tuned = vy.autotune(
        vy.parse(TEXT),
        {"THREADS": [32, 64]},
        *arrays(100_000),
        grid=1,
        check=arrays(50),
        accept=lambda x, y: (y == x + 1).all(),
        device="sim",
    )
    assert tuned.constants == {"THREADS": 64}


@vy.kernel(workgroup=THREADS)
def bump(x: vy.In[vy.f32], y: vy.InOut[vy.f32]):
    y[vy.global_id.x] += x[vy.global_id.x]


def test_a_decorated_kernel(timed):
    tuned = vy.autotune(bump, {"THREADS": [32, 64]}, *arrays())
    assert tuned.kernel.signature.workgroup == (64, 1, 1)


@pytest.mark.parametrize(
    ("candidates", "options", "fix"),
    [
        ({"THREADS": 32}, {}, "every combination"),
        ({"THREADS": []}, {}, "every combination"),
        (None, {}, "every combination"),
        ({"THREDS": [32, 64]}, {}, "did you mean `THREADS`"),
        ({"THREADS": [0, 2048]}, {}, "mend the faults"),
        ({"THREADS": [32]}, {"kernel": "bum"}, "did you mean `bump`"),
        ({"THREADS": [32]}, {"check": 1}, "tuple"),
        ({"THREADS": [32]}, {"accept": lambda x, y: None}, "return whether"),
        ({"THREADS": [32]}, {"accept": lambda x, y: y == x + 1}, "leave these constants out"),
    ],
)
def test_mistakes(candidates, options, fix):
    with pytest.raises(vy.VyreError, match=f"Fix: .*{fix}"):
        vy.autotune(vy.parse(TEXT), candidates, *arrays(), grid=1, device="sim", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("library_name", ["vyre", "torch"])
def test_on_a_gpu(library_name):
    host = arrays(1 << 22)
    if library_name == "torch":
        x, y = (pytest.importorskip("torch").from_numpy(array).cuda() for array in host)
    else:
        x, y = map(vy.DeviceArray, host)
    tuned = vy.autotune(bump, {"THREADS": [1, 256]}, x, y)
    assert tuned.constants == {"THREADS": 256}
    assert not vy.autotune(bump, {"THREADS": [1, 256]}, x, y).trials
    tuned(x, y)
    assert (np.asarray(y.cpu() if library_name == "torch" else y) == host[0] + 1).all()


def test_a_winner_is_forgotten_when_what_it_alone_captures_changes(timed):
    step = 1

    @vy.kernel(workgroup=THREADS)
    def k(y: vy.InOut[vy.u32]):
        y[vy.global_id.x] += 1 if THREADS == 32 else step + 64 // (THREADS - 32)

    def tune():
        return vy.autotune(k, {"THREADS": [32, 64]}, np.zeros(200, np.uint32))

    assert tune().trials
    assert not tune().trials
    step = 2
    assert tune().trials


@vy.kernel(workgroup=4)
def count(y: vy.InOut, each: vy.Const = 1):
    for k in range(each):
        y[vy.global_id.x * each + k] += 1


def test_a_tuned_parameter_cannot_also_be_an_argument():
    y, options = np.zeros(8), {"grid": lambda constants, *_: 2 // constants["each"], "device": "sim"}
    tuned = vy.autotune(count, {"each": [2]}, y, **options)
    for call in (lambda: tuned(y, 1), lambda: vy.autotune(count, {"each": [2]}, y, 1, **options)):
        with pytest.raises(vy.VyreError, match="`each` is tuned"):
            call()
    tuned(y)
    assert y.tolist() == [1] * 8
