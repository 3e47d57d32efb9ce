"""Breaks each pass and lowering in turn, and runs the tests that should notice. Exits 1 if one is missed.

    python scripts/mutate_lowering.py [PATTERN]

Each break is made in memory, in a forked process. No file is changed.
"""

import argparse
import inspect
import multiprocessing
import os
import re
import sys
import tempfile
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import pytest

from vyre_py.emit.nvptx import atomics
from vyre_py.ir import typed as t
from vyre_py.ir.ops import OPS
from vyre_py.ir.types import BOOL
from vyre_py.mir import fold, ranges, translate
from vyre_py.simulator import scheduler
from vyre_py.testing.fuzzing.differential import run_cases
from vyre_py.testing.fuzzing.programs import seeded_case

PATIENCE_SECONDS = 600
STEP_LIMIT = 20_000
"""A broken loop need not run for long."""
LOWERING = ("tests/testing/test_lowering.py", "tests/emit/test_ptx.py", "tests/emit/test_buffers.py")
FILES = ("tests/test_filetests.py::test_launches",)
PASSES = ("tests/mir/test_passes.py",)
GENERAL = (*PASSES, *FILES, *LOWERING, "tests/testing/test_properties.py::test_device_equals_reference")
COPIES, FRAGMENTS, TILES = ((f"tests/tensor/test_{name}.py",) for name in ("copies", "fragments", "tiles"))
SELECTED = "not reference] and not reference- and not another_process"
"""The reference uses no lowering, and another process would differ from this one whatever is broken."""
RANGES = ("tests/mir/test_ranges.py",)
FOLDING = ("tests/mir/test_folding.py",)


class Mutant(NamedTuple):
    name: str
    apply: Callable[[], None]
    tests: tuple[str, ...]


def tests_of(operation):
    return (f"tests/testing/test_operations.py::test_operation[{operation}-sim]",)


def flipped(b, value):
    """With the lowest bit of each lane wrong."""
    if value.type.element is BOOL:
        return b.op("not", value)
    (bits,) = b.emit("bitcast", (value,), (value.type.unsigned,))
    return b.emit("bitcast", (b.op("xor", bits, 1),), (value.type,))[0]


def spoil_operation(name, type):
    right = translate._EXPRESSIONS[t.Operation]

    def wrong(b, node):
        *others, last = right(b, node)
        is_chosen = (node.op.name, node.operand_type) == (name, type) and not b.is_library
        return [*others, flipped(b, last) if is_chosen else last]

    translate._EXPRESSIONS[t.Operation] = wrong


def operation_mutants():
    """One for each operation on integers, and one on floats. It is wrong on one type, and they take turns."""
    for turn, (name, op) in enumerate(OPS.items()):
        if op.group == "atomic":
            other = {"add": "max", "min": "max", "max": "min", "and": "or", "or": "xor", "xor": "or"}
            instruction = other.get(atomics.INSTRUCTIONS[name], "ld" if op.operands else None)
            if instruction:
                yield Mutant(name, partial(atomics.INSTRUCTIONS.update, {name: instruction}), tests_of(name))
            continue
        for types in ([type for type in op.types if type.is_float is kind] for kind in (False, True)):
            if types:
                type = types[turn % len(types)]
                yield Mutant(f"{name} on {type}", partial(spoil_operation, name, type), tests_of(name))


def narrow_facts(table, name, change):
    right = table[name]
    table[name] = lambda *args: change(known) if isinstance(known := right(*args), ranges.Facts) else known


def fact_mutants():
    """Two for each rule that gives a range."""
    changes = {
        "range": lambda known: known._replace(high=max(known.low, known.high - 1)),
        "multiple": lambda known: known._replace(multiple=2 * known.multiple),
    }
    others = fold.FOLDS.keys() - {*ranges.EXACT_RESULT, *fold.COMPARISONS, "bitcast", "lane"}
    for table, names, tests in (
        (ranges.EXACT_RESULT, ranges.EXACT_RESULT, RANGES),
        (fold.FOLDS, sorted(others), FOLDING),
    ):
        for name in names:
            for what, change in changes.items():
                yield Mutant(f"the {what} of {name}", partial(narrow_facts, table, name, change), tests)


