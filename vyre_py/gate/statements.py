"""Checks the body of a function or kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vyre_py.gate import arrays, declarations, fields
from vyre_py.gate.expressions import Expressions
from vyre_py.gate.findings import Halted, Refused, plural, refuse
from vyre_py.gate.folding import evaluate
from vyre_py.gate.memory import require_access
from vyre_py.gate.untyped import Untyped
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.limits import MAX_BLOCK_DEPTH, MAX_UNROLL
from vyre_py.ir.ops import BINARY_OPS
from vyre_py.ir.types import BOOL, ValueType
from vyre_py.stages import logger


class Statements:
    """After a fault it goes on with what can be saved, so that one run reports every finding."""

    def __init__(self, checker: Expressions, name: str, results: tuple[ValueType, ...] | None) -> None:
        """`results` is None if the function's own were refused."""
        self._checker = checker
        self._scope = checker.scope
        self._name = name
        self._results = results
        self._depth = -1
        self._loops = 0

    def block(self, body: n.Block) -> t.Block:
        if body and self._depth >= MAX_BLOCK_DEPTH:
            message = f"blocks are nested more than {MAX_BLOCK_DEPTH} deep"
            raise Halted(message, "move the inner part into a function", body[0].span)
        self._depth += 1
        self._scope.open()
        checked: list[t.Stmt] = []
        for node in body:
            try:
                if isinstance(node, n.If) and node.is_const:
                    checked += self._taken(node)
                elif statement := self.statement(node):
                    checked += statement if isinstance(statement, list) else [statement]
            except Refused as refused:
                self._checker.findings.record(refused.finding)
                self._recover(node, checked)
        self._scope.close()
        self._depth -= 1
        return tuple(checked)

    def statement(self, node: n.Stmt) -> t.Stmt | list[t.Stmt] | None:
        return _RULES[type(node)](self, node)

    def _recover(self, node: n.Stmt, checked: list[t.Stmt]) -> None:
        if isinstance(node, (n.Return, n.If)):  # A `const if` may have held the `return`.
            checked.append(t.Return(node.span, ()))
        elif isinstance(node, (n.Const, n.TypeAlias)):
            self._scope.declare(node.name, None, node.span)
        elif isinstance(node, n.Declare):
            for name in node.names:
                self._scope.declare(name, None, node.span)

    def _const(self, node: n.Const) -> None:
        self._scope.declare(node.name, declarations.constant(self._checker, node), node.span)

    def _alias(self, node: n.TypeAlias) -> None:
        self._scope.declare(node.name, declarations.value_type(self._checker, node.type), node.span)

    def _declare(self, node: n.Declare) -> t.Stmt | list[t.Stmt]:
        checker = self._checker
        if node.keyword == "shared" or declarations.is_memory(node.type):
            return self._declare_array(node)
        type = declarations.value_type(checker, node.type) if node.type else None
        if len(node.names) > 1 and node.value and not type:
            value = self._unpacked(node.value, len(node.names))
        elif len(node.names) == 1 and node.value:
            checked = checker.check(node.value)
            if isinstance(checked, t.Reference) and node.keyword == "let" and not type:
                view, indices = arrays.view(node.names[0], checked, node.span)
                self._scope.declare(node.names[0], view, node.span)
                return indices
            given = checker.as_value(checked, node.value)
            value = checker.coerce(given, type, f"`{node.names[0]}`") if type else checker.settle(given)
        elif len(node.names) == 1 and type and node.keyword == "var":
            value = t.Constant(node.span, type, 0.0 if type.is_float else 0 if type.is_integer else False)
        else:
            fix = f"write `{node.keyword} x = value;`, or `{node.keyword} (a, b) = f(x);`"
            raise refuse("bad-declaration", "this declaration is not complete", fix, node.span)
        named = zip(node.names, t.result_types(value), strict=True)
        variables = tuple([t.Variable(name, type, node.keyword == "var", node.span) for name, type in named])
        for variable in variables:
            self._scope.declare(variable.name, variable, node.span)
        return t.Declare(node.span, variables, value)

    def _unpacked(self, node: n.Expr, count: int) -> t.Expr:
        value = self._checker.check(node)
        if not isinstance(value, t.Expr):
            value = self._checker.settle(self._checker.as_value(value, node))
        if (given := len(t.result_types(value))) != count:
            message = f"expected {count} values, but this gives {given}"
            raise refuse("argument-count", message, "give one name to each value, or one result", node.span)
        return value

    def _declare_array(self, node: n.Declare) -> t.Stmt:
        if (
            node.keyword == "let"
            or node.value
            or len(node.names) > 1
            or not declarations.is_memory(node.type)
        ):
            fix = "write `shared tile: f32[32];` or `var acc: f32[8];`, with no value, or use a `const` table"
            raise refuse("bad-declaration", "this is not how an array is declared", fix, node.span)
        assert node.type
        type = declarations.memory_type(self._checker, node.type, "inout", may_be_buffer=False)
        keyword = {"plain": node.keyword, "accumulator": "var"}.get(type.layout, "shared")
        if node.keyword != keyword:
            message = f"{type} cannot be `{node.keyword}`"
            raise refuse("bad-declaration", message, f"declare it with `{keyword}`", node.span)
        storage = t.Storage(
            node.names[0], type, "shared" if node.keyword == "shared" else "private", node.span
        )
        self._scope.declare(storage.name, storage, node.span)
        return t.DeclareArray(node.span, storage)

    def _assign(self, node: n.Assign) -> t.Stmt:
        checker = self._checker
        given_target, given_value = checker.check_all((node.target, node.value))
        target = _assignable(given_target, node.target)
        value = checker.as_value(given_value, node.value)
        if node.symbol:
            if isinstance(target, t.Element):
                require_access(target.reference, "in")
            previous = t.Previous(target.span, target.type)
            value = checker.operation(BINARY_OPS[node.symbol], [previous, value], node.span)
        return t.Assign(target.span, target, checker.coerce(value, target.type, "the assigned value"))

    def _evaluate(self, node: n.Evaluate) -> t.Stmt:
        value = self._checker.check(node.value)
        if isinstance(value, t.Stmt):
            return value
        match value:
            case t.Call():
                return t.Evaluate(node.span, value)
            case t.Operation(op=row) | t.Atomic(op=row) | t.Special(intrinsic=row) if row.effects.must_run:
                return t.Evaluate(node.span, value)
        raise refuse("unused-value", "this value is not used", "assign it with `=`, or remove it", node.span)

    def _condition(self, node: n.Expr) -> t.Expr:
        checker = self._checker
        condition = checker.findings.attempt(lambda: checker.coerce(checker.value(node), BOOL, "a condition"))
        return condition or t.Constant(node.span, BOOL, True)

    def _if(self, node: n.If) -> t.Stmt:
        arms = [t.Arm(arm.span, self._condition(arm.condition), self.block(arm.body)) for arm in node.arms]
        return t.If(node.span, tuple(arms), self.block(node.otherwise))

    def _taken(self, node: n.If) -> t.Block:
        """Of a `const if`. Nothing after the first condition that holds is checked."""
        checker, what = self._checker, "the condition of a `const if`"
        for arm in node.arms:
            if checker.constant(checker.coerce(checker.value(arm.condition), BOOL, what), what):
                return self.block(arm.body)
        return self.block(node.otherwise)

    def _while(self, node: n.While) -> t.Stmt:
        return t.While(node.span, self._condition(node.condition), self._loop_body(node.body))

    def _loop_body(self, body: n.Block) -> t.Block:
        self._loops += 1
        checked = self.block(body)
        self._loops -= 1
        return checked

    def _for(self, node: n.For) -> t.Stmt | None:
        loop = self._checker.findings.attempt(lambda: self._loop_header(node))
        self._scope.open()
        self._scope.declare(node.name, loop.variable if loop else None, node.span)
        body = self._loop_body(node.body)
        self._scope.close()
        if loop:
            loop.body = body
        return loop

    def _loop_header(self, node: n.For) -> t.For:
        checker = self._checker
        given = checker.values([node.start, node.stop, *([node.step] if node.step else [])])
        type = checker.unify(given)
        if not type.is_integer or type.lanes > 1:
            fix = "count with an integer, and convert it inside the loop"
            raise refuse("type-mismatch", f"a `for` cannot count in {type}", fix, node.span)
        if node.step and isinstance(given[2], Untyped) and given[2].value < 0:
            _check_negative_step(node.step, type)
        bounds = [*given, Untyped(1, node.span)][:3]
        start, stop, step = [checker.operand(bound, type, given, "this loop", node.span) for bound in bounds]
        loop = t.For(node.span, t.Variable(node.name, type, False, node.span), start, stop, step, ())
        copies = 1
        if node.unroll is True:
            first, end, stride = [
                int(checker.constant(b, "a bound of `unroll for`")) for b in (start, stop, step)
            ]
            loop.unrolled = range(first, end, stride) if stride > 0 else range(0)
            copies = len(loop.unrolled[: MAX_UNROLL + 1])
        elif node.unroll is not False:
            copies = loop.factor = checker.constant_size(node.unroll, "the factor of `unroll`")
        if copies > MAX_UNROLL:
            message = f"this loop unrolls to more than {MAX_UNROLL:,} copies"
            raise refuse("too-large", message, "drop `unroll`, or unroll in part: `unroll(8) for`", node.span)
        return loop

    def _jump(self, node: n.Break | n.Continue) -> t.Stmt:
        if not self._loops:
            fix = "leave a function or kernel with `return;`"
            word = "break" if isinstance(node, n.Break) else "continue"
            raise refuse("misplaced", f"`{word}` is outside any loop", fix, node.span)
        return t.Break(node.span) if isinstance(node, n.Break) else t.Continue(node.span)

    def _return(self, node: n.Return) -> t.Stmt:
        checker, results = self._checker, self._results
        if results is None:
            checker.check_all(node.values)
            raise Refused
        if len(node.values) == 1 < len(results):
            value = self._unpacked(node.values[0], len(results))
            if t.result_types(value) != results:
                message = f"`{self._name}` returns {results}, but this gives {t.result_types(value)}"
                raise refuse("type-mismatch", message, "take the values apart and convert them", node.span)
            return t.Return(node.span, (value,))
        if len(node.values) != len(results):
            message = f"`{self._name}` returns {plural(len(results), 'value')}, not {len(node.values)}"
            fix = "match the types after the function's `->`; a kernel writes its results to a buffer"
            raise refuse("argument-count", message, fix, node.span)
        typed = zip(checker.values(node.values), results, strict=True)
        return t.Return(
            node.span, tuple([checker.coerce(value, type, "the result") for value, type in typed])
        )


