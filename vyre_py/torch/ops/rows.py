"""Launches the kernels that are built on rows.vyre. No choice made here changes a bit of their results."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import vyre_py as vy
from vyre_py.kernels.launching import ceil_div
from vyre_py.torch.ops.launching import compiled, home, lanes_for

_LEAST_SHIFT = 3


class Tiling(NamedTuple):
    threads: int
    loads: int
    """The vectors that a thread holds."""
    resident: int = 1
    splits: bool = False


ON_CPU = Tiling(32, 2)


def launch(name: str, x: Tensor, out: torch.dtype, option: str, *arguments: Any) -> None:
    """Runs the kernel of `name`.vyre on the rows of `x`, which is packed and not empty.

    `out` is the type of its result, and `option` may name a constant to turn on.
    """
    width = x.shape[-1]
    rows = x.numel() // width
    kernel, shift, rows_at_once = _plan(name, home(x), x.dtype, out, option, width)
    kernel(rows, width, shift, x, *arguments, grid=-(-rows // rows_at_once))


def _tiling(name: str, vectors: int) -> Tiling:
    """The longer the rows, the fewer at once, so that what a pass reads again is still in L2."""
    if vectors <= 16:
        return Tiling(256, 2, 6, splits=True)
    if vectors <= 2048:
        return Tiling(256, 4, 4, splits=vectors <= 1024)
    loads = 4 if name == "softmax_gradient" else 8  # It holds two arrays.
    return Tiling(512, loads, 2) if vectors <= 1024 * loads else Tiling(1024, loads)


@lru_cache(maxsize=1024)
def _plan(
    name: str, device: str, dtype: torch.dtype, out: torch.dtype, option: str, width: int
) -> tuple[vy.Kernel, int, int]:
    lanes = min(lanes_for(device, dtype), lanes_for(device, out))
    tiling = ON_CPU if device.startswith("cpu") else _tiling(name, width // lanes)
    constants = {field.upper(): value for field, value in tiling._asdict().items()}
    constants |= {option: True} if option else {}
    kernel = compiled(
        name, name, device, False, bounds="unchecked", T=dtype, Out=out, LANES=lanes, **constants
    )
    if not tiling.splits:
        return kernel, 0, 1
    shift = max(_LEAST_SHIFT, (ceil_div(width // lanes, tiling.loads) - 1).bit_length())
    return kernel, shift, tiling.threads >> shift
