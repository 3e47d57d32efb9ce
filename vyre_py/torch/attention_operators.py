"""The operators behind `scaled_dot_product_attention`: the forward pass, and its gradients.

After their arrays, both take the five numbers that say what a query sees: as tensors, and then as integers.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from vyre_py import LaunchError
from vyre_py.kernels import attention
from vyre_py.torch.operators import Compute, Derivatives, define

SPAN_NAMES = "key_start", "key_end", "query_offset", "first_position", "window"
_SPANS = ", ".join(
    [*(f"Tensor? {name}s" for name in SPAN_NAMES), *(f"SymInt? {name}" for name in SPAN_NAMES)]
)
_INT32 = torch.iinfo(torch.int32)
_INPUTS = "Tensor q, Tensor k, Tensor v"
_OPTIONS = f"{_SPANS}, float scale, bool causal"


def _keywords(options: tuple[Any, ...]) -> dict[str, Any]:
    keywords = {"scale": options[-2], "causal": options[-1]}
    for name, own, common in zip(SPAN_NAMES, options, options[len(SPAN_NAMES) :], strict=False):
        if own is not None:
            keywords[name] = own.clamp(_INT32.min, _INT32.max).int() if own.dtype is torch.int64 else own
        elif common is not None:
            keywords[name] = common
    return keywords


def _like(x: Tensor) -> Tensor:
    """With the heads inside the positions if `x` has them so, which saves a model a copy."""
    order = (0, 2, 1, 3) if 0 < x.stride(1) < x.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)


def _by_rows(x: Tensor) -> Tensor:
    """The kernels take any strides, but are quick only on contiguous rows."""
    return x if x.stride()[3] == 1 else x.contiguous()


def _fake_forward(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _compute_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    out, lse = _fake_forward(q)
    attention.forward(_by_rows(q), _by_rows(k), _by_rows(v), out, lse, **_keywords(options))
    return out, lse


def _infer(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, None]:
    out = (
        torch.empty_like(q) if q.is_contiguous() else _like(q)
    )  # The first is quicker, and suits a decode step.
    return attention.forward(_by_rows(q), _by_rows(k), _by_rows(v), out, **_keywords(options)), None


def _fake_gradients(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _like(q), _like(k), _like(v)


def _compute_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    results, keywords = _fake_gradients(*arguments), _keywords(arguments[6:])
    keywords.pop("first_position", None)
    arrays = *map(_by_rows, arguments[:5]), arguments[5], *results
    attention.backward(*arrays, **keywords)
    return results


def _refuse(what: str, *_: Any) -> NoReturn:
    raise LaunchError(f"attention does not support {what}", "use PyTorch's attention with its math backend")


class Attention(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
        out, lse = compute(*arguments)
        tensors = 3 + len(SPAN_NAMES)
        ctx.save_for_backward(*arguments[:3], out, lse, *arguments[3:tensors])
        ctx.mark_non_differentiable(lse)
        ctx.numbers, ctx.materialize_grads = arguments[tensors:], False
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        found = (None,) * 3 if dout is None else _gradients(dout, *ctx.saved_tensors, *ctx.numbers)
        return None, *found, *(None,) * (len(SPAN_NAMES) + len(ctx.numbers))

    jvp = staticmethod(partial(_refuse, "forward-mode derivatives"))


class Gradients(Derivatives):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, compute: Compute, *arguments: Any) -> Any:
        return compute(*arguments)

    backward = jvp = staticmethod(partial(_refuse, "second derivatives"))


def _vmap(operator: Compute, count: int, axes: Any, arguments: tuple[Any, ...]) -> Any:
    """The samples join the batch, which changes no bit."""
    joined = list(arguments)
    for index, (x, axis) in enumerate(zip(arguments, axes, strict=True)):
        if isinstance(x, Tensor):
            stacked = x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)
            joined[index], batch = stacked.flatten(0, 1), stacked.shape[1]
    results = tuple(result.unflatten(0, (count, batch)) for result in operator(*joined))
    return results, (0,) * len(results)


attend: Compute = define(
    "attention",
    _compute_forward,
    _fake_forward,
    Attention,
    lambda info, axes, *arguments: _vmap(attend, info.batch_size, axes, arguments),
    f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)",
    _infer,
)
"""Gives the result and, if a gradient may need it, `lse`. The tensors have four axes."""
_gradients: Compute = define(
    "attention_gradients",
    _compute_gradients,
    _fake_gradients,
    Gradients,
    lambda info, axes, *arguments: _vmap(_gradients, info.batch_size, axes, arguments),
    f"(Tensor dout, {_INPUTS}, Tensor out, Tensor lse, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
