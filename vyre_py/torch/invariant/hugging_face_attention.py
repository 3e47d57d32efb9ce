"""The attention implementation "vyre" for transformers: its mask, its attention and its positions."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from vyre_py import LaunchError
from vyre_py.torch.invariant.attention import attention
from vyre_py.torch.invariant.guard import Forward
from vyre_py.torch.invariant.refusals import is_readable, require

NAME = "vyre"


@dataclass
class Spans:
    """Stands in for a mask of [batch, heads, queries, keys], as keywords of our attention."""

    keywords: dict[str, Any]
    ndim: ClassVar[int] = 4


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Any = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    **kwargs: Any,
) -> Spans:
    """Once for each forward pass. The offsets count from the first column of the 2-D `attention_mask`."""
    if isinstance(attention_mask, Spans):  # With a static cache, `generate` has been here already.
        return attention_mask
    with DisableTorchFunction():
        if use_vmap:
            raise LaunchError("attention does not support a custom mask function", "leave it out")
        if mask_function is not causal_mask_function and q_length > 1 and local_size != 1:
            rows = torch.arange(batch_size, device=device)[:, None]
            later = torch.arange(1, q_length, device=device) + q_offset
            message = "attention does not support packed sequences, as these `position_ids` describe"
            require(mask_function(rows, 0, later, later - 1), message, "give each a row of the batch")
        # The subtraction also copies a static cache's length, which the first layer will raise.
        keywords = {"query_offset": _for_each(q_offset - kv_offset, batch_size), "window": local_size}
        padding = _left_padding(attention_mask)
        if padding is not None:
            keywords["key_start"] = (padding - kv_offset).clamp(min=0)
        if kv_offset:  # A sliding cache has dropped keys.
            keywords["first_position"] = kv_offset if padding is None else (kv_offset - padding).clamp(min=0)
        return Spans(keywords)


def _for_each(number: Any, batch: int) -> Any:
    return number.reshape(-1).int().expand(batch).contiguous() if isinstance(number, Tensor) else number


def _left_padding(mask: Tensor | None) -> Tensor | None:
    """Of each sequence. Padding on the right needs nothing, since no token sees a later one."""
    if mask is None:
        return None
    if is_readable(mask) and mask.all():
        return None
    starts = mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(1)
    message = "attention does not support an `attention_mask` with padding between a sequence's tokens"
    fix = 'pad at the ends only. Give `generate` a mask, made with padding_side="left"'
    require(starts <= 1, message, fix)
    return mask.to(torch.uint8).argmax(1).int()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Spans):
        # With a window or a cache, such a mask does not say at which position a key stands.
        message = "attention does not support a mask of four axes, or a paged cache"
        fix = "pass an `attention_mask` of [batch, length]; for `generate`, convert the model with its head"
        raise LaunchError(message, fix)
    with DisableTorchFunction():
        out = attention(query, key, value, None, dropout, True, scaling, True, **attention_mask.keywords)
        return out.transpose(1, 2), None


def is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", True) is not False and not getattr(
        config, "add_cross_attention", False
    )


def with_positions(forward: Forward) -> Forward:
    """Wraps a base model's `forward`. By default it counts padding in the positions, which changes bits."""
    names = list(inspect.signature(forward).parameters)[1:]

    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            message = f"the attention implementation was changed to {self.config._attn_implementation!r}"
            raise LaunchError(message, "call make_invariant again")
        if kwargs.get("is_causal") is False or not is_causal(self.config):
            raise LaunchError("attention that is not causal is not supported", "leave `is_causal` as it was")
        kwargs = {**dict(zip(names, args, strict=False)), **kwargs}
        mask: Any = kwargs.get("attention_mask")
        tokens = kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
        if tokens is not None and getattr(mask, "ndim", 0) == 2:
            cache = kwargs.get("past_key_values", kwargs.get("cache"))
            cached = 0 if cache is None else cache.get_seq_length()
            message = "the `attention_mask` is shorter than the cached tokens and the new ones together"
            require(cached + tokens.shape[1] <= mask.shape[1], message, "give it a column for each of them")
            if kwargs.get("position_ids") is None:
                slots = torch.arange(tokens.shape[1], device=mask.device) + cached
                kwargs["position_ids"] = (mask.bool().cumsum(1) - 1).clamp(min=0)[:, slots].to(tokens.device)
        return forward(self, **kwargs)

    return run


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _mask)
