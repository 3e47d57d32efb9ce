"""Chooses the fastest values for a program's constants."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import attrs
import numpy as np

from vyre_py import runtime
from vyre_py.errors import KernelFault, LaunchError, ValidationError, VyreError
from vyre_py.ir.config import DispatchConfig, bad_option
from vyre_py.runtime.arrays.copies import host_copy
from vyre_py.runtime.compiling import cache
from vyre_py.runtime.compiling.compiler import Compilation, ProgramOrPath
from vyre_py.runtime.devices import Device
from vyre_py.runtime.module import Dimensions, Kernel, Module
from vyre_py.runtime.python_kernel import PythonKernel
from vyre_py.testing.compare import Comparison
from vyre_py.testing.inputs import make_inputs
from vyre_py.tune.autotune_timing import Bench, size_of

Constants = dict[str, Any]
Grid = Dimensions | Callable[..., Dimensions]

_MOST_CANDIDATES = 10_000
_SMALL_ELEMENTS = 1 << 14


class Trial(NamedTuple):
    constants: Constants
    milliseconds: float | None = None
    """None if it was skipped, or there is no GPU."""
    skipped: str | None = None
    """Why, with the fix."""

    def __str__(self) -> str:
        outcome = "correct, not timed" if self.milliseconds is None else f"{self.milliseconds:.4f} ms"
        if self.skipped:
            outcome = "skipped: " + self.skipped.replace("\n", "\n    ")
        return f"{', '.join(f'{name}={value}' for name, value in self.constants.items())}: {outcome}"


@attrs.frozen(eq=False)
class Tuned:
    """The winner. Calling it launches `kernel` with the grid that its constants need."""

    constants: Constants
    trials: tuple[Trial, ...]
    """Empty if the winner came from the cache."""
    _grid: Grid
    _find: Callable[[], Kernel]
    _launch: Callable[..., None]

    @property
    def kernel(self) -> Kernel:
        """For a kernel in Python, with the values that it captures now."""
        return self._find()

    def __call__(self, *arguments: Any, stream: object = None, wait: bool = True) -> None:
        self._launch(
            *arguments, grid=_grid_for(self._grid, self.constants, arguments), stream=stream, wait=wait
        )

    def __str__(self) -> str:
        lines = [f"{'*' if trial.constants is self.constants else ' '} {trial}" for trial in self.trials]
        return "\n".join(lines) or f"* {self.constants}, remembered"


def _grid_for(grid: Grid, constants: Constants, arguments: Sequence[Any]) -> Dimensions:
    return grid(dict(constants), *arguments) if callable(grid) else grid


def _require_unset(kernel: PythonKernel, constants: Constants, arguments: Sequence[Any]) -> None:
    """An argument would win over a candidate's value, while the grid followed the candidate."""
    for name in kernel._parameters.names[: len(arguments)]:
        if name in constants:
            fix = "leave it out of the arguments, and declare it after those that are given"
            raise bad_option(f"`{name}` is tuned, and is also given as an argument", fix)


class _Mismatch(VyreError):
    """A candidate that runs, and gives a wrong result."""


