"""PyTorch's functions by name: those that are exact as they are, and what replaces the others.

A name stands for the function in `torch` or `torch.nn.functional` and for the method. Exact means that an
element's bits are the same in every batch, with any padding, on the CPU and on a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vyre_py.torch.invariant import arithmetic, elementwise, products, reductions
from vyre_py.torch.invariant.attention import attention, multi_head_attention
from vyre_py.torch.ops.cross_entropy import cross_entropy
from vyre_py.torch.ops.embedding import embedding
from vyre_py.torch.ops.norms import layer_norm, rms_norm
from vyre_py.torch.ops.softmax import log_softmax, softmax

_QUERIES = """
    __get__ __set__ __len__ __bool__ __int__ __float__ __index__ __hash__ __repr__ __format__ __iter__ __dir__
    size dim ndimension numel nelement stride storage_offset element_size get_device is_contiguous
    is_floating_point is_complex is_inference _is_view item tolist result_type requires_grad_ register_hook
    retain_grad _set_grad_enabled _assert _assert_async allclose
"""
_NEW = """
    tensor as_tensor empty zeros ones full eye empty_like zeros_like ones_like full_like
    new new_tensor new_empty new_zeros new_ones new_full fill_ zero_
"""
_MOVES = """
    __getitem__ view view_as reshape reshape_as flatten ravel unflatten squeeze squeeze_ unsqueeze unsqueeze_
    expand expand_as broadcast_to broadcast_tensors t transpose transpose_ swapaxes swapdims permute movedim
    moveaxis narrow select split split_with_sizes tensor_split chunk unbind unfold diagonal as_strided
    contiguous clone detach cpu cuda cat concat concatenate stack hstack vstack repeat repeat_interleave tile
    roll flip pad tril tril_ triu triu_ gather take_along_dim index_select index_copy index_copy_
    masked_select masked_fill masked_fill_ masked_scatter where nan_to_num bool byte short int long
    view_as_complex view_as_real complex
"""
_CHOICES = """
    eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ equal isnan isinf isneginf isposinf isfinite
    any all nonzero neg neg_ negative __neg__ __pos__ sign floor ceil trunc max min amax amin argmax argmin
    maximum minimum relu relu_ relu6 logical_not logical_and logical_or _nested_tensor_from_mask_left_aligned
"""
# Dropout is outside the contract while it drops anything.
EXACT = frozenset(f"{_QUERIES} {_NEW} {_MOVES} {_CHOICES} dropout".split())
_CLAMPS = "clamp", "clip", "clamp_min", "clamp_max", "hardtanh"
ROUNDING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["to", "type", "type_as", "float", "double", "half", "bfloat16"], arithmetic.call_cast),
    **dict.fromkeys([*_CLAMPS, *(f"{name}_" for name in _CLAMPS)], arithmetic.call_clamp),
    **dict.fromkeys(["copy_", "__setitem__"], arithmetic.call_store),
}
"""These are exact too, if they are called in a way that keeps Inductor from skipping a rounding."""
RANDOM = frozenset(["randint", "randint_like", "randperm", "random_", "bernoulli_"])
"""They draw integers, each device in its own way."""
SORTS = frozenset(["sort", "argsort", "topk"])
"""They are replaced for integers too."""


def _spellings(function: Callable[..., Tensor], *names: str) -> dict[str, Callable[..., Tensor]]:
    """Such as `x.add(y)` and `x.add_(y)`, and for `__add__` also `1 + x` and `x += y`."""
    in_place, found = partial(elementwise.in_place, function), dict.fromkeys(names, function)
    for name in names:
        if name.startswith("__"):
            found[f"__r{name[2:]}"] = lambda input, other: function(other, input)
            found[f"__i{name[2:]}"] = in_place
        else:
            found[f"{name}_"] = in_place
    return found


def _scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None) -> Tensor:
    return input.scatter(dim, index, value if src is None else src)


_UNARY = "sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "erf", "sin", "cos"
REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **_spellings(elementwise.add, "add", "__add__"),
    **_spellings(elementwise.sub, "sub", "subtract", "__sub__"),
    **_spellings(elementwise.mul, "mul", "multiply", "__mul__"),
    **_spellings(elementwise.div, "div", "divide", "true_divide", "__div__", "__truediv__"),
    **_spellings(elementwise.power, "pow", "__pow__"),
    **_spellings(elementwise.index_add, "index_add"),
    **_spellings(products.matmul, "matmul", "__matmul__"),
    **{k: v for name in _UNARY for k, v in _spellings(partial(elementwise.unary, name), name).items()},
    # These three are exact in their plain form alone: not for complex numbers, with decimals, or reducing.
    **_spellings(lambda input: torch.abs(input), "abs", "__abs__"),
    **_spellings(lambda input: torch.round(input), "round"),
    **_spellings(_scatter, "scatter"),
    "rsub": lambda input, other: elementwise.sub(other, input),
    "square": lambda input: elementwise.power(input, 2),
    "reciprocal": lambda input: elementwise.div(1, input),
    "outer": lambda input, vec2: elementwise.mul(input[:, None], vec2),
    "polar": elementwise.polar,
    "arange": elementwise.arange,
    "gelu": elementwise.gelu,
    "silu": elementwise.silu,
    "leaky_relu": elementwise.leaky_relu,
    "glu": elementwise.glu,
    "softplus": elementwise.softplus,
    "log_sigmoid": elementwise.log_sigmoid,
    "sum": reductions.total,
    "mean": reductions.mean,
    "var": reductions.var,
    "std": reductions.std,
    "norm": reductions.norm,
    "linalg_norm": reductions.vector_norm,
    "linalg_vector_norm": reductions.vector_norm,
    "normalize": reductions.normalize,
    "logsumexp": reductions.logsumexp,
    "softmax": partial(reductions.along, softmax),
    "log_softmax": partial(reductions.along, log_softmax),
    "mse_loss": reductions.mse_loss,
    "binary_cross_entropy_with_logits": reductions.binary_cross_entropy_with_logits,
    "sort": reductions.sort,
    "argsort": reductions.argsort,
    "topk": reductions.topk,
    "linear": products.linear,
    "addmm": products.addmm,
    "mm": lambda input, mat2: products.matmul(input, mat2),
    "bmm": lambda input, mat2: products.matmul(input, mat2),
    "einsum": products.einsum,
    "embedding": embedding,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "cross_entropy": cross_entropy,
    "scaled_dot_product_attention": attention,
    "multi_head_attention_forward": multi_head_attention,
}
COMPLEX_REPLACEMENTS = _spellings(elementwise.complex_mul, "mul", "multiply", "__mul__")
