"""The counts of `vyre-ptx report` beside Nsight Compute's, on the same arguments and grid. The aim is 5%.

It covers every example and access_patterns.vyre, and shows compute-sanitizer naming a .vyre line.
A launch has no fewer than 16 registers a thread, so a lower count of the assembler's is compared as 16.
With --raw FILE, Nsight Compute's own output is saved.
"""

import argparse
import csv
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from nvidia_tools import EXAMPLES, LINEINFO, card, launch, output_of, show_raw, start

import vyre_py as vy
from vyre_py.report.document import document
from vyre_py.report.kernels import Reporter
from vyre_py.runtime import find_device

FILES = [*EXAMPLES, Path(__file__).with_name("access_patterns.vyre")]
TOLERANCE = 0.05
GLOBAL = "l1tex__t_{}_pipe_lsu_mem_global_op_{}.sum"
# What the L1 cache itself counts, which includes waits for its other clients.
CACHE = "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_{}.sum"
SHARED = "smsp__sass_l1tex_data_pipe_lsu_wavefronts_mem_shared_op_{}.sum"
# Nsight's metric, and the report's space, kinds and field.
COUNTS = {
    "load requests": (GLOBAL.format("requests", "ld"), "global", ("load", "copy"), "requests"),
    "load sectors": (GLOBAL.format("sectors", "ld"), "global", ("load", "copy"), "sectors"),
    "store requests": (GLOBAL.format("requests", "st"), "global", ("store",), "requests"),
    "store sectors": (GLOBAL.format("sectors", "st"), "global", ("store",), "sectors"),
    "atomic sectors": (GLOBAL.format("sectors", "atom"), "global", ("atomic",), "sectors"),
    "shared load wavefronts": (SHARED.format("ld"), "shared", ("load",), "wavefronts"),
    "shared store wavefronts": (SHARED.format("st"), "shared", ("store",), "wavefronts"),
    "ldmatrix wavefronts": (SHARED.format("ldsm"), "shared", ("matrix load",), "wavefronts"),
    "cp.async wavefronts": (SHARED.format("ldgsts"), "shared", ("copy",), "wavefronts"),
    "shared atomic wavefronts": (CACHE.format("atom"), "shared", ("atomic",), "wavefronts"),
}
# No instrumented metric counts `stmatrix`, so a kernel with one is also held against the cache's own count.
WITH_STMATRIX = {
    "st + stmatrix wavefronts": (CACHE.format("st"), "shared", ("store", "matrix store"), "wavefronts"),
}
FEWEST_REGISTERS = 16
REGISTERS, OCCUPANCY = "launch__registers_per_thread", "sm__maximum_warps_per_active_cycle_pct"

OVERRUN = """kernel overrun(y: out f32[]) workgroup(32) {
    let i = global_id.x;
    y[i + 1] = 1.0;
}
"""


def report_and_launch(device, path_for_reports):
    """Launches each kernel once, on the arguments and the grid of its report."""
    reports = []
    for path in FILES:
        try:
            reporter = Reporter(path, sm=find_device(device).target.name)
        except vy.ValidationError as error:
            print(f"left out {path.name}: {error.message}")
            continue
        module = vy.compile(path, LINEINFO, device)
        for name in module:
            report = reporter.report(name)
            data = document(reporter.descriptor.target, [report], reporter.sources)["kernels"][name]
            if data["missing"]:
                print(f"left out {name}: {data['missing']}")
                continue
            reports.append((name, data))
            Path(path_for_reports).write_text(json.dumps(reports))
            launch(module, name, report.run.inputs)


def launch_overrun():
    config = vy.DispatchConfig(bounds="unchecked", lineinfo=True)
    module = vy.compile(vy.parse(OVERRUN, "overrun.vyre"), config, "cuda")
    module["overrun"](vy.DeviceArray(np.zeros(32, np.float32), "cuda"), grid=1)
    module.synchronize()


def read_csv(output):
    """The metrics of each launch, in order."""
    launches = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        value = (row.get("Metric Value") or "").replace(",", "")
        if re.fullmatch(r"[0-9.]+", value):
            launches.setdefault(int(row["ID"]), {})[row["Metric Name"]] = float(value)
    return launches


def profile(raw):
    """The name and report of each kernel, and the metrics of each launch."""
    metrics = [REGISTERS, OCCUPANCY, *(metric for metric, *_ in (COUNTS | WITH_STMATRIX).values())]
    if raw:
        metrics.append(CACHE.format("ld"))
    options = ["--clock-control", "none", "--cache-control", "none", "--csv", "--print-units", "base"]
    # Not every card and release has the instrumented metrics.
    for chosen in (metrics, [metric for metric in metrics if "sass" not in metric]):
        with tempfile.NamedTemporaryFile() as saved:
            process = start(
                "ncu", [*options, "--metrics", ",".join(chosen)], __file__, "--launch", saved.name
            )
            output = output_of(process)
            reports, launches = json.loads(saved.read() or "[]"), read_csv(output)
        if raw:
            Path(raw).write_text(output)
        if process.returncode or len(launches) != len(reports) or "left out" in output:
            show_raw(f"ncu profiled {len(launches)} of {len(reports)} kernels", output)
        if launches:
            return reports, launches, process.returncode
    return [], {}, 1


def compare(name, report, measured):
    """Prints a kernel's rows, and returns for each whether it is near enough."""
    rows = {
        "registers": (max(report["registers"], FEWEST_REGISTERS), measured.get(REGISTERS)),
        "occupancy, %": (100 * report["occupancy"]["fraction"], measured.get(OCCUPANCY)),
    }
    has_stmatrix = any("matrix store" in line["shared"] for line in report["lines"])
    for label, (metric, space, kinds, field) in (COUNTS | WITH_STMATRIX if has_stmatrix else COUNTS).items():
        counts = [count for line in report["lines"] for kind, count in line[space].items() if kind in kinds]
        rows[label] = sum(count[field] for count in counts), measured.get(metric)
    verdicts = []
    for label, (ours, theirs) in rows.items():
        if ours or theirs:
            ratio = ours / theirs if theirs else float("nan")
            verdicts.append(abs(ratio - 1) <= TOLERANCE)
            shown = "none" if theirs is None else f"{theirs:g}"
            print(
                f"{name:<15} {label:<25} {ours:>8g} {shown:>8} {ratio:>6.3f}{'' if verdicts[-1] else '  OFF'}"
            )
    return verdicts


def names_the_line(output):
    place = re.search(r"at .*overrun\.vyre:3\b", output)
    if place:
        print(f"compute-sanitizer on a store out of range in line 3: {place[0]}")
    else:
        show_raw("compute-sanitizer did not name overrun.vyre:3", output)
    return bool(place)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--raw", metavar="FILE")
    parser.add_argument("--launch", help=argparse.SUPPRESS)
    parser.add_argument("--overrun", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        return report_and_launch("cuda", options.launch)
    if options.overrun:
        return launch_overrun()
    sanitizer = start("compute-sanitizer", ["--tool", "memcheck"], __file__, "--overrun")
    reports, launches, failed = profile(options.raw)
    print(f"{card()}\n{'kernel':<15} {'count':<25} {'report':>8} {'Nsight':>8} {'ratio':>6}")
    verdicts = [ok for k, entry in enumerate(reports) for ok in compare(*entry, launches.get(k, {}))]
    print(f"{sum(verdicts)} of {len(verdicts)} counts are within {TOLERANCE:.0%}")
    return 0 if names_the_line(output_of(sanitizer)) and all(verdicts) and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
