"""`scaled_dot_product_attention`: brings PyTorch's arguments to the form that the kernels take."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.torch.attention_operators import SPAN_NAMES, attend
from vyre_py.torch.masks import spans_of_mask
from vyre_py.torch.operators import autocast

_HALVES = torch.bfloat16, torch.float16
_SPAN_TYPES = int, Tensor, torch.SymInt, np.integer


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | Tensor | None = None,
    key_start: int | Tensor | None = None,
    key_end: int | Tensor | None = None,
    query_offset: int | Tensor | None = None,
    first_position: int | Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional`'s, in bf16 or f16. A query's bits depend only on it and on what it sees.

    The last five keywords are those of `vyre_py.kernels.attention.forward`, and say without a mask what each
    query sees. Here `query_offset` is 0 by default, as `is_causal` means in PyTorch.
    """
    _check_tensor("query", query)
    _check_tensor("key", key)
    _check_tensor("value", value)
    if dropout_p:
        raise LaunchError(f"attention does not support dropout_p={dropout_p}", "pass 0, or call model.eval()")
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    dtype = query.dtype
    if dtype not in _HALVES or not dtype is key.dtype is value.dtype:
        message = f"attention does not support {query.dtype}, {key.dtype} and {value.dtype}"
        raise LaunchError(message, "convert all three to bfloat16 or to float16, or use torch.autocast")
    q, k, v, axes = _with_four_axes(query, key, value, enable_gqa)
    (batch, _, queries, head), (_, _, keys, width) = q.shape, v.shape

    if scale is None:
        scale = 1 / math.sqrt(max(head, 1))
    elif scale <= 0:
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    is_padded = head != width or head % 8 != 0 or head == 0
    if is_padded:  # Zeros change no bit.
        padded = max(head, width, 1) + 7 & ~7
        q, k, v = (torch.nn.functional.pad(x, (0, padded - x.shape[3])) for x in (q, k, v))

    has_keys = filler = None
    if attn_mask is not None:
        if is_causal or not (window is key_start is key_end is query_offset is None):
            message = "`attn_mask` is given with is_causal, window, key_start, key_end or query_offset"
            raise LaunchError(message, "say what each query sees in one way only")
        is_causal = True
        if type(attn_mask).__name__ == "CausalBias":
            query_offset = keys - queries if attn_mask.variant.name == "LOWER_RIGHT" else 0
        else:
            mask = _by_sequence(attn_mask, axes, queries, keys, len(axes) == 1 and not enable_gqa)
            (key_start, key_end, query_offset, window), has_keys, filler = spans_of_mask(mask)
    elif not is_causal and not (window is query_offset is None):
        raise LaunchError("`window` or `query_offset` is given without `is_causal`", "pass is_causal=True")
    if is_causal and query_offset is None:
        query_offset = 0

    common = [key_start, key_end, query_offset, first_position, window]
    own: list[Tensor | None] = [None] * len(common)
    for place, x in enumerate(common):
        if x is None:
            continue
        if not isinstance(x, _SPAN_TYPES):
            message = f"`{SPAN_NAMES[place]}` is a {type(x).__name__}"
            raise LaunchError(message, "pass an integer, or a tensor of them")
        if isinstance(x, Tensor):
            own[place], common[place] = _for_each(x, batch), None
    out = attend(q, k, v, *own, *common, float(scale), bool(is_causal))[0]
    if filler is not None:
        out = torch.where(has_keys, out, filler.to(out.dtype))
    if is_padded:
        out = out[..., :width]
    return out if len(axes) == 2 else out.reshape(*axes, queries, width)


def _for_each(numbers: Tensor, batch: int) -> Tensor:
    return numbers.view(1).expand(batch) if numbers.numel() == 1 else numbers


def _check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise LaunchError(f"`{name}` is a {type(tensor).__name__}", "pass a tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        fix = "pad the sequences into a dense tensor, and pass their lengths as `key_end`"
        raise LaunchError(f"attention does not support a nested or sparse `{name}`", fix)
    if tensor.ndim < 2:
        raise LaunchError(f"`{name}` has the shape {tuple(tensor.shape)}", "give it two axes or more")


def _with_four_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Batch, heads, length and head size. Also gives the result's shape, without its last two axes."""
    given, (a, b, c) = (q, k, v), (q.shape, k.shape, v.shape)
    if a[-1] != b[-1] or b[-2] != c[-2]:
        raise _misfit(given, "give the query and key one head size, and the key and value one length")
    is_usual = len(a) == len(b) == len(c) == 4 and a[0] == b[0] == c[0] and b[1] == c[1]
    if is_usual and (enable_gqa or a[1] == b[1]):
        return q, k, v, (a[0], a[1])

    rank = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (x[(None,) * (max(rank, 4) - x.ndim)] for x in given)
    fix = "let the axes before the last two broadcast; for grouped heads pass enable_gqa=True"
    batch = [_broadcast(sizes, given, fix) for sizes in zip(*(x.shape[:-3] for x in (q, k, v)), strict=True)]
    counts = q.shape[-3], k.shape[-3], v.shape[-3]
    heads = counts[0] if enable_gqa else _broadcast(counts, given, fix)
    if counts[1] != counts[2]:
        if not (counts[1] and counts[2]) or heads % counts[1] or heads % counts[2]:
            raise _misfit(given, "give each head of the key and of the value an equal number of query heads")
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)
    q = q.expand(*batch, heads, -1, -1).flatten(0, -4)
    k, v = (x.expand(*batch, -1, -1, -1).flatten(0, -4) for x in (k, v))
    if rank == 3 and not enable_gqa:  # Then the first axis is a batch, whose masks may differ.
        q, k, v = (x.expand(1, heads, -1, -1).transpose(0, 1) for x in (q, k, v))
    return q, k, v, (*batch, heads)[len(batch) + 3 - rank :]


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values, with a head for each of the query's."""
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3)


def _broadcast(sizes: Any, given: tuple[Tensor, ...], fix: str) -> Any:
    common = 1
    for size in sizes:
        if size != 1:
            if common != 1 and common != size:
                raise _misfit(given, fix)
            common = size
    return common


def _misfit(given: tuple[Tensor, ...], fix: str) -> LaunchError:
    shapes = ", ".join(str(tuple(x.shape)) for x in given)
    return LaunchError(f"the query, key and value have the shapes {shapes}", fix)


def _by_sequence(mask: Any, axes: Any, queries: int, keys: int, has_no_heads: bool) -> Tensor:
    """The mask with four axes. All but the last may be 1."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        fix = "pass a boolean mask; for one of 0 and -inf that is `attn_mask == 0`"
        raise LaunchError(f"attention does not support an `attn_mask` of {kind}", fix)
    full = (*axes, queries, keys)
    pairs = zip(mask.shape[::-1], full[::-1], strict=False)
    if mask.ndim > len(full) or any(size != 1 and size != wanted for size, wanted in pairs):
        message = f"`attn_mask` has the shape {tuple(mask.shape)}"
        raise LaunchError(message, f"give it a shape that broadcasts to {full}")
    mask = mask[(None,) * (max(len(full), 4) - mask.ndim)]
    if has_no_heads:
        mask = mask.transpose(0, 1)
    elif mask.ndim > 4:
        mask = mask.expand(*axes[:-1], -1, -1, -1).flatten(0, -4)
    return mask.expand(-1, -1, -1, keys)
