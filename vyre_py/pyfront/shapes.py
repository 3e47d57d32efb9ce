"""Translates `x.shape` and `x.size`."""

from __future__ import annotations

import ast
from functools import reduce

from vyre_py.errors import Span
from vyre_py.ir import nodes as n
from vyre_py.ir.types import MemoryType
from vyre_py.pyfront.context import Context


def memory_of(cx: Context, array: n.Expr, written: ast.expr) -> MemoryType:
    if memory := cx.checker.memory(array):
        return memory
    fix = "count the lanes of a vector with len(v)"
    raise cx.refuse(written, f"`{ast.unparse(written):.80}` is no array, and has no shape", fix)


def extent(cx: Context, array: n.Expr, axis: n.Expr, written: ast.expr, span: Span) -> n.Expr:
    """`array.shape[axis]`. That of a row is read from the whole array, by an axis counted from the end."""
    rank, root = memory_of(cx, array, written).rank, array
    while isinstance(root, n.Index):
        root = root.base
    assert isinstance(root, n.Name)
    position = cx.known(axis).constant
    if root is not array and isinstance(position, int):
        if not -rank <= position < rank:
            message = f"`{ast.unparse(written):.80}.shape` has no entry {position}"
            raise cx.refuse(written, message, f"give an axis from 0 to {rank - 1}")
        cx.rely_on(axis)
        axis = n.Literal(position % rank - rank, None, span)
    return n.Index(n.Member(root.name, "shape", span), axis, span)


def size(cx: Context, array: n.Expr, written: ast.expr, span: Span) -> n.Expr:
    axes = [n.Literal(axis, None, span) for axis in range(memory_of(cx, array, written).rank)]
    extents = [extent(cx, array, axis, written, span) for axis in axes]
    return reduce(lambda product, factor: n.Binary("*", product, factor, span), extents)


def written_out(cx: Context, node: ast.expr) -> ast.expr:
    """`x.shape` as `(x.shape[0], x.shape[1])`. Anything else is left as it is."""
    if not (isinstance(node, ast.Attribute) and node.attr == "shape") or cx.captured(node):
        return node
    rank = cx.captured(ast.copy_location(ast.Attribute(node.value, "ndim"), node))
    if rank is None:
        return node
    axes = [ast.copy_location(ast.Constant(axis), node) for axis in range(rank.value)]
    return ast.copy_location(ast.Tuple([ast.copy_location(ast.Subscript(node, k), node) for k in axes]), node)
