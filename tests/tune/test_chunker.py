"""A plan computes what its kernel does. The kernel, whole and on the reference, gives the expected bits."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vyre_py as vy
from vyre_py.mir.pipeline import verifying
from vyre_py.testing.fuzzing.differential import copy_arguments
from vyre_py.testing.fuzzing.programs import seeded_case

RNG = np.random.default_rng(0)


def agree(text, arrays, device, chunk, config=None, scratch_bytes=1 << 20, **launch):
    """Runs a kernel whole and in chunks on copies of the arguments, and returns the plan."""
    program = vy.parse(text)
    expected, got = ([np.copy(a) if isinstance(a, np.ndarray) else a for a in arrays] for _ in range(2))
    vy.compile(program, config, "reference")["k"](*expected, **launch)
    plan = vy.tune_chunks(program, chunk=chunk, config=config)
    plan.load(device, scratch_bytes=scratch_bytes)(*got, **launch)
    for wanted, found in zip(expected, got, strict=True):
        np.testing.assert_array_equal(
            np.atleast_1d(found).view(np.uint8), np.atleast_1d(wanted).view(np.uint8)
        )
    return plan


def words(count=100):
    return RNG.integers(0, 2**32, count, np.uint32)


def kernel(body, before=""):
    head = "kernel k(n: u32, x: in u32[], y: inout u32[]) workgroup(32)"
    return f"{before}\n{head} {{\nlet i = global_id.x;\n{body}\n}}"


def chain(count, start="x[i]"):
    return f"var v = {start};" + "".join(f"v = (v ^ (v >> 7)) * {2 * k + 3};" for k in range(count))


def test_results_are_those_of_python_integers(device):
    x, y = words(), np.zeros(100, np.uint32)
    plan = vy.tune_chunks(vy.parse(kernel(chain(10) + "y[i] = v + n;")), chunk=8)
    plan.load(device)(5, x, y)
    expected = x.tolist()
    for k in range(10):
        expected = [(v ^ v >> 7) * (2 * k + 3) % 2**32 for v in expected]
    assert y.tolist() == [(v + 5) % 2**32 for v in expected]
    assert len(plan.chunks) >= 4
    assert plan.scratch_slots <= 2


FUNCTIONS = """
const K: u32[2][3] = [[3, 5, 7], [11, 13, 17]];
fn halves(a: u32) -> (u32, u32) { return (a >> 16, a & 0xffff); }
fn steps(a: u32) -> u32 { var b = a; var c = 0u32; while b != 7 { b -= 1; c += 3; } return c; }
fn bump(b: inout u32[], at: u64, by: u32) { b[at] += by; }
fn pick(row: in u32[3], at: u32) -> u32 { return row[at]; }
fn own(b: in u32[]) -> u32 { if global_id.x % 3 == 0 { return 9; } return b[global_id.x]; }
fn first_odd(a: inout u32[4]) -> u32 {
    unroll for j in 0..4 { if a[j] & 1 == 1 { return a[j]; } a[j] += 100; }
    return 0;
}
"""
BODIES = {
    "in place": "let old = y[i]; y[i] = old * 3 + x[i]; let new = y[i] / 5; y[i] = new - old; y[i] ^= old;",
    "early return": "if x[i] & 3 == 0 { y[i] = 1; return; }" + chain(3) + "if v > n { return; } y[i] = v;",
    "a guard round it all": "if i < 70 {" + chain(4, "y[i]") + "y[i] = v; }",
    "branches": """var a = x[i]; var b = n;
        if a % 3 == 0 { a += 1; if a > b { b = a / 7; } } else if a % 3 == 1 { b *= a; } else { y[i] = 4; }
        y[i] += a * b;""",
    "short circuits": "y[i] = u32(x[i] % 16 > 7 && steps(x[i] % 16) > 9 || x[i] % 5 == 0);",
    "calls": "let (h, l) = halves(x[i]); bump(y, i, h); let t = y[i]; bump(y, i, l * t); y[i] ^= own(x);",
    "tables": """const L: u32[2] = [8, 9];
        y[i] = K[x[i] % 3][n % 3] * pick(K[x[i] & 1], y[i] % 4) + L[i] + K[1][2];""",
    "arrays": """var a: u32[4]; store(a, 2, u32x4(x[i], y[i], 1, 2)); a[0] = x[i] * 6; a[7] = 1;
        y[i] = first_odd(a) + a[0] * a[2] + load(a, 3, 2)[1] + load_or(a, 9, n) + u32(len(a));""",
    "unrolled loops": """var s = 0u32;
        unroll for j in 0..5 {
            if x[i + j] % 4 == 0 { continue; }
            unroll for m in 0..2 { if s % 7 == 3 { break; } s = s * 3 + u32(m); }
            if s % 5 == 1 { break; }
            s += x[i + j];
        }
        y[i] = s;""",
    "vectors": """var v = load(x, i, 4) / u32x4(n, 3, 5, y[i]); v[1] += 3; v[x[i] % 6] = 77;
        let odd = v % 2 == 1; v = select(odd, v * v, v / 3); y[i] = v[0] + v[1] * v[y[i] % 5] - v[3];""",
    "constant indices": """var a: u32[4]; const P: u32[3] = [2, 0, 1];
        unroll for j in 0..3 { a[P[j]] = x[i + j] / 3; a[popcount(j + 5)] += n; }
        if a[0] > a[1] { a[3] = 2; a[a[3]] /= 5; } y[i] = a[0] ^ a[1] ^ a[2] ^ a[3];""",
    "out of range": "y[i] = x[i + 60] / 3 + x[i64(i) - 5] / 7 + load_or(x, i * 2, n) * u32(len(x));",
}


@pytest.mark.parametrize("name", BODIES)
def test_each_construct_may_be_cut_anywhere(name, device):
    plan = agree(kernel(BODIES[name], FUNCTIONS), [2**31, words(), words()], device, 3, scratch_bytes=0)
    assert len(plan.chunks) > 1


def test_values_of_every_type_cross_a_cut(device):
    types = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64"]
    # Each is needed before and after `middle`, so no order keeps it from crossing.
    body = "".join(f"let a{t} = {t}(x[i]) / {t}(3);" for t in types) + "let b = x[i] / 3.0 > 9.0;"
    body += "let middle = " + " + ".join(f"f32(a{t})" for t in [*types]) + " + f32(b);"
    body += "y[i] = bf16(select(b, -0.0, 1e-30) + min(f32.INF, "
    body += " + ".join(f"f32(a{t} * {t}(middle / 99.0))" for t in types) + " * f32(b & (middle > 1.0))));"
    text = f"kernel k(x: in f32[], y: out bf16[]) workgroup(32) {{ let i = global_id.x; {body} }}"
    x, y = RNG.uniform(0, 90, 64).astype(np.float32), np.zeros(64, ml_dtypes.bfloat16)
    assert set(agree(text, [x, y], device, 5).scratch) == {*types, "bool"}


@pytest.mark.parametrize("workgroups_in_a_wave", [1, 2, 7, 100])
def test_ids_are_those_of_the_whole_grid(device, workgroups_in_a_wave):
    text = """kernel k(y: out u64[]) workgroup(4, 2, 2) {
        let place = (global_id.z * 6 + global_id.y) * 12 + global_id.x;
        let a = (workgroup_id.x + workgroup_id.y * 10 + workgroup_id.z * 100 + 1000) / (local_id.y + 1);
        let b = (a * num_workgroups.x + num_workgroups.y * workgroup_size.x + num_workgroups.z) / 3;
        y[place] = b * 100 + lane_id + subgroup_id + a;
    }"""
    y = np.zeros(12 * 6 * 4, np.uint64)
    agree(text, [y], device, 8, scratch_bytes=workgroups_in_a_wave * 16 * 8 * 3, grid=(3, 3, 2))


def test_scratch_stays_within_its_bound(monkeypatch):
    sizes, empty = [], vy.DeviceArray.empty
    monkeypatch.setattr(vy.DeviceArray, "empty", lambda n, *a, **k: sizes.append(4 * n) or empty(n, *a, **k))
    agree(kernel(chain(9) + "y[i] = v;"), [1, words(5000), words(5000)], "reference", 9, scratch_bytes=4096)
    assert 2048 < max(sizes) <= 4096


def test_configuration_and_hidden_builtins(device):
    text = """type T = f32; const A = 2; const B = A + 1; const UNUSED = 0;
    fn scale(vy_1: T) -> T { return vy_1 * T(B); }
    kernel k(select: T, len: in T[], vy_2: out T[]) workgroup(32) {
        var a = scale(len[global_id.x]) / select;
        if a > 1.0 { a = sqrt(a); }
        vy_2[global_id.x] = scale(a) % 3.0;
    }"""
    config = vy.DispatchConfig(constants={"T": "f64", "A": 6, "UNUSED": 1})
    agree(text, [1.5, RNG.random(50), np.zeros(50)], device, 2, config)


@st.composite
def bodies(draw, depth=0, names=("n", "x[i]", "y[i]", "x[i + 1]", "a", "b")):
    names, lines = list(names), []

    def value():
        form = draw(st.sampled_from(["{} + {}", "{} * {}", "{} / ({} | 1)", "rotl({}, {})", "{} - {} * 3"]))
        return form.format(draw(st.sampled_from(names)), draw(st.sampled_from(names)))

    for _ in range(draw(st.integers(1, 3) if depth else st.integers(6, 12))):
        kind = draw(st.sampled_from(["let", "let", "a", "b", "y[i]"] + ["if", "return"] * (depth < 2)))
        if kind == "let":
            lines.append(f"let v{depth}_{len(names)} = {value()};")
            names.append(f"v{depth}_{len(names)}")
        elif kind == "if":
            sides = [draw(bodies(depth + 1, names)) for _ in range(2)]
            lines.append(f"if ({value()}) % 3 == 0 {{ {sides[0]} }} else {{ {sides[1]} }}")
        else:
            lines.append(
                f"if ({value()}) % 7 == 1 {{ return; }}" if kind == "return" else f"{kind} += {value()};"
            )
    return "\n".join(lines)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(bodies(), st.integers(1, 20), st.sampled_from(["reference", "sim"]))
def test_chunked_equals_unchunked(body, chunk, device):
    text = kernel(f"var a = x[i] + 1; var b = n;\n{body}\ny[i] ^= a * b;")
    agree(text, [12345, words(), words()], device, chunk, scratch_bytes=1500)


def test_the_fuzzers_programs_agree_where_they_can_be_cut():
    compared = 0
    for seed in range(40):
        case = seeded_case(seed, 6)
        config, width = case.options.config, case.options.subgroup_size
        try:
            with verifying():
                plan = vy.tune_chunks(case.program, 70, 1 + seed, config=config, subgroup_size=width)
        except vy.ValidationError as refusal:
            assert refusal.findings[0].code == "cannot-cut"
            continue
        expected, found = copy_arguments(case), copy_arguments(case)
        vy.compile(case.program, config, "reference", width)[case.kernel](*expected, grid=case.grid)
        plan.load("reference")(*found, grid=case.grid)
        assert [np.array(a).tobytes() for a in found] == [np.array(a).tobytes() for a in expected], case
        compared += 1
    assert compared >= 5


def cut(text, chunk):
    """For a target that has no assembler, which is quicker."""
    return vy.tune_chunks(vy.parse(text), sm=70, chunk=chunk)


def test_common_subexpressions_are_shared_and_dead_ones_dropped():
    body = "let dead = x[i] / 9;" + "y[i] = " + " ^ ".join(["(x[i] * n) / 5", "(n * x[i]) / 5"] * 3) + ";"
    (chunk,) = cut(kernel(body), 7).chunks
    assert chunk.source.count("/") == 1


def test_terms_are_ordered_so_that_few_are_live():
    terms = "".join(f"let t{k} = x[i + {k}] / n;" for k in range(60))
    plan = cut(kernel(terms + "y[i] = " + " + ".join(f"t{k}" for k in range(60)) + ";"), 32)
    assert len(plan.chunks) > 4
    assert plan.scratch_slots == 1


def test_sums_that_share_their_terms_stay_side_by_side():
    terms = "".join(
        f"let t{k} = x[i + {k}] / n; a += t{k} * t{k} / 3; b ^= t{k} * 5 + t{k};" for k in range(30)
    )
    assert cut(kernel(f"var a = n; var b = n; {terms} y[i] = a * b;"), 40).scratch_slots == 2


def test_loads_and_cheap_values_are_redone():
    plan = cut(kernel("let c = x[i] + 1; var v = c / n;" + "v = v / c + x[i];" * 30 + "y[i] = v;"), 32)
    assert len(plan.chunks) > 1
    assert plan.scratch_slots == 1
    assert ["y" in chunk.arguments for chunk in plan.chunks] == [False] * (len(plan.chunks) - 1) + [True]


def test_more_buffers_than_one_kernel_can_take():
    count = 2100
    parameters = "".join(f"x{k}: in u32[], " for k in range(count))
    total = " + ".join(f"x{k}[global_id.x]" for k in range(0, count, 100))
    plan = cut(f"kernel k({parameters} y: out u32[]) workgroup(32) {{ y[global_id.x] = {total}; }}", 16)
    y = np.zeros(4, np.uint32)
    plan.load("sim")(*np.arange(4 * count, dtype=np.uint32).reshape(count, 4), y)
    assert y.tolist() == [sum(4 * k + row for k in range(0, count, 100)) for row in range(4)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("barrier();", "a barrier"),
        ("fence(seq_cst);", "a fence"),
        ("shared s: u32[32];", "shared array `s`"),
        ("atomic_add(y, 0, 1);", "atomic_add"),
        ("y[i] = subgroup_add(n);", "subgroup_add"),
        ("for j in 0..n { y[i] += j; }", "a loop"),
        ("while y[i] > 9 { y[i] /= 2; }", "a loop"),
        ("var a: u32[4]; a[n] = 1;", "not a constant"),
        ("y[i] = y[i + 1] + 1;", "another thread writes"),
    ],
)
def test_a_refusal_names_the_line(line, reason):
    with pytest.raises(vy.ValidationError, match=reason) as refusal:
        cut(kernel("let b = n + 1;\n" + line), 8)
    assert (refusal.value.findings[0].code, refusal.value.span.line) == ("cannot-cut", 5)


def test_a_refusal_names_the_line_inside_a_function():
    with pytest.raises(vy.ValidationError, match="a barrier") as refusal:
        cut(kernel("wait();", "fn wait() {\n barrier(); }"), 8)
    assert refusal.value.span.line == 2


def test_a_plan_checks_its_call_as_the_kernel_does(device):
    program = vy.parse(kernel(chain(4) + "y[i] = v;"))
    whole, chunked = vy.compile(program, device=device)["k"], vy.tune_chunks(program, chunk=4).load(device)
    x = words()
    for arguments in [(1, x), (-1, x, words()), (1, x, x), (1, x[::2], words()), (1, x, np.zeros(4))]:
        messages = []
        for launch in whole, chunked:
            with pytest.raises(vy.LaunchError) as error:
                launch(*arguments)
            messages.append(str(error.value))
        assert messages[0] == messages[1]
    expected, y = np.zeros(100, np.uint32), vy.DeviceArray.zeros(100, "u32", device)
    whole(1, x, expected, grid=2)
    chunked(1, x, y, grid=0)
    with chunked:
        chunked.bind(1, y=y, x=vy.DeviceArray(x, device), grid=2)()
    np.testing.assert_array_equal(y.numpy(), expected)
    with pytest.raises(vy.LaunchError, match="closed"):
        chunked(1, x, y)
    with pytest.raises(vy.LaunchError, match="needs a grid"):
        cut(kernel("y[i * 2] = n;"), 8).load(device)(1, x, y)


@pytest.mark.parametrize(
    "line", ['assert(i != 77, "no {77}");', "let unused = x[select(i == 77, 500, i)];", "y[i] = fetch(x, i);"]
)
def test_a_fault_names_the_kernels_own_line_and_thread(line, device):
    fetch = "fn fetch(b: in u32[], at: u64) -> u32 {\n\n return b[at + u64(at == 77) * 500]; }"
    program = vy.parse(kernel(f"if i >= 100 {{ return; }} {chain(3)}\n{line}\ny[i] += v;", fetch), "k.vyre")
    config, faults = vy.DispatchConfig(bounds="trap"), []
    chunked = vy.tune_chunks(program, chunk=4, config=config).load(device, scratch_bytes=0)
    for launch in vy.compile(program, config, device)["k"], chunked:
        with pytest.raises(vy.KernelFault) as fault:
            launch(1, words(), words())
        faults.append(fault.value)
    assert str(faults[0]) == str(faults[1])
    assert faults[1].thread == (77, 0, 0)
    chunked(1, words(), words(), wait=False)
    with pytest.raises(vy.KernelFault):
        chunked.synchronize()


def test_each_print_happens_once(device, capsys):
    text = kernel('if i == 40 { print("{{a}} {}", n / 3); print("b"); print("{}", n / 3 / 2); } y[i] = n;')
    with vy.tune_chunks(vy.parse(text), chunk=1).load(device) as chunked:
        chunked(12, words(), words())
    assert sorted(capsys.readouterr().out.splitlines()) == ["2", "b", "{a} 4"]
