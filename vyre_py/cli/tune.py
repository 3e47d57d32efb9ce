"""Cuts a huge kernel into the largest chunks that do not spill, and writes them. It needs no GPU."""

from __future__ import annotations

import argparse
import json
import os

from vyre_py.cli import options as common
from vyre_py.cli import sources
from vyre_py.cli.output import file_id, show

SUMMARY = "cut a huge kernel into chunks that do not spill"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source_argument(parser)
    common.add_target_option(parser, default="90")
    parser.add_argument(
        "--chunk", type=common.whole_number(1), metavar="N", help="operations in a chunk, in place of tuning"
    )
    parser.add_argument(
        "--max-registers",
        type=common.whole_number(24, 255),
        metavar="N",
        help="the most that a thread may use",
    )
    common.add_kernel_option(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="the folder for the chunks and their manifest"
    )
    common.add_compiler_options(parser)


def run(options: argparse.Namespace) -> int:
    from vyre_py.tune import storage, tune_chunks

    for replaced in storage.check_folder(options.output):
        if file_id(options.file, "stdin") == file_id(os.path.join(options.output, replaced)):
            message = "the source is part of the plan that would be replaced"
            raise common.UsageError(message, "give -o another folder")
    program, config, width = sources.load(options)
    plan = tune_chunks(
        program,
        options.sm,
        options.chunk,
        options.max_registers,
        config=config,
        kernel=options.kernel,
        subgroup_size=width,
    )
    plan.save(options.output)
    show(json.dumps(plan.summary()))
    return 0
