"""What share of broken kernels the reference names. Needs no GPU.

Each mutant is a correct kernel, from race_kernels/ or the examples, with one barrier, wait, fence or ordering
taken out or weakened. Every mutant counts as broken unless HARMLESS argues that it is not.
Run `python benchmarks/race_mutants.py [KERNEL ...]`. It exits 1 on a miss or a false alarm.
"""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import vyre_py as vy

KERNELS = Path(__file__).parent / "race_kernels"
EXAMPLES = Path(__file__).parent.parent / "examples"

# For each class of mutation, patterns and what replaces one match.
MUTATIONS = {
    "barrier removed": [(r"\b(subgroup_|warpgroup_)?barrier\(\);", "")],
    "barrier narrowed": [
        (r"\b(warpgroup_)?barrier\(\);", "subgroup_barrier();"),
        (r"\bworkgroup_any\(", "subgroup_any("),
    ],
    "ordering weakened": [
        (r", (acquire|release|acq_rel|seq_cst)\)", ")"),
        (r"\bacq_rel\b", "acquire"),
        (r"\bacq_rel\b", "release"),
    ],
    "fence removed": [(r"\b(async_)?fence\(\w*\);", "")],
    "wait removed": [
        (r"while atomic_[^{]*\{[^}]*\}", ""),
        (r"\b(async_|mma_|tile_store_)?wait\([^;]*\);", ""),
    ],
    "spin cut to one try": [(r"while (atomic_)", r"if \1")],
    "wait for one too few": [
        (r"(while atomic_load[^{]*) < ([^{]*) \{", r"\1 + 1 < \2 {"),
        (r"(atomic_add\([^)]*\)) ==", r"\1 + 1 =="),
        (r"\b((?:async|mma|tile_store)_wait\(\d+)\)", r"\1 + 1)"),
        (r"\b(wait\([^,]*), ([^;]*)\);", r"\1, max(\2, 1) - 1);"),
        (r"phase_barrier\((?!1\))([^)]*)\)", r"phase_barrier(\1 - 1)"),
    ],
    "commit or arrival removed": [(r"\b(async_commit|arrive)\([^;]*\);", "")],
}

# The mutants that are still correct, by kernel, class and the mutation's number in its class, and why.
HARMLESS = {
    ("look_back", "barrier narrowed", 1): "the workgroup is one subgroup",
    ("message", "ordering weakened", 1): "the receiver waits for the second store, a release of both values",
}


class Launch(NamedTuple):
    name: str
    text: str
    grid: int | tuple[int, int]
    arguments: tuple
    constants: dict[str, int]


class Mutant(NamedTuple):
    mutation: str
    number: int
    line: int
    text: str


def numbers(count, dtype=np.uint32):
    """All different, since two stores of the same bits do not race."""
    return (np.random.default_rng(count).permutation(count) + 1).astype(dtype)


def launches():
    for path in sorted(KERNELS.glob("*.vyre")):
        text = path.read_text(encoding="utf-8")
        for line in re.findall(r"^# launch: (.*)", text, re.MULTILINE):
            constants = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", line)}
            arguments = numbers(4096), np.zeros(4096, np.uint32), np.zeros(128, np.uint32)
            yield Launch(path.stem, text, constants.pop("grid"), arguments, constants)

    def example(name, grid, *arguments, **constants):
        return Launch(
            name, (EXAMPLES / f"{name}.vyre").read_text(encoding="utf-8"), grid, arguments, constants
        )

    floats = numbers(4096, np.float32) / 4096
    halves = (numbers(1 << 15) / (1 << 15)).astype(ml_dtypes.bfloat16)
    yield example("attention", (1, 1), 64, 0.1, *[halves[:4096]] * 4, HEAD=64, QUERIES=64)
    yield example("histogram", 2, numbers(1000, np.uint8), np.zeros(256, np.uint32))
    yield example("hopper_gemm", 1, 136, 192, 128, halves, halves, halves, COLS=128, STAGES=2)
    yield example("layer_norm", 2, 2048, 1e-5, floats, floats, floats, floats)
    yield example("matmul", (2, 1), 16, 48, 32, floats, floats, floats)
    yield example("reduction", 1, floats, floats)
    yield example("scan", 2, numbers(512), numbers(512), numbers(2))
    yield example("softmax", 2, 2048, floats, floats)
    yield example("transpose", (1, 1), 64, 64, floats, floats)


def mutants(text):
    code = re.sub(r"#.*", "", text)
    for mutation, rules in MUTATIONS.items():
        changes = [(match, new) for pattern, new in rules for match in re.finditer(pattern, code)]
        for number, (match, new) in enumerate(changes, 1):
            before, after = code[: match.start()], code[match.end() :]
            yield Mutant(mutation, number, before.count("\n") + 1, before + match.expand(new) + after)


def verdict(launch, text):
    """The kind of fault that the reference names, "clean", or "refused" if the text does not compile."""
    program, config = vy.parse(text), vy.DispatchConfig(constants=launch.constants)
    arguments = [value.copy() if isinstance(value, np.ndarray) else value for value in launch.arguments]
    try:
        module = vy.compile(program, config=config, device="reference")
    except vy.VyreError:
        return "refused"
    try:
        module[program.kernel_names[0]](*arguments, grid=launch.grid)
    except vy.KernelFault as fault:
        return fault.kind
    return "clean"


def outcomes(launch):
    """Yields each mutant, the unchanged kernel first, with its outcome and the reference's verdict."""
    for mutant in [Mutant("none", 0, 0, launch.text), *mutants(launch.text)]:
        found = verdict(launch, mutant.text)
        if mutant.mutation == "none" or (launch.name, mutant.mutation, mutant.number) in HARMLESS:
            outcome = "harmless" if found == "clean" else "false alarm"
        else:
            outcome = {"clean": "missed", "refused": "refused"}.get(found, "named")
        yield mutant, outcome, found


def main(names):
    counts, kinds = Counter(), Counter()
    chosen = [launch for launch in launches() if not names or launch.name in names]
    for launch in chosen:
        for mutant, outcome, found in outcomes(launch):
            counts[mutant.mutation, outcome] += 1
            if mutant.mutation != "none":
                counts["all", outcome] += 1
                kinds[found] += 1
            if outcome in ("missed", "false alarm", "refused"):
                where = f"{launch.name}:{mutant.line} {launch.constants}"
                print(f"{outcome}: {where}, {mutant.mutation} {mutant.number}: {found}", flush=True)
    print(f"{len({launch.name for launch in chosen})} kernels in {len(chosen)} launches; {dict(kinds)}")
    print("| mutation | mutants | still correct | broken | named |\n" + "|---" * 5 + "|")
    for row in [*MUTATIONS, "all"]:
        correct = counts[row, "harmless"] + counts[row, "false alarm"]
        broken = counts[row, "named"] + counts[row, "missed"]
        print(f"| {row} | {correct + broken} | {correct} | {broken} | {counts[row, 'named']} |")
    return any(outcome in ("missed", "false alarm") for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
