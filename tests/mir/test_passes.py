"""Runs the files in passes/, whose comments say what the middle IR of the kernel below them must hold.

    # AFTER: loops bounds=trap sm=75
    # CHECK: %sum: u32 = add %a, 1
    # CHECK-NOT: for
    # CHECK-COUNT-4: store [y]

`AFTER` names a pass, with _ for a space, or `translate`.
Each `CHECK` is a piece of a line below the one before it, where `...`
is any text, and `%name` and `@name` are the same value or label throughout. The other two look at every line.
What a `CHECK-NOT` names must show up somewhere else in the file's middle IR, or it could never fail.
"""

import re
from collections import defaultdict
from pathlib import Path

import pytest

import vyre_py as vy
from vyre_py.emit.pipeline import program_to_llvm, program_to_mir
from vyre_py.gate import check
from vyre_py.gate.targets import find_target
from vyre_py.ir.nodes import Kernel, Program
from vyre_py.ir.widening import ALIGNED, Fit
from vyre_py.runtime.compiling.compiler import Compilation
from vyre_py.stages import TRACE
from vyre_py.tune.chunker import Chunker

FILES = sorted(Path(__file__).with_name("passes").glob("*.vyre"))


def sections(text):
    """For each `AFTER`: the kernel below it, its words, and its checks."""
    for found in re.finditer(r"^# AFTER: (.*)\n((?:# CHECK.*\n)+)(?=(?:#.*\n)*kernel (\w+))", text, re.M):
        yield found[3], found[1].split(), re.findall(r"# (CHECK\S*): (.*)", found[2])


def regex(patterns):
    named = set()

    def part(found):
        word = found[0]
        if word == "...":
            return ".*"
        if word[0] not in "%@":
            return re.escape(word)
        name, is_new = word[1:], word[1:] not in named
        named.add(name)
        return rf"(?P<{name}>{word[0]}\d+)" if is_new else f"(?P={name})"

    lines = [re.sub(r"\.\.\.|[%@][a-z]\w*|.", part, pattern) for pattern in patterns]
    return r".*\n(?:.*\n)*?.*?".join(rf"(?<!\w){line}(?!\w)" for line in lines)


def cut(program, config, sm, width):
    Chunker(check(program, config, sm, width), *program.kernel_names)


def wide(program, config, sm, width):
    code = Compilation(program, config, find_target(sm), width)
    ((name, kernel),) = code.descriptor.kernels.items()
    code.specialised(name, {}, code.widening(name, {}, Fit(True, (ALIGNED,) * len(kernel.buffers)))).ptx()


def dumps(program, kernel, stage, caplog, bounds="zero", sm="80"):
    """By pass, as `-vv` shows them. On the way to PTX, `bounds` is a part of `nvptx`."""
    compile = {"bounds": program_to_mir, "expand": cut, "predicate": cut, "widen": wide}.get(
        stage, program_to_llvm
    )
    alone = Program(tuple(i for i in program.items if not isinstance(i, Kernel) or i.name == kernel))
    caplog.clear()
    with caplog.at_level(TRACE, "vyre_py"):
        compile(alone, vy.DispatchConfig(bounds=bounds), sm, 32)
    (_, _, translated), *later = [record.args for record in caplog.records if record.levelno == TRACE]
    found = defaultdict(str, translate=translated)
    for when, name, text in later:
        found[name.replace(" ", "_")] += text * (when == "after")
    return dict(found)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_pass(path, caplog):
    text, program = path.read_text(), vy.load(path)
    everything, absent, checked = "", [], 0
    for kernel, (stage, *options), checks in sections(text):
        every = dumps(program, kernel, stage, caplog, **dict(option.split("=") for option in options))
        mir, in_order = every[stage], []
        everything += "".join(every.values())
        for kind, pattern in checks:
            problem = f"`{kernel}` after {stage} fails {kind}: {pattern}\n{mir}"
            if kind == "CHECK":
                in_order.append(pattern)
                assert re.search(regex(in_order), mir), problem
            else:
                wanted = 0 if kind == "CHECK-NOT" else int(kind.removeprefix("CHECK-COUNT-"))
                assert len(re.findall(regex([pattern]), mir)) == wanted, problem
                absent += [pattern] * (wanted == 0)
            checked += 1
    assert checked == text.count("# CHECK") > 0
    assert not [pattern for pattern in absent if not re.search(regex([pattern]), everything)]


@pytest.mark.parametrize(
    ("patterns", "matches"),
    [
        (["%a = add", "mul %a, %a"], True),
        (["%a = add", "sub %a"], False),
        (["mul", "add"], False),
        (["add", "add"], False),
        (["ad"], False),
        (["%a = ... %a"], False),
        (["= sub ..., 3"], True),
    ],
)
def test_patterns(patterns, matches):
    assert bool(re.search(regex(patterns), "%1 = add %10, 1\n%2 = mul %1, %1\n%3 = sub %12, 3\n")) == matches
