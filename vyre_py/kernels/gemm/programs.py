"""Compiles each kernel from its `.vyre` file beside this one, on first need."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import vyre_py as vy
from vyre_py.kernels.gemm.arrays import ALIGNMENT
from vyre_py.kernels.gemm.tilings import BYTES, PANEL_BYTES, Tiling, Variant
from vyre_py.kernels.launching import NO_STEP_LIMIT

LANES = 4
"""The elements of a thread in the element-wise kernels."""
ELEMENTS_PER_WORKGROUP = 256 * LANES


@cache
def program(family: str) -> vy.Program:
    return vy.load(Path(__file__).with_name(f"{family}.vyre"))


def compiled(family: str, constants: Mapping[str, Any], device: str) -> vy.Module:
    config = vy.DispatchConfig(constants=constants)
    return vy.compile(program(family), config, device, step_limit=NO_STEP_LIMIT, variants=False)


def configuration(tiling: Tiling, variant: Variant) -> vy.DispatchConfig:
    vector = ALIGNMENT // BYTES[variant.type]

    def vector_for(is_aligned: bool, along_k: bool, span: int) -> int:
        return vector if is_aligned and (tiling.depth if along_k else span) % vector == 0 else 1

    constants = {
        "T": variant.type,
        "BIAS": variant.bias_type,
        "OUT": variant.out_type,
        "BYTES": BYTES[variant.type],
        "OUT_BYTES": BYTES[variant.out_type],
        "A_ALONG_K": variant.a_along_k,
        "B_ALONG_K": variant.b_along_k,
        "A_VECTOR": vector_for(variant.a_is_aligned, variant.a_along_k, tiling.rows),
        "B_VECTOR": vector_for(variant.b_is_aligned, variant.b_along_k, tiling.cols),
        "C_IS_ALIGNED": variant.c_is_aligned,
        "ACCUMULATE": variant.accumulate,
        "BATCHED": variant.is_batched,
        "ROWS": tiling.rows,
        "COLS": tiling.cols,
        "DEPTH": tiling.depth,
        "THREADS": tiling.threads,
        "STAGES": tiling.stages,
        "RESIDENT": tiling.resident,
        "BAND": tiling.band,
        "AHEAD_OF_LAUNCH": tiling.ahead,
    }
    if tiling.own:
        constants |= {"OWN_ROWS": tiling.own[0], "OWN_COLS": tiling.own[1]}
    if tiling.family == "hopper":
        panels = tiling.cols * BYTES[variant.out_type] // PANEL_BYTES
        # Adding to unaligned rows takes the registers of one panel.
        held = tiling.held - (variant.accumulate and not variant.c_is_aligned)
        constants |= {"BUFFERS": tiling.buffers, "HELD": max(min(held, panels), 0)}
    return vy.DispatchConfig(constants=constants)


def source_of(tiling: Tiling, variant: Variant) -> str:
    """The name of its `.vyre` file."""
    return "hopper_unaligned" if tiling.family == "hopper" and not variant.c_is_aligned else tiling.family


@cache
def product_kernel(tiling: Tiling, variant: Variant, device: str) -> vy.Kernel:
    return compiled(source_of(tiling, variant), configuration(tiling, variant).constants, device)["gemm"]


@cache
def elementwise_kernel(
    name: str, source: str, target: str, device: str, accumulate: bool = False, is_aligned: bool = False
) -> vy.Kernel:
    constants = {"FROM": source, "TO": target, "ACCUMULATE": accumulate, "VECTOR": LANES if is_aligned else 1}
    return compiled("elementwise", constants, device)[name]


@cache
def padding_kernel(factors: int, type: str, device: str) -> vy.Kernel:
    return compiled("pad", {"T": type}, device)["pad_one" if factors == 1 else "pad_two"]
