"""The arguments of a `@vy.kernel`: their order, and what its translation asks about them."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vyre_py.errors import LaunchError, nearest
from vyre_py.forks import cached_property
from vyre_py.ir.structs import COMPLEX
from vyre_py.ir.types import SCALARS, VALUE_TYPES
from vyre_py.pyfront import flow
from vyre_py.pyfront.arguments import Question
from vyre_py.pyfront.builtins import type_named_by
from vyre_py.pyfront.captures import fingerprint
from vyre_py.pyfront.source import MISSING, Definition
from vyre_py.pyfront.translate import header
from vyre_py.runtime.arrays.device_array import DeviceArray, as_dtype
from vyre_py.runtime.arrays.libraries import describe_array
from vyre_py.runtime.launch.scalars import shown

Questions = tuple[tuple[int, Callable[[Any], Hashable]], ...]
"""Each is an argument's position, and what is read from it at every call."""
_TYPES = VALUE_TYPES | {type.name: type for type in COMPLEX.values()}
_TYPES |= {type.dtype.name: type for type in SCALARS}
_OPTIONS = ("grid", "stream", "wait", "device")


class Sample(NamedTuple):
    """Stands for an array, and keeps no memory alive."""

    dtype: Any
    ndim: Any = MISSING
    is_strided: bool = False


def sample(argument: Any) -> Any:
    is_array = not isinstance(argument, np.generic) and _dtype(argument) is not None
    return Sample(_dtype(argument), _ndim(argument), _is_strided(argument)) if is_array else argument


def _dtype(array: Any) -> Any:
    try:
        return array.dtype
    except AttributeError:
        found = None if array is None else describe_array(array)
        return found and as_dtype(found.dtype)


def _ndim(array: Any) -> Any:
    if (ndim := getattr(array, "ndim", None)) is not None:
        return ndim
    found = array if isinstance(array, DeviceArray) else describe_array(array)
    return MISSING if found is None else len(found.shape)


def _is_strided(array: Any) -> bool:
    """Whether it has one axis, and gaps."""
    if getattr(array, "ndim", None) != 1:
        return False
    if hasattr(array, "is_contiguous"):
        return not array.is_contiguous()
    return not array.flags.c_contiguous if hasattr(array, "flags") else getattr(array, "is_strided", False)


def _type(number: Any) -> Any:
    """Of a scalar. As in a kernel, a plain float is an `f32`, and so are the parts of a complex."""
    if type(number) is complex:
        return np.complex64
    return np.float32 if type(number) is float else getattr(number, "dtype", type(number))


_ANSWERS: dict[Question, Callable[[Any], Any]] = {
    "value": fingerprint,
    "is_none": lambda argument: argument is None,
    "type": _type,
    "dtype": _dtype,
    "ndim": _ndim,
    "is_strided": _is_strided,
}


class Parameters:
    """A constant that has a parameter's name is its default."""

    def __init__(self, definition: Definition, constants: Mapping[str, Any]) -> None:
        self.kernel = definition.tree.name
        self.names = [argument.arg for argument in flow.parameters(definition.tree)]
        self.count = len(self.names)
        self._definition = definition
        self._constants = {name: constants[name] for name in self.names if name in constants}

    def defaults(self, samples: Mapping[str, Any]) -> list[Any]:
        """The arguments that are known with no call. A type, or its name, stands for an array."""
        known = {**self._definition.defaults(), **self._constants, **samples}
        return [known.get(name, MISSING) for name in self.names]

    @cached_property
    def _passable(self) -> dict[str, Any]:
        """The constants that a call may take as arguments. The type of an optional buffer is none."""
        types = [name for name, value in self._constants.items() if _named_array(value)]
        hints = header(self._definition) if types else {}
        optional = {name for name in types if hints[name].is_buffer and hints[name].is_optional}
        return {name: value for name, value in self._constants.items() if name not in optional}

    def in_order(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        rest = self.names[len(arguments) :]
        for name in named:
            if name not in rest:
                raise self._misplaced(name)
        known = (
            named if len(named) == len(rest) else {**self._definition.defaults(), **self._passable, **named}
        )
        if len(arguments) <= self.count:
            try:
                return *arguments, *[known[name] for name in rest]
            except KeyError:
                pass
        missing = ", ".join(f"`{name}`" for name in rest if name not in known)
        message = f"{self.kernel} takes {self.count} argument{'s' * (self.count != 1)}"
        message += f", and was given {len(arguments) + len(named)}" + (missing and f": nothing for {missing}")
        raise LaunchError(message, self._usage())

    def _misplaced(self, name: str) -> LaunchError:
        if name in self.names:
            return LaunchError(f"argument `{name}` of {self.kernel} is given twice", "give it once")
        near = nearest(name, [*self.names, *_OPTIONS])
        fix = f"did you mean `{near}`?" if near else self._usage()
        if name == "block":
            fix = "state the size of a workgroup in the decorator: @vy.kernel(workgroup=256)"
        return LaunchError(f"{self.kernel} has no parameter `{name}`", fix)

    def _usage(self) -> str:
        return f"call it as {self.kernel}({', '.join(self.names)})"


class Inquiry:
    """Answers one translation's questions, and remembers them."""

    def __init__(self, parameters: Parameters, arguments: Sequence[Any]) -> None:
        self.asked: dict[tuple[int, Callable[[Any], Hashable]], None] = {}
        self._parameters = parameters
        self._arguments = arguments

    def ask(self, name: str, question: Question) -> Any:
        position = self._parameters.names.index(name)
        argument = self._arguments[position]
        self.asked[position, _ANSWERS[question]] = None
        if question == "value":
            return argument
        if argument is MISSING:
            return MISSING if question in ("type", "dtype", "ndim") else False
        if question in ("dtype", "ndim") and (named := _named_array(argument)):
            self.asked[position, _stand_in] = None
            return getattr(named, question)
        if question == "dtype" and not isinstance(argument, Sample):
            label = f"argument `{name}` of {self._parameters.kernel}"
            if describe_array(argument, label) is None:
                fix = "pass an array of NumPy, PyTorch, CuPy or JAX, or a DeviceArray"
                fix += f"; or annotate `{name}` with `| None`" * (argument is None)
                if isinstance(argument, str):
                    fix += '; with_constants and -D take its type, as "bf16" or "bf16[_, _]"'
                raise LaunchError(f"{label} is a buffer, and was given {shown(argument)}", fix)
        return _ANSWERS[question](argument)


def _named_array(argument: Any) -> Sample | None:
    """A type, `"bf16"`, or with the number of axes `"bf16[_, _]"`."""
    if isinstance(argument, str):
        match = re.fullmatch(r"(\w+)(?:\[(.+)\])?", argument)
        if not match or match[1] not in _TYPES:
            return None
        return Sample(_TYPES[match[1]], match[2].count(",") + 1 if match[2] else MISSING)
    return Sample(argument) if type_named_by(argument) else None


def _stand_in(argument: Any) -> Hashable:
    """Tells apart the types that stand for arrays."""
    return argument if isinstance(argument, str) else type_named_by(argument)
