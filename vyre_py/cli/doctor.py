"""Shows the driver, GPUs, assembler, LLVM and cache that were found, and how to get what is missing."""

from __future__ import annotations

import argparse
import sys

from vyre_py.cli.output import show
from vyre_py.errors import printable
from vyre_py.version import __version__

SUMMARY = "show what this machine has, and how to get what it lacks"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> int:
    from vyre_py.runtime.doctor import Diagnosis, diagnose

    found = [Diagnosis("vyre-py", f"{__version__}, on Python {sys.version.split()[0]}"), *diagnose()]
    width = max(len(diagnosis.subject) for diagnosis in found) + 2
    for subject, finding, fix in found:
        show(f"{subject:<{width}}{printable(finding)}")
        if fix:
            show(f"{'':<{width}}Fix: {fix}")
    return 0
