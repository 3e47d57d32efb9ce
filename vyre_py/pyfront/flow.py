"""Which names Python's statements read and assign."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence


def _named(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    every = (node for root in nodes for node in ast.walk(root))
    return {node.id for node in every if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def bound(nodes: Iterable[ast.AST]) -> set[str]:
    return _named(nodes, ast.Store)


def changed(nodes: Sequence[ast.AST]) -> set[str]:
    """The names that are bound, or that have an element or lane assigned."""
    names = bound(nodes)
    for node in (node for root in nodes for node in ast.walk(root)):
        match node:
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                names.add(name)
    return names


def live_before(statement: ast.stmt, after: set[str]) -> set[str]:
    """The names whose values may be read from `statement` on. It may list too many, never too few."""
    match statement:
        case ast.Assign() | ast.AnnAssign(value=ast.expr()):
            return _named([statement], ast.Load) | (after - bound([statement]))
        case ast.AugAssign():
            return _named([statement], ast.Load) | bound([statement]) | after
        case ast.If(test, body, orelse):
            return _named([test], ast.Load) | _live(body, after) | _live(orelse, after)
        case ast.For(target, source, body):
            return _named([source], ast.Load) | (_live(body, set()) - bound([target])) | after
        case ast.While(test, body):
            return _named([test], ast.Load) | _live(body, set()) | after
    return _named([statement], ast.Load) | after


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
