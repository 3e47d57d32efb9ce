"""From a decorated function, and all that it uses, to a `Program`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from vyre_py import gate
from vyre_py.errors import ValidationError, nearest, shown
from vyre_py.gate.findings import Halted, Refused
from vyre_py.ir import nodes as n
from vyre_py.ir.config import bad_option
from vyre_py.ir.types import ValueType
from vyre_py.pyfront import arguments, flow, functions, hints
from vyre_py.pyfront.arguments import Ask
from vyre_py.pyfront.captures import Captures
from vyre_py.pyfront.functions import Passed
from vyre_py.pyfront.source import Definition, refusal
from vyre_py.pyfront.unit import Restart, Unit, Widening, free_name

_ARITHMETIC = (ast.Name, ast.Attribute, ast.Constant, ast.Tuple, ast.BinOp, ast.operator, ast.Load)


class Translation(NamedTuple):
    program: n.Program
    captures: Captures
    passed: tuple[int, ...]
    """The positions of the arguments that the program takes. It is compiled for the others."""


def link_attributes(definition: Definition, given: Mapping[str, Any]) -> dict[str, ast.expr]:
    """The attributes as the decorator spells them, so that `workgroup=THREADS` follows that constant."""
    tree = definition.tree
    linked = {name: hints.syntax_of(_plain(name, value), tree) for name, value in given.items()}
    decorators = [decorator for decorator in tree.decorator_list if isinstance(decorator, ast.Call)]
    for keyword in (keyword for call in decorators for keyword in call.keywords if keyword.arg in given):
        parts = list(ast.walk(keyword.value))
        if flow.read(parts[:1]) and all(isinstance(part, _ARITHMETIC) for part in parts):
            names = {part.id: definition.reader(part.id)() for part in parts if isinstance(part, ast.Name)}
            try:
                value = eval(compile(ast.Expression(keyword.value), "<decorator>", "eval"), names)
                if _plain("", value) == _plain("", given[str(keyword.arg)]):
                    linked[str(keyword.arg)] = keyword.value
            except Exception:  # It is not what was passed, so the value stands.
                continue
    return linked


def _plain(name: str, value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, value if isinstance(value, (tuple, list)) else [value]))
    except TypeError:
        fix = "write @vy.kernel(workgroup=256) or @vy.kernel(workgroup=(16, 16), min_workgroups=2)"
        raise bad_option(f"{name} is {shown(value)}", fix) from None


def translate(
    definition: Definition,
    attributes: Mapping[str, ast.expr],
    overrides: Mapping[str, Any],
    subgroup_size: int,
    ask: Ask,
) -> Translation:
    """Code that a constant condition rules out is kept if it is valid, so that the constant stays one of
    the program's own, which a `DispatchConfig` can override. Python never runs it, so it may not be valid.
    """
    widenings: dict[tuple[Hashable, str], Widening] = {}
    skips_dead_code, overridable, reserved = False, set[str](), set[str]()
    called_with: dict[Hashable, list[ValueType]] = {}
    preferred: list[ValueType] = []
    while True:
        unit = Unit(subgroup_size, overrides, widenings, skips_dead_code)
        unit.overridable, unit.reserved = overridable, reserved
        unit.called_with, unit.preferred = called_with, preferred
        try:
            translation = _kernel(unit, definition, attributes, ask)
            if unit.has_dead_code and not skips_dead_code:
                gate.check(translation.program, None, "sm_90a", subgroup_size)
            return translation
        except Restart:
            continue
        except (Refused, Halted) as refused:
            unit.checker.findings.record(refused.finding)
            error = ValidationError(unit.checker.findings.in_source_order())
        except ValidationError as refused:
            error = refused
        if skips_dead_code or not unit.has_dead_code:
            raise error
        skips_dead_code, widenings, called_with = True, {}, {}


def header(definition: Definition) -> dict[str, hints.Hint]:
    """What the annotations say, which is the same for all arguments."""
    return hints.of_parameters(functions.context(Unit(32, {}, {}, False), definition))


def _kernel(unit: Unit, definition: Definition, attributes: Mapping[str, ast.expr], ask: Ask) -> Translation:
    cx, tree = functions.context(unit, definition), definition.tree
    span, cx.is_kernel = cx.span(tree), True
    for struct in unit.preferred:
        unit.declared(struct, span)
    if hints.results(cx, tree.returns):
        raise cx.refuse(tree, "a kernel returns nothing", "write its results to a vy.Out buffer")
    try:
        sizes = [n.Call(name, hints.sizes(cx, node), cx.span(node)) for name, node in attributes.items()]
        bindings = arguments.bindings(cx, ask)
        functions.body(cx, bindings, results=())
    except RecursionError:
        raise refusal(
            "this kernel is nested too deeply", "name parts of its long expressions", span
        ) from None
    constants = sorted(unit.overridable)
    for name in unit.overrides:
        if name not in constants:
            near = nearest(name, constants)
            fix = f"did you mean `{near}`?" if near else f"choose among those it has: {', '.join(constants)}"
            raise bad_option(f"`{tree.name}` captures no constant or type `{name}`", fix)
    is_usable = tree.name.isascii() and tree.name not in n.RESERVED | unit.top_names
    name = tree.name if is_usable else free_name(tree.name, unit.top_names)
    passed = {k: each.parameter for k, each in enumerate(bindings.values()) if isinstance(each, Passed)}
    kernel = n.Kernel(name, tuple(passed.values()), tuple(sizes), tuple(cx.out), span)
    items = sorted(unit.items, key=lambda item: isinstance(item, n.Function))
    guards = [_pinned(item) for item in items if unit.reads_types and isinstance(item, n.TypeAlias)]
    return Translation(n.Program((*items, *guards, kernel)), unit.captures, tuple(passed))


def _pinned(alias: n.TypeAlias) -> n.Evaluate:
    span = alias.span
    same = n.Binary("==", n.Name(alias.name, span), n.Name(alias.type.name, span), span)
    text = n.Text("Python computed with this type; change it with the kernel's with_constants", span)
    return n.Evaluate(n.Call("static_assert", (same, text), span), span)
