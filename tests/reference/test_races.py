"""Races and unwritten reads are named, and correct programs raise nothing."""

import numpy as np
import pytest
from reference.running import fault, run, zeros

from vyre_py.reference import launch


@pytest.fixture(params=["one batch", "a batch each"])
def batches(request, monkeypatch):
    if request.param == "a batch each":
        monkeypatch.setattr(launch, "BATCH_BYTES", 1)


def neighbours(sync, distance):
    return f"""kernel k(out: out u32[]) workgroup(64) {{
        shared tile: u32[2][64];
        tile[1][local_id.x] = u32(global_id.x);
        {sync}
        out[global_id.x] = tile[1][local_id.x ^ {distance}];
    }}"""


def test_the_report_of_a_missing_barrier():
    error = fault("race", neighbours("", 32), zeros(64))
    assert str(error) == (
        "k.vyre:5:28: race on `tile[1][32]`: thread (0, 0, 0) reads it on line 5 and thread (32, 0, 0)"
        " writes it on line 3, and neither happens before the other\n"
        "k.vyre:3:9: the access by thread (32, 0, 0)\n"
        "            tile[1][local_id.x] = u32(global_id.x);\n"
        "            ^\n"
        "k.vyre:5:28: the access by thread (0, 0, 0)\n"
        "            out[global_id.x] = tile[1][local_id.x ^ 32];\n"
        "                               ^\n"
        "Fix: put barrier() between the two"
    )
    assert error.thread == (0, 0, 0)


def test_the_report_says_where_a_loop_lacks_its_second_barrier():
    text = """kernel k(out: inout u32[]) workgroup(64) {
        shared tile: u32[64];
        for j in 0u32..2 {
            tile[local_id.x] = j;
            barrier();
            out[local_id.x] += tile[63 - local_id.x];
        }
    }"""
    assert fault("race", text, zeros(64)).fix == "put barrier() after line 6, before line 4 next runs"


def test_the_report_names_the_calls_that_lead_to_each_access():
    text = """fn put(t: inout u32[64]) { t[local_id.x] = 1; }
    fn get(t: in u32[64]) -> u32 { return t[63 - local_id.x]; }
    fn twice(t: in u32[64]) -> u32 { return 2 * get(t); }
    kernel k(out: out u32[]) workgroup(64) {
        shared tile: u32[64];
        put(tile);
        out[local_id.x] = twice(tile);
    }"""
    message = fault("race", text, zeros(64)).message
    assert "reads it on line 2 (called from line 3, from line 7)" in message
    assert "writes it on line 1 (called from line 6)" in message
    assert "from line 7" in fault("uninitialised", text.replace("put(tile);", ""), zeros(64)).message


@pytest.mark.parametrize(
    ("sync", "distance"),
    [("", 1), ("let s = subgroup_add(1);", 1), ("fence(seq_cst);", 1), ("subgroup_barrier();", 32)],
)
def test_what_does_not_order(sync, distance):
    fault("race", neighbours(sync, distance), zeros(128), grid=2)


@pytest.mark.parametrize(
    ("sync", "distance"),
    [
        ("", 0),
        ("subgroup_barrier();", 31),
        ("barrier();", 63),
        ("let s = workgroup_any(true);", 63),
        ("let s = workgroup_broadcast(1);", 63),
    ],
)
def test_what_orders(sync, distance):
    run(neighbours(sync, distance), out := zeros(128), grid=2)
    assert (out == np.arange(128) ^ distance).all()


def test_checks_can_be_turned_off():
    run(neighbours("", 1), out := zeros(64), checks=False)
    assert (out == np.arange(64) ^ 1).all()


def kernel(body):
    return f"""kernel k(b: inout u32[], flag: inout u32[]) workgroup(64) {{
        let i = global_id.x;
        {body}
    }}"""


