import inspect
import math
import operator
import pickle
import random

import ml_dtypes
import numpy as np
import pytest

from vyre_py import runtime
from vyre_py.errors import KernelFault, ValidationError
from vyre_py.front.builder import Builder
from vyre_py.front.parser import parse
from vyre_py.ir import nodes as n
from vyre_py.ir.builtins import BUILTINS
from vyre_py.ir.ops import OPS
from vyre_py.ir.types import F32, U32

PARAMETERS = {"a": "u32", "c": "u32", "x": "inout u32[]"}


def built(body):
    b = Builder()
    with b.kernel("k", PARAMETERS, workgroup=32) as (a, c, x):
        body(b, a, c, x)
    program = b.build()
    assert parse(str(program)) == program
    return program


def same(body, text):
    expected = parse(f"kernel k(a: u32, c: u32, x: inout u32[]) workgroup(32) {{ {text} }}")
    assert str(built(body)) == str(expected)


def test_every_kind_of_statement_is_what_the_text_gives():
    b = Builder()
    threads = b.const("THREADS", 256)
    table = b.const("K", np.array([[1, 2], [3, 4]]), U32)
    t = b.alias("T", F32)
    b.static_assert(threads % 32 == 0, "whole warps")
    with b.function("square", {"v": t}, returns="f32") as (v,):
        b.return_(v * v)
    with b.function("pair", {"acc": "inout f32[8][8]"}, returns=("f32", b.u32)) as (acc,):
        acc[1][2] -= 1.0
        b.return_(acc[0, 1], np.uint32(7))
    with b.function("again", {"acc": "inout f32[8][8]"}, returns=("f32", "u32")) as (acc,):
        b.return_(b.pair(acc))
    parameters = {"cols": "u64 multiple_of(8)", "x": f"in {t}[] align(16)", "y": "inout f32[]"}
    with b.kernel("k", parameters, workgroup=(threads, 1), min_workgroups=2) as (cols, x, y):
        partial = b.shared("partial", "f32", threads / b.subgroup_size)
        acc = b.var("acc", type="f32", shape=(8, 8))
        total = b.var("total", -0.0, t)
        lanes = b.var("lanes", b.load(x, 0, 4))
        p, q = b.let(("p", "q"), b.pair(acc))
        with b.for_("i", b.local_id.x, cols, b.THREADS) as i:
            total += b.square(t(x[b.workgroup_id.x * cols + i]))
            y[table[i, 0]] *= b.square(x[i])
        with b.for_("i", 0, b.len(partial), unroll=True) as i:
            b.continue_()
        with b.for_("i", 0, 8, unroll=4) as i:
            lanes[i] = t.MAX
        with b.while_(lambda: b.and_(total < p, b.or_(b.not_(q > 1), x[0] > 0.0))):
            b.assign(total, b.subgroup_add(total))
            b.break_()
        with b.if_(b.lane_id == 0):
            b.store(y, 0, b.f32x4(total))
        with b.elif_(x[1] != 2.5):
            b.trap("no")
        with b.else_():
            b.return_()
        b.barrier()
        b.subgroup_barrier()
        b.fence("seq_cst")
        b.atomic_add(y, 0, b.load_or(x, 1, -b.f32.INF), order="release")
        b.assert_(b.bitcast("u32", total) != 0, "zero")
        b.print('"x" = {}\n', abs(total))
    assert b.build() == parse(r"""
        const THREADS = 256;
        const K: u32[2][2] = [[1, 2], [3, 4]];
        type T = f32;
        static_assert(THREADS % 32 == 0, "whole warps");
        fn square(v: T) -> f32 { return v * v; }
        fn pair(acc: inout f32[8][8]) -> (f32, u32) { acc[1][2] -= 1.0; return (acc[0][1], 7u32); }
        fn again(acc: inout f32[8][8]) -> (f32, u32) { return pair(acc); }
        kernel k(cols: u64 multiple_of(8), x: in T[] align(16), y: inout f32[])
                workgroup(THREADS, 1) min_workgroups(2) {
            shared partial: f32[THREADS / subgroup_size];
            var acc: f32[8][8];
            var total: T = -0.0;
            var lanes = load(x, 0, 4);
            let (p, q) = pair(acc);
            for i in local_id.x..cols step THREADS {
                total += square(T(x[workgroup_id.x * cols + i]));
                y[K[i][0]] *= square(x[i]);
            }
            unroll for i in 0..len(partial) { continue; }
            unroll(4) for i in 0..8 { lanes[i] = T.MAX; }
            while total < p && (!(q > 1) || x[0] > 0.0) { total = subgroup_add(total); break; }
            if lane_id == 0 { store(y, 0, f32x4(total)); } else if x[1] != 2.5 { trap("no"); }
            else { return; }
            barrier();
            subgroup_barrier();
            fence(seq_cst);
            atomic_add(y, 0, load_or(x, 1, -f32.INF), release);
            assert(bitcast(u32, total) != 0, "zero");
            print("\"x\" = {}\n", abs(total));
        }""")
    assert b.build() == b.build() == pickle.loads(pickle.dumps(b.build()))
    assert {node.span.source.name for item in b.build().items for node in n.walk(item)} == {__file__}


