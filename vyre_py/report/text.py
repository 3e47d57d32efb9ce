"""A report for people to read."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from vyre_py.errors import printable
from vyre_py.ir.widening import LEAST_THREADS
from vyre_py.report.document import Data

_WIDTH = 110
_LIMITS = {
    "threads": "threads",
    "workgroups": "the number of workgroups",
    "registers": "registers",
    "shared": "shared memory",
}


def render(report: Data) -> str:
    kernels = report["kernels"].items()
    return "\n\n".join("\n".join(_kernel(name, kernel, report["target"])) for name, kernel in kernels)


def _kernel(name: str, kernel: Data, target: str) -> Iterator[str]:
    yield f"{name} on {target}, workgroup {_extents(kernel['workgroup'])}"
    is_assembled = kernel["registers"] is not None
    if is_assembled:
        yield _row("registers", f"{kernel['registers']} a thread")
        spills = "{spill_store_bytes} bytes stored, {spill_load_bytes} loaded".format_map(kernel)
        stack = f"; {kernel['stack_bytes']} bytes of local memory a thread" if kernel["stack_bytes"] else ""
        yield _row("spills", (spills if kernel["spill_store_bytes"] else "none") + stack)
    yield _row("shared", f"{kernel['shared_bytes']} bytes a workgroup")
    yield _row("occupancy", "at most " * (not is_assembled) + _occupancy(kernel["occupancy"]))
    ways = kernel["worst_bank_conflict"]
    yield _row("banks", "unknown" if ways is None else _conflict(ways) + " at worst" * (ways > 1))
    if wide := kernel["widened"]:
        yield _row("widened", _widened(wide))
    if run := kernel["run"]:
        parts = [
            f"{key} = {value:g}" if isinstance(value, float) else f"{key} = {value}"
            for key, value in run["arguments"].items()
        ]
        parts += [f"grid {_extents(run['grid'])}"] if run["grid"] else []
        parts += [] if run["seed"] is None else [f"seed {run['seed']}"]
        yield _row("run on", ", ".join(parts))
    if kernel["unreached"]:
        lines = ", ".join(str(place["line"]) for place in kernel["unreached"])
        yield _row(
            "not seen", f"the accesses of line {lines}; other arguments or another grid may reach them"
        )
    for tip in kernel["advice"]:
        yield _advice(tip, 2)
    for line in kernel["lines"]:
        if findings := list(_findings(line)):
            yield ""
            yield f"  {printable(line['file'])}:{line['line']}: {printable(line['text'][:_WIDTH])}"
            yield from findings
    for reason in kernel["missing"]:
        yield ""
        yield textwrap.indent(reason, "  ")


def _widened(wide: Data) -> str:
    shape = f"{wide['elements']} elements a thread, {wide['lanes']} in each access"
    if wide["counted"]:
        return f"to {shape}"
    registers = f", with {wide['registers']} registers" if wide["registers"] else ""
    return f"not in this run; from {LEAST_THREADS:,} threads on, to {shape}{registers}"


def _occupancy(found: Data) -> str:
    limits = " and ".join(_LIMITS[name] for name in found["limited_by"])
    return (
        f"{found['fraction']:.0%}: {found['warps']} of {found['most_warps']} warps, "
        f"in {_counted(found['workgroups'], 'workgroup')}; limited by {limits}"
    )


def _findings(line: Data) -> Iterator[str]:
    rows = []
    for kind, count in line["global"].items():
        sectors, least = count["sectors_per_request"], count["least_sectors_per_request"]
        waste = "none wasted" if sectors == least else f"where {least:.1f} would do"
        totals = _counted(count["requests"], "request")
        rows.append((f"global {kind}", f"{sectors:.1f} sectors a request, {waste} ({totals})", count))
    for kind, count in line["shared"].items():
        totals = f"{_counted(count['requests'], 'request')}, {_counted(count['wavefronts'], 'wavefront')}"
        rows.append((f"shared {kind}", f"{_conflict(count['ways'])} ({totals})", count))
    if (count := line["branches"]) and count["divergent"]:
        lone = ", each by one lane" if count["one_lane"] == count["divergent"] else ""
        rows.append(
            ("divergence", f"{count['divergent']} of {count['executed']} branches split a warp{lone}", count)
        )
    for label, finding, count in rows:
        yield f"    {label:<20} {finding}"
        if count["advice"]:
            yield _advice(count["advice"], 6)


def _conflict(ways: int) -> str:
    return f"{ways}-way bank conflict" if ways > 1 else "no bank conflict"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _extents(extents: list[int]) -> str:
    return ",".join(map(str, extents))


def _row(label: str, text: str) -> str:
    return f"  {label:<10} {text}"


def _advice(text: str, indent: int) -> str:
    margin = " " * indent
    return textwrap.fill(text, _WIDTH, initial_indent=f"{margin}Advice: ", subsequent_indent=margin)
