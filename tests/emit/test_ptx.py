"""What no execution can see, checked in the text of the PTX."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.emit.pipeline import program_to_llvm
from vyre_py.ir.ops import OPS, allowed_orders

FILETESTS = Path(__file__).parent.parent / "filetests"


def ptx_of(parameters, body, sm=80, **options):
    program = vy.parse(f"kernel k({parameters}) workgroup(64) {{ {body} }}")
    return vy.program_to_ptx_for_sm(program, vy.DispatchConfig(**options), sm)


def instructions(ptx, *prefixes):
    opcodes = re.findall(r"^\s*(?:@!?%\w+\s+)?([a-z][\w.:]*)[\s;]", ptx, re.MULTILINE)
    return [opcode for opcode in opcodes if opcode.startswith(prefixes)]


def accesses(ptx):
    found = instructions(ptx, "ld.", "st.", "atom.", "red.", "fence.", "membar", "bar")
    return [opcode for opcode in found if not opcode.startswith("ld.param")]


ATOMICS = [(op, order) for op in OPS.values() if op.group == "atomic" for order in allowed_orders(op)]


@pytest.mark.parametrize(("op", "order"), ATOMICS, ids=str)
def test_order_and_scope_of_atomics(op, order):
    operands = "0, " + "1, " * len(op.operands) + order
    ptx = ptx_of("b: inout i32[]", f"shared s: i32[1]; {op.name}(b, {operands}); {op.name}(s, {operands});")
    # As C++ maps to PTX: seq_cst is fence.sc, and then an access that acquires or releases.
    kind, strongest = {"atomic_load": ("ld", "acquire"), "atomic_store": ("st", "release")}.get(
        op.name, ("atom", "acq_rel")
    )
    fence, own = ([["fence", "sc", "gpu"]], strongest) if order == "seq_cst" else ([], order)
    expected = [*fence, [kind, own, "gpu", "global"], *fence, [kind, own, "cta", "shared"]]
    assert [opcode.split(".")[:4] for opcode in accesses(ptx)] == expected


def test_an_atomic_is_relaxed_by_default():
    assert accesses(ptx_of("b: inout u32[]", "atomic_add(b, 0, 1);")) == ["atom.relaxed.gpu.global.add.u32"]


def test_a_float_maximum_keeps_its_order():
    assert "atom.release.gpu.global.cas.b32" in ptx_of("b: inout f32[]", "atomic_max(b, 0, 1.0, release);")


@pytest.mark.parametrize(
    ("statement", "instruction"),
    [
        ("fence(acquire)", "fence.acq_rel.gpu"),
        ("fence(release)", "fence.acq_rel.gpu"),
        ("fence(acq_rel)", "fence.acq_rel.gpu"),
        ("fence(seq_cst)", "fence.sc.gpu"),
        ("barrier()", "bar.sync"),
        ("subgroup_barrier()", "bar.warp.sync"),
    ],
)
def test_no_access_is_dropped_or_moved_across(statement, instruction):
    body = f"b[0] = 1; {statement}; let seen = b[0]; {statement}; b[0] = seen + 2;"
    found = accesses(ptx_of("b: inout u32[]", body, bounds="unchecked"))
    assert [opcode if opcode == instruction else opcode[:2] for opcode in found] == [
        *("st", instruction, "ld", instruction, "st")
    ]


def test_only_what_is_never_written_goes_through_the_read_only_cache():
    ptx = ptx_of("x: in f32[], y: inout f32[]", "y[global_id.x] += x[global_id.x];")
    assert sorted(".nc." in opcode for opcode in instructions(ptx, "ld.global")) == [False, True]


@pytest.mark.parametrize(("type", "lanes"), [("f32", 4), ("bf16", 8), ("u8", 16), ("f64", 2), ("bool", 16)])
def test_with_facts_a_vector_is_one_wide_access(type, lanes):
    buffer = f"{type}[] align(16) multiple_of({lanes})"
    body = f"let i = {lanes} * global_id.x; store(y, i, load(x, i, {lanes}));"
    load, store = accesses(ptx_of(f"x: in {buffer}, y: out {buffer}", body))
    assert re.fullmatch(r"ld\.global\.nc\.(v4\..32|v2\..64)", load)
    assert re.fullmatch(r"st\.global\.(v4\..32|v2\..64)", store)


def test_without_facts_a_wide_access_has_a_slow_way_too():
    ptx = ptx_of("x: in f32[], y: out f32[]", "store(y, 4 * global_id.x, load(x, 4 * global_id.x, 4));")
    assert sorted(".v" in opcode for opcode in instructions(ptx, "ld.global")) == [False] * 4 + [True]


def test_accesses_known_to_be_in_range_are_not_checked():
    body = """
        shared tile: f32[8][9];
        var acc: f32[4];
        tile[local_id.x / 8][local_id.x % 8] = a;
        barrier();
        unroll for k in 0..4 { acc[k] += tile[2 * k][local_id.x & 7]; }
        barrier();
        tile[local_id.x >> 3][lane_id / 4] = acc[0] + acc[3];
        barrier();
        tile[0][0] = tile[7][8];
    """
    ptx = ptx_of("a: f32", body)
    assert instructions(ptx, "ld.shared")
    assert not instructions(ptx, "bra", "ld.local", "st.local")


def test_unchecked_accesses_have_no_branch():
    copy = ("x: in f32[], y: out f32[]", "y[global_id.x] = x[global_id.x];")
    assert instructions(ptx_of(*copy), "bra")
    assert not instructions(ptx_of(*copy, bounds="unchecked"), "bra", "setp")


def test_a_product_and_a_sum_cannot_be_fused_by_the_assembler():
    ptx = ptx_of("a: f32, b: f32, c: f32, y: out f32[]", "y[0] = a * b + c;")
    found = [opcode for opcode in instructions(ptx, "mul", "add", "fma", "mad") if "f32" in opcode]
    assert found == ["mul.rn.f32", "add.rn.f32"]


def test_attributes_and_the_abi():
    text = 'kernel k(c: bool, x: in f64[], h: f16) workgroup(8, 4, 2) min_workgroups(3) { assert(c, "c"); }'
    ptx = vy.program_to_ptx(vy.parse(text))
    assert ".target sm_80\n" in ptx
    assert ".reqntid 8, 4, 2" in ptx
    assert ".minnctapersm 3" in ptx
    assert re.findall(r"\.param \.[a-z](\d+) ", ptx) == ["8", "64", "64", "16", "64"]
    assert ptx.startswith("// vyre-signature 1 {")
    assert not instructions(ptx, "trap")


def test_texts_and_file_names_stay_text():
    text = '"\n}\n.visible .entry extra() { ret; }\r*/ $0 %s \\ \0 é \u2028 \ud800'
    spelt = "".join(f"\\u{{{ord(character):x}}}" for character in text)
    source = f'kernel k(c: bool) workgroup(1) {{ assert(c, "{spelt}"); }}'
    program, plain = vy.parse(source, text), vy.parse(source.replace(spelt, "plain"))
    assert program_to_llvm(program, None, 80, 32) == program_to_llvm(plain, None, 80, 32)
    ptx = vy.program_to_ptx(program)
    assert ptx.isascii()
    assert ptx.splitlines()[1:] == vy.program_to_ptx(plain).splitlines()[1:]
    with pytest.raises(vy.KernelFault) as caught:
        vy.load_ptx(ptx, "sim")["k"](np.False_, grid=1)
    assert caught.value.text == text


def test_the_same_bytes_in_another_process_after_other_work():
    paths = [str(FILETESTS / f"{name}.vyre") for name in ("bounds", "arrays", "traps", "atomics")]
    config = vy.DispatchConfig(bounds="trap")
    here = [vy.program_to_ptx(vy.load(path), config) for path in paths]
    script = (
        "import sys, vyre_py as vy\n"
        "for path in sys.argv[1:]: print(vy.program_to_ptx(vy.load(path), vy.DispatchConfig(bounds='trap')))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    there = subprocess.check_output([sys.executable, "-c", script, *paths[::-1]], env=environment, text=True)
    assert there == "".join(f"{ptx}\n" for ptx in here[::-1])


def test_stages_are_logged(caplog):
    with caplog.at_level(logging.INFO, "vyre_py"):
        ptx_of("", "")
    assert {"parse", "gate", "emit", "llvm codegen"} <= {line.split(":")[0] for line in caplog.messages}
    assert "bytes of PTX" in caplog.text


def test_only_arrays_take_stack_slots():
    def slots(count, declarations=""):
        terms = [f"f(x[{k}]) != atomic_add(x, {k}, load(x, {k}, 4)[1])" for k in range(count)]
        program = vy.parse(f"""
            fn f(a: u32) -> u32 {{ var b = a; if a > 3 {{ return 3; }} b += 1; return b; }}
            kernel k(x: inout u32[]) workgroup(1) {{ {declarations} x[0] = u32({" && ".join(terms)}); }}""")
        return program_to_llvm(program, None, 80, 32).count("alloca")

    assert slots(40) == 0
    assert slots(40, "var a: u32[4]; a[x[0]] = 1;") == 1


def test_the_rows_of_a_folded_tile_share_an_address():
    ptx = ptx_of(
        "n: u32 multiple_of(8), y: out u32[]",
        "shared tile: u32[64][17]; tile[local_id.x][n % 17] = n; barrier();"
        "unroll for j in 0..8 { let at = n % 128 + u32(j); y[j] = tile[at / 4][at % 4]; }",
    )
    loads = re.findall(r"ld\.shared\S+\s+%r\d+, \[(%rd?\d+)\+?(\d*)\]", ptx)
    assert len({register for register, _ in loads}) == 1
    assert sorted(int(offset or 0) for _, offset in loads) == [0, 4, 8, 12, 68, 72, 76, 80]


@pytest.mark.parametrize(
    ("type", "value", "inline"),
    [
        ("i64", "mul_hi(-4294967296, a)", "mul.hi.s64"),
        ("f32", "min(a, -0.0)", "min.f32"),
        ("f64", "max(a, 0.0)", "max.f64"),
    ],
)
def test_what_llvm_would_rewrite_is_inline_ptx(type, value, inline):
    program = vy.parse(f"kernel k(a: {type}, y: out {type}[]) workgroup(1) {{ y[0] = {value}; }}")
    assert f'asm "{inline} ' in program_to_llvm(program, None, 80, 32)
