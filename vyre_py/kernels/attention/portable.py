"""Launches the kernels that use `mma`: one for many queries, and two for decoding."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, NamedTuple

import vyre_py as vy
from vyre_py.kernels.attention import programs
from vyre_py.kernels.attention.problem import Problem, Spans, scratch
from vyre_py.kernels.launching import ceil_div

_SEGMENT = 1024
"""As in softmax.vyre."""
_MOST_DECODE_ROWS = 32
_MOST_SPREAD_ROWS = 8
_MOST_SCRATCH_BYTES = 256 << 20
_MOST_GRID_Y = 65535
_COMBINED_COLUMNS = 512
"""By one workgroup of combine.vyre."""
_EXCHANGE_BYTES = 8 << 10
"""What decode.vyre has in shared memory beside its tiles, and the driver's own share."""


class Tiling(NamedTuple):
    file: str
    subgroups: int
    tile: int
    """Keys or values."""
    stages: int
    resident: int
    is_split: bool
    """Whether each segment has a workgroup of its own."""
    slices: int = 1
    """The workgroups of a cluster, which share one segment."""

    @property
    def rows(self) -> int:
        return 16 * self.subgroups if self.file == "portable" else 16


class Plan(NamedTuple):
    attention: vy.Kernel
    gain: float
    grid: tuple[int, int]
    combine: vy.Kernel | None


def is_decode(problem: Problem) -> bool:
    return problem.queries * problem.group <= _MOST_DECODE_ROWS


def launch(
    problem: Problem,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    page_table: Any,
    spans: Spans,
    stream: object,
) -> None:
    page = k.shape[2] if problem.is_paged else 0
    attention, gain, grid, combine = plan(problem, page)
    if combine is None:
        attention(gain, q, k, v, out, lse, None, page_table, *spans, grid=grid, stream=stream)
        return
    shape = problem.batch, problem.heads, problem.queries, grid[1], problem.head + 4
    columns = problem.batch * problem.heads * problem.queries * problem.head
    memory, stream = scratch(problem, shape, (q, k, v, out, lse, page_table, *spans), stream)
    with memory as parts:
        attention(gain, q, k, v, out, None, parts, page_table, *spans, grid=grid, stream=stream)
        combine(parts, out, lse, grid=ceil_div(columns, _COMBINED_COLUMNS), stream=stream)


def choose(problem: Problem) -> Tiling:
    row_bytes, room = ceil_div(problem.head, 64) * 128, problem.target.max_shared_bytes
    if is_decode(problem):
        tiling = Tiling("decode", 8, 128, 3, 2, False)
        if 3 * 128 * row_bytes + 16 * row_bytes + _EXCHANGE_BYTES > room:
            tiling = Tiling("decode", 4, 64, 2, 1, False)
    elif problem.head <= 128:
        tiling = Tiling("portable", 4, 64, 3, 2, False)
    else:
        tiling = Tiling("portable", 4, 32, 3, 1, False)
    segments, workgroups = _segments(problem), _workgroups(problem, tiling)
    size = 4 * problem.batch * problem.heads * problem.queries * segments * (problem.head + 4)
    fits = 1 < segments <= _MOST_GRID_Y and size <= _MOST_SCRATCH_BYTES
    is_split = fits and not problem.is_cpu and 2 * workgroups < 3 * problem.multiprocessors
    if is_decode(problem) and problem.head <= 128 and problem.is_hopper_gpu:
        tiling = _decode_on_hopper(problem, workgroups * (segments if is_split else 1)) or tiling
    return tiling._replace(is_split=is_split)


def _decode_on_hopper(problem: Problem, workgroups: int) -> Tiling | None:
    """For too few workgroups to fill the GPU, and for more than it holds at once."""
    is_narrow = problem.head <= 64
    slices = 4 if is_narrow else 8
    can_spread = problem.queries == 1 and problem.group <= _MOST_SPREAD_ROWS and problem.is_aligned
    if can_spread and workgroups * slices <= problem.multiprocessors:
        return Tiling("decode_spread", 8, 128, 2, 2, False, slices)
    if workgroups > 2 * problem.multiprocessors:
        return Tiling("decode", 4, 64, 4, 4, False) if is_narrow else Tiling("decode", 4, 64, 3, 3, False)
    return None


def constants(problem: Problem, page: int, tiling: Tiling) -> dict[str, Any]:
    return {
        "T": problem.type,
        "HEAD": problem.head,
        "IS_ALIGNED": problem.is_aligned and not problem.is_cpu,  # One kernel serves the CPU as well as two.
        "PAGE": page,
        "ROWS": tiling.rows,
        "SUBGROUPS": tiling.subgroups,
        "TILE": tiling.tile,
        "STAGES": tiling.stages,
        "RESIDENT": tiling.resident,
        "UNROLLED": not problem.is_cpu,
        "SLICES": tiling.slices,
    }


@lru_cache(maxsize=4096)
def plan(problem: Problem, page: int) -> Plan:
    tiling = choose(problem)
    # A variant for the arrays' layout shortens the prologue, which counts only in a short kernel.
    kernel = partial(programs.kernel, device=problem.device, variants=is_decode(problem))
    attention = kernel(tiling.file, "attention", **constants(problem, page, tiling))
    if not tiling.is_split:
        return Plan(attention, problem.gain, (_workgroups(problem, tiling), 1), None)
    segments = _segments(problem)
    at_once = 4 if segments <= 8 else 16
    combine = kernel("combine", "combine", T=problem.type, HEAD=problem.head, AT_ONCE=at_once)
    return Plan(attention, problem.gain, (_workgroups(problem, tiling), segments), combine)


def _workgroups(problem: Problem, tiling: Tiling) -> int:
    tiles = ceil_div(problem.queries * problem.group, tiling.rows)
    return problem.batch * problem.key_heads * tiles * tiling.slices


def _segments(problem: Problem) -> int:
    """The most that a sequence's keys can reach into."""
    return max(1, ceil_div(problem.keys + (_SEGMENT - 1 if problem.has_dropped_keys else 0), _SEGMENT))
