"""Tiles, tensors, phase barriers and warpgroup products, on every device that has them."""

import re

import numpy as np
import pytest
from tensor.launching import (
    ROOT,
    assert_same_bits,
    block_of,
    numbered,
    product,
    run,
    small_integers,
    wide_floats,
)

import vyre_py as vy

LOAD = """
type T = bf16;
const ROWS = 8;
const COLS = 64;
kernel k(m: u32, n: i64, corners: in u64[], x: in T[] tensor(m, n), y: out T[]) workgroup(128) {
    shared tiles: tile(T, ROWS, COLS)[2];
    shared landed: phase_barrier(1);
    let block = workgroup_id.x;
    if local_id.x == 5 { tile_load(tiles[block % 2], x, corners[2 * block], corners[2 * block + 1], landed); }
    wait(landed, 1);
    for i in local_id.x..ROWS * COLS step 128 {
        y[2 * block * ROWS * COLS + i] = tiles[block % 2][i / COLS][i % COLS];
    }
    for i in local_id.x * 4..ROWS * COLS step 512 {
        store(y, (2 * block + 1) * ROWS * COLS + i, load(tiles[block % 2][i / COLS], i % COLS + 2, 4));
    }
}
"""
STORE = """
type T = bf16;
const ROWS = 8;
const COLS = 64;
kernel k(row: u64, col: u64, x: in T[], y: out T[] tensor(30, 136)) workgroup(128) {
    shared t: tile(T, ROWS, COLS);
    for i in local_id.x..ROWS * COLS / 2 step 128 { t[i / COLS][i % COLS] = x[i]; }
    for i in ROWS * COLS / 2 + local_id.x * 8..ROWS * COLS step 1024 {
        store(t[i / COLS], i % COLS, load(x, i, 8));
    }
    async_fence();
    barrier();
    if local_id.x == 127 { tile_store(y, row, col, t); }
}
"""
TILES = [("bf16", 8, 64), ("f16", 24, 128), ("f32", 8, 32), ("u32", 16, 96)]
CORNERS = [(0, 0), (3, 8), (27, 120), (30, 0), (0, 136), (2**32 + 1, 0), (0, 2**32)]


@pytest.mark.parametrize(("type", "rows", "cols"), TILES)
def test_ordinary_loads_see_a_loaded_tile(hopper, type, rows, cols):
    x = numbered((30, 136), type)
    y = np.ones((len(CORNERS), 2, rows, cols), x.dtype)
    run(hopper, LOAD, 30, 136, np.array(CORNERS, np.uint64), x, y, grid=len(y), T=type, ROWS=rows, COLS=cols)
    blocks = [block_of(x, *corner, rows, cols) for corner in CORNERS]
    assert_same_bits(y, np.array([[block, block_of(block, 0, 2, rows, cols)] for block in blocks]))


@pytest.mark.parametrize(("type", "rows", "cols"), TILES)
def test_a_stored_tile_holds_the_ordinary_stores_and_is_clipped(hopper, type, rows, cols):
    x = numbered((rows, cols), type)
    for row, col in CORNERS:
        y = np.zeros((31, 136), x.dtype)
        run(hopper, STORE, row, col, x, y, T=type, ROWS=rows, COLS=cols)
        assert_same_bits(y, block_of(block_of(x, -row, -col, 30, 136), 0, 0, 31, 136))


ADD = STORE.replace("y: out", "y: inout").replace("tile_store(", "tile_add(")


def test_an_added_tile_rounds_as_plus_does_and_is_clipped(hopper):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(shape, np.float32) for shape in ((8, 32), (31, 136)))
    x[:2] *= 2.0**-127  # The sums of these rows are subnormal, or have a subnormal term.
    y[25:27] *= 2.0**-127
    x[2, :4], y[27, 120:124] = [-0.0, 0.0, np.inf, 3e38], [-0.0, -0.0, 1, 3e38]
    expected = y.copy()
    with np.errstate(over="ignore"):
        expected[25:30, 120:] += x[:5, :16]
    run(hopper, ADD, 25, 120, x, y, T="f32", COLS=32)
    assert_same_bits(y, expected)


