"""Checks the names and types of a program's top-level items."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cache, partial

import attrs

from vyre_py.errors import CompilerBug, ParseError, Span, printable
from vyre_py.gate import declarations, fixes, generics
from vyre_py.gate.arrays import declare_extents
from vyre_py.gate.calls import check_call
from vyre_py.gate.expressions import Environment, Expressions
from vyre_py.gate.findings import Findings, Halted, Refused, refuse
from vyre_py.gate.scope import Bindings, Generic, Namespace, Symbol
from vyre_py.gate.statements import Statements, can_end
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.config import ConstantValue
from vyre_py.ir.limits import MAX_CALL_DEPTH, MAX_INSTANCES
from vyre_py.ir.numbers import round_to
from vyre_py.ir.ops import Op
from vyre_py.ir.types import F64, ValueType
from vyre_py.std.math import implementation

Definition = n.Const | n.TypeAlias | n.Function


@attrs.define(eq=False)
class Body:
    """A kernel, a function, or a generic function with its compile-time parameters taken out and bound."""

    file: ProgramChecker
    item: n.Function | n.Kernel
    names: tuple[str, ...] = ()
    bindings: Bindings = attrs.Factory(dict)
    calls: tuple[Span | None, ...] = ()
    """The call that first needed this instance, the one that needed its caller, and so on."""
    function: t.Function | None = None

    @property
    def context(self) -> str:
        if not self.calls:
            return ""
        bound = ", ".join(f"{name} = {generics.shown(self.bindings[name]):.80}" for name in self.names)
        places = ", from ".join(dict.fromkeys(str(call) for call in (self.calls[0], self.calls[-1]) if call))
        return f" (in `{self.item.name}` with {bound}{', called at ' * bool(places)}{places})"


@attrs.define(eq=False)
class Shared:
    """What the files of one program have in common."""

    files: list[ProgramChecker] = attrs.Factory(list)
    by_digest: dict[str, ProgramChecker] = attrs.Factory(dict)
    """A file that is imported without `with` exists once, however many import it."""
    functions: list[t.Function] = attrs.Factory(list)
    instances: dict[Hashable, Body] = attrs.Factory(dict)
    unchecked: list[Body] = attrs.Factory(list)
    calls: tuple[Span | None, ...] = ()
    """Those of the body that is being checked."""


class ProgramChecker:
    """Checks one file. Of the files that it imports, only what it uses is checked."""

    def __init__(
        self,
        program: n.Program,
        environment: Environment,
        overrides: Mapping[str, ConstantValue],
        shared: Shared | None = None,
    ):
        self.checker = Expressions(environment, check_call)
        self.scope = self.checker.scope
        self.shared = shared or Shared()
        self.shared.files.append(self)
        self.functions = self.shared.functions
        self.kernels: list[tuple[n.Kernel, t.Function]] = []
        self.program = program
        self.definitions: dict[str, Definition] = {}
        self.overrides: dict[str, ConstantValue] = {}
        self.bound: dict[str, tuple[ProgramChecker, n.Binding]] = {}
        """By the `with` of its importer."""
        self._findings = environment.findings
        self._kernel_names: set[str] = set()
        for item in program.items:
            if isinstance(item, Definition):
                self._declare(item)
            elif isinstance(item, n.Import):
                self.add_import(item)
        self._override(overrides)

    def _declare(self, item: Definition) -> None:
        self.definitions.setdefault(item.name, item)
        # Not `partial`, which would take C stack for each link of a chain of constants.
        self.scope.declare_top(item.name, lambda: self._resolve(item), item.span)

    def add_import(self, item: n.Import) -> None:
        assert item.file
        shared = self.shared
        file = None if item.bindings else shared.by_digest.get(item.file.digest)
        if file is None:
            if len(shared.files) > MAX_INSTANCES:
                message = f"files are imported `with` values more than {MAX_INSTANCES:,} times"
                raise Halted(message, "use generic functions instead", item.span)
            file = ProgramChecker(item.file.program, self.checker.environment, {}, shared)
            if not item.bindings:
                shared.by_digest[item.file.digest] = file
        for binding in item.bindings:
            name, public = binding.name, list(file.program.exports)
            if name not in public:
                fix = self._findings.suggest(name, public, f"choose among {', '.join(public[:20])}")
                message = f"{printable(item.target)} declares no `{name}` that can be replaced"
                self._findings.add("unknown-name", message, fix, binding.span)
            elif name in file.bound:
                self._findings.add("duplicate-name", f"`{name}` is given twice", "remove one", binding.span)
            else:
                file.bound[name] = self, binding
        self.scope.declare_import(item.name, Namespace(item.target, file.scope), item.span)

    def check_all(self) -> None:
        for item in self.program.items:
            self._findings.attempt(partial(self._item, item))
        self.check_imports()
        if not self._kernel_names:
            fix = "add one: `kernel name(y: out f32[]) workgroup(256) { }`"
            self._findings.add("no-kernel", "the program has no kernel", fix, self.program.span)
        for kernel, _function in self.kernels:
            # PTX calls the parameters of `k` `k_param_0` and so on, and a kernel of that name crashes ptxas.
            owner, _, position = kernel.name.rpartition("_param_")
            if owner in self._kernel_names and position.isdigit():
                message = f"the assembler cannot take a kernel named `{kernel.name}` beside `{owner}`"
                self._findings.add("bad-name", message, "rename one", kernel.span)
        self.check_bodies()

    def check_imports(self) -> None:
        """What they are given, and their `static_assert`s."""
        for file in self.shared.files[1:]:
            for name, (_, binding) in file.bound.items():
                self._findings.attempt(partial(file.scope.find, name, binding.span))
            for item in file.program.items:
                if isinstance(item, n.Evaluate):
                    self._findings.attempt(partial(file._item, item))

    def check_function(self, name: str) -> Symbol | None:
        """Checks only the named function and what it uses."""
        symbol = self.scope.find(name, None)
        self.check_bodies()
        return symbol

    def _override(self, overrides: Mapping[str, ConstantValue]) -> None:
        """They reach the file's own constants and types, and those that it imports without `as`."""
        if not overrides:
            return
        scopes = {file.scope for file in self.scope.imported}
        known: dict[str, list[ProgramChecker]] = {}
        for file in (self, *(file for file in self.shared.files if file.scope in scopes)):
            for name, item in file.definitions.items():
                is_visible = file is self or not (name in self.definitions or name.startswith("_"))
                if is_visible and not isinstance(item, n.Function) and name not in file.bound:
                    known.setdefault(name, []).append(file)
        for name, value in overrides.items():
            for file in known.get(name, ()):
                file.overrides[name] = value
            if name not in known:
                listed = (
                    f"choose among {', '.join([*known][:20])}" if known else f"declare `const {name} = ...;`"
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
                if self.scope.check_new(name, item.span) and name in self._kernel_names:
                    message = f"two kernels are named `{name}`"
                    self._findings.add("duplicate-name", message, "rename one", item.span)
                self._kernel_names.add(name)
                self.kernels.append((item, self._header(Body(self, item))))
            case n.Import():
                pass
            case _:
                self.scope.find(item.name, item.span)

    def _resolve(self, item: Definition) -> Symbol:
        if item.name in self.bound:
            return self._given(item, *self.bound[item.name])
        if isinstance(item, n.Function):
            if item.compile_time_names:
                return Generic(item.name, item, partial(self._instance, item))
            self.functions.append(self._header(Body(self, item)))
            return self.functions[-1]
        if item.name in self.overrides:
            item = overridden(item, self._quoted(item, self.overrides[item.name]))
        if isinstance(item, n.Const):
            return declarations.constant(self.checker, item)
        return declarations.value_type(self.checker, item.type)

    def _quoted(self, item: Definition, value: ConstantValue) -> ConstantValue:
        """`-D MODE=max` means the text, if the constant is one and `max` is no other constant."""
        is_text = isinstance(item, n.Const) and isinstance(item.value, n.Text)
        if not (is_text and isinstance(value, str) and n.NAME.fullmatch(value)):
            return value
        is_constant = value in ("true", "false") or isinstance(self.definitions.get(value), n.Const)
        return value if is_constant else f'"{value}"'

    def _given(self, item: Definition, importer: ProgramChecker, binding: n.Binding) -> Symbol:
        """What the `with` of an import puts in the place of `item`."""
        kind = "const" if isinstance(item, n.Const) else "fn" if isinstance(item, n.Function) else "type"
        what = f"the value of `{item.name}`"
        with importer.scope.at_top():
            given = generics.argument(importer.checker, kind, binding.value, what)
        return (
            declarations.in_place_of(self.checker, item, given, binding.span)
            if isinstance(item, n.Const)
            else given
        )

    def _instance(self, item: n.Function, bindings: Bindings, call: Span | None) -> t.Function:
        shared = self.shared
        key = self, id(item), *[generics.identity(bindings[name]) for name in sorted(bindings)]
        if key not in shared.instances:
            calls = (call, *shared.calls)
            if len(calls) > MAX_CALL_DEPTH:
                message = f"calls are nested more than {MAX_CALL_DEPTH} deep"
                fix = f"call `{item.name}` in a branch of a `const if`: what follows one is always checked"
                raise Halted(message, fix, call)
            if len(shared.instances) >= MAX_INSTANCES:
                message = f"generic functions have more than {MAX_INSTANCES:,} instances"
                raise Halted(message, "pass a value that varies as a run-time parameter", call)
            parameters = tuple([each for each in item.parameters if not each.is_compile_time])
            plain = attrs.evolve(item, parameters=parameters, inferred=())
            shared.instances[key] = body = Body(self, plain, item.compile_time_names, bindings, calls)
            with self.scope.at_top(bindings), self._findings.within(body.context):
                if function := self._findings.attempt(lambda: self._header(body)):
                    self.functions.append(function)
        if (function := shared.instances[key].function) is None:
            raise Refused
        return function

    def _header(self, body: Body) -> t.Function:
        """Its body is checked later, so that calls need no recursion."""
        self.shared.unchecked.append(body)
        body.function = declarations.header(self.checker, body.item)
        return body.function

    def check_bodies(self) -> None:
        while self.shared.unchecked:
            body = self.shared.unchecked.pop()
            self.shared.calls = body.calls
            with self._findings.within(body.context):
                body.file._check_body(body)

    def _check_body(self, instance: Body) -> None:
        item, function = instance.item, instance.function
        self.scope.open()
        for name in instance.names:
            self.scope.declare(name, instance.bindings[name], item.span)
        # The body under a refused header may have findings of its own.
        salvage = partial(declarations.parameter, self.checker, of_kernel=isinstance(item, n.Kernel))
        parameters = (
            function.parameters
            if function
            else [self._findings.attempt(partial(salvage, each)) for each in item.parameters]
        )
        for node, parameter in zip(item.parameters, parameters, strict=True):
            self.scope.declare(node.name, parameter, node.span)
        declare_extents(self.scope, self._findings, parameters)
        statements = Statements(self.checker, item.name, function.results if function else None)
        body = statements.block(item.body)
        self.scope.close()
        if function:
            function.body = body
            if function.results and can_end(body):
                message = f"`{item.name}` can reach its end without a result"
                fix = f"end every path with `return x{'' if fixes.is_python(item.span) else ';'}`"
                self._findings.add("missing-return", message, fix, item.span)


def overridden(item: n.Const | n.TypeAlias, value: ConstantValue) -> n.Const | n.TypeAlias:
    from vyre_py.front.parser import as_source, parse_alone

    is_const = isinstance(item, n.Const)
    text = _spelling(value)
    try:
        items = parse_alone(
            as_source(f"{'const' if is_const else 'type'} {item.name} = {text};", f"<-D {item.name}>")
        ).items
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
