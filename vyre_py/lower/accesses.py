"""The steps that touch memory or report to the host, with the order that they must keep."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vyre_py.errors import Span
from vyre_py.ir import typed as t
from vyre_py.ir.types import ValueType
from vyre_py.lower.branches import State
from vyre_py.lower.effects import Effects, cannot_cut
from vyre_py.lower.steps import Graph, Step, Value


class Place(NamedTuple):
    """A kernel's buffer, a table or a `var` array, with the indices given so far."""

    storage: t.Storage
    indices: tuple[Value, ...]

    @property
    def is_writable(self) -> bool:
        return self.storage.space == "global" and self.storage.type.access != "in"


class Accesses:
    def __init__(self, graph: Graph, state: State, bounds: str, name_of: Callable[[t.Storage], str]) -> None:
        self._graph = graph
        self._state = state
        self._can_fault = bounds != "zero"
        self.name_of = name_of
        self._last_store: dict[t.Storage, tuple[Step, ...]] = defaultdict(tuple)
        self._loads_since: dict[t.Storage, dict[Step, None]] = defaultdict(dict)
        self._last_stop: tuple[Step, ...] = ()
        self._last_report: tuple[Step, ...] = ()
        self.certain: list[tuple[Place, Step]] = []
        """The accesses to writable buffers that every thread makes."""

    def spell(self, place: Place, args: list[Value]) -> str:
        """A template for `place`, whose indices join `args`."""
        text = self.name_of(place.storage)
        for index in place.indices:
            text += f"[{{{len(args)}}}]"
            args.append(index)
        return text

    def add(
        self,
        step: Step,
        types: Sequence[ValueType],
        effects: Effects,
        read: Sequence[Place] = (),
        written: Sequence[Place] = (),
    ) -> tuple[Value, ...]:
        """Adds a step, guarded and ordered as far as what it does asks for."""
        changing = [place.storage for place in read if place.is_writable]
        reports = effects.may_stop or effects.prints
        step.is_kept = bool(written) or reports or (effects.indexes and self._can_fault)
        step.names += tuple([self.name_of(place.storage) for place in (*read, *written)])
        if changing or written or reports:
            step.cost = None
        if step.is_kept or changing or effects.loops:
            after = [*self._last_stop, *(self._last_report if reports else ())]
            for storage in changing:
                after += self._last_store[storage]
            for place in written:
                after += [*self._last_store[place.storage], *self._loads_since.pop(place.storage, ())]
            step.guard, step.after = self._state.guard(), tuple(dict.fromkeys(after))
        step = self._graph.add(step, types, share=not (written or reports))
        for storage in changing:
            self._loads_since[storage][step] = None
        for place in written:
            self._last_store[place.storage] = (step,)
        if reports:
            self._last_report = (step,)
        if effects.may_stop:
            self._last_stop = (step,)
        return step.results

    def load(self, place: Place, type: ValueType, fill: Value | None, span: Span | None) -> Value:
        args: list[Value] = []
        row = self.spell(Place(place.storage, place.indices[:-1]), args)
        index = f"{{{len(args)}}}"
        args.append(place.indices[-1])
        if fill:
            template = f"load_or({row}, {index}, {{{len(args)}}})"
            args.append(fill)
        else:
            template = f"{row}[{index}]" if type.lanes == 1 else f"load({row}, {index}, {type.lanes})"
        step = Step(template, tuple(args), span, int(bool(fill) or type.lanes > 1), is_load=True)
        results = self.add(step, (type,), Effects(indexes=not fill), read=[place])
        self._note_certain(place, results[0].step)
        return results[0]

    def store(self, place: Place, value: Value, span: Span | None) -> None:
        name, is_wide = self.name_of(place.storage), value.type.lanes > 1
        template = f"store({name}, {{0}}, {{1}})" if is_wide else f"{name}[{{0}}] = {{1}}"
        step = Step(template, (*place.indices, value), span, int(is_wide))
        self.add(step, (), Effects(indexes=True), written=[place])
        self._note_certain(place, step)

    def _note_certain(self, place: Place, step: Step | None) -> None:
        if step and place.is_writable and step.guard is None:
            self.certain.append((place, step))

    def positions(self, place: Place, lanes: int, may_miss: bool, span: Span | None) -> list[int | None]:
        """Where each lane of an access lies in a `var` array, or None if it is out of range."""
        name, shape = place.storage.name, place.storage.type.shape or ()
        if any(index.step for index in place.indices):
            fix = "index it with constants or an `unroll for`, or move the array and its uses into a function"
            raise cannot_cut(f"the array `{name}` has an index that is not a constant", fix, span)
        *outer, last = [int(index.known or 0) for index in place.indices]
        found: list[int | None] = []
        for lane in range(lanes):
            indices = list(enumerate([*outer, last + lane]))
            inside = all(0 <= index < shape[axis] for axis, index in indices)
            found.append(sum(i * math.prod(shape[axis + 1 :]) for axis, i in indices) if inside else None)
        if None in found and self._can_fault and not may_miss:
            raise cannot_cut(f"this access to `{name}` is always out of range", "correct the index", span)
        return found
