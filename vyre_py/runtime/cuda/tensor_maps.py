"""Tensor maps, which describe a matrix to the copy engine (TMA)."""

from __future__ import annotations

import ctypes
from functools import lru_cache

from vyre_py.ir.intrinsics import PANEL_BYTES
from vyre_py.ptx.entries import TENSOR_MAP_BYTES
from vyre_py.runtime.cuda import driver

_KEPT_MAPS = 4096


@lru_cache(maxsize=_KEPT_MAPS)
def driver_map(gpu: driver.Gpu, address: int, item_size: int, rows: int, cols: int, box_rows: int) -> bytes:
    """A map owns nothing and is passed by value, so one may outlive its array, or be dropped while in use."""
    api = driver.api()
    with gpu.current():
        made = driver.call(
            "cuTensorMapEncodeTiled",
            # Copies move bits, so the size of the type is all that counts.
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_size}"),
            2,
            address,
            [api.cuuint64_t(cols), api.cuuint64_t(rows)],
            [api.cuuint64_t(cols * item_size)],
            [api.cuuint32_t(PANEL_BYTES // item_size), api.cuuint32_t(box_rows)],
            [api.cuuint32_t(1), api.cuuint32_t(1)],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(made.getPtr(), TENSOR_MAP_BYTES)


def simulator_map(address: int, item_size: int, rows: int, cols: int, box_rows: int) -> bytes:
    from vyre_py.simulator import encode_tensor_map

    box = PANEL_BYTES // item_size, box_rows
    return encode_tensor_map(address, item_size, (cols, rows), (cols * item_size,), box, swizzle=PANEL_BYTES)
