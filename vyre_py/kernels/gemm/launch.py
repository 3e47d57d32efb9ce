"""Plans and launches `c = a @ b + bias`, for matrices that are stored either way round."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import vyre_py as vy
from vyre_py.errors import DeviceError
from vyre_py.gate.targets import Target
from vyre_py.ir.intrinsics import MAX_TENSOR_EXTENT
from vyre_py.ir.numbers import ceil_div, round_up
from vyre_py.kernels.gemm import arrays, programs, tilings
from vyre_py.kernels.gemm.arrays import Array
from vyre_py.kernels.gemm.programs import ALIGNMENT
from vyre_py.kernels.gemm.tilings import BYTES, Machine, Tiling, Variant

_PART_ROWS = 64
"""The rows of a segment's results are padded to a multiple of this; see `segment_row` in common.vyre."""


class Product(NamedTuple):
    m: int
    k: int
    n: int
    a_along_k: bool
    b_along_k: bool
    accumulate: bool
    segment_length: int
    tensor_cores: bool

    @property
    def segments(self) -> int:
        return max(1, ceil_div(self.k, self.segment_length))

    @property
    def a_shape(self) -> tuple[int, int]:
        return (self.m, self.k) if self.a_along_k else (self.k, self.m)

    @property
    def b_shape(self) -> tuple[int, int]:
        return (self.n, self.k) if self.b_along_k else (self.k, self.n)

    @property
    def part_rows(self) -> int:
        return round_up(self.m, _PART_ROWS)

    @property
    def c_shape(self) -> tuple[int, int]:
        """Of what the product's kernel writes: the result, or the scratch for all the segments."""
        return (self.m if self.segments == 1 else self.segments * self.part_rows, self.n)


Launcher = Callable[[bool, Any, Any, Any, Any, object], None]
"""Takes `has_bias`, a, b, bias, c and the stream."""


def multiply(
    product: Product, a: Array, b: Array, bias: Array | None, c: Array, device: str, stream: object
) -> None:
    if 0 in (product.m, product.n):
        return
    is_split = product.segments > 1
    variant = Variant(
        a.type,
        (bias or a).type,
        "f32" if is_split else c.type,
        product.a_along_k,
        product.b_along_k,
        _is_aligned(a.address, product.a_shape, a.type),
        _is_aligned(b.address, product.b_shape, b.type),
        _is_aligned(0, product.c_shape, "f32")
        if is_split
        else _is_aligned(c.address, product.c_shape, c.type),
        product.accumulate and not is_split,
    )
    launch = planned(product, variant, device)
    # With no bias, any buffer of its type can stand in.
    inputs = (bias is not None, a.value, b.value, (bias or a).value)
    if not is_split:
        launch(*inputs, c.value, stream)
        return
    combine = programs.elementwise_kernel("combine", "f32", c.type, product.accumulate, device)
    with arrays.scratch((a, b, c), product.c_shape, device, stream) as (parts, queue):
        launch(*inputs, parts, queue)
        grid = ceil_div(product.m * product.n, programs.ELEMENTS_PER_WORKGROUP)
        combine(product.part_rows * product.n, parts, c.value, grid=grid, stream=queue)


def _is_aligned(address: int, shape: tuple[int, int], type: str) -> bool:
    return (address | shape[1] * BYTES[type]) % ALIGNMENT == 0


@lru_cache(maxsize=4096)
def planned(product: Product, variant: Variant, device: str) -> Launcher:
    machine = tilings.machine(device)
    tiling = choose_tiling(product, variant, machine)
    return launcher(product, tiling, programs.product_kernel(tiling, variant, device), machine)


def choose_tiling(product: Product, variant: Variant, machine: Machine) -> Tiling:
    shape = (product.m, min(product.k, product.segment_length), product.n, product.segments)
    found = tilings.candidates(_families(product, variant, machine.target), variant, machine.target)
    return min(found, key=lambda tiling: tiling.cost(*shape, machine.multiprocessors))


def _families(product: Product, variant: Variant, target: Target) -> list[str]:
    is_aligned = variant.a_is_aligned and variant.b_is_aligned and variant.c_is_aligned
    fits = product.k > 0 and max(product.k, *product.c_shape) <= MAX_TENSOR_EXTENT
    has_tensors = target.has_hopper_instructions and is_aligned and fits
    if not product.tensor_cores:
        return ["hopper_plain" if has_tensors and variant.type == "f32" else "plain"]
    if not target.has_tensor_cores:
        message = f"tensor_cores=True needs sm_80 or later, and this device is {target.name}"
        raise DeviceError(message, "leave it out, to use the plain tier")
    return ["hopper", "hopper_slim"] if has_tensors else ["mma"]


def launcher(product: Product, tiling: Tiling, kernel: vy.Kernel, machine: Machine) -> Launcher:
    sizes = (product.m, product.k, product.n, product.segment_length)
    tiles = ceil_div(product.m, tiling.rows) * ceil_div(product.n, tiling.cols)
    grid: tuple[int, ...] = (tiles, product.segments)
    extents: tuple[int, ...] = ()
    if tiling.family == "hopper":
        jobs = tiles * product.segments
        grid = (min(jobs, machine.multiprocessors * tiling.resident),)
        extents = (jobs, *product.a_shape, *product.b_shape, product.c_shape[0])
    elif tiling.uses_copy_engine:
        extents = (*product.a_shape, *product.b_shape)

    def launch(has_bias: bool, a: Any, b: Any, bias: Any, c: Any, stream: object) -> None:
        kernel(*sizes, has_bias, a, b, bias, c, *extents, grid=grid, stream=stream)

    return launch
