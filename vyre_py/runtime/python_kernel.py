"""`@vy.kernel`: a Python function that is translated, compiled and launched when it is called."""

from __future__ import annotations

import ast
import copy
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import attrs

from vyre_py.errors import shown
from vyre_py.forks import Lock
from vyre_py.gate.targets import SUBGROUP_SIZES
from vyre_py.ir.config import DispatchConfig, as_integer, bad_option
from vyre_py.ir.nodes import Kernel as KernelNode
from vyre_py.ir.nodes import Program, walk
from vyre_py.pyfront.source import Definition
from vyre_py.pyfront.translate import Translation, link_attributes, translate
from vyre_py.runtime.arrays.libraries import device_of
from vyre_py.runtime.loading import compile
from vyre_py.runtime.module import Dimensions, Kernel, Module, grid_in_brackets
from vyre_py.runtime.torch_compile import is_traced, register, untraced

_VERSIONS_KEPT = 32
_lock = Lock()


class _Version(NamedTuple):
    """The kernel for one state of what it captures."""

    translation: Translation
    loaded: dict[object, tuple[Module, Kernel]]


def _key(program: Program) -> object:
    return program, tuple(node.span for node in walk(program))


class PythonKernel:
    """Called like a module's kernel, with `device=` besides. By default it runs where its arrays are."""

    def __init__(
        self, definition: Definition, attributes: Mapping[str, ast.expr], config: DispatchConfig, width: int
    ) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.subgroup_size = width
        self.config = attrs.evolve(config, constants=None)
        """Without constants, which are already in `program`."""
        self._definition = definition
        self._attributes = attributes
        self._constants: dict[str, Any] = dict(config.constants)
        self._version: _Version | None = None
        self._earlier: dict[object, dict[object, tuple[Module, Kernel]]] = {}
        self._key = register(self, definition.tree.name)

    @property
    def program(self) -> Program:
        """The kernel, with the functions and the present values that it captures."""
        return self._current().translation.program

    @untraced
    def with_constants(self, /, **constants: Any) -> PythonKernel:
        """The same kernel with captured numbers, tables or types replaced, by name."""
        other = copy.copy(self)
        other._constants, other._version, other._earlier = self._constants | constants, None, {}
        return other

    @untraced
    def module(self, device: str = "auto") -> Module:
        """The module that calls use on that device: for its `ptx` and `synchronize`."""
        return self._load(self._current(), device)[0]

    def __call__(
        self,
        /,
        *arguments: Any,
        grid: Dimensions = None,
        stream: object = None,
        wait: bool = True,
        device: str | None = None,
        **named: Any,
    ) -> None:
        if is_traced():
            from vyre_py.runtime.torch_operator import trace_launch

            options = {"grid": grid, "stream": stream, "wait": wait, "device": device}
            return trace_launch(self, arguments, {**named, **options})  # PyTorch 2.6 cannot trace `|`.
        kernel, named = self._find(arguments, named, device)
        kernel(*arguments, grid=grid, stream=stream, wait=wait, **named)

    @untraced
    def bind(
        self,
        /,
        *arguments: Any,
        grid: Dimensions = None,
        stream: object = None,
        wait: bool = True,
        device: str | None = None,
        **named: Any,
    ) -> Callable[[], None]:
        """As `Kernel.bind`. The function keeps the values that are captured now."""
        kernel, named = self._find(arguments, named, device)
        return kernel.bind(*arguments, grid=grid, stream=stream, wait=wait, **named)

    def _find(
        self, arguments: tuple[Any, ...], named: dict[str, Any], device: str | None
    ) -> tuple[Kernel, dict[str, Any]]:
        version = self._current()
        if named:
            named = {version.translation.parameters.get(name, name): value for name, value in named.items()}
            arguments = (*arguments, *named.values())
        place = device_of(arguments) if device is None else str(device)
        return (version.loaded.get(place) or self._load(version, place))[1], named

    def _current(self) -> _Version:
        version = self._version
        if version is not None and version.translation.captures.are_current():
            return version
        return self._translate()

    @untraced
    def _translate(self) -> _Version:
        with _lock:
            translation = translate(self._definition, self._attributes, self._constants, self.subgroup_size)
            loaded: dict[object, tuple[Module, Kernel]] = {}
            if self._version:  # Most kernels have one version, and need no key.
                self._earlier[_key(self._version.translation.program)] = self._version.loaded
                loaded = self._earlier.pop(_key(translation.program), loaded)
            if len(self._earlier) >= _VERSIONS_KEPT:
                del self._earlier[next(iter(self._earlier))]
            self._version = version = _Version(translation, loaded)
        return version

    @untraced
    def _load(self, version: _Version, device: str) -> tuple[Module, Kernel]:
        with _lock:
            if device not in version.loaded:
                module = compile(version.translation.program, self.config, device, self.subgroup_size)
                # "auto" and the name that it resolves to share a module, and so its faults and prints.
                (only,) = module.values()
                version.loaded[device] = version.loaded.setdefault(module.device, (module, only))
            return version.loaded[device]

    def _written_parameters(self) -> list[int | str]:
        """Each by its position and by its name."""
        translation = self._current().translation
        (node,) = (item for item in translation.program.items if isinstance(item, KernelNode))
        written = {p.name: k for k, p in enumerate(node.parameters) if p.access in ("out", "inout")}
        return [
            *written.values(),
            *(name for name, ours in translation.parameters.items() if ours in written),
        ]

    def __getitem__(self, _grid: object) -> NoReturn:
        raise grid_in_brackets()

    __iter__ = None  # or `__getitem__` would make it look iterable

    def __copy__(self) -> PythonKernel:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _key=register(other, self._definition.tree.name))
        return other

    def __reduce__(self) -> str:
        """By name, as a function is."""
        return self._definition.function.__qualname__

    def __repr__(self) -> str:
        return f"<kernel {self._definition.tree.name} at {self._definition.span(self._definition.tree)}>"


def kernel(
    *misplaced: object,
    workgroup: int | tuple[int, ...] | None = None,
    min_workgroups: int | None = None,
    config: DispatchConfig | None = None,
    subgroup_size: int = 32,
) -> Callable[[Callable[..., None]], PythonKernel]:
    """Makes a kernel of an annotated function: `@vy.kernel(workgroup=256)`."""
    if misplaced or workgroup is None:
        raise bad_option(
            "a kernel needs the size of its workgroup, by name", "write @vy.kernel(workgroup=256)"
        )
    if not isinstance(config, (DispatchConfig, type(None))):
        raise bad_option(f"config is a {type(config).__name__}", "pass a vy.DispatchConfig or None")
    if as_integer(subgroup_size) not in SUBGROUP_SIZES:
        raise bad_option(f"subgroup_size is {shown(subgroup_size)}", "choose 1, 2, 4, 8, 16 or 32")
    given: dict[str, Any] = {"workgroup": workgroup}
    if min_workgroups is not None:
        given["min_workgroups"] = min_workgroups

    def decorate(function: Callable[..., None]) -> PythonKernel:
        definition = Definition(function, sys._getframe(1))
        attributes = link_attributes(definition, given)
        return PythonKernel(definition, attributes, config or DispatchConfig(), int(subgroup_size))

    return decorate
