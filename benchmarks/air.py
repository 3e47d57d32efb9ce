"""AIR evaluation against CUDA C++ in file order: build time, and throughput on a Hopper GPU.

    python benchmarks/air.py [--operations 20000] [--bits 22] [EXPRESSION.json ...]

It runs the given files, and then a generated expression over 500 columns. Every result is compared with the
others on all rows, and with Python integers on a few.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from air_baseline import PRODUCTS, Baseline
from air_expressions import INPUTS, P, evaluate_row, generate
from timing import card, gpu_times, headline

from vyre_py.kernels import air
from vyre_py.workers import Workers, usable_cores

BUILD = """
import json, resource, sys, time
start = time.perf_counter()
from vyre_py.kernels import air
plan = air.load(sys.argv[1]).compile(int(sys.argv[2]) - 1, 1, "cuda").plan
seconds = time.perf_counter() - start
own = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
workers = resource.getrusage(resource.RUSAGE_CHILDREN)
cpu = workers.ru_utime + workers.ru_stime + time.process_time()
megabytes = max(own, workers.ru_maxrss) >> 10
print(f"{seconds:.1f} s ({cpu:.0f} s of CPU), at most {megabytes} MB a process,", plan)
"""


def build_in_new_process(title, path, bits):
    result = subprocess.run(
        [sys.executable, "-c", BUILD, path, str(bits)], check=True, stdout=subprocess.PIPE
    )
    print(f"  build, {title}: {result.stdout.decode().strip()}", flush=True)


def random_columns(count, rows):
    """Canonical, as the baseline needs: the top word is never all ones."""
    words = torch.randint(-(2**31), 2**31, (count, rows, 2), dtype=torch.int32, device="cuda")
    words[..., 1].masked_fill_(words[..., 1] == -1, 0)
    return words.view(torch.uint64).reshape(count, rows)


class OnHost:
    """Fetches single rows of a column."""

    def __init__(self, tensor):
        self.tensor, self.shape = tensor.view(torch.int64), tensor.shape

    def __getitem__(self, index):
        return self.tensor[index].cpu().numpy().view(np.uint64)


class Trace:
    def __init__(self, content, bits):
        self.rows = 1 << bits
        self.sections, self.arrays = {}, {"zi": random_columns(1, self.rows)[0]}
        for kind in ("cm", "const"):
            dims = [column.get("dim", 1) for column in content[f"{kind}PolsMap"]]
            self.sections[kind] = random_columns(sum(dims), self.rows)
            self.arrays[kind] = list(self.sections[kind].split(dims))
        self.inputs = {
            name: np.random.default_rng(0).integers(0, P, (8, 3), np.uint64) for name in INPUTS.values()
        }
        self.arrays |= {name: torch.from_numpy(values).cuda() for name, values in self.inputs.items()}
        self.code = content["code"]
        read = {(s["type"], s["id"]) for e in self.code for s in e["src"] if s["type"] in self.sections}
        self.least_bytes = 8 * self.rows * (sum(len(self.arrays[kind][id]) for kind, id in read) + 1 + 3)

    def result(self):
        return random_columns(3, self.rows)

    def bind(self, baseline, q):
        return baseline.bind("cuda", *self.sections.values(), self.arrays["zi"], self.inputs, q)

    def check(self, results):
        first, *others = (q.view(torch.int64) for q in results)
        assert all(torch.equal(first, other) for other in others)
        host = {kind: [OnHost(column) for column in self.arrays[kind]] for kind in self.sections}
        host |= {"zi": OnHost(self.arrays["zi"]), **self.inputs}
        for row in (0, self.rows - 1):
            assert OnHost(first)[:, row].tolist() == evaluate_row(self.code, host, row, 1)


def copy_rate():
    source, target = random_columns(2, 1 << 27).view(torch.int64)
    return 16 * len(source) / gpu_times({"copy": lambda: target.copy_(source)})["copy"]


def build_baseline(content, bits, product):
    start = time.perf_counter()
    with Workers(usable_cores()) as workers:
        baseline = Baseline(content, bits - 1, 1, workers, product)
    seconds, chunks = time.perf_counter() - start, len(baseline.built)
    print(f"  build, CUDA {product}: {seconds:.1f} s, {chunks} chunks of {baseline.size}", flush=True)
    return baseline


def throughput(path, bits, baselines=None):
    """Against the given baselines, or all."""
    content, loaded = json.loads(Path(path).read_text()), air.load(path)
    with Workers(usable_cores()) as workers, ThreadPoolExecutor(4) as threads:
        build = partial(threads.submit, loaded.compile, bits - 1, 1, "cuda", executor=workers)
        evaluators = build(algebra=False), build()
        if baselines is None:
            built = threads.map(partial(Baseline, content, bits - 1, 1, workers), PRODUCTS)
            baselines = dict(zip(PRODUCTS, built, strict=True))
        plain, evaluator = (future.result() for future in evaluators)
    print(f"  {evaluator.plan}\n  algebra off: {plain.plan}", flush=True)
    trace = Trace(content, bits)
    results = [trace.result() for _ in range(3 + len(baselines))]
    runs = {
        f"CUDA {name}": trace.bind(baselines[name], q) for name, q in zip(baselines, results, strict=False)
    }
    runs["vyre, algebra off"] = plain.bind(**trace.arrays, out=results[-3])
    runs["vyre"] = evaluator.bind(**trace.arrays, out=results[-2])
    runs["vyre, checked at each call"] = lambda: evaluator(**trace.arrays, out=results[-1])
    times = gpu_times(runs, rounds=5, warm_up=1)
    floor, fastest = trace.least_bytes / copy_rate(), min(times[f"CUDA {name}"] for name in baselines)
    print(f"  memory floor: {floor * 1e3:.2f} ms for {trace.least_bytes / 1e9:.2f} GB")
    for name, seconds in times.items():
        ratios = f"{fastest / seconds:.2f}x the fastest CUDA, {seconds / floor:.1f}x the memory floor"
        print(f"  {name}: {seconds * 1e3:.2f} ms, {ratios}", flush=True)
    trace.check(results)
    print("  all results agree", flush=True)
    headline(f"AIR, {Path(path).stem} / CUDA C++", fastest / times["vyre"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="expressions that hold their maps and code")
    parser.add_argument("--operations", type=int, default=20_000)
    parser.add_argument("--bits", type=int, default=22, help="the rows, as a power of two")
    options = parser.parse_args()
    bits = options.bits
    print(f"{card()}, {usable_cores()} cores, 2^{bits} rows", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VYRE_CACHE"] = folder
        for path in options.files:
            print(Path(path).name)
            throughput(path, bits)
        content, path = generate(options.operations), Path(folder, "generated.json")
        print(f"generated, {len(content['code'])} operations")
        path.write_text(json.dumps(content))
        build_in_new_process("vyre", path, bits)
        build_in_new_process("vyre again", path, bits)
        throughput(path, bits, {"schoolbook": build_baseline(content, bits, "schoolbook")})
        path.write_text(json.dumps(generate(2 * options.operations)))
        build_in_new_process("vyre, twice the operations", path, bits)
        build_baseline(content, bits, "Karatsuba")


if __name__ == "__main__":
    main()
