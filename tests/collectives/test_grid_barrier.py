"""`grid_barrier()` on every device, and its wrong uses."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.runtime import assemble

DEVICES = ["reference", "sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROTATE = """
const FAULTY = 99999;

fn meet() { grid_barrier(); }

# Shared memory, arrays and variables all outlive the barrier.
kernel rotate(steps: u32, x: inout u64[], sums: out u64[]) workgroup(48) {
    shared kept: u64[48];
    var seen: u64[2];
    let me = (workgroup_id.y * num_workgroups.x + workgroup_id.x) * 48 + local_id.x;
    kept[47 - local_id.x] = me;
    for step in 0..steps {
        let next = x[(me + 53) % len(x)];
        seen[step % 2] += next;
        meet(); # first
        x[me] = next + 1;
        CHECK
        grid_barrier();
    }
    sums[me] = seen[0] + 2 * seen[1] + kept[local_id.x];
}
"""


def rotate(device, check="", source=ROTATE):
    return vy.compile(vy.parse(source.replace("CHECK", check)), device=device)["rotate"]


def assert_rotates(kernel, workgroups=(3, 2), steps=5):
    x = np.arange(48 * np.prod(workgroups), dtype=np.uint64) ** 2
    expected, sums = x.copy(), np.zeros_like(x)
    expected_sums = np.arange(len(x), dtype=np.uint64).reshape(-1, 48)[:, ::-1].flatten()
    for step in range(steps):
        expected = np.roll(expected, -53)
        expected_sums += expected * (1 + step % 2)
        expected += 1
    kernel(steps, x, sums, grid=workgroups)
    np.testing.assert_array_equal(x, expected)
    np.testing.assert_array_equal(sums, expected_sums)


@pytest.mark.parametrize("device", DEVICES)
def test_it_orders_the_whole_grid(device):
    kernel = rotate(device)
    assert_rotates(kernel)
    assert_rotates(kernel, (1,))
    assert_rotates(kernel, (800,), 2)  # More than one batch of an ordinary launch.


@pytest.mark.parametrize("device", DEVICES)
def test_a_trap_stops_those_that_wait_and_spoils_no_later_launch(device):
    kernel = rotate(device, 'assert(me != 100 || step != 6, "late");')
    with pytest.raises(vy.KernelFault, match="late") as caught:
        assert_rotates(kernel, (4,), 9)
    assert caught.value.thread == (100, 0, 0)
    assert_rotates(kernel)
    assert_rotates(kernel)


def test_the_reference_finds_a_missing_one():
    kernel = rotate("reference", source=ROTATE.replace("meet(); # first", "barrier();"))
    with pytest.raises(vy.KernelFault, match=r"(?s)race on `x.*put grid_barrier\(\)"):
        assert_rotates(kernel)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_workgroup_that_stays_away_is_a_deadlock(device):
    with pytest.raises(vy.KernelFault, match="grid_barrier") as caught:
        assert_rotates(rotate(device, "if workgroup_id.x == 1 { return; }"))
    assert caught.value.kind == "deadlock"


def test_the_gate_refuses_threads_that_disagree():
    with pytest.raises(vy.ValidationError, match="disagree about reaching `grid_barrier`"):
        rotate("reference", "if local_id.x == 1 { return; }", ROTATE.replace("meet(); #", "#"))


@pytest.mark.parametrize("device", DEVICES)
def test_any_workgroup_may_wait_for_any_other(device):
    program = vy.parse("""
        kernel relay(turn: inout u32[], order: out u32[]) workgroup(1) {
            grid_barrier();
            let mine = u32(num_workgroups.x - 1 - workgroup_id.x);
            while atomic_load(turn, 0) != mine {}
            order[workgroup_id.x] = atomic_add(turn, 0, 1);
        }
    """)
    turn, order = np.zeros(1, np.uint32), np.zeros(5, np.uint32)
    vy.compile(program, device=device)["relay"](turn, order, grid=5)
    assert order.tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize("device", DEVICES[:3])
@pytest.mark.parametrize(("threads", "words", "each"), [(1024, 1, 2), (32, 1, 32), (32, 25_000, 2)])
def test_a_grid_that_an_h100_cannot_hold_is_refused(device, threads, words, each):
    program = vy.parse(f"""
        kernel k(y: out u32[]) workgroup({threads}) {{
            shared s: u32[{words}];
            s[0] = 1;
            grid_barrier();
            y[workgroup_id.x] = s[0];
        }}
    """)
    y = np.zeros(132 * each + 1, np.uint32)
    kernel = vy.compile(program, device=device)["k"]
    with pytest.raises(vy.LaunchError, match=f"grid={132 * each} or less"):
        kernel(y, grid=len(y))
    assert not y.any()
    if threads == 32 and each == 2:
        kernel(y, grid=len(y) - 1)
        assert y[:-1].all()


@pytest.mark.parametrize("check", ["", 'assert(me < FAULTY, "no");'])
def test_its_ptx_assembles_and_says_that_it_is_cooperative(check):
    ptx = vy.program_to_ptx(vy.parse(ROTATE.replace("CHECK", check)))
    assert ptx.startswith("// vyre-signature 2 ")
    assert assemble(ptx, 80).kernels["rotate"].spill_store_bytes == 0
    assert_rotates(vy.load_ptx(ptx, "sim")["rotate"])


def test_other_kernels_keep_their_signature():
    ptx = vy.program_to_ptx(vy.parse("kernel k() workgroup(32) { barrier(); }"))
    assert ptx.startswith("// vyre-signature 1 ")
    assert "cooperative" not in ptx


def test_in_a_builder():
    b = vy.Builder()
    with b.kernel("k", {"x": "inout u32[]", "y": "out u32[]"}, workgroup=1) as (x, y):
        x[b.global_id.x] = b.u32(b.global_id.x)
        b.grid_barrier()
        y[b.global_id.x] = x[2 - b.global_id.x]
    x, y = np.zeros((2, 3), np.uint32)
    vy.compile(b.build(), device="reference")["k"](x, y, grid=3)
    assert y.tolist() == [2, 1, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_the_example_solves_its_system(device, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/conjugate_gradients.py"))["main"](300, device)
    assert "matches" in capsys.readouterr().out
