"""The matrix products of a converted model. None depends on its width, so weights may be fused or split."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from vyre_py.torch import dense
from vyre_py.torch.invariant.arithmetic import binary
from vyre_py.torch.invariant.refusals import inexact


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


def einsum(equation: str, *operands: Any) -> Tensor:
    """Of two operands, as one `matmul`. Each label is in two or three of the equation's terms, once."""
    operands = tuple(operands[0]) if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    sides = equation.replace(" ", "").split("->")
    terms = [*sides[0].split(","), *sides[1:]]
    if len(operands) != 2 or len(terms) != 3:
        raise inexact("einsum with no `->`, or with other than two operands,")
    hidden = [x.ndim - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=False)]
    digits = "0123456789"[: max(hidden)]
    left, right, out = (
        term.replace("...", digits[len(digits) - count :])
        for term, count in zip(terms, (*hidden, len(digits)), strict=True)
    )
    labels = left + right + out
    if any(labels.count(c) < 2 or max(t.count(c) for t in (left, right, out)) > 1 for c in labels):
        raise inexact("einsum with a diagonal, or a sum over one operand,")
    batch, summed = ([c for c in left if c in right and (c in out) == is_kept] for is_kept in (True, False))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]
    a, b = operands
    sizes = [a.shape[left.index(c)] for c in rows] + [b.shape[right.index(c)] for c in columns]
    result = matmul(_grouped(a, left, batch, rows, summed), _grouped(b, right, batch, summed, columns))
    order = batch + rows + columns
    return result.reshape([*result.shape[:-2], *sizes]).permute([order.index(c) for c in out])


def _grouped(x: Tensor, term: str, batch: list[str], rows: list[str], columns: list[str]) -> Tensor:
    x = x.permute([term.index(c) for c in batch + rows + columns])
    first, second = len(batch), len(batch) + len(rows)
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:second]), math.prod(x.shape[second:]))
