"""Plans and launches `c = a @ b + bias`, for matrices that are stored either way round."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import vyre_py as vy
from vyre_py.kernels.gemm import programs, tilings
from vyre_py.kernels.gemm.arrays import ALIGNMENT, DTYPES, Array, Ints, Matrices, kind
from vyre_py.kernels.gemm.padding import Launcher, padded
from vyre_py.kernels.gemm.tilings import BYTES, Machine, Tiling, Variant
from vyre_py.kernels.launching import ceil_div, round_up, scratch
from vyre_py.kernels.placement import place
from vyre_py.runtime import StridedView, device_of, empty_like, find_device

_MOST_PLANS = 4096
_MOST_TENSOR_EXTENT = 2**30
_MOST_UNPADDED_TERMS = 64
_MOST_UNPADDED_RESULTS = 2**14
"""Up to both, fetching element by element takes less time than one more launch."""


class Product(NamedTuple):
    m: int
    k: int
    n: int
    a_along_k: bool
    b_along_k: bool
    accumulate: bool
    segment_length: int
    tensor_cores: bool
    batches: int = 1

    @property
    def segments(self) -> int:
        return max(1, ceil_div(self.k, self.segment_length))

    @property
    def c_shape(self) -> Ints:
        """Of what the product's kernel writes: the result, or the scratch for all the segments."""
        return self.segments * self.batches, self.m, self.n


class Operands(NamedTuple):
    """A product whose arrays fit each other."""

    product: Product
    a: Array
    b: Array
    bias: Array | None
    c: Array | None
    """None for a new result."""
    shape: Ints
    """Of the result."""
    views: tuple[Matrices, Matrices, Matrices]
    """Of a, b and c."""


Plan = Callable[[Any, Any, Any, Any, object], Any]
"""Takes a, b, bias, c and the stream, and returns c."""
_plans: dict[object, Plan] = {}


def multiply(
    check: Callable[..., Operands],
    options: Any,
    a: Any,
    b: Any,
    bias: Any,
    c: Any,
    device: str,
    stream: object,
) -> Any:
    """Runs the product that `check` makes of the arguments, or that it made of others like them."""
    key = None
    try:
        home = device_of((a, b, c)) if device == "auto" else device
        key = check, options, home, kind(a), kind(b), bias is None or kind(bias), c is None or kind(c)
        plan = _plans.get(key)
    except (AttributeError, TypeError):
        key = plan = None
    if plan:
        try:
            return plan(a, b, bias, c, stream)
        except vy.LaunchError:
            pass  # Before c is written. An array is not aligned, which the key does not show.
    operands, device = check(a, b, bias, c, stream, *options), place(device, (a, b, c))
    plan = _plan(operands, device)
    made = plan(a, b, bias, c, stream)
    is_usual = not any(array.address % ALIGNMENT for array in (operands.a, operands.b, operands.c) if array)
    if key and is_usual and home == device and 0 not in operands.product.c_shape:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    return made


def forget_plans() -> None:
    _plans.clear()
    planned.cache_clear()


def _plan(operands: Operands, device: str) -> Plan:
    """It holds none of the arrays."""
    product, a, b, bias, c, shape, views = operands
    dtype = DTYPES[a.type]
    if 0 in shape:
        return lambda a, b, bias, c, stream: empty_like(a, shape, dtype, device) if c is None else c
    is_split, out_type = product.segments > 1, (c or a).type
    c_is_aligned = views[2].is_aligned(c.address if c else 0)
    is_torch = all(array.library == "torch" for array in (a, b, c or a))
    pads = _is_worth_padding(product, tilings.machine(device))
    a_view, b_view = (
        None if view.is_aligned(x.address) else view for view, x in zip(views, (a, b), strict=False)
    )
    variant = Variant(
        a.type,
        (bias or a).type,
        "f32" if is_split else out_type,
        product.a_along_k,
        product.b_along_k,
        pads or not a_view,
        pads or not b_view,
        Matrices.packed(product.c_shape, BYTES["f32"]).is_aligned(0) if is_split else c_is_aligned,
        product.accumulate and not is_split,
        product.batches > 1,
    )
    launch = planned(product, variant, device)
    if pads and (a_view or b_view):
        launch = padded(launch, a_view, b_view, a.type, device, is_torch)
    if is_split:
        launch = _split(product, launch, out_type, c_is_aligned, device, is_torch)
    (a_shape, a_strides, _), (b_shape, b_strides, _), (c_shape, c_strides, _) = views
    bias_shape, bias_strides = (product.n if bias else 0,), ((bias or a).itemsize,)

    def run(a: Any, b: Any, bias: Any, c: Any, stream: object) -> Any:
        if c is None:
            c = empty_like(a, shape, dtype, device)
        launch(
            bias is not None,
            StridedView(a, a_shape, a_strides),
            StridedView(b, b_shape, b_strides),
            # With no bias, any array of its type can stand in, and the launch keeps its fast path.
            StridedView(a if bias is None else bias, bias_shape, bias_strides),
            StridedView(c, c_shape, c_strides),
            stream,
        )
        return c

    return run


