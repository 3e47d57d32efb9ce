"""The steps that need no memory, and more than an operation's arithmetic."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np

from vyre_py.errors import Span
from vyre_py.ir.signature import Site
from vyre_py.ir.status import printed_line, site_fault
from vyre_py.reference.arithmetic.conversions import convert
from vyre_py.reference.kernel.code import Code, Scope
from vyre_py.reference.kernel.threads import Geometry, Threads
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.scheduling.scheduler import Scheduler
from vyre_py.reference.values import Array, Function, bits_of, spread


def same(value: Array) -> Array:
    return value


def builtin(name: str, axis: int, batch: Batch) -> Array:
    value = batch.threads.builtin(name, axis)
    return value if len(value) == 1 or batch.active is batch.threads.everyone else value[batch.active]


def vector(lanes: int, *values: Array) -> Array:
    if len(values) == 1:
        return values[0][None].repeat(lanes, axis=0)
    threads = max(map(len, values))
    return np.array([spread(value, threads) for value in values])


def vector_sum(add: Function, vector: Array) -> Array:
    total: Array = reduce(add, np.atleast_2d(vector))
    return total


def enters_loop(start: Array, stop: Array, step: Array) -> Array:
    return (start < stop) & (step > 0)


def repeats_loop(current: Array, stop: Array, step: Array) -> Array:
    # The distance left is exact as an unsigned number, where `current + step` may wrap.
    return bits_of(stop - current) > bits_of(step)


def collective(function: Function, scope: Scope, batch: Batch, *operands: Array) -> Array:
    count = len(batch.active)
    result: Array = function(batch.threads.group_size(scope), *[spread(value, count) for value in operands])
    return result


def apply_library(code: Code, dtype: np.dtype[Any], caller: Batch, *operands: Array) -> Array:
    """Runs a function of the math library, which takes and gives `dtype`, with a thread for each lane."""
    width = max(operand.shape[-1] for operand in operands)
    arguments = [convert(dtype, spread(operand, width)).ravel() for operand in operands]
    count = len(arguments[0])
    threads = Threads(Geometry((1, 1, 1), (count, 1, 1), 1), np.zeros(1, np.int64))
    batch = Batch(code, threads, {})
    (result,) = Scheduler(batch, arguments, watchdog=None, straggler=None).run()
    caller.work += batch.work
    return convert(operands[0].dtype, spread(result, count)).reshape(*operands[0].shape[:-1], width)


def barrier(scope: Scope, batch: Batch) -> None:
    if batch.detector and scope == "grid":
        batch.detector.order.grid_barrier(batch.active)
    elif batch.detector:
        batch.detector.order.barrier(batch.threads.group_size(scope), batch.active)


def fence(acquires: bool, releases: bool, batch: Batch) -> None:
    if batch.detector:
        batch.detector.order.fence(batch.active, acquires, releases)


def async_fence(batch: Batch) -> None:
    if batch.detector:
        batch.detector.async_fence(batch.active)


def require(site: Site, span: Span | None, batch: Batch, holds: Array) -> None:
    if not holds.all():
        raise site_fault(site, span, batch.threads.global_id(batch.active[holds.argmin()]))


def print_lines(site: Site, batch: Batch, *values: Array) -> None:
    count = len(batch.active)
    lanes = [lane for value in values for lane in np.atleast_2d(bits_of(spread(value, count))).tolist()]
    batch.work += count * (3 + sum(type.lanes * (60 if type.is_float else 3) for type in site.types))
    if batch.on_print:
        for thread in range(count):
            batch.on_print(printed_line(site, [lane[thread] for lane in lanes]))
