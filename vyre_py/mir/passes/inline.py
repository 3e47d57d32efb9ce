"""Inlines every call, but for those of functions that are made of carry chains.

Field arithmetic calls a few of those thousands of times. Lowering each call anew would take longer than
assembling the result, so such a function is lowered once for each set of facts about its arguments, and LLVM
inlines it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from vyre_py.ir.types import BOOL
from vyre_py.mir.nodes import FALSE, Function, Instruction, Value, walk
from vyre_py.mir.opcodes import PURE, Call
from vyre_py.mir.ranges import Facts
from vyre_py.mir.rewriter import Rewriter

CHAIN_OPS = frozenset({"add_carry", "sub_borrow"})
_NEED_A_KERNEL = frozenset({"builtin", "length", "extent"})


def inline_calls(function: Function, keep_chains: bool) -> Function:
    return _Inliner(keep_chains).rewrite(function) if "call" in function.ops else function


def product_in(value: Value) -> Instruction | None:
    """The product of which `value` is a half, if a carry chain that adds it can multiply by itself."""
    source = value.source
    return source if source and source.op in ("mul", "mul_hi") and value.type.kind == "unsigned" else None


def range_of_sum(name: str, a: Value, b: Value, carry: Value) -> Facts | None:
    """The range of the result, if nothing can be carried out of it."""
    if a.type.is_signed:
        return None
    least, most = b.facts.low + carry.facts.low, b.facts.high + carry.facts.high
    if name == "sub":
        least, most = -most, -least
    total = Facts(a.facts.low + least, a.facts.high + most)
    return total if total.within(0, a.type.max) else None


class _Inliner(Rewriter):
    def __init__(self, keep_chains: bool) -> None:
        super().__init__({"call": _Inliner._call}, dict.fromkeys(CHAIN_OPS, _Inliner._with_carry))
        self._keep_chains = keep_chains
        self._ops_of = cache(self._find_ops)
        self._variants: dict[object, Function] = {}

    def _with_carry(self, step: Instruction) -> Sequence[Value] | None:
        """The range of a sum must be known here, since it chooses the variants of later calls."""
        total = range_of_sum(step.op[:3], *step.args)
        # The carry out of a product's low half stays, so that one instruction can make both halves.
        if not total or any(arg.made_by("mul") for arg in step.args):
            return None
        return self.assume(
            self.emit(step.op, step.args, self.types(step.results), final=True)[0], total
        ), FALSE

    def _call(self, instruction: Instruction) -> Sequence[Value]:
        call, args = instruction.data, instruction.args
        if not self._keep_chains or not self._is_chain(call.function) or any(map(product_in, args)):
            return self.copy_function(call.function, args)
        key = call.function, *[arg.facts for arg in args]
        if key not in self._variants:
            self._variants[key] = _specialised(call.function, args, len(self._variants))
        variant = self._variants[key]
        if any(map(product_in, variant.results)):
            return self.copy_function(call.function, args)
        given = [arg for arg in args if arg.known is None]
        data = Call(variant, tuple([arg.type for arg in given]), call.source)
        results = self.emit("call", given, [value.type for value in variant.results], data, final=True)
        pairs = list(zip(results, variant.results, strict=True))
        for result, inside in pairs:
            result.facts = inside.facts
        return [inside if inside.known is not None else result for result, inside in pairs]

    def _is_chain(self, function: Function) -> bool:
        """Whether it is straight-line integer code with a chain, and no carry can enter or leave it."""
        ops = self._ops_of(function)
        ends = (*function.parameters, *function.results)
        return ops is not None and not ops.isdisjoint(CHAIN_OPS) and all(v.type is not BOOL for v in ends)

    def _find_ops(self, function: Function) -> set[str] | None:
        """All that it does, or None if that is more than computing with integers."""
        ops: set[str] = set()
        values = [*function.parameters, *(value for step in walk(function.body) for value in step.results)]
        for instruction in function.body:
            inner = self._ops_of(instruction.data.function) if instruction.op == "call" else {instruction.op}
            if inner is None or not inner <= PURE - _NEED_A_KERNEL:
                return None
            ops |= inner
        return None if any(value.type.is_float for value in values) else ops


def _specialised(function: Function, args: Sequence[Value], number: int) -> Function:
    inliner = _Inliner(keep_chains=False)
    own = [inliner.new_value(arg.type, arg.facts) if arg.known is None else arg for arg in args]
    results = inliner.copy_function(function, own)
    return inliner.finish(f"{function.name}.{number}", [arg for arg in own if arg.known is None], results)
