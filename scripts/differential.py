"""Compares the reference with the other devices on generated programs and on grids of operands.

    python scripts/differential.py --programs 5000 --record tests/data/recorded.json.xz
    python scripts/differential.py --device sim --programs 500 --parts programs

Each mismatch is cut down and saved as a file test. Exits 1 if there is one, or if time runs out.
"""

import argparse
import os
import sys
import time
from collections import Counter, defaultdict, deque
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vyre_py import runtime
from vyre_py.errors import DeviceError
from vyre_py.gate.targets import SUBGROUP_SIZES
from vyre_py.testing.fuzzing import recording
from vyre_py.testing.fuzzing.case import Options
from vyre_py.testing.fuzzing.differential import Failure, Tally, run_cases
from vyre_py.testing.fuzzing.expressions import PAIRS
from vyre_py.testing.fuzzing.grids import SUBJECTS, grid_case
from vyre_py.testing.fuzzing.programs import DEFAULT_SIZE, seeded_case, seeds_by_module
from vyre_py.testing.fuzzing.shrink import as_file_test, shrink
from vyre_py.workers import Lost, run_jobs

PARTS = ("edges", "exhaustive", "programs")
KERNELS_PER_MODULE = 16
RECORDED_PROGRAMS = 48
MOST_SHRUNK_OF_A_PART = 16
SHRINK_SECONDS = 22
MOST_FAILURES = 1000


class Job(NamedTuple):
    part: str
    items: list
    """What `make_case` takes, or for the part "shrink" a failure."""
    devices: list[str]


def make_case(item):
    return seeded_case(*item) if isinstance(item[0], int) else grid_case(*item)


@cache
def hold_memory(device):
    """Without it the driver would map and unmap a block for every launch."""
    return runtime.DeviceArray.empty(1, "u1", device)


def work(job):
    if job.part == "shrink":
        return as_file_test(shrink(job.items[0], SHRINK_SECONDS))
    for device in job.devices:
        hold_memory(device)
    cases = [make_case(item) for item in job.items]
    if job.part == "record":
        return recording.record(cases, job.devices[-1])
    return run_cases(cases, job.devices)


def is_spoilt(result):
    return isinstance(result, Tally) and any(failure.loses_the_gpu for failure in result.failures)


def targets_of(subject, *, every):
    """sm_75 builds bf16 and reductions from other instructions, and sm_80 lacks those of sm_90."""
    has_halves = any(type and type.is_float and type.bits == 16 for type in subject[1:])
    differs = (has_halves and subject.group != "math") or subject.group == "subgroup"
    return (90, 80, 75) if every else (90, 75) if differs else (90,)


def grid_items(part):
    for subject in SUBJECTS:
        is_subgroup = subject.group == "subgroup"
        for sm in targets_of(subject, every=part == "edges"):
            if part == "edges":
                widths = SUBGROUP_SIZES if is_subgroup and sm == 90 else (32,)
                yield from ((subject, "edges", Options(sm, width)) for width in widths)
            elif part == "record":
                yield subject, "core", Options(sm, 8 if is_subgroup and sm == 75 else 32)
            elif subject.can_be_exhaustive:
                # At a width of two, a reduction is an operation on pairs.
                widths = (32, 2) if is_subgroup else (32,)
                yield from ((subject, "all", Options(sm, width)) for width in widths)


def grid_jobs(part, devices):
    modules = defaultdict(list)
    for subject, detail, options in grid_items(part):
        modules[options].append((subject, detail, options))
    for items in modules.values():
        for start in range(0, len(items), KERNELS_PER_MODULE):
            yield Job(part, items[start : start + KERNELS_PER_MODULE], devices)


def program_jobs(part, first, count, size, devices):
    for seeds in seeds_by_module(first, count):
        yield Job(part, [(seed, size) for seed in seeds], devices)


def plan(options):
    jobs = deque()
    if options.record:
        jobs += grid_jobs("record", options.device)
        jobs += program_jobs("record", 0, RECORDED_PROGRAMS, DEFAULT_SIZE, options.device)
    for part in options.parts:
        if part == "programs":
            jobs += program_jobs(part, options.seed, options.programs, options.size, options.device)
        else:
            jobs += grid_jobs(part, options.device)
    return jobs


