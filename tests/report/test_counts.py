"""Expected counts are worked out by hand, from 32-byte sectors and 32 banks of 4 bytes."""

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.report.document import document
from vyre_py.report.kernels import Reporter
from vyre_py.simulator import Memory, launch, parse_ptx


def report(text, *arguments, grid=None):
    reporter = Reporter(vy.parse(text))
    made = reporter.report("k", arguments or None, grid)
    return document(reporter.descriptor.target, [made], reporter.sources)["kernels"]["k"]


def line(data, number):
    return next(each for each in data["lines"] if each["line"] == number)


@pytest.mark.parametrize(
    ("type", "index", "sectors", "least", "advice"),
    [
        ("f32", "i", 4, 4, None),
        ("f32", "31 - i % 32", 4, 4, None),
        ("f32", "workgroup_id.x", 1, 1, None),
        ("u8", "i", 1, 1, None),
        ("f64", "i", 8, 8, None),
        ("f32", "i + 1", 5, 4, "straddle"),
        ("f32", "2 * i", 8, 4, "8 bytes apart: move a lane's elements with one vector"),
        ("f32", "1024 * i", 32, 4, "4096 bytes apart: let local_id.x"),
        ("f32", "(i % 32) * (i % 32) * 8", 32, 4, "scattered"),
    ],
)
def test_sectors(type, index, sectors, least, advice):
    data = report(f"""kernel k(x: in {type}[], y: out {type}[]) workgroup(64) {{
        let i = global_id.x;
        y[i] = x[{index}];
    }}""")
    load = line(data, 3)["global"]["load"]
    assert (load["requests"], load["sectors_per_request"]) == (8, sectors)
    assert load["least_sectors_per_request"] == least
    assert advice in load["advice"] if advice else load["advice"] is None
    assert data["worst_bank_conflict"] == 1


@pytest.mark.parametrize(("columns", "ways"), [(32, 32), (33, 1), (34, 2), (40, 8)])
@pytest.mark.parametrize(
    "read",
    [
        "y[global_id.x] = tile[local_id.x][workgroup_id.x];",
        "for c in 0..32 { y[c * 32 + local_id.x] = tile[local_id.x][c]; }",
    ],
)
def test_a_tile_read_by_column(columns, ways, read):
    data = report(f"""kernel k(y: out f32[]) workgroup(32) {{
        shared tile: f32[32][{columns}];
        for r in 0..32 {{ tile[r][local_id.x] = 1.0; }}
        barrier();
        {read}
    }}""")
    assert data["worst_bank_conflict"] == ways
    assert line(data, 3)["shared"]["store"]["ways"] == 1
    advice = line(data, 5)["shared"]["load"]["advice"]
    assert (
        f"pad each row by 4 bytes, so that they are {4 * columns + 4} apart" in advice
        if ways > 1
        else not advice
    )


@pytest.mark.parametrize(
    ("type", "value", "ways", "wavefronts"),
    [
        ("f32", "s[3]", 1, 1),
        ("f32", "s[i / 2]", 1, 1),
        ("f32", "s[i % 2 * 32]", 2, 2),
        ("u8", "s[i]", 1, 1),
        ("u8", "s[i * 8]", 2, 2),
        ("f64", "s[i]", 1, 2),
        ("f64", "s[2 * i]", 2, 4),
        ("f64", "s[i % 16 + i / 16 * 32]", 1, 2),
        ("f64", "s[3]", 1, 1),
        ("f32", "total(load(s, 4 * i, 4))", 1, 4),
        ("f32", "total(load(s, 8 * i, 4))", 2, 8),
        ("f32", "total(load(s, 32 * i, 4))", 8, 32),
        ("f32", "total(load(s, i / 2 * 4, 4))", 1, 2),
        # The assembler makes one load of each four.
        ("f32", "s[4 * i] + s[4 * i + 1] + s[4 * i + 2] + s[4 * i + 3]", 1, 4),
        ("f32", "s[32 * i] + s[32 * i + 1] + s[32 * i + 2] + s[32 * i + 3]", 32, 32),
        ("f32", "s[i] + s[i + 1] + s[i + 2] + s[i + 3]", 1, 4),
    ],
)
def test_shared_loads(type, value, ways, wavefronts):
    data = report(f"""kernel k(x: in {type}[], y: out {type}[]) workgroup(32) {{
        shared s: {type}[1024];
        let i = local_id.x;
        s[i] = x[i];
        barrier();
        y[i] = {value};
    }}
    fn total(v: f32x4) -> f32 {{ return v[0] + v[1] + v[2] + v[3]; }}""")
    load = line(data, 6)["shared"]["load"]
    assert (load["ways"], load["wavefronts"]) == (ways, wavefronts)


