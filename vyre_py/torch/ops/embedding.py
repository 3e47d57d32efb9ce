"""An embedding, whose weight's gradient is summed in the order of the positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.kernels.launching import ceil_div
from vyre_py.torch.operators import Compute, Derivatives, define
from vyre_py.torch.ops import launching
from vyre_py.torch.ops.launching import (
    by_rows,
    by_samples,
    check_floats,
    compiled,
    lanes_for,
    no_derivatives,
    no_jvp,
    packed,
    refuse,
)

_THREADS, _PIECES, _FREQUENT, _COLUMNS = 256, 4, 128, 32
_NO_PADDING = -1


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`torch.nn.functional.embedding`, without `max_norm`, `scale_grad_by_freq` and `sparse`."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        refuse(
            "embedding", "sparse" if sparse else "scale_grad_by_freq" if scale_grad_by_freq else "max_norm"
        )
    check_floats("embedding", weight)
    if not isinstance(input, Tensor) or input.dtype not in (torch.int64, torch.int32):
        kind = input.dtype if isinstance(input, Tensor) else type(input).__name__
        raise LaunchError(f"embedding was given indices of {kind}", "pass a tensor of int64 or int32")
    if weight.ndim != 2:
        message = f"embedding was given a weight of shape {tuple(weight.shape)}"
        raise LaunchError(message, "give it the shape (num_embeddings, embedding_dim)")
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise LaunchError(
            f"padding_idx={padding_idx} is not among {rows} rows", "give the index of a row, or None"
        )
    return _embedding(input, weight, _NO_PADDING if padding_idx is None else int(padding_idx) % rows)


def _gather(tokens: Tensor, weight: Tensor, padding: int) -> Tensor:
    return torch.embedding(weight, tokens)


def _fake_gradient(dy: Tensor, tokens: Tensor, rows: int, padding: int) -> Tensor:
    return dy.new_empty((rows, dy.shape[-1]))


def _compute_gradient(dy: Tensor, tokens: Tensor, rows: int, padding: int) -> Tensor:
    dw = _fake_gradient(dy, tokens, rows, padding)
    if not dy.numel():
        return dw.zero_()
    device, width, dy = launching.home(dy), dy.shape[-1], packed(dy)
    tokens = tokens.reshape(-1).long().contiguous()
    keys = tokens.int() if rows < torch.iinfo(torch.int32).max else tokens  # Half the bits, half the sorting.
    keys, positions = keys.sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(rows + 1, dtype=keys.dtype, device=keys.device))
    lanes = lanes_for(device, dy.dtype, width)
    sizes = {"WIDTH": width, "LANES": lanes, "THREADS": _THREADS, "FREQUENT": _FREQUENT, "COLUMNS": _COLUMNS}
    rare, frequent = (
        compiled("embedding", name, device, False, T=dy.dtype, PIECES=_PIECES, **sizes)
        for name in ("rare_rows", "frequent_rows")
    )
    rare(padding, starts, positions, dy, dw, grid=ceil_div(dw.numel(), lanes * _PIECES * _THREADS))
    if len(tokens) > _FREQUENT:
        grid = ceil_div(len(tokens), _FREQUENT) * ceil_div(width, _COLUMNS)
        frequent(padding, starts, positions, tokens, dy, dw, grid=grid)
    return dw


class Embedding(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, tokens: Tensor, weight: Tensor, padding: int) -> Any:
        ctx.save_for_backward(tokens)
        ctx.numbers = weight.shape[0], padding
        return compute(tokens, weight, padding)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _gradient(dy, *ctx.saved_tensors, *ctx.numbers), None

    jvp = no_jvp("embedding")


_embedding: Compute = define("embedding", _gather, _gather, Embedding, by_rows("embedding"))
_gradient: Compute = define(
    "embedding_gradient",
    _compute_gradient,
    _fake_gradient,
    no_derivatives("embedding"),
    by_samples("embedding_gradient"),
)
