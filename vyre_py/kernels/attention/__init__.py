"""Attention whose bits depend only on each query and the keys that it sees. See `docs/attention.md`.

The arrays are NumPy's or a device's, of bf16 or f16, with the axes batch, head, position and feature.
"""

from __future__ import annotations

from typing import Any

from vyre_py import LaunchError
from vyre_py.kernels.attention import gradients, plans
from vyre_py.kernels.attention.problem import DTYPES, Options, describe, per_sequence
from vyre_py.runtime import empty_like, untraced

__all__ = ["backward", "forward"]


@untraced
def forward(
    q: Any,
    k: Any,
    v: Any,
    out: Any = None,
    lse: Any = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Any = None,
    key_start: Any = 0,
    key_end: Any = None,
    query_offset: Any = None,
    first_position: Any = 0,
    page_table: Any = None,
    device: str = "auto",
    stream: object = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head, be it a prefill, a chunk of one or a decode step.

    The slots of `k` and `v` from `key_start` up to `key_end` hold keys. With `causal`, query i stands at slot
    `query_offset + i`, by default so that the last stands at the last key, and sees the `window` slots up to
    its own. `first_position` counts the keys that a cache has dropped. Each of those five is an integer, or
    an int32 array with one for each sequence. `lse`, if given, receives what `backward` needs.
    """
    options = Options(scale, causal, window, key_start, key_end, query_offset, first_position, page_table)
    return plans.attend(q, k, v, out, lse, options, device, stream)


@untraced
def backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    dq: Any = None,
    dk: Any = None,
    dv: Any = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Any = None,
    key_start: Any = 0,
    key_end: Any = None,
    query_offset: Any = None,
    query_start: Any = 0,
    query_end: Any = None,
    device: str = "auto",
    stream: object = None,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v, from that of the result. `out`, `lse` and the options are `forward`'s.

    Queries outside `query_start` up to `query_end` are padding: their gradient is 0, and they add nothing to
    the others. Each of the two is an integer, or an int32 array with one for each sequence.
    """
    inputs = {"dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    for name, array in inputs.items():
        if array is None:
            fix = "pass what `forward` took and wrote, with a float32 `lse` of batch x heads x queries"
            raise LaunchError(f"`{name}` is None", fix)
    options = Options(scale, causal, window, key_start, key_end, query_offset, 0, None)
    problem, spans = describe({**inputs, "dq": dq, "dk": dk, "dv": dv}, options, device, stream)
    batch, queries, dtype = problem.batch, problem.queries, DTYPES[problem.type]
    start, starts = per_sequence(batch, stream, "query_start", query_start, 0, queries)
    end, ends = per_sequence(
        batch, stream, "query_end", queries if query_end is None else query_end, 0, queries
    )
    key_shape = batch, problem.key_heads, problem.keys, problem.head
    if dq is None:
        dq = empty_like(q, (batch, problem.heads, queries, problem.head), dtype, problem.device)
    if dk is None:
        dk = empty_like(k, key_shape, dtype, problem.device)
    if dv is None:
        dv = empty_like(v, key_shape, dtype, problem.device)
    gradients.launch(
        problem, tuple(inputs.values()), (dq, dk, dv), (start, end, starts, ends, *spans), stream
    )
    return dq, dk, dv
