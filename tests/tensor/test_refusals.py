"""What the gate refuses, and that whatever it admits has a meaning and a lowering."""

import re
from pathlib import Path

import numpy as np
import pytest
from tensor.launching import ROOT, changed, fault, run

import vyre_py as vy
from vyre_py.emit.nvptx import clusters, hopper, matrices
from vyre_py.ir.intrinsics import INTRINSICS
from vyre_py.reference.translation.intrinsics import MEANINGS

PARAMETERS = """n: u32, f: f32, x: in f16[] tensor(n, 64), y: out f16[] tensor(n, 64),
    flat: in f16[], both: inout f16[], wide: in f32[] tensor(8, n), sums: inout f32[] tensor(8, n)"""
DECLARATIONS = {
    "s": "shared s: f16[16][16];",
    "t": "shared t: tile(f16, 64, 64);",
    "ts": "shared ts: tile(f16, 64, 64)[2];",
    "tf": "shared tf: tile(f32, 8, 32);",
    "b": "shared b: phase_barrier(1);",
    "bs": "shared bs: phase_barrier(1)[2];",
    "acc": "var acc: accumulator(64, 64);",
    "h": "let h = f16x8(1.0);",
    "c": "var c = f32x8(1.0);",
}
CALLS = {
    "async_copy": "async_copy(s[0], 0, flat, 0, 8);",
    "prefetch": "prefetch(flat, 0);",
    "grid_dependency_wait": "grid_dependency_wait();",
    "launch_dependents": "launch_dependents();",
    "async_commit": "async_commit();",
    "async_wait": "async_wait(0);",
    "load_fragment_a": "let v = load_fragment_a(s, 0, 0);",
    "load_fragment_b": "let v = load_fragment_b(s, 0, 0);",
    "store_fragment": "store_fragment(s, 0, 0, h);",
    "mma": "c = mma(h, h, c);",
    "tile_load": "tile_load(t, x, 0, 0, b);",
    "tile_store": "tile_store(y, 0, 0, t);",
    "tile_add": "tile_add(sums, 0, 0, tf);",
    "tile_store_wait": "tile_store_wait(0);",
    "arrive": "arrive(b);",
    "wait": "wait(b, 1);",
    "async_fence": "async_fence();",
    "mma_async": "mma_async(acc, t, t);",
    "mma_wait": "mma_wait(0);",
    "warpgroup_barrier": "warpgroup_barrier();",
    "set_registers": "set_registers(40);",
    "cluster_barrier": "cluster_barrier();",
    "cluster_load": "let v = cluster_load(0, s[0], 0, 8);",
    "cluster_store": "cluster_store(0, s[0], 0, h);",
    "cluster_arrive": "cluster_arrive(0, b);",
    "tile_multicast": "tile_multicast(1, t, x, 0, 0, b);",
}


def kernel(body, threads=256, parameters=PARAMETERS, functions=""):
    used = [text for name, text in DECLARATIONS.items() if re.search(rf"\b{name}\b", body)]
    return f"{functions} kernel k({parameters}) workgroup({threads}) {{ {' '.join(used)}\n{body} }}"


def compiled(text, sm="sm_90a", width=32, bounds="zero"):
    return vy.program_to_ptx_for_sm_and_subgroup(vy.parse(text), vy.DispatchConfig(bounds=bounds), sm, width)


def refusals(text, **options):
    with pytest.raises(vy.ValidationError) as caught:
        compiled(text, **options)
    assert all(finding.fix and finding.span for finding in caught.value.findings)
    return {finding.code for finding in caught.value.findings}


