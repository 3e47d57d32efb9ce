"""N-d arrays: their declared axes, `x.shape`, views of rows, and what may be passed for one."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from vyre_py.errors import Span
from vyre_py.gate.findings import Findings, refuse
from vyre_py.gate.fixes import is_python
from vyre_py.gate.scope import Scope
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.types import U64

UNNAMED = "_"


def axes_of(rank: int) -> str:
    return "1 axis" if rank == 1 else f"{rank} axes"


def with_own_extents(
    nodes: Sequence[n.Parameter], parameters: tuple[t.Variable | t.Storage, ...]
) -> tuple[t.Variable | t.Storage, ...]:
    """An absent array's extents are 0, so the type of an optional one has no constant and shares no name."""
    arrays = {k: each for k, each in enumerate(parameters) if isinstance(each, t.Storage) and each.type.axes}
    required = {axis for k, array in arrays.items() if not nodes[k].is_optional for axis in array.type.axes}
    result, seen = list(parameters), set()
    for k, array in arrays.items():
        if not nodes[k].is_optional:
            continue
        own = [axis if isinstance(axis, str) and axis not in required else None for axis in array.type.axes]
        if shared := next((name for name in own if name and name in seen), None):
            message = f"only optional arrays have the extent `{shared}`, and any of them may be absent"
            fix = f"give `{shared}` to an axis of a required array too, or use two names"
            raise refuse("bad-attribute", message, fix, array.span)
        seen.update(own)
        type = attrs.evolve(array.type, axes=tuple(own))
        result[k] = attrs.evolve(array, type=type, optional_axes=array.type.axes)
    return tuple(result)


def declare_extents(
    scope: Scope, findings: Findings, parameters: Sequence[t.Variable | t.Storage | None]
) -> None:
    """Each name is the extent of the first axis that has it."""
    taken, declared = {each.name for each in parameters if each}, set()
    for array in [each for each in parameters if isinstance(each, t.Storage)]:
        for axis, name in enumerate(array.type.axes):
            if not isinstance(name, str) or name in declared:
                continue
            declared.add(name)
            if name in taken:
                message = f"`{name}` names both a parameter and an extent of `{array.name}`"
                fix = f"remove the parameter, since `{name}` is taken from the array; or rename one"
                findings.add("duplicate-name", message, fix, array.span)
            else:
                whole = t.Reference(array.span, array, ())
                scope.declare(name, t.Length(array.span, U64, whole, axis), array.span)


def shape_owner(scope: Scope, node: n.Expr) -> t.Reference | None:
    """`x`, if `node` is the `x.shape` of a buffer, an array or a view."""
    if not (isinstance(node, (n.Member, n.Field)) and node.name == "shape"):
        return None
    name = node.owner if isinstance(node, n.Member) else n.dotted_name(node.base)
    owner = scope.find(name, node.span) if name else None
    if isinstance(owner, t.Reference):
        return t.Reference(node.span, owner.storage, owner.indices)
    return t.Reference(node.span, owner, ()) if isinstance(owner, t.Storage) else None


def extent(array: t.Reference, axis: int, node: n.Index) -> t.Length:
    """`x.shape[k]`. As in Python, a negative `k` counts from the last axis."""
    rank = array.type.rank
    if not -rank <= axis < rank:
        message = f"`{node.base}` has no entry {axis}: the array has {axes_of(rank)}"
        raise refuse("wrong-kind", message, f"give an axis from 0 to {rank - 1}", node.span)
    return t.Length(node.span, U64, array, axis % rank)


def view(name: str, row: t.Reference, span: Span | None) -> tuple[t.Reference, list[t.Stmt]]:
    """What `let name = row;` makes the name mean, and the statements that evaluate the indices once."""
    variables = [t.Variable(name, index.type, False, span) for index in row.indices]
    reads = tuple([t.Read(span, variable.type, variable) for variable in variables])
    pairs = zip(variables, row.indices, strict=True)
    return t.Reference(span, row.storage, reads), [t.Declare(span, (v,), index) for v, index in pairs]


def too_many_indices(element: t.Element, span: Span | None) -> Exception:
    storage = element.reference.storage
    rank = storage.type.rank
    fix = "give one index for each axis"
    if storage.type.shape is None and is_python(span):
        fix = "pass an array with as many axes as there are indices, or state them with vy.shape(...)"
    elif storage.type.shape is None and rank == 1:
        declaration = f"{storage.name}: {storage.type.access} {element.type}[rows, cols]"
        fix = f"declare its axes, as in `{declaration}`, or write {storage.name}[row * columns + column]"
    message = f"a single {element.type} cannot be indexed: `{storage.name}` has {axes_of(rank)}"
    return refuse("wrong-kind", message, fix, span)


def require_equal_extents(call: t.Call) -> None:
    """Where a function's parameters repeat a name, the arguments' types must show that the extents agree."""
    first: dict[str, tuple[object, str, t.Storage]] = {}
    for parameter, arg in zip(call.function.parameters, call.args, strict=True):
        if not (isinstance(parameter, t.Storage) and isinstance(arg, t.Reference)):
            continue
        pairs = zip(parameter.type.axes, arg.type.extents, strict=False)
        for axis, (name, given) in enumerate(pairs, len(arg.indices)):
            if not isinstance(name, str):
                continue
            known, where = given or (arg.storage, axis), f"axis {axis} of `{arg.storage.name}`"
            other, there, array = first.setdefault(name, (known, where, arg.storage))
            if other != known:
                message = f"`{name}` of `{call.function.name}` is both {there} and {where}, which may differ"
                fix = "give those two axes one name where they are declared, or two names in the function"
                if array.optional_axes or arg.storage.optional_axes:
                    fix = "use two names in the function, since an optional array's extents may be 0"
                raise refuse("type-mismatch", message, fix, arg.span)
