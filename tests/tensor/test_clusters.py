"""Clusters: their barrier, each other's shared memory and phase barriers, and multicast tile loads."""

import numpy as np
import pytest
from tensor.launching import assert_same_bits, block_of, changed, fault, numbered, run

import vyre_py as vy
from vyre_py.ir.signature import read_signatures
from vyre_py.testing import assert_matches_reference

GATHER = """
const N = 3;
kernel k(x: in u32[], y: out u32[]) workgroup(128) cluster(N) {
    shared own: u32[128];
    shared given: u32[N][256];
    let at = (workgroup_id.y * num_workgroups.x + workgroup_id.x) * 128 + local_id.x;
    own[local_id.x] = x[at];
    for rank in 0..N { cluster_store(rank, given[cluster_rank], 2 * local_id.x, u32x2(x[at], u32(rank))); }
    cluster_barrier();
    var total = 0u32;
    for rank in 0..N { total += given[rank][2 * local_id.x] + given[rank][2 * local_id.x + 1]; }
    y[2 * at] = total;
    y[2 * at + 1] = cluster_load((cluster_rank + 1) % N, own, local_id.x + 1, 1);
}"""

MESSAGE = """
kernel k(y: out u32[]) workgroup(128) cluster(2) {
    shared box: u32[128];
    shared sent: phase_barrier(128);
    cluster_store(1 - cluster_rank, box, 127 - local_id.x, u32(global_id.x));
    cluster_arrive(1 - cluster_rank, sent);
    wait(sent, 1);
    y[global_id.x] = box[local_id.x];
}"""

# Rank 0 loads two blocks in turn, for itself and for rank 2.
MULTICAST = """
const RANKS = 5;
kernel k(x: in u16[] tensor(12, 64), y: out u16[]) workgroup(128) cluster(3) {
    shared block: tile(u16, 8, 64);
    shared full: phase_barrier(1);
    shared empty: phase_barrier(256);
    if cluster_rank == 1 { return; }
    for i in 0..2 {
        if cluster_rank == 0 && local_id.x == 0 {
            wait(empty, i);
            tile_multicast(RANKS, block, x, 8 * i, 0, full);
        }
        wait(full, i + 1);
        let at = 4 * local_id.x;
        store(y, (2 * workgroup_id.x + i) * 512 + at, load(block[at / 64], at % 64, 4));
        cluster_arrive(0, empty);
    }
}"""


def ptx_of(text, sm="sm_90a"):
    return vy.program_to_ptx_for_sm(vy.parse(text), None, sm)


def gather_arguments(workgroups):
    return numbered((workgroups * 128,), "u32"), np.zeros(workgroups * 256, np.uint32)


def multicast_arguments():
    return numbered((12, 64), "u16"), np.zeros((3, 2, 8, 64), np.uint16)


@pytest.mark.parametrize("size", [1, 3])
def test_workgroups_read_and_write_each_others_memory(hopper, size):
    x, y = gather_arguments(4 * size)
    run(hopper, GATHER, x, y, grid=(2 * size, 2), N=size)
    x, y = x.reshape(4, size, 128), y.reshape(4, size, 128, 2)
    assert (y[..., 0] == x.sum(axis=1, keepdims=True) + size * np.arange(size)[:, None]).all()
    following = np.roll(x, -1, axis=1)
    assert (y[..., :-1, 1] == following[..., 1:]).all()
    assert not y[..., -1, 1].any()


def test_an_arrival_releases_to_another_workgroup(hopper):
    y = np.zeros(512, np.uint32)
    run(hopper, MESSAGE, y, grid=4)
    assert (y == np.arange(512) ^ 255).all()


def test_a_multicast_fills_the_workgroups_that_it_names(hopper):
    x, y = multicast_arguments()
    run(hopper, MULTICAST, x, y, grid=3)
    blocks = np.array([block_of(x, row, 0, 8, 64) for row in (0, 8)])
    assert_same_bits(y, np.array([blocks, 0 * blocks, blocks]))


