import io
import os
import re
import sys
from pathlib import Path

import pytest

UGLY = "const A=1; # é\nkernel k()workgroup(A){}"
TIDY = "const A = 1;  # é\nkernel k() workgroup(A) {}\n"


def test_options_reach_the_compiler(vyre):
    status, plain, err = vyre("compile saxpy.vyre")
    assert (status, err) == (0, "") and ".target sm_80" in plain and "fma.rn.f32" in plain
    other = vyre("compile saxpy.vyre --sm 90 -D T=f64 -DTHREADS=64 --subgroup 16 --bounds trap").out
    for words in (".target sm_90", "fma.rn.f64", '"workgroup":[64,1,1]', '"subgroup_size":16', '"bounds"'):
        assert words in other and words not in plain


def test_other_forms(vyre):
    assert "define " in vyre("compile saxpy.vyre --emit llvm").out
    assert vyre("compile saxpy.vyre --emit cubin -o k.cubin") == (0, "", "")
    assert Path("k.cubin").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("options", "name", "mark"),
    [
        ("", "k.cubin", b"\x7fELF"),
        ("", "k.ll", b"define "),
        ("", "k.mir", b"fn saxpy("),
        ("", "k.s", b".entry"),
        ("--emit ptx", "k.ll", b".entry"),
    ],
)
def test_the_output_name_chooses_the_form(vyre, options, name, mark):
    assert vyre(f"compile saxpy.vyre {options} -o {name}").status == 0
    assert mark in Path(name).read_bytes()


def test_verbose_shows_the_stages_and_then_the_cache(vyre):
    first, second = vyre("-v compile saxpy.vyre"), vyre("compile saxpy.vyre --verbose")
    assert first.out == second.out
    assert "parse: " in first.err and "cache" in second.err and "parse: " not in second.err


def test_the_middle_ir_has_explicit_checks_and_nothing_of_a_target(vyre):
    status, plain, err = vyre("compile saxpy.vyre --emit mir")
    assert (status, err) == (0, "") and plain.startswith("fn saxpy(%0: f32) {\n")
    assert "f32 = fma %0" in plain and "write [y]" in plain and "target_" not in plain
    other = vyre("compile saxpy.vyre --emit mir --bounds trap -D T=f64").out
    assert "f64 = fma" in other and "assert" in other and "assert" not in plain


def test_verbose_twice_shows_each_pass_though_the_ptx_is_cached(vyre):
    once, twice = vyre("compile saxpy.vyre -v"), vyre("compile saxpy.vyre -vv")
    assert (twice.status, twice.out) == (0, once.out) and "fn saxpy" not in once.err
    passes = re.findall(r"^after the pass `(.*)`:\nfn saxpy", twice.err, re.MULTILINE)
    assert "before the pass `vectors`:\nfn saxpy" in twice.err
    assert passes[:4] == ["vectors", "inline", "axes", "loops"] and "dead code" in passes


def test_standard_input(vyre, monkeypatch):
    for command, words in (("compile", ".entry k"), ("fmt", TIDY)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(UGLY.encode("utf-16"))))
        assert words in vyre(f"{command} -").out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bad.vyre -o k.ptx", "bad.vyre:1:"),
        ("missing.vyre -o k.ptx", "cannot read missing.vyre"),
        ("saxpy.vyre --sm 77 -o k.ptx", "no target"),
        ("saxpy.vyre --subgroup 0 -o k.ptx", "subgroup"),
        ("saxpy.vyre -D THREDS=1 -o k.ptx", "THREADS"),
        ("saxpy.vyre --sm 70 --emit cubin -o k.ptx", "sm_70"),
        ("saxpy.vyre -o missing/k.ptx", "folder must exist"),
        ("saxpy.vyre -o .", "not a folder"),
        ("saxpy.vyre -o new/", "not a folder"),
    ],
)
def test_a_failure_leaves_the_output_as_it_was(vyre, line, words):
    Path("bad.vyre").write_text("kernel {")
    Path("k.ptx").write_text("old")
    vyre(f"compile {line}").fails(1, words)
    assert sorted(os.listdir()) == ["bad.vyre", "k.ptx", "saxpy.vyre"]
    assert Path("k.ptx").read_text() == "old"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
def test_output_to_a_link_a_pipe_and_the_standard_output(vyre):
    ptx = vyre("compile saxpy.vyre").out
    assert vyre("compile saxpy.vyre -o /dev/stdout") == (0, ptx, "")
    os.symlink("real.ptx", "link.ptx")
    vyre("compile saxpy.vyre -o link.ptx")
    assert os.path.islink("link.ptx") and Path("real.ptx").read_text() == ptx
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        vyre("compile saxpy.vyre -o pipe")
        assert reader.read() == ptx


def test_fmt_prints_checks_and_writes(vyre):
    path = Path("k.vyre")
    path.write_text(UGLY, "utf-8")
    path.chmod(0o640)
    mode = path.stat().st_mode
    assert vyre("fmt k.vyre") == (0, TIDY, "")
    assert vyre("fmt --check saxpy.vyre k.vyre") == (1, "k.vyre\n", "")
    assert path.read_text("utf-8") == UGLY
    vyre("fmt --write missing.vyre k.vyre").fails(1, "missing.vyre")
    assert (path.read_text("utf-8"), path.stat().st_mode) == (TIDY, mode)
    assert vyre("fmt --check saxpy.vyre k.vyre") == (0, "", "")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "cp850", "shift_jis")]
    + [(b"\xfe\xff", "utf-16-be"), (b"\0\0\xfe\xff", "utf-32-be"), (b"\xef\xbb\xbf", "cp1252")],
)
def test_fmt_keeps_a_files_encoding_and_line_ends(vyre, mark, encoding, line_end):
    def saved(text):
        text = text.replace("é", {"cp850": "üá", "shift_jis": "、あ"}.get(encoding, "é"))
        return mark + text.replace("\n", line_end).encode(encoding)

    Path("k.vyre").write_bytes(saved(UGLY))
    assert vyre("fmt --write k.vyre") == (0, "", "")
    assert Path("k.vyre").read_bytes() == saved(TIDY)
