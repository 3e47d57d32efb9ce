"""Flattens a kernel whose threads are independent into one graph of steps.

Loops marked `unroll` are unrolled, branches become selects and guards, and `var` arrays become values. A call
stays one step, unless it needs what only the kernel has: a `var` array, or its place in the grid.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import attrs

from vyre_py.gate import folding
from vyre_py.gate.calls import BUILTINS
from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.limits import MAX_EXPANDED_NODES, deep_recursion
from vyre_py.ir.ops import AXIS_BUILTINS, NAMED_OPS, PLAIN_BUILTINS
from vyre_py.ir.types import BOOL, U64, ValueType
from vyre_py.lower.accesses import Accesses, Place
from vyre_py.lower.branches import Action, State
from vyre_py.lower.effects import GRID_IDS, Effects, Survey, cannot_cut, operation_cost, refuse_joint_work
from vyre_py.lower.steps import Graph, Step, Value

_BUILTIN_NAMES = {*BUILTINS, *NAMED_OPS, *AXIS_BUILTINS, *PLAIN_BUILTINS}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne", "min", "max", "mul_hi")


class Flattened(NamedTuple):
    steps: list[Step]
    parameter_names: list[str]
    tables: dict[str, t.Storage]


def flatten(kernel: CheckedKernel, bounds: str, prefix: str) -> Flattened:
    """The steps that a kernel needs, in the order of its source.

    New names start with `prefix`. The steps may run as a part of the grid: they take its first workgroup and
    the whole grid's size from the `u32` parameters `first_x` and `grid_x`, and so for y and z.
    """
    with deep_recursion():
        return _Flattener(kernel, bounds, prefix).run()


class _Exits(NamedTuple):
    """The cells that hold true until a `return`, `break` or `continue`."""

    function: object = None
    loop: object = None
    iteration: object = None


class _Flattener:
    def __init__(self, kernel: CheckedKernel, bounds: str, prefix: str) -> None:
        self.kernel = kernel
        self.prefix = prefix
        self.graph = Graph()
        self.state = State(self.graph)
        self.survey = Survey()
        self.accesses = Accesses(self.graph, self.state, bounds, self.name_of)
        self.names: dict[t.Storage | t.Variable, str] = {}
        self.fixed: dict[t.Variable, Value] = {}
        self.places: dict[t.Storage, Place] = {}
        self.lanes_of: dict[Value, Sequence[Value]] = {}
        self.arrays: dict[t.Storage, object] = {}
        """For each `var` array, what marks the cells of its latest declaration."""
        self.exits = _Exits()
        self.nodes = 0
        self.read_previous: Callable[[], Value] = lambda: self.graph.false

    def run(self) -> Flattened:
        function = self.kernel.function
        for parameter in function.parameters:
            name = self.prefix * (parameter.name in _BUILTIN_NAMES) + parameter.name
            self.names[parameter] = name
            if isinstance(parameter, t.Variable):
                self.fixed[parameter] = self.graph.pure(parameter.type, name, names=(name,))
        self.block(function.body)
        steps = self.graph.needed()
        self.refuse_neighbours(set(steps))
        tables = {
            name: s for s, name in self.names.items() if isinstance(s, t.Storage) and s.space == "table"
        }
        return Flattened(steps, [self.names[parameter] for parameter in function.parameters], tables)

    def name_of(self, storage: t.Storage) -> str:
        if storage not in self.names:
            self.names[storage] = f"{self.prefix}{len(self.names)}_{storage.name}"
        return self.names[storage]

    def refuse_neighbours(self, needed: set[Step]) -> None:
        """Refuses a kernel that surely reads what another thread of the workgroup writes."""
        own = self.builtin(t.Builtin(None, U64, "global_id"))
        accesses = [
            (p.storage, _offset(p.indices[0], own), s) for p, s in self.accesses.certain if s in needed
        ]
        stored = {(storage, offset) for storage, offset, step in accesses if not step.is_load}
        reach = self.kernel.signature.workgroup[0]
        for storage, offset, step in accesses:
            if offset is None or not step.is_load:
                continue
            if any((storage, offset + gap) in stored for gap in range(1 - reach, reach) if gap):
                reason = f"this reads an element of `{storage.name}` that another thread writes"
                raise cannot_cut(reason, "write the results to another buffer", step.span)

    def block(self, body: t.Block) -> None:
        cells = self.state.cells
        for position, statement in enumerate(body):
            if self.state.has_ended:
                return
            _STATEMENTS[type(statement)](self, statement)
            if any(self.exits) and any(key and cells[key] is not self.graph.true for key in self.exits):
                self.unless_left(partial(self.block, body[position + 1 :]))
                return

    def unless_left(self, action: Action) -> None:
        keys, running = [key for key in self.exits if key], self.graph.true
        for key in keys:
            running = self.graph.both(running, self.state.cells[key])

        def resume() -> None:
            for key in keys:
                self.state.set(key, self.graph.true)
            action()

        self.state.branch(running, resume)

    def new_exit(self) -> object:
        self.state.set(key := object(), self.graph.true)
        return key

    def declare(self, node: t.Declare) -> None:
        for variable, value in zip(node.variables, self.results(node.value), strict=True):
            if variable.mutable:
                self.state.set(variable, value)
            else:
                self.fixed[variable] = value

    def declare_array(self, node: t.DeclareArray) -> None:
        refuse_joint_work(node)
        self.arrays[node.storage] = object()

    def array_cell(self, storage: t.Storage, position: int) -> object:
        """The key of an element. Its cell is made, as zero, only when it is first used."""
        key = self.arrays[storage], position
        self.state.cells.setdefault(key, self.graph.constant(storage.type.element, 0))
        return key

    def assign(self, node: t.Assign) -> None:
        target = node.target
        if isinstance(target, t.Element):
            place = self.place(target.reference)
            self.read_previous = partial(self.load, target, place, None)
            self.store(target, place, self.value(node.value))
        elif isinstance(target, t.Lane):
            self.assign_lane(target, node.value)
        else:
            self.read_previous = partial(self.read, target)
            self.state.set(target.variable, self.value(node.value))

    def assign_lane(self, target: t.Lane, given: t.Expr) -> None:
        assert isinstance(target.vector, t.Read)
        vector, index = self.read(target.vector), self.value(target.index)
        previous = self.lane(vector, index, target)
        self.read_previous = lambda: previous
        value, lanes = self.value(given), []
        for position, old in enumerate(self.lanes(vector, target)):
            if index.step:
                is_chosen = self.graph.pure(BOOL, f"{{0}} == {position}", index, cost=1)
            else:
                is_chosen = self.graph.constant(BOOL, index.known == position)
            lanes.append(self.graph.select(is_chosen, value, old))
        self.state.set(target.vector.variable, self.gather(vector.type, lanes))

    def choose(self, node: t.If, first: int = 0) -> None:
        if first == len(node.arms):
            self.block(node.otherwise)
            return
        arm = node.arms[first]
        condition = self.value(arm.condition)
        self.state.branch(condition, lambda: self.block(arm.body), lambda: self.choose(node, first + 1))

    def loop(self, node: t.For | t.While) -> None:
        if isinstance(node, t.While) or node.unrolled is None:
            self.survey.effects(
                self.kernel.function
            )  # A barrier is the better reason: no unrolling mends it.
            fix = "write `unroll for` with constant bounds, or move the loop into a function of plain values"
            raise cannot_cut("it has a loop", fix, node.span)
        outer, loop = self.exits, self.new_exit()
        for index in node.unrolled:
            self.count(node)
            self.fixed[node.variable] = self.graph.constant(node.variable.type, index)
            self.exits = _Exits(outer.function, loop, self.new_exit())
            self.unless_left(lambda: self.block(node.body))
        self.exits = outer

    def jump(self, node: t.Break | t.Continue) -> None:
        self.state.set(
            self.exits.loop if isinstance(node, t.Break) else self.exits.iteration, self.graph.false
        )

    def leave(self, node: t.Return) -> None:
        if self.exits.function is None:
            self.state.end_thread()
            return
        for position, value in enumerate([result for given in node.values for result in self.results(given)]):
            self.state.set((self.exits.function, position), value)
        self.state.set(self.exits.function, self.graph.false)

    def check(self, node: t.Assert) -> None:
        args = (self.value(node.condition),) if node.condition else ()
        template = ("assert({0}, " if args else "trap(") + _braced(str(n.Text(node.text))) + ")"
        self.accesses.add(Step(template, args, node.span, 1), (), Effects(may_stop=True))

    def print(self, node: t.Print) -> None:
        args = tuple([self.value(arg) for arg in node.args])
        text = _braced(str(n.Text("{}".join(map(_braced, node.pieces)))))
        template = f"print({', '.join([text, *_holes(args)])})"
        self.accesses.add(Step(template, args, node.span, 1), (), Effects(prints=True))

    def value(self, node: t.Expr) -> Value:
        self.count(node)
        return _EXPRESSIONS[type(node)](self, node)

    def count(self, node: t.Node) -> None:
        self.nodes += 1
        if self.nodes > MAX_EXPANDED_NODES:
            reason = f"it has more than {MAX_EXPANDED_NODES:,} nodes once it is unrolled"
            raise cannot_cut(reason, "move repeated work into a function with a plain loop", node.span)

    def results(self, node: t.Expr) -> Sequence[Value]:
        if isinstance(node, t.Call):
            return self.call(node)
        return self.operation(node) if isinstance(node, t.Operation) else [self.value(node)]

    def read(self, node: t.Read) -> Value:
        return self.state.cells[node.variable] if node.variable.mutable else self.fixed[node.variable]

    def builtin(self, node: t.Builtin) -> Value:
        graph, axis, extent = self.graph, "xyz"[node.axis], self.kernel.signature.workgroup[node.axis]
        if node.name == "workgroup_size":
            return graph.constant(U64, extent)
        if node.name not in GRID_IDS:
            return graph.pure(U64, f"{node.name}.{axis}" if node.name in AXIS_BUILTINS else node.name)
        if node.name == "num_workgroups":
            return graph.pure(U64, f"u64({self.prefix}grid_{axis})", names=(f"{self.prefix}grid_{axis}",))
        first = f"{self.prefix}first_{axis}"
        template = f"u64({first} + u32(workgroup_id.{axis}))"
        if node.name == "global_id":
            template += f" * {extent} + local_id.{axis}"
        return graph.pure(U64, template, names=(first,))

    def operation(self, node: t.Operation) -> Sequence[Value]:
        refuse_joint_work(node)
        op, args = node.op, [self.value(arg) for arg in node.args]
        if len(op.results) == 1 and (constants := _as_constants(args)):
            known = folding.evaluate(t.Operation(None, node.type, op, node.operand_type, constants))
            if known is not None:
                return [self.graph.constant(node.type, known)]
        if op.name in _COMMUTATIVE:
            args.sort(key=lambda value: value.number)
        if op.symbol is None:
            template = f"{op.name}({', '.join(_holes(args))})"
        else:
            template = f"{{0}} {op.symbol} {{1}}" if len(args) == 2 else f"{op.symbol}({{0}})"
        step = Step(template, tuple(args), node.span, 1, operation_cost(node))
        return self.graph.add(step, t.result_types(node)).results

    def convert(self, node: t.Convert) -> Value:
        value = self.value(node.value)
        if value.type is node.type:
            return value
        constants = _as_constants([value])
        if constants and (known := folding.evaluate(t.Convert(None, node.type, constants[0]))) is not None:
            return self.graph.constant(node.type, known)
        return self.graph.pure(node.type, f"{node.type}({{0}})", value, operations=1, cost=1)

    def bitcast(self, node: t.Bitcast) -> Value:
        return self.graph.pure(
            node.type, f"bitcast({node.type}, {{0}})", self.value(node.value), operations=1
        )

    def logical(self, node: t.Logical) -> Value:
        left, key = self.value(node.left), object()
        self.state.set(key, self.graph.constant(BOOL, node.symbol == "||"))
        is_open = left if node.symbol == "&&" else self.graph.negate(left)
        self.state.branch(is_open, lambda: self.state.set(key, self.value(node.right)))
        return self.state.cells[key]

    def gather(self, type: ValueType, lanes: Sequence[Value]) -> Value:
        if type.lanes == 1:
            return lanes[0]
        vector = self.graph.pure(type, f"{type}({', '.join(_holes(lanes))})", *lanes)
        self.lanes_of[vector] = [*lanes] * (type.lanes // len(lanes))
        return vector

    def lanes(self, value: Value, node: t.Node) -> list[Value]:
        if value.type.lanes == 1:
            return [value]
        return [self.lane(value, self.graph.constant(U64, k), node) for k in range(value.type.lanes)]

    def lane(self, vector: Value, index: Value, node: t.Node) -> Value:
        is_fixed = index.known is not None and 0 <= index.known < vector.type.lanes
        if is_fixed and vector in self.lanes_of:
            return self.lanes_of[vector][int(index.known or 0)]
        step = Step("({0})[{1}]", (vector, index), node.span, cost=0 if is_fixed else vector.type.lanes)
        return self.accesses.add(step, (vector.type.element,), Effects(indexes=not is_fixed))[0]

    def place(self, node: t.Reference) -> Place:
        storage, indices = self.places.get(node.storage) or (node.storage, ())
        return Place(storage, (*indices, *[self.value(index) for index in node.indices]))

    def length(self, node: t.Length) -> Value:
        storage, indices = self.place(node.reference)
        if storage.type.shape:
            return self.graph.constant(U64, storage.type.shape[len(indices)])
        name = self.name_of(storage)
        return self.graph.pure(U64, f"len({name})", names=(name,), operations=1)

    def element(self, node: t.Element) -> Value:
        place = self.place(node.reference)
        return self.load(node, place, self.value(node.fill) if node.fill else None)

    def load(self, node: t.Element, place: Place, fill: Value | None) -> Value:
        storage = place.storage
        if storage.space == "table" and (indices := _as_constants(place.indices)):
            known = folding.evaluate(t.Element(None, node.type, t.Reference(None, storage, indices)))
            if known is not None:
                return self.graph.constant(node.type, known)
        if storage.space != "private":
            return self.accesses.load(place, node.type, fill, node.span)
        lanes = (
            self.lanes(fill, node) if fill else [self.graph.constant(node.type.element, 0)] * node.type.lanes
        )
        for lane, position in enumerate(self.accesses.positions(place, len(lanes), bool(fill), node.span)):
            if position is not None:
                lanes[lane] = self.state.cells[self.array_cell(storage, position)]
        return self.gather(node.type, lanes)

    def store(self, node: t.Element, place: Place, value: Value) -> None:
        if place.storage.space != "private":
            self.accesses.store(place, value, node.span)
            return
        positions = self.accesses.positions(place, value.type.lanes, False, node.span)
        for position, lane in zip(positions, self.lanes(value, node), strict=True):
            if position is not None:
                self.state.set(self.array_cell(place.storage, position), lane)

    def call(self, node: t.Call) -> Sequence[Value]:
        self.count(node)
        function, effects = node.function, self.survey.effects(node.function)
        given = [self.place(arg) if isinstance(arg, t.Reference) else self.value(arg) for arg in node.args]
        places = [arg for arg in given if isinstance(arg, Place)]
        if effects.sees_grid or (places and any(place.storage.space == "private" for place in places)):
            return self.inline(function, given)
        args: list[Value] = []
        spelt = []
        read: list[Place] = []
        written: list[Place] = []
        for parameter, arg in zip(function.parameters, given, strict=True):
            if isinstance(parameter, t.Storage) and isinstance(arg, Place):
                spelt.append(self.accesses.spell(arg, args))
                (read if parameter.type.access == "in" else written).append(arg)
            elif isinstance(arg, Value):
                spelt.append(f"{{{len(args)}}}")
                args.append(arg)
        template = f"{function.name}({', '.join(spelt)})"
        step = Step(template, tuple(args), node.span, 1, effects.cost, names=(function.name,))
        if read and effects.indexes:
            step.cost = None
        if read and any(place.indices for place in read):
            effects = attrs.evolve(effects, indexes=True)
        return self.accesses.add(step, function.results, effects, read, written)

    def inline(self, function: t.Function, args: list[Place | Value]) -> list[Value]:
        for parameter, arg in zip(function.parameters, args, strict=True):
            if isinstance(parameter, t.Storage) and isinstance(arg, Place):
                self.places[parameter] = arg
            elif isinstance(parameter, t.Variable) and isinstance(arg, Value):
                self.fixed[parameter] = arg
        outer, own = self.exits, self.new_exit()
        for position, type in enumerate(function.results):
            self.state.set((own, position), self.graph.constant(type, 0))
        self.exits = _Exits(own)
        self.block(function.body)
        self.exits = outer
        return [self.state.cells[own, position] for position in range(len(function.results))]


def _holes(args: Sequence[Value]) -> list[str]:
    return [f"{{{position}}}" for position in range(len(args))]


def _braced(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _as_constants(values: Sequence[Value]) -> tuple[t.Constant, ...]:
    """The values as nodes, if all are constants and none a float: only indices and conditions must fold."""
    nodes = [t.Constant(None, v.type, v.known) for v in values if v.known is not None and not v.type.is_float]
    return tuple(nodes) if len(nodes) == len(values) else ()


def _offset(index: Value, own: Value) -> int | None:
    """`index - own`, if that is plainly a constant."""
    step = index.step
    if index is own:
        return 0
    if step is None or own not in step.args or step.template not in ("{0} + {1}", "{0} - {1}"):
        return None
    first, second = step.args
    if "+" in step.template:
        known = (second if first is own else first).known
        return None if known is None else int(known)
    return None if second.known is None else -int(second.known)


def _refuse(_: _Flattener, node: t.Node) -> NoReturn:
    refuse_joint_work(node)
    raise AssertionError(node)


_STATEMENTS: dict[type, Callable[[_Flattener, Any], object]] = {
    t.Declare: _Flattener.declare,
    t.DeclareArray: _Flattener.declare_array,
    t.Assign: _Flattener.assign,
    t.Evaluate: lambda f, node: f.results(node.value),
    t.If: _Flattener.choose,
    t.For: _Flattener.loop,
    t.While: _Flattener.loop,
    t.Break: _Flattener.jump,
    t.Continue: _Flattener.jump,
    t.Return: _Flattener.leave,
    t.Assert: _Flattener.check,
    t.Print: _Flattener.print,
    t.Barrier: _refuse,
    t.Fence: _refuse,
}

_EXPRESSIONS: dict[type, Callable[[_Flattener, Any], Value]] = {
    t.Constant: lambda f, node: f.graph.constant(node.type, node.value),
    t.Read: _Flattener.read,
    t.Previous: lambda f, node: f.read_previous(),
    t.Builtin: _Flattener.builtin,
    t.Length: _Flattener.length,
    t.Operation: lambda f, node: f.operation(node)[0],
    t.Call: lambda f, node: f.call(node)[0],
    t.Logical: _Flattener.logical,
    t.Convert: _Flattener.convert,
    t.Bitcast: _Flattener.bitcast,
    t.Vector: lambda f, node: f.gather(node.type, [f.value(lane) for lane in node.lanes]),
    t.Lane: lambda f, node: f.lane(f.value(node.vector), f.value(node.index), node),
    t.Element: _Flattener.element,
    t.Atomic: _refuse,
    t.Special: _refuse,
}