def edited_code(path, old, new):
    function = inspect.unwrap(resolve_name(f"vyre_py.{path}"))
    source = textwrap.dedent(inspect.getsource(function))
    if old not in source:
        raise SystemExit(f"{path} no longer has `{old}`: bring its row in this script up to date")
    scope = {}
    exec("from __future__ import annotations\n" + source.replace(old, new, 1), function.__globals__, scope)
    return function, inspect.unwrap(scope[function.__name__]).__code__


# By function: a piece of it, what replaces that, and the operation or the tests that should notice.
EDITS = {
    "mir.ranges:decide": [
        ("a.high < b.low else", "a.high <= b.low else", RANGES),
        ("a.low > b.high else", "a.low >= b.high else", RANGES),
    ],
    "mir.ranges:wrapped": [("facts.within(type.min, type.max)", "facts.high <= type.max", RANGES)],
    "mir.fold:_outcome": [
        ("not b.within(0, type.bits - 1)", "not b.within(0, type.bits)", FOLDING),
        ("exact.within(type.min, type.max)", "exact.high <= type.max", FOLDING),
    ],
    "mir.fold:_binary": [
        (" and name in _COMMUTING", "", FOLDING),
        ('(name, type) == ("and", BOOL)', 'name == "and"', FOLDING),
    ],
    "mir.fold:_select": [("ranges.either(a.facts, b.facts)", "a.facts", FOLDING)],
    "mir.fold:_piece": [("packed.args[position]", "packed.args[0]", FOLDING)],
    "mir.fold:_pack": [("origins == [(origins[0][0], k) for k in range(len(pieces))]", "True", FOLDING)],
    "mir.builder:Builder._inside": [("self._forget_since(computed)", "pass", GENERAL)],
    "mir.builder:Builder._merge": [
        ("result.number > outer_values or ", "", GENERAL),
        ("ranges.either(*[value.facts for value in column])", "result.facts", GENERAL),
    ],
    "mir.variables:VariableBuilder.branch": [("self.variables.update(", "(", GENERAL)],
    "mir.translate:translate": [("(declared.multiple_of)", "(2 * declared.multiple_of)", GENERAL)],
    "mir.translate:_assigned": [("in t.blocks(statement)", "in ()", GENERAL)],
    "mir.translate:_Translator.iteration": [("t.Break: after", "t.Break: end", GENERAL)],
    "mir.translate:_Translator.if_statement": [("self.exit(after)", "pass", GENERAL)],
    "mir.translate:_Translator.while_statement": [
        ("self.next(self.values_of(carried), keep_rolled=True)", "self.exit(after)", GENERAL),
        ("keep_rolled=True", "keep_rolled=False", LOWERING),
    ],
    "mir.translate:_Translator.return_statement": [("in node.values", "in node.values[::-1]", GENERAL)],
    "mir.translate:_Translator.logical": [
        ('self.when(left if node.symbol == "&&"', "self.when(left if True", GENERAL),
        ("self.value(node.left)", "(self.value(node.left), self.value(node.right))[0]", GENERAL),
    ],
    "mir.ranges:id_range": [("(0, threads - 1)", "(0, max(0, threads - 2))", GENERAL)],
    "mir.translate:_Translator.check_index": [("if self.shared.traps", "if False", GENERAL)],
    "mir.translate:_Translator.reference": [("(node, axis) not in self.kernel.sites", "False", GENERAL)],
    "mir.passes.vectors:_Splitter._choices": [('"eq", at', '"ge", at', GENERAL)],
    "mir.passes.vectors:_Splitter.copy_instruction": [
        ("self.select(is_chosen, value, lane)", "self.select(is_chosen, lane, value)", GENERAL)
    ],
    "mir.passes.inline:_Inliner._call": [
        (", *[arg.facts for arg in args]", "", GENERAL),
        (" or any(map(product_in, args))", "", PASSES),
    ],
    "mir.passes.inline:_Inliner._is_chain": [("v.type is not BOOL", "True", PASSES)],
    "mir.passes.inline:product_in": [(' and value.type.kind == "unsigned"', "", GENERAL)],
    "mir.passes.loops:Unroller.copy_for": [("in values:", "in values[:-1]:", GENERAL)],
    "mir.passes.loops:Unroller._rolled": [
        ('"lt", start, stop', '"le", start, stop', GENERAL),
        ('"ge", step, 1', '"ne", step, 0', GENERAL),
        ('"ge", step, 1', '"ge", step, 0', GENERAL),
        ('"lt", following[0], stop', '"le", following[0], stop', GENERAL),
        ("inside.high + step.facts.high > start.type.max", "False", GENERAL),
        ('"gt", self._distance', '"ge", self._distance', GENERAL),
        ("stop.facts.high - 1", "stop.facts.high - 2", GENERAL),
        ("min(start.facts.multiple, step.facts.multiple)", "start.facts.multiple", GENERAL),
        ('self.op("rem", trips, copies)', 'self.op("rem", trips, 1)', GENERAL),
        ("bound.facts.within(0, U32.max // 2)", "bound.facts.low >= 0", GENERAL),
    ],
    "mir.passes.loops:Unroller._trips": [("stop), 1)", "stop), 0)", GENERAL)],
    "mir.passes.loops:Unroller._repeat": [('"ne", remaining, 0', '"gt", remaining, 1', GENERAL)],
    "mir.passes.loops:_may_be_miscounted": [
        (" or may_overflow", "", LOWERING),
        (" or step.known > _MOST_PLAIN_STEP", "", GENERAL),
        ("may_wrap or may_overflow or step.known > _MOST_PLAIN_STEP", "may_overflow", LOWERING),
    ],
    "mir.passes.bounds:_check_index": [("index, count, extent", "index, 1, extent", GENERAL)],
    "mir.passes.bounds:_atomic": [("element.in_range", "TRUE", GENERAL)],
    "mir.passes.bounds:_zero": [
        ('!= "private"', "is not None", GENERAL),
        ("range(0, count,", "range(0, count - 1,", GENERAL),
        ("following, count)", "following, count - 1)", GENERAL),
    ],
    "mir.passes.ids:read_id": [("signature.subgroup_size - 1", "31", GENERAL)],
    "mir.passes.ids:builtin": [("signature.workgroup[axis]", "signature.workgroup[0]", GENERAL)],
    "mir.views:Memory.part": [
        ("b.convert(index, U64)", "b.convert(b.convert(index, index.type.unsigned), U64)", GENERAL),
        ('"lt", at', '"le", at', GENERAL),
        ("b.all_of(view.in_range, ", "b.all_of(", GENERAL),
    ],
    "mir.views:Memory._step_in_tile": [('"and", at, 7', '"and", at, 3', TILES)],
    "mir.views:Memory.is_all_inside": [
        ("count - 1), count - 1)", "count - 1), 0)", GENERAL),
        ('b.op("max", extent, count - 1)', "extent", GENERAL),
        ("min(at.facts.multiple, extent.facts.multiple)", "at.facts.multiple", GENERAL),
    ],
    "mir.views:Memory._is_aligned": [
        ("if view.offset.facts.multiple * view.element.size < size", "if False", GENERAL),
        ("if base_is_aligned", "if True", GENERAL),
    ],
    "mir.views:Memory.plan_wide": [("all_of(row.in_range, ", "all_of(", GENERAL)],
    "mir.views:Memory.first_position": [("if may_wrap", "if False", GENERAL)],
    "mir.fragments:Block._elements": [("== self.transposed", "", FRAGMENTS)],
    "mir.fragments:Block.store": [("if pair_may_start_outside", "if False", FRAGMENTS)],
    "mir.fragments:copy_now": [("origin.indices[-1], True", "origin.indices[-1], False", COPIES)],
    "mir.status:printed_words": [("bits_of(b, lane)", "lane", FILES)],
    "mir.passes.collectives:butterfly": [("[::-1]", "", "subgroup_add")],
    "mir.passes.collectives:scan": [('"ge"', '"gt"', "subgroup_scan_add")],
    "mir.passes.collectives:source_lane": [('b.op("min", distance, width)', "distance", "shuffle_down")],
    "mir.passes.collectives:broadcast": [
        ('b.emit("barrier", data="workgroup")\n    results', "results", LOWERING),
        ('b.emit("barrier", data="workgroup")\n    return', "return", LOWERING),
    ],
    "mir.passes.arithmetic:_in_a_word": [
        (" and y.facts.within(0, U32.max)", "", GENERAL),
        ("y.facts.low == 0", "False", GENERAL),
    ],
    "mir.passes.arithmetic:_division": [
        ('"eq", y, -1', '"eq", y, -2', "div"),
        ('"eq", y, 0', '"eq", y, 1', "rem"),
        ('b.op("neg", x)', "x", "div"),
        ("else type.max", "else 0", "div"),
    ],
    "mir.passes.arithmetic:_shift": [
        ("resized.facts.within(0, x.type.bits - 1)", "True", "shl"),
        ("within(0, x.type.bits - 1)", "within(0, x.type.bits)", GENERAL),
    ],
    "mir.passes.arithmetic:_magnitude": [("x.facts.low >= 0", "x.facts.high >= 0", "abs")],
    "mir.passes.arithmetic:_sign": [("b.select(is_signed_number,", 'b.select(b.op("ne", x, 0.0),', "sign")],
    "mir.passes.arithmetic:_mul_sat": [('"lt", high', '"lt", low', "mul_sat")],
    "mir.passes.arithmetic:_with_carry": [
        ('"gt", total', '"ge", total', "add_carry"),
        ("b.op(passes, total, first)", "False", GENERAL),
    ],
    "mir.passes.arithmetic:_piece": [("instruction.data * type.bits", "instruction.data * 8", GENERAL)],
    "mir.passes.arithmetic:_pack": [("(instruction.args)", "(instruction.args[::-1])", GENERAL)],
    "mir.passes.arithmetic:_convert": [
        ("0x7FFF), is_odd", "0x7FFF), 1", "convert"),
        ('b.op("is_nan", value)', "constant(BOOL, False)", "convert"),
        ('"ne", value, 0', '"gt", value, 0', "convert"),
    ],
    "mir.passes.arithmetic:rounds_twice": [
        ("source.bits >= 32", "source.bits > 32", "convert"),
        ("source is F64", "False", "convert"),
    ],
    "mir.passes.dead_code:live_values": [("list(function.results)", "[]", GENERAL)],
    "mir.passes.dead_code:_swept": [
        ("live.isdisjoint(instruction.results)", "False", PASSES),
        ("live.isdisjoint(instruction.results)", "instruction.result not in live", GENERAL),
    ],
    "emit.writer:FunctionWriter.wrap_flag": [('" nsw" if', '" nuw" if', GENERAL)],
    "emit.writer:FunctionWriter.write_mul_hi": [('"sext"', '"zext"', "mul_hi")],
    "emit.writer:FunctionWriter.write_convert": [('"fptosi" if', '"fptoui" if', "convert")],
    "emit.writer:_cast_between": [
        ('"sitofp" if', '"uitofp" if', "convert"),
        ('"sext" if', '"zext" if', "convert"),
    ],
    "emit.nvptx.lowering:_id": [("(2, 1, 0)", "(0, 1, 2)", GENERAL)],
    "emit.nvptx.arithmetic:_round_to_odd": [('("rm", "rp")', '("rn", "rn")', "convert")],
    "emit.nvptx.arithmetic:_convert": [("type.bits == 32", "type.bits >= 32", "convert")],
    "emit.nvptx.arithmetic:_fma": [('"fma.{}.f32', '"fma.rn.f32', "fma")],
    "emit.nvptx.arithmetic:_convert_pair": [("[::-1]", "", GENERAL)],
    "emit.nvptx.carries:Chainer._holds": [
        ("self._flag[:2] != (carry, name)", "self._flag[0] is not carry", GENERAL),
        ("self._flag[:2] != (carry, name)", "self._flag[1] != name", GENERAL),
        (" or self._flag[2] is not self.body", "", GENERAL),
        (' and later.op != "call"', "", GENERAL),
    ],
    "emit.nvptx.carries:Chainer.with_carry": [(' and "mul" not in products', "", LOWERING)],
    "emit.nvptx.carries:Chainer._sum": [("a.type.bits == 64", "False", LOWERING)],
    "mir.passes.inline:range_of_sum": [("total.within(0, a.type.max)", "total.high <= a.type.max", GENERAL)],
    "emit.nvptx.carries:_statement": [("writes_early=True", "writes_early=False", GENERAL)],
    "emit.nvptx.memory:_combined": [
        ("_scaled(second, -1)", "second", GENERAL),
        (" or not never_wraps(source)", ' or source.op not in ("add", "sub", "mul", "shl")', GENERAL),
        (" and given.facts.within(type.min, type.max)", "", GENERAL),
    ],
    "emit.nvptx.memory:_divide_apart": [
        (" and never_wraps(addition)", "", FILES),
        (" or (varying.facts.multiple % divisor.known and fixed.known % divisor.known)", "", FILES),
    ],
    "emit.nvptx.memory:_candidates": [('"eq", offset, k', '"ge", offset, k', TILES)],
    "emit.nvptx.memory:_read": [('storage.type.access == "in"', "True", LOWERING)],
    "emit.nvptx.memory:_write": [("b.when(guard)", "b.when(TRUE)", GENERAL)],
    "emit.nvptx.atomics:_atomic": [
        ('"ld.{order}.{scope}.b{type.bits} $0, [$1];"', '"mov.b{type.bits} $0, 0;"', "atomic_load"),
        ('b.op("neg", args[0])', "args[0]", "atomic_sub"),
        ("_fence(b, order)", "pass", LOWERING),
        ("stop_after_any_fault(b)", "pass", GENERAL),
    ],
    "emit.nvptx.atomics:_update": [
        ("atom.{order}", "atom.relaxed", LOWERING),
        ("ptx_type(type) if", "type.unsigned.name if", "atomic_min"),
    ],
    "emit.nvptx.atomics:_by_swapping": [('b.op("ne", found, expected)', 'b.op("ne", found, found)', GENERAL)],
    "emit.nvptx.atomics:_fence": [('order != "relaxed"', "False", LOWERING)],
    "emit.nvptx.collectives:_barrier": [
        ('"bar.sync 0;"', '""', GENERAL),
        ("if not b.can_trap", "if True", LOWERING),
        ('"bar.warp.sync $0;"', '""', GENERAL),
    ],
    "emit.nvptx.collectives:meet_subgroup": [("if b.can_trap", "if False", LOWERING)],
    "emit.nvptx.collectives:_members": [("_all_lanes(b)), _first_lane(b)", "U32.max), 0", GENERAL)],
    "emit.nvptx.collectives:_ballot": [("in_warp, _first_lane(b)", "in_warp, 0", "subgroup_ballot")],
    "emit.nvptx.collectives:_reduce": [("I32 if type.is_signed else U32", "U32", "subgroup_min")],
    "emit.nvptx.collectives:_shuffle": [("b.signature.subgroup_size - 1", "WARP - 1", "shuffle_xor")],
    "emit.nvptx.collectives:_shift": [("distance.facts.within(0, WARP - 1)", "True", "shuffle_up")],
    "emit.nvptx.collectives:_workgroup_vote": [("if b.can_trap:", "if False:", LOWERING)],
    "emit.nvptx.reports:record_fault": [("status.INDEX, index", "status.INDEX, extent", GENERAL)],
    "emit.nvptx.reports:_print": [("_WORD * position", "0", FILES)],
    "emit.nvptx.matrices:_async_copy": [("TRUE if may_be_partial else is_inside", "TRUE", COPIES)],
    "emit.nvptx.matrices:_is_regular": [("col, _ROW_BYTES // size - 1", "col, 0", FRAGMENTS)],
    "emit.nvptx.matrices:_load_fragment": [("block.is_b != block.transposed", "block.is_b", FRAGMENTS)],
    "emit.nvptx.matrices:_mma": [("*halves[0], *halves[1]", "*halves[1], *halves[0]", FRAGMENTS)],
    "emit.nvptx.hopper:_wait": [("phases, U32), 1)", "phases, U32), 0)", TILES)],
    "emit.nvptx.hopper:_panels": [("first * rows", "first", TILES)],
    "emit.nvptx.hopper:_descriptors": [("k // width * panel", "k // width", TILES)],
}


