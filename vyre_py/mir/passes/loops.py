"""Replaces each `for` with copies of its body, a plain loop, or both."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vyre_py.ir.types import I32, U32, U64
from vyre_py.mir.bits import bits_of
from vyre_py.mir.nodes import FALSE, Function, Instruction, Value, constant
from vyre_py.mir.ranges import Facts, wrapped
from vyre_py.mir.rewriter import Rewriter

_MOST_PLAIN_STEP = 1 << 24

_Values = Sequence[Value]


def unroll_loops(function: Function) -> Function:
    return Unroller().rewrite(function) if "for" in function.ops else function


class Unroller(Rewriter):
    def copy_for(self, old: Instruction) -> None:
        start, stop, step, *carried = self.values(old.args)
        values = old.data.unrolled
        if start.known is not None and stop.known is not None and step.known and step.known > 0:
            is_one_round = stop.known - start.known <= old.data.factor * step.known
            values = range(start.known, stop.known, step.known) if is_one_round else values
        if values is None:
            self.bind(old.results, self._rolled(old, start, stop, step, carried))
            return
        for value in values:
            if self.is_reachable:
                carried = self._iteration(old, constant(start.type, value), carried)
        self.bind(old.results, carried)

    def _iteration(self, loop: Instruction, variable: Value, carried: _Values) -> list[Value]:
        """Copies the body once, and returns what it hands on."""
        self.bind(loop.parameters, [variable, *carried])
        body = loop.body or []
        ends = bool(body) and body[-1].op == "next"
        self.copy(body[:-1] if ends else body)
        self.span = loop.span or self.span
        return self.values(body[-1].args) if ends else list(carried)

    def _rolled(self, loop: Instruction, start: Value, stop: Value, step: Value, carried: _Values) -> _Values:
        """Never runs past `stop`, even where adding the step would wrap."""
        type, factor = start.type, loop.data.factor
        if type.bits == 64 and all(bound.facts.within(0, U32.max // 2) for bound in (start, stop, step)):
            start, stop, step = (self.convert(bound, U32) for bound in (start, stop, step))
        enters = self.all_of(self.op("lt", start, stop), self.op("ge", step, 1))
        if enters is FALSE:
            return carried
        multiple = min(start.facts.multiple, step.facts.multiple)
        inside = wrapped(start.type, Facts(start.facts.low, stop.facts.high - 1, multiple))
        may_wrap = inside.high + step.facts.high > start.type.max
        keep_rolled = factor == 1 or (step.known or 0) > _MOST_PLAIN_STEP

        def advance(state: _Values) -> _Values:
            current = self.assume(state[0], inside)
            carried = self._iteration(loop, self.convert(current, type), state[1:])
            return [self.op("add", current, step), *carried]

        with self.block([value.type for value in carried]) as after:
            self.exit_unless(enters, after, carried)
            step = self.assume(step, step.facts._replace(low=max(step.facts.low, 1)))
            if factor > 1 or _may_be_miscounted(start, stop, step, may_wrap):
                copies, trips = max(factor, 1), self._trips(start, stop, step)
                state = self._repeat(
                    self.op("div", trips, copies), copies, advance, [start, *carried], keep_rolled
                )
                self.exit(after, self._repeat(self.op("rem", trips, copies), 1, advance, state, False)[1:])
            with self.loop([start, *carried]) as state:
                following = advance(state) if self.is_reachable else state
                if may_wrap:
                    goes_on = self.op(
                        "gt", self._distance(self.assume(state[0], inside), stop), bits_of(self, step)
                    )
                else:
                    goes_on = self.op("lt", following[0], stop)
                self.exit_unless(goes_on, after, following[1:])
                self.next(following, keep_rolled)
        return after.results

    def _distance(self, low: Value, high: Value) -> Value:
        return self.op("sub", bits_of(self, high), bits_of(self, low))

    def _trips(self, start: Value, stop: Value, step: Value) -> Value:
        later = self.op("div", self.op("sub", self._distance(start, stop), 1), bits_of(self, step))
        return self.convert(self.op("add", later, 1), U64 if later.type is U64 else U32)

    def _repeat(
        self,
        times: Value,
        copies: int,
        advance: Callable[[_Values], _Values],
        state: _Values,
        keep_rolled: bool,
    ) -> _Values:
        if times.known == 0:
            return state
        with self.block([value.type for value in state]) as done:
            self.exit_unless(self.op("ne", times, 0), done, state)
            with self.loop([times, *state]) as (left, *state):
                for _ in range(copies):
                    state = advance(state)
                remaining = self.op("sub", left, 1)
                self.exit_unless(self.op("ne", remaining, 0), done, state)
                self.next([remaining, *state], keep_rolled)
        return done.results


def _may_be_miscounted(start: Value, stop: Value, step: Value, may_wrap: bool) -> bool:
    """ptxas gets the trips wrong if a constant step is huge or wraps, or if `stop - start` overflows."""
    if step.known is None:
        return False
    may_overflow = start.type is I32 and stop.facts.high - start.facts.low > I32.max
    return may_wrap or may_overflow or step.known > _MOST_PLAIN_STEP
