"""Translates a `@vy.function`: once for each set of types and compile-time values that it is called with."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import attrs

from vyre_py.gate.findings import Refused
from vyre_py.ir import nodes as n
from vyre_py.pyfront import (
    assignments,
    calls,
    compile_time,
    complexes,
    flow,
    hints,
    indices,
    integers,
    library_calls,
    struct_calls,
)
from vyre_py.pyfront.captures import fingerprint
from vyre_py.pyfront.context import Capture, Context, type_name
from vyre_py.pyfront.expressions import expression
from vyre_py.pyfront.library import LibraryFunction
from vyre_py.pyfront.origins import TYPED, Facts, Origin
from vyre_py.pyfront.source import Definition, definition_of
from vyre_py.pyfront.statements import Statements
from vyre_py.pyfront.unit import Instance, Unit


class Passed(NamedTuple):
    """A parameter that the program has."""

    parameter: n.Parameter
    facts: Facts = TYPED
    is_negative: bool = False
    is_generic_array: bool = False


Bindings = Mapping[str, Passed | Capture]
"""What each of a function's parameters is. One that is known at compile time leaves no trace."""


def context(unit: Unit, definition: Definition) -> Context:
    return Context(unit, definition, _call, compile_time.derive)


def _call(cx: Context, node: ast.Call) -> n.Expr:
    outer = cx.captured(node.func)
    if outer and isinstance(outer.value, LibraryFunction):
        return library_calls.call(cx, node, outer.value, _passed)
    if definition := definition_of(outer.value) if outer else None:
        return _call_function(cx, node, definition)
    return struct_calls.call(cx, node) or calls.call(cx, node)


def _call_function(cx: Context, node: ast.Call, definition: Definition) -> n.Expr:
    span, callee = cx.span(node), context(cx.unit, definition)
    hinted, given = hints.of_parameters(callee), _bind(cx, node, definition)
    bindings: dict[str, Passed | Capture] = {}
    for name, written in given.items():
        if outer := _known_early(cx, callee, hinted[name], written):
            bindings[name] = outer
    passed = [name for name in given if name not in bindings]
    values = cx.in_order([partial(expression, cx, given[name]) for name in passed])
    # They are evaluated as written, and passed as declared.
    args = dict(zip(passed, map(cx.pin, values) if node.keywords else values, strict=True))
    # A plain number takes the type of a TypeVar, so it comes last.
    for name in sorted(args, key=lambda name: _is_untyped(cx, args[name])):
        bindings[name] = _binding(cx, callee, hinted[name], args[name], given[name])
    bindings = {name: bindings[name] for name in hinted}
    callee.specialize(_key(bindings), any(hint.is_generic for hint in hinted.values()))
    try:
        instance = cx.unit.function(definition, callee.key, partial(_instance, callee, bindings), span)
    except Refused as refused:
        if not (callee.is_generic and refused.finding):
            raise
        message = f"{refused.finding.message}, in the call of `{definition.tree.name}` at {span}"
        raise Refused(refused.finding._replace(message=message)) from None
    ordered = [
        args[name] if bound.parameter.access else _stored(cx, args[name], bound.parameter.type)
        for name, bound in bindings.items()
        if isinstance(bound, Passed)
    ]
    if instance.constant is not None and not any(cx.effects(arg).must_run for arg in ordered):
        return cx.number("this", instance.constant, span)
    call = n.Call(instance.function.name, tuple(ordered), span)
    return cx.origins.mark(call, instance.facts[0]) if len(instance.facts) == 1 else call


def _passed(cx: Context, node: ast.expr, definition: Definition) -> str | None:
    """Translates a function that `.vyre` text is to call. None if it needs types that are not yet known."""
    callee = context(cx.unit, definition)
    hinted, span = hints.of_parameters(callee), cx.span(node)
    is_generic, types = (
        any(hint.is_generic for hint in hinted.values()),
        cx.unit.called_with.get((cx.key, node)),
    )
    if is_generic and types is None:
        return None
    given = [type_name(type, span) for type in types] if types else [None] * len(hinted)
    bindings = {
        name: Passed(hints.parameter(callee, hint, type))
        for (name, hint), type in zip(hinted.items(), given, strict=True)
    }
    callee.specialize(_key(bindings), is_generic)
    return cx.unit.function(definition, callee.key, partial(_instance, callee, bindings), span).function.name


def _stored(cx: Context, value: n.Expr, type: n.TypeName) -> n.Expr:
    return value if type.extents else integers.stored(cx, value, cx.resolved(type))


def _is_untyped(cx: Context, value: n.Expr) -> bool:
    is_plain_complex = complexes.plain_value(cx, value) is not None
    return is_plain_complex or (not cx.checker.memory(value) and cx.known(value).untyped)


def _bind(cx: Context, node: ast.Call, definition: Definition) -> dict[str, ast.expr]:
    """The argument for each parameter, in the order of evaluation."""
    signature, name = inspect.signature(definition.function), definition.tree.name
    named = {str(keyword.arg): keyword.value for keyword in node.keywords}
    try:
        bound = signature.bind(*node.args, **named)
    except TypeError as error:
        fix = f"call it as {name}({', '.join(signature.parameters)})"
        raise cx.refuse(node, f"`{name}` cannot be called so: {error}", fix) from None
    given = dict(zip(signature.parameters, node.args, strict=False)) | named
    bound.apply_defaults()
    defaults = {name: value for name, value in bound.arguments.items() if name not in given}
    return given | {name: ast.copy_location(ast.Constant(value), node) for name, value in defaults.items()}