PYTHON_NAMES = {
    "div": "truediv",
    "rem": "mod",
    "shl": "lshift",
    "shr": "rshift",
}
PYTHON_NAMES |= {name: name + "_" for name in ("and", "or", "not")}


@pytest.mark.parametrize("op", OPS.values(), ids=str)
def test_every_operation(op):
    names = ["x", "a"] * (op.group == "atomic") + ["c", "a", "c"][: len(op.operands)]
    results = ("p", "q")[: len(op.results)]

    def body(b, a, c, x):
        owner = operator if op.symbol and op.name != "not" else b
        apply = getattr(owner, PYTHON_NAMES.get(op.name, op.name))
        value = apply(*({"a": a, "c": c, "x": x}[name] for name in names))
        if results:
            b.let(results, value)

    call = f"{op.name}({', '.join(names)})"
    if op.symbol:
        call = op.symbol.join(names) if len(names) == 2 else op.symbol + names[0]
    same(body, f"let ({', '.join(results)}) = {call};" if results else f"{call};")


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.symbol and op.results == "T"], ids=str)
def test_reflected_and_in_place_operators(op):
    name = PYTHON_NAMES.get(op.name, op.name)
    if len(op.operands) == 2:
        update = getattr(operator, "i" + name.rstrip("_"))
        same(
            lambda b, a, c, x: update(b.var("v", getattr(operator, name)(3, a)), c),
            f"var v = 3 {op.symbol} a; v {op.symbol}= c;",
        )


def test_numpy_scalars_keep_their_type():
    def body(b, a, c, x):
        b.print("", np.float32(0.5) * a, a + np.int8(-3), np.True_, ml_dtypes.bfloat16(2), np.float64(0.1))

    same(body, 'print("", 0.5f32 * a, a + -3i8, true, 2.0bf16, 0.1f64);')


def test_infinity_and_nan():
    def body(b, a, c, x):
        b.print("", a * -math.inf, math.nan, np.float16("nan"), -np.float64("inf"))

    same(body, 'print("", a * (-1.0 / 0.0), 0.0 / 0.0, f16.NAN, -f64.INF);')


def test_a_load_keeps_the_value_that_it_read():
    def swap(b, a, c, x):
        x[a], x[c] = x[c], x[a]

    same(swap, "let _1 = x[a]; x[a] = x[c]; x[c] = _1;")


def test_a_value_computed_from_a_variable_keeps_it():
    def body(b, a, c, x):
        v = b.var("v", a)
        tile = b.var("tile", type="u32[4][4]")
        row, twice, now = tile[v], v * 2, +v
        v += 1
        row[twice] = now

    same(
        body,
        "var v = a; var tile: u32[4][4]; let _1 = v; let _2 = v * 2; let _3 = v; v += 1; tile[_1][_2] = _3;",
    )


def test_an_effect_runs_once_and_where_python_ran_it():
    def body(b, a, c, x):
        before = x[0]
        ticket = b.atomic_add(x, 0, 1)
        x[1] = ticket + before
        x[b.atomic_add(x, 0, 2)] = b.atomic_add(x, 0, 3)
        x[2] = x[0] + b.atomic_add(x, 0, 4)
        old = b.atomic_add(x, 0, 5)
        with b.if_(a > 0):
            x[3] = old

    same(
        body,
        """let _1 = x[0]; let _2 = atomic_add(x, 0, 1); x[1] = _2 + _1;
        let _3 = atomic_add(x, 0, 3); let _4 = atomic_add(x, 0, 2); x[_4] = _3;
        x[2] = x[0] + atomic_add(x, 0, 4);
        let _5 = atomic_add(x, 0, 5); if a > 0 { x[3] = _5; }""",
    )


