"""Statements, entries, lines and control flow, of PTX as any compiler may write it."""

import random

import pytest

from vyre_py.errors import ParseError
from vyre_py.ptx import entries
from vyre_py.ptx.body import Body
from vyre_py.ptx.flow import Block, Loops, basic_blocks
from vyre_py.ptx.lines import locate, only_line_tables
from vyre_py.ptx.syntax import integer, read_statements, write_statements

FOREIGN = """// .version 1.0 {
.version 8.7 .target sm_90a, debug
.address_size 64
.global .u32 table[2][2] = {{1, 2}, {3}}; .extern .func (.param .b32 r) f(.param .b64 p);
.visible .entry k(.param .align 8 .b8 s[010], /* .param .u8 no, */ .param .u64 .ptr .global p)
.reqntid 0x20, 2U .pragma "a;{"; .maxnreg 0b100000
{
    .loc 1 7 3, function_name $L__info_string0+4, inlined_at 1 20 5
    { .reg .pred p; wait: mbarrier.try_wait.shared::cta.b64 p, [%r1+8]; @!p bra.uni wait; }
    .loc 1 0 3 mov.b64 {%r1, %r2}, /* %rd9; */
        %rd1;
    .loc 2 9 1
    call.uni (a), f, (b, c); ret;
}
.file 1 "a//b;.cu", 1700000000, 12
.file 2 "c.h"
.section .debug_str { $L__info_string0: .b8 95, 0 }
"""


def test_statements():
    found = [(s.label or s.opcode or s.text, s.guard) for s in read_statements(FOREIGN) if s.text]
    assert " ".join(f"@{guard} {name}" if guard else name for name, guard in found) == (
        ".version .target .address_size .global .extern .visible { .loc "
        "{ .reg wait mbarrier.try_wait.shared::cta.b64 @!p bra.uni } .loc mov.b64 .loc call.uni ret } "
        ".file .file .section { $L__info_string0 .b8 }"
    )


def test_operands():
    operands = {statement.name: statement.operands for statement in read_statements(FOREIGN)}
    assert operands["mbarrier"] == ["p", "[%r1+8]"]
    assert operands["mov"] == ["{%r1, %r2}", "%rd1"]
    assert operands["call"] == ["(a)", "f", "(b, c)"]
    assert operands["ret"] == []


def test_any_text_is_written_as_it_was_read():
    rng = random.Random(0)
    for _ in range(200):
        cut, resumed = sorted(rng.choices(range(len(FOREIGN)), k=2))
        text = FOREIGN[:cut] + rng.choice(["", '"', "/*", "@", "é", "}"]) + FOREIGN[resumed:]
        assert write_statements(read_statements(text)) == text


@pytest.mark.parametrize(
    "piece", ["{", "@ ", "a ", ".x ", ".pragma ", ".loc 1,", "/* ", '"', " ", ".entry k "]
)
def test_long_runs_of_one_thing_are_read_in_one_pass(piece):
    text = ".version 8.0 " + piece * 50_000
    assert write_statements(read_statements(text)) == text
    assert entries.read_entries(text) == {}


@pytest.mark.parametrize(
    ("text", "value"),
    [("0", 0), ("010", 8), ("8U", 8), ("0x1F", 31), ("0XfU", 15), ("0b101", 5), ("-12", -12), ("-017U", -15)]
    + [(text, None) for text in ("08", "0f3F800000", "1.5", "%r1", "", "9" * 5000)],
    ids=lambda given: str(given)[:12],
)
def test_integers(text, value):
    assert integer(text) == value


def test_entries():
    (entry,) = entries.read_entries(FOREIGN).values()
    assert (entry.name, entry.required_block) == ("k", (32, 2, 1))
    assert entry.parameters == (("s", 8, None), ("p", 8, "u64"))
    assert (entries.ptx_version(FOREIGN), entries.ptx_target(FOREIGN)) == ((8, 7), "sm_90a")
    assert ".maxnreg 32" in entries.with_register_limit(FOREIGN, 40)
    with pytest.raises(ParseError, match="cannot read the parameter"):
        entries.read_entries(FOREIGN.replace("[010]", "[08]"))


def test_words_in_comments_and_longer_words_do_not_count():
    assert entries.has_line_table(FOREIGN)
    assert not entries.has_line_table(".local .b8 x[4]; // .loc 1 2 3")


def test_lines():
    places = {statement.name: (line, *place) for line, place, statement in locate(FOREIGN)}
    assert [places[name] for name in ("bra", "mov", "ret")] == [
        (9, "a//b;.cu", 7),
        (10, "a//b;.cu", 7),
        (13, "c.h", 9),
    ]


def test_only_unused_labels_and_empty_sections_are_dropped():
    ptx = ".entry k() { begin: a: bra a; end: } .section .debug_macinfo { } .section .debug_str { .b8 0 }"
    assert only_line_tables(ptx) == ".entry k() { a: bra a; } .section .debug_str { .b8 0 }"


@pytest.mark.parametrize(
    ("code", "successors"),
    [
        ("a: @p bra b; bra a; b: ret;", [[2, 1], [0], []]),
        ("a: unused: { bra a; a: exit; } @p ret; bra a;", [[1], [], [3], [0]]),
        ("list: .branchtargets b, c; brx.idx i, list; b: trap; c: ret;", [[1, 2], [], []]),
    ],
)
def test_blocks(code, successors):
    body = Body([statement for statement in read_statements(code) if statement.text])
    assert [block.successors for block in basic_blocks(body)] == successors


def loops_of(successors):
    return Loops([Block(range(0), following) for following in successors])


def reached(edges, starts, avoided):
    found, pending = set(), list(starts)
    while pending:
        if (block := pending.pop()) != avoided and block not in found:
            found.add(block)
            pending += edges[block]
    return found


def test_every_natural_loop_is_found():
    """By the definition: the blocks that lead to a branch back to a block that dominates it."""
    rng, seen = random.Random(0), 0
    for _ in range(500):
        successors = [rng.sample(range(9), rng.randint(1, 2)) for _ in range(9)]
        live, loops = reached(successors, [0], None), loops_of(successors)
        predecessors = [[source for source in live if block in successors[source]] for block in range(9)]
        for header in live:
            if latches := set(predecessors[header]) - reached(successors, [0], header):
                seen += 1
                natural = {header} | reached(predecessors, latches, header)
                found = {block for block in live if loops.positions[block] in loops.extent(header)}
                leaving = {block for block in live if header in loops.left_from(block)}
                assert leaving == {block for block in found if not found.issuperset(successors[block])}
                # A loop with a second way in is not natural, and may share the header.
                has_one_entry = not found & reached(successors, [0], header)
                assert found == natural if has_one_entry else found > natural
    assert seen > 500


def test_loops_nest_ten_thousand_deep():
    depth = 10_000
    going_in = [[block + 1] for block in range(depth)]
    going_out = [[depth - 1 - level, depth + level + 1] for level in range(depth)]
    loops = loops_of([*going_in, *going_out, []])
    assert [len(loops.extent(header)) for header in range(depth)] == list(range(2 * depth, 0, -2))
    assert list(loops.left_from(depth + 5)) == [depth - 6]
