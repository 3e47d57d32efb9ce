"""Shows each kernel's registers, spills, shared memory and occupancy; and by source line, from a run in the
simulator, its sectors per request, bank conflicts and divergence. It needs no GPU, and writes no file.
With no arguments for the kernel, every kernel runs on seeded random ones."""

from __future__ import annotations

import argparse
import json

from vyre_py.cli import arguments, sources
from vyre_py.cli import options as common
from vyre_py.cli.output import show

SUMMARY = "show resources, occupancy, and memory accesses by line"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source_argument(parser)
    common.add_target_option(parser, default="90")
    parser.add_argument("--json", action="store_true", help="print JSON")
    common.add_launch_options(parser)
    common.add_seed_option(parser)
    arguments.add_to(parser)
    common.add_compiler_options(parser)


def run(options: argparse.Namespace) -> int:
    from vyre_py.cli import buffers
    from vyre_py.report.document import document
    from vyre_py.report.kernels import Reporter
    from vyre_py.report.text import render

    program, config, width = sources.load(options)
    reporter = Reporter(program, config, options.sm, width, options.step_limit)
    names = list(reporter.module) if options.kernel is None else [reporter.module[options.kernel].name]
    values = None
    if options.arguments:
        name = common.chosen_kernel(names, options)
        values = buffers.for_launch(name, reporter.descriptor.kernels[name].signature, options)
    reports = [reporter.report(name, values, options.grid, options.seed) for name in names]
    data = document(reporter.descriptor.target, reports, reporter.sources)
    show(json.dumps(data, indent=2) if options.json else render(data))
    return common.FAILURE if options.arguments and reports[0].run.error else 0
