"""From what one thread does to what a gang does: varying values become vectors, and divergence a mask.

The mask has a bit for each active lane, and no code runs while it is empty. A value with a shape is computed
for the first lane only, active or not.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vyre_py.emit.host.accesses import LaneByLane, Pattern
from vyre_py.emit.host.instructions import Gang, Llvm
from vyre_py.emit.host.shapes import Shapes
from vyre_py.ir.numbers import wrap
from vyre_py.ir.types import BOOL, U32, U64, ValueType
from vyre_py.mir.builder import Label
from vyre_py.mir.fold import COMPARISONS
from vyre_py.mir.nodes import FALSE, TRUE, Function, Instruction, Value, constant
from vyre_py.mir.variables import VariableBuilder

_MASK = "mask"
_MOST_DEFERRED = 16
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def vectorise(function: Function, width: int) -> Function:
    """Its parameters are uniform."""
    b = _Vectoriser(Shapes(function, width), width)
    parameters = [b.new_value(old.type, old.facts) for old in function.parameters]
    b.copies.update(zip(function.parameters, parameters, strict=True))
    b.copy(function.body)
    return b.finish(function.name, parameters, ())


class _Lanes(VariableBuilder):
    """The values of the function that is copied, in each form that a gang needs."""

    def __init__(self, shapes: Shapes, width: int) -> None:
        super().__init__()
        self.shapes, self.width = shapes, width
        self.all_lanes = constant(U32, (1 << width) - 1)
        self.copies: dict[Value, Value] = {}
        self.deferred: dict[Value, int] = {}
        """Conditions on values with shapes, by their size. Mostly two scalars decide them for all lanes."""
        self.declare(_MASK, self.all_lanes)

    @property
    def mask(self) -> Value:
        return self.variables[_MASK]

    def llvm(self, text: str, type: ValueType, *args: Value) -> Value:
        return self.emit("target_value", args, (type,), Llvm(text))[0]

    def scalar(self, old: Value) -> Value:
        return self.copies.get(old, old)

    def spread(self, first: Value, steps: Sequence[int]) -> Value:
        type = first.type.with_lanes(self.width)
        if first.constant is not None:
            vector = constant(type, first.constant)
        else:
            everywhere = (
                f"shufflevector {{type}} {{last}}, {{type}} poison, <{self.width} x i32> zeroinitializer"
            )
            vector = self.llvm("insertelement {type} poison, {0}, i32 0\n" + everywhere, type, first)
        if not any(steps):
            return vector
        return self.llvm(f"add {{0}}, <{', '.join(f'i{type.bits} {step}' for step in steps)}>", type, vector)

    def vector(self, old: Value) -> Value:
        if old in self.deferred and old.source:
            return self.op(old.source.op, *map(self.vector, old.source.args))
        return self.spread(self.scalar(old), shape.steps) if (shape := self.shapes[old]) else self.copies[old]

    def as_for(self, target: Value, old: Value) -> Value:
        return self.scalar(old) if self.shapes[target] else self.vector(old)

    def type_for(self, old: Value) -> ValueType:
        return old.type if self.shapes[old] else old.type.with_lanes(self.width)

    def active(self) -> Value:
        """The mask as a vector."""
        narrow = f"trunc {{0}} to i{self.width}\nbitcast i{self.width} {{last}} to {{type}}"
        return self.llvm(
            narrow if self.width < 32 else "bitcast {0} to {type}", BOOL.with_lanes(self.width), self.mask
        )

    def pack(self, truths: Value) -> Value:
        widen = f"\nzext i{self.width} {{last}} to i32" * (self.width < 32)
        return self.llvm(f"bitcast {{0}} to i{self.width}{widen}", U32, truths)

    def lanes_where(self, old: Value) -> Value:
        """The mask of the active lanes in which a condition holds."""
        always = self.surely(old, True)
        (lanes,) = self.either(
            TRUE if self.shapes.is_uniform(old) else self.op("or", always, self.surely(old, False)),
            (U32,),
            lambda: [self.select(always, self.all_lanes, constant(U32, 0))],
            lambda: [self.pack(self.vector(old))],
        )
        return self.op("and", self.mask, lanes)

    def surely(self, old: Value, truth: bool) -> Value:
        """A scalar that is true only if the condition is `truth` in every lane."""
        if self.shapes.is_uniform(old):
            return self.scalar(old) if truth else self.op("not", self.scalar(old))
        if old not in self.deferred or not old.source:
            return FALSE
        op, args = old.source.op, old.source.args
        if op == "not":
            return self.surely(args[0], not truth)
        if op in ("and", "or"):
            return self.op(
                "and" if (op == "and") == truth else "or", *[self.surely(arg, truth) for arg in args]
            )
        op = op if truth else _OPPOSITES[op]
        (x_low, x_high), (y_low, y_high) = map(self._range, args)
        if op == "ne":
            holds = self.op("or", self.op("lt", x_high, y_low), self.op("gt", x_low, y_high))
        else:
            holds = (
                FALSE if op == "eq" else self.op(op, *((x_high, y_low) if op[0] == "l" else (x_low, y_high)))
            )
        unwrapped = [
            self.op("le", *ends) for ends in ((x_low, x_high), (y_low, y_high)) if ends[0] is not ends[1]
        ]
        return self.all_of(holds, *unwrapped)

    def _range(self, old: Value) -> list[Value]:
        shape = self.shapes[old]
        assert shape
        return [self.op("add", self.scalar(old), wrap(old.type, end(shape.steps))) for end in (min, max)]

    def first_active(self, old: Value) -> Value:
        if self.shapes.is_uniform(old):
            return self.scalar(old)
        return self.llvm("extractelement {0}, {1}", old.type, self.vector(old), self.op("ctz", self.mask))


class _Vectoriser(_Lanes):
    def __init__(self, shapes: Shapes, width: int) -> None:
        super().__init__(shapes, width)
        self._ends: dict[Instruction, Label] = {}
        self._joins: list[Label] = []
        """Where lanes that are inactive now will go on. With an empty mask, the gang jumps to the last."""
        self._loops: list[tuple[Instruction, list[object]]] = []

    def copy(self, body: Sequence[Instruction] | None) -> None:
        for old in body or ():
            if self.is_reachable:
                self.span = old.span
                name = old.data.name.lower() if isinstance(old.data, Gang) else old.op
                getattr(self, f"_copy_{name}", self._compute)(old)

    def _bind(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        self.copies.update(zip(old, new, strict=True))

    def _compute(self, old: Instruction) -> None:
        if all(self.shapes[result] for result in old.results):
            # Facts hold only for active lanes, and the first may be none.
            is_uniform = all(map(self.shapes.is_uniform, old.args))
            facts = old.result.facts if old.results and is_uniform else None
            types, args = [result.type for result in old.results], [self.scalar(arg) for arg in old.args]
            is_void = old.op == "assume" and not is_uniform
            self._bind(old.results, args if is_void else self.emit(old.op, args, types, old.data, facts))
        elif size := self._deferred_size(old):
            self.deferred[old.result] = size
        else:
            args = [self.vector(arg) for arg in old.args]
            if (
                old.op in ("div", "rem", "shl", "shr")
                and args[1].type.is_integer
                and not self.shapes.is_uniform(old.args[1])
            ):
                # What an inactive lane holds must not make the instruction undefined.
                is_shift = old.op[0] == "s"
                safe = self.op("and", args[1], args[1].type.bits - 1) if is_shift else None
                args[1] = safe or self.select(self.active(), args[1], constant(args[1].type, 1))
            self._bind(old.results, self.emit(old.op, args, [self.type_for(old.result)], old.data))

    def _deferred_size(self, old: Instruction) -> int:
        if old.op in COMPARISONS:
            return old.args[0].type.is_integer and all(self.shapes[arg] for arg in old.args)
        if old.op not in ("and", "or", "not") or not all(
            arg in self.deferred or self.shapes[arg] for arg in old.args
        ):
            return 0
        size = 1 + sum(self.deferred.get(arg, 0) for arg in old.args)
        return size if old.result.type is BOOL and size <= _MOST_DEFERRED else 0

    def _copy_lane(self, old: Instruction) -> None:
        self.copies[old.result] = constant(U32, 0)

    def _copy_first(self, old: Instruction) -> None:
        self.copies[old.result] = self.first_active(old.args[0])

    def _copy_is_first(self, old: Instruction) -> None:
        lanes = self.spread(constant(U32, 0), range(self.width))
        self.copies[old.result] = self.op("eq", lanes, self.spread(self.op("ctz", self.mask), ()))

    def _copy_load(self, old: Instruction) -> None:
        self._bind(old.results, self._access(old))

    def _copy_store(self, old: Instruction) -> None:
        self._access(old)

    def _access(self, old: Instruction) -> Sequence[Value]:
        """A few vector instructions if every lane takes part, in a known pattern. Otherwise a loop."""
        (address, guard, *values), types = old.args, [self.type_for(result) for result in old.results]
        size = values[0].type.size
        if all(map(self.shapes.is_uniform, old.args)):
            given = [self.scalar(value) for value in values]
            return self.either(
                self.scalar(guard),
                types,
                lambda: self.emit(
                    old.op, [self.scalar(address), *given * (not types)], types, Pattern((0,), size)
                ),
                lambda: given[: len(types)],
            )
        is_whole = self.op("eq", self.mask, self.all_lanes)
        is_sure = self.all_of(is_whole, self.surely(guard, True))
        if guard not in self.deferred and not self.shapes.is_uniform(guard):
            is_sure = self.op("eq", self.lanes_where(guard), self.all_lanes)
        if (shape := self.shapes[address]) and not any(step % size for step in shape.steps):
            first, steps = self.scalar(address), shape.steps
        else:
            first = self.llvm("extractelement {0}, i32 0", U64, self.vector(address))
            steps = tuple([lane * size * len(values) for lane in range(self.width)])
            are_neighbours = self.pack(self.op("eq", self.vector(address), self.spread(first, steps)))
            is_sure = self.all_of(is_sure, self.op("eq", are_neighbours, self.all_lanes))

        def at_once() -> Sequence[Value]:
            stored = [] if types else map(self.vector, values)
            return self.emit(old.op, [first, *stored], types, Pattern(steps, size))

        def one_by_one() -> Sequence[Value]:
            args = [self.vector(address), self.lanes_where(guard), *map(self.vector, values)]
            return self.emit(old.op, args, types, LaneByLane)

        return self.either(is_sure, types, at_once, one_by_one)

    @contextmanager
    def _join(self) -> Iterator[Label]:
        with self.merging_block() as join:
            self._joins.append(join)
            yield join
            self._joins.pop()

    def _leave_if_empty(self) -> None:
        with self.branch(self.op("eq", self.mask, 0)):
            self.exit(self._joins[-1])

    def _copy_if(self, old: Instruction) -> None:
        if old not in self.shapes.divergent:
            with self.merging_block() as after, self.branch(self.scalar(old.args[0])):
                self.copy(old.body)
                self.exit(after)
            return
        before, taken = self.mask, self.lanes_where(old.args[0])
        with self._join():
            self.assign(_MASK, taken)
            self._leave_if_empty()
            self.copy(old.body)
        self._go_on(old, before, self.op("or", self.mask, self.op("xor", before, taken)))

    def _go_on(self, old: Instruction, before: Value, after: Value) -> None:
        self.assign(_MASK, after if self.shapes.escapes[old] else before)
        if self.shapes.escapes[old]:
            self._leave_if_empty()

    def _copy_block(self, old: Instruction) -> None:
        if old not in self.shapes.divergent:
            with self.merging_block([self.type_for(result) for result in old.results]) as self._ends[old]:
                self.copy(old.body)
            self._bind(old.results, self._ends[old].results)
            return
        # The block itself names the mask of the lanes that have left it.
        before = self.mask
        self.declare(old, constant(U32, 0))
        for result in old.results:
            self.declare(result, constant(self.type_for(result), 0))
        with self._join():
            self.copy(old.body)
        self._bind(old.results, self.values_of(old.results))
        self._go_on(old, before, self.variables[old])

    def _copy_exit(self, old: Instruction) -> None:
        block = old.data
        if block not in self.shapes.divergent:
            self.exit(self._ends[block], list(map(self.as_for, block.results, old.args)))
            return
        for result, arg in zip(block.results, old.args, strict=True):
            self.assign(result, self.select(self.active(), self.vector(arg), self.variables[result]))
        self.assign(block, self.op("or", self.variables[block], self.mask))
        self.assign(_MASK, constant(U32, 0))
        self.exit(self._joins[-1])

    def _copy_loop(self, old: Instruction) -> None:
        blocks = [block for block in self.shapes.escapes[old] if block in self.shapes.divergent]
        carried: list[object] = [key for block in blocks for key in (block, *block.results)]
        carried += [_MASK] * bool(blocks)
        first = list(map(self.as_for, old.parameters, old.args))
        with self.loop(first + self.values_of(carried)) as parameters:
            self._bind(old.parameters, parameters[: len(first)])
            self.assign_all(carried, parameters[len(first) :])
            self._loops.append((old, carried))
            self.copy(old.body)
            self._loops.pop()

    def _copy_next(self, old: Instruction) -> None:
        loop, carried = self._loops[-1]
        self.next([*map(self.as_for, loop.parameters, old.args), *self.values_of(carried)])
