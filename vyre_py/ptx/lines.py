"""The line table of PTX: `.file` and `.loc`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from vyre_py.ptx.syntax import Statement, integer, read_statements, words, write_statements

NO_FILE = "<program>"


class Place(NamedTuple):
    file: str
    line: int


def file_name(name: str) -> str:
    """A name that can stand in a PTX string, which has no escapes: other bytes are spelt as in a URL."""
    data = re.sub("/+", "/", name).encode("utf-8", "backslashreplace")
    return "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"%{b:02X}" for b in data) or NO_FILE


def locate(ptx: str) -> Iterator[tuple[int, Place, Statement]]:
    """Each statement, with its line in the PTX and the place in the source that it comes from."""
    statements = read_statements(ptx)
    files = {
        integer(words(each.rest)[0]): each.text.split('"')[1] for each in statements if each.opcode == ".file"
    }
    line, place = 1, Place("", 0)
    for statement in statements:
        if statement.opcode == ".loc":
            file, source_line = map(integer, words(statement.rest)[:2])
            if source_line:  # LLVM gives line 0 to what it has moved or made of two lines.
                place = Place(files[file], source_line)
        line += statement.lead.count("\n")
        yield line, place, statement
        line += statement.text.count("\n")


def only_line_tables(ptx: str) -> str:
    """Drops what LLVM writes for debug sections: labels that nothing names, and sections that are empty."""
    statements = read_statements(ptx)
    named = set(words(",".join(statement.rest for statement in statements)))
    dropped = {index for index, each in enumerate(statements) if each.label and each.label not in named}
    for index, statement in enumerate(statements[:-2]):
        if statement.opcode == ".section" and statements[index + 2].text == "}":
            dropped.update(range(index, index + 3))
    return write_statements(each for index, each in enumerate(statements) if index not in dropped)
