"""The dependence graph of a kernel whose threads are independent: instructions, and the order they keep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import attrs

from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.ir import typed as t
from vyre_py.ir.effects import Effect
from vyre_py.ir.limits import deep_recursion
from vyre_py.mir.nodes import Instruction, Value
from vyre_py.mir.passes.expand import expand
from vyre_py.mir.passes.predicate import MERGE, predicate
from vyre_py.mir.pipeline import Pass, run_passes
from vyre_py.mir.traits import TraitAnalysis, cannot_cut, places, writable_buffers, written_buffers
from vyre_py.mir.translate import translate

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne", "min", "max", "mul_hi")
_NO_OPERATIONS = ("builtin", "vector", "lane")
_REPORTS = Effect.TRAPS | Effect.PRINTS


@attrs.define(eq=False, repr=False)
class Step(Instruction):
    guard: Value | None = None
    """Where this is false the step does not run, and its results are zero."""
    inputs: dict[Value, Step] = attrs.Factory(dict)
    """The step that makes each argument, and the guard, unless it is a constant or a parameter."""
    after: Sequence[Step] = ()
    """Earlier steps whose effects it must follow."""
    operations: int = 0
    """1 for an operator or a call of the source, 0 for anything else."""
    cost: int | None = 0
    """The operations that running it again takes, once inlined; None if it must run just once."""
    is_kept: bool = False
    """Whether it runs even if nothing uses its results."""


def registers(value: Value) -> int:
    """How many of 32 bits it takes."""
    return (value.type.size + 3) // 4


def flatten(kernel: CheckedKernel, bounds: str) -> tuple[list[Step], list[Value]]:
    """The steps that a kernel needs, in the order of its source, and its scalar parameters."""
    analysis = TraitAnalysis(bounds)
    graph = _DependenceGraph(analysis)
    passes: dict[str, Pass] = {
        "expand": partial(expand, analysis=analysis),
        "predicate": partial(predicate, keeps_condition=analysis.keeps_condition),
    }
    with deep_recursion():
        # A chunk checks its own indices.
        function = run_passes(translate(kernel, traps=False), passes)
        for instruction in function.body:
            graph.add(instruction)
    steps = graph.needed()
    _refuse_neighbours(steps, kernel.signature.workgroup[0])
    return steps, function.parameters


class _DependenceGraph:
    """Loads and calls too are made once, if nothing can have changed their results."""

    def __init__(self, analysis: TraitAnalysis) -> None:
        self._analysis = analysis
        self._steps: list[Step] = []
        self._makers: dict[Value, Step] = {}
        self._same: dict[Value, Value] = {}
        self._shared: dict[object, Step] = {}
        self._last_store: dict[t.Storage, list[Step]] = defaultdict(list)
        self._loads_since: dict[t.Storage, list[Step]] = defaultdict(list)
        self._last_trap: list[Step] = []
        self._last_report: list[Step] = []

    def add(self, instruction: Instruction) -> None:
        args = list(map(self._same.get, instruction.args, instruction.args))
        step = Step(instruction.op, args, instruction.results, instruction.data, instruction.span)
        if step.op == "guarded":
            (step.op, step.data), step.guard, step.args = step.data, args[0], args[1:]
        traits, writable = self._analysis.traits(step), writable_buffers(step)
        written = written_buffers(step) if writable else []
        reports = bool(traits.effects and traits.effects & _REPORTS)
        step.is_kept = bool(written) or reports or traits.may_fault
        if step.is_kept or writable or traits.loops:
            after = self._last_trap + (self._last_report if reports else [])
            after += [store for buffer in writable for store in self._last_store[buffer]]
            after += [load for buffer in written for load in self._loads_since.pop(buffer, ())]
            step.after = tuple(dict.fromkeys(after))
        if not (written or reports):
            earlier = self._shared.setdefault(_meaning(step), step)
            if earlier is not step:
                self._same.update(zip(step.results, earlier.results, strict=True))
                return
        used = [*step.args, step.guard] if step.guard else args
        step.inputs = {value: self._makers[value] for value in used if value in self._makers}
        step.operations = _is_operation(step)
        # A function that reads a buffer may make any number of loads.
        reads_given = step.op == "call" and places(step) and Effect.READS in traits.effects
        step.cost = None if writable or reports or reads_given else traits.cost
        self._steps.append(step)
        self._makers.update(dict.fromkeys(step.results, step))
        for buffer in writable:
            if buffer in written:
                self._last_store[buffer] = [step]
            else:
                self._loads_since[buffer].append(step)
        if reports:
            self._last_report = [step]
            if Effect.TRAPS in traits.effects:
                self._last_trap = [step]

    def needed(self) -> list[Step]:
        """The steps that are kept, and all that they use."""
        used: set[Step] = set()
        for step in reversed(self._steps):
            if step.is_kept or step in used:
                used.add(step)
                used.update(step.inputs.values())
        steps = [step for step in self._steps if step in used]
        for step in steps:
            step.after = [earlier for earlier in step.after if earlier in used]
        return steps


def _meaning(step: Step) -> object:
    """Equal for steps that give the same results."""
    data = step.data.layout if step.op == "load" else step.data
    args = frozenset(step.args) if step.op in _COMMUTATIVE else tuple(step.args)
    return step.op, data, args, step.guard, step.after, *[value.type for value in step.results[:1]]


def _is_operation(step: Step) -> bool:
    if step.op in ("load", "store"):
        return step.args[-1].type.lanes > 1 or step.data.node.fill is not None
    return step.op not in _NO_OPERATIONS and step.data is not MERGE


def _refuse_neighbours(steps: list[Step], reach: int) -> None:
    """Refuses a kernel that surely reads what another thread of the workgroup writes."""
    accesses = [
        (step, step.data.layout[0].storage, _offset(step.inputs.get(step.args[0])))
        for step in steps
        if step.op in ("load", "store") and step.guard is None and step.cost is None
    ]
    stored = {(storage, offset) for step, storage, offset in accesses if step.op == "store"}
    for step, storage, offset in accesses:
        gaps = range(1 - reach, reach)
        if (
            step.op == "load"
            and offset is not None
            and any((storage, offset + k) in stored for k in gaps if k)
        ):
            reason = f"this reads an element of `{storage.name}` that another thread writes"
            raise cannot_cut(reason, "write the results to another buffer", step.span)


def _offset(index: Step | None) -> int | None:
    """An index less `global_id.x`, if that is plainly a constant."""
    if index is None or index.op not in ("add", "sub"):
        return 0 if index and (index.op, index.data) == ("builtin", ("global_id", 0)) else None
    a, b = index.args[::-1] if index.op == "add" and index.args[1].known is None else index.args
    maker = index.inputs.get(a)
    if b.known is None or maker is None or maker.op != "builtin" or _offset(maker) is None:
        return None
    return b.known if index.op == "add" else -b.known