def test_every_builtin_has_a_meaning_a_lowering_a_row_in_the_manual_and_a_test_on_the_devices():
    assert (
        MEANINGS.keys()
        == {*hopper.RULES, *matrices.RULES, *clusters.RULES}
        == CALLS.keys()
        == INTRINSICS.keys()
    )
    manual = "".join(
        (ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in ("tensor-cores", "clusters")
    )
    on_devices = [
        Path(__file__).with_name(f"test_{name}.py")
        for name in ("clusters", "copies", "dependent_launch", "fragments", "tiles")
    ]
    tests = "".join(path.read_text(encoding="utf-8") for path in on_devices)
    for name in INTRINSICS:
        assert f"| `{name}(" in manual
        assert re.search(rf"\b{name}\(", tests)


@pytest.mark.parametrize("name", [name for name, row in INTRINSICS.items() if row.needs != "any"])
def test_a_builtin_needs_its_target_and_subgroups_of_32(name):
    text, needs = kernel(CALLS[name]), INTRINSICS[name].needs
    assert f".target {needs}\n" in compiled(text, sm=needs)
    for sm in ["sm_75"] if needs == "sm_80" else ["sm_80", "sm_90", "sm_120"]:
        assert refusals(text, sm=sm) == {"target-limit"}
    assert refusals(text, width=16) == {"target-limit"}


@pytest.mark.parametrize(("name", "sm"), [("t", "sm_75"), ("b", "sm_90"), ("acc", "sm_90")])
def test_a_declaration_alone_needs_its_target(name, sm):
    assert refusals(f"kernel k() workgroup(128) {{ {DECLARATIONS[name]} }}", sm=sm) == {"target-limit"}


@pytest.mark.parametrize("name", [name for name, row in INTRINSICS.items() if row.needs == "sm_90a"])
def test_a_hopper_kernel_has_whole_warpgroups_and_cannot_trap(name):
    assert refusals(kernel(CALLS[name], threads=160)) == {"partial-subgroup"}
    assert refusals(kernel(CALLS[name] + 'assert(n > 0, "n");')) == {"target-limit"}
    assert refusals(kernel(CALLS[name] + 'if n == 0 { trap("n"); }')) == {"target-limit"}
    assert refusals(kernel(CALLS[name] + "both[n] = 1.0;"), bounds="trap") == {"target-limit"}


@pytest.mark.parametrize("name", [name for name in CALLS if name != "grid_dependency_wait"])
def test_the_threads_of_a_builtins_scope_must_agree(name):
    scope = INTRINSICS[name].scope
    disagreeing = {None: [], "subgroup": ["lane_id"], "warpgroup": ["lane_id", "subgroup_id"]}
    disagreeing["cluster"] = ["lane_id", "subgroup_id", "warpgroup_id"]
    for id in ("lane_id", "subgroup_id", "warpgroup_id"):
        text = kernel(f"if {id} == 0 {{ {CALLS[name]} }}")
        if id in disagreeing[scope]:
            assert refusals(text) == {"divergent-subgroup" if scope == "subgroup" else "divergent-barrier"}
        else:
            assert ".entry k" in compiled(text)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("if warpgroup_id == 0 { barrier(); }", "divergent-barrier"),
        ("let v = load_fragment_a(s, lane_id, 0);", "divergent-subgroup"),
        ("mma_async(acc, ts[subgroup_id % 2], t);", "divergent-barrier"),
        (
            "mma_async(acc, t, t); mma_wait(0); if acc[0][0] > 0.0 { warpgroup_barrier(); }",
            "divergent-barrier",
        ),
        ("c = mma(h, h, c); if c[0] > 0.0 { c = mma(h, h, c); }", "divergent-subgroup"),
        ("if subgroup_id == 0 { return; } mma_wait(0);", "divergent-barrier"),
        ("async_copy(s[0], 0, flat, 0, 3);", "bad-type"),
        ("async_copy(s[0], 0, flat, 0, 16);", "bad-type"),
        ("async_copy(s[0], 0, flat, 0, n);", "not-constant"),
        ("async_copy(s[0], 0, wide, 0, 2);", "type-mismatch"),
        ("async_copy(s[0], 0, both, 0, 2);", "access"),
        ("async_copy(s[0], 0, s[1], 0, 2);", "access"),
        ("async_copy(both, 0, flat, 0, 2);", "access"),
        ("async_copy(s, 0, flat, 0, 2);", "wrong-kind"),
        ("async_copy(s[0], 0, flat, 0);", "argument-count"),
        ("async_commit(1);", "argument-count"),
        ("async_wait(n);", "not-constant"),
        ("async_wait(64);", "bad-type"),
        ("mma_wait(8);", "bad-type"),
        ("let v = async_commit();", "argument-count"),
        ("prefetch(s[0], 0);", "access"),
        ("let v = load_fragment_a(s[0], 0, 0);", "wrong-kind"),
        ("let v = load_fragment_a(flat, 0, 0);", "wrong-kind"),
        ("let v = load_fragment_a(s, f, 0);", "type-mismatch"),
        ("let v = load_fragment_a(transposed(s, n > 0), 0, 0);", "not-constant"),
        ("var own: f16[16][16]; let v = load_fragment_a(own, 0, 0);", "access"),
        ("let v = load_fragment_a(bs, 0, 0);", "wrong-kind"),
        ("store_fragment(bs, 0, 0, u64x8(0));", "wrong-kind"),
        ("store_fragment(s, 0, 0, c);", "type-mismatch"),
        ("store_fragment(transposed(s), 0, 0, h);", "wrong-kind"),
        ("c = mma(c, c, c);", "type-mismatch"),
        ("c = mma(h, bf16x8(1.0), c);", "type-mismatch"),
        ("c = mma(h, h, h);", "type-mismatch"),
        ("c = mma(f16x4(1.0), f16x4(1.0), c);", "type-mismatch"),
        ("shared u: tile(f16, 64, 32);", "bad-type"),
        ("shared u: tile(f16, 12, 64);", "bad-type"),
        ("shared u: tile(f16, 264, 64);", "bad-type"),
        ("shared u: tile(u64, 64, 128);", "bad-type"),
        ("shared u: tile(f16x2, 64, 64);", "bad-type"),
        ("shared u: tile(f16, 256, 256)[2];", "target-limit"),
        ("var u: tile(f16, 8, 64);", "bad-declaration"),
        ("var u: phase_barrier(1);", "bad-declaration"),
        ("shared u: phase_barrier(0);", "bad-type"),
        ("shared u: phase_barrier(1048576);", "bad-type"),
        ("shared u: accumulator(64, 64);", "bad-declaration"),
        ("var u: accumulator(128, 64);", "bad-type"),
        ("var u: accumulator(64, 24);", "bad-type"),
        ("var u: accumulator(64, 272);", "bad-type"),
        ("var u: accumulator(64, 64)[2];", "bad-type"),
        ("b[0] = 1;", "wrong-kind"),
        ("let v = load(bs[0], 0, 2);", "wrong-kind"),
        ("atomic_add(b, 0, 1);", "wrong-kind"),
        ("arrive(bs);", "wrong-kind"),
        ("arrive(t);", "wrong-kind"),
        ("wait(b, f);", "type-mismatch"),
        ("tile_load(s, x, 0, 0, b);", "wrong-kind"),
        ("tile_load(ts, x, 0, 0, b);", "wrong-kind"),
        ("tile_load(t, y, 0, 0, b);", "access"),
        ("tile_load(t, flat, 0, 0, b);", "bad-attribute"),
        ("tile_load(t, wide, 0, 0, b);", "type-mismatch"),
        ("tile_load(t, x, i32(n), 0, b);", "type-mismatch"),
        ("tile_store(x, 0, 0, t);", "access"),
        ("tile_add(y, 0, 0, t);", "access"),
        ("tile_add(sums, 0, 0, t);", "type-mismatch"),
        ("tile_add(both, 0, 0, t);", "type-mismatch"),
        ("tile_store(both, 0, 0, t);", "bad-attribute"),
        ("shared u: tile(f16, 64, 128); mma_async(acc, t, u);", "type-mismatch"),
        ("shared u: tile(f16, 64, 128); mma_async(acc, u, t);", "type-mismatch"),
        ("shared u: tile(f16, 32, 64); mma_async(acc, u, t);", "type-mismatch"),
        ("shared u: tile(f16, 24, 64); mma_async(acc, transposed(u), u);", "type-mismatch"),
        ("shared u: tile(bf16, 64, 64); mma_async(acc, t, u);", "type-mismatch"),
        ("shared u: tile(f32, 64, 64); mma_async(acc, u, u);", "type-mismatch"),
        ("var u: f32[4][8]; mma_async(u, t, t);", "wrong-kind"),
        ("set_registers(16);", "bad-type"),
        ("set_registers(100);", "bad-type"),
        ("set_registers(264);", "bad-type"),
    ],
)
def test_a_statement_is_refused(body, code):
    assert refusals(kernel(body)) == {code}


