"""A text's nodes are counted from its tokens, and never too many."""

import _thread
import gc
import signal
import threading
from pathlib import Path

import pytest

import vyre_py as vy
from vyre_py.front import size
from vyre_py.ir.nodes import walk
from vyre_py.testing.fuzzing.programs import seeded_case

ROOT = Path(__file__).parents[2]


def counts_more_than(text, nodes):
    return size.node_start(text, nodes) is not None


def parsed(text):
    return len(list(walk(vy.parse(text)))) - 1


@pytest.mark.parametrize(
    "body",
    [
        "let a = b; var (c, # d)\n e,) = f(g, -1, - 2.5e-3,); const H = [1, -2, [3]];",
        "a = b - 1; a[0] <<= (c)-1 >> -d; a -= --1; a = !b && c <= ~d || e == f32 . MAX;",
        "if -1 > a { break; } else if -2 != b { continue; } else { return -1, (2); }",
        "unroll(2) for k in -1..-2 step -3 { while -1 < k { barrier(); } }",
        'print("a; # \\" {}", global_id.x);\ufeff # b + c;\n',
    ],
)
def test_statements_and_expressions_are_counted_exactly(body):
    text = f"kernel k() workgroup(1) {{ {body} }}"
    assert counts_more_than(text, parsed(text) - 1)
    assert not counts_more_than(text, parsed(text))


@pytest.mark.parametrize(
    "text",
    [
        "type A = T[][][][];",
        "const A: T[a == b][][][][][][][] = 1;",
        'const A: T(";")[][][][] # =\n [][][][] = 1;',
        "fn f(a: in T[][][][][]) -> (T[][][][], T[][][][]) { }",
    ],
)
def test_the_brackets_of_a_type_are_no_nodes(text):
    assert not counts_more_than(text, parsed(text))


def test_real_programs_are_counted_closely():
    texts = [path.read_text() for path in (ROOT / "examples").glob("*.vyre")]
    for text in [*texts, *(seeded_case(seed).source for seed in range(20))]:
        nodes = parsed(text)
        assert counts_more_than(text, nodes * 7 // 10 - 1)
        assert not counts_more_than(text, nodes)


def test_the_limit_is_exact_and_comes_before_parsing(monkeypatch):
    monkeypatch.setattr(size, "MAX_NODES", 12)
    text = "kernel k() workgroup(1) {\n" + "a = b;\n" * 3
    assert parsed(text + "}") == 12
    with pytest.raises(vy.ParseError, match="more than 12 nodes") as caught:
        vy.parse(text + "  a ) ( }")
    assert caught.value.span[1:] == (5, 3)


def test_parsing_can_be_interrupted():
    text = "kernel k() workgroup(1) {" + "v = v * v + c;" * 200_000 + "}"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, _thread.interrupt_main)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            vy.parse(text)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert gc.isenabled()
