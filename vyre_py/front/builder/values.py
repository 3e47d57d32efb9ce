"""The expressions that a builder hands out, and Python's operators on them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

from vyre_py.errors import Span
from vyre_py.front.builder import spelling, ufuncs
from vyre_py.front.builder.caller import UnknownName, misuse
from vyre_py.front.builder.trace import Nature, Step, Trace, place
from vyre_py.ir import nodes as n
from vyre_py.ir.ops import BINARY_OPS, LONGEST_PRODUCT, OPS, Op
from vyre_py.ir.types import ValueType

_TRAITS = ("BITS", "LANES", "IS_FLOAT", "IS_INTEGER", "IS_SIGNED")


def operand(trace: Trace, given: object, *, several: bool = False) -> Step:
    """The step for a value or a number. With `several`, it may be a call that has several results."""
    if not isinstance(given, Value):
        span = trace.here()
        step = trace.leaf(spelling.number(given, span), span)
        step.is_constant = True
        step.is_untyped = not isinstance(given, bool) and not hasattr(given, "dtype")
        return step
    step = given._step
    if given._trace is not trace:
        fix = "use one builder for a program; b.include(other.build()) brings in another's functions"
        raise misuse(f"this value was made by another builder, at {step.span}", fix)
    if not step.scope.is_open:
        fix = "declare a b.var before the block, and set it with b.assign or +=; a plain = only renames"
        raise misuse(f"the value made at {step.span} is used after the end of its block", fix)
    if step.stored_at:
        message = f"the assignment at {step.stored_at} changed the place that this value was read from"
        raise misuse(message, "read that place again; or, to change a copy, hold it in a b.var")
    if step.results > 1 and not (several and trace.log[-1] is step):
        fix = f"unpack it where it is called: `a, b = b.{step.word}(...)`"
        raise misuse(f"`{step.word}` gives {step.results} values", fix)
    step.last_use = trace.clock
    return step


def named(name: str, span: Span) -> n.Expr:
    """`f`, or `a.f` from the file imported as `a`."""
    owner, _, member = name.rpartition(".")
    return n.Member(owner, member, span) if owner else n.Name(name, span)


def _same(trace: Trace, *sides: n.Expr) -> Value:
    leaves = tuple([trace.leaf(side, trace.here()) for side in sides])
    for leaf in leaves:
        leaf.is_constant = True
    return Value(trace, trace.step("binary", "==", leaves))


def declared(trace: Trace, name: str, span: Span) -> Value:
    """The value of a name that the current block declares."""
    trace.names.add(name)
    return Value(trace, trace.leaf(n.Name(name, span), span, trace.block))


def unpacked(trace: Trace, call: Step, names: tuple[str, ...]) -> tuple[Value, ...]:
    span = trace.here()
    trace.statement((call,), lambda parts, _: n.Declare("let", names, None, parts[0], span))
    return tuple(declared(trace, name, span) for name in names)


def assign(trace: Trace, target: tuple[Step, ...], symbol: str | None, value: Step, path: str = "") -> None:
    """`target` is a variable, or the operands of a `path`."""
    span = trace.here()

    def make(parts: list[n.Expr], _: object) -> n.Assign:
        return n.Assign(place(path, parts[:-1], span), symbol, parts[-1], span)

    trace.statement((*target, value), make)


def _applied(trace: Trace, op: Op, *args: object) -> Value:
    operands = tuple([operand(trace, arg) for arg in args])
    if op.symbol:
        return Value(trace, trace.step("binary" if len(args) == 2 else "unary", op.symbol, operands, op=op))
    nature: Nature = "plain" if op.group == "number" else "costly"
    return Value(trace, trace.step("call", op.name, operands, nature=nature, op=op))


def _power(trace: Trace, base: object, exponent: Any) -> Value:
    """What `**` is in a Python kernel: a product for a small whole exponent, and otherwise `pow`."""
    if not (isinstance(exponent, Integral) and 0 <= int(exponent) <= LONGEST_PRODUCT):
        return _applied(trace, OPS["pow"], base, exponent)
    if exponent == 0:
        return _applied(trace, OPS["select"], True, 1, base)  # A 1 of the base's type.
    factors: list[Any] = [base] * int(exponent)
    product: Value = reduce(partial(_applied, trace, OPS["mul"]), factors)
    return +product


def _binary(symbol: str) -> Callable[[Value, object], Value]:
    def apply(self: Value, other: object) -> Value:
        return self._combine(symbol, self, other)

    return apply


def _operators(symbol: str) -> tuple[Callable[[Value, object], Value], ...]:
    """The forward, reflected and in-place methods."""

    def reflected(self: Value, other: object) -> Value:
        return self._combine(symbol, other, self)

    def in_place(self: Value, other: object) -> Value:
        trace = self._trace
        if self._step.is_variable:
            assign(trace, (operand(trace, self),), symbol, operand(trace, other))
            return self
        result = self._combine(symbol, self, other)
        if self._origin and not self._origin.is_update:
            result._origin = self._origin._replace(is_update=True)
        return result

    return _binary(symbol), reflected, in_place


def _refused(message: str, fix: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise misuse(message, fix)

    return refuse


class _Origin(NamedTuple):
    """Python runs `base[key] += x` as a load, an in-place operator and a store. This ties them together."""

    base: Value
    key: object
    is_update: bool = False


class Value:
    """A value in the program that is being built. Operators on it have vyre's meaning."""

    __slots__ = ("_origin", "_step", "_trace")

    def __init__(self, trace: Trace, step: Step) -> None:
        self._trace = trace
        self._step = step
        self._origin: _Origin | None = None

    def _combine(self, symbol: str, left: object, right: object) -> Value:
        return _applied(self._trace, BINARY_OPS[symbol], left, right)

    __add__, __radd__, __iadd__ = _operators("+")
    __sub__, __rsub__, __isub__ = _operators("-")
    __mul__, __rmul__, __imul__ = _operators("*")
    __truediv__, __rtruediv__, __itruediv__ = _operators("/")
    __mod__, __rmod__, __imod__ = _operators("%")
    __and__, __rand__, __iand__ = _operators("&")
    __or__, __ror__, __ior__ = _operators("|")
    __xor__, __rxor__, __ixor__ = _operators("^")
    __lshift__, __rlshift__, __ilshift__ = _operators("<<")
    __rshift__, __rrshift__, __irshift__ = _operators(">>")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return self._combine("==", self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return self._combine("!=", self, other)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Value:
        return _applied(self._trace, OPS["neg"], self)

    def __invert__(self) -> Value:
        return _applied(self._trace, OPS["invert"], self)

    def __pos__(self) -> Value:
        step = operand(self._trace, self)
        return Value(self._trace, self._trace.copy(step)) if step.is_variable else self

    __copy__ = __pos__

    def __deepcopy__(self, _: object) -> Value:
        return +self

    def __abs__(self) -> Value:
        return _applied(self._trace, OPS["abs"], self)

    def __pow__(self, exponent: object) -> Value:
        return _power(self._trace, self, exponent)

    def __rpow__(self, base: object) -> Value:
        return _power(self._trace, base, self)

    def __ipow__(self, exponent: object) -> Value:
        result, trace = self**exponent, self._trace
        if not self._step.is_variable:
            return result
        assign(trace, (operand(trace, self),), None, operand(trace, result))
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Value:
        op = ufuncs.operation(ufunc, method, options)
        # NumPy makes an array of a scalar that it compares.
        args = [given[()] if getattr(given, "ndim", None) == 0 else given for given in inputs]
        return _power(self._trace, *args) if op.name == "pow" else _applied(self._trace, op, *args)

    def __array_function__(self, function: Any, _: object, args: Any, named: Any) -> Any:
        if choose := ufuncs.CHOICES.get(function.__name__):
            return choose(partial(_applied, self._trace, OPS["select"]), *args, **named)
        return function.__wrapped__(*args, **named)

    @property
    def shape(self) -> tuple[Value, ...]:
        """The extents of a buffer, an array or a row."""
        trace, step = self._trace, operand(self._trace, self)
        if not step.rank:
            raise UnknownName("only a buffer or an array has a shape", "for a vector's lanes, use b.len(v)")
        extents = []
        for axis in range(step.rank):
            if isinstance(name := self._step.node, n.Name):
                span = trace.here()
                node = n.Index(n.Member(name.name, "shape", span), n.Literal(axis, None, span), span)
                extents.append(trace.leaf(node, span, step.scope))
            else:
                step = self._index("[]", (step, operand(trace, 0))) if axis else step
                extents.append(trace.step("call", "len", (step,)))
        return tuple([Value(trace, extent) for extent in extents])

    def __getitem__(self, key: object) -> Value:
        element = Value(self._trace, self._index(*self._path(key, is_store=False)))
        element._origin = _Origin(self, key)
        return element

    def __setitem__(self, key: object, value: object) -> None:
        is_in_place = self._is_in_place(is_store=True)
        root = operand(self._trace, self).operands[0] if is_in_place else operand(self._trace, self)
        if not root.rank and not root.is_variable:
            raise misuse("this value cannot be changed", "store into a buffer, an array or a b.var")
        self._store(key, value)
        # `p = x[i]; p.mass = m` looks just like `x[i].mass = m`, but would leave `p` with the old mass.
        part = self
        while is_in_place and part._origin and not part._step.rank:
            part._step.stored_at = self._trace.here()
            part = part._origin.base

    def _store(self, key: object, value: object) -> None:
        trace, step = self._trace, operand(self._trace, value)
        origin = value._origin if isinstance(value, Value) else None
        if origin and origin.is_update and origin.base is self and origin.key is key:
            load, change = step.operands
            is_fresh = (load.stretch, load.effects_before) == (trace.stretch, trace.effects)
            # `+=` loads before it evaluates its right side, so an effect there would come too late.
            if is_fresh and not change.has_effects:
                assign(trace, load.operands, step.word, change, load.word)
                return
        path, operands = self._path(key, is_store=True)
        assign(trace, operands, None, step, path)

    def __getattr__(self, name: str) -> Value:
        # Other libraries probe for attributes, so only the names of fields are answered.
        if name.startswith("_") or name not in self._trace.fields:
            fix = f'declare its struct first, with b.struct; or write v["{name}"]'
            raise UnknownName(f"no struct so far has a field `{name}`", fix)
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        if name in Value.__slots__:
            object.__setattr__(self, name, value)
        else:
            self[name] = value

    def _is_in_place(self, is_store: bool) -> bool:
        """Whether it is an element or a field whose parts can still be accessed where it lies."""
        step, trace = self._step, self._trace
        is_fresh = step.stretch == trace.stretch and (is_store or step.effects_before == trace.effects)
        return step.form == "index" and step.node is None and not step.rank and is_fresh

    def _path(self, key: object, is_store: bool) -> tuple[str, tuple[Step, ...]]:
        """A text names a field, and `base[i, j]` is `base[i][j]`."""
        base = operand(self._trace, self)
        path, operands = (base.word, base.operands) if self._is_in_place(is_store) else ("", (base,))
        if isinstance(key, str):
            return f"{path}.{spelling.name(key)}", operands
        *rows, last = map(self._position, key if isinstance(key, tuple) and key else (key,))
        for row in rows:
            path, operands = "", (self._index(f"{path}[]", (*operands, row)),)
        return f"{path}[]", (*operands, last)

    def _position(self, key: object) -> Step:
        if isinstance(key, slice):
            raise misuse("a program has no slices", "use b.load(x, i, 4) and b.store(x, i, v) for vectors")
        step = operand(self._trace, key)
        if isinstance(step.node, n.Literal) and step.node.value < 0:
            fix = f"write b.len(x) - {-step.node.value}"
            raise misuse("a negative index is out of range, not counted from the end", fix)
        return step

    def _index(self, path: str, operands: tuple[Step, ...]) -> Step:
        base, indices = operands[0], len(operands) - 1
        reads = 0 < base.rank <= indices and not base.is_constant
        rank = max(0, base.rank - indices)
        return self._trace.step("index", path, operands, nature="reads" if reads else "plain", rank=rank)

    def is_(self, text: str) -> Value:
        """`MODE == "text"`, for a `const` parameter."""
        node = operand(self._trace, self).node
        if node is None or not isinstance(text, str):
            raise misuse("`is_` compares a constant with a text", "compare numbers with ==")
        return _same(self._trace, node, n.Text(text, self._trace.here()))

    def __iter__(self) -> Iterator[Value]:
        """Unpacks the results of a call."""
        trace = self._trace
        if self._step.results == 1:
            raise misuse("Python cannot iterate over this value", "loop with b.for_, or index it")
        step = operand(trace, self, several=True)
        return iter(unpacked(trace, step, tuple(trace.fresh_name() for _ in range(step.results))))

    def __repr__(self) -> str:
        return f"<value made at {self._step.span}>"

    __bool__ = _refused(
        "this condition is known only when the kernel runs, so Python cannot test it",
        "use b.if_, b.while_ or b.select; b.and_, b.or_ or b.not_; b.min or b.max; and chain no comparisons",
    )
    __floordiv__ = __rfloordiv__ = __divmod__ = __rdivmod__ = _refused(
        "a program has no `//`", "use `/`, which rounds integers toward zero, or for floats b.floor(x / y)"
    )
    __matmul__ = __rmatmul__ = _refused("a program has no `@`", "sum the products in a b.for_ loop")
    __len__ = _refused("Python's len cannot measure this", "use b.len(x)")
    __contains__ = _refused("a program has no `in`", "compare with ==, in a b.for_ loop")
    __format__ = _refused("a value has no text until the kernel runs", 'write b.print("x = {}", x)')
    __index__ = __int__ = __float__ = __round__ = __floor__ = __ceil__ = __trunc__ = _refused(
        "Python needs a number here, and this value is known only to the program",
        "use the builder's own form: b.for_ for range, b.f64(x) for float, b.sqrt(x) for math.sqrt",
    )


class Owner:
    """`global_id` or a type: something whose members are values."""

    def __init__(self, trace: Trace, name: str, members: tuple[str, ...]) -> None:
        self._trace = trace
        self._name = name
        self._members = members

    def __getattr__(self, member: str) -> Value:
        if member.startswith("_"):
            raise AttributeError(member)
        if member not in self._members:
            raise UnknownName(f"`{self._name}` has no `{member}`", "choose " + ", ".join(self._members))
        span = self._trace.here()
        step = self._trace.leaf(n.field_of(named(self._name, span), member, span), span)
        step.is_constant, step.is_untyped = isinstance(self, Type), member in _TRAITS[:2]
        return Value(self._trace, step)

    def __str__(self) -> str:
        return self._name


class Type(Owner):
    """A type or an alias. Calling it converts, or makes a vector."""

    def __init__(self, trace: Trace, name: str) -> None:
        super().__init__(trace, name, ("MIN", "MAX", "INF", "NAN", *_TRAITS))

    def is_(self, other: object) -> Value:
        """`T == other`, as the program comes to have them."""
        if not isinstance(other, (str, Type, ValueType)):
            raise misuse(f"a {type(other).__name__} is not a type", 'give a name such as "f32", or b.f32')
        span = self._trace.here()
        return _same(self._trace, named(self._name, span), named(str(other), span))

    def __call__(self, *args: Any) -> Value:
        operands = tuple([operand(self._trace, arg) for arg in args])
        return Value(self._trace, self._trace.step("call", self._name, operands))
