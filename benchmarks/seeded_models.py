"""Hugging Face models with seeded weights, whose bits are the same on every machine and in every release."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
}
LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_parameters": LLAMA_ROPE,
}


def seeded_model(shape, family="llama", dtype=torch.bfloat16, device="cpu", seed=0):
    """PyTorch's own random floats differ between machines, so the weights are made from raw integers."""
    config = AutoConfig.for_model(family, bos_token_id=None, eos_token_id=None, **shape)
    with no_init_weights(), torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    bits = np.random.PCG64(seed)
    with torch.no_grad():
        for name, weight in sorted(model.named_parameters()):
            count = weight.numel()
            raw = torch.from_numpy(bits.random_raw(-(-count // 8)).view(np.int8)[:count]).to(device)
            uniform = (raw.view(weight.shape).float() + 0.5) / 128
            if weight.ndim == 1:
                weight.copy_(uniform / 8 + name.endswith("weight"))
            else:  # A power of two near the inverse root of the width keeps activations near 1.
                weight.copy_(uniform * 2.0 ** (1 - weight.shape[1].bit_length() // 2))
    return model.eval()
