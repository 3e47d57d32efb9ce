"""Operators for PyTorch whose bits depend neither on the run, the batch nor the device."""

import torch

from vyre_py.torch.attention import scaled_dot_product_attention
from vyre_py.torch.dense import Linear, bmm, linear
from vyre_py.torch.fp8 import scaled_mm
from vyre_py.torch.invariant import make_invariant
from vyre_py.torch.ops.cross_entropy import cross_entropy
from vyre_py.torch.ops.embedding import embedding
from vyre_py.torch.ops.norms import layer_norm, rms_norm
from vyre_py.torch.ops.pointwise import gelu_gate, silu_gate
from vyre_py.torch.ops.rope import rope, rope_frequencies, rope_tables
from vyre_py.torch.ops.sampling import sample
from vyre_py.torch.ops.softmax import log_softmax, softmax

__all__ = [
    "Linear",
    "bmm",
    "cross_entropy",
    "embedding",
    "gelu_gate",
    "layer_norm",
    "linear",
    "log_softmax",
    "make_invariant",
    "rms_norm",
    "rope",
    "rope_frequencies",
    "rope_tables",
    "sample",
    "scaled_dot_product_attention",
    "scaled_mm",
    "silu_gate",
    "softmax",
]

# A tracer patches a name in one module only.
torch.fx.wrap("linear")
torch.fx.wrap("bmm")
