"""The options that decide how a program is compiled."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import attrs

from vyre_py.errors import Finding, ValidationError, shown
from vyre_py.ir.foreign_names import vyre_name
from vyre_py.ir.limits import MAX_CONSTANT_BITS
from vyre_py.ir.types import VALUE_TYPES

BOUNDS_MODES = ("zero", "trap", "unchecked")

ConstantValue = bool | int | float | str | tuple["ConstantValue", ...]


def bad_option(message: str, fix: str) -> ValidationError:
    return ValidationError([Finding("bad-option", message, fix)])


def as_integer(value: Any) -> int | None:
    """`value` if it is a Python or NumPy integer."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def whole_number(name: str, given: Any, least: int, most: int | None = None) -> int:
    """The value of an option, which is refused unless it is an integer in this range."""
    number = as_integer(given)
    if number is None or number < least or (most is not None and number > most):
        limits = f"from {least} " + ("up" if most is None else f"to {most}")
        raise bad_option(f"{name} is {shown(given)}", f"give a whole number {limits}")
    return number


def _constant(name: str, value: Any) -> ConstantValue:
    if isinstance(type_name := getattr(value, "name", None), str) and type_name in VALUE_TYPES:
        return type_name
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, int) and value.bit_length() > MAX_CONSTANT_BITS:
        raise bad_option(f"the constant {name} has more than {MAX_CONSTANT_BITS} bits", "give a smaller one")
    if isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple, range)):
        return tuple(_constant(name, item) for item in value)
    if type_name := _dtype_name(value):
        return type_name
    message = f"the constant {name} cannot be set to a {type(value).__name__}"
    raise bad_option(
        message, 'give a number, a truth value, a list for a table, or a type name such as "bf16"'
    )


def _dtype_name(value: object) -> str | None:
    """vyre's name for a type of NumPy's or PyTorch's."""
    owner = value if isinstance(value, type) else type(value)
    if owner.__module__.partition(".")[0] not in ("numpy", "ml_dtypes", "torch"):
        return None
    name = owner.__name__ if owner is value else str(value).removeprefix("torch.")
    return name if name == "bool" else vyre_name(name)


def _constants(given: Mapping[str, Any] | None) -> Mapping[str, ConstantValue]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise bad_option("constants must map names to values", 'write constants={"THREADS": 128}')
    return MappingProxyType({name: _constant(name, given[name]) for name in sorted(given)})


def _budget(given: int | None) -> int | None:
    return None if given is None else whole_number("ulp_budget", given, 0)


def _bounds(given: str) -> str:
    if not isinstance(given, str) or given not in BOUNDS_MODES:
        raise bad_option(f"bounds is {shown(given)}", "choose " + ", ".join(map(repr, BOUNDS_MODES)))
    return given


def _lineinfo(given: bool) -> bool:
    if not isinstance(given, bool):
        raise bad_option(f"lineinfo is {shown(given)}", "give True or False")
    return given


def _spelling(constants: Mapping[str, ConstantValue]) -> str:
    # By spelling, since Python takes 1, 1.0 and True for equal.
    return repr(dict(constants))


@attrs.frozen
class DispatchConfig:
    """How to compile a program.

    `ulp_budget` is the error that a math function may have, `bounds` what an access out of range does, and
    `constants` overrides the program's constants and type aliases by name. `lineinfo` puts source lines in
    the PTX, for profilers and compute-sanitizer.
    """

    ulp_budget: int | None = attrs.field(default=None, converter=_budget)
    bounds: str = attrs.field(default="zero", converter=_bounds)
    constants: Mapping[str, ConstantValue] = attrs.field(
        default=None, converter=_constants, eq=_spelling, repr=_spelling
    )
    lineinfo: bool = attrs.field(default=False, converter=_lineinfo)

    def __reduce__(self) -> tuple[Any, ...]:
        values: Iterable[Any] = attrs.astuple(self, recurse=False)
        return DispatchConfig, tuple(dict(v) if isinstance(v, Mapping) else v for v in values)