@pytest.mark.parametrize(
    "body",
    [
        "b[0] = u32(i);",
        "b[0] += 1;",
        "b[i] = b[i + 1];",
        "store(b, 3 * i, u32x4(u32(i)));",
        "if local_id.x == 0 { b[0] = u32(workgroup_id.x); }",
        "b[i] = 1; barrier(); let v = b[i ^ 64];",
        "let v = b[0]; barrier(); if i == 127 { b[0] = 1; }",
        "let v = b[0]; barrier(); if i == 0 { b[0] = 0; }",
        "let v = b[workgroup_id.x]; subgroup_barrier(); if local_id.x == 63 { b[workgroup_id.x] = 1; }",
        "atomic_add(b, 0, 1); if i == 127 { let v = b[0]; }",
        "if i == 127 { b[0] = 0; } let v = atomic_load(b, 0);",
        "b[0] = 1; if i == 127 { let v = b[0]; }",
        "if i == 0 { b[0] = 1; b[0] = 2; } if i == 1 { b[0] = 2; }",
        "if i == 0 { let v = b[0]; b[0] = 2; } if i == 1 { b[0] = 2; }",
    ],
)
def test_races_on_buffers(body, batches):
    assert "`b[" in fault("race", kernel(body), zeros(512), zeros(1), grid=2).message


@pytest.mark.parametrize(
    ("body", "total"),
    [
        ("b[0] = 7; b[0] = 7;", 7),
        ("b[600] = u32(i);", 0),
        ("atomic_add(b, i % 3, 1); let v = atomic_load(b, 0);", 128),
        ("b[i] = 1; barrier(); b[i ^ 63] += 1;", 256),
        ("b[workgroup_id.x] = 1; barrier(); b[workgroup_id.x] = 2;", 4),
        ("b[i + 1] = b[0] + 1;", 128),
        ("let v = b[0]; let old = atomic_cas(b, 0, 5, 6);", 0),
    ],
)
def test_no_race_on_buffers(body, total, batches):
    run(kernel(body), b := zeros(512), zeros(1), grid=2)
    assert b.sum() == total


def test_the_own_element_is_shared_along_other_axes():
    fault("race", kernel("b[i] += 1;"), zeros(64), zeros(1), grid=(1, 2, 1))


@pytest.mark.parametrize(
    "read", ["let v = s[3];", "s[i] += 1;", "atomic_add(s, 3, 1);", "let v = load(s, 0, 4);"]
)
def test_unwritten_shared_memory(read):
    body = f"shared s: u32[4]; if i < 3 {{ s[i] = 1; }} barrier(); if i == 3 {{ {read} }}"
    error = fault("uninitialised", kernel(body), zeros(1), zeros(1))
    assert "`s[3]`" in error.message
    assert error.thread == (3, 0, 0)


def test_each_workgroup_has_to_write_its_own_shared_memory(batches):
    body = "shared s: u32[1]; if i == 0 { s[0] = 1; } barrier(); b[i] = s[0];"
    assert fault("uninitialised", kernel(body), zeros(128), zeros(1), grid=2).thread == (64, 0, 0)


def test_a_read_that_runs_before_its_write_is_a_race():
    fault(
        "race", kernel("shared s: u32[1]; if i == 0 { b[0] = s[0]; } else { s[0] = 1; }"), zeros(1), zeros(1)
    )


def message_passing(send, receive, receiver_first):
    arms = [
        f"if ticket == 0 {{ b[0] = 42; {send} }}",
        f"if ticket % 40 == 1 {{ {receive} b[ticket] = b[0]; }}",
    ]
    return kernel(
        "let ticket = atomic_add(flag, 1, 1);" + " else ".join(arms[:: -1 if receiver_first else 1])
    )


STORE, SPIN = "atomic_store(flag, 0, 1, {});", "while atomic_load(flag, 0, {}) == 0 {{ }}"


@pytest.mark.parametrize("receiver_first", [False, True])
@pytest.mark.parametrize(
    ("send", "receive"),
    [
        (STORE.format("release"), SPIN.format("acquire")),
        (STORE.format("seq_cst"), SPIN.format("seq_cst")),
        ("fence(release);" + STORE.format("relaxed"), SPIN.format("acquire")),
        (STORE.format("release"), SPIN.format("relaxed") + "fence(acquire);"),
        (
            STORE.format("release"),
            "while atomic_add(flag, 0, 0) == 0 { } atomic_load(flag, 0, acquire);",
        ),
    ],
)
def test_message_passing(send, receive, receiver_first, batches):
    run(message_passing(send, receive, receiver_first), b := zeros(128), zeros(2), grid=2)
    assert b[[1, 41, 81, 121]].tolist() == [42] * 4


