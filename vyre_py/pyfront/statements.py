"""Translates blocks, and fits Python's function-wide variables into vyre's scopes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from vyre_py.ir import nodes as n
from vyre_py.pyfront import assignments, flow, hints, integers, loops
from vyre_py.pyfront.calls import text_of
from vyre_py.pyfront.context import Context, Variable, type_name
from vyre_py.pyfront.expressions import condition, expression, operands
from vyre_py.pyfront.origins import SMALL, TYPED, Facts

_INSTEAD: dict[type[ast.AST], str] = {
    ast.FunctionDef: "define it outside, under @vy.function",
    ast.Global: "write results to a buffer; captured values cannot change",
    ast.Nonlocal: "write results to a buffer; captured values cannot change",
    ast.Import: "import it outside the function",
    ast.ImportFrom: "import it outside the function",
    ast.Match: "use `if` and `elif`",
    ast.AnnAssign: "give it a value too, as in `total: vy.f32 = 0.0`",
    ast.Raise: 'give it a plain text, as in raise ValueError("too long")',
}


def _on_every_path(paths: Sequence[set[str] | None]) -> set[str] | None:
    reached = [path for path in paths if path is not None]
    return set.intersection(*reached) if reached else None


class Statements:
    def __init__(self, cx: Context, results: tuple[n.TypeName, ...] | None) -> None:
        self._cx = cx
        self._result_types = None if results is None else [cx.resolved(result) for result in results]
        self.returned: list[tuple[ast.Return, list[n.Expr]]] = []
        self._breaks: list[set[str] | None] = []
        """What is assigned at each `break` of the innermost loop."""

    @contextmanager
    def _scope(self) -> Iterator[list[n.Stmt]]:
        cx = self._cx
        variables, assigned = dict(cx.variables), cx.assigned
        cx.assigned = None if assigned is None else set(assigned)
        cx.depth += 1
        with cx.collecting() as body:
            yield body
        cx.depth -= 1
        cx.variables = variables
        cx.assigned = None if cx.assigned is None else cx.assigned & set(variables)

    def block(self, body: Sequence[ast.stmt]) -> None:
        cx = self._cx
        for position, (node, (live, later)) in enumerate(zip(body, flow.futures(body), strict=True)):
            if cx.assigned is None and cx.skips_dead_code:
                return
            if isinstance(node, ast.If):
                test = condition(cx, node.test)
                if (truth := cx.decided(test)) is not None:
                    return self.block([*(node.body if truth else node.orelse), *body[position + 1 :]])
                self._compound(node, live, partial(self._if, node, test))
            elif isinstance(node, (ast.For, ast.While)) and node.orelse:
                raise cx.refuse(node, "a kernel's loop has no `else`", "replace the loop's `else` by a flag")
            elif isinstance(node, ast.For):
                self._compound(node, live, partial(self._for, node))
            elif isinstance(node, ast.While):
                self._compound(node, live, partial(self._while, node))
            else:
                self._simple(node, later)

    def _compound(self, node: ast.stmt, live: set[str], translate: Callable[[], None]) -> None:
        """What it assigns and the rest of the block reads is declared ahead of it."""
        cx = self._cx
        names = sorted((flow.bound([node]) & live) - set(cx.variables))
        ahead = {name: Variable(cx.spelling[name], untyped_values=[]) for name in names}
        cx.variables.update(ahead)
        cx.origins.names.update({variable.name: TYPED for variable in ahead.values()})
        with cx.collecting() as statements:
            translate()
        for name, variable in ahead.items():
            cx.settle(variable)
            if variable.type:
                cx.out.append(n.Declare("var", (variable.name,), variable.type, None, cx.span(node)))
            else:  # Only dead code assigns it.
                del cx.variables[name]
        cx.out += statements

    def _simple(self, node: ast.stmt, later: set[str]) -> None:
        cx, span = self._cx, self._cx.span(node)
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self._evaluate(expression(cx, value))
            case ast.Assign(targets, value):
                assignments.assign(cx, targets, value, later)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                is_array = cx.builtin(value) in ("shared", "private")
                written = None if is_array else hints.value_type(cx, annotation)
                assignments.assign(cx, [target], value, later, written)
            case ast.AugAssign():
                assignments.update(cx, node)
            case ast.Assert(test, message):
                text = text_of(cx, message) if message else ast.unparse(test)
                if text is None:
                    raise cx.refuse(
                        node, "the message of an `assert` is a plain text", "print values before it"
                    )
                self._evaluate(n.Call("assert", (condition(cx, test), n.Text(text, span)), span))
            case ast.Raise(ast.Call(args=[message])) if (text := text_of(cx, message)) is not None:
                self._evaluate(n.Call("trap", (n.Text(text, span),), span))
            case ast.Return():
                self._leave(n.Return(self._results(node), span))
            case ast.Break():
                self._breaks.append(cx.assigned)
                self._leave(n.Break(span))
            case ast.Continue():
                self._leave(n.Continue(span))
            case _:
                fix = _INSTEAD.get(type(node), "use assignments, calls, `if`, `for` and `while`")
                raise cx.refuse(node, "a kernel cannot run this statement", fix)

    def _evaluate(self, value: n.Expr) -> None:
        self._cx.out.append(n.Evaluate(value, value.span))
        if isinstance(value, n.Call) and value.name == "trap":
            self._cx.assigned = None

    def _leave(self, statement: n.Stmt) -> None:
        self._cx.out.append(statement)
        self._cx.assigned = None

    def _results(self, node: ast.Return) -> tuple[n.Expr, ...]:
        value = node.value
        if value is None or (isinstance(value, ast.Constant) and value.value is None):
            self.returned.append((node, []))
            return ()
        if self._result_types == []:
            fix = "give a @vy.function its result's type, as in `-> vy.f32`; a kernel writes to a buffer"
            raise self._cx.refuse(node, "this function is not declared to return a value", fix)
        values = operands(self._cx, value.elts if isinstance(value, ast.Tuple) else [value])
        self.returned.append((node, values))
        if self._result_types is None or len(values) != len(self._result_types):
            return tuple(values)
        return tuple(map(partial(integers.stored, self._cx), values, self._result_types))

    def _if(self, node: ast.If, test: n.Expr) -> None:
        cx, span, before = self._cx, self._cx.span(node), self._cx.assigned
        with self._scope() as then:
            self.block(node.body)
        after_then, cx.assigned = cx.assigned, before
        with self._scope() as otherwise:
            self.block(node.orelse)
        cx.assigned = _on_every_path([after_then, cx.assigned])
        arm = n.Arm(test, tuple(then), span)
        match otherwise:
            case [n.If(arms, last)]:
                cx.out.append(n.If((arm, *arms), last, span))
            case _:
                cx.out.append(n.If((arm,), tuple(otherwise), span))

    def _loop_body(self, body: Sequence[ast.stmt]) -> list[set[str] | None]:
        outer, self._breaks = self._breaks, []
        self.block(body)
        breaks, self._breaks = self._breaks, outer
        return breaks

    def _while(self, node: ast.While) -> None:
        cx, span, before = self._cx, self._cx.span(node), self._cx.assigned
        with self._scope() as body:
            test = condition(cx, node.test)
            is_dead = cx.known(test).constant is False and cx.decided(test) is False
            if body:
                body.append(n.If((n.Arm(n.Unary("!", test, span), (n.Break(span),), span),), (), span))
                test = n.Literal(True, None, span)
            breaks = self._loop_body([] if is_dead else node.body)
        is_endless = isinstance(node.test, ast.Constant) and node.test.value is True
        after = _on_every_path(breaks) if is_endless else before
        cx.assigned = None if after is None else after & set(cx.variables)
        cx.out.append(n.While(test, tuple(body), span))

    def _for(self, node: ast.For) -> None:
        cx, span, before = self._cx, self._cx.span(node), self._cx.assigned
        source, target = node.iter, node.target
        unroll: bool | n.Expr = False
        if isinstance(source, ast.Call) and cx.builtin(source) == "unroll":
            if len(source.args) not in (1, 2) or source.keywords:
                fix = "write vy.unroll(range(8)), or vy.unroll(range(n), 4)"
                raise cx.refuse(source, "`vy.unroll` takes a range, and perhaps a factor", fix)
            unroll = expression(cx, source.args[1]) if source.args[1:] else True
            source = source.args[0]
        loop = loops.loop_over(cx, source)
        if not isinstance(target, ast.Name):
            raise cx.refuse(target, "a kernel's loop has one variable", "count with range, and index inside")
        first, end = cx.known(loop.start).constant, cx.known(loop.stop).constant
        is_empty = first is not None and end is not None and first >= end
        is_dead = is_empty and cx.decided(n.Binary(">=", loop.start, loop.stop, span))
        changed = flow.changed(node.body)
        is_direct = not loop.item and target.id not in changed and target.id not in cx.variables
        with self._scope() as body:
            counter = assignments.introduce(cx, target.id) if is_direct else cx.fresh("iteration")
            type = cx.checker.common([loop.start, loop.stop, *([loop.step] if loop.step else [])])
            cx.checker.define(n.Parameter(counter, None, type_name(type, span), (), span))
            largest = cx.origins.of(loop.stop).largest
            reach = min(SMALL, max(0, largest - 1))
            cx.origins.names[counter] = Facts(cx.origin(loop.start), largest, reach=reach)
            if not is_direct:
                counted = n.Name(counter, span)
                assignments.store(cx, target, loop.item(counted) if loop.item else counted, changed)
            self._loop_body([] if is_dead else node.body)
        cx.assigned = before
        cx.out.append(n.For(counter, loop.start, loop.stop, loop.step, unroll, tuple(body), span))
