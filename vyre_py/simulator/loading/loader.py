"""PTX text to a `PtxModule`. Everything that can be refused is refused here, before any launch."""

from __future__ import annotations

import re
from math import prod

import attrs

import vyre_py.simulator.instructions  # noqa: F401  (fills the table of instructions)
from vyre_py.errors import ParseError, Source, VyreError
from vyre_py.simulator.decoding import syntax
from vyre_py.simulator.decoding.control_flow import Block, postorder
from vyre_py.simulator.decoding.errors import malformed, quoted, unsupported
from vyre_py.simulator.decoding.literals import integer
from vyre_py.simulator.decoding.operands import Usage
from vyre_py.simulator.decoding.symbols import Variable, undeclared, variable
from vyre_py.simulator.decoding.syntax import Definition, Module, Statement
from vyre_py.simulator.instructions.calls import Call, Function
from vyre_py.simulator.instructions.system_calls import SYSTEM_CALLS
from vyre_py.simulator.loading.functions import BodyBuilder, Context
from vyre_py.simulator.loading.variables import Globals
from vyre_py.simulator.machine.state import Dim3
from vyre_py.simulator.observing import Observer
from vyre_py.simulator.scalars import B64, round_up
from vyre_py.stages import without_collection

RECURSION_STACK = 16 * 1024
_HINTS = (".minnctapersm", ".maxnctapersm", ".noreturn", ".maxclusterrank")


@attrs.frozen(eq=False, repr=False)
class Entry:
    """A kernel. `shared` is the shared variables that it or its callees name."""

    name: str
    parameters: tuple[Variable, ...]
    required_block: Dim3 | None
    most_threads: int | None
    most_registers: int | None
    shared: tuple[Variable, ...]
    start: Block
    local_size: int
    registers: int
    contends: bool


@attrs.frozen(eq=False, repr=False)
class PtxModule:
    """The kernels of one PTX text, and the variables that persist between their launches."""

    entries: dict[str, Entry]
    globals: Globals


def parse_ptx(text: str, name: str = "<ptx>", observer: Observer | None = None) -> PtxModule:
    """Loads PTX. Raises ParseError for bad text, and DeviceError for what is not simulated."""
    if not isinstance(text, str):
        raise ParseError(f"PTX is text, not {type(text).__name__}", "decode it to a str first")
    source = Source(name, text.removeprefix("\ufeff").rstrip("\0").replace("\r\n", "\n"))
    with without_collection():
        module = syntax.parse(source)
        context = Context(module.directives[0], observer)
        try:
            return _Loader(context).load(module)
        except VyreError as error:
            error.span = context.statement.span
            raise