@pytest.mark.parametrize(
    ("send", "receive"),
    [
        (STORE.format("relaxed"), SPIN.format("acquire")),
        (STORE.format("release"), SPIN.format("relaxed")),
        (STORE.format("relaxed") + "fence(release);", SPIN.format("acquire")),
        (STORE.format("release"), "fence(acquire);" + SPIN.format("relaxed")),
        (STORE.format("release") + "b[0] = 43;", SPIN.format("acquire")),
        (STORE.format("release"), "let ignored = atomic_load(flag, 0, acquire);"),
    ],
)
def test_broken_message_passing(send, receive):
    fault("race", message_passing(send, receive, False), zeros(128), zeros(2), grid=2)


def locked(acquire, release, memory="b"):
    return kernel(f"""shared s: u32[1];
        if local_id.x == 0 {{ s[0] = 0; }}
        barrier();
        while {acquire} != 0 {{ }}
        {memory}[0] += 1;
        {release};
        barrier();
        if local_id.x == 0 {{ atomic_add(b, 1, s[0]); }}""")


@pytest.mark.parametrize(
    ("acquire", "release", "memory"),
    [
        ("atomic_cas(flag, 0, 0, 1, acquire)", "atomic_store(flag, 0, 0, release)", "b"),
        ("atomic_exchange(flag, 0, 1, acq_rel)", "atomic_exchange(flag, 0, 0, release)", "s"),
    ],
)
def test_a_spin_lock_for_each_thread(acquire, release, memory):
    run(locked(acquire, release, memory), b := zeros(2), zeros(1), grid=2)
    assert b.sum() == 128


@pytest.mark.parametrize(
    "between",
    [
        "if i == 0 { b[0] = 7; }",
        "if i == 9 { b[0] = 7; } subgroup_barrier();",
        "if i == 9 { b[0] = 7; atomic_store(flag, 1, 1, release); }"
        "if i == 0 { while atomic_load(flag, 1, acquire) == 0 { } }",
    ],
)
def test_a_second_release_publishes_what_came_after_the_first(between):
    release = "if i == 0 { atomic_add(flag, 0, 1, release); }"
    receive = "if i == 40 { while atomic_load(flag, 0, acquire) < 2 { } b[1] = b[0]; }"
    run(kernel(release + between + release + receive), b := zeros(2), zeros(2))
    assert b[1] == 7


def test_a_lock_without_ordering():
    text = locked("atomic_cas(flag, 0, 0, 1)", "atomic_store(flag, 0, 0, release)")
    assert "read it with acquire" in fault("race", text, zeros(2), zeros(1)).fix


def test_a_fence_does_not_release_through_the_atomic_of_another_thread():
    body = """if i == 1 { b[0] = 1; fence(seq_cst); }
        barrier();
        if i == 0 { atomic_store(flag, 0, 1); }
        if i == 64 && atomic_load(flag, 0, acquire) == 1 { b[1] = b[0]; }"""
    assert "of its own thread" in fault("race", kernel(body), zeros(2), zeros(1), grid=2).fix


LAST_WORKGROUP = """kernel k(x: in u32[], partial: inout u32[], done: inout u32[], out: inout u32[])
workgroup(32) {
    let sum = subgroup_add(x[global_id.x]);
    var last = false;
    if local_id.x == 0 {
        partial[workgroup_id.x] = sum;
        fence(release);
        last = u64(atomic_add(done, 0, 1)) == num_workgroups.x - 1;
        fence(acquire);
    }
    if workgroup_any(last) {
        for j in local_id.x..num_workgroups.x step 32 { atomic_add(out, 0, partial[j]); }
        if local_id.x == 0 { done[0] = 0; }
    }
}"""


def test_the_last_workgroup_reduces(batches):
    run(LAST_WORKGROUP, np.arange(1280, dtype=np.uint32), zeros(40), zeros(1), out := zeros(1), grid=40)
    assert out[0] == 1280 * 1279 // 2


@pytest.mark.parametrize("missing", ["fence(release);", "fence(acquire);"])
def test_the_last_workgroup_without_a_fence(missing):
    error = fault(
        "race", LAST_WORKGROUP.replace(missing, ""), zeros(128), zeros(4), zeros(1), zeros(1), grid=4
    )
    assert "`partial[" in error.message


