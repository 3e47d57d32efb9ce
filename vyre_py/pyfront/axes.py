"""Tells a kernel's N-d arrays from its flat buffers, by how the kernel and its functions use them."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from vyre_py.pyfront import flow
from vyre_py.pyfront.builtins import Builtin
from vyre_py.pyfront.calls import ACCESSES
from vyre_py.pyfront.source import Definition, definition_of


class _Use(NamedTuple):
    """A name with `indices` applied to it, and what becomes of the result."""

    indices: int
    reads_shape: bool = False
    alias: str | None = None
    call: ast.Call | None = None
    position: int | str = 0
    """Among the arguments of `call`."""


def least_rank(definition: Definition, name: str, constants: Mapping[str, Any]) -> int:
    """The axes that the buffer `name` must have, or 0 if it is only used as a flat one."""
    needs = _needs(definition, name, constants, frozenset())
    return max((rank for rank, reads_shape in needs if reads_shape or rank > 1), default=0)


def _needs(
    definition: Definition, name: str, constants: Mapping[str, Any], around: frozenset[object]
) -> Iterator[tuple[int, bool]]:
    """For each use, how many axes it needs, and whether it asks for the shape."""
    if (definition, name) in around:
        return
    around |= {(definition, name)}

    def named(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(named(node.value), node.attr, None)
        if isinstance(node, ast.Name):
            return constants[node.id] if node.id in constants else definition.reader(node.id)()
        return None

    for use in _uses(definition.tree).get(name, ()):
        more: set[tuple[int, bool]] = {(0, use.reads_shape)}
        callee = named(use.call.func) if use.call else None
        if use.alias:
            more.update(_needs(definition, use.alias, constants, around))
        elif callee is len or (isinstance(callee, Builtin) and callee.name in ACCESSES):
            more.add((int(use.position == 0), False))
        elif use.call and (function := definition_of(callee)):
            names: dict[Any, str] = dict(enumerate(each.arg for each in flow.parameters(function.tree)))
            known = {names.get(key, str(key)): named(argument) for key, argument in _arguments(use.call)}
            more.update(_needs(function, names.get(use.position, str(use.position)), known, around))
        yield from ((use.indices + rank, reads_shape) for rank, reads_shape in more)


def _arguments(call: ast.Call) -> list[tuple[int | str, ast.expr]]:
    return [*enumerate(call.args), *((str(keyword.arg), keyword.value) for keyword in call.keywords)]


@lru_cache(maxsize=256)
def _uses(tree: ast.FunctionDef) -> dict[str, list[_Use]]:
    uses = defaultdict[str, list[_Use]](list)

    def add(node: ast.expr, more: int = 0, **details: Any) -> None:
        while isinstance(node, ast.Subscript) and not isinstance(getattr(node.slice, "value", None), str):
            more, node = more + len(flow.positions(node)), node.value
        if isinstance(node, ast.Name):
            uses[node.id].append(_Use(more, **details))

    values = defaultdict[str, list[ast.expr]](list)
    for alias, value in flow.assignments(tree.body):
        values[alias].append(value)
    sources = {each.iter for each in flow.statements(tree.body) if isinstance(each, ast.For)}
    for alias, given in values.items():
        # One that is also given something else may be a vector.
        if len(given) == 1 or all(isinstance(value, ast.Subscript) or value in sources for value in given):
            for value in given:
                add(value, int(value in sources), alias=alias)
    for node in (node for statement in tree.body for node in ast.walk(statement)):
        match node:
            case ast.Subscript(ast.Attribute(array, "shape"), ast.Constant(int(axis))):
                add(array, axis + 1, reads_shape=True)
            case ast.Subscript(ast.Attribute(array, "shape"), ast.UnaryOp(_, ast.Constant(int(axis)))):
                add(array, axis, reads_shape=True)
            case ast.Assign([ast.Tuple(targets)], ast.Attribute(array, "shape")):
                add(array, len(targets), reads_shape=True)
            case ast.Attribute(array, "shape" | "ndim"):
                add(array, 1, reads_shape=True)
            case ast.Subscript():
                add(node)
            case ast.Call():
                for position, argument in _arguments(node):
                    add(argument, call=node, position=position)
    return uses
