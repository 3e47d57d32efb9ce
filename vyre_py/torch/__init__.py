"""Operators for PyTorch whose bits depend neither on the run, the batch nor the device."""

import torch

from vyre_py.torch.attention import scaled_dot_product_attention
from vyre_py.torch.dense import Linear, bmm, linear
from vyre_py.torch.fp8 import scaled_mm

__all__ = ["Linear", "bmm", "linear", "scaled_dot_product_attention", "scaled_mm"]

# A tracer patches a name in one module only.
torch.fx.wrap("linear")
torch.fx.wrap("bmm")
