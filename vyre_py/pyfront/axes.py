"""Tells a kernel's N-d arrays from its flat buffers, by how the kernel and its functions use them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from vyre_py.pyfront import flow
from vyre_py.pyfront.builtins import Builtin
from vyre_py.pyfront.calls import ACCESSES
from vyre_py.pyfront.source import Definition, definition_of

_DEEPEST = 16


def least_rank(definition: Definition, name: str, constants: Mapping[str, Any]) -> int:
    """The axes that the buffer `name` must have, or 0 if it is only used as a flat one."""
    uses = _uses(definition, name, constants, _DEEPEST)
    return max((rank for rank, reads_shape in uses if reads_shape or rank > 1), default=0)


def _uses(
    definition: Definition, name: str, constants: Mapping[str, Any], depth: int
) -> Iterator[tuple[int, bool]]:
    """For each use, how many axes it needs, and whether it asks for the shape."""

    def named(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(named(node.value), node.attr, None)
        if isinstance(node, ast.Name):
            return constants[node.id] if node.id in constants else definition.reader(node.id)()
        return None

    def through(callee: Definition, alias: str, given: ast.expr, known: Mapping[str, Any]) -> list[Any]:
        if not depth or (taken := _indices(given, name)) is None:
            return []
        return [(taken + rank, shape) for rank, shape in _uses(callee, alias, known, depth - 1)]

    body = definition.tree.body
    assigned = list(flow.assignments(body))
    loops = [each for each in flow.statements(body) if isinstance(each, ast.For)]
    for alias, value in assigned:
        # One that is also given something else may be a vector.
        if alias != name and all(isinstance(v, (ast.Subscript, ast.Name)) for a, v in assigned if a == alias):
            is_item = any(alias in flow.bound([loop.target]) for loop in loops)
            yield from through(
                definition, alias, ast.Subscript(value, ast.Constant(0)) if is_item else value, constants
            )
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Subscript) and (taken := _indices(node, name)):
            yield taken, False
        if (shaped := _shape_use(node)) and (taken := _indices(shaped[0], name)) is not None:
            yield taken + shaped[1], True
        if isinstance(node, ast.For) and (taken := _indices(node.iter, name)):
            yield taken + 1, False
        if not isinstance(node, ast.Call):
            continue
        callee = named(node.func)
        if callee is len or (isinstance(callee, Builtin) and callee.name in ACCESSES):
            yield from ((taken + 1, False) for arg in node.args[:1] if (taken := _indices(arg, name)))
        elif function := definition_of(callee):
            parameters = [parameter.arg for parameter in flow.parameters(function.tree)]
            given = dict(zip(parameters, node.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
            known = {parameter: named(argument) for parameter, argument in given.items()}
            for parameter, argument in given.items():
                yield from through(function, parameter, argument, known)


def _shape_use(node: ast.AST) -> tuple[ast.expr, int] | None:
    """The array whose shape `node` reads, and the axes that this shows it to have."""
    match node:
        case ast.Subscript(ast.Attribute(array, "shape"), ast.Constant(int(axis))):
            return array, axis + 1
        case ast.Subscript(ast.Attribute(array, "shape"), ast.UnaryOp(ast.USub(), ast.Constant(int(axis)))):
            return array, axis
        case ast.Assign([ast.Tuple(targets)], ast.Attribute(array, "shape")):
            return array, len(targets)
        case ast.Attribute(array, "shape" | "ndim"):
            return array, 1
    return None


def _indices(node: ast.expr, name: str) -> int | None:
    """How many `node` applies to `name`, or None if it is something else."""
    count = 0
    while isinstance(node, ast.Subscript):
        if isinstance(getattr(node.slice, "value", None), str):
            return None
        positions = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        count += sum(ast.unparse(position) not in (":", "...") for position in positions)
        node = node.value
    return count if isinstance(node, ast.Name) and node.id == name else None
