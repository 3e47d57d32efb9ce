"""The examples in the documentation run, and its tables agree with the code."""

import re
import shutil
import sys
import types
from pathlib import Path

import attrs
import pytest
from corpus.faults import PLANTED

import vyre_py as vy
from vyre_py.gate.findings import CODES
from vyre_py.ir import limits
from vyre_py.ir.builtins import BUILTINS
from vyre_py.ir.nodes import KEYWORDS
from vyre_py.ir.ops import OPS
from vyre_py.ir.signature import FORMAT_VERSION, Signature
from vyre_py.ir.types import BOOL, FLOATS, FP8, INTEGERS, NUMBERS, SCALARS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LANGUAGE = ROOT / "docs" / "language.md"
NEEDS_GPU = "# needs a GPU"


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    """Each block, after as many line feeds as give it the page's line numbers."""
    text = read(page)
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def python_runs():
    for page in PAGES:
        needs = {block.lstrip().startswith(NEEDS_GPU) for block in blocks(page, "python")}
        if False in needs:
            yield pytest.param(page, False, id=page.name)
        if True in needs:
            yield pytest.param(page, True, id=f"{page.name} with a GPU", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "with_gpu"), list(python_runs()))
def test_python_blocks_run(page, with_gpu, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for number, block in enumerate(blocks(page, "python")):
        if with_gpu or not block.lstrip().startswith(NEEDS_GPU):
            # In a file, for what reads its caller's source.
            script = tmp_path / f"block_{number}.py"
            script.write_text(block, encoding="utf-8")
            for package in re.findall(
                r"^(?:import|from) (torch|transformers|triton|numba)\b", block, re.MULTILINE
            ):
                pytest.importorskip(package)
            exec(compile(block, str(script), "exec"), vars(module))
            for name in re.findall(r"^def (test_\w+)", block, re.MULTILINE):
                vars(module)[name]()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "vyre")], ids=lambda page: page.name)
def test_vyre_blocks_compile(page):
    for block in blocks(page, "vyre"):
        assert ".entry" in vy.program_to_ptx_for_sm(vy.parse(block, page.name), None, "sm_90a")


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)", prose)
    assert [file for file, _ in links if not (page.parent / file).exists()] == []
    targets = [(page.parent / (file or page.name), anchor) for file, anchor in links if anchor]
    assert [f"{file.name}#{anchor}" for file, anchor in targets if anchor not in anchors(file)] == []


def index_row(op):
    classes = {SCALARS: "all", NUMBERS: "numbers", INTEGERS: "integers", FLOATS: "floats"}
    classes |= {NUMBERS + FP8: "numbers, fp8", FLOATS + FP8: "floats, fp8"}
    classes[BOOL, *INTEGERS] = "bool, integers"
    spelling = {"T": "T", "U": "U", "B": "bool", "C": "bool", "W": "u32", "N": "int", "L": "int"}
    operands, results = ([spelling[role] for role in roles] for roles in (op.operands, op.results))
    if op.symbol:
        form = f" {op.symbol} ".join(operands) if len(operands) == 2 else f"{op.symbol}T"
    else:
        form = f"{op.name}({', '.join(['b', 'i'] * (op.group == 'atomic') + operands)})"
    allowed = classes.get(op.types) or ", ".join(map(str, op.types))
    cells = [f"`{form}`", ", ".join(results), allowed, op.summary]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def test_the_index_of_operations_is_pinned_to_the_table(pinned):
    index = "| operation | gives | types | meaning |\n|---|---|---|---|\n" + "".join(
        map(index_row, OPS.values())
    )
    before, _, after = re.split(r"<!-- (?:end of )?index -->\n", read(LANGUAGE))
    pinned(LANGUAGE, f"{before}<!-- index -->\n\n{index}\n<!-- end of index -->\n{after}")


def test_the_manual_has_every_builtin_keyword_and_signature_field():
    text = read(LANGUAGE)
    assert [name for name in BUILTINS if f"| `{name}(" not in text] == []
    assert set(re.search(r"^`(const type [a-z ]+)`$", text, re.MULTILINE)[1].split()) == KEYWORDS
    assert [field.name for field in attrs.fields(Signature) if f"`{field.name}`" not in text] == []
    assert f"`// vyre-signature {FORMAT_VERSION} `" in text


def test_the_manual_has_every_limit():
    section = read(LANGUAGE).split("## Limits")[1].split("\n## ")[0]
    for name, value in vars(limits).items():
        if name.startswith(("MAX_", "LARGE_")):
            assert (f" {value >> 20} MiB " if name.endswith("BYTES") else f" {value:,} ") in section, name


def test_the_table_of_planted_faults_is_that_of_the_corpus():
    section = read(ROOT / "docs" / "ci.md").split("## Planted faults")[1].split("\n## ")[0]
    rows = dict(re.findall(r"^\| `(\w+)` \| `?([\w-]+)`? \|", section, re.MULTILINE))
    assert rows == {name: kind.replace("missed", "no") for kind, names in PLANTED.items() for name in names}


def test_every_code_and_error_class_is_listed():
    rows = set(re.findall(r"^\| `([\w-]+)` \|", read(ROOT / "docs" / "errors.md"), re.MULTILINE))
    public = [getattr(vy, name) for name in vy.errors.__dict__ if name in vy.__all__]
    classes = {error.__name__ for error in public if error is not vy.VyreError}
    assert rows == {*CODES, "builder-misuse", "python-syntax", *classes}