def test_an_updated_element_may_be_used_again():
    def body(b, a, c, x):
        t = x[a]
        t += 1
        x[a] = t
        x[c] = t

    same(body, "let _1 = x[a] + 1; x[a] += 1; x[c] = _1;")


def test_conditions_that_need_names_run_only_when_tested():
    def body(b, a, c, x):
        with b.while_(lambda: (v := x[0]) * v < a):
            with b.if_(a > 1):
                b.continue_()
            with b.elif_((w := x[1]) > 0):
                x[0] = w
            with b.else_():
                b.break_()

    same(
        body,
        """while true {
            let _1 = x[0];
            if !(_1 * _1 < a) { break; }
            if a > 1 { continue; } else { let _2 = x[1]; if _2 > 0 { x[0] = _2; } else { break; } }
        }""",
    )


def test_an_untyped_value_takes_its_type_at_each_use():
    def body(b, a, c, x):
        v = b.select(x[0] > 0, 0.1, 0.2)
        b.print("", b.f64(v), b.f16(v))

    same(body, 'let _1 = x[0] > 0; print("", f64(select(_1, 0.1, 0.2)), f16(select(_1, 0.1, 0.2)));')


def test_results_unpack_and_made_up_names_avoid_the_programs():
    def body(b, a, c, x):
        total, carry = b.add_carry(a, c, False)
        v = x[total]
        b.let("_1", b.let(None, carry))
        x[0] = v

    same(
        body,
        "let (_v1, _v2) = add_carry(a, c, false); let _2 = x[_v1]; let _v3 = _v2; let _1 = _v3; x[0] = _2;",
    )


def test_reuse_stays_linear():
    def body(b, a, c, x):
        k = b.const("K", 1)
        for _ in range(200):
            a, k = a * a + c, k * k
        x[k] = a

    assert sum(1 for _ in n.walk(built(body))) < 2500


def test_reuse_that_cannot_be_named_is_refused():
    def body(b, a, c, x):
        v = b.select(a > 0, 1, 2)
        for _ in range(200):
            v = v + v
        x[0] = v

    with pytest.raises(ValidationError, match=r"b\.let"):
        built(body)


def test_a_long_sum_is_one_expression_and_a_longer_one_is_cut():
    def body(terms):
        return lambda b, a, c, x: b.let("s", sum((x[k] for k in range(1, terms)), x[0]))

    same(body(5000), "let s = " + " + ".join(f"x[{k}]" for k in range(5000)) + ";")
    b = Builder()
    with b.kernel("k", PARAMETERS, workgroup=32) as (a, c, x):
        body(30_000)(b, a, c, x)
    assert [statement.names for statement in b.build().items[0].body] == [("_1",), ("_2",), ("s",)]


def test_include():
    library = """const N = 4; type T = u32; const K: T[2] = [1, 2];
        fn pure(v: T) -> T { return T(v) + N; }
        fn bump(m: inout T[]) -> T { m[0] += 1; return m[0]; }"""
    b = Builder()
    for _ in range(2):
        b.include(parse(library + "kernel left_out() workgroup(1) {}"))
    with b.kernel("k", {"x": "inout T[]"}, workgroup=b.N) as (x,):
        before = x[0]
        b.bump(x)
        x[1] += b.pure(before + b.K[1] + b.T.MAX)
    body = "let _1 = x[0]; bump(x); x[1] += pure(_1 + K[1] + T.MAX);"
    assert b.build() == parse(f"{library} kernel k(x: inout T[]) workgroup(N) {{ {body} }}")


def test_a_failed_block_leaves_the_builder_usable():
    def body(b, a, c, x):
        with pytest.raises(KeyError), b.if_(a > 0):
            x[0] = 1
            raise KeyError
        x[1] = 2

    same(body, "x[1] = 2;")


