"""What the chunker must know of an instruction, with all that it calls; and what it cannot cut."""

from __future__ import annotations

from typing import NamedTuple

from vyre_py.errors import Finding, Span, ValidationError
from vyre_py.ir import typed as t
from vyre_py.ir.effects import Effect
from vyre_py.ir.ops import OPS
from vyre_py.mir.nodes import Function, Instruction, walk
from vyre_py.mir.opcodes import CONTROL, OPCODES, Place

GRID_IDS = ("global_id", "workgroup_id", "num_workgroups")
_COSTLY = 64
"""What a loop, a division, a root or a math function counts for: too much to do twice."""


def cannot_cut(reason: str, fix: str, span: Span | None) -> ValidationError:
    return ValidationError([Finding("cannot-cut", f"this kernel cannot be cut: {reason}", fix, span)])


class Traits(NamedTuple):
    effects: Effect = Effect.NONE
    cost: int = 0
    """In operations on scalars."""
    may_fault: bool = False
    """Whether it has an index that must not be out of range."""
    loops: bool = False
    sees_grid: bool = False


def places(instruction: Instruction) -> list[Place]:
    layout = instruction.data.layout if instruction.op in ("load", "store", "call") else ()
    return [each for each in layout if isinstance(each, Place)] if Place in map(type, layout) else []


def written_buffers(instruction: Instruction) -> list[t.Storage]:
    if instruction.op != "call":
        return [instruction.data.layout[0].storage] if instruction.op == "store" else []
    pairs = zip(instruction.data.layout, instruction.data.source.parameters, strict=True)
    return [given.storage for given, own in pairs if isinstance(given, Place) and own.type.access != "in"]


def writable_buffers(instruction: Instruction) -> list[t.Storage]:
    """Those that it reads or writes, and that the kernel may change."""
    storages = [place.storage for place in places(instruction)]
    return [storage for storage in storages if storage.space == "global" and storage.type.access != "in"]


class TraitAnalysis:
    """Finds traits, and refuses whatever makes threads work together."""

    def __init__(self, bounds: str) -> None:
        self._lanes_fault = bounds != "zero"
        self._functions: dict[Function, Traits] = {}

    def function(self, function: Function) -> Traits:
        if function not in self._functions:
            effects, cost, flags = Effect.NONE, 0, [False] * 3
            for traits in map(self.traits, walk(function.body)):
                effects, cost = effects | traits.effects, cost + traits.cost
                flags = [a or b for a, b in zip(flags, traits[2:], strict=True)]
            self._functions[function] = Traits(effects, cost, *flags)
        return self._functions[function]

    def traits(self, instruction: Instruction) -> Traits:
        op, data = instruction.op, instruction.data
        # An index with no guard is a fault site.
        may_fault = any(False in place.guards for place in places(instruction))
        if op == "call":
            inner = self.function(data.function)
            return inner._replace(may_fault=True) if may_fault else inner
        if op in ("for", "loop"):
            return Traits(cost=_COSTLY, loops=op == "loop" or data.unrolled is None)
        if op in CONTROL:
            return Traits()
        _refuse_cooperation(instruction)
        if op in ("lane", "with_lane"):
            lanes, index = instruction.args[0].type.lanes, instruction.args[1].known
            is_fixed = index is not None and 0 <= index < lanes
            return Traits() if is_fixed else Traits(cost=lanes, may_fault=self._lanes_fault)
        cost = 0
        if op in OPS or op == "convert":
            is_costly = op in ("div", "rem", "sqrt") or (op in OPS and OPS[op].group == "math")
            cost = instruction.results[0].type.lanes * (_COSTLY if is_costly else 1)
        return Traits(OPCODES[op].effects, cost, may_fault, False, op == "builtin" and data[0] in GRID_IDS)

    def keeps_condition(self, instruction: Instruction) -> bool:
        """Whether it must not run in a thread that does not reach it."""
        traits = self.traits(instruction)
        reports = traits.effects & (Effect.TRAPS | Effect.PRINTS)
        return bool(reports or traits.may_fault or traits.loops or writable_buffers(instruction))


_COOPERATIVE = frozenset(
    op for op, row in OPCODES.items() if row.effects & (Effect.COLLECTIVE | Effect.ORDERS)
)


def _refuse_cooperation(instruction: Instruction) -> None:
    op = instruction.op
    if op in _COOPERATIVE:
        what = f"a {op}" if op in ("barrier", "fence") else f"`{op}`"
    elif op == "zero" and instruction.data.space == "shared":
        what = f"the shared array `{instruction.data.name}`"
    else:
        return
    fix = "move what threads do together into a kernel of its own, or compile this one whole"
    raise cannot_cut(f"{what} makes its threads depend on each other", fix, instruction.span)