def _is_worth_padding(product: Product, machine: Machine) -> bool:
    """Whether factors that are not aligned should be copied first."""
    is_small = product.k <= _MOST_UNPADDED_TERMS and math.prod(product.c_shape) <= _MOST_UNPADDED_RESULTS
    return product.tensor_cores and product.k > 0 and not is_small and not machine.is_cpu


def _split(
    product: Product, launch: Launcher, out_type: str, is_aligned: bool, device: str, is_torch: bool
) -> Launcher:
    """Writes the segments' results to scratch memory that lives in the stream's order, and adds them."""
    combine = programs.elementwise_kernel("combine", "f32", out_type, device, product.accumulate, is_aligned)
    elements = product.batches * product.m * round_up(product.n, programs.LANES)
    grid, found = ceil_div(elements, programs.ELEMENTS_PER_WORKGROUP), find_device(device)
    shape, strides, _ = Matrices.packed(product.c_shape, BYTES["f32"])

    def run(has_bias: bool, a: Any, b: Any, bias: Any, c: Any, stream: object) -> None:
        memory, stream = scratch(shape, found, (a, b, c), stream, is_torch)
        with memory as parts:
            launch(has_bias, a, b, bias, StridedView(parts, shape, strides), stream)
            combine(parts, c, grid=grid, stream=stream)

    return run


@lru_cache(maxsize=_MOST_PLANS)
def planned(product: Product, variant: Variant, device: str) -> Launcher:
    machine = tilings.machine(device)
    tiling = choose_tiling(product, variant, machine)
    return launcher(product, tiling, programs.product_kernel(tiling, variant, device), machine)


def choose_tiling(product: Product, variant: Variant, machine: Machine) -> Tiling:
    shape = (product.m, min(product.k, product.segment_length), product.n, product.segments * product.batches)
    found = tilings.candidates(_families(product, variant, machine), variant, machine.target)
    if machine.is_cpu and product.tensor_cores:
        return min(found, key=lambda tiling: tiling.cpu_cost(*shape))
    return min(found, key=lambda tiling: tiling.cost(*shape, machine.multiprocessors))


def _families(product: Product, variant: Variant, machine: Machine) -> list[str]:
    target = machine.target
    is_aligned = variant.a_is_aligned and variant.b_is_aligned
    fits = product.k > 0 and max(product.k, *product.c_shape) <= _MOST_TENSOR_EXTENT
    has_tensors = target.has_hopper_instructions and is_aligned and fits
    if not product.tensor_cores:
        has_tensors &= variant.c_is_aligned
        # A CPU cannot run threads that wait on phase barriers as the lanes of one instruction.
        return ["hopper_plain" if has_tensors and variant.type == "f32" and not machine.is_cpu else "plain"]
    if not target.has_tensor_cores:
        message = f"tensor_cores=True needs sm_80 or later, and this device is {target.name}"
        raise vy.DeviceError(message, "leave it out, to use the plain tier")
    return ["hopper", "mma" if machine.is_cpu else "hopper_slim"] if has_tensors else ["mma"]


def launcher(product: Product, tiling: Tiling, kernel: vy.Kernel, machine: Machine) -> Launcher:
    segment_length = product.segment_length
    tiles = ceil_div(product.m, tiling.rows) * ceil_div(product.n, tiling.cols) * product.batches
    grid: int | tuple[int, int] = (tiles, product.segments) if product.segments > 1 else tiles
    if tiling.family == "hopper":
        # The fewest workgroups that need no more waves. Tiles that run together then share more inputs.
        jobs = tiles * product.segments
        grid = ceil_div(jobs, ceil_div(jobs, machine.multiprocessors * tiling.resident))

    def launch(has_bias: bool, a: Any, b: Any, bias: Any, c: Any, stream: object) -> None:
        kernel(segment_length, has_bias, a, b, bias, c, grid=grid, stream=stream)

    return launch