LOOK_BACK = """kernel k(x: inout u32[], sums: inout u32[], state: inout u32[], tickets: inout u32[])
workgroup(32) {
    var ticket = 0u32;
    if local_id.x == 0 { ticket = atomic_add(tickets, 0, 1); }
    let tile = u64(workgroup_broadcast(ticket));
    let scanned = subgroup_scan_add(x[32 * tile + local_id.x]);
    if local_id.x == 31 { sums[2 * tile] = scanned; }
    barrier();
    if local_id.x == 0 { atomic_store(state, tile, 1, release); }
    var before = 0u32;
    var look = tile;
    while look > 0 {
        look -= 1;
        var seen = 0u32;
        if WAITERS { while seen == 0 { seen = atomic_load(state, look, acquire); } }
        let found = u64(workgroup_broadcast(seen));
        before += sums[2 * look + found - 1];
        if found == 2 { break; }
    }
    if local_id.x == 31 {
        sums[2 * tile + 1] = before + scanned;
        atomic_store(state, tile, 2, release);
    }
    x[32 * tile + local_id.x] = before + scanned;
}"""


@pytest.mark.parametrize("waiters", ["true", "local_id.x == 0"])
def test_a_single_pass_scan(waiters, batches):
    x = np.arange(32 * 20, dtype=np.uint32)
    expected = x.cumsum()
    run(LOOK_BACK.replace("WAITERS", waiters), x, zeros(40), zeros(20), zeros(1), grid=20)
    assert (x == expected).all()


@pytest.mark.parametrize("missing", ["barrier();", ", acquire", ", release"])
def test_a_broken_scan(missing):
    text = LOOK_BACK.replace("WAITERS", "local_id.x == 0").replace(missing, "")
    fault("race", text, zeros(128), zeros(8), zeros(4), zeros(1), grid=4)


@pytest.mark.parametrize("silent", [None, 0, 17, 63])
def test_every_reader_must_release_before_the_write(silent):
    body = f"""let v = b[0];
        if i == {99 if silent is None else silent} {{ atomic_add(flag, 0, 1); }}
        else {{ atomic_add(flag, 0, 1, release); }}
        if i == 5 {{ while atomic_load(flag, 0, acquire) < 64 {{ }} b[0] = 1; }}"""
    if silent is None:
        run(kernel(body), b := zeros(1), zeros(1))
        assert b[0] == 1
    else:
        assert f"thread ({silent}, 0, 0) reads" in fault("race", kernel(body), zeros(1), zeros(1)).message


@pytest.mark.parametrize(
    "body",
    [
        "if atomic_add(flag, 0, 1) == 0 && i != 0 { b[0] = 1; } if i == 0 { b[0] = 2; }",
        "if i == 0 { atomic_store(flag, 0, 1); b[0] = 1; }\n"
        "if i == 1 && atomic_load(flag, 0) == 0 { b[0] = 2; }",
        "let v = b[i]; b[atomic_add(flag, 0, 1)] = v + 1;",
        "atomic_store(flag, 0, u32(i)); barrier(); if flag[0] != 63 { b[0] = u32(i); }",
        "atomic_max(flag, 1, atomic_add(flag, 0, 1) ^ u32(i)); barrier(); if flag[1] > 0 { b[0] = u32(i); }",
    ],
)
def test_a_race_that_only_another_schedule_reaches(body):
    assert "another order" in fault("race", kernel(body), zeros(64), zeros(2)).fix


def test_compaction_into_another_buffer_is_no_race():
    run(kernel("b[atomic_add(flag, 0, 1)] = u32(i);"), b := zeros(128), zeros(1), grid=2)
    assert sorted(b) == list(range(128))


def queue(slots, credit, producer_first):
    arms = [
        f"""if i == 0 {{ for j in 0u32..100 {{
            while j - atomic_load(flag, 1, acquire) >= {credit} {{ }}
            b[j % {slots}] = j;
            atomic_store(flag, 0, j + 1, release);
        }} }}""",
        f"""if i == 32 {{ for j in 0u32..100 {{
            while atomic_load(flag, 0, acquire) <= j {{ }}
            b[{slots}] += b[j % {slots}];
            atomic_store(flag, 1, j + 1, release);
        }} }}""",
    ]
    return kernel("\n".join(arms[:: 1 if producer_first else -1]))


@pytest.mark.parametrize(("slots", "producer_first"), [(4, False), (32, True)])
def test_a_producer_may_run_as_far_ahead_as_it_is_allowed(slots, producer_first):
    run(queue(slots, slots, producer_first), b := zeros(slots + 1), zeros(2))
    assert b[slots] == sum(range(100))
    fault("race", queue(slots, slots + 1, producer_first), zeros(slots + 1), zeros(2))
