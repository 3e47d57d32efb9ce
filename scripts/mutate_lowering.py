"""Breaks each lowering in turn, and runs the tests that should notice. Exits 1 if a break goes unnoticed.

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
from vyre_py.emit.conversions import bits_of, from_bits, lanes
from vyre_py.emit.integers import binary, negate
from vyre_py.emit.values import gather

from vyre_py.emit import arithmetic, atomics, collectives, kernel
from vyre_py.ir.ops import OPS
from vyre_py.ir.types import BOOL
from vyre_py.lower import facts
from vyre_py.simulator import scheduler
from vyre_py.testing.fuzzing.differential import run_cases
from vyre_py.testing.fuzzing.programs import seeded_case

PATIENCE_SECONDS = 600
STEP_LIMIT = 20_000
"""A broken loop need not run for long."""
LOWERING = ("tests/testing/test_lowering.py", "tests/emit/test_ptx.py", "tests/emit/test_buffers.py")
GENERAL = (
    "tests/test_filetests.py::test_launches",
    *LOWERING,
    "tests/testing/test_properties.py::test_device_equals_reference",
)
SELECTED = "not reference] and not reference- and not another_process"
"""The reference uses no lowering, and another process would differ from this one whatever is broken."""
FACTS = ("tests/testing/test_facts.py",)


class Mutant(NamedTuple):
    name: str
    apply: Callable[[], None]
    tests: tuple[str, ...]


def tests_of(operation):
    return (f"tests/testing/test_operations.py::test_operation[{operation}-sim]",)


def flipped(w, result):
    """The last of some results, with its lowest bit wrong."""
    if isinstance(result, tuple):
        return (*result[:-1], flipped(w, result[-1]))
    wrong = [
        negate(w, lane)
        if lane.type is BOOL
        else from_bits(w, binary(w, "xor", bits_of(w, lane), 1), lane.type)
        for lane in lanes(w, result)
    ]
    return gather(result.type, wrong)


def spoil_row(table, name, type):
    right = table[name]

    def wrong(owner, *args):
        result = right(owner, *args)
        return flipped(getattr(owner, "_w", owner), result) if args[name == "select"].type is type else result

    table[name] = wrong


def spoil_library_call(name, type):
    right = kernel.KernelWriter.operation

    def wrong(self, node):
        results = right(self, node)
        return [flipped(self.w, results[0])] if (node.op.name, node.operand_type) == (name, type) else results

    kernel.KernelWriter.operation = wrong


def operation_mutants():
    """One for each row of each table. It is wrong on one type only, and the types take turns."""
    for turn, (name, op) in enumerate(OPS.items()):
        if op.group == "atomic":
            other = {"add": "max", "min": "max", "max": "min", "and": "or", "or": "xor", "xor": "or"}
            instruction = other.get(atomics.INSTRUCTIONS[name], "ld" if op.operands else None)
            if instruction:
                yield Mutant(name, partial(atomics.INSTRUCTIONS.update, {name: instruction}), tests_of(name))
            continue
        integers, floats = ([type for type in op.types if type.is_float is kind] for kind in (False, True))
        for types, own in ((integers, arithmetic.INTEGER_LOWERINGS), (floats, arithmetic.FLOAT_LOWERINGS)):
            if types:
                type = types[turn % len(types)]
                tables = [own, collectives.LANE_LOWERINGS, collectives.WHOLE_LOWERINGS]
                table = next((table for table in tables if name in table), None)
                spoil = partial(spoil_row, table) if table else spoil_library_call
                yield Mutant(f"{name} on {type}", partial(spoil, name, type), tests_of(name))


def narrow_facts(name, change):
    right = facts.EXACT_RESULT[name]
    facts.EXACT_RESULT[name] = lambda a, b: (known := right(a, b)) and change(known)


def fact_mutants():
    changes = {
        "range": lambda known: known._replace(high=max(known.low, known.high - 1)),
        "multiple": lambda known: known._replace(multiple=2 * known.multiple),
    }
    for name in facts.EXACT_RESULT:
        for what, change in changes.items():
            yield Mutant(f"the {what} of {name}", partial(narrow_facts, name, change), FACTS)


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
    "emit.arithmetic:_safe_divisor": [
        ('"ne", b, -1', '"ne", b, -2', "div"),
        ('"ne", b, 0', '"ne", b, 1', "rem"),
    ],
    "emit.arithmetic:_divide": [
        ("_negative(w, a)", "a", "div"),
        ("else a.type.max", "else 0", "div"),
    ],
    "emit.arithmetic:_count": [
        ("resized.facts.within(0, a.type.bits - 1)", "True", "shl"),
        ("within(0, a.type.bits - 1)", "within(0, a.type.bits)", GENERAL),
    ],
    "emit.arithmetic:_mul_hi": [('"sext"', '"zext"', "mul_hi")],
    "emit.arithmetic:_mul_sat": [('"lt", high', '"lt", low', "mul_sat")],
    "emit.arithmetic:_count_bits": [("Facts(0, a.type.bits)", "Facts(0, a.type.bits - 1)", GENERAL)],
    "emit.arithmetic:_clamp": [
        ('"min", apply(w, "max", x, low), high', '"max", apply(w, "min", x, high), low', "clamp")
    ],
    "emit.arithmetic:_fma": [('"fma.{}.f32', '"fma.rn.f32', "fma")],
    "emit.arithmetic:_float_sign": [('"one"', '"une"', "sign")],
    "emit.carries:with_carry": [
        ("w.carry_flag.get(carry.ref) != name", "not w.carry_flag", GENERAL),
        ("w.carry_flag.get(carry.ref) != name", "carry.ref not in w.carry_flag", GENERAL),
    ],
    "emit.carries:multiply": [(" and not a.type.is_signed", "", GENERAL)],
    "emit.carries:_folded": [("0 <= total <= ", "total <= ", GENERAL)],
    "emit.conversions:narrow": [
        ("0x7FFF), is_odd", "0x7FFF), 1", "convert"),
        ("select(w, is_nan,", "select(w, constant(BOOL, False),", "convert"),
    ],
    "emit.conversions:round_to_odd": [('("rm", "rp")', '("rn", "rn")', "convert")],
    "emit.conversions:convert_scalar": [
        ("fcmp une", "fcmp one", "convert"),
        ("source.bits >= 32", "source.bits > 32", "convert"),
        ("source is F64 or ", "", "convert"),
        ('"sitofp" if', '"uitofp" if', "convert"),
    ],
    "emit.conversions:_float_to_integer": [
        ('"fptosi.sat" if', '"fptoui.sat" if', "convert"),
        ("value.type is F32 and type.bits == 32", "value.type is F32 and type.bits >= 32", "convert"),
    ],
    "emit.conversions:convert": [("[::-1]", "", GENERAL)],
    "emit.conversions:_join": [("enumerate(higher, 1)", "enumerate(higher[::-1], 1)", GENERAL)],
    "emit.conversions:_piece": [("position * type.bits", "position * 8", GENERAL)],
    "emit.integers:resize": [('"sext" if', '"zext" if', "convert")],
    "emit.integers:_fit_a_word": [(" and b.facts.within(0, U32.max)", "", GENERAL)],
    "emit.integers:_combined": [("_scaled(b, -1)", "b", GENERAL)],
    "emit.integers:select": [("f.either(a.facts, b.facts)", "a.facts", GENERAL)],
    "emit.atomics:atomic": [
        ('"ld.{order}.{scope}.b{type.bits} $0, [$1];"', '"mov.b{type.bits} $0, 0;"', "atomic_load"),
        ('apply(w, "neg", args[0])', "args[0]", "atomic_sub"),
        (
            "w.when(element.in_range)",
            "w.when(compare(w, 'eq', constant(element.offset.type, 0), 0))",
            GENERAL,
        ),
        ("fence(w, order)", "pass", LOWERING),
    ],
    "emit.atomics:_update": [
        ("atom.{order}", "atom.relaxed", LOWERING),
        ("ptx_type(type) if", "type.unsigned.name if", "atomic_min"),
    ],
    "emit.atomics:_float_extreme": [("after, again)", "after, after)", GENERAL)],
    "emit.atomics:fence": [('order != "relaxed"', "False", LOWERING)],
    "emit.collectives:Collectives.workgroup_barrier": [
        ('"bar.sync 0;"', '""', GENERAL),
        ("if self._reports.can_trap", "if False", GENERAL),
    ],
    "emit.collectives:Collectives.subgroup_barrier": [('"bar.warp.sync $0;"', '""', GENERAL)],
    "emit.collectives:Collectives.meet_subgroup": [("if self._reports.can_trap", "if False", LOWERING)],
    "emit.collectives:Collectives._members": [
        ("(1 << self._width) - 1), self._first_lane()", "U32.max), 0", GENERAL)
    ],
    "emit.collectives:Collectives._ballot": [
        ("in_warp, self._first_lane()", "in_warp, 0", "subgroup_ballot")
    ],
    "emit.collectives:Collectives._reduce": [
        ("[::-1]", "", "subgroup_add"),
        ("I32 if type.is_signed else U32", "U32", "subgroup_min"),
    ],
    "emit.collectives:Collectives._scan": [('"ge"', '"gt"', "subgroup_scan_add")],
    "emit.collectives:Collectives._shuffle": [("self._width - 1", "_WARP - 1", "shuffle_xor")],
    "emit.collectives:Collectives._shift": [("distance.facts.within(0, _WARP - 1)", "True", "shuffle_up")],
    "emit.collectives:Collectives._broadcast": [
        ("False)\n    self.workgroup_barrier()\n    result", "False)\n    result", GENERAL),
        ("self.workgroup_barrier()\n    return", "return", GENERAL),
    ],
    "emit.access:Access.needs_guard": [
        ("return site is None", "return False", GENERAL),
        ('self._bounds == "trap"', "False", GENERAL),
    ],
    "emit.memory:position": [
        ("resize(w, index, U64)", "resize(w, resize(w, index, index.type.unsigned), U64)", GENERAL)
    ],
    "emit.memory:select_part": [
        ('"lt", at', '"le", at', GENERAL),
        ("both(w, view.in_range, ", "both(w, TRUE, ", GENERAL),
    ],
    "emit.memory:is_all_inside": [
        ("count - 1), count - 1)", "count - 1), 0)", GENERAL),
        ('binary(w, "max", extent, count - 1)', "extent", GENERAL),
        ("min(at.facts.multiple, extent.facts.multiple)", "at.facts.multiple", GENERAL),
    ],
    "emit.memory:is_aligned": [
        ("if not offset_is_aligned", "if False", GENERAL),
        ("offset_is_aligned and view.align >= size", "offset_is_aligned", GENERAL),
    ],
    "emit.memory:plan_wide": [("both(w, row.in_range, inside)", "inside", GENERAL)],
    "emit.memory:first_position": [("if may_wrap", "if False", GENERAL)],
    "emit.memory:address": [("(value.ref, value.type, times)", "(value.ref, value.type)", GENERAL)],
    "emit.storage:zero": [
        ("in range(count)", "in range(count - 1)", GENERAL),
        ("following, count)", "following, count - 1)", GENERAL),
    ],
    "emit.loops:unrolled": [("in values", "in values[:-1]", GENERAL)],
    "emit.loops:rolled": [
        ('"lt", start, stop', '"le", start, stop', GENERAL),
        ('"ge", step, 1', '"ne", step, 0', GENERAL),
        ('"ge", step, 1', '"ge", step, 0', GENERAL),
        ('"lt", following, stop', '"le", following, stop', GENERAL),
        ("inside.high + step.facts.high > start.type.max", "False", GENERAL),
        ('"gt", binary', '"ge", binary', GENERAL),
        ("stop.facts.high - 1", "stop.facts.high - 2", GENERAL),
        ("min(start.facts.multiple, step.facts.multiple)", "start.facts.multiple", GENERAL),
        ('"sub", distance, 1', '"sub", distance, 0', GENERAL),
        ('_repeat(w, binary(w, "rem", trips, copies), 1, advance)', "pass", GENERAL),
    ],
    "emit.loops:_repeat": [('"ne", remaining, 0', '"gt", remaining, 1', GENERAL)],
    "emit.kernel:KernelWriter.jump": [("t.Break)", "t.Continue)", GENERAL)],
    "emit.kernel:KernelWriter.repeat": [("w.jump(again,", "w.jump(after,", GENERAL)],
    "emit.kernel:KernelWriter.choose": [("w.jump(after)", "pass", GENERAL)],
    "emit.kernel:KernelWriter.leave": [("self.w.jump(self.exits.function_end)", "pass", GENERAL)],
    "emit.kernel:KernelWriter.logical": [
        (
            "with w.when(is_open):\n        w.set(result, self.scalar(node.right))",
            "right = self.scalar(node.right)\n    with w.when(is_open):\n        w.set(result, right)",
            GENERAL,
        )
    ],
    "emit.threads:Threads._local": [("Facts(0, extent - 1)", "Facts(0, extent - 2)", GENERAL)],
    "emit.threads:Threads.index": [("(1, 0)", "(0, 1)", GENERAL)],
    "lower.facts:decide": [
        ("a.high < b.low else", "a.high <= b.low else", FACTS),
        ("a.low > b.high else", "a.low >= b.high else", FACTS),
    ],
    "lower.facts:wrapped": [("facts.within(type.min, type.max)", "facts.high <= type.max", FACTS)],
}


def edit_mutants():
    for path, edits in EDITS.items():
        for old, new, tests in edits:
            function, code = edited_code(path, old, new)
            chosen = tests_of(tests) if isinstance(tests, str) else tests
            yield Mutant(f"{path}: {old!r} to {new!r}", partial(setattr, function, "__code__", code), chosen)


def run_tests(mutant, output):
    mutant.apply()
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