@pytest.mark.parametrize(("columns", "copy", "fragment"), [(16, 1, 2), (24, 2, 1), (64, 4, 8)])
def test_copies_and_fragments(columns, copy, fragment):
    data = report(f"""kernel k(x: in f16[] align(16), y: out f16[] align(16)) workgroup(32) {{
        shared rows: f16[16][{columns}];
        async_copy(rows[local_id.x / 2], local_id.x % 2 * 8, x, local_id.x * 8, 8);
        async_commit();
        async_wait(0);
        barrier();
        store(y, local_id.x * 8, load_fragment_a(rows, 0, 0));
    }}""")
    assert line(data, 3)["global"]["copy"]["sectors"] == 16
    assert line(data, 3)["shared"]["copy"]["ways"] == copy
    assert line(data, 7)["shared"]["matrix load"]["wavefronts"] == 4 * fragment
    assert data["worst_bank_conflict"] == max(copy, fragment)


@pytest.mark.parametrize(
    ("between", "column", "requests"),
    [
        ("", 0, 1),
        ("", 16, 2),
        ("barrier();", 0, 2),
        ("rows[local_id.x / 2][16 + local_id.x % 2] = 1.0;", 0, 2),
    ],
)
def test_a_fragment_loaded_again(between, column, requests):
    """The expected requests are the LDSM instructions in the machine code."""
    data = report(f"""kernel k(y: out f16[] align(16)) workgroup(32) {{
        shared rows: f16[16][40];
        for c in 0..40 {{ if local_id.x < 16 {{ rows[local_id.x][c] = 0.0; }} }}
        barrier();
        let first = load_fragment_a(rows, 0, 0);
        {between}
        store(y, local_id.x * 8, first + load_fragment_a(rows, 0, {column}));
    }}""")
    loads = [each["shared"].get("matrix load") for each in data["lines"]]
    assert sum(load["requests"] for load in loads if load) == requests
    assert data["unreached"] == []


def test_divergence():
    data = report("""kernel k(y: out u32[]) workgroup(64) {
        shared s: u32[64];
        if local_id.x % 2 == 0 { atomic_add(s, 0, 1); }
        if local_id.x < 32 { atomic_add(s, 1, 1); }
        if local_id.x == 0 { atomic_add(s, 2, 1); }
    }""")
    halves, warps, one = (line(data, number)["branches"] for number in (3, 4, 5))
    assert (halves["executed"], halves["divergent"]) == (2, 2) and "select" in halves["advice"]
    assert (warps["divergent"], warps["advice"]) == (0, None)
    assert (one["divergent"], one["one_lane"], one["advice"]) == (1, 1, None)


def test_given_arguments_are_placed_as_on_a_gpu_and_left_alone():
    y = np.ones(41, np.float32)[1:]
    data = report("kernel k(y: inout f32[]) workgroup(32) { y[global_id.x] *= 2.0; }", y)
    assert (y == 1).all()
    assert [line(data, 1)["global"]["store"][field] for field in ("requests", "sectors")] == [2, 5]


def test_accesses_that_the_run_does_not_reach_are_named():
    data = report("""kernel k(n: u32, y: out u32[]) workgroup(32) {
        y[global_id.x] = 1;
        if n == 7 { y[99 * global_id.x] = 2; }
    }""")
    assert [place["line"] for place in data["unreached"]] == [3]


def test_an_observer_sees_guards_and_generic_addresses():
    seen = []

    class Recorder:
        def access(self, line, access, addresses):
            seen.append((line, *access, addresses.lane.tolist()))

        def branch(self, line, conditions):
            seen.append((line, conditions.value.tolist()))

    text = """.version 8.0
    .target sm_80
    .entry k() {
        .shared .align 4 .b8 s[4]; .reg .b32 i; .reg .b64 a; .reg .pred p;
        mov.u32 i, %tid.x; setp.eq.u32 p, i, 1; cvta.shared.u64 a, s;
        @!p st.u32 [a], i;
        @p bra END;
        END: ret;
    }"""
    launch(parse_ptx(text, observer=Recorder()), "k", (1, 1, 1), (3, 1, 1), [], Memory())
    assert seen == [(6, "store", "shared", 4, [0, 2]), (7, [False, True, False])]