@pytest.mark.parametrize(
    ("function", "call", "code"),
    [
        ("fn g() { mma_wait(0); }", "if subgroup_id == 0 { g(); }", "divergent-barrier"),
        (
            "fn g(a: in f16[16][16], r: u64) { let v = load_fragment_a(a, r, 0); }",
            "g(s, lane_id);",
            "divergent-subgroup",
        ),
        (
            "fn g(a: in f16[16][16]) { let v = load_fragment_a(a, 0, 0); }",
            "var own: f16[16][16]; g(own);",
            "access",
        ),
        ("fn g(a: in f16[16][16]) { store_fragment(a, 0, 0, f16x8(0.0)); }", "g(s);", "access"),
        (
            "fn g(a: inout f16[16], from: in f16[]) { async_copy(a, 0, from, 0, 2); }",
            "g(s[0], both);",
            "access",
        ),
        ("fn g(a: in f16[64][64]) {}", "g(t);", "type-mismatch"),
        ("fn g(a: inout u64[]) { a[0] = 1; }", "g(b);", "type-mismatch"),
        ("fn g(a: inout phase_barrier(2)) { arrive(a); }", "g(b);", "type-mismatch"),
    ],
)
def test_a_call_is_refused(function, call, code):
    assert refusals(kernel(call, functions=function)) == {code}


@pytest.mark.parametrize(
    "parameters",
    [
        "x: in f16[] tensor(8)",
        "x: in f16[] tensor(0, 8)",
        "x: in f16[] tensor(2147483648, 8)",
        "f: f32, x: in f16[] tensor(f, 8)",
        "n: u32, x: in f16[] tensor(n + 1, 8)",
        "n: u32 tensor(8, 8)",
    ],
)
def test_a_tensor_is_refused(parameters):
    assert len(refusals(kernel("", parameters=parameters))) == 1


@pytest.mark.parametrize(
    ("launch", "start", "fewer", "more"),
    [
        ("workgroup(256)", 248, 240, 256),
        ("workgroup(384)", 168, 24, 240),
        ("workgroup(256) min_workgroups(2)", 128, 24, 232),
    ],
)
def test_the_ptx_starts_a_kernel_with_the_registers_that_the_reference_pools(launch, start, fewer, more):
    text = f"""kernel k(y: out u32[]) {launch} {{
        if warpgroup_id == 0 {{ set_registers({fewer}); }}
        else {{ set_registers({more}); y[local_id.x] = 1; }}
    }}"""
    run("reference", text, np.zeros(1, np.uint32))
    fault("deadlock", changed(text, f"({fewer})", f"({fewer + 16})"), np.zeros(1, np.uint32))
    assert f".maxnreg {start}\n" in compiled(text)