def test_memory_outlasts_a_workgroup_that_returns(hopper):
    text = """
    kernel k(y: out u32[]) workgroup(128) cluster(2) {
        shared own: u32[128];
        own[local_id.x] = u32(global_id.x);
        cluster_barrier();
        if cluster_rank == 1 { return; }
        for i in 0..3 { y[128 * i + local_id.x] = cluster_load(1, own, local_id.x, 1); }
    }"""
    y = np.zeros((3, 128), np.uint32)
    run(hopper, text, y, grid=2)
    assert (y == np.arange(128, 256)).all()


def test_a_grid_is_whole_clusters(hopper):
    with vy.compile(vy.parse(MESSAGE), device=hopper) as module:
        y = vy.DeviceArray.zeros(512, "u32", hopper)
        module["k"](y, grid=2)
        with pytest.raises(vy.LaunchError, match=r"3 workgroups along x.*clusters of 2"):
            module["k"](y, grid=3)


@pytest.mark.parametrize(
    ("old", "new", "kind", "words"),
    [
        ("cluster_barrier();", "barrier();", "race", "put cluster_barrier()"),
        (
            "var total",
            "if cluster_rank > 0 { cluster_barrier(); } var total",
            "deadlock",
            "rest of its cluster",
        ),
        ("own, local_id.x + 1, 1);", "own, local_id.x, 1); barrier(); own[local_id.x] = 0;", "race", "`own["),
        ("own[local_id.x] = x[at];", "if cluster_rank > 0 { own[local_id.x] = 1; }", "uninitialised", "own"),
        ("(cluster_rank + 1) % N", "cluster_rank + 1", "bounds", "the rank 3, in a cluster of 3"),
        ("(cluster_rank + 1) % N", "i32(cluster_rank) - 1", "bounds", "the rank -1"),
    ],
)
def test_faults_of_accesses(old, new, kind, words):
    assert words in str(fault(kind, changed(GATHER, old, new), *gather_arguments(3), grid=3))


def test_a_cluster_barrier_does_not_order_two_clusters():
    text = """
    kernel k(y: inout u32[]) workgroup(128) cluster(2) {
        y[global_id.x] = 1;
        cluster_barrier();
        y[global_id.x ^ AWAY] += 1;
    }"""
    y = np.zeros(512, np.uint32)
    run("reference", text.replace("AWAY", "128"), y, grid=4)
    assert (y == 2).all()
    assert "grid_barrier" in fault("race", text.replace("AWAY", "256"), y, grid=4).fix


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("RANKS = 5", "RANKS = 13", "bounds"),
        ("RANKS = 5", "RANKS = 1", "deadlock"),
        ("0..2 {", "0..2 - cluster_rank / 2 {", "not-waited"),
    ],
)
def test_faults_of_multicasts(old, new, kind):
    fault(kind, changed(MULTICAST, old, new), *multicast_arguments(), grid=3)


def test_a_multicast_waits_for_the_readers_in_every_workgroup():
    text = changed(MULTICAST, "cluster_arrive(0, empty);", "if cluster_rank == 0 { arrive(empty); }")
    text = changed(text, "let at", "if cluster_rank == 2 { cluster_arrive(0, empty); } let at")
    assert "the read by thread (256, 0, 0)" in str(fault("in-use", text, *multicast_arguments(), grid=3))


def test_the_signature_and_the_ptx_have_the_cluster():
    ptx = ptx_of(MESSAGE)
    assert ptx.startswith("// vyre-signature 2") and ".reqnctapercluster 2, 1, 1" in ptx
    assert read_signatures(ptx)["k"].cluster == 2
    y = np.zeros(256, np.uint32)
    vy.load_ptx(ptx, "sim:sm_90a", checks=True)["k"](y, grid=2)
    assert (y == np.arange(256)[::-1]).all()


@pytest.mark.parametrize(
    ("body", "meets_at_end"),
    [
        ("STORE cluster_barrier();", False),
        ("cluster_barrier(); STORE", True),
        ("STORE if workgroup_id.y == 1 { cluster_barrier(); }", True),
        ("STORE if workgroup_id.y == 1 { return; } cluster_barrier();", True),
    ],
)
def test_no_barrier_is_added_where_the_kernels_own_follows_every_remote_access(body, meets_at_end):
    body = body.replace("STORE", "cluster_store(1 - cluster_rank, box, local_id.x, 7u32);")
    head = "kernel k(y: in u32[]) workgroup(128) cluster(2) { shared box: u32[128];"
    # One more is at the start.
    assert ptx_of(f"{head} {body} }}").count("barrier.cluster.wait") == 2 + meets_at_end


