"""The verifier refuses each kind of ill-formed function, and takes whatever the passes make."""

from pathlib import Path

import pytest

import vyre_py as vy
from vyre_py.emit.pipeline import program_to_llvm
from vyre_py.errors import CompilerBug
from vyre_py.gate import check
from vyre_py.ir.types import BOOL, F32, U32, U64
from vyre_py.mir import pipeline
from vyre_py.mir.nodes import constant, walk
from vyre_py.mir.passes.bounds import check_bounds
from vyre_py.mir.translate import translate
from vyre_py.mir.verifier import verify
from vyre_py.testing import filetest
from vyre_py.testing.fuzzing.differential import run_cases
from vyre_py.testing.fuzzing.programs import seeded_case

ROOT = Path(__file__).parents[2]
SOURCE = """
fn square(v: u32) -> u32 { return v * v; }
kernel k(n: u32, y: inout u32[]) workgroup(1) {
    var a = y[0] - n;
    if a > 3 { a = a ^ n; }
    for i in 0..n { a += square(i); }
    while a < n { a <<= 1; }
    y[1] = bitcast(u32, f32(a));
}"""


class Parts:
    """A well-formed function, with the first instruction of each kind as an attribute."""

    def __init__(self):
        kernel = check(vy.parse(SOURCE)).kernels["k"]
        self.function = check_bounds(translate(kernel, traps=False), kernel, is_gpu=True)

    def __getattr__(self, op):
        return next(each for each in walk(self.function.body) if each.op == op.rstrip("_"))


def change(op, /, **fields):
    def damage(parts):
        instruction = getattr(parts, op)
        for name, value in fields.items():
            setattr(instruction, name, value(parts) if callable(value) else value)

    return damage


WORD, FLOAT = constant(U32, 1), constant(F32, 1.0)
DAMAGE = {
    "unknown opcode": (change("sub", op="subtract"), "is no opcode"),
    "unlisted opcode": (lambda p: p.function.ops.remove("sub"), "`sub` .* not among"),
    "used too early": (change("sub", args=lambda p: [p.xor.result, WORD]), "`sub` .* out of scope"),
    "used after its body": (change("convert", args=lambda p: p.xor.results), "`convert` .* out of scope"),
    "loop variable used after": (
        change("write", args=lambda p: [*p.write.args[:2], p.for_.parameters[0]]),
        "`write` .* out of scope",
    ),
    "result out of scope": (lambda p: p.function.results.append(p.xor.result), "out of scope"),
    "defined twice": (change("xor", results=lambda p: p.sub.results), "defines a value twice"),
    "wrong source": (lambda p: setattr(p.sub.result, "source", p.xor), "not the source"),
    "code after an exit": (lambda p: p.if_.body.append(p.sub), "`exit` .* nothing reaches"),
    "block with no end": (lambda p: p.block.body.pop(), "`block` .* run off its end"),
    "loop with no end": (lambda p: p.loop.body.pop(), "`loop` .* run off its end"),
    "exit from elsewhere": (change("exit", data=lambda p: p.loop), "leaves a block that it is not in"),
    "no body": (change("if", body=None), "`if` .* wrong body"),
    "a body": (change("sub", body=[]), "`sub` .* wrong body"),
    "next outside a loop": (change("exit", op="next"), "`next` .* wrong types"),
    "in a callee": (
        lambda p: setattr(p.call.data.function.body[0], "args", [WORD, FLOAT]),
        "`mul` in the middle IR of `square`",
    ),
}
WRONG_ARGUMENTS = [
    ("sub", [WORD]),
    ("sub", [WORD, constant(U64, 1)]),
    ("sub", [FLOAT, FLOAT]),
    ("shl", [WORD, FLOAT]),
    ("if", [WORD]),
    ("if", []),
    ("exit", [FLOAT]),
    ("next", []),
    ("loop", [FLOAT]),
    ("for", [WORD, WORD, constant(U64, 1), WORD]),
    ("for", [WORD, WORD, WORD, FLOAT]),
    ("call", [FLOAT]),
    ("read", [constant(U64, 0), constant(BOOL, True), FLOAT]),
    ("write", [WORD, constant(BOOL, True), WORD]),
    ("convert", [constant(U32.with_lanes(2), 0)]),
    ("bitcast", [constant(U64, 0)]),
]
DAMAGE |= {
    f"{op} of {[arg.type for arg in args]}": (change(op, args=args), f"`{op}` .* wrong types")
    for op, args in WRONG_ARGUMENTS
}


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_it_refuses(damage, words):
    parts = Parts()
    verify(parts.function)
    damage(parts)
    with pytest.raises(CompilerBug, match=words):
        verify(parts.function)


FILES = [path for path in sorted(ROOT.glob("tests/filetests/**/*.vyre")) if path.parent.name != "refused"]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_passes_keep_a_file_test_well_formed(path):
    """With the last options of each bounds mode that it runs under."""
    test = filetest.load(path)
    every = {options.config.bounds: options for launch in test.launches for options in launch.options}
    with pipeline.verifying():
        for options in every.values():
            program = test._launched(test.program(), options)
            assert program_to_llvm(program, options.config, options.sm or 90, options.subgroup_size)


@pytest.mark.parametrize(("name", "bounds"), [("attention", "trap"), ("hopper_gemm", "zero")])
def test_the_passes_keep_tensor_kernels_well_formed(name, bounds):
    program = vy.load(ROOT / "examples" / f"{name}.vyre")
    with pipeline.verifying():
        assert program_to_llvm(program, vy.DispatchConfig(bounds=bounds), "sm_90a", 32)


def test_the_fuzzer_verifies_in_silence_and_a_plain_compilation_does_not(monkeypatch, caplog):
    def forgetful(function):
        function = unroll_loops(function)
        function.ops.discard("store")
        return function

    unroll_loops, case = pipeline.unroll_loops, seeded_case(0)
    monkeypatch.setattr(pipeline, "unroll_loops", forgetful)
    (failure,) = run_cases([case], ["sim"]).failures
    assert (failure.stage, failure.kind) == ("compiler", "CompilerBug") and "`store`" in failure.text
    assert not caplog.messages
    assert vy.program_to_ptx(vy.parse(SOURCE))
