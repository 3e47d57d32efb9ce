"""Tensor maps, which describe an array to the copy engine (TMA)."""

from __future__ import annotations

import ctypes
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from vyre_py.ir.intrinsics import PANEL_BYTES
from vyre_py.ptx.entries import TENSOR_MAP_BYTES
from vyre_py.runtime.cuda import driver

if TYPE_CHECKING:
    from vyre_py.simulator.machine.tensor_map import TensorMap

_KEPT_MAPS = 4096
_Axes = tuple[int, ...]


class MapLayout(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`. Axes go from the innermost out."""

    address: int
    element: str
    """As NumPy names it."""
    item_size: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, for all axes but the first."""
    box: tuple[int, ...]
    swizzle: int
    fills_nan: bool = False

    def _simulated(self) -> TensorMap:
        from vyre_py.simulator.machine.tensor_map import TensorMap

        type = self.element.replace("uint", "u").replace("int", "s").replace("float", "f")
        axes = self.extents, (self.item_size, *self.strides), self.box, (1,) * len(self.box)
        return TensorMap(self.address, self.item_size, self.swizzle, *axes, type, self.fills_nan)

    def problem(self) -> str | None:
        """The rule that this breaks. The driver would only say that a value is invalid."""
        return self._simulated().problem()

    def for_simulator(self) -> bytes:
        return self._simulated().encode()

    def for_driver(self, gpu: driver.Gpu) -> bytes:
        api = driver.api()
        swizzle = f"{self.swizzle}B" if self.swizzle else "NONE"
        fill = "NAN_REQUEST_ZERO_FMA" if self.fills_nan else "NONE"
        with gpu.current():
            made = driver.call(
                "cuTensorMapEncodeTiled",
                getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{self.element.upper()}"),
                len(self.extents),
                self.address,
                list(map(api.cuuint64_t, self.extents)),
                list(map(api.cuuint64_t, self.strides or (0,))),  # The driver refuses a null pointer.
                list(map(api.cuuint32_t, self.box)),
                [api.cuuint32_t(1)] * len(self.box),
                api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
                api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                getattr(api.CUtensorMapFloatOOBfill, f"CU_TENSOR_MAP_FLOAT_OOB_FILL_{fill}"),
            )
        return ctypes.string_at(made.getPtr(), TENSOR_MAP_BYTES)


def _of_tensor(address: int, shape: _Axes, strides: _Axes, box_rows: int, holds_sums: bool) -> MapLayout:
    """For vyre's own tensors. Copies move bits, so only `tile_add` needs more of the type than its size."""
    size = strides[-1]
    # An axis of one element may have any stride.
    outer = [stride * (extent > 1) for extent, stride in zip(shape[:-1], strides, strict=False)]
    box = (PANEL_BYTES // size, box_rows, *[1] * (len(shape) - 2))
    element = "float32" if holds_sums else f"uint{8 * size}"
    return MapLayout(address, element, size, shape[::-1], tuple(outer[::-1]), box, PANEL_BYTES)


@lru_cache(maxsize=_KEPT_MAPS)
def driver_map(
    gpu: driver.Gpu, address: int, shape: _Axes, strides: _Axes, box_rows: int, holds_sums: bool
) -> bytes:
    """A map owns nothing and is passed by value, so one may outlive its array, or be dropped while in use."""
    return _of_tensor(address, shape, strides, box_rows, holds_sums).for_driver(gpu)


def simulator_map(address: int, shape: _Axes, strides: _Axes, box_rows: int, holds_sums: bool) -> bytes:
    return _of_tensor(address, shape, strides, box_rows, holds_sums).for_simulator()