class Eager:
    """The builder's methods, run at once on NumPy's integers."""

    def atomic_add(self, x, i, v):
        old = x[i]
        x[i] += v
        return old

    def select(self, condition, a, b):
        return a if condition else b

    def peek(self, x, i):
        return x[i]

    def poke(self, x, i, v):
        x[i] = v
        return v


def random_steps(b, a, c, x, seed):
    chance = random.Random(seed)
    values = [a, c]

    def take():
        fresh = len(values) > 2 and chance.random() < 0.7
        return (
            values.pop(chance.choice([-1, -1, -2 if len(values) > 3 else -1]))
            if fresh
            else chance.choice(values)
        )

    for _ in range(60):
        match chance.randrange(12):
            case 0:
                x[take() % 3] = take()
            case 1:
                x[take() % 3] += take()
            case 2 | 3:
                values.append(b.atomic_add(x, chance.randrange(3), take() | 1))
            case 4:
                values.append(b.poke(x, chance.randrange(3), take() + 5))
            case 5:
                values.append(b.peek(x, take() % 3))
            case 6:
                values.append(b.select(take() > take(), take(), take()))
            case 7 | 8:
                values.append(take() * 3 - take())
            case _:
                values.append(x[chance.randrange(3)])
    x[3] = sum(values)


@pytest.mark.parametrize("seed", range(80))
def test_a_program_does_what_the_same_python_does(seed):
    b = Builder()
    with b.function("peek", {"m": "in u32[]", "i": "u32"}, returns="u32") as (m, i):
        b.return_(m[i])
    with b.function("poke", {"m": "inout u32[]", "i": "u32", "v": "u32"}, returns="u32") as (m, i, v):
        m[i] = v
        b.return_(v)
    with b.kernel("k", PARAMETERS, workgroup=1) as (a, c, x):
        random_steps(b, a, c, x, seed)
    expected, actual = np.array([11, 22, 33, 0], np.uint32), np.array([11, 22, 33, 0], np.uint32)
    with np.errstate(over="ignore"):
        random_steps(Eager(), np.uint32(7), np.uint32(1000), expected, seed)
    runtime.compile(b.build(), device="reference")["k"](7, 1000, actual, grid=1)
    assert actual.tolist() == expected.tolist()


def test_findings_and_faults_point_at_the_python():
    def mistyped(b, a, c, x):
        x[0] = a + b.f32(c)

    def racy(b, a, c, x):
        x[0] = b.u32(b.local_id.x)

    with pytest.raises(ValidationError, match=r"x\[0\] = a \+ b\.f32\(c\)") as finding:
        runtime.compile(built(mistyped), device="reference")
    assert finding.value.span.line == mistyped.__code__.co_firstlineno + 1
    with pytest.raises(KernelFault, match=r"test_builder\.py") as fault:
        runtime.compile(built(racy), device="reference")["k"](1, 2, np.zeros(1, np.uint32), grid=1)
    assert (fault.value.kind, fault.value.line) == ("race", racy.__code__.co_firstlineno + 1)


def outside_its_block(b, a, c, x):
    with b.if_(a > 0):
        v = x[0]
    x[1] = v  # here


def renamed_in_a_branch(b, a, c, x):
    with b.if_(a > 0):
        c = c + 1
    x[1] = c  # here


def else_after_a_statement(b, a, c, x):
    with b.if_(a > 0):
        pass
    x[0] = 1
    b.else_().__enter__()  # here


def effect_between_arms(b, a, c, x):
    with b.if_(a > 0):
        pass
    b.atomic_add(x, 0, 1)  # here
    b.elif_(c > 0).__enter__()


def forgotten_with(b, a, c, x):
    b.if_(a > 0)  # here
    x[0] = 1


def renamed_in_a_loop(b, a, c, x):
    with b.for_("i", 0, 4) as i:  # here
        a = a + 1
        x[i] = a


def results_kept_for_later(b, a, c, x):
    both = b.add_carry(a, c, False)
    x[0] = 1
    b.let(("p", "q"), both)  # here


def nested_too_deep(b, a, c, x):
    with b.if_(a > 0):  # here
        nested_too_deep(b, a, c, x)


