"""Calls of builtins and functions, and what the builder must know of each to keep it in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from vyre_py.front.builder import spelling
from vyre_py.front.builder.caller import misuse
from vyre_py.front.builder.trace import Nature, Step, Trace
from vyre_py.front.builder.values import Type, Value, operand
from vyre_py.ir import nodes as n
from vyre_py.ir.intrinsics import INTRINSICS
from vyre_py.ir.ops import NAMED_OPS, ORDERS, Op
from vyre_py.ir.types import VALUE_TYPES, ValueType


class Callee(NamedTuple):
    nature: Nature
    results: int = 1
    op: Op | None = None
    """Set for an operation that passes its context's type on to its operands."""


def _operation(op: Op) -> Callee:
    if op.effects.must_run:
        return Callee("effect", len(op.results))
    if op.effects:
        return Callee("costly")
    return Callee("plain" if op.group == "number" else "costly", len(op.results), op)


_TAKE_TEXT = ("assert", "trap", "print", "static_assert")
BUILTINS = {
    **{name: _operation(op) for name, op in NAMED_OPS.items()},
    **{
        name: Callee("costly") if row.gives_value else Callee("effect", 0) for name, row in INTRINSICS.items()
    },
    **dict.fromkeys(("len", "bitcast", "transposed", *VALUE_TYPES), Callee("plain")),
    **dict.fromkeys(("load", "load_or"), Callee("costly")),
    **dict.fromkeys(("store", "barrier", "subgroup_barrier", "fence", *_TAKE_TEXT), Callee("effect", 0)),
    "static_assert": Callee("plain", 0),
}
UNKNOWN = Callee("effect")


def is_writable(parameter: n.Parameter) -> bool:
    return bool(parameter.type.extents) and parameter.access != "in"


def describe(function: n.Function, known: Mapping[str, Callee]) -> Callee:
    """What a finished function may do."""
    has_effects = any(map(is_writable, function.parameters)) or any(
        (isinstance(node, n.Call) and known.get(node.name, UNKNOWN).nature == "effect")
        or (isinstance(node, n.Declare) and node.keyword == "shared")
        for node in n.walk(function)
    )
    return Callee("effect" if has_effects else "costly", len(function.results))


def call(trace: Trace, name: str, callee: Callee, args: tuple[object, ...]) -> Value | None:
    """The call's value. A call that has none becomes a statement."""
    operands = tuple([_argument(trace, name, arg) for arg in args])
    nature, span = callee.nature, trace.here()
    if trace.block is trace.top and nature != "plain" and (nature == "effect" or not callee.results):
        raise misuse(f"`{name}` is outside any kernel or function", "move it into `with b.kernel(...):`")
    if not callee.results:
        trace.effects += nature == "effect"
        trace.statement(operands, lambda parts, _: n.Evaluate(n.Call(name, tuple(parts), span), span))
        return None
    if name == "transposed" and len(operands) == 1:
        # Still memory, and no value.
        return Value(trace, trace.step("call", name, operands, rank=max(1, operands[0].rank)))
    if nature == "costly" and any(step.rank for step in operands):
        nature = "reads"
    return Value(
        trace, trace.step("call", name, operands, nature=nature, op=callee.op, results=callee.results)
    )


def _argument(trace: Trace, callee: str, given: object) -> Step:
    if not isinstance(given, (str, Type, ValueType)):
        return operand(trace, given)
    span, word = trace.here(), str(given)
    if callee in _TAKE_TEXT and isinstance(given, str):
        return trace.leaf(n.Text(word, span), span)
    if word in ORDERS or word in VALUE_TYPES or isinstance(given, Type) or callee == "bitcast":
        return trace.leaf(n.Name(spelling.name(word), span), span)
    fix = f"pass a value; only a type or a memory order ({', '.join(ORDERS)}) is given by name"
    raise misuse(f"`{callee}` cannot take the text {word[:80]!r}", fix)
