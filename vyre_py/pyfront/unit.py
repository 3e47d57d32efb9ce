"""The program that is being made: its top-level items, their names, and the source of its types."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import attrs
import numpy as np

from vyre_py.errors import Span, shown
from vyre_py.front import literals
from vyre_py.front.builder import spelling
from vyre_py.gate.expressions import Environment
from vyre_py.gate.findings import Findings
from vyre_py.gate.program import ProgramChecker, library_function, typed_like
from vyre_py.ir import nodes as n
from vyre_py.ir.builtins import CALLABLES
from vyre_py.ir.limits import MAX_TABLE_BYTES
from vyre_py.ir.ops import AXIS_BUILTINS, ORDERS, PLAIN_BUILTINS
from vyre_py.ir.structs import StructType, struct_type
from vyre_py.ir.types import F32, I64, U64, VALUE_TYPES, ValueType
from vyre_py.pyfront.builtins import LAYOUTS, type_named_by
from vyre_py.pyfront.captures import Captures, fingerprint
from vyre_py.pyfront.checker import Checker
from vyre_py.pyfront.origins import Facts, Origin, plain_facts
from vyre_py.pyfront.records import UNNAMED
from vyre_py.pyfront.source import Definition, refusal

_OPERATORS_LOCALS = ("a", "b", "rest", "up", "near", "whole", "ratio")
_KNOWN_WORDS = n.RESERVED | {*CALLABLES, *AXIS_BUILTINS, *PLAIN_BUILTINS, *ORDERS}
_KNOWN_WORDS |= {f"{name}_" for name in _OPERATORS_LOCALS}
# Builtins that 0.1.0 lacked. Callers know its parameters and constants by such names, so one gets a suffix
# only in a program that calls the builtin.
_KNOWN_WORDS -= {
    *("log1p", "expm1", "log10", "hypot", "cbrt", "erfc", "lgamma", "asinh", "acosh", "atanh", "sigmoid"),
    *("workgroup_add", "workgroup_min", "workgroup_max", "workgroup_scan_add", "grid_barrier", "vector_sum"),
    *("tf32", "tile_add", "tile_multicast", "cluster_rank"),
    *(name for name in CALLABLES if name.startswith(("fast_", "cluster_"))),
    *(name for name, type in VALUE_TYPES.items() if type.is_fp8),
}
_MOST_RECURSIONS = 16
"""A generic function may call itself with other compile-time values."""
_TABLES = (list, tuple, range, np.ndarray)


class Widening(NamedTuple):
    """What later assignments ask of a variable that starts as a plain number."""

    origin: Origin = Origin.PLAIN
    is_signed: bool = False
    instance: Any = None


class Instance(NamedTuple):
    """A `@vy.function`, for one set of types and compile-time values."""

    function: n.Function
    facts: tuple[Facts, ...]
    """Of each result, unless their types were written."""
    constant: Any
    """Its result, if that is a plain number and it does nothing else."""


class Restart(Exception):
    """Starts the translation again, since a new `Widening` or reserved name changes what is translated."""


class Unit:
    def __init__(
        self,
        subgroup_size: int,
        overrides: Mapping[str, Any],
        widenings: dict[tuple[Hashable, str], Widening],
        skips_dead_code: bool,
    ) -> None:
        environment = Environment(Findings(), subgroup_size, library_function)
        self._imports = ProgramChecker(n.Program(()), environment, {})
        self.checker = Checker(environment, self._imports.scope)
        self.widenings = widenings
        self.skips_dead_code = skips_dead_code
        self.has_dead_code = False
        self.reads_types = False
        """Whether Python computed with a type, so that no alias may be overridden later."""
        self.captures = Captures()
        self.items: list[n.Import | n.Const | n.TypeAlias | n.Function] = []
        self.top_names: set[str] = set()
        self.local_names: set[str] = set()
        self.functions: dict[str, Instance] = {}
        """Those under `@vy.function`."""
        self.operators: set[str] = set()
        """The names of the functions that stand for Python's operators, which have no effects."""
        self.facts: dict[str, Facts] = {}
        """Of the constants, and of the tables' entries."""
        self.overridable: set[str] = set()
        self.reserved: set[str] = set()
        """The builtins that are called, which no name may hide."""
        self.called_with: dict[Hashable, list[ValueType]] = {}
        """For each place where a generic function is passed to `.vyre` text, the types that it is given."""
        self.preferred: list[ValueType] = []
        """Structs that are declared before any other of their layout."""
        self.overrides = overrides
        self.structs: dict[str, StructType] = {}
        self.plain_complex: dict[int, tuple[n.Expr, complex]] = {}
        """By identity: Python's own complex numbers, which take their context's type."""
        self._names: dict[Hashable, str] = {}
        self._open: list[tuple[Definition, Hashable]] = []

    def reserve(self, builtin: str) -> None:
        self.reserved.add(builtin)
        if builtin in self.top_names or builtin in self.local_names:
            raise Restart

    def overridden(self, name: str, value: Any) -> Any:
        self.overridable.add(name)
        return self.overrides.get(name, value)

    def function(
        self, definition: Definition, key: Hashable, translate: Callable[[str], Instance], span: Span
    ) -> Instance:
        around = [other for function, other in self._open if function is definition]
        if key in around or len(around) > _MOST_RECURSIONS:
            raise refusal(f"`{definition.tree.name}` calls itself", "use a loop: calls are inlined", span)
        self._open.append((definition, key))
        for part in ("__code__", "__defaults__"):
            self.captures.read((definition, part), partial(getattr, definition.function, part))

        def make(name: str) -> n.Function:
            self.functions[name] = translate(name)
            return self.functions[name].function

        name = self._item(key, definition.tree.name, make)
        self._open.pop()
        return self.functions[name]

    def operator(self, wanted: str, text: str, span: Span | None) -> str:
        """The name of a function that is given as `.vyre` text from its parameters on."""

        def make(name: str) -> n.Function:
            self.operators.add(name)
            return spelling.placed(attrs.evolve(_parsed(text), name=name), span)

        return self._item((wanted, text), wanted, make)

    def imported(self, item: n.Import) -> str:
        """The name that the file of a `vy.library` is imported as."""
        return self._item(item, str(item.name), lambda name: attrs.evolve(item, name=name))

    def check_imported_bodies(self) -> None:
        """Of the functions that were called so far. A translation needs only their headers."""
        self._imports.check_bodies()

    def alias(self, wanted: str, type: ValueType, span: Span) -> str:
        def make(name: str) -> n.TypeAlias:
            given = self.overridden(wanted, type)
            chosen = VALUE_TYPES.get(given) if isinstance(given, str) else type_named_by(given)
            if chosen is None:
                raise refusal(
                    f"`{name}` cannot be set to {shown(given)}", 'give a type, such as "bf16"', span
                )
            return n.TypeAlias(name, n.TypeName(self.declared(chosen, span).name, span=span), span)

        return self._item((wanted, type), wanted, make)

    def declared(self, type: ValueType, span: Span | None, wanted: str | None = None) -> ValueType:
        """The program's own type for it. Structs that are laid out alike are one, under the first name."""
        if type.is_fp8:
            self.reserve(type.name)
        if not isinstance(type, StructType):
            return type

        def make(name: str) -> n.TypeAlias:
            members = [
                (field.name, self.declared(field.type, span, field.name.title())) for field in type.fields
            ]
            self.structs[name] = struct_type(name, members, type.is_packed)
            fields = [
                n.Parameter(field, None, n.TypeName(own.name, span=span), (), span) for field, own in members
            ]
            return n.TypeAlias(name, n.Struct(name, tuple(fields), type.is_packed, span), span)

        own_name = wanted if wanted and type.name == UNNAMED else type.name
        return self.structs[self._item((type.scalars, type.size), own_name, make)]

    def prefer(self, struct: ValueType) -> None:
        """An array cannot be converted, so its elements must have the name that an imported file gave."""
        if struct not in self.preferred and self.declared(struct, None) is not struct:
            self.preferred.append(struct)
            raise Restart

    def constant(self, wanted: str, value: Any, span: Span) -> str:
        def make(name: str) -> n.Const:
            given = self.overridden(wanted, value)
            self.captures.watch(given)
            if isinstance(value, _TABLES) and getattr(value, "shape", None) != ():
                table = _table(name, given, getattr(value, "dtype", None), span)
                if not isinstance(value, np.ndarray) and _is_plain(given):
                    self.facts[name] = Facts(Origin.PLAIN, reach=np.array(given, object).max())
                return table
            chosen = typed_like(number(name, value, span), number(name, given, span))
            if isinstance(chosen, n.Literal) and not chosen.suffix:
                self.facts[name] = plain_facts(given)
            return n.Const(name, None, chosen, span)

        return self._item((wanted, fingerprint(value)), wanted, make)

    def _item(
        self, key: Hashable, wanted: str, make: Callable[[str], n.Import | n.Const | n.TypeAlias | n.Function]
    ) -> str:
        if key not in self._names:
            name = free_name(wanted, self.top_names, self.local_names, self.reserved, {*LAYOUTS, "vec"})
            self.top_names.add(name)
            item = make(name)
            if isinstance(item, n.Import):
                self._imports.add_import(item)
            else:
                self.checker.define(item)
            self.items.append(item)
            self._names[key] = name
        return self._names[key]


