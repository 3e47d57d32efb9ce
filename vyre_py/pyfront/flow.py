"""Which names Python's statements read and assign."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple


class _Names(NamedTuple):
    read: set[str]
    bound: set[str]
    changed: set[str]


@lru_cache(maxsize=4096)
def _names(root: ast.AST) -> _Names:
    names = _Names(set(), set(), set())
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            (names.bound if isinstance(node.ctx, ast.Store) else names.read).add(node.id)
        elif isinstance(node, list):
            pending += node
        elif isinstance(node, ast.AST):
            if isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.ctx, ast.Store):
                names.changed.update([root.id] if isinstance(root := root_of(node), ast.Name) else [])
            pending += [getattr(node, field, None) for field in node._fields]
    names.changed.update(names.bound)
    return names


def root_of(node: ast.expr) -> ast.expr:
    """What an element, a field or a lane is a part of."""
    while isinstance(node, (ast.Subscript, ast.Attribute)):
        node = node.value
    return node


def read(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in _names(node).read}


def bound(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in _names(node).bound}


def changed(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that are bound, or that have an element, field or lane assigned."""
    return {name for node in nodes for name in _names(node).changed}


def parameters(tree: ast.FunctionDef) -> list[ast.arg]:
    return [*tree.args.posonlyargs, *tree.args.args]


def positions(node: ast.Subscript) -> list[ast.expr]:
    """The indices between the brackets. A `:` or `...` at the end selects nothing."""
    found = list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]
    while (
        found[1:]
        and isinstance(found[-1], (ast.Slice, ast.Constant))
        and ast.unparse(found[-1]) in (":", "...")
    ):
        found.pop()
    return found


def whole_axes(node: ast.Subscript) -> int:
    """How many `:` follow the indices."""
    rest = node.slice.elts[len(positions(node)) :] if isinstance(node.slice, ast.Tuple) else []
    return sum(isinstance(each, ast.Slice) for each in rest)


def statements(body: Iterable[Any]) -> Iterator[ast.AST]:
    """Those of `body` and of the blocks within it, in order."""
    pending = list(body)[::-1]
    while pending:
        yield (statement := pending.pop())
        for block in ("finalbody", "orelse", "cases", "handlers", "body"):
            pending += getattr(statement, block, [])[::-1]


def assignments(body: Sequence[ast.stmt]) -> Iterator[tuple[str, ast.expr]]:
    """Each name with what it is assigned, in order. A loop's variable is assigned its range."""
    for statement in statements(body):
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
