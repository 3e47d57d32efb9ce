"""Chooses the forward pass's kernel, and remembers it for calls like this one.

A generation has one more key at every step, so calls are alike if their keys fill as many blocks. The launch
itself checks all that the key of a plan leaves out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vyre_py import LaunchError
from vyre_py.kernels.attention import hopper, portable
from vyre_py.kernels.attention.problem import DTYPES, Options, Problem, describe, has_dropped_keys, spans_of
from vyre_py.kernels.launching import round_up
from vyre_py.runtime import device_of, empty_like

_BLOCK = 128
_MOST_PLANS = 4096

Plan = Callable[..., Any]
"""Takes q, k, v, out, lse, the page table, the spans and the stream, and returns the result."""
plans: dict[object, Plan] = {}


def attend(q: Any, k: Any, v: Any, out: Any, lse: Any, options: Options, device: str, stream: object) -> Any:
    table, key = options.page_table, None
    try:
        (batch, _, queries, _), (pages, key_heads, slots, _) = shape, _ = q.shape, k.shape
        keys, page = (slots, None) if table is None else (slots * table.shape[1], slots)
        spans = spans_of(options, batch, queries, keys, stream)
        home = device_of((q, k, v, out, lse)) if device == "auto" else device
        cache = pages, key_heads, page, (keys - 1) // _BLOCK, has_dropped_keys(spans)
        key = type(q), shape, q.dtype, cache, options.scale, options.causal, home
        if plan := plans.get(key):
            return plan(q, k, v, out, lse, table, spans, stream)
    except (AttributeError, TypeError, ValueError, IndexError, LaunchError):
        pass  # Nothing is written yet. The full check words the error, or finds an array that is not aligned.
    problem, spans = describe({"q": q, "k": k, "v": v, "out": out, "lse": lse}, options, device, stream)
    plan = _plan(problem._replace(keys=round_up(problem.keys, _BLOCK)))
    made = plan(q, k, v, out, lse, table, spans, stream)
    # A plan that launches nothing checks nothing, and one for any alignment would refuse none.
    if key and problem.is_aligned and home == problem.device and 0 not in shape:
        if len(plans) >= _MOST_PLANS:
            plans.clear()
        plans[key] = plan
    return made


def _plan(problem: Problem) -> Plan:
    shape, dtype = (problem.batch, problem.heads, problem.queries, problem.head), DTYPES[problem.type]
    device, is_empty = problem.device, 0 in shape
    is_hopper = not is_empty and hopper.is_fastest(problem)

    def run(q: Any, k: Any, v: Any, out: Any, lse: Any, table: Any, spans: Any, stream: object) -> Any:
        if out is None:
            out = empty_like(q, shape, dtype, device)
        if is_hopper:
            hopper.launch(problem, q, k, v, out, lse, spans, stream)
        elif not is_empty:
            portable.launch(problem, q, k, v, out, lse, table, spans, stream)
        return out

    return run
