"""NumPy's functions on a builder's values. They are what `sympy.lambdify` calls by default."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vyre_py.front.builder.caller import misuse
from vyre_py.ir.foreign_names import UFUNCS
from vyre_py.ir.ops import OPS, Op

_OPERATIONS = {
    **UFUNCS,
    **{
        "add": "add",
        "subtract": "sub",
        "multiply": "mul",
        "divide": "div",
        "remainder": "rem",
        "fmod": "rem",
    },
    **{"negative": "neg", "sign": "sign", "minimum": "min", "maximum": "max", "fmin": "min", "fmax": "max"},
    **{"equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le"},
    **{"greater": "gt", "greater_equal": "ge", "left_shift": "shl", "right_shift": "shr"},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    **{"invert": "invert", "logical_not": "not"},
}


def operation(ufunc: Any, method: str, options: dict[str, Any]) -> Op:
    name = ufunc.__name__
    if method != "__call__" or options:
        raise misuse(
            f"`{name}` can only be called plainly on a program's value", "pass it values, no options"
        )
    if name not in _OPERATIONS:
        raise misuse(f"a program has no `{name}`", "write it with the builder's operators and builtins")
    return OPS[_OPERATIONS[name]]


def _where(select: Callable[..., Any], condition: Any, chosen: Any, otherwise: Any) -> Any:
    return select(condition, chosen, otherwise)


def _select(
    select: Callable[..., Any], condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0
) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = choice if condition is True else select(condition, choice, default)
    return default


CHOICES: dict[str, Callable[..., Any]] = {"where": _where, "select": _select}
"""NumPy's functions that choose, each in terms of the builtin `select`."""