@cache
def _parsed(text: str) -> n.Function:
    from vyre_py.front.parser import parse

    # No top-level name can be one of these, so that none is hidden.
    (item,) = parse("fn f" + re.sub(rf"\b({'|'.join(_OPERATORS_LOCALS)})\b", r"\1_", text)).items
    assert isinstance(item, n.Function)
    return item


def free_name(wanted: str, *taken: set[str]) -> str:
    """A name like `wanted` that the language allows, and that hides nothing."""
    base = "".join(letter if letter.isascii() else f"u{ord(letter):04x}" for letter in wanted)
    name, count = base, 0
    while name in _KNOWN_WORDS or any(name in names for names in taken):
        count += 1
        name = f"{base}_{count}"
    return name


def number(name: str, value: Any, span: Span) -> n.Expr:
    if literal := literals.from_python(value, span):
        return literal
    fix = "capture numbers, types, and tuples, lists or NumPy arrays; pass other data as arguments"
    raise refusal(f"a kernel cannot use the {type(value).__name__} `{name:.80}`", fix, span)


def _is_plain(table: Any) -> bool:
    return (
        all(map(_is_plain, table)) if isinstance(table, (list, tuple, range)) else type(table) in (int, float)
    )


def _table(name: str, value: Any, dtype: Any, span: Span) -> n.Const:
    fix = "give rows of one length, with numbers of one type; pass a large array as an argument"
    if isinstance(value, np.ndarray) and value.nbytes > MAX_TABLE_BYTES:
        raise refusal(f"`{name}` is too large for a table", fix, span)
    if not any(
        getattr(type(value), "__getitem__", None) is kind.__getitem__ for kind in (*_TABLES, np.memmap)
    ):
        raise refusal(
            f"`{name}` is not indexed as a table is", "copy its items to a tuple or a NumPy array", span
        )
    try:
        entries = np.array(value, object)
    except ValueError:
        entries = np.array([])
    kinds = {type(entry) for entry in entries.flat}
    typed = {type_named_by(kind) for kind in kinds - {int, float}}
    if dtype is not None:
        element = type_named_by(dtype)
    elif typed:
        element = typed.pop() if len(typed) == 1 else None
    else:
        element = F32 if float in kinds else I64 if any(entry < 0 for entry in entries.flat) else U64
    if complex in kinds or (element and element.is_struct):
        raise refusal(
            f"a table holds no complex numbers or structs, and `{name}` does", "pass it as an argument", span
        )
    if element is None or not entries.size or not entries.ndim:
        raise refusal(f"`{name}` is not a table of numbers", fix, span)

    def spell(part: Any) -> n.Expr:
        if isinstance(part, list):
            return n.Table(tuple(map(spell, part)), span)
        return number(name, part.item() if isinstance(part, np.generic) else part, span)

    extents = tuple(n.Literal(extent, None, span) for extent in entries.shape)
    return n.Const(name, n.TypeName(element.name, (), extents, span), spell(entries.tolist()), span)