class _Loader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._callees: dict[Function, list[Function]] = {}
        self._recursive: set[Function] = set()

    def load(self, module: Module) -> PtxModule:
        context = self._context
        functions = [self._declare(definition) for definition in module.definitions]
        for directive in module.directives:
            context.statement = directive
            self._directive(directive)
        for declaration in module.declarations:
            context.statement = declaration.statement
            context.globals.declare(declaration, context.scope)
        kernels = []
        for definition, function in zip(module.definitions, functions, strict=True):
            context.statement = definition.statement
            if definition.body is not None:
                if function.blocks:
                    raise malformed(f"{quoted(definition.name)} is defined twice", "rename one of them")
                parameters = BodyBuilder(context, function).build(definition, definition.body)
                kernels += [(definition, function, parameters)] * definition.is_entry
        self._link()
        entries = {kernel[0].name: self._entry(*kernel) for kernel in kernels}
        return PtxModule(entries, context.globals)

    def _directive(self, directive: Statement) -> None:
        first, *others = re.findall(r"[\w$%]+", directive.rest)
        names = self._context.scope.names
        if directive.opcode == ".alias":
            if others[0] not in names:
                raise undeclared(others[0])
            names[first] = names[others[0]]
        elif directive.opcode == ".address_size":
            if integer(first) != 64:
                raise unsupported(f"{quoted(directive.text)}: its addresses have 64 bits")
        elif not re.fullmatch(r"(sm|compute)_[0-9]+[af]?", first) or "map_f64_to_f32" in others:
            raise unsupported(f"the target {quoted(directive.text)}")

    def _declare(self, definition: Definition) -> Function:
        context, name = self._context, definition.name
        context.statement = definition.statement
        spaces = {each.space for each in definition.results + definition.parameters}
        if not spaces <= ({"param"} if definition.is_entry else {"param", "reg"}):
            raise malformed(f"the parameters of {quoted(name)} must be declared .param")
        if definition.is_entry and definition.results:
            raise malformed(f"the kernel {quoted(name)} cannot return a value")
        results, parameters = (
            tuple(max(variable(each).size, 1) for each in declarations)
            for declarations in (definition.results, definition.parameters)
        )
        symbol = context.scope.names.get(name)
        if not isinstance(symbol, Variable):
            symbol = Variable(name, "code", B64)
            context.scope.define(name, symbol)
            context.globals.place(symbol)
            usage = Usage(definition.is_entry, context.observer is not None)
            start = Block(definition.statement)
            context.functions[symbol] = Function(symbol, usage, start, results, parameters)
        function = context.functions[symbol]
        declared = function.usage.is_entry, function.result_sizes, function.parameter_sizes
        if declared != (definition.is_entry, results, parameters):
            raise malformed(f"{quoted(name)} does not match its earlier declaration")
        return function

    def _link(self) -> None:
        context = self._context
        functions = list(context.functions.values())
        for function in functions:
            step = SYSTEM_CALLS.get((function.symbol.name, function.result_sizes, function.parameter_sizes))
            if step and not function.blocks:
                context.statement = function.start.statement
                BodyBuilder(context, function).build_system_call(step)
        for function in functions:
            context.statement = function.start.statement
            self._callees[function] = [callee for call in function.calls for callee in self._resolve(call)]
            for used in function.usage.variables:
                if used.external and used.space != "shared":
                    raise unsupported(f"the external variable {quoted(used.name)}")
        alignment = max((function.frame_alignment for function in functions), default=1)
        rank = 0
        # Callees come first, so that threads finish a call before those who skipped it go on.
        for function in postorder(functions, self._callees.__getitem__):
            if function in postorder(self._callees[function], self._callees.__getitem__):
                self._save_registers(function)
            function.frame_size = round_up(function.frame_size, alignment)
            for block in function.blocks:
                block.rank = rank = rank + 1
                block.needs.clear()
                block.writes.clear()

    def _resolve(self, call: Call) -> list[Function]:
        context = self._context
        if call.callee and not call.callee.blocks:
            context.statement = call.continuation.statement
            raise unsupported(f"the external function {quoted(call.callee.symbol.name)}")
        candidates = [call.callee] if call.callee else context.functions.values()
        callees = [one for one in candidates if one.blocks and not one.usage.is_entry and call.fits(one)]
        call.dispatch.update({context.globals.addresses[callee.symbol]: callee.start for callee in callees})
        return callees

    def _save_registers(self, function: Function) -> None:
        self._recursive.add(function)
        start = round_up(function.frame_size, 8)
        for call in function.calls:
            live = function.liveness.live_at(call.continuation)
            call.saved = [(slot, start + 8 * k) for k, slot in enumerate(live)]
            function.frame_size = max(function.frame_size, start + 8 * len(call.saved))

    def _entry(self, definition: Definition, kernel: Function, parameters: list[Variable]) -> Entry:
        reached = postorder([kernel], self._callees.__getitem__)
        stack: dict[Function, int] = {}
        for function in reached:
            deepest = max((stack.get(callee, 0) for callee in self._callees[function]), default=0)
            stack[function] = function.frame_size + deepest
        recurses = not self._recursive.isdisjoint(reached)
        shared = {used: None for f in reached for used in f.usage.variables if used.space == "shared"}
        bounds = self._launch_bounds(definition)
        return Entry(
            name=kernel.symbol.name,
            parameters=tuple(parameters),
            required_block=bounds.get(".reqntid"),
            most_threads=prod(bounds[".maxntid"]) if ".maxntid" in bounds else None,
            most_registers=bounds[".maxnreg"][0] if ".maxnreg" in bounds else None,
            shared=tuple(shared),
            start=kernel.start,
            local_size=stack[kernel] + RECURSION_STACK * recurses,
            registers=sum(function.liveness.most_held for function in reached),
            contends=any(block.ends_iteration and block.contends for f in reached for block in f.blocks),
        )

    def _launch_bounds(self, definition: Definition) -> dict[str, Dim3]:
        bounds = {}
        self._context.statement = definition.statement
        for directive in definition.tuning:
            name, *numbers = directive.replace(",", " ").split()
            if name in (".reqntid", ".maxntid", ".maxnreg"):
                if not 1 <= len(numbers) <= 3:
                    raise malformed(f"{name} takes one to three numbers")
                x, y, z = [*map(integer, numbers), 1, 1][:3]
                bounds[name] = x, y, z
            elif name not in _HINTS:
                raise unsupported(f"the directive {quoted(name)}")
        return bounds