class Campaign:
    def __init__(self, options):
        self.options = options
        self.jobs = plan(options)
        self.planned = Counter()
        for job in self.jobs:
            self.planned[job.part] += len(job.items)
        self.tallies = defaultdict(Tally)
        self.recorded = []
        self.failures = 0
        self.start = time.monotonic()

    def run(self):
        options, reported = self.options, self.start
        for job, result in run_jobs(work, self.jobs, options.workers, options.patience, is_spoilt):
            self.take(job, result)
            now = time.monotonic()
            if now - self.start > options.seconds:
                break
            if self.failures >= MOST_FAILURES:
                self.jobs.clear()
            if now - reported > 10:
                done = ", ".join(f"{tally.agreed} {part}" for part, tally in self.tallies.items())
                print(f"{now - self.start:4.0f} s: {done}; {self.failures} failures", file=sys.stderr)
                reported = now

    def take(self, job, result):
        if job.part == "shrink":
            if not isinstance(result, Lost):
                self.save(self.path(job.items[0]), result)
        elif (isinstance(result, Lost) or is_spoilt(result)) and len(job.items) > 1:
            # One at a time, to find the kernel at fault.
            self.jobs.extendleft(job._replace(items=[item]) for item in job.items)
        elif isinstance(result, Lost):
            case = make_case(job.items[0])
            self.fail(Failure(case, job.devices[-1], result.kind, "the worker gave no answer"), cut=False)
        elif job.part == "record":
            self.recorded.append(result)
            self.tallies[job.part].agreed += len(job.items)
        else:
            tally = self.tallies[job.part]
            for earlier, failure in enumerate(result.failures, len(tally.failures)):
                self.fail(failure, cut=earlier < MOST_SHRUNK_OF_A_PART)
            tally.add(result)

    def fail(self, failure, *, cut):
        self.failures += 1
        print(f"{failure}\n  with {failure.case.options}", flush=True)
        self.save(self.path(failure), failure.case.source)
        if cut:
            self.jobs.appendleft(Job("shrink", [failure], []))

    def path(self, failure):
        sm, width, _ = failure.case.options
        return self.options.out / f"{failure.case.kernel}_sm{sm}_width{width}.vyre"

    def save(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def is_complete(self, part):
        return self.tallies[part].agreed == self.planned[part]

    def summarize(self):
        options, seconds = self.options, Counter()
        names = ", ".join(["reference", *map(describe_device, options.device)])
        print(f"{names}: {time.monotonic() - self.start:.0f} s with {options.workers} workers")
        for part in options.parts:
            tally = self.tallies[part]
            covered = f"{len(tally.pairs)} of {len(PAIRS)} operation-and-type pairs"
            print(f"{part}: {tally.agreed} of {self.planned[part]} kernels agree, using {covered}")
            seconds.update(tally.seconds)
        print("seconds in workers:", ", ".join(f"{stage} {spent:.0f}" for stage, spent in seconds.items()))
        print(f"{self.failures} failures" + f", saved in {options.out}" * bool(self.failures))
        if options.record and self.is_complete("record"):
            modules = sorted((module for module in self.recorded if module.launches), key=lambda m: m.ptx)
            recording.save(options.record, describe_device(options.device[-1]), modules)
            print(f"recorded {sum(len(module.launches) for module in modules)} kernels in {options.record}")
        elif options.record:
            print("nothing is recorded, since not every kernel ran")


def describe_device(name):
    gpu = runtime.find_device(name).gpu
    return f"{gpu.name} (CUDA {gpu.driver_version[0]}.{gpu.driver_version[1]} driver)" if gpu else name


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", action="append", help="may be repeated (default: sim, cpu and cuda)")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--programs", type=int, default=20_000, help="how many to generate")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--size", type=int, default=DEFAULT_SIZE, help="of each program")
    parser.add_argument("--seconds", type=float, default=3600, help="the time limit")
    parser.add_argument("--patience", type=float, default=40, help="seconds until a worker counts as hung")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path("mismatches"), help="the folder for file tests")
    parser.add_argument("--record", type=Path, help="save the last device's results on edge values here")
    options = parser.parse_args()
    options.device = options.device or ["sim", "cpu", "cuda"]
    try:
        for name in options.device:
            runtime.find_device(name)
    except DeviceError as error:
        sys.exit(str(error))
    os.environ.update(VYRE_CACHE="0", CUDA_CACHE_DISABLE="1")

    campaign = Campaign(options)
    campaign.run()
    campaign.summarize()
    return 0 if not campaign.failures and all(map(campaign.is_complete, campaign.planned)) else 1


if __name__ == "__main__":
    import differential  # Workers find `work` and `Job` by their module's name, which cannot be __main__.

    sys.exit(differential.main())
