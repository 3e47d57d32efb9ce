"""What a function does besides giving results, and what keeps a kernel from being cut."""

from __future__ import annotations

import attrs

from vyre_py.errors import Finding, Span, ValidationError
from vyre_py.ir import typed as t

GRID_IDS = ("global_id", "workgroup_id", "num_workgroups")
_COSTLY = 64
"""What a division, a root or a math function counts for: too much to do twice."""


def cannot_cut(reason: str, fix: str, span: Span | None) -> ValidationError:
    return ValidationError([Finding("cannot-cut", f"this kernel cannot be cut: {reason}", fix, span)])


@attrs.define
class Effects:
    """Of a function, with all that it calls."""

    cost: int = 0
    may_stop: bool = False
    prints: bool = False
    loops: bool = False
    indexes: bool = False
    """Whether it has an access that may be out of range."""
    sees_grid: bool = False


def operation_cost(node: t.Operation) -> int:
    is_costly = node.library is not None or node.op.name in ("div", "rem", "sqrt")
    return node.operand_type.lanes * (_COSTLY if is_costly else 1)


def is_fixed_lane(node: t.Lane) -> bool:
    return isinstance(node.index, t.Constant) and 0 <= node.index.value < node.vector.type.lanes


class Survey:
    """Finds the effects of functions, and refuses any in which threads work together."""

    def __init__(self) -> None:
        self._known: dict[t.Function, Effects] = {}

    def effects(self, function: t.Function) -> Effects:
        if function not in self._known:
            self._known[function] = effects = Effects()
            for node in t.walk(*function.body):
                if not isinstance(node, (t.Read, t.Constant)):
                    self._note(node, effects)
        return self._known[function]

    def _note(self, node: t.Node, effects: Effects) -> None:
        refuse_joint_work(node)
        match node:
            case t.Operation():
                effects.cost += operation_cost(node)
            case t.Call():
                inner = self.effects(node.function)
                effects.cost += inner.cost
                effects.may_stop |= inner.may_stop
                effects.prints |= inner.prints
                effects.loops |= inner.loops
                effects.indexes |= inner.indexes
                effects.sees_grid |= inner.sees_grid
            case t.For() | t.While():
                effects.cost += _COSTLY
                effects.loops |= isinstance(node, t.While) or node.unrolled is None
            case t.Assert():
                effects.may_stop = True
            case t.Print():
                effects.prints = True
            case t.Reference():
                effects.indexes |= bool(node.indices)
            case t.Lane():
                effects.indexes |= not is_fixed_lane(node)
            case t.Builtin():
                effects.sees_grid |= node.name in GRID_IDS


def refuse_joint_work(node: t.Node) -> None:
    if what := _joint_work(node):
        fix = "move what threads do together into a kernel of its own, or compile this one whole"
        raise cannot_cut(f"{what} makes its threads depend on each other", fix, node.span)


def _joint_work(node: t.Node) -> str | None:
    match node:
        case t.Operation() if node.op.group in ("subgroup", "workgroup"):
            return f"`{node.op.name}`"
        case t.Atomic():
            return f"`{node.op.name}`"
        case t.Special():
            return f"`{node.intrinsic.name}`"
        case t.Barrier():
            return "a barrier"
        case t.Fence():
            return "a fence"
        case t.DeclareArray() if node.storage.space == "shared":
            return f"the shared array `{node.storage.name}`"
    return None
