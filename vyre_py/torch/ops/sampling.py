"""`sample`: a row's token is a function of its logits, seed, position and settings, and of nothing else."""

from __future__ import annotations

from functools import cache
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

import vyre_py as vy
from vyre_py.torch.operators import define
from vyre_py.torch.ops.launching import (
    by_rows,
    check_floats,
    compiled,
    home,
    lanes_for,
    no_derivatives,
    packed,
)

_VOCABULARY_LIMIT = 1 << 24
"""So many weights of 2^40 would overflow their sum."""
_ANY_WORD, _COUNTS = (-(1 << 63), 1 << 64), (0, 1 << 63)
_F32_MAX = torch.finfo(torch.float32).max
_INTEGERS: Any = int, torch.SymInt, Integral
_REALS: Any = float, int, torch.SymFloat, torch.SymInt, Real


def sample(
    logits: Tensor,
    seed: int | Tensor,
    position: int | Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor = 1.0,
) -> Tensor:
    """Draws an int64 token from each row of `logits[..., vocabulary]`, the same one on every device.

    Each other argument is a number, or a tensor with an element for each row. Rows that share a seed and a
    position share their random numbers. A row with a NaN, or with nothing but -inf, gives -1.
    """
    check_floats("sample", logits)
    if not (logits.ndim and 0 < logits.shape[-1] < _VOCABULARY_LIMIT):
        fix = "give them a last axis of at least 1 and fewer than 2^24 tokens"
        raise vy.LaunchError(f"sample was given logits of shape {tuple(logits.shape)}", fix)
    seeds, seed = _integer("seed", seed, _ANY_WORD, logits)
    positions, position = _integer("position", position, _ANY_WORD, logits)
    temperatures, temperature = _real("temperature", temperature, _F32_MAX, logits)
    top_ks, top_k = (None, 0) if top_k is None else _integer("top_k", top_k, _COUNTS, logits)
    top_ps, top_p = _real("top_p", top_p, 1.0, logits)
    if logits.requires_grad or logits.dtype is torch.float64:
        logits = logits.detach().to(torch.float32 if logits.dtype is torch.float64 else logits.dtype)
    return _sample(
        logits, seeds, positions, temperatures, top_ks, top_ps, seed, position, temperature, top_k, top_p
    )


torch.fx.wrap("sample")


def _integer(name: str, value: Any, bounds: tuple[int, int], logits: Tensor) -> tuple[Tensor | None, Any]:
    """The setting as a tensor or as a number, which is taken modulo 2^64."""
    if isinstance(value, _INTEGERS) and bounds[0] <= value < bounds[1]:
        value = value if isinstance(value, (int, torch.SymInt)) else int(value)
        return None, value if value < 1 << 63 else value - (1 << 64)
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex():
        kind = "a 64-bit integer" if bounds[0] else "an integer from 0 up"
        raise vy.LaunchError(f"sample was given {name}={value!r}", f"pass {kind}, or a tensor of them")
    return _for_each_row(name, value, torch.int64, logits), 0


def _real(name: str, value: Any, most: float, logits: Tensor) -> tuple[Tensor | None, Any]:
    if isinstance(value, _REALS) and 0 <= value <= most:
        return None, float(value)
    if not isinstance(value, Tensor) or value.is_complex():
        fix = f"pass a number from 0 to {most:.2g}, or a tensor of them"
        raise vy.LaunchError(f"sample was given {name}={value!r}", fix)
    return _for_each_row(name, value.detach(), torch.float32, logits), 0.0


def _for_each_row(name: str, values: Tensor, dtype: torch.dtype, logits: Tensor) -> Tensor:
    rows, shape = logits.shape[:-1], values.shape
    if values.device != logits.device:
        message = f"sample was given logits on {logits.device} and `{name}` on {values.device}"
        raise vy.LaunchError(message, "move them to one device, or pass a Python number")
    if shape != rows:
        pairs = zip(shape[::-1], rows[::-1], strict=False)
        if len(shape) > len(rows) or any(own != 1 and own != wanted for own, wanted in pairs):
            message = f"sample was given `{name}` of shape {tuple(shape)} for rows of shape {tuple(rows)}"
            raise vy.LaunchError(message, "give it an element for each row")
        values = values.expand(rows)
    return values if values.dtype is dtype else values.to(dtype)


@cache
def _kernel(device: str, dtype: torch.dtype) -> vy.Kernel:
    lanes = lanes_for(device, dtype)
    threads, loads = (32, 2) if lanes == 1 else (1024, 16 // lanes)
    return compiled("sampling", "sample", device, False, T=dtype, THREADS=threads, LANES=lanes, LOADS=loads)


def _fake_sample(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


def _compute_sample(logits: Tensor, *settings: Any) -> Tensor:
    tokens = _fake_sample(logits)
    if rows := tokens.numel():
        own = [each if each is None else each.contiguous() for each in settings[:5]]
        kernel = _kernel(home(logits), logits.dtype)
        kernel(logits.shape[-1], packed(logits), tokens, *own, *settings[5:], grid=rows)
    return tokens


_sample = define(
    "sample",
    _compute_sample,
    _fake_sample,
    no_derivatives("sample", "derivatives"),
    by_rows("sample", 6),
    "(Tensor logits, Tensor? seeds, Tensor? positions, Tensor? temperatures, Tensor? top_ks, Tensor? top_ps, "
    "SymInt seed, SymInt position, float temperature, SymInt top_k, float top_p) -> Tensor",
)
