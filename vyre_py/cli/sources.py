"""Finds the program that a command line names: a `.vyre` file, the standard input, or `file.py:kernel`."""

from __future__ import annotations

import argparse
import ast
import os
import runpy
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vyre_py.cli.options import STDIN, python_source, read_stdin
from vyre_py.cli.output import read_bytes
from vyre_py.errors import VyreError, nearest, printable
from vyre_py.ir.types import VALUE_TYPES

if TYPE_CHECKING:
    from vyre_py.ir.config import DispatchConfig
    from vyre_py.runtime.compiling.compiler import ProgramOrPath
    from vyre_py.runtime.python_kernel import PythonKernel


class Subject(NamedTuple):
    """A program, with the options that it is compiled with."""

    program: ProgramOrPath
    config: DispatchConfig
    subgroup_size: int


def load(options: argparse.Namespace) -> Subject:
    """A `.vyre` file is left unparsed, since the cache may make that needless."""
    from vyre_py.ir.config import DispatchConfig

    config = DispatchConfig(constants=dict(options.definitions))
    if options.file == STDIN:
        from vyre_py.front.files import decode
        from vyre_py.front.parser import parse

        subject = Subject(parse(decode(read_stdin(), "<stdin>"), "<stdin>"), config, 32)
    elif python := python_source(options.file):
        from vyre_py.ir.nodes import Program

        found = _find(*python, options)
        subject = Subject(found, config, 32) if isinstance(found, Program) else _of_kernel(found, options)
    else:
        subject = Subject(Path(options.file), config, 32)
    return _with_flags(subject, options)


def _with_flags(subject: Subject, options: argparse.Namespace) -> Subject:
    import attrs

    flags = {"ulp_budget": options.ulp_budget, "bounds": options.bounds, "lineinfo": options.lineinfo or None}
    config = attrs.evolve(subject.config, **{name: flag for name, flag in flags.items() if flag is not None})
    width = subject.subgroup_size if options.subgroup is None else options.subgroup
    return Subject(subject.program, config, width)


def _of_kernel(kernel: PythonKernel, options: argparse.Namespace) -> Subject:
    constants = {name: _python_value(text) for name, text in options.definitions}
    kernel = kernel._evolve(constants, width=options.subgroup)  # Python may compute with the width.
    return Subject(kernel.program, kernel.config, kernel.subgroup_size)


def _python_value(text: str) -> Any:
    """What is no type, builtin or literal stays text."""
    from vyre_py.pyfront.builtins import NAMES

    if text in VALUE_TYPES:
        return VALUE_TYPES[text]
    if text.startswith("vy.") and text[3:] in NAMES:
        return NAMES[text[3:]]
    try:
        return ast.literal_eval(text.title() if text in ("true", "false") else text)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return text


def _find(path: str, name: str | None, options: argparse.Namespace) -> Any:
    from vyre_py.front.builder import Builder
    from vyre_py.ir.nodes import Program
    from vyre_py.runtime.python_kernel import PythonKernel

    names, file = _run(path), printable(path[:200])
    kernels = [key for key, value in names.items() if isinstance(value, (PythonKernel, Program, Builder))]
    if name is None and getattr(options, "kernel", None) in kernels:
        name, options.kernel = options.kernel, None
    if name is None and len(kernels) == 1:
        name = kernels[0]
    if name in kernels:
        return names[name].build() if isinstance(names[name], Builder) else names[name]
    fix = f"write {file}:NAME, with one of {', '.join(kernels[:20])}"
    if not kernels:
        fix = "define a @vy.kernel at the top level of the file, outside `if __name__ == ...`"
    if name is None:
        raise VyreError(f"{file} has {len(kernels)} kernels", fix)
    if name in names:
        message = f"`{name}` in {file} is a {type(names[name]).__name__}, not a @vy.kernel or a Program"
        raise VyreError(message, fix)
    near = nearest(name, kernels)
    raise VyreError(f"{file} has no `{printable(name[:80])}`", f"did you mean `{near}`?" if near else fix)


def _run(path: str) -> dict[str, Any]:
    """The file's globals. It runs as under `python FILE`, but not as `__main__`, and prints to stderr."""
    read_bytes(path, 0)
    saved = sys.argv, sys.path
    sys.argv, sys.path = [path], [os.path.dirname(os.path.realpath(path)), *sys.path]
    try:
        with redirect_stdout(sys.stderr):
            return runpy.run_path(path)
    except VyreError:
        raise
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
        ]
        place = ":".join(map(str, [printable(path[:200]), *lines[-1:]]))
        message = f"{place} raised {type(error).__name__}: {printable(str(error)[:500])}"
        fix = 'mend the file, and put what only a script should do under `if __name__ == "__main__":`'
        raise VyreError(message, fix) from None
    finally:
        sys.argv, sys.path = saved
