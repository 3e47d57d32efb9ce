"""Converts Hugging Face's models: fused operators in their layers, and attention through their own hooks."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vyre_py.torch.invariant import hugging_face_attention as hooks
from vyre_py.torch.invariant import hugging_face_layers as layers
from vyre_py.torch.invariant.guard import Forward, Guard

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
    if ours is layers.rotary_embedding and module.rope_type not in _FIXED_ROPES:
        return f"runs RoPE of the type {module.rope_type}, which depends on the longest sequence in the batch"
    return None


def _parameters(forward: Forward) -> list[str]:
    """Newer releases call `past_key_values` `cache`."""
    return [name.replace("past_key_values", "cache") for name in inspect.signature(forward).parameters]


def prepare(modules: list[nn.Module]) -> None:
    """Gives the modules what their replacements need."""
    rotary = [m for m in modules if replacement(type(m).forward) is layers.rotary_embedding]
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


_BASE_MODELS = {f"{family}Model" for family in (*_LLAMAS, "GPT2")}
_LAYERS: dict[str, Callable[..., Any]] = {
    "RMSNorm": layers.norm,
    "RotaryEmbedding": layers.rotary_embedding,
    "MLP": layers.mlp,
    "Attention": layers.attention,
}
_REPLACEMENTS = {family + layer: forward for family in _LLAMAS for layer, forward in _LAYERS.items()}
_REPLACEMENTS["NewGELUActivation"] = layers.tanh_gelu
