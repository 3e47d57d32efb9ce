"""The attention of a converted model.

The fused kernels take 16-bit floats without dropout. The rest is written out as two products and a softmax.
The two have different bits, so the choice never depends on the mask or the shapes.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.torch.attention import repeat_heads, scaled_dot_product_attention
from vyre_py.torch.invariant.arithmetic import binary, cast
from vyre_py.torch.invariant.products import linear, matmul
from vyre_py.torch.invariant.refusals import require
from vyre_py.torch.operators import autocast
from vyre_py.torch.ops.launching import real_type
from vyre_py.torch.ops.softmax import softmax


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    **spans: Any,
) -> Tensor:
    """`spans` are the keywords of `scaled_dot_product_attention` that go with `is_causal`."""
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)
    if query.dtype.itemsize == 2 and not dropout_p:
        if attn_mask is not None and type(attn_mask) is Tensor and attn_mask.is_floating_point():
            is_seen = attn_mask == 0
            message = "attention in 16 bits does not support an `attn_mask` that adds a bias"
            fix = "pass a mask of 0 and -inf, or run this attention in float32"
            require(is_seen | (attn_mask <= torch.finfo(query.dtype).min), message, fix)
            attn_mask = is_seen
        options = attn_mask, 0.0, is_causal, scale, enable_gqa
        return scaled_dot_product_attention(query, key, value, *options, **spans)
    if type(attn_mask).__name__ == "CausalBias":
        attn_mask = attn_mask._materialize(query.device)  # type: ignore[union-attr]
    masks = [attn_mask, _causal_mask(query, key, **spans) if is_causal else None]
    if enable_gqa:
        key, value = (repeat_heads(x, query.shape[-3]) for x in (key, value))
    return _written_out(query, key, value, masks, dropout_p, scale)[0]


def _causal_mask(
    query: Tensor, key: Tensor, key_start: Any = None, query_offset: Any = 0, window: Any = None, **_: Any
) -> Tensor:
    key_start, query_offset = (
        x.view(-1, 1, 1, 1) if isinstance(x, Tensor) else x for x in (key_start, query_offset)
    )
    slots = torch.arange(key.shape[-2], device=key.device)
    behind = torch.arange(query.shape[-2], device=key.device)[:, None] + query_offset - slots
    seen = behind >= 0 if window is None else (behind >= 0) & (behind < window)
    return seen if key_start is None else seen & (slots >= key_start)


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor | None],
    dropout_p: float,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """The result and the weights, in f32 or wider. A mask is true where a key is seen, or is added."""
    wide = real_type(query.dtype)
    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        scores = matmul(query.to(wide), key.to(wide).transpose(-1, -2))
        scores = binary("mul", scores, 1 / math.sqrt(query.shape[-1]) if scale is None else scale)
        for mask in masks:
            if mask is not None and mask.dtype == torch.bool:
                scores = torch.where(mask, scores, -math.inf)
            elif mask is not None:
                scores = binary("add", scores, mask.to(wide))
        # A padded query sees nothing. Its NaN would reach the others, as a value in the next layer.
        is_blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = softmax(scores.masked_fill(is_blind, 0), -1).masked_fill(is_blind, 0)
        weights = torch.nn.functional.dropout(weights, dropout_p) if dropout_p else weights
        return cast(matmul(weights, value.to(wide)), query.dtype), weights


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The function behind `nn.MultiheadAttention`. It takes any mask, so it is always written out."""
    if add_zero_attn or any(x is not None for x in (bias_k, bias_v, static_k, static_v)):
        message = "multi_head_attention_forward with add_bias_kv, add_zero_attn or static keys is not exact"
        raise LaunchError(message, "leave those options out")
    weights = (
        (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight.chunk(3)
    )
    biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    # From [length, batch, features], where the batch is optional, to [batch, heads, length, head size].
    q, k, v = (
        linear(x, weight, bias).unflatten(-1, (num_heads, -1)).movedim(0, -2)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    if attn_mask is not None and attn_mask.ndim == 3:
        attn_mask = attn_mask.view(*q.shape[:-1], -1)
    padding = None if key_padding_mask is None else key_padding_mask[..., None, None, :]
    masks = [~x if x is not None and x.dtype == torch.bool else x for x in (attn_mask, padding)]
    masks.append(_causal_mask(q, k) if is_causal and attn_mask is None else None)
    out, shares = _written_out(q, k, v, masks, dropout_p if training else 0.0, None)
    out = linear(out.movedim(-2, 0).flatten(-2), out_proj_weight, out_proj_bias)
    if not need_weights:
        return out, None
    if average_attn_weights:
        total, *others = shares.unbind(-3)
        for share in others:
            total = binary("add", total, share)
        shares = binary("div", total, num_heads)
    return out, cast(shares, out.dtype)