_RULES: dict[type, Callable[[Statements, Any], t.Stmt | list[t.Stmt] | None]] = {
    n.Const: Statements._const,
    n.TypeAlias: Statements._alias,
    n.Declare: Statements._declare,
    n.Assign: Statements._assign,
    n.Evaluate: Statements._evaluate,
    n.If: Statements._if,
    n.While: Statements._while,
    n.For: Statements._for,
    n.Break: Statements._jump,
    n.Continue: Statements._jump,
    n.Return: Statements._return,
}


def _check_negative_step(step: n.Expr, type: ValueType) -> None:
    """A negative step is valid where it fits, but a written one is surely meant to count down."""
    fix = "count up, as in `for k in 0..n { let i = n - 1 - k; }`"
    if not type.is_signed:
        raise refuse("does-not-fit", f"a negative step does not fit {type}", fix, step.span)
    if isinstance(step, n.Literal):
        logger.warning("%s: a loop with a negative step runs no iteration. Fix: %s", step.span, fix)


def _assignable(target: object, node: n.Expr) -> t.Read | t.Lane | t.Field | t.Element:
    if isinstance(target, t.Element) and fields.is_place(node):
        require_access(target.reference, "out")
        return target
    if not isinstance(target, (t.Read, t.Lane, t.Field)) or not (variable := t.variable_of(target)):
        fix = "assign to a `var`, one of its lanes or fields, or one element of a buffer or array"
        raise refuse("immutable", "this cannot be assigned to", fix, node.span)
    if not variable.mutable:
        fix = "declare it with `var`, or copy it into one"
        raise refuse("immutable", f"`{variable.name}` cannot change", fix, node.span)
    return target


def can_end(body: t.Block) -> bool:
    """Whether a thread may run off the end of `body`."""
    for statement in body:
        if isinstance(statement, (t.Return, t.Break, t.Continue)):
            return False
        if isinstance(statement, t.Assert) and statement.condition is None:
            return False
        if isinstance(statement, t.If) and not any(can_end(block) for block in t.blocks(statement)):
            return False
        if isinstance(statement, t.While) and evaluate(statement.condition) and not _breaks(statement.body):
            return False
    return True


def _breaks(body: t.Block) -> bool:
    branches = [block for statement in body if isinstance(statement, t.If) for block in t.blocks(statement)]
    return any(isinstance(statement, t.Break) for statement in body) or any(map(_breaks, branches))