@attrs.frozen
class _Search:
    subject: ProgramOrPath | PythonKernel
    config: DispatchConfig
    subgroup_size: int
    device: Device
    name: str | None
    grid: Grid
    arguments: Sequence[Any]

    def _configured(self, subject: PythonKernel, constants: Constants) -> PythonKernel:
        _require_unset(subject, constants, self.arguments)
        return subject._evolve(constants, self.config)

    def variant(self, constants: Constants) -> tuple[ProgramOrPath, DispatchConfig]:
        if isinstance(self.subject, PythonKernel):
            configured = self._configured(self.subject, constants).specialize(*self.arguments)
            return configured.program, configured.config
        return self.subject, attrs.evolve(self.config, constants={**self.config.constants, **constants})

    def passed(self, constants: Constants, arguments: Sequence[Any]) -> Sequence[Any]:
        """Without those that a kernel in Python is compiled for."""
        if isinstance(self.subject, PythonKernel):
            return self._configured(self.subject, constants)._passed(arguments)
        return arguments

    def load(self, constants: Constants) -> Kernel:
        return self._kernel_of(
            runtime.compile(*self.variant(constants), self.device.name, self.subgroup_size)
        )

    def tuned(self, constants: Constants, trials: Sequence[Trial]) -> Tuned:
        if not isinstance(self.subject, PythonKernel):
            kernel = self.load(constants)
            return Tuned(constants, tuple(trials), self.grid, lambda: kernel, kernel)
        winner = self._configured(self.subject, constants).specialize(*self.arguments)
        device = self.device.name

        def launch(*arguments: Any, **options: Any) -> None:
            _require_unset(winner, constants, arguments)
            winner(*arguments, device=device, **options)

        winner.module(device)
        return Tuned(
            constants, tuple(trials), self.grid, lambda: self._kernel_of(winner.module(device)), launch
        )

    def _kernel_of(self, module: Module) -> Kernel:
        if self.name is None and len(module) > 1:
            fix = f"name one with kernel=: {', '.join(list(module)[:20])}"
            raise bad_option(f"the program has {len(module)} kernels", fix)
        return module[next(iter(module)) if self.name is None else self.name]

    def check(
        self,
        constants: Constants,
        kernel: Kernel,
        small: Sequence[Any] | None,
        accept: Callable[..., Any] | None,
    ) -> None:
        with Comparison(*self.variant(constants), [self.device.name], self.subgroup_size) as comparison:
            if small is None:
                arguments, grid = make_inputs(comparison.descriptor, kernel.name)
            else:
                arguments, grid = tuple(self.passed(constants, small)), _grid_for(self.grid, constants, small)
            try:
                differences = comparison.run(kernel.name, arguments, grid)
            except KernelFault as fault:
                if small is None:
                    fault.fix += "; if the random input is at fault, give a small one as check="
                raise
        if wrong := [difference for difference in differences if not difference.excuse]:
            raise _Mismatch(wrong[0].text, "leave these constants out, and report the program")
        if accept:
            results = [host_copy(argument) for argument in arguments]
            kernel(*results, grid=grid)
            verdict = accept(*results)
            if verdict is None:
                raise bad_option(
                    "`accept` returned None", "return whether the results are right, as np.allclose does"
                )
            if not np.all(verdict):
                raise _Mismatch("`accept` refused its results", "leave these constants out")

    def digest(self, constants: Constants) -> str:
        return Compilation(*self.variant(constants), self.device.target, self.subgroup_size).key()

    def key(self, candidates: list[Constants], arguments: Sequence[Any], check: object) -> str:
        gpu = self.device.require_gpu()
        program = None
        for constants in ({}, *candidates):  # A compile-time parameter may have no default.
            with suppress(ValidationError, LaunchError):
                program = program or self.digest(constants)
        sizes = [size_of(argument, self.device) for argument in self.passed(candidates[0], arguments)]
        grids = [_grid_for(self.grid, constants, arguments) for constants in candidates]
        spelt = [{name: _spelling(value) for name, value in each.items()} for each in candidates]
        return cache.make_key("autotune", gpu.name, gpu.sm, program, self.name, spelt, sizes, grids, check)


def _spelling(value: Any) -> str:
    return repr(value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value)


def _candidates(space: Any) -> list[Constants]:
    fix = 'write {"THREADS": [64, 128]} for every combination, or list them: [{"THREADS": 64}, ...]'
    each: Iterable[Any] = space if isinstance(space, Iterable) else ()
    if isinstance(space, Mapping):
        if not all(isinstance(v, Iterable) and not isinstance(v, str) for v in space.values()):
            raise bad_option("each constant needs a list of values", fix)
        each = (dict(zip(space, values, strict=True)) for values in itertools.product(*space.values()))
    found = list(itertools.islice(each, _MOST_CANDIDATES + 1))
    if not found or not all(isinstance(c, Mapping) and all(isinstance(k, str) for k in c) for c in found):
        raise bad_option("there are no candidates to choose from", fix)
    if len(found) > _MOST_CANDIDATES:
        raise bad_option(f"there are more than {_MOST_CANDIDATES:,} candidates", "give fewer values")
    return [dict(candidate) for candidate in found]


