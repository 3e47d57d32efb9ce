"""Lays out .vyre files in the standard way. Only white space changes."""

from __future__ import annotations

import argparse

from vyre_py.cli.options import FAILURE, STDIN, UsageError, add_source_argument, read_stdin
from vyre_py.cli.output import STDOUT, complain, read_bytes, show, write_all
from vyre_py.errors import VyreError, printable

SUMMARY = "format .vyre files"

_MARK = "\ufeff"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_argument(parser, "files", nargs="+", help="a .vyre file, or - for the standard input")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("-w", "--write", action="store_true", help="rewrite the files instead of printing them")
    mode.add_argument("--check", action="store_true", help="list the files that would change; exit 1 if any")


def run(options: argparse.Namespace) -> int:
    if options.write and STDIN in options.files:
        raise UsageError("the standard input cannot be rewritten", "leave out --write")
    status = 0
    for path in options.files:
        try:
            status |= _format(path, options)
        except VyreError as error:
            complain(str(error))
            status = FAILURE
    return status


def _format(path: str, options: argparse.Namespace) -> int:
    from vyre_py.front.files import as_saved
    from vyre_py.front.formatter import format_source
    from vyre_py.ir.limits import MAX_SOURCE_BYTES

    name, data = (
        ("<stdin>", read_stdin()) if path == STDIN else (path, read_bytes(path, MAX_SOURCE_BYTES + 1))
    )
    mark, text, encoding = as_saved(data, name)
    formatted = format_source(text, name)
    if not options.write and not options.check:
        write_all({STDOUT: formatted.encode()})
        return 0
    line_end = next((end for end in ("\r\n", "\n", "\r") if end in text), "\n")
    content = mark + (_MARK * text.startswith(_MARK) + formatted.replace("\n", line_end)).encode(encoding)
    if content == data:
        return 0
    if options.check:
        show(printable(name))
        return FAILURE
    write_all({path: content})
    return 0
