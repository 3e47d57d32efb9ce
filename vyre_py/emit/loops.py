"""The three forms of `for`: rolled, unrolled by a factor, and unrolled in full."""

from __future__ import annotations

from collections.abc import Callable

from vyre_py.emit.conversions import bits_of
from vyre_py.emit.integers import binary, both, compare, resize
from vyre_py.emit.values import Value, constant
from vyre_py.emit.writer import Label, Writer
from vyre_py.ir.types import I32, U32, U64, ValueType
from vyre_py.lower.facts import Facts, wrapped

Iteration = Callable[[Value], None]
"""Writes the body once, for a value of the loop's variable."""

_MOST_PLAIN_STEP = 1 << 24


def unrolled(w: Writer, type: ValueType, values: range, iteration: Iteration) -> None:
    for value in values:
        if w.is_reachable:
            iteration(constant(type, value))


def rolled(w: Writer, bounds: list[Value], factor: int, iteration: Iteration, after: Label) -> None:
    """Runs over `start, stop, step`, and never past `stop`, even where adding the step would wrap."""
    type = bounds[0].type
    first, end, stride = (bound.known for bound in bounds)
    if first is not None and end is not None and stride and stride > 0 and end - first <= factor * stride:
        unrolled(w, type, range(first, end, stride), iteration)
        return
    if type.bits == 64 and all(bound.facts.within(0, U32.max // 2) for bound in bounds):
        bounds = [resize(w, bound, U32) for bound in bounds]
    start, stop, step = bounds
    enters = both(w, compare(w, "lt", start, stop), compare(w, "ge", step, 1))
    if enters.known == 0:
        return
    w.leave_unless(enters, after)
    step = Value(step.ref, step.type, step.facts._replace(low=max(step.facts.low, 1)))
    multiple = min(start.facts.multiple, step.facts.multiple)
    inside = wrapped(start.type, Facts(start.facts.low, stop.facts.high - 1, multiple))
    variable = w.slot(start.type)
    w.set(variable, start)

    def advance() -> tuple[Value, Value]:
        current = w.get(variable, inside)
        iteration(resize(w, current, type))
        following = binary(w, "add", current, step)
        w.set(variable, following)
        return current, following

    may_wrap = inside.high + step.facts.high > start.type.max
    if factor > 1 or _may_be_miscounted(start, stop, step, may_wrap):
        distance = binary(w, "sub", bits_of(w, stop), bits_of(w, start))
        trips = binary(w, "add", binary(w, "div", binary(w, "sub", distance, 1), bits_of(w, step)), 1)
        trips = resize(w, trips, U64 if trips.type is U64 else U32)
        copies = max(factor, 1)
        _repeat(w, binary(w, "div", trips, copies), copies, advance, keep_rolled=factor == 1)
        _repeat(w, binary(w, "rem", trips, copies), 1, advance)
        return
    again = w.label()
    w.enter(again)
    current, following = advance()
    if may_wrap:
        goes_on = compare(w, "gt", binary(w, "sub", bits_of(w, stop), bits_of(w, current)), bits_of(w, step))
    else:
        goes_on = compare(w, "lt", following, stop)
    w.branch(goes_on, again, after, keep_rolled=factor == 1)


def _may_be_miscounted(start: Value, stop: Value, step: Value, may_wrap: bool) -> bool:
    """ptxas gets the trips wrong if a constant step is huge or wraps, or if `stop - start` overflows."""
    if step.known is None:
        return False
    may_overflow = start.type is I32 and stop.facts.high - start.facts.low > I32.max
    return may_wrap or may_overflow or step.known > _MOST_PLAIN_STEP


def _repeat(
    w: Writer, times: Value, copies: int, advance: Callable[[], object], keep_rolled: bool = False
) -> None:
    if times.known == 0:
        return
    left, again = w.slot(times.type), w.label()
    w.set(left, times)
    with w.when(compare(w, "ne", times, 0)):
        w.enter(again)
        for _ in range(copies):
            advance()
        remaining, done = binary(w, "sub", w.get(left), 1), w.label()
        w.set(left, remaining)
        w.branch(compare(w, "ne", remaining, 0), again, done, keep_rolled)
        w.enter(done)