@runtime.untraced
def autotune(
    program: ProgramOrPath | PythonKernel,
    candidates: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    /,
    *arguments: Any,
    grid: Grid = None,
    check: Sequence[Any] | None = None,
    accept: Callable[..., Any] | None = None,
    kernel: str | None = None,
    config: DispatchConfig | None = None,
    device: str | None = None,
    subgroup_size: int | None = None,
    remember: bool = True,
) -> Tuned:
    """Times each candidate on copies of `arguments`, which are left unchanged, and gives the fastest.

    `grid` may be a function of the constants, as a dict, and the arguments. Each candidate must first match
    the reference on the small arguments `check`, and `accept`, given these after the run, must be true.
    With no GPU nothing is timed, and the first candidate that passes wins.
    """
    if not isinstance(config, (DispatchConfig, type(None))):
        raise bad_option(f"config is a {type(config).__name__}", "pass a vy.DispatchConfig or None")
    if not isinstance(check, (tuple, list, type(None))) or not (accept is None or callable(accept)):
        raise bad_option("check or accept is of the wrong kind", "give a tuple of arguments, and a function")
    if isinstance(program, PythonKernel):
        if subgroup_size not in (None, program.subgroup_size):
            raise bad_option("the kernel has a subgroup_size of its own", "give it to @vy.kernel instead")
        config, subgroup_size = config or program.config, program.subgroup_size
    found = runtime.find_device(runtime.device_of(arguments) if device is None else device)
    width = 32 if subgroup_size is None else subgroup_size
    search = _Search(program, config or DispatchConfig(), width, found, kernel, grid, arguments)
    choices = _candidates(candidates)

    key = search.key(choices, arguments, accept is not None) if remember and found.kind == "cuda" else None
    position, _, digest = ((key and cache.fetch(key)) or b"").partition(b" ")
    if position.isdigit() and int(position) < len(choices):
        # The winner may run code, and capture values, that are dead under the default constants.
        with suppress(ValidationError):
            if digest == search.digest(choices[int(position)]).encode():
                return search.tuned(choices[int(position)], ())

    small = _small_arguments(found, arguments, check)
    if accept and small is None:
        raise bad_option("`accept` cannot judge a random input", "give small arguments as check=")
    trials, winner = _try_all(search, choices, arguments, small, accept)
    if key:
        cache.store(key, f"{winner} {search.digest(choices[winner])}".encode())
    return search.tuned(choices[winner], trials)


def _small_arguments(
    device: Device, arguments: Sequence[Any], check: Sequence[Any] | None
) -> list[Any] | None:
    sizes = [size_of(argument, device) for argument in arguments]
    if check is None and any(size.elements > _SMALL_ELEMENTS for size in sizes):
        return None
    return [host_copy(argument) for argument in (arguments if check is None else check)]


def _try_all(
    search: _Search,
    choices: list[Constants],
    arguments: Sequence[Any],
    small: Sequence[Any] | None,
    accept: Callable[..., Any] | None,
) -> tuple[list[Trial], int]:
    trials, errors, given = [], [], search.passed(choices[0], arguments)
    with ExitStack() as stack:
        bench = stack.enter_context(Bench(search.device, given)) if search.device.kind == "cuda" else None
        for constants in choices:
            try:
                kernel, grid = search.load(constants), _grid_for(search.grid, constants, arguments)
                if bench is None:
                    kernel.bind(*given, grid=grid)  # Refuses what a launch would.
                search.check(constants, kernel, small, accept)
                trials.append(Trial(constants, bench.time(kernel, grid) if bench else None))
            except (ValidationError, LaunchError, KernelFault, _Mismatch) as error:
                trials.append(Trial(constants, skipped=str(error)))
                errors.append(error)
    passed = [position for position, trial in enumerate(trials) if not trial.skipped]
    if not passed and len(set(map(str, errors))) == 1:
        raise errors[0]
    if not passed:
        listed = "\n".join(map(str, trials[:10]))
        raise bad_option(
            f"no candidate can be used:\n{listed}", "mend the faults above, or give other values"
        )
    return trials, min(passed, key=lambda position: trials[position].milliseconds or 0.0)