MISUSES = [
    (outside_its_block, "b.var before the block"),
    (renamed_in_a_branch, "only renames"),
    (else_after_a_statement, "has no b.if_"),
    (effect_between_arms, "comes between"),
    (forgotten_with, "never entered"),
    (renamed_in_a_loop, "make `a` a b.var"),
    (results_kept_for_later, "unpack it"),
    (nested_too_deep, "nested more than"),
    (lambda b, a, c, x: 0 < a < c, "chain no comparisons"),
    (lambda b, a, c, x: max(a, c), "b.max"),
    (lambda b, a, c, x: 7 // a, "no `//`"),
    (lambda b, a, c, x: np.logaddexp(a, c), "no `logaddexp`"),
    (lambda b, a, c, x: np.exp(a, dtype=float), "no options"),
    (lambda b, a, c, x: range(a), "b.for_ for range"),
    (lambda b, a, c, x: math.sqrt(a), "b.sqrt"),
    (lambda b, a, c, x: len(x), "b.len"),
    (lambda b, a, c, x: list(x), "cannot iterate"),
    (lambda b, a, c, x: list(b.for_("i", 0, 4)), "entered by `with`"),
    (lambda b, a, c, x: b.print(f"{a}"), "no text"),
    (lambda b, a, c, x: x[-1], "negative index"),
    (lambda b, a, c, x: x[0:4], "no slices"),
    (lambda b, a, c, x: a + np.zeros(3), "make a table"),
    (lambda b, a, c, x: a + b.barrier(), "has none"),
    (lambda b, a, c, x: a + 2**5000, "4096 bits"),
    (lambda b, a, c, x: a + Builder().lane_id, "another builder"),
    (lambda b, a, c, x: b.let("while", 1), "reserved"),
    (lambda b, a, c, x: b.let("lane_id", 1), "reserved"),
    (lambda b, a, c, x: b.let("é", 1), "ASCII"),
    (lambda b, a, c, x: b.let(a, 1), "name first"),
    (lambda b, a, c, x: b.var("v", 1, "f32) {} fn g(b: f32"), "not a type"),
    (lambda b, a, c, x: b.var("v", 1, float), "not a type"),
    (lambda b, a, c, x: b.var("v", shape=4), "type of its elements"),
    (lambda b, a, c, x: b.assign(a, 1), "only a b.var"),
    (lambda b, a, c, x: b.sqroot(a), "did you mean b.sqrt"),
    (lambda b, a, c, x: b.global_id.w, "x, y, z"),
    (lambda b, a, c, x: b.min(a, "c"), "cannot take the text"),
    (lambda b, a, c, x: b.while_(a < c), "lambda"),
    (lambda b, a, c, x: b.for_("i", 4, 0, -1), "count up"),
    (lambda b, a, c, x: b.or_(a > 0, b.atomic_add(x, 0, 1) > 0), "nest two"),
    (lambda b, a, c, x: b.function("f"), "inside a kernel"),
    (lambda b, a, c, x: b.build(), "inside a kernel"),
    (lambda b, a, c, x: Builder().barrier(), "outside any kernel"),
    (lambda b, a, c, x: Builder().let("v", 1), "outside any kernel"),
]


@pytest.mark.parametrize(("body", "words"), MISUSES, ids=[words for _, words in MISUSES])
def test_misuse_is_refused_at_the_callers_line(body, words):
    with pytest.raises(ValidationError) as caught:
        built(body)
    assert words in str(caught.value)
    lines, first = inspect.getsourcelines(body)
    marked = next((k for k, line in enumerate(lines) if "# here" in line), 0)
    assert (caught.value.span.source.name, caught.value.span.line) == (__file__, first + marked)
    assert lines[marked].strip()[:30] in str(caught.value)


def test_every_builtin_of_the_gate_is_known():
    assert set(BUILTINS) - {"assert"} <= set(dir(Builder()))


def test_a_fragment_keeps_what_it_loaded():
    def body(b, a, c, x):
        tile = b.shared("tile", "f16[16][16]")
        fragment = b.load_fragment_a(b.transposed(tile), 0, 0)
        b.async_copy(tile[0], 0, x, 0, 8)
        b.let("f", fragment)

    same(
        body,
        """shared tile: f16[16][16]; let _1 = load_fragment_a(transposed(tile), 0, 0);
        async_copy(tile[0], 0, x, 0, 8); let f = _1;""",
    )


def test_a_builder_can_be_probed():
    assert not hasattr(Builder(), "_repr_html_")
    assert {"fma", "kernel", "global_id"} <= set(dir(Builder()))
