"""Checks that the calls of several builtins have in common."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.gate.expressions import Checked, Expressions, require_elements
from vyre_py.gate.findings import plural, refuse
from vyre_py.gate.scope import describe
from vyre_py.gate.untyped import Value
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import Need

_SPACES: dict[Need, tuple[tuple[str, ...], tuple[str, ...], str]] = {
    "atomic": (("global", "shared"), ("inout",), "an atomic needs an `inout` buffer or a shared array"),
    "shared": (("shared",), ("in", "out", "inout"), "this needs a shared array"),
    "buffer": (("global",), ("in", "out", "inout"), "this needs a buffer"),
    "input": (("global",), ("in",), "an asynchronous copy reads an `in` buffer"),
}


def require_arguments(node: n.Call, *counts: int, usage: str = "") -> None:
    if len(node.args) not in counts:
        wanted = " or ".join([*map(str, counts[:-1]), plural(counts[-1], "argument")])
        fix = f"write {node.name}({usage})" if usage else f"give it {wanted}"
        raise refuse("argument-count", f"`{node.name}` takes {wanted}, not {len(node.args)}", fix, node.span)


def memory_argument(given: Checked, node: n.Expr) -> t.Reference:
    if not isinstance(given, t.Reference):
        message = f"expected a buffer or an array, but found {describe(given)}"
        raise refuse("wrong-kind", message, "pass its name, and any index as the next argument", node.span)
    return given


def addressed(checker: Expressions, node: n.Call, args: Sequence[n.Expr]) -> tuple[t.Reference, list[Value]]:
    """The element that the first two of `args` name, and the values after them."""
    first, *rest = checker.check_all(args)
    row = memory_argument(first, args[0])
    require_elements(row)
    if row.type.rank != 1:
        fix = f"name one row, as in {row.storage.name}[r]"
        raise refuse("wrong-kind", f"`{node.name}` works on one axis, not on {row.type}", fix, row.span)
    index, *values = [checker.as_value(given, arg) for given, arg in zip(rest, args[1:], strict=True)]
    return t.Reference(node.span, row.storage, (*row.indices, checker.integer(index, "an index"))), values


def require_space(reference: t.Reference, need: Need) -> None:
    """A function's parameter passes as far as its type goes: what is given for it is checked at each call."""
    storage = reference.storage
    spaces, accesses, rule = _SPACES[need]
    if storage.space not in (*spaces, "parameter") or storage.type.access not in accesses:
        fix = "declare it so, or use a plain access"
        raise refuse("access", f"{rule}, and `{storage.name}` is not one", fix, reference.span)