@pytest.mark.parametrize("bounds", ["zero", "unchecked"])
@pytest.mark.parametrize("type", ["f16", "f32"])
def test_copies_and_fragments_work_on_tiles(hopper, type, bounds):
    text = """
    type T = f16;
    const WIDE = 8;
    kernel k(x: in T[], y: out T[] tensor(128, 64)) workgroup(128) {
        shared source: tile(T, 64, 128);
        shared flipped: tile(T, 128, 64);
        for i in local_id.x * WIDE..64 * 128 step 128 * WIDE {
            async_copy(source[i / 128], i % 128, x, i, WIDE);
        }
        async_commit();
        async_wait(0);
        warpgroup_barrier();
        for col in 0..128 step 16 {
            let row = subgroup_id * 16;
            store_fragment(flipped, col, row, load_fragment_a(transposed(source), row, col));
        }
        async_fence();
        warpgroup_barrier();
        if local_id.x == 0 { tile_store(y, 0, 0, flipped); }
    }"""
    x = numbered((64, 128), type)
    y = np.zeros((128, 64), x.dtype)
    run(hopper, text, x, y, bounds=bounds, T=type, WIDE=16 // x.itemsize)
    assert_same_bits(y, x.T)


def test_a_tensor_is_updated_in_place_through_two_tiles_in_turn(hopper):
    text = """kernel k(y: inout u32[] tensor(40, 32)) workgroup(128) {
        shared tiles: tile(u32, 8, 32)[2];
        for s in 0..5 {
            if local_id.x == 0 { tile_store_wait(1); }
            warpgroup_barrier();
            for i in local_id.x..256 step 128 { tiles[s % 2][i / 32][i % 32] = y[s * 256 + 255 - i] + 1; }
            async_fence();
            warpgroup_barrier();
            if local_id.x == 0 { tile_store(y, s * 8, 0, tiles[s % 2]); }
        }
    }"""
    y = numbered((5, 256), "u32")
    expected = y[:, ::-1] + 1
    run(hopper, text, y)
    assert_same_bits(y, expected)


PRODUCT = """
type T = bf16;
const N = 64;
const K = 64;
const STEPS = 2;
const FLIP_A = false;
const FLIP_B = false;
const A_ROWS = 64;
const A_COLS = 64;
const B_ROWS = 64;
const B_COLS = 64;
fn add(sums: inout accumulator(64, N), a: in tile(T, A_ROWS, A_COLS), b: in tile(T, B_ROWS, B_COLS)) {
    mma_async(sums, transposed(a, FLIP_A), transposed(b, FLIP_B));
}

kernel k(
    a: in T[] tensor(STEPS * A_ROWS, A_COLS),
    b: in T[] tensor(STEPS * B_ROWS, B_COLS),
    c: in f32[],
    y: out f32[],
) workgroup(128) {
    shared left: tile(T, A_ROWS, A_COLS)[STEPS];
    shared right: tile(T, B_ROWS, B_COLS)[STEPS];
    shared landed: phase_barrier(2)[STEPS];
    if local_id.x < STEPS {
        tile_load(left[local_id.x], a, local_id.x * A_ROWS, 0, landed[local_id.x]);
        tile_load(right[local_id.x], b, local_id.x * B_ROWS, 0, landed[local_id.x]);
    }
    var sums: accumulator(64, N);
    var again: f32[N / 16][8];
    let row = subgroup_id * 16;
    unroll for j in 0..N / 16 {
        unroll for e in 0..8 {
            let at = (row + lane_id / 4 + e / 2 % 2 * 8) * N + j * 16 + lane_id % 4 * 2 + e % 2 + e / 4 * 8;
            sums[j][e] = c[at];
            again[j][e] = c[at];
        }
    }
    for s in 0..STEPS {
        wait(landed[s], 1);
        add(sums, left[s], right[s]);
    }
    mma_wait(0);
    for s in 0..STEPS {
        for at in 0..K step 16 {
            let x = load_fragment_a(
                transposed(left[s], FLIP_A), select(FLIP_A, at, row), select(FLIP_A, row, at),
            );
            for j in 0..N / 16 {
                let w = load_fragment_b(
                    transposed(right[s], FLIP_B), select(FLIP_B, 16 * j, at), select(FLIP_B, at, 16 * j),
                );
                store(again[j], 0, mma(x, w, load(again[j], 0, 8)));
            }
        }
    }
    unroll for j in 0..N / 16 {
        unroll for e in 0..8 {
            let at = (row + lane_id / 4 + e / 2 % 2 * 8) * N + j * 16 + lane_id % 4 * 2 + e % 2 + e / 4 * 8;
            y[at] = sums[j][e];
            y[64 * N + at] = again[j][e];
        }
    }
}
"""


def both_products(device, type, a, b, c, depth, flip_a=False, flip_b=False):
    """`c + a @ b` through mma_async, and through mma."""
    steps, n = len(b) // depth, b.shape[1]
    left, right = a.reshape(64, steps, depth).swapaxes(0, 1), b.reshape(steps, depth, n)
    left, right = (
        np.ascontiguousarray(x.swapaxes(1, 2) if f else x) for x, f in ((left, flip_a), (right, flip_b))
    )
    shapes = dict(
        zip(("A_ROWS", "A_COLS", "B_ROWS", "B_COLS"), left.shape[1:] + right.shape[1:], strict=True)
    )
    y = np.zeros((2, 64, n), np.float32)
    run(
        device,
        PRODUCT,
        left,
        right,
        c,
        y,
        T=type,
        N=n,
        K=depth,
        STEPS=steps,
        FLIP_A=flip_a,
        FLIP_B=flip_b,
        **shapes,
    )
    return y


@pytest.mark.parametrize(
    ("type", "n", "depth", "flip_a", "flip_b"),
    [
        ("bf16", 128, 128, False, False),
        ("f16", 48, 128, False, True),
        ("f16", 256, 16, True, False),
        ("bf16", 16, 128, True, True),
        ("bf16", 64, 48, True, False),
    ],
)
def test_products_of_tiles_in_every_transposition(hopper, type, n, depth, flip_a, flip_b):
    a, b = small_integers((64, 2 * depth), type), small_integers((2 * depth, n), type)
    c = small_integers((64, n), "f32")
    expected = product(a, b) + c
    assert_same_bits(both_products(hopper, type, a, b, c, depth, flip_a, flip_b), np.array([expected] * 2))


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_mma_and_mma_async_round_alike_on_every_device(hopper, type):
    a, b, c = wide_floats((64, 128), type), wide_floats((128, 64), type), wide_floats((64, 64), "f32")
    a[0, 0], a[1, 1], c[2, 2] = np.inf, np.nan, -np.inf
    y = both_products(hopper, type, a, b, c, 64)
    assert_same_bits(y[0], y[1])
    assert_same_bits(y, both_products("reference", type, a, b, c, 64))
    assert (y[0, 3:] != product(a[3:], b) + c[3:]).any()


def test_products_give_the_recorded_bits(hopper):
    recorded = np.load(ROOT / "tests/data/hopper_wgmma.npz")
    x, w = np.tile(recorded["x"].view(np.float16), (4, 1)), np.tile(recorded["w"].view(np.float16), 4)
    y = both_products(hopper, "f16", x, w, np.zeros((64, 64), np.float32), 64)
    assert_same_bits(y, np.tile(recorded["y"], (2, 4, 4)))


def test_an_older_product_is_read_while_a_newer_one_runs(hopper):
    text = """kernel k(x: in f16[] tensor(64, 64), y: out f32[]) workgroup(128) {
        shared t: tile(f16, 64, 64);
        shared result: f32[64][128];
        shared landed: phase_barrier(1);
        if local_id.x == 0 { tile_load(t, x, 0, 0, landed); }
        wait(landed, 1);
        var first: accumulator(64, 64);
        var second: accumulator(64, 64);
        mma_async(first, t, t);
        mma_async(second, t, transposed(t));
        mma_wait(1);
        unroll for j in 0..4 { store_fragment(result, subgroup_id * 16, 16 * j, load(first[j], 0, 8)); }
        mma_wait(0);
        unroll for j in 0..4 { store_fragment(result, subgroup_id * 16, 64 + 16 * j, load(second[j], 0, 8)); }
        barrier();
        for row in 0..64 { y[row * 128 + local_id.x] = result[row][local_id.x]; }
    }"""
    x, y = small_integers((64, 64), "f16"), np.zeros((64, 128), np.float32)
    run(hopper, text, x, y)
    assert_same_bits(y, np.hstack([product(x, x), product(x, x.T)]))


def test_warpgroups_pass_ordinary_data_through_phases_and_trade_registers(hopper):
    text = """
    fn hand_over(ready: inout phase_barrier(128)) { arrive(ready); }
    kernel k(x: in u32[], y: out u32[]) workgroup(64, 6) {
        shared box: u32[128];
        shared full: phase_barrier(128);
        shared empty: phase_barrier(256);
        let me = local_id.y % 2 * 64 + local_id.x;
        if warpgroup_id < 2 {
            set_registers(232);
            var sum = u32(warpgroup_id);
            for round in 0..5 {
                wait(full, round + 1);
                sum = sum * 3 + box[127 - me];
                arrive(empty);
            }
            y[(workgroup_id.x * 2 + warpgroup_id) * 128 + me] = sum;
        } else {
            set_registers(40);
            for round in 0i32..5 {
                wait(empty, round);
                box[me] = x[u64(round) * 128 + me];
                hand_over(full);
            }
        }
    }"""
    x, y = numbered((5, 128), "u32"), np.zeros((3, 2, 128), np.uint32)
    run(hopper, text, x, y, grid=3)
    expected = sum(3 ** (4 - s) * x[s, ::-1] for s in range(5))
    assert_same_bits(y, np.array([[expected, expected + 3**5]] * 3))


CROWDED = """
const LAPS = 64;
const STAGES = 8;
kernel k(rows: u32, x: in u32[] tensor(rows, 32), far: in u32[], sums: out u32[]) workgroup(256) {
    shared tiles: tile(u32, 32, 32)[STAGES];
    shared full: phase_barrier(1)[STAGES];
    shared empty: phase_barrier(1)[STAGES];
    if subgroup_id > 1 {
        for line in local_id.x..16384 step 256 { prefetch(far, (line * 128 + workgroup_id.x) * 32); }
    }
    if subgroup_id == 1 && lane_id == 0 {
        for lap in 0u32..LAPS {
            wait(empty[lap % STAGES], lap / STAGES);
            tile_load(tiles[lap % STAGES], x, lap * 32, 0, full[lap % STAGES]);
        }
    }
    if subgroup_id == 0 {
        var sum = u32x4(0);
        for lap in 0u32..LAPS {
            wait(full[lap % STAGES], lap / STAGES + 1);
            var held: u32[8][4];
            unroll for part in 0..8 { store(held[part], 0, load(tiles[lap % STAGES][lane_id], 4 * part, 4)); }
            subgroup_barrier();
            if lane_id == 0 { arrive(empty[lap % STAGES]); }
            unroll for part in 0..8 { sum += load(held[part], 0, 4); }
        }
        sums[workgroup_id.x * 32 + lane_id] = sum[0] + sum[1] + sum[2] + sum[3];
    }
}
"""


def test_a_load_does_not_overtake_the_reads_that_released_its_tile(hopper):
    """On a GPU the prefetches hold the reads up, but not the arrival that follows them."""
    grid = 128 if hopper == "cuda" else 1
    x, sums = numbered((2048, 32), "u32"), np.zeros((grid, 32), np.uint32)
    run(hopper, CROWDED, len(x), x, np.zeros(grid**2 << 12, np.uint32), sums, grid=grid)
    assert (sums == x.reshape(64, 32, 32).sum(axis=(0, 2))).all()


def test_the_loading_thread_fences_off_the_reads_that_it_has_waited_for():
    ptx = vy.program_to_ptx_for_sm(vy.parse(CROWDED), None, "sm_90a")
    steps = " ".join(re.findall(r"mbarrier\.try_wait|fence\.proxy\.async|cp\.async\.bulk", ptx))
    assert steps.count("fence.proxy.async cp.async.bulk") == steps.count("cp.async.bulk") > 0
    assert "mbarrier.try_wait fence.proxy.async" in steps


def test_a_product_may_leave_out_the_end_of_the_last_panel(hopper):
    text = """
    kernel k(a: in bf16[64, 64] tensor, b: in bf16[64, 128] tensor, c: out f32[64, 80]) workgroup(128) {
        shared left: tile(bf16, 64, 64);
        shared right: tile(bf16, 64, 128);
        shared landed: phase_barrier(2);
        if local_id.x == 0 { tile_load(left, a, 0, 0, landed); tile_load(right, b, 0, 0, landed); }
        wait(landed, 1);
        var sums: accumulator(64, 80);
        mma_async(sums, left, right);
        mma_wait(0);
        unroll for j in 0..5 {
            unroll for e in 0..8 {
                let row = subgroup_id * 16 + lane_id / 4 + e / 2 % 2 * 8;
                c[row, 16 * j + lane_id % 4 * 2 + e % 2 + e / 4 * 8] = sums[j][e];
            }
        }
    }"""
    a, b = (np.random.default_rng(n).integers(-3, 4, (64, n)).astype(vy.bf16.dtype) for n in (64, 128))
    c = np.zeros((64, 80), np.float32)
    run(hopper, text, a, b, c)
    assert np.array_equal(c, a.astype("f") @ b[:, :80].astype("f"))
