"""The record of what a builder was asked to compute, in the order in which Python asked."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import count
from typing import Literal

import attrs

from vyre_py.errors import Span
from vyre_py.front.builder.caller import Spans, misuse
from vyre_py.ir import nodes as n
from vyre_py.ir.ops import Op

Form = Literal["leaf", "copy", "unary", "binary", "call", "index", "table"]
Nature = Literal["plain", "costly", "reads", "effect"]
"""`plain` may be repeated and moved, `costly` only moved. The others keep their order among effects."""

_REPEATABLE_NODES = 12


@attrs.define(eq=False, repr=False)
class Block:
    entries: list[Entry] = attrs.Factory(list)
    is_open: bool = True


@attrs.define(eq=False, repr=False)
class Step:
    """One node of an expression. Any number of later steps and statements may use it."""

    form: Form
    word: str
    operands: tuple[Step, ...]
    span: Span
    scope: Block
    node: n.Expr | None = None
    """Set where the whole expression is so small and steady that each use simply repeats it."""
    size: int = 1
    nature: Nature = "plain"
    is_constant: bool = False
    is_untyped: bool = False
    """Whether its type comes from where it is used, as a literal's does."""
    is_variable: bool = False
    rank: int = 0
    """The axes still to be indexed, for memory."""
    results: int = 1
    can_be_named: bool = True
    has_effects: bool = False
    """Whether it, or anything under it, is an effect."""
    stretch: int = 0
    """Steps share this number while no statement comes between them."""
    effects_before: int = 0
    last_use: int = -1
    stored_at: Span | None = None
    """Where a part of this element or field was assigned, which changed its place and not this value."""

    def syntax(self, operands: Sequence[n.Expr]) -> n.Expr:
        match self.form:
            case "binary":
                return n.Binary(self.word, operands[0], operands[1], self.span)
            case "index":
                return place(self.word, operands, self.span)
            case "call":
                return n.Call(self.word, tuple(operands), self.span)
            case "unary":
                return n.Unary(self.word, operands[0], self.span)
            case "table":
                return n.Table(tuple(operands), self.span)
        return operands[0]


def place(path: str, operands: Sequence[n.Expr], span: Span) -> n.Expr:
    """The first operand, and then a `path` such as `[].pos[]`, whose indices are the others."""
    result, *indices = operands
    for part in re.findall(r"\[\]|\w+", path):
        result = n.Index(result, indices.pop(0), span) if part == "[]" else n.field_of(result, part, span)
    return result


Make = Callable[[list[n.Expr], list[n.Block]], n.Node]
"""Builds a statement or definition from the syntax of its operands and blocks."""


@attrs.define(eq=False, repr=False)
class Statement:
    operands: tuple[Step, ...]
    make: Make
    blocks: tuple[Block, ...] = ()


@attrs.define(eq=False, repr=False)
class Test:
    """A condition. `prelude` holds the steps that run only when it is tested."""

    prelude: Block
    condition: Step
    body: Block
    span: Span


@attrs.define(eq=False, repr=False)
class Branch:
    tests: list[Test]
    otherwise: Block | None = None
    is_const: bool = False


Entry = Step | Statement | Branch | Test
"""A `Test` on its own is a `while` loop."""


class Trace:
    def __init__(self) -> None:
        self.here = Spans().here
        self.top = Block()
        self.open_blocks = [self.top]
        self.log: list[Step | tuple[tuple[Step, ...], int]] = []
        """Every step that may need a name, and the operands of every statement with its stretch."""
        self.names: set[str] = set()
        self.fields: set[str] = set()
        """Those of the structs so far, which are attributes of every value."""
        self.effects = 0
        self.clock = 0
        """Counts the loops begun, so that `Step.last_use` tells whether a loop read a step."""
        self.nesting = 0
        self.unentered: Span | None = None
        """A block that was asked for, and that no `with` has entered yet."""
        self._stretches = count(1)
        self._fresh = count(1)
        self.stretch = 0

    @property
    def block(self) -> Block:
        return self.open_blocks[-1]

    def note_fields(self, item: n.Node) -> None:
        if isinstance(item, n.TypeAlias) and isinstance(item.type, n.Struct):
            self.fields.update(field.name for field in item.type.fields)

    def fresh_name(self) -> str:
        while (name := f"_v{next(self._fresh)}") in self.names:
            pass
        return name

    def leaf(self, node: n.Expr, span: Span, scope: Block | None = None) -> Step:
        return Step("leaf", "", (), span, scope or self.top, node)

    def step(
        self,
        form: Form,
        word: str,
        operands: tuple[Step, ...],
        *,
        nature: Nature = "plain",
        op: Op | None = None,
        rank: int = 0,
        results: int = 1,
    ) -> Step:
        step = Step(form, word, operands, self.here(), self.block, None, 1, nature)
        step.rank, step.results = rank, results
        is_steady = nature == "plain"
        step.is_constant = is_steady and form != "call"
        step.has_effects = nature == "effect"
        for operand in operands:
            is_steady &= operand.node is not None and not operand.is_variable
            step.is_constant &= operand.is_constant
            step.has_effects |= operand.has_effects
            step.size += operand.size if is_steady else 0
        if op and op.results == "T":
            step.is_untyped = True
            for operand, role in zip(operands, op.operands, strict=False):
                step.is_untyped &= operand.is_untyped or role != "T"
        if is_steady and step.size <= _REPEATABLE_NODES:
            step.node = step.syntax([operand.node for operand in operands if operand.node is not None])
            return step
        # A `let` cannot hold memory or several values, would fix an open type, and has no place at the top.
        fits_let = results == 1 and not step.is_untyped and self.block is not self.top
        step.can_be_named = not rank and form != "table" and (step.is_constant or fits_let)
        if not step.can_be_named:
            step.operands = tuple([self.copy(o) if o.is_variable else o for o in operands])
        self._record(step)
        return step

    def copy(self, variable: Step) -> Step:
        """The value that a variable has now."""
        return self.step("copy", "", (variable,))

    def _record(self, step: Step) -> None:
        step.stretch, step.effects_before = self.stretch, self.effects
        self.effects += step.nature == "effect"
        self.block.entries.append(step)
        self.log.append(step)

    def statement(self, operands: tuple[Step, ...], make: Make) -> None:
        self.use(operands)
        self.block.entries.append(Statement(operands, make))

    def use(self, operands: tuple[Step, ...]) -> None:
        """Notes that a statement evaluates `operands` now."""
        self.expect_entered()
        self.log.append((operands, self.stretch))
        self.stretch = next(self._stretches)

    def expect_entered(self) -> None:
        if span := self.unentered:
            self.unentered = None
            fix = "write `with` before it, and indent the statements that belong to it"
            raise misuse("this block was never entered", fix, span)

    def open(self) -> Block:
        self.open_blocks.append(Block())
        self.stretch = next(self._stretches)
        return self.block

    def close(self, block: Block) -> None:
        """Closes `block` and any inside it."""
        while block.is_open:
            self.open_blocks.pop().is_open = False
        self.stretch = next(self._stretches)
