"""Prepares a kernel to be cut: unrolls its loops, and turns its `var` arrays into values.

A call stays whole, unless it needs what only the kernel has: a `var` array, or its place in the grid.
"""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.gate import folding
from vyre_py.ir import typed as t
from vyre_py.ir.limits import MAX_EXPANDED_NODES
from vyre_py.ir.numbers import Number
from vyre_py.ir.ops import OPS
from vyre_py.ir.types import BOOL, U64
from vyre_py.mir.nodes import Function, Instruction, Value, constant
from vyre_py.mir.opcodes import Place
from vyre_py.mir.passes.loops import Unroller
from vyre_py.mir.passes.predicate import MERGE
from vyre_py.mir.traits import TraitAnalysis, cannot_cut, places
from vyre_py.mir.variables import VariableRewriter


def expand(function: Function, analysis: TraitAnalysis) -> Function:
    if function.ops.isdisjoint({"block", "if", "for", "loop", "zero", "with_lane"}):
        calls = {step.data.function for step in function.body if step.op == "call"}
        if not any(analysis.function(callee).sees_grid for callee in calls):
            return function
    return _Expander(function, analysis).rewrite(function)


class _Expander(VariableRewriter, Unroller):
    """Each element of an array is a variable, from its first use on."""

    def __init__(self, kernel: Function, analysis: TraitAnalysis) -> None:
        super().__init__()
        self._kernel = kernel
        self._analysis = analysis
        self._arrays: dict[t.Storage, tuple[object, int]] = {}
        """What marks the elements of an array's latest declaration, and the depth of that."""
        self._copied = 0

    def copy(self, body: Sequence[Instruction] | None) -> None:
        self._copied += 1 + len(body or ())
        if self._copied > MAX_EXPANDED_NODES + len(self._kernel.body):
            reason = f"it has more than {MAX_EXPANDED_NODES:,} nodes once it is unrolled"
            raise cannot_cut(reason, "move repeated work into a function with a plain loop", self.span)
        super().copy(body)

    def copy_for(self, old: Instruction) -> None:
        (self.copy_loop if old.data.unrolled is None else super().copy_for)(old)

    def copy_loop(self, old: Instruction) -> None:
        self._analysis.function(self._kernel)  # A barrier is the better reason: no unrolling mends it.
        fix = "write `unroll for` with constant bounds, or move the loop into a function of plain values"
        raise cannot_cut("it has a loop", fix, old.span)

    def copy_instruction(self, old: Instruction) -> None:
        traits, args = self._analysis.traits(old), self.values(old.args)
        is_private = any(place.storage.space == "private" for place in places(old))
        if old.op == "call" and (is_private or traits.sees_grid):
            self.bind(old.results, self.copy_function(old.data.function, args))
        elif old.op == "zero":
            self._arrays[old.data] = object(), self.depth
        elif is_private:
            self._access(old, args[:-1], args[-1])
        elif old.op == "with_lane":
            self.bind(old.results, [self._with_lane(*args)])
        elif (known := _evaluated(old, args)) is not None:
            self.bind(old.results, [constant(old.result.type, known)])
        else:
            super().copy_instruction(old)

    def _lanes(self, value: Value) -> list[Value]:
        if value.type.lanes == 1:
            return [value]
        indices = [constant(U64, k) for k in range(value.type.lanes)]
        return [self.emit("lane", (value, index), (value.type.element,))[0] for index in indices]

    def _with_lane(self, vector: Value, index: Value, value: Value) -> Value:
        self.emit("lane", (vector, index), (value.type,))  # It faults where the assignment would.
        lanes = []
        for position, old in enumerate(self._lanes(vector)):
            is_chosen = self.emit("eq", (index, constant(index.type, position)), (BOOL,), MERGE)[0]
            lanes.append(self.emit("select", (is_chosen, value, old), (value.type,), MERGE)[0])
        return self.emit("vector", lanes, (vector.type,))[0]

    def _access(self, access: Instruction, indices: Sequence[Value], value: Value) -> None:
        """`value` is what is stored, or what a load gives where it is out of range."""
        lanes = self._lanes(value)
        for lane, key in enumerate(self._elements(access.data.layout[0], indices, len(lanes))):
            if key and access.op == "store":
                self.assign(key, lanes[lane])
            elif key:
                lanes[lane] = self.variables[key]
        if access.op == "load":
            self.bind(access.results, self.emit("vector", lanes, (value.type,)) if lanes[1:] else lanes)

    def _elements(self, place: Place, indices: Sequence[Value], count: int) -> list[object]:
        """The variable of each lane, or None if it is out of range."""
        name, type = place.storage.name, place.storage.type
        known = [index.known for index in indices if index.known is not None]
        if len(known) < len(indices):
            fix = "index it with constants or an `unroll for`, or move the array and its uses into a function"
            raise cannot_cut(f"the array `{name}` has an index that is not a constant", fix, self.span)
        (mark, depth), keys = self._arrays[place.storage], list[object]()
        for position in [(*known[:-1], known[-1] + lane) for lane in range(count)]:
            outside = [not 0 <= k < extent for k, extent in zip(position, type.shape or (), strict=True)]
            if (True, False) in zip(outside, place.guards, strict=True):
                reason = f"this access to `{name}` is always out of range"
                raise cannot_cut(reason, "correct the index", self.span)
            keys.append(None if any(outside) else (mark, position))
            if keys[-1] and keys[-1] not in self.variables:
                self.declare(keys[-1], constant(type.element, 0), depth)
        return keys


def _evaluated(instruction: Instruction, args: Sequence[Value]) -> Number | None:
    """The result, if the gate would take it for a constant. An index may come from a table, say."""
    op, given = OPS.get(instruction.op), args[:-1] if instruction.op == "load" else args
    known = tuple([t.Constant(None, arg.type, arg.known) for arg in given if arg.known is not None])
    if len(known) < len(given) or len(instruction.results) != 1:
        return None
    type = instruction.result.type
    if instruction.op == "load":
        reference = t.Reference(None, instruction.data.layout[0].storage, known)
        return folding.evaluate(t.Element(None, type, reference))
    if op is None:
        return None
    return folding.evaluate(t.Operation(None, type, op, args[op.operands.index("T")].type, known))