def _known_early(cx: Context, callee: Context, hint: hints.Hint, written: ast.expr) -> Capture | None:
    """The argument, if the function is compiled for its very value."""
    if not hint.is_generic:
        return None
    if isinstance(written, (ast.Tuple, ast.List)) and hint.kind in ("any", "const"):
        return Capture(hints.constant(cx, written), None)
    outer = compile_time.object_named(cx, written) or cx.captured(written)
    if outer and hint.kind == "const":
        return hints.checked_constant(cx, hint, outer, written, callee)
    if outer and (hint.kind == "any" or (hint.is_optional and outer.value is None)):
        return outer
    return None


def _binding(
    cx: Context, callee: Context, hint: hints.Hint, value: n.Expr, written: ast.expr
) -> Passed | Capture:
    if hint.kind == "const":
        constant = Capture(hints.constant_of(cx, value, written), None)
        return hints.checked_constant(cx, hint, constant, written, callee)
    if memory := cx.checker.memory(value):
        parameter = hints.parameter(callee, hint, hints.memory_name(memory, value.span), memory.access)
        return Passed(
            parameter, cx.origins.of_entries(value) if hint.takes_type else TYPED, False, hint.takes_type
        )
    known, facts = cx.known(value), cx.origins.of(value)
    if hint.kind != "any":
        return Passed(hints.parameter(callee, hint, type_name(known.type, value.span)))
    if (plain := complexes.plain_value(cx, value)) is not None:
        return Capture(plain, None)
    if known.constant is not None and (facts.origin < Origin.TYPED or isinstance(known.constant, bool)):
        return Capture(hints.constant_of(cx, value, written), None)
    parameter = hints.parameter(callee, hint, type_name(known.type, value.span))
    return Passed(parameter, facts, indices.is_negative_address(cx, value, written))


def _key(bindings: Bindings) -> Hashable:
    parts: list[Hashable] = []
    for bound in bindings.values():
        if isinstance(bound, Capture):
            parts.append((fingerprint(bound.value), bound.name))
        else:
            facts = bound.facts._replace(instance=fingerprint(bound.facts.instance))
            parts.append((attrs.evolve(bound.parameter, name=""), facts, bound.is_negative))
    return tuple(parts)


def _instance(cx: Context, bindings: Bindings, name: str) -> Instance:
    tree = cx.definition.tree
    results = None if hints.is_open(cx, tree.returns) else hints.results(cx, tree.returns)
    statements = body(cx, bindings, results)
    facts: tuple[Facts, ...] = ()
    constant: Any = None
    if results is None:
        columns = _columns(cx, statements.returned)
        results = tuple(
            type_name(cx.checker.common(integers.alike(cx, column)), cx.span(tree)) for column in columns
        )
        facts = tuple(map(cx.origins.choice, columns))
        constant = _only_constant(cx)
        fitted = (
            integers.stored(cx, value, cx.resolved(type)) is value
            for column, type in zip(columns, results, strict=True)
            for value in column
        )
        if not all(fitted):
            cx = cx.again()
            body(cx, bindings, results)
    parameters = tuple(bound.parameter for bound in bindings.values() if isinstance(bound, Passed))
    return Instance(n.Function(name, parameters, results, tuple(cx.out), cx.span(tree)), facts, constant)


def _columns(cx: Context, returned: list[tuple[ast.Return, list[n.Expr]]]) -> list[list[n.Expr]]:
    """For each of the function's results, what every `return` gives for it."""
    for node, values in returned:
        if len(values) != len(returned[0][1]):
            message = (
                f"this gives {len(values)} values, and line {returned[0][0].lineno} {len(returned[0][1])}"
            )
            raise cx.refuse(node, message, "give as many in each `return`")
    return [list(column) for column in zip(*(values for _, values in returned), strict=True)]


def _only_constant(cx: Context) -> Any:
    """The plain number that the function gives, if it does nothing else."""
    match [each for each in cx.out if not isinstance(each, n.Const) and not _is_static_assert(each)]:
        case [n.Return([value])] if (known := cx.known(value)).constant is not None:
            if known.untyped or isinstance(known.constant, bool) or cx.origin(value) is Origin.PLAIN:
                last = cx.out.pop()
                constant = hints.constant_of(cx, value, cx.definition.tree)
                cx.out.append(last)
                return constant
    return None


def _is_static_assert(statement: n.Stmt) -> bool:
    return isinstance(statement, n.Evaluate) and getattr(statement.value, "name", None) == "static_assert"


def body(cx: Context, bindings: Bindings, results: tuple[n.TypeName, ...] | None) -> Statements:
    """Translates it into `cx.out`. With no `results`, its `return`s may give anything."""
    tree = cx.definition.tree
    if cx.skips_dead_code:
        cx.unit.overridable |= {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        cx.unit.overridable |= flow.read(tree.body) - set(cx.spelling)
    cx.locals, changed = set(cx.spelling), flow.changed(tree.body)
    for argument in flow.parameters(tree):
        name, bound = argument.arg, bindings[argument.arg]
        target = ast.copy_location(ast.Name(name, ast.Load()), argument)
        if isinstance(bound, Capture):
            cx.bind(name, bound)
            if name in changed and not compile_time.is_object(bound.value):
                assignments.store(cx, target, expression(cx, target), changed)
            continue
        cx.checker.define(bound.parameter, cx.is_kernel)
        value = n.Name(bound.parameter.name, bound.parameter.span)
        cx.origins.names[value.name] = bound.facts
        if bound.is_generic_array:
            cx.generic_arrays.add(name)
        if bound.is_negative:
            cx.negative_parameters.add(name)
        if bound.parameter.access is None and name in changed:
            cx.spelling[name] = cx.fresh(value.name)
            assignments.store(cx, target, value, changed)
        else:
            assignments.introduce(cx, name, value.name)
    statements = Statements(cx, results)
    statements.block(tree.body)
    return statements
