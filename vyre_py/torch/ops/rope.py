"""Rotary position embeddings: the frequencies, the tables of cosines and sines, and the rotation."""

from __future__ import annotations

import decimal
import math
import operator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from vyre_py import Kernel, LaunchError
from vyre_py.kernels.launching import ceil_div
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops import launching
from vyre_py.torch.ops.launching import (
    FLOATS,
    by_rows,
    by_samples,
    check_floats,
    compiled,
    lanes_for,
    no_derivatives,
    no_jvp,
    refuse,
)

_THREADS = 128
_POSITIONS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, *FLOATS


def rope_frequencies(head_size: int, base: float) -> Tensor:
    """`base ** (-2i / head_size)` for each pair i of a head, in f32 on the CPU, alike on every machine."""
    if not isinstance(head_size, int) or head_size <= 0 or head_size % 2 or not 0 < base < math.inf:
        message = f"rope_frequencies was given head_size={head_size!r} and base={base!r}"
        raise LaunchError(message, "give a positive even head size, and a positive base")
    # Both calls make `torch.compile` fix a number that it holds as a symbol.
    powers = _powers(operator.index(head_size), *float(base).as_integer_ratio())
    return torch.tensor(powers, dtype=torch.float32, device="cpu")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _powers(head_size: int, numerator: int, denominator: int) -> tuple[float, ...]:
    # In decimal, since the last bit of `pow` depends on the machine's C library.
    exact = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])
    step = exact.divide(exact.ln(exact.divide(numerator, denominator)), head_size)
    return tuple(float(exact.exp(exact.multiply(step, -i))) for i in range(0, head_size, 2))


def rope_tables(
    positions: Tensor, inv_freq: Tensor, scale: float = 1.0, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """`scale` times the cosine, and the sine, of the f32 product of each position and frequency.

    Each is `[*positions.shape, 2 * len(inv_freq)]`, and the second half of a row repeats the first.
    """
    check_floats("rope_tables", inv_freq)
    if not isinstance(positions, Tensor) or positions.dtype not in _POSITIONS:
        kind = positions.dtype if isinstance(positions, Tensor) else type(positions).__name__
        raise LaunchError(f"rope_tables was given positions of {kind}", "pass a tensor of integers or floats")
    if inv_freq.ndim != 1:
        message = f"rope_tables was given inv_freq of shape {tuple(inv_freq.shape)}"
        raise LaunchError(message, "give it one axis, with a frequency for each pair of a head")
    if dtype not in FLOATS:
        raise LaunchError(f"rope_tables cannot give {dtype}", "ask for float32, bfloat16, float16 or float64")
    tables: tuple[Tensor, Tensor] = _tables(positions, inv_freq, float(scale), dtype)
    return tables


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q and k, which are `[batch, heads, length, size]`.

    `cos` and `sin` are `[batch or 1, length, size]`. The results have the type and the layout of q and k.
    """
    for tensor in (q, k, cos, sin):
        check_floats("rope", tensor)
    a, b, c = q.shape, k.shape, cos.shape
    if not (
        len(a) == len(b) == 4
        and len(c) == 3
        and a[0] == b[0]
        and (c[0] == 1 or c[0] == a[0])
        and a[2] == b[2] == c[1]
        and a[3] == b[3] == c[2]
        and a[3] % 2 == 0
        and c == sin.shape
    ):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (q, k, cos, sin))
        fix = (
            "give q and k as (batch, heads, length, even size), and the tables as (batch or 1, length, size)"
        )
        raise LaunchError(f"rope was given the shapes {shapes}", fix)
    if q.dtype is not k.dtype or cos.dtype is not sin.dtype:
        types = ", ".join(str(tensor.dtype) for tensor in (q, k, cos, sin))
        raise LaunchError(f"rope was given {types}", "give q and k one type, and cos and sin one type")
    turned: tuple[Tensor, Tensor] = _rope(q, k, cos, sin, False)
    return turned


def _fake_tables(
    positions: Tensor, inv_freq: Tensor, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    cos = positions.new_empty((*positions.shape, 2 * inv_freq.shape[0]), dtype=dtype)
    return cos, torch.empty_like(cos)


def _compute_tables(
    positions: Tensor, inv_freq: Tensor, scale: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    cos, sin = _fake_tables(positions, inv_freq, scale, dtype)
    if size := cos.numel():
        device = launching.home(cos)
        kernel = compiled(
            "rope_tables", "rope_tables", device, False, T=dtype, Position=positions.dtype, THREADS=_THREADS
        )
        grid = ceil_div(size, 2 * _THREADS)
        kernel(scale, positions.contiguous(), inv_freq.float().contiguous(), cos, sin, grid=grid)
    return cos, sin


@cache
def _plan(
    device: str, dtype: torch.dtype, table: torch.dtype, size: int, transposed: bool
) -> tuple[Kernel, int]:
    """The kernel, and the threads of a head."""
    lanes = lanes_for(device, dtype, size // 2)
    kind = {"T": dtype, "Table": table, "SIZE": size, "TRANSPOSED": transposed}
    return compiled("rope", "rope", device, True, LANES=lanes, THREADS=_THREADS, **kind), size // 2 // lanes


def _fake_rope(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k)


def _compute_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    new_q, new_k = torch.empty_like(q), torch.empty_like(k)
    batch, heads, length, size = q.shape
    if size:
        kernel, team = _plan(launching.home(q), q.dtype, cos.dtype, size, transposed)
        grid = batch * length * -(-(heads + k.shape[1]) * team // _THREADS)
        kernel(q, k, cos, sin, new_q, new_k, grid=grid)
    return new_q, new_k


class Rope(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, compute: Compute, q: Tensor, k: Tensor, cos: Any, sin: Any, transposed: bool
    ) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.transposed = transposed
        return compute(q, k, cos, sin, transposed)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[3:5]):
            refuse("rope", "gradients of cos and sin")
        return None, *_rope(dq, dk, *ctx.saved_tensors, not ctx.transposed), None, None, None

    jvp = no_jvp("rope")


_tables: Compute = define(
    "rope_tables",
    _compute_tables,
    _fake_tables,
    no_derivatives("rope_tables", "derivatives"),
    by_rows("rope_tables"),
)
_rope: Compute = define("rope", _compute_rope, _fake_rope, Rope, by_samples("rope"))
