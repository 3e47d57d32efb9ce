"""Which names Python's statements read and assign."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence


def _named(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    every = (node for root in nodes for node in ast.walk(root))
    return {node.id for node in every if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def bound(nodes: Iterable[ast.AST]) -> set[str]:
    return _named(nodes, ast.Store)


def read(nodes: Iterable[ast.AST]) -> set[str]:
    return _named(nodes, ast.Load)


def changed(nodes: Sequence[ast.AST]) -> set[str]:
    """The names that are bound, or that have an element or lane assigned."""
    names = set()
    for node in (node for root in nodes for node in ast.walk(root)):
        match node:
            case ast.Name(name, ast.Store()) | ast.Subscript(ast.Name(name), _, ast.Store()):
                names.add(name)
    return names


def assignments(body: Sequence[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    """Each name with what it is assigned, in order. A loop's variable is assigned its range."""
    for statement in body:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = list(zip(targets, values, strict=False))
            case ast.Assign(targets, value):
                pairs = [(target, value) for target in targets]
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.For(target, value):
                pairs = [(target, value)]
            case ast.AugAssign(ast.Name(name) as target, op, value):
                pairs = [(target, ast.BinOp(ast.Name(name, ast.Load()), op, value))]
            case _:
                pairs = []
        yield from ((target.id, value) for target, value in pairs if isinstance(target, ast.Name))
        yield from assignments([*getattr(statement, "body", ()), *getattr(statement, "orelse", ())])


def live_before(statement: ast.stmt, after: set[str]) -> set[str]:
    """The names whose values may be read from `statement` on. It may list too many, never too few."""
    match statement:
        case ast.Assign() | ast.AnnAssign(value=ast.expr()):
            return read([statement]) | (after - bound([statement]))
        case ast.AugAssign():
            return read([statement]) | bound([statement]) | after
        case ast.If(test, body, orelse):
            return read([test]) | _live(body, after) | _live(orelse, after)
        case ast.For(target, source, body):
            return read([source]) | (_live(body, set()) - bound([target])) | after
        case ast.While(test, body):
            return read([test]) | _live(body, set()) | after
    return read([statement]) | after


def _live(body: Sequence[ast.stmt], after: set[str]) -> set[str]:
    for statement in reversed(body):
        after = live_before(statement, after)
    return after


def futures(body: Sequence[ast.stmt]) -> list[tuple[set[str], set[str]]]:
    """For each statement, the names that the rest of its block may read, and those that it changes."""
    result: list[tuple[set[str], set[str]]] = []
    live: set[str] = set()
    later: set[str] = set()
    for statement in reversed(body):
        result.append((live, later))
        live, later = live_before(statement, live), later | changed([statement])
    return result[::-1]
