"""Turns a trace into syntax that evaluates each step once, in the order in which Python made them.

A step is written into the expression that uses it where that means the same. One that is used twice, or after
another statement, or that would pass an effect, is held in a `let` at the place where it was made.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from vyre_py.front.builder.caller import misuse
from vyre_py.front.builder.trace import Block, Branch, Statement, Step, Test, Trace
from vyre_py.ir import nodes as n
from vyre_py.ir.limits import MAX_EXPRESSION_DEPTH, MAX_NODES, deep_recursion

_DEEPEST_UNNAMED = MAX_EXPRESSION_DEPTH // 2


def assemble(trace: Trace) -> n.Program:
    with deep_recursion():
        items: Any = _Assembler(trace).block(trace.top)
    # A span would say that this is the program which that source spells.
    return n.Program(tuple(items))


class _Assembler:
    def __init__(self, trace: Trace) -> None:
        self.fresh_names = (name for k in count(1) if (name := f"_{k}") not in trace.names)
        self.uses: dict[Step, int] = {}
        self.used_in: dict[Step, int] = {}
        self.named: set[Step] = set()
        self.syntax: dict[Step, n.Expr] = {}
        self.depths: dict[Step, int] = {}
        self.sizes: dict[Step, int] = {}
        for entry in reversed(trace.log):
            if isinstance(entry, Step):
                self._place(entry)
            else:
                self._use(entry[0], 1, entry[1])

    def _use(self, operands: tuple[Step, ...], times: int, stretch: int) -> None:
        for operand in operands:
            if operand.node is None:
                self.uses[operand] = min(2, self.uses.get(operand, 0) + times)
                self.used_in[operand] = stretch

    def _place(self, step: Step) -> None:
        """Decides where a step goes, once all its uses are known."""
        if step not in self.uses:
            if step.nature == "effect":
                self._use(step.operands, 1, step.stretch)
        elif step.can_be_named and (self.uses[step] > 1 or self.used_in[step] != step.stretch):
            self.named.add(step)
            self._use(step.operands, 1, step.stretch)
        else:
            self._use(step.operands, self.uses[step], self.used_in[step])

    def block(self, block: Block, then: tuple[Step, ...] = ()) -> list[n.Stmt]:
        """The statements of `block`, which make ready the operands `then`."""
        statements: list[Any] = []
        steps: list[Step] = []
        for entry in block.entries:
            if isinstance(entry, Step):
                steps.append(entry)
                continue
            if isinstance(entry, Statement):
                statements += self._stretch(steps, entry.operands)
                blocks = [tuple(self.block(inner)) for inner in entry.blocks]
                statements.append(entry.make(self._operands(entry.operands), blocks))
            elif isinstance(entry, Branch):
                statements += self._stretch(steps, (entry.tests[0].condition,))
                statements += self._branch(entry)
            else:
                statements += self._stretch(steps, ())
                statements.append(self._loop(entry))
            steps = []
        return statements + self._stretch(steps, then)

    def _test(self, test: Test) -> tuple[list[n.Stmt], n.Arm]:
        prelude = self.block(test.prelude, (test.condition,))
        return prelude, n.Arm(self._operands((test.condition,))[0], tuple(self.block(test.body)), test.span)

    def _branch(self, branch: Branch) -> n.Block:
        tests = [self._test(test) for test in branch.tests]
        rest = tuple(self.block(branch.otherwise)) if branch.otherwise else ()
        arms: list[n.Arm] = []
        for prelude, arm in reversed(tests):
            arms.append(arm)
            if prelude or arm is tests[0][1]:
                rest, arms = (*prelude, n.If(tuple(arms[::-1]), rest, arm.span, branch.is_const)), []
        return rest

    def _loop(self, test: Test) -> n.While:
        prelude, arm = self._test(test)
        span = arm.span
        if not prelude:
            return n.While(arm.condition, arm.body, span)
        leave = n.If((n.Arm(n.Unary("!", arm.condition, span), (n.Break(span),), span),), (), span)
        return n.While(n.Literal(True, None, span), (*prelude, leave, *arm.body), span)

    def _stretch(self, steps: list[Step], then: tuple[Step, ...]) -> list[n.Stmt]:
        """The statements that must come before the one which evaluates `then`."""
        steps = [step for step in steps if step in self.uses or step.nature == "effect"]
        for step in steps:
            self._measure(step)
        if any(step.nature == "effect" for step in steps) and not self._keeps_order(steps, then):
            ordered = [step for step in steps if step.nature in ("reads", "effect") and step in self.uses]
            self.named.update([step for step in ordered if step.can_be_named])
        statements: list[n.Stmt] = []
        for step in steps:
            value = step.syntax(self._operands(step.operands))
            if step not in self.uses:
                statements.append(n.Evaluate(value, step.span))
            elif step in self.named:
                name = next(self.fresh_names)
                if step.is_constant:
                    statements.append(n.Const(name, None, value, step.span))
                else:
                    statements.append(n.Declare("let", (name,), None, value, step.span))
                value = n.Name(name, step.span)
            self.syntax[step] = value
        return statements

    def _measure(self, step: Step) -> None:
        depth = size = 1
        for operand in step.operands:
            depth = max(depth, 1 + self.depths.get(operand, 1))
            size += self.sizes.get(operand, 1)
        if size > MAX_NODES:
            message = f"written out, this expression has more than {MAX_NODES:,} parts"
            raise misuse(message, "give the parts that it repeats a type and a name with b.let", step.span)
        if depth > _DEEPEST_UNNAMED and step.can_be_named and step in self.uses:
            self.named.add(step)
        if step not in self.named:
            self.depths[step], self.sizes[step] = depth, size

    def _keeps_order(self, steps: list[Step], then: tuple[Step, ...]) -> bool:
        """Whether, written left to right, each load and effect would follow the effects that it followed."""
        roots = [step for step in steps if step in self.named or step not in self.uses]
        inner = set(steps).difference(roots)
        effects = steps[0].effects_before
        pending = [(step, False) for step in reversed([*roots, *[s for s in then if s in inner]])]
        while pending:
            step, operands_done = pending.pop()
            if not operands_done:
                inner.discard(step)
                pending.append((step, True))
                pending += [(operand, False) for operand in reversed(step.operands) if operand in inner]
            elif step.nature in ("reads", "effect"):
                if step.effects_before != effects:
                    return False
                effects += step.nature == "effect"
        return True

    def _operands(self, operands: Sequence[Step]) -> list[n.Expr]:
        return [self.syntax[step] if step.node is None else step.node for step in operands]
