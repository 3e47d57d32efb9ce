"""Waiting threads let others run, and what would never end is stopped."""

import pytest
from reference.running import fault, run, zeros

from vyre_py.reference import launch
from vyre_py.reference.scheduling import watchdog


@pytest.fixture
def impatient(monkeypatch):
    for name in ("DEFAULT_WORK_LIMIT", "_TURN", "_PATIENCE"):
        monkeypatch.setattr(watchdog, name, getattr(watchdog, name) // 200)


def test_two_subgroups_take_turns():
    text = """kernel k(turn: inout u32[], log: inout u32[]) workgroup(64) {
        for round in 0u32..5 {
            let mine = 2 * round + 1 - u32(subgroup_id);
            if lane_id == 0 { while atomic_load(turn, 0, acquire) != mine { } }
            subgroup_barrier();
            log[lane_id] = log[lane_id] * 2 + u32(subgroup_id);
            subgroup_barrier();
            if lane_id == 0 { atomic_add(turn, 0, 1, release); }
        }
    }"""
    run(text, zeros(1), log := zeros(32))
    assert (log == 0b1010101010).all()


def test_threads_that_thwart_each_other_in_step_are_no_deadlock():
    text = """kernel k(locks: inout u32[], n: inout u32[]) workgroup(2) {
        var done = false;
        while !done {
            if atomic_cas(locks, local_id.x, 0, 1, acquire) == 0 {
                done = atomic_cas(locks, 1 - local_id.x, 0, 1, acquire) == 0;
                if done { n[0] += 1; atomic_store(locks, 1 - local_id.x, 0, release); }
                atomic_store(locks, local_id.x, 0, release);
            }
        }
    }"""
    run(text, zeros(2), n := zeros(1))
    assert n[0] == 2


@pytest.mark.parametrize(("lock", "largest"), [("0", 2), ("global_id.x ^ 1", 8)])
def test_few_threads_start_together_while_they_queue_for_one_lock(monkeypatch, lock, largest):
    text = f"""kernel k(locks: inout u32[], n: inout u32[]) workgroup(4) {{
        while atomic_exchange(locks, {lock}, 1, acq_rel) != 0 {{ }}
        n[{lock}] += 1;
        atomic_store(locks, {lock}, 0, release);
    }}"""
    batches, threads = [], launch.Threads
    monkeypatch.setattr(launch, "Threads", lambda *args: batches.append(len(args[1])) or threads(*args))
    monkeypatch.setattr(launch, "CONTENDED_BATCH_THREADS", 8)
    monkeypatch.setattr(launch, "_CONTENDED_NODES_PER_THREAD", 6)
    monkeypatch.setattr(launch, "EXTRA_SCHEDULES", 0)
    run(text, zeros(40), n := zeros(40), grid=10)
    assert n.sum() == 40 and max(batches) == largest


def test_a_loop_that_changes_only_memory_is_no_deadlock():
    run("kernel k(n: inout u32[]) workgroup(1) { while atomic_add(n, 0, 1) < 300 { } }", n := zeros(1))
    assert n[0] == 301


@pytest.mark.parametrize(
    "body",
    [
        "while atomic_load(flag, 0) == 0 { }",
        "while atomic_exchange(flag, 0, 1, acquire) != 0 { }",
        "if local_id.x == 3 { while atomic_load(flag, 0) == 0 { } } barrier(); atomic_store(flag, 0, 1);",
    ],
)
def test_deadlock(body):
    error = fault("deadlock", f"kernel k(flag: inout u32[]) workgroup(64) {{\n{body}\n}}", zeros(1), grid=999)
    assert error.line == 2


@pytest.mark.parametrize("waiter", [0, 1])
def test_waiting_for_a_workgroup_that_may_not_have_started(waiter):
    text = f"""kernel k(flag: inout u32[]) workgroup(1) {{
        if workgroup_id.x == {waiter} {{ while atomic_load(flag, 0) == 0 {{ }} }}
        atomic_store(flag, 0, 1);
    }}"""
    assert "ticket" in fault("deadlock", text, zeros(1), grid=2).fix


def test_the_step_limit_counts_the_iterations_of_one_thread():
    text = """kernel k(out: inout u32[]) workgroup(8) {
        for a in 0..local_id.x { out[local_id.x] += 1; }
        for b in local_id.x..7 + u64(local_id.x == 5) { out[local_id.x] += 1; }
    }"""
    run(text, out := zeros(8), step_limit=8)
    assert out.tolist() == [7, 7, 7, 7, 7, 8, 7, 7]
    error = fault("step-limit", text, out, step_limit=7)
    assert (error.thread, error.line) == ((5, 0, 0), 3)
    assert "step_limit=" in error.fix


@pytest.mark.parametrize(
    "loop",
    [
        "while true { }",
        "for j in 0..u64.MAX { b[global_id.x] += 1; barrier(); }",
        "var tries = 0; while atomic_load(b, 0) == 0 { tries += 1; }",
        "while workgroup_id.x > 2 { for j in 0..local_id.x % 3 { } }",
    ],
)
def test_the_default_stops_an_endless_loop_in_any_grid(loop, impatient):
    fault(
        "step-limit",
        f"kernel k(b: inout u32[]) workgroup(256) {{ {loop} }}",
        zeros(9),
        grid=(2**31 - 1, 1, 1),
    )


def test_workgroups_that_were_set_aside_finish(impatient):
    text = """kernel k(b: inout u64[]) workgroup(64) {
        var sum = global_id.x;
        for j in 0..1500 { sum += j; barrier(); }
        b[global_id.x] = sum;
    }"""
    run(text, b := zeros(256, "u8"), grid=4)
    assert b.tolist() == [i + 1500 * 1499 // 2 for i in range(256)]


def test_a_spin_on_a_plain_flag_is_a_race(impatient):
    text = "kernel k(b: inout u32[]) workgroup(2) { if local_id.x == 0 { while b[0] == 0 { } } b[0] = 1; }"
    fault("race", text, zeros(1))
