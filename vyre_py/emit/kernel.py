"""Writes one kernel as an LLVM function, inlining every call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from vyre_py.emit import loops
from vyre_py.emit.access import Access
from vyre_py.emit.arithmetic import apply_all
from vyre_py.emit.atomics import atomic, fence
from vyre_py.emit.collectives import Collectives
from vyre_py.emit.conversions import Cell, convert, convert_scalar, from_parts, lanes
from vyre_py.emit.integers import negate
from vyre_py.emit.memory import View
from vyre_py.emit.parameters import bind_parameters, function_header
from vyre_py.emit.reports import Reports
from vyre_py.emit.specials import OPEN_INDICES, Place, Specials
from vyre_py.emit.stencils import Stencils
from vyre_py.emit.storage import array_view, broadcast_view, zero
from vyre_py.emit.threads import Threads
from vyre_py.emit.values import FALSE, Operand, Value, constant, gather, parts, splat
from vyre_py.emit.writer import Label, ModuleWriter, Writer
from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.ir import typed as t
from vyre_py.ir.types import BOOL


@attrs.frozen
class _Exits:
    """Where `return`, `break` and `continue` go."""

    function_end: Label
    results: list[Cell]
    loop_end: Label | None = None
    iteration_end: Label | None = None


class KernelWriter:
    def __init__(self, module: ModuleWriter, kernel: CheckedKernel, bounds: str) -> None:
        self.w = w = Writer(module)
        self.kernel = kernel
        self.exits = _Exits(w.label(), [])
        self.threads = Threads(w, kernel.signature)
        self.reports = Reports(w, self.threads, self.exits.function_end, kernel.signature.can_trap)
        self.collectives = Collectives(w, self.threads, self.reports, partial(broadcast_view, w, kernel))
        self.access = Access(w, self.reports, kernel.sites, bounds)
        self.specials = Specials(w, kernel, self.threads, self.access, self.collectives)
        self.stencils: Stencils | None = Stencils(w)
        # Nothing recurses, so one table serves every function, and one cell every copy of a variable.
        self.variables: dict[t.Variable, Operand | Cell] = {}
        self.views: dict[t.Storage, View] = {}
        self.result_cells: dict[t.Function, list[Cell]] = {}
        self.returns_early: dict[t.Function, bool] = {}
        self.loop_depth = 0
        self.read_previous: Callable[[], Operand] = lambda: FALSE

    def write(self) -> None:
        w, function = self.w, self.kernel.function
        self.bind(function, bind_parameters(w, self.kernel))
        self.specials.begin_kernel()
        self.block(function.body)
        w.jump(self.exits.function_end)
        self.reports.write_fault_record()
        w.enter(self.exits.function_end)
        self.specials.end_kernel()
        w.do("ret void")
        w.module.branches[function.name] = w.branches
        w.module.add_function(f"{self.header()} {{\n{w.body()}\n}}")

    def header(self) -> str:
        return function_header(self.w.module, self.kernel)

    def bind(self, function: t.Function, args: list[Operand | View]) -> None:
        for parameter, arg in zip(function.parameters, args, strict=True):
            if isinstance(parameter, t.Storage) and isinstance(arg, View):
                self.views[parameter] = arg
            elif isinstance(parameter, t.Variable) and not isinstance(arg, View):
                self.variables[parameter] = arg

    def block(self, body: t.Block) -> None:
        for statement in body:
            if self.w.is_reachable:
                _STATEMENTS[type(statement)](self, statement)

    def operand(self, node: t.Expr) -> Operand:
        return _EXPRESSIONS[type(node)](self, node)

    def scalar(self, node: t.Expr) -> Value:
        return parts(self.operand(node))[0]

    def results(self, node: t.Expr) -> list[Operand]:
        if isinstance(node, t.Call):
            return self.call(node)
        return self.operation(node) if isinstance(node, t.Operation) else [self.operand(node)]

    def declare(self, node: t.Declare) -> None:
        for variable, value in zip(node.variables, self.results(node.value), strict=True):
            if variable.mutable:
                if not isinstance(cell := self.variables.get(variable), Cell):
                    self.variables[variable] = cell = Cell(self.w, variable.type)
                cell.set(value)
            else:
                self.variables[variable] = value

    def declare_array(self, node: t.DeclareArray) -> None:
        if node.storage.space == "private":
            zero(self.w, self.view_of(node.storage))

    def assign(self, node: t.Assign) -> None:
        target = node.target
        if isinstance(target, t.Element):
            row, index = self.row_and_index(target.reference)
            self.read_previous = partial(self.access.load, target, row, index, None)
            self.access.store(target, row, index, self.operand(node.value))
            return
        whole = target.vector if isinstance(target, t.Lane) else target
        cell = self.variables[whole.variable] if isinstance(whole, t.Read) else None
        assert isinstance(cell, Cell)
        if isinstance(target, t.Lane):
            index = self.scalar(target.index)
            self.read_previous = lambda: self.access.lane(target, cell.get(), index)
            value = self.scalar(node.value)
            cell.set(self.access.with_lane(target, cell.get(), index, value))
        else:
            self.read_previous = cell.get
            cell.set(self.operand(node.value))

    def choose(self, node: t.If) -> None:
        w, after = self.w, self.w.label()
        for arm in node.arms:
            condition = self.condition(arm)
            if condition.known == 1:
                self.block(arm.body)
                break
            if condition.known is None:
                with w.when(condition):
                    self.block(arm.body)
                    w.jump(after)
        else:
            self.block(node.otherwise)
        w.resume(after)

    def condition(self, arm: t.Arm) -> Value:
        return self.scalar(arm.condition)

    def iterate(self, body: t.Block, loop_end: Label) -> None:
        outer, iteration_end = self.exits, self.w.label()
        self.exits = _Exits(outer.function_end, outer.results, loop_end, iteration_end)
        self.block(body)
        self.exits = outer
        self.w.resume(iteration_end)

    def count(self, node: t.For) -> None:
        after = self.w.label()

        def iteration(value: Value) -> None:
            self.variables[node.variable] = value
            self.iterate(node.body, after)

        if node.unrolled is not None:
            loops.unrolled(self.w, node.variable.type, node.unrolled, iteration)
        else:
            bounds = [self.scalar(bound) for bound in (node.start, node.stop, node.step)]
            self.loop_depth += 1
            loops.rolled(self.w, bounds, node.factor, iteration, after)
            self.loop_depth -= 1
        self.w.resume(after)

    def repeat(self, node: t.While) -> None:
        w, again, after = self.w, self.w.label(), self.w.label()
        w.enter(again)
        self.loop_depth += 1
        w.leave_unless(self.scalar(node.condition), after)
        self.iterate(node.body, after)
        self.loop_depth -= 1
        # ptxas miscounts the trips of a loop that it unrolls if the counter wraps, or is far from its bound.
        w.jump(again, keep_rolled=True)
        w.enter(after)

    def jump(self, node: t.Break | t.Continue) -> None:
        label = self.exits.loop_end if isinstance(node, t.Break) else self.exits.iteration_end
        assert label
        self.w.jump(label)

    def returned(self, node: t.Return) -> list[Operand]:
        return [result for value in node.values for result in self.results(value)]

    def leave(self, node: t.Return) -> None:
        for cell, value in zip(self.exits.results, self.returned(node), strict=True):
            cell.set(value)
        self.w.jump(self.exits.function_end)

    def barrier(self, node: t.Barrier) -> None:
        if node.scope == "workgroup":
            self.collectives.workgroup_barrier()
        else:
            self.collectives.subgroup_barrier()

    def check(self, node: t.Assert) -> None:
        self.reports.trap_unless(
            self.scalar(node.condition) if node.condition else FALSE, self.kernel.sites[node, 0]
        )

    def print(self, node: t.Print) -> None:
        self.reports.print(self.kernel.sites[node, 0], [self.operand(arg) for arg in node.args])

    def read(self, node: t.Read) -> Operand:
        held = self.variables[node.variable]
        return held.get() if isinstance(held, Cell) else held

    def operation(self, node: t.Operation) -> list[Operand]:
        w, op, width = self.w, node.op, node.operand_type.lanes
        args = [self.operand(arg) for arg in node.args]
        if op.group in ("subgroup", "workgroup"):
            return [self.collectives.operation(op.name, args)]
        if width == 1 and not node.library:
            return [*apply_all(w, op.name, *[parts(arg)[0] for arg in args])]
        by_lane = zip(*[lanes(w, arg) * (width // arg.type.lanes) for arg in args], strict=True)
        if node.library:
            return [gather(node.type, [self.library_call(node.library, lane) for lane in by_lane])]
        by_result = zip(*[apply_all(w, op.name, *lane) for lane in by_lane], strict=True)
        return [gather(result[0].type.with_lanes(width), list(result)) for result in by_result]

    def library_call(self, function: t.Function, args: tuple[Value, ...]) -> Value:
        wide = function.results[0]
        (result,) = self.inline(function, [convert_scalar(self.w, arg, wide) for arg in args])
        return convert_scalar(self.w, parts(result)[0], args[0].type)

    def call(self, node: t.Call) -> list[Operand]:
        if self.stencils and self.stencils.suits(node.function):
            values = [self.operand(arg) for arg in node.args if not isinstance(arg, t.Reference)]
            return self.stencils.call(node.function, values, lambda args: self.inline(node.function, [*args]))
        args = [
            self.part(arg, len(arg.indices)) if isinstance(arg, t.Reference) else self.operand(arg)
            for arg in node.args
        ]
        return self.inline(node.function, args)

    def inline(self, function: t.Function, args: list[Operand | View]) -> list[Operand]:
        w, outer, body = self.w, self.exits, function.body
        self.bind(function, args)
        # With its one `return` at the end, a function's results need no slots, and keep their facts.
        if function not in self.returns_early:
            self.returns_early[function] = _returns(body[:-1])
        last = body[-1] if body and not self.returns_early[function] else None
        if isinstance(last, t.Return):
            self.block(body[:-1])
            return self.returned(last) if w.is_reachable else [splat(type, 0) for type in function.results]
        if function not in self.result_cells:
            self.result_cells[function] = [Cell(w, type) for type in function.results]
        self.exits = exits = _Exits(w.label(), self.result_cells[function])
        self.block(body)
        self.exits = outer
        w.resume(exits.function_end)
        return [cell.get() for cell in exits.results]

    def logical(self, node: t.Logical) -> Operand:
        w, left = self.w, self.scalar(node.left)
        is_open = left if node.symbol == "&&" else negate(w, left)
        if is_open.known is not None:
            return self.scalar(node.right) if is_open.known else left
        result = w.scratch(BOOL)
        w.set(result, constant(BOOL, node.symbol == "||"))
        with w.when(is_open):
            w.set(result, self.scalar(node.right))
        return w.get(result)

    def vector(self, node: t.Vector) -> Operand:
        return gather(
            node.type, [self.scalar(lane) for lane in node.lanes] * (node.type.lanes // len(node.lanes))
        )

    def view_of(self, storage: t.Storage) -> View:
        if storage not in self.views:
            self.views[storage] = array_view(self.w, self.kernel, storage)
        return self.views[storage]

    def part(self, node: t.Reference, axes: int) -> View:
        """What the first indices of a reference select."""
        view = self.view_of(node.storage)
        for axis, index in enumerate(node.indices[:axes]):
            view = self.access.part(node, axis, view, self.scalar(index))
        return view

    def row_and_index(self, node: t.Reference) -> tuple[View, Value]:
        return self.part(node, len(node.indices) - 1), self.scalar(node.indices[-1])

    def element(self, node: t.Element) -> Operand:
        row, index = self.row_and_index(node.reference)
        return self.access.load(node, row, index, self.operand(node.fill) if node.fill else None)

    def special(self, node: t.Special) -> Operand:
        open_indices = OPEN_INDICES.get(node.intrinsic.name, 0)
        args = [
            self.place(arg, open_indices) if isinstance(arg, t.Reference) else self.operand(arg)
            for arg in node.args
        ]
        return self.specials.lower(node, args) or FALSE

    def place(self, node: t.Reference, open_indices: int) -> Place:
        axes = len(node.indices) - open_indices
        return Place(node, self.part(node, axes), [self.scalar(index) for index in node.indices[axes:]])

    def atomic(self, node: t.Atomic) -> Operand:
        row, index = self.row_and_index(node.reference)
        args = [self.scalar(arg) for arg in node.args]
        element = self.access.part(node.reference, len(node.reference.indices) - 1, row, index)
        if self.loop_depth:
            self.reports.stop_after_any_fault()
        return atomic(self.w, node.op.name, element, args, node.order)


def _returns(body: t.Block) -> bool:
    return any(isinstance(s, t.Return) or any(map(_returns, t.blocks(s))) for s in body)


_STATEMENTS: dict[type, Callable[[KernelWriter, Any], object]] = {
    t.Declare: KernelWriter.declare,
    t.DeclareArray: KernelWriter.declare_array,
    t.Assign: KernelWriter.assign,
    t.Evaluate: lambda k, node: k.results(node.value),
    t.If: KernelWriter.choose,
    t.For: KernelWriter.count,
    t.While: KernelWriter.repeat,
    t.Break: KernelWriter.jump,
    t.Continue: KernelWriter.jump,
    t.Return: KernelWriter.leave,
    t.Barrier: KernelWriter.barrier,
    t.Fence: lambda k, node: fence(k.w, node.order),
    t.Assert: KernelWriter.check,
    t.Print: KernelWriter.print,
}

_EXPRESSIONS: dict[type, Callable[[KernelWriter, Any], Operand]] = {
    t.Constant: lambda k, node: splat(node.type, node.value),
    t.Read: KernelWriter.read,
    t.Previous: lambda k, node: k.read_previous(),
    t.Builtin: lambda k, node: k.threads.builtin(node.name, node.axis),
    t.Length: lambda k, node: k.part(node.reference, len(node.reference.indices)).extents[0],
    t.Operation: lambda k, node: k.operation(node)[0],
    t.Call: lambda k, node: k.call(node)[0],
    t.Logical: KernelWriter.logical,
    t.Convert: lambda k, node: convert(k.w, k.operand(node.value), node.type),
    t.Bitcast: lambda k, node: from_parts(k.w, parts(k.operand(node.value)), node.type),
    t.Vector: KernelWriter.vector,
    t.Lane: lambda k, node: k.access.lane(node, k.operand(node.vector), k.scalar(node.index)),
    t.Element: KernelWriter.element,
    t.Atomic: KernelWriter.atomic,
    t.Special: KernelWriter.special,
}
