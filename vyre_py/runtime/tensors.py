"""Buffers that are matrices: their checks at a launch, and the tensor maps that describe them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from vyre_py.errors import LaunchError
from vyre_py.ir.signature import Parameter, Signature
from vyre_py.ptx.entries import TENSOR_MAP_BYTES
from vyre_py.runtime import driver
from vyre_py.runtime.buffers import Buffer

ALIGNMENT = 16
"""Of a tensor, and of each of its rows."""
MAX_EXTENT = 2**30
_BOX_BYTES = 128
_KEPT_MAPS = 4096

Encoder = Callable[[int, int, int, int, int], bytes]
"""Makes a map from an address, the size of an element, the tensor's rows and columns, and the box's rows."""


def _shape(signature: Signature, tensor: Parameter, values: Sequence[bytes | Buffer]) -> list[int]:
    integers = {
        parameter.name: int.from_bytes(value, "little", signed=parameter.type.kind == "signed")
        for parameter, value in zip(signature.parameters, values, strict=True)
        if parameter.name in tensor.tensor and isinstance(value, bytes)
    }
    return [integers[extent] if isinstance(extent, str) else extent for extent in tensor.tensor]


def check_tensors(signature: Signature, values: Sequence[bytes | Buffer]) -> None:
    for parameter, buffer in zip(signature.parameters, values, strict=True):
        if not parameter.tensor or not isinstance(buffer, Buffer):
            continue
        rows, cols = _shape(signature, parameter, values)
        declared = f"tensor({', '.join(map(str, parameter.tensor))})"
        what = f"argument `{parameter.name}` of {signature.name} is a {declared}, here {rows} x {cols}"
        if not (1 <= rows <= MAX_EXTENT and 1 <= cols <= MAX_EXTENT):
            raise LaunchError(what, "give it from 1 to 2^30 rows and columns; skip the launch if it is empty")
        if buffer.count < rows * cols:
            fix = f"pass an array of at least {rows * cols} elements, or the shape that it has"
            raise LaunchError(f"{what}, and has only {buffer.count} elements", fix)
        if cols * parameter.type.size % ALIGNMENT:
            fix = f"pad its rows to a multiple of {ALIGNMENT // parameter.type.size} elements"
            raise LaunchError(f"{what}, so its rows are not aligned to {ALIGNMENT} bytes", fix)
        # A host array is staged at an aligned address, wherever it lies itself.
        if buffer.host is None and buffer.address % ALIGNMENT:
            message = f"{what}, and starts at {buffer.address:#x}, which is not aligned to {ALIGNMENT} bytes"
            raise LaunchError(message, "pass a fresh array rather than a slice of one")


def encode_maps(
    signature: Signature,
    values: Sequence[bytes | Buffer],
    staged: Mapping[tuple[int, int], int],
    encoder: Encoder,
) -> list[bytes]:
    maps = []
    for wanted in signature.tensor_maps:
        parameter, buffer = signature.parameters[wanted.buffer], values[wanted.buffer]
        assert isinstance(buffer, Buffer)
        address = buffer.address if buffer.host is None else staged[buffer.address, buffer.nbytes]
        rows, cols = _shape(signature, parameter, values)
        maps.append(encoder(address, parameter.type.size, rows, cols, wanted.rows))
    return maps


def shortcut_source(signature: Signature) -> tuple[list[str], list[str], list[str]]:
    """The same in the terms of a launch shortcut: its reads, the facts that it tests, and its maps."""
    positions = {parameter.name: k for k, parameter in enumerate(signature.parameters)}
    reads, facts = [], []
    for k, parameter in enumerate(signature.parameters):
        if not parameter.tensor:
            continue
        # A product of NumPy scalars would wrap.
        rows, cols = (f"int(a{positions[e]})" if isinstance(e, str) else e for e in parameter.tensor)
        reads += [f"rows{k} = {rows}", f"cols{k} = {cols}"]
        facts += [
            f"0 < rows{k} <= {MAX_EXTENT} and 0 < cols{k} <= {MAX_EXTENT} and rows{k} * cols{k} <= n{k}",
            f"not (p{k} | cols{k} * {parameter.type.size}) % {ALIGNMENT}",
        ]
    maps = []
    for wanted in signature.tensor_maps:
        k, size = wanted.buffer, signature.parameters[wanted.buffer].type.size
        maps.append(f"driver_map(gpu, p{k}, {size}, rows{k}, cols{k}, {wanted.rows})")
    return reads, facts, maps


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
            [api.cuuint32_t(_BOX_BYTES // item_size), api.cuuint32_t(box_rows)],
            [api.cuuint32_t(1), api.cuuint32_t(1)],
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(made.getPtr(), TENSOR_MAP_BYTES)


def simulator_map(address: int, item_size: int, rows: int, cols: int, box_rows: int) -> bytes:
    from vyre_py.simulator import encode_tensor_map

    box = _BOX_BYTES // item_size, box_rows
    return encode_tensor_map(address, item_size, (cols, rows), (cols * item_size,), box, swizzle=_BOX_BYTES)
