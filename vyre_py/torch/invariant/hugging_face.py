"""Converts Hugging Face's models: fused operators in their layers, and attention through their own hooks."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.compiler import is_compiling
from transformers.activations import SiLUActivation
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vyre_py.torch.invariant import hugging_face_attention as hooks
from vyre_py.torch.invariant.guard import Forward, Guard
from vyre_py.torch.ops.launching import real_type
from vyre_py.torch.ops.norms import rms_norm
from vyre_py.torch.ops.pointwise import pointwise, silu_gate
from vyre_py.torch.ops.rope import rope, rope_tables

_LEAST_VERSION, _NEWEST_TESTED = (5, 17), "5.27"
_LLAMAS = "Llama", "Mistral", "Qwen2", "Qwen3"
_MODEL_TYPES = *(name.lower() for name in _LLAMAS), "gpt2"
_FIXED_ROPES = "default", "linear", "llama3", "yarn"
"""The other kinds follow the longest sequence in the batch."""


def problem(module: nn.Module, forward: Forward) -> str | None:
    """Why the module cannot be converted."""
    if isinstance(module, transformers.PreTrainedModel):
        config = module.config
        if tuple(map(int, transformers.__version__.split(".")[:2])) < _LEAST_VERSION:
            return f"needs transformers {_LEAST_VERSION[0]}.{_LEAST_VERSION[1]} or later"
        if config.model_type not in _MODEL_TYPES:
            return (
                f"is of the type {config.model_type}; those known to be exact are {', '.join(_MODEL_TYPES)}"
            )
        if not hooks.is_causal(config):
            return "has attention that is not causal"
    # A replacement that missed a new argument would be wrong in silence.
    if (ours := replacement(forward)) in _REPLACEMENTS.values() and _parameters(ours) != _parameters(forward):
        return f"takes other arguments in transformers {transformers.__version__}: install {_NEWEST_TESTED}"
    if ours is _rotary_embedding and module.rope_type not in _FIXED_ROPES:
        return f"runs RoPE of the type {module.rope_type}, which depends on the longest sequence in the batch"
    return None


def _parameters(forward: Forward) -> list[str]:
    """Newer releases call `past_key_values` `cache`."""
    return [name.replace("past_key_values", "cache") for name in inspect.signature(forward).parameters]


def prepare(modules: list[nn.Module]) -> None:
    """Gives the modules what their replacements need."""
    rotary = [m for m in modules if replacement(type(m).forward) is _rotary_embedding]
    for module, frequencies in [(module, _frequencies(module)) for module in rotary]:
        module.exact_inv_freq = frequencies
    # A model that is not converted may share the configuration, so it is changed in a copy.
    copies: dict[int, Any] = {}
    for module in modules:
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)
            module.config._attn_implementation = hooks.NAME


def _frequencies(module: nn.Module) -> Tensor:
    """Not the model's `inv_freq`: PyTorch's `pow` differs between machines, and `model.to` rounds it."""
    compute = ROPE_INIT_FUNCTIONS.get(module.rope_type, module.compute_default_rope_parameters)
    with torch.device("cpu"), Guard():
        return compute(module.config)[0]


def replacement(forward: Forward) -> Forward:
    """The `forward` to run in place of this one. A subclass that has its own keeps it."""
    if not forward.__module__.startswith("transformers."):
        return forward
    name = forward.__qualname__.partition(".")[0]
    if name in _BASE_MODELS:
        return hooks.with_positions(forward)
    return _REPLACEMENTS.get(name, forward)


def _rms_norm(self: nn.Module, hidden_states: Tensor) -> Tensor:
    weight = self.weight  # A parametrization computes here, under the guard.
    with DisableTorchFunction():
        if hidden_states.dtype is not weight.dtype:
            hidden_states = hidden_states.to(torch.promote_types(hidden_states.dtype, weight.dtype))
        return rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon)


def _rotary_embedding(self: nn.Module, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    with DisableTorchFunction():
        frequencies = self.exact_inv_freq.to(x.device)
        if not is_compiling():
            self.exact_inv_freq = frequencies
        return rope_tables(position_ids.to(x.device), frequencies, self.attention_scaling, real_type(x.dtype))


def _mlp(self: nn.Module, x: Tensor) -> Tensor:
    gate, up = self.gate_proj(x), self.up_proj(x)
    activation = self.act_fn
    if not isinstance(activation, (SiLUActivation, nn.SiLU)):
        return self.down_proj(activation(gate) * up)
    if _has_hooks(activation):
        return self.down_proj(_hooked_gate(activation, gate, up))
    with DisableTorchFunction():
        gated = silu_gate(gate, up)
    return self.down_proj(gated)


def _has_hooks(module: nn.Module) -> bool:
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def _hooked_gate(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    """A hook sees a rounded activation. Where it changes nothing, the product is still rounded only once."""
    with DisableTorchFunction():
        unhooked, fused = pointwise("silu", gate.detach()), silu_gate(gate.detach(), up.detach())
    activated = activation(gate)
    product = activated * up
    with DisableTorchFunction():
        return _StraightThrough.apply(torch.where(activated == unhooked, fused, product.detach()), product)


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


def _attention(
    self: nn.Module,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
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
        q, k = rope(q.transpose(1, 2), k.transpose(1, 2), *position_embeddings)
    if (cache := kwargs.get("past_key_values", cache)) is not None:
        k, v = cache.update(k, v, self.layer_idx)
    dropout = self.attention_dropout if self.training else 0.0
    out = hooks.attend(self, q, k, v, attention_mask, dropout, self.scaling)[0]
    return self.o_proj(out.flatten(2)), None


def _tanh_gelu(self: nn.Module, input: Tensor) -> Tensor:
    return torch.nn.functional.gelu(input, approximate="tanh")


_BASE_MODELS = {f"{family}Model" for family in (*_LLAMAS, "GPT2")}
_LAYERS: dict[str, Callable[..., Any]] = {
    "RMSNorm": _rms_norm,
    "RotaryEmbedding": _rotary_embedding,
    "MLP": _mlp,
    "Attention": _attention,
}
_REPLACEMENTS = {family + layer: forward for family in _LLAMAS for layer, forward in _LAYERS.items()}
_REPLACEMENTS["NewGELUActivation"] = _tanh_gelu
