"""Files as people save them."""

import codecs

import pytest

import vyre_py as vy
from vyre_py.front.files import decode
from vyre_py.ir.limits import MAX_SOURCE_BYTES

TEXT = """# Größe, café… 5 €
kernel k(y: out f32[]) workgroup(32) {
    assert(len(y) > 0, "déjà");
    y[global_id.x] = 1.0;
}
"""
SAVED = {
    "BOM": TEXT.encode("utf-8-sig"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "tabs": TEXT.replace("    ", "\t").encode(),
    "no-break spaces": TEXT.replace("    ", "\u00a0").encode(),
    "no final newline": TEXT.rstrip().encode(),
    "final comment": (TEXT + "# end").encode(),
    "end-of-file mark": TEXT.encode() + b"\x1a",
    "UTF-16 LE": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 BE": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "UTF-16 LE, no mark": TEXT.encode("utf-16-le"),
    "UTF-16 BE, no mark": TEXT.encode("utf-16-be"),
    "UTF-32": TEXT.encode("utf-32"),
    "UTF-32 BE": codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
    "Windows-1252 after a BOM": codecs.BOM_UTF8 + TEXT.encode("cp1252"),
    "Windows-1252": TEXT.encode("cp1252"),
    "not even Windows-1252": b"#\x81\x8d" + TEXT.encode("cp1252"),
}


@pytest.mark.parametrize("how", SAVED)
def test_every_way_to_save_gives_the_same_ptx(how, tmp_path):
    path = tmp_path / "größe 1.vyre"
    path.write_bytes(SAVED[how])
    assert vy.program_to_ptx(vy.load(path)) == vy.program_to_ptx(vy.parse(TEXT))


@pytest.mark.parametrize(
    "comment",
    ["±½ µ°²³§", "“a” — ™", "\u00a0\u00a0x", "\x1b[0m é", "coding: latin-1 é", "┌─┐ ░▒▓", "矩阵乘法", "🚀✓"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_comments_that_are_not_prose_do_not_decide_the_encoding(comment, encoding):
    for code in ("const A = 1;", "const A = 1;\n", TEXT * 30):
        data = (f"# {comment}\n" * 4 + code).encode(encoding, "replace")
        assert decode(data, "k.vyre") == data.decode(encoding)


def test_text_with_a_mark_and_crlf_keeps_its_lines():
    with pytest.raises(vy.ParseError, match="expected a value") as caught:
        vy.parse("\ufeff# one\r\n\r\nconst A = ;\r\n")
    assert caught.value.span[1:] == (3, 11)


@pytest.mark.parametrize(
    "content",
    [TEXT.encode("utf-16")[:-1], b"\x7fELF\x02\x01\x01" + bytes(100), bytes(range(256)), b"\x93NUMPY"],
)
def test_what_is_not_text(content, tmp_path):
    path = tmp_path / "k.vyre"
    path.write_bytes(content)
    with pytest.raises(vy.ParseError) as caught:
        vy.load(path)
    assert "k.vyre" in str(caught.value)
    assert str(caught.value).replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["missing.vyre", ".", "nul\0.vyre"])
def test_what_cannot_be_read(name, tmp_path):
    with pytest.raises(vy.ParseError, match="cannot read"):
        vy.load(tmp_path / name)


def test_text_in_the_place_of_a_path():
    with pytest.raises(vy.ParseError, match=r"use vy\.parse"):
        vy.load(TEXT)


def test_a_file_past_the_limit(tmp_path):
    path = tmp_path / "k.vyre"
    with path.open("wb") as file:
        file.truncate(MAX_SOURCE_BYTES + 1)
    with pytest.raises(vy.ParseError, match="larger than the limit"):
        vy.load(path)


def test_an_empty_file_has_no_kernel(tmp_path):
    path = tmp_path / "k.vyre"
    path.touch()
    with pytest.raises(vy.ValidationError, match="no-kernel"):
        vy.program_to_ptx(vy.load(path))
