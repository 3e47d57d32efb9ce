"""The CPU time from text to PTX, by stage, for kernels of six shapes at one size and at ten times that.

A ratio of 10 is growth in line with the kernel. It needs no GPU.
"""

import argparse
import logging
import time
from collections import Counter

import vyre_py as vy
from vyre_py.workers import Workers

STATEMENTS = {
    "long chain": ["w = w * w + n;"],
    "many variables": ["var a{k} = v + {k}.0; v *= c;", "v += a{k} * c;"],
    "checked loads": ["v += x[i * {k} + n];"],
    "trapping loads": ["v += x[i * {k} + n];"],
    "branches": ["if v > {k}.0 {{ y[i] = v; v *= c; }}"],
    "barriers": ["tile[local_id.x] = v; barrier(); v += tile[(local_id.x + {k}) % 64]; barrier();"],
}
KERNEL = """kernel k(n: u64, c: f32, x: in f32[], y: out f32[]) workgroup(64) {{
shared tile: f32[64];
let i = global_id.x;
var v = x[i];
var w = i;
{}
y[i] = v + f32(w);
}}"""


class StageTimes(logging.Handler):
    """Each stage logs as it ends, and is charged the CPU time since the one before."""

    def __init__(self):
        super().__init__()
        self.seconds = Counter()
        self.last = time.process_time()

    def emit(self, record):
        if record.levelno == logging.INFO:
            self.charge(record.getMessage().partition(":")[0])

    def charge(self, stage):
        start, self.last = self.last, time.process_time()
        self.seconds[stage] += self.last - start


def stage_times(shape, size):
    lines = [statement.format(k=k) for statement in STATEMENTS[shape] for k in range(size)]
    text, logger, times = KERNEL.format("\n".join(lines)), logging.getLogger("vyre_py"), StageTimes()
    logger.setLevel(logging.INFO)
    logger.addHandler(times)
    vy.program_to_ptx(vy.parse(text), vy.DispatchConfig(bounds="trap" if "trap" in shape else "zero"))
    logger.removeHandler(times)
    times.charge("the rest")
    return {**times.seconds, "total": times.seconds.total()}


def best_times(workers, shape, sizes, rounds):
    """The sizes take turns, so that a busy moment slows both."""
    runs = [[workers.submit(stage_times, shape, size).result() for size in sizes] for _ in range(rounds)]
    return [min(times, key=lambda run: run["total"]) for times in zip(*runs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=STATEMENTS, help="may be repeated (default: all)")
    parser.add_argument("--size", type=int, default=100, help="repeats of the shape in the smaller kernel")
    parser.add_argument("--rounds", type=int, default=3, help="of which the quickest counts")
    parser.add_argument("--patience", type=float, default=60, help="seconds until a compilation is given up")
    options = parser.parse_args()
    sizes = options.size, 10 * options.size
    with Workers(1, options.patience) as workers:
        for shape in options.shape or STATEMENTS:
            print(f"{shape:16} {sizes[0]:>11,} {sizes[1]:>11,}  ratio", flush=True)
            try:
                best_times(workers, shape, [1], 1)  # Loads the compiler.
                small, large = best_times(workers, shape, sizes, options.rounds)
            except TimeoutError:
                print(f"  not finished in {options.patience:g} s")
                continue
            for stage in filter(small.get, large):
                ratio = large[stage] / small[stage]
                print(f"  {stage:14} {small[stage] * 1e3:8.1f} ms {large[stage] * 1e3:8.1f} ms {ratio:6.1f}")


if __name__ == "__main__":
    import compile_scaling  # A worker finds a function by its module's name, which cannot be __main__.

    compile_scaling.main()
