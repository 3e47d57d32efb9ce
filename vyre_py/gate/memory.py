"""What may be done with a buffer or an array."""

from __future__ import annotations

from vyre_py.gate import fixes
from vyre_py.gate.findings import refuse
from vyre_py.gate.scope import describe
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import Need
from vyre_py.ir.types import ACCESSES, Access

_SPACES: dict[Need, tuple[tuple[str, ...], tuple[str, ...], str]] = {
    "atomic": (("global", "shared"), ("inout",), "an atomic needs an `inout` buffer or a shared array"),
    "shared": (("shared",), ACCESSES, "this needs a shared array"),
    "private": (("private",), ACCESSES, "a factor that is no tile needs a `var` array"),
    "buffer": (("global",), ACCESSES, "this needs a buffer"),
    "input": (("global",), ("in",), "an asynchronous copy reads an `in` buffer"),
}


def memory_argument(given: object, node: n.Expr) -> t.Reference:
    if not isinstance(given, t.Reference):
        message = f"expected a buffer or an array, but found {describe(given)}"
        raise refuse("wrong-kind", message, "pass its name, and any index as the next argument", node.span)
    return given


def require_elements(reference: t.Reference) -> None:
    if reference.storage.type.layout == "phase_barrier":
        fix = "use it with arrive, wait and tile_load"
        raise refuse("wrong-kind", "a phase barrier has no elements to read or write", fix, reference.span)


def require_access(reference: t.Reference, wanted: Access | None) -> None:
    """`wanted` is "in" to read it, "out" to write it, or "inout"."""
    storage, span = reference.storage, reference.span
    if wanted is None or storage.type.access in (wanted, "inout"):
        return
    is_python = fixes.is_python(span)
    if storage.type.access == "out":
        fix = "annotate it vy.InOut" if is_python else "declare it `inout`"
        raise refuse("access", f"`{storage.name}` is `out`, and cannot be read", fix, span)
    if storage.space == "table":
        fix = f"copy it into a {'vy.private' if is_python else '`var`'} array"
        raise refuse("access", f"the table `{storage.name}` cannot be written", fix, span)
    fix = "annotate it vy.Out or vy.InOut" if is_python else "declare it `out` or `inout`"
    raise refuse("access", f"`{storage.name}` is `in`, and cannot be written", fix, span)


def require_space(reference: t.Reference, need: Need) -> None:
    """A function's parameter passes as far as its type goes: what is given for it is checked at each call."""
    storage = reference.storage
    spaces, accesses, rule = _SPACES[need]
    if storage.space not in (*spaces, "parameter") or storage.type.access not in accesses:
        fix = "declare it so, or use a plain access"
        if storage.space in spaces:
            access, annotation = accesses[0], {"in": "In", "inout": "InOut"}[accesses[0]]
            fix = (
                f"annotate it vy.{annotation}"
                if fixes.is_python(reference.span)
                else f"declare it `{access}`"
            )
        raise refuse("access", f"{rule}, and `{storage.name}` is not one", fix, reference.span)
