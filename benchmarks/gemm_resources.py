"""Assembles every GEMM kernel for every kind of card, with no GPU, and lists any that spills.

nvJitLink ignores `set_registers`, so a kernel that counts on it is listed, but is no failure.
"""

import itertools
import sys
from concurrent.futures import ProcessPoolExecutor

import vyre_py as vy
from vyre_py.gate.targets import find_target
from vyre_py.kernels.gemm import programs, tilings
from vyre_py.runtime import assemble

TARGETS = [75, 80, 86, 89, "sm_90a", 120]
LAYOUTS = [(True, False), (True, True), (False, False)]


def kernels():
    for sm, layout, aligned, type in itertools.product(TARGETS, LAYOUTS, (True, False), ("f32", "bf16")):
        target, accumulate = find_target(sm), not layout[0]
        families = ["plain", "hopper_plain"] if type == "f32" else ["plain", "mma", "hopper", "hopper_slim"]
        variant = tilings.Variant(
            type, type, "f32" if accumulate else type, *layout, *[aligned] * 3, accumulate
        )
        for tiling in tilings.candidates(families, variant, target):
            yield sm, tiling, variant


def stack_bytes(kernel):
    sm, tiling, variant = kernel
    ptx = vy.program_to_ptx_for_sm(
        programs.program(programs.source_of(tiling, variant)), programs.configuration(tiling, variant), sm
    )
    return assemble(ptx, sm).kernels["gemm"].stack_bytes


if __name__ == "__main__":
    every = list(kernels())
    with ProcessPoolExecutor() as pool:
        spilling = [(k, size) for k, size in zip(every, pool.map(stack_bytes, every), strict=True) if size]
    for (sm, tiling, variant), size in spilling:
        print(sm, *tiling[:6], *variant, f"{size} bytes of stack")
    print(f"{len(every)} kernels, {len(spilling)} with a stack")
    sys.exit(any(tiling.family != "hopper" or tiling.rows == 64 for (_, tiling, _), _ in spilling))
