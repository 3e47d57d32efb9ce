"""Checks the names and types of a program's top-level items."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

from vyre_py.errors import CompilerBug, ParseError, printable
from vyre_py.gate import declarations, fixes
from vyre_py.gate.calls import check_call
from vyre_py.gate.expressions import Environment, Expressions
from vyre_py.gate.findings import Findings, refuse
from vyre_py.gate.scope import Symbol
from vyre_py.gate.statements import Statements, can_end
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.config import ConstantValue
from vyre_py.ir.numbers import round_to
from vyre_py.ir.ops import Op
from vyre_py.ir.types import F64, ValueType
from vyre_py.std.math import implementation


class ProgramChecker:
    def __init__(self, program: n.Program, environment: Environment, overrides: Mapping[str, ConstantValue]):
        self.checker = Expressions(environment, check_call)
        self.functions: list[t.Function] = []
        self.kernels: list[tuple[n.Kernel, t.Function]] = []
        self._program = program
        self._findings = environment.findings
        self._scope = self.checker.scope
        self._overrides = overrides
        self._kernel_names: set[str] = set()
        self._unchecked: list[tuple[n.Function | n.Kernel, t.Function | None]] = []
        for item in program.items:
            if isinstance(item, (n.Const, n.TypeAlias, n.Function)):
                self._declare(item)

    def _declare(self, item: n.Const | n.TypeAlias | n.Function) -> None:
        # Not `partial`, which would take C stack for each link of a chain of constants.
        self._scope.declare_top(item.name, lambda: self._resolve(item), item.span)

    def check_all(self) -> None:
        self._check_overrides()
        for item in self._program.items:
            self._findings.attempt(partial(self._item, item))
        if not self._kernel_names:
            fix = "add one: `kernel name(y: out f32[]) workgroup(256) { }`"
            self._findings.add("no-kernel", "the program has no kernel", fix, self._program.span)
        for kernel, _function in self.kernels:
            # PTX calls the parameters of `k` `k_param_0` and so on, and a kernel of that name crashes ptxas.
            owner, _, position = kernel.name.rpartition("_param_")
            if owner in self._kernel_names and position.isdigit():
                message = f"the assembler cannot take a kernel named `{kernel.name}` beside `{owner}`"
                self._findings.add("bad-name", message, "rename one", kernel.span)
        self._check_bodies()

    def check_function(self, name: str) -> Symbol | None:
        """Checks only the named function and what it uses."""
        symbol = self._scope.find(name, None)
        self._check_bodies()
        return symbol

    def _check_overrides(self) -> None:
        known = [item.name for item in self._program.items if isinstance(item, (n.Const, n.TypeAlias))]
        for name in self._overrides:
            if name not in known:
                listed = (
                    f"choose among {', '.join(known[:20])}" if known else f"declare `const {name} = ...;`"
                )
                message = f"there is no top-level constant or type `{printable(name)}` to override"
                self._findings.add("bad-option", message, self._findings.suggest(name, known, listed), None)

    def _item(self, item: n.Item) -> None:
        match item:
            case n.Evaluate(n.Call("static_assert")):
                self.checker.check(item.value)
            case n.Evaluate():
                raise refuse(
                    "misplaced", "this statement is outside any kernel", "move it into one", item.span
                )
            case n.Kernel(name):
                # Nothing can refer to a kernel, so its name is free for the variables inside.
                if self._scope.check_new(name, item.span) and name in self._kernel_names:
                    message = f"two kernels are named `{name}`"
                    self._findings.add("duplicate-name", message, "rename one", item.span)
                self._kernel_names.add(name)
                self.kernels.append((item, self._header(item)))
            case _:
                self._scope.find(item.name, item.span)

    def _resolve(self, item: n.Const | n.TypeAlias | n.Function) -> Symbol:
        if isinstance(item, n.Function):
            self.functions.append(self._header(item))
            return self.functions[-1]
        if item.name in self._overrides:
            item = overridden(item, self._overrides[item.name])
        if isinstance(item, n.Const):
            return declarations.constant(self.checker, item)
        return declarations.value_type(self.checker, item.type)

    def _header(self, item: n.Function | n.Kernel) -> t.Function:
        """Its body is checked later, so that calls need no recursion."""
        self._unchecked.append((item, None))
        position = len(self._unchecked) - 1
        function = declarations.header(self.checker, item)
        self._unchecked[position] = (item, function)
        return function

    def _check_bodies(self) -> None:
        while self._unchecked:
            item, function = self._unchecked.pop()
            # The body under a refused header may have findings of its own.
            salvage = partial(declarations.parameter, self.checker, of_kernel=isinstance(item, n.Kernel))
            parameters = (
                function.parameters
                if function
                else [self._findings.attempt(partial(salvage, each)) for each in item.parameters]
            )
            self._scope.open()
            for node, parameter in zip(item.parameters, parameters, strict=True):
                self._scope.declare(node.name, parameter, node.span)
            statements = Statements(self.checker, item.name, function.results if function else None)
            body = statements.block(item.body)
            self._scope.close()
            if function:
                function.body = body
                if function.results and can_end(body):
                    message = f"`{item.name}` can reach its end without a result"
                    fix = f"end every path with `return x{'' if fixes.is_python(item.span) else ';'}`"
                    self._findings.add("missing-return", message, fix, item.span)


def overridden(item: n.Const | n.TypeAlias, value: ConstantValue) -> n.Const | n.TypeAlias:
    from vyre_py.front.parser import parse

    is_const = isinstance(item, n.Const)
    text = _spelling(value)
    try:
        items = parse(f"{'const' if is_const else 'type'} {item.name} = {text};", f"<-D {item.name}>").items
    except ParseError:
        items = ()
    match items:
        case [n.TypeAlias() as alias]:
            return alias
        case [n.Const() as const] if isinstance(item, n.Const):
            return n.Const(item.name, item.type, typed_like(item.value, const.value), item.span)
    fix = "give a number, such as 128 or 1.5" if is_const else "give the name of a type, such as bf16"
    raise refuse("bad-option", f"`{item.name}` cannot be set to `{printable(text[:80])}`", fix, item.span)


def typed_like(default: n.Expr, given: n.Expr) -> n.Expr:
    """A plain number keeps the kind of the literal that it replaces: 2 for 1.0 must not make `1 / N` zero."""
    if not (isinstance(default, n.Literal) and isinstance(given, n.Literal)):
        return given
    if given.suffix or isinstance(given.value, bool):
        return given
    is_untyped_float = isinstance(default.value, float) and not default.suffix
    value = round_to(F64, given.value) if is_untyped_float else given.value
    return n.Literal(value, default.suffix, given.span)


def _spelling(value: ConstantValue) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_spelling, value))}]"
    if isinstance(value, str):
        return value
    if isinstance(value, int) and value.bit_length() > 64:
        return hex(value)
    # Untyped, so that they take their context's type like any other float.
    return {"inf": "1.0 / 0.0", "-inf": "-1.0 / 0.0", "nan": "0.0 / 0.0"}.get(str(value), str(value).lower())


@cache
def library_function(op: Op, type: ValueType, ulp_budget: int = 0) -> t.Function:
    """The checked function of the math library for one lane of an operation."""
    program, name = implementation(op.name, type, ulp_budget)
    findings = Findings()
    environment = Environment(findings, 1, library_function, is_library=True)
    function = ProgramChecker(program, environment, {}).check_function(name)
    if findings or not isinstance(function, t.Function):
        raise CompilerBug(f"the math library's `{name}` is refused: {findings.in_source_order()}")
    return function
