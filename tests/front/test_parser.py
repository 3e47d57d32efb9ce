from pathlib import Path

import pytest

import vyre_py as vy
from vyre_py.ir import nodes as n

MISTAKES = [
    "let a = 1\nlet b = 2;",
    "let a = (1 + 2;",
    "let a = 1 +;",
    "let a = 1; // note",
    "/* note */",
    "let a = 1.;",
    "let a = .5;",
    "let a = 1.0f;",
    "let a = 0x1.8p3;",
    "let a = 1e999;",
    "let a = 1.5u32;",
    "let a = b < c < d;",
    "let a = b ? c : d;",
    "let a = b ** 2;",
    "let a = b and c;",
    "let a = b as f32;",
    "let mut a = 1;",
    "let for = 1;",
    "let f32 = 1;",
    "let é = 1;",
    "let a = b \u2212 c;",
    "lett a = 1;",
    "float a = 1.0;",
    "a++;",
    "if a = 1 { }",
    "if a: b = 1;",
    "if a { } elif b { }",
    "for i in range(4) { }",
    "for i in 0..4 stpe 2 { }",
    "for (i = 0; i < 4; i += 1) { }",
    'trap("open);',
    "trap('single');",
    'trap("\\q");',
    "if a {",
    "} }",
    "} kernal j() workgroup(1) {",
    "} def f() {",
    "} fn f(x) {",
    "} fn f(x: inn f32[]) {",
    "let p = P { a: 1.0 };",
    "let a = f[f32](b);",
    "let a = std.random.uniform(f32, 1, 0, 0);",
    "const if a { } else const if b { }",
    "} kernel j[T](x: in T[]) workgroup(1) {",
    "} struct P[T] { a: T;",
    "} import std;",
    "\x00",
    "\x1b[2J",
]


def value(text):
    return vy.parse(f"const C = {text};").items[0].value


def test_comments_may_stand_in_the_head_of_a_struct():
    spread = vy.parse("struct # one\nP # two\npacked # three\n{ a: f32; }")
    assert spread == vy.parse("struct P packed { a: f32; }")


def test_syntax_errors_are_pinned(pinned):
    messages = []
    for mistake in MISTAKES:
        with pytest.raises(vy.ParseError) as caught:
            vy.parse(f"kernel k() workgroup(1) {{\n{mistake}\n}}\n", "k.vyre")
        messages.append(f"{caught.value}\n")
    pinned(Path(__file__).parent / "syntax_errors.txt", "\n".join(messages))


@pytest.mark.parametrize(
    ("text", "number", "suffix"),
    [
        ("7", 7, None),
        ("007", 7, None),
        ("1_000u32", 1000, "u32"),
        ("0xffu8", 255, "u8"),
        ("0x1f32", 0x1F32, None),
        ("0b101", 5, None),
        ("-128i8", -128, "i8"),
        ("1e-3", 0.001, None),
        ("1.5E+2f64", 150.0, "f64"),
        ("2bf16", 2.0, "bf16"),
        ("-0.0", -0.0, None),
        ("true", True, None),
        # Just above a tie in f32, on which the nearest f64 lies exactly.
        ("1.00000005960464477539062500001f32", 1 + 2**-23, "f32"),
    ],
)
def test_literals(text, number, suffix):
    assert value(text) == n.Literal(number, suffix)


@pytest.mark.parametrize(
    ("text", "grouped"),
    [
        (
            "a || b && c == d | e ^ f & g << h + i * j",
            "a || (b && (c == (d | (e ^ (f & (g << (h + (i * j))))))))",
        ),
        (
            "a * b + c >> d & e ^ f | g < h && i || j",
            "((((((((a * b) + c) >> d) & e) ^ f) | g) < h) && i) || j",
        ),
        ("a - b + c", "(a - b) + c"),
        ("a / b % c * d", "((a / b) % c) * d"),
        ("-a[0] * ~b", "(-(a[0])) * (~b)"),
        ("a -1", "a - (1)"),
        ("a--1", "a - (-1)"),
        ("a<-1", "a < (-1)"),
        ("0xe+1", "14 + 1"),
    ],
)
def test_precedence(text, grouped):
    assert value(text) == value(grouped)


def test_a_minus_belongs_only_to_a_literal_directly_after_it():
    assert value("-(1)") == n.Unary("-", n.Literal(1))
    assert value("--1") == n.Unary("-", n.Literal(-1))


def test_escapes():
    assert value(r'"\"\\\n\t\u{e9}é # no comment"') == n.Text('"\\\n\téé # no comment')


def test_contextual_keywords_are_names():
    words = "step out inout workgroup min_workgroups align multiple_of relaxed barrier print vec"
    program = vy.parse("".join(f"const {word} = 1;" for word in words.split()))
    assert [item.name for item in program.items] == words.split()


@pytest.mark.parametrize("word", [*sorted(n.KEYWORDS), "bool", "bf16", "u8x16"])
def test_reserved_words_are_not(word):
    with pytest.raises(vy.ParseError, match="reserved"):
        vy.parse(f"kernel k() workgroup(1) {{ let {word} = 1; }}")


@pytest.mark.parametrize("given", [None, 3, Path("k.vyre")])
def test_what_is_not_text(given):
    with pytest.raises(vy.ParseError, match="expected source text"):
        vy.parse(given)


def test_a_path_may_name_the_text():
    with pytest.raises(vy.ParseError) as caught:
        vy.parse("?", Path("k.vyre"))
    assert str(caught.value).startswith("k.vyre:1:1: ")


def test_text_that_is_cut_anywhere_gives_a_result_or_a_parse_error():
    text = "const K: u8[1] = [1]; fn f(b: out u8[]) -> (u8, u8) "
    text += '{ unroll(2) for i in 0..1 step 1 { trap("é"); } }'
    complete = []
    for end in range(len(text) + 1):
        try:
            vy.parse(text[:end])
            complete.append(end)
        except vy.ParseError as error:
            assert "\nFix: " in str(error)
    assert complete == [0, 21, 22, len(text)]