def edit_mutants():
    for path, edits in EDITS.items():
        for old, new, tests in edits:
            function, code = edited_code(path, old, new)
            chosen = tests_of(tests) if isinstance(tests, str) else tests
            yield Mutant(f"{path}: {old!r} to {new!r}", partial(setattr, function, "__code__", code), chosen)


def run_tests(mutant, output):
    mutant.apply()
    for remembering in (fold._outcome, ranges.wrapped):  # What they have kept is of the code before.
        remembering.cache_clear()
    os.dup2(output.fileno(), 1)
    options = ["-x", "-q", "-rf", "--tb=no", "--assert=plain", "-p", "no:cacheprovider", "-m", "not gpu"]
    sys.exit(int(pytest.main([*options, "-k", SELECTED, *mutant.tests])))


def outcome(mutant):
    """The verdict, and the test that failed."""
    with tempfile.TemporaryFile("w+") as output:
        process = multiprocessing.get_context("fork").Process(target=run_tests, args=(mutant, output))
        process.start()
        process.join(PATIENCE_SECONDS)
        process.kill()
        output.seek(0)
        failed = re.search(r"^FAILED \S*::(.*)", output.read(), re.MULTILINE)
    # An error in collecting the tests, or finding none, is not a catch.
    verdict = {0: "MISSED", 1: "caught", None: "HUNG"}.get(process.exitcode, "ERROR")
    return verdict, failed[1] if failed else ""


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="", help="only the breaks whose names match")
    pattern = parser.parse_args().pattern
    os.chdir(Path(__file__).parents[1])
    os.environ.update(VYRE_CACHE="0", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", COLUMNS="160")
    scheduler.DEFAULT_STEP_LIMIT = STEP_LIMIT
    # Once here, and not in every fork: the grammars, LLVM and the simulator's tables.
    run_cases([seeded_case(0)], ["sim"])

    every = [*operation_mutants(), *fact_mutants(), *edit_mutants()]
    mutants = [mutant for mutant in every if re.search(pattern, mutant.name)]
    all_tests = tuple(dict.fromkeys(test for mutant in mutants for test in mutant.tests))
    if not mutants:
        raise SystemExit("no break has such a name")
    verdict, test = outcome(Mutant("nothing", lambda: None, all_tests))
    if verdict != "MISSED":
        raise SystemExit(f"the tests do not pass as they are: {test or verdict}")
    caught = 0
    for mutant in mutants:
        verdict, test = outcome(mutant)
        caught += verdict == "caught"
        print(f"{verdict:8}{mutant.name}" + f"\n{'':12}by {test}" * bool(test), flush=True)
    print(f"{caught} of {len(mutants)} breaks are caught")
    return 0 if caught == len(mutants) else 1


if __name__ == "__main__":
    sys.exit(main())