def test_only_ordinary_accesses_make_arrivals_wide():
    """The simulator's checks take the scope of a phase barrier on trust."""
    tiles_alone = "\n".join(line for line in MULTICAST.split("\n") if "store(y" not in line)
    reads_the_tile = changed(
        tiles_alone, "wait(full, i + 1);", 'wait(full, i + 1); print("{}", block[0][0]);'
    )
    writes_a_buffer = changed(tiles_alone, "wait(full, i + 1);", "wait(full, i + 1); y[0] = 1;")
    for text, is_wide in (
        (tiles_alone, False),
        (reads_the_tile, True),
        (writes_a_buffer, True),
        (MESSAGE, True),
    ):
        ptx = ptx_of(text)
        assert ("mbarrier.arrive.release.cluster" in ptx, ".acquire.cluster" in ptx) == (is_wide, is_wide)


@pytest.mark.parametrize(
    ("attribute", "body", "sm", "words"),
    [
        ("cluster(9)", "", "sm_90a", "give 1 to 8"),
        ("cluster(2)", "", "sm_80", "`cluster` needs sm_90a"),
        ("cluster(2)", "grid_barrier();", "sm_90a", "both a cluster and a grid_barrier()"),
        ("cluster(2)", 'trap("no");', "sm_90a", "with a cluster cannot trap"),
        ("cluster(2)", "if local_id.x == 0 { cluster_barrier(); }", "sm_90a", "may disagree"),
        ("cluster(2)", "shared t: tile(u32, 8, 32); cluster_store(0, t[0], 0, 1);", "sm_90a", "plain shared"),
        ("cluster(2)", "cluster_store(0, y, 0, 1);", "sm_90a", "needs a shared array"),
        ("cluster(2)", "shared s: u32[8]; y[0] = cluster_load(0, s, 0, 5)[0];", "sm_90a", "cannot be 5"),
        ("cluster(2)", "shared s: u32[8]; cluster_store(0, s, 0, 1.5f32);", "sm_90a", "what is stored"),
    ],
)
def test_refusals(attribute, body, sm, words):
    with pytest.raises(vy.ValidationError) as caught:
        ptx_of(f"kernel k(y: out u32[]) workgroup(128) {attribute} {{ {body} }}", sm)
    assert words in str(caught.value)


def test_a_kernel_with_a_cluster_is_not_cut():
    """Its chunks would give `cluster_rank` another value."""
    text = "kernel k(y: out u64[]) workgroup(128) cluster(2) { y[global_id.x] = cluster_rank; }"
    with pytest.raises(vy.ValidationError, match="form clusters"):
        vy.tune_chunks(vy.parse(text), "sm_90a", 1)


def test_made_up_launches_are_whole_clusters():
    assert_matches_reference(vy.parse(MESSAGE))


def test_the_builder_and_python_kernels():
    b = vy.Builder()
    with b.kernel("k", {"y": "out u32[]"}, workgroup=128, cluster=2) as (y,):
        y[b.global_id.x] = b.u32(b.cluster_rank)
    assert "workgroup(128) cluster(2)" in str(b.build())

    @vy.kernel(workgroup=128, cluster=2)
    def swap(cluster_rank: vy.u32, y: vy.Out[vy.u32]):
        box = vy.shared(vy.u32, 128)
        vy.cluster_store(1 - vy.cluster_rank, box, vy.local_id.x, vy.u32(vy.global_id.x) + cluster_rank)
        vy.cluster_barrier()
        y[vy.global_id.x] = box[vy.local_id.x] + vy.cluster_load(vy.cluster_rank, box, 0, 1)

    y = np.zeros(256, np.uint32)
    swap(1, y, grid=2, device="cpu")
    assert (y == (np.arange(256) ^ 128) + np.repeat([130, 2], 128)).all()
