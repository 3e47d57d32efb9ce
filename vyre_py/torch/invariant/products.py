"""The matrix products of a converted model. None depends on its width, so weights may be fused or split."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from vyre_py.torch import dense
from vyre_py.torch.invariant.arithmetic import binary


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None and bias.ndim > 1:
        return binary("add", linear(input, weight), bias)
    return dense.linear(input, weight, bias, any_width=True)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    return linear(mat1, mat2.T, input)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Without tensor cores, since the sum may run over tokens, as in attention that is written out.

    Tensor cores add 16 terms at a time, so padding on the left would regroup them.
    """
    if other.ndim < 3:
        return dense.linear(input, other.t(), tensor_cores=False, any_width=True)
    if input.ndim == 1:
        return matmul(input[None], other).squeeze(-2)
    batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (input, other))
    return dense.bmm(a, b, tensor_cores=False, any_width=True).view(*batch, a.shape[1], b.shape[2])
