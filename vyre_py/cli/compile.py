"""Compiles a .vyre file, or a kernel in Python. It needs no GPU."""

from __future__ import annotations

import argparse
import sys

from vyre_py.cli import options as common
from vyre_py.cli import sources
from vyre_py.cli.output import STDOUT, write_all

SUMMARY = "compile a program to PTX, a cubin, LLVM IR or the middle IR"

_FORMS_BY_SUFFIX = {".mir": "mir", ".ll": "llvm", ".cubin": "cubin"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source_argument(parser)
    common.add_target_option(parser, default="80")
    parser.add_argument(
        "--emit",
        choices=("ptx", "cubin", "llvm", "mir"),
        help="(default: ptx, unless -o ends in .cubin, .ll or .mir)",
    )
    common.add_output_option(parser, "the result")
    common.add_compiler_options(parser)


def run(options: argparse.Namespace) -> int:
    common.check_output(options.file, options.output)
    form = options.emit or _FORMS_BY_SUFFIX.get(common.suffix(options.output), "ptx")
    if form == "cubin" and options.output == STDOUT and sys.stdout and sys.stdout.isatty():
        raise common.UsageError("a cubin is not text for a terminal", "add -o FILE")
    write_all({options.output: _compile(options, form)})
    return 0


def _compile(options: argparse.Namespace, form: str) -> bytes:
    from vyre_py import runtime
    from vyre_py.gate.targets import find_target
    from vyre_py.runtime.compiling.compiler import Compilation

    target = find_target(options.sm)
    program, config, width = sources.load(options)
    compilation = Compilation(program, config, target, width)
    if form in ("llvm", "mir"):
        from vyre_py.emit.pipeline import program_to_llvm, program_to_mir

        write = program_to_llvm if form == "llvm" else program_to_mir
        return write(compilation.program, config, target.name, width).encode()
    ptx = compilation.ptx()
    return runtime.assemble(ptx, target.name).cubin if form == "cubin" else ptx.encode()
