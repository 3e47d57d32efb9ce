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
from vyre_py.pyfront.library import LibraryFunction
from vyre_py.pyfront.source import Definition, definition_of

_Known = Mapping[str, list[Any]]
"""What each compile-time parameter may be."""
_PROPERTIES = ("shape", "ndim", "size", "dtype")


class _Use(NamedTuple):
    """A name with `indices` applied to it, and what becomes of the result."""

    indices: int
    most: int | None
    """The axes that it can show to exist. After a field, a further `[k]` may be a vector's lane."""
    reads_shape: bool = False
    alias: str | None = None
    call: ast.Call | None = None
    position: int | str = 0
    """Among the arguments of `call`."""


def least_rank(definition: Definition, name: str, constants: Mapping[str, Any]) -> int:
    """The axes that the buffer `name` must have, or 0 if it is only used as a flat one."""
    needs = _needs(definition, name, {key: [value] for key, value in constants.items()}, frozenset())
    return max((rank for rank, reads_shape in needs if reads_shape), default=0)


def _needs(
    definition: Definition, name: str, known: _Known, around: frozenset[object]
) -> Iterator[tuple[int, bool]]:
    """For each use, how many axes it needs, and whether a flat buffer would not do."""
    if (definition, name) in around:
        return
    around |= {(definition, name)}
    for use in _uses(definition.tree).get(name, ()):
        more: set[tuple[int, bool]] = {(0, use.reads_shape)}
        if use.alias:
            more.update(_needs(definition, use.alias, known, around))
        for callee in _objects(definition, use.call.func, known) if use.call else ():
            if callee is len or (isinstance(callee, Builtin) and callee.name in ACCESSES):
                more.add((int(use.position == 0), False))
            elif isinstance(callee, LibraryFunction):
                for k, parameter in enumerate(callee.node.parameters):
                    if use.position in (k, parameter.name):
                        more.add((len(parameter.type.extents), len(parameter.type.extents) > 1))
            elif use.call and (function := definition_of(callee)):
                names: dict[Any, str] = dict(enumerate(each.arg for each in flow.parameters(function.tree)))
                passed = {key: [value] for key, value in function.defaults().items()}
                for key, argument in _arguments(use.call):
                    passed[names.get(key, str(key))] = _objects(definition, argument, known)
                more.update(_needs(function, names.get(use.position, str(use.position)), passed, around))
        for rank, reads_shape in more:
            axes = use.indices + rank
            yield min(axes, use.most or axes), reads_shape or axes > 1


def _objects(definition: Definition, node: ast.expr, known: _Known) -> list[Any]:
    """The Python objects that `node` may stand for, whichever way the branches go."""
    match node:
        case ast.Attribute(base, name):
            return [getattr(owner, name, None) for owner in _objects(definition, base, known)]
        case ast.IfExp(_, chosen, other):
            return _objects(definition, chosen, known) + _objects(definition, other, known)
        case ast.Subscript(base):
            tables = [
                each for each in _objects(definition, base, known) if isinstance(each, (dict, tuple, list))
            ]
            return [
                item for table in tables for item in (table.values() if isinstance(table, dict) else table)
            ]
        case ast.Name(name) if name in known:
            return known[name]
        case ast.Name(name):
            given = [value for alias, value in flow.assignments(definition.tree.body) if alias == name]
            found = [each for value in given for each in _objects(definition, value, {**known, name: []})]
            return found if given else [definition.reader(name)()]
    return []


def _arguments(call: ast.Call) -> list[tuple[int | str, ast.expr]]:
    return [*enumerate(call.args), *((str(keyword.arg), keyword.value) for keyword in call.keywords)]


def _is_field(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(getattr(node.slice, "value", None), str)
    return isinstance(node, ast.Attribute) and node.attr not in _PROPERTIES


@lru_cache(maxsize=256)
def _uses(tree: ast.FunctionDef) -> dict[str, list[_Use]]:
    uses = defaultdict[str, list[_Use]](list)

    def add(node: ast.expr, more: int = 0, **details: Any) -> None:
        first, most = 1, None
        while isinstance(node, ast.Subscript) and not _is_field(node):
            first = len(flow.positions(node))
            more, node = more + first, node.value
        while isinstance(node, (ast.Subscript, ast.Attribute)) and _is_field(node):
            most, node = first, node.value
        if isinstance(node, ast.IfExp):
            add(node.body, more, **details)
            add(node.orelse, more, **details)
        elif isinstance(node, ast.Name):
            uses[node.id].append(_Use(more, most, **details))

    values = defaultdict[str, list[ast.expr]](list)
    for alias, value in flow.assignments(tree.body):
        values[alias].append(value)
    sources = {each.iter for each in flow.statements(tree.body) if isinstance(each, ast.For)}
    for alias, given in values.items():
        # An element's name that is also given something else may be a vector's.
        is_view = len(given) == 1 or all(
            isinstance(value, ast.Subscript) or value in sources for value in given
        )
        for value in given:
            if is_view or (isinstance(value, (ast.Name, ast.IfExp)) and value not in sources):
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
            case ast.Subscript(_, ast.Tuple()):
                add(node, flow.whole_axes(node), reads_shape=True)
            case ast.Subscript():
                add(node)
            case ast.Call():
                for position, argument in _arguments(node):
                    add(argument, call=node, position=position)
    return uses
