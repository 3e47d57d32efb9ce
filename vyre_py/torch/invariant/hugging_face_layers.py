"""What replaces the `forward` of Hugging Face's layers: the same computations, with fused operators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from torch.nn.modules import module as all_modules
from transformers.activations import SiLUActivation

from vyre_py.torch.invariant import hugging_face_attention as hooks
from vyre_py.torch.ops.launching import real_type
from vyre_py.torch.ops.norms import rms_norm
from vyre_py.torch.ops.pointwise import pointwise, silu_gate
from vyre_py.torch.ops.rope import rope, rope_tables

_SILUS = SiLUActivation, nn.SiLU


def norm(self: nn.Module, hidden_states: Tensor) -> Tensor:
    weight = self.weight  # A parametrization computes here, under the guard.
    with DisableTorchFunction():
        if hidden_states.dtype is not weight.dtype:
            hidden_states = hidden_states.to(torch.promote_types(hidden_states.dtype, weight.dtype))
        if not torch._C._is_any_autocast_enabled():
            return rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon)
        # Unlike PyTorch's norms, the library's keep their type.
        with torch.autocast("cuda" if weight.is_cuda else "cpu", enabled=False):
            return rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon)


class _RopeTables:
    """The pair of cos and sin. In a tuple, FSDP's mixed precision would round them on the way to a layer."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self.pair = cos, sin

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.pair)

    def __len__(self) -> int:
        return len(self.pair)

    def __getitem__(self, index: int) -> Tensor:
        return self.pair[index]

    def to(self, device: Any, non_blocking: bool = False) -> _RopeTables:
        """For accelerate, where a layer is on another GPU."""
        return _RopeTables(*(table.to(device, non_blocking=non_blocking) for table in self.pair))


def rotary_embedding(self: nn.Module, x: Tensor, position_ids: Tensor) -> _RopeTables:
    with DisableTorchFunction():
        frequencies = self.exact_inv_freq.to(x.device)
        if not is_compiling():
            self.exact_inv_freq = frequencies
        positions, dtype = position_ids.to(x.device), real_type(x.dtype)
        return _RopeTables(*rope_tables(positions, frequencies, self.attention_scaling, dtype))


def mlp(self: nn.Module, x: Tensor) -> Tensor:
    gate, up = self.gate_proj(x), self.up_proj(x)
    activation = self.act_fn
    if not isinstance(activation, _SILUS):
        return self.down_proj(activation(gate) * up)
    if _is_customized(activation):
        return self.down_proj(_customized_gate(activation, gate, up))
    with DisableTorchFunction():
        gated = silu_gate(gate, up)
    return self.down_proj(gated)


def _is_customized(silu: nn.Module) -> bool:
    """Whether calling it would run code of the user's."""
    return bool(
        getattr(silu, "_unconverted", type(silu)) not in _SILUS
        or "forward" in silu.__dict__
        or silu._forward_hooks
        or silu._forward_pre_hooks
        or silu._backward_hooks
        or silu._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def _customized_gate(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    """Calls the activation. Where it gives what SiLU would, the product is still rounded only once."""
    with DisableTorchFunction():
        plain, fused = pointwise("silu", gate.detach()), silu_gate(gate.detach(), up.detach())
    activated = activation(gate)
    product = activated * up
    with DisableTorchFunction():
        return _StraightThrough.apply(torch.where(activated == plain, fused, product.detach()), product)


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """The first argument's value. The gradient goes to the second."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def attention(
    self: nn.Module,
    hidden_states: Tensor,
    position_embeddings: _RopeTables,
    attention_mask: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """As the library's, with one kernel for RoPE. Submodules and the cache may be anyone's: guarded."""
    q, k, v = self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states)
    with DisableTorchFunction():
        heads = (*hidden_states.shape[:-1], -1, self.head_dim)
        q, k, v = q.view(heads), k.view(heads), v.view(heads).transpose(1, 2)
    if "q_norm" in self._modules:
        q, k = self.q_norm(q), self.k_norm(k)
    with DisableTorchFunction():
        cos, sin = position_embeddings[0], position_embeddings[1]  # PyTorch 2.11 cannot compile `*`.
        q, k = rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    if (cache := kwargs.get("past_key_values", cache)) is not None:
        k, v = cache.update(k, v, self.layer_idx)
    dropout = self.attention_dropout if self.training else 0.0
    out = hooks.attend(self, q, k, v, attention_mask, dropout, self.scaling)[0]
    return self.o_proj(out.flatten(2)), None


def tanh_gelu(self: nn.Module, input: Tensor) -> Tensor:
    return torch.nn.functional.gelu(input, approximate="tanh")
