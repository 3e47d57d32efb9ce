"""Finds the largest chunk that assembles with no stack and no spill."""

from __future__ import annotations

import sys
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from vyre_py.errors import DeviceError, Finding, ValidationError, nearest
from vyre_py.gate.targets import Target, find_target
from vyre_py.ir.config import DispatchConfig, bad_option, whole_number
from vyre_py.runtime.compiling import assembler, cache
from vyre_py.runtime.compiling.compiler import Compilation, ProgramOrPath
from vyre_py.stages import logger, stage, without_collection
from vyre_py.tune import storage
from vyre_py.tune.build import ChunkBuilder, Options, warm_up
from vyre_py.tune.chunks import Chunk
from vyre_py.tune.plan import Plan, plan_of
from vyre_py.workers import Workers, usable_cores

if TYPE_CHECKING:
    from vyre_py.tune.chunker import Chunker

SIZES = (512, 256, 128, 64)
SIZES_FOR_HUGE = (250, 125, 64)
HUGE_OPERATIONS = 20_000

_WORTH_WORKERS = 4_000
"""Operations, once inlined, that take longer to build than a process takes to start."""
_STATEMENTS_FOR_A_WORKER = 500
_OPERATIONS_FOR_A_WORKER = 20_000
"""For each so many, a worker starts while the kernel is still being checked, or cut."""


class NoAssembler(DeviceError):
    """Resource use cannot be read, so only a given chunk size can be built."""


def tune_chunks(
    program: ProgramOrPath,
    sm: int | str = 90,
    chunk: int | None = None,
    max_registers: int | None = None,
    executor: Executor | None = None,
    *,
    config: DispatchConfig | None = None,
    kernel: str | None = None,
    subgroup_size: int = 32,
) -> Plan:
    """Cuts a kernel into the largest chunks that need no stack, and builds them. It needs no GPU.

    `chunk` sets the operations in a chunk instead, whether or not they spill. `max_registers` bounds those
    of a thread. `executor` builds the chunks in place of local processes. `kernel` names one of several.
    """
    return tune(program, sm, chunk, max_registers, executor, config, kernel, subgroup_size)


def tune(
    program: ProgramOrPath,
    sm: int | str,
    chunk: int | None = None,
    max_registers: int | None = None,
    executor: Executor | None = None,
    config: DispatchConfig | None = None,
    kernel: str | None = None,
    subgroup_size: int = 32,
    meanwhile: Callable[[], object] = lambda: None,
) -> Plan:
    """As `tune_chunks`. It calls `meanwhile` whenever it has handed out chunks and would only wait."""
    target = find_target(sm)
    chunk = None if chunk is None else whole_number("chunk", chunk, 1, 2**63 - 1)
    max_registers = None if max_registers is None else whole_number("max_registers", max_registers, 24, 255)
    if executor is not None and not isinstance(executor, Executor):
        fix = "pass a concurrent.futures.Executor; for Dask, client.get_executor()"
        raise bad_option(f"executor is a {type(executor).__name__}", fix)
    compilation = Compilation(program, config, target, subgroup_size)
    tool = _assembler(target, is_needed=chunk is None)
    key = cache.make_key("plan", compilation.key(), kernel, chunk, max_registers, tool)
    if (stored := cache.fetch(key)) is not None:
        logger.debug("cache: plan found, %d bytes", len(stored))
        return plan_of(storage.unpack(stored))

    from vyre_py.gate.admit import admit
    from vyre_py.ir.nodes import Kernel
    from vyre_py.tune.chunker import Chunker

    with Workers(usable_cores()) as workers, ExitStack() as until_handed_out:
        until_handed_out.enter_context(without_collection())
        may_use_workers = executor is None and workers.count > 1
        warm = partial(warm_up, target.name, bool(tool))
        if may_use_workers:
            kernels = [item for item in compilation.program.items if isinstance(item, Kernel)]
            workers.prepare(sum(len(item.body) for item in kernels) // _STATEMENTS_FOR_A_WORKER, warm)
        descriptor = admit(compilation.program, config, target.name, subgroup_size, whole=False)
        checked = descriptor.kernels[_choose(kernel, list(descriptor.kernels))]
        if may_use_workers:
            workers.prepare(checked.operations // _OPERATIONS_FOR_A_WORKER, warm)
        with stage("flatten") as sizes:
            chunker = Chunker(descriptor, checked.signature.name)
            sizes["operations"] = chunker.operations
        ladder = (chunk,) if chunk else SIZES_FOR_HUGE if chunker.operations > HUGE_OPERATIONS else SIZES
        if may_use_workers and checked.operations > _WORTH_WORKERS and chunker.operations > ladder[0]:
            executor = workers
        options = Options(descriptor.config, target.name, descriptor.subgroup_size, max_registers, bool(tool))
        search = _Search(chunker, options, executor, [until_handed_out.close, meanwhile])
        found = search.attempt(chunk, None) if chunk else search.largest_without_stack(ladder)
    plan = Plan(checked.signature, descriptor.config, target.name, found.size, found.chunks, found.scratch)
    if cache.is_on():
        cache.store(key, storage.pack(plan))
    return plan


def _assembler(target: Target, is_needed: bool) -> object:
    """What tells one assembler from another, or None if there is none for this target."""
    try:
        return assembler.identify_assembler(target)
    except DeviceError as error:
        if not is_needed:
            return None
        fix = f"{error.fix}, or pass --chunk N (chunk=N in Python) to cut without tuning"
        raise NoAssembler(f"cannot read what a chunk uses: {error.message}", fix) from None


def _choose(name: str | None, names: list[str]) -> str:
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    message = "the program has several kernels" if name is None else f"there is no kernel {name!r}"
    near = nearest(str(name), names) if name else None
    fix = f"name one of {', '.join(names[:20])} with --kernel (kernel= in Python)"
    raise bad_option(message, f"did you mean `{near}`?" if near else fix)


def _stack_bytes(chunk: Chunk) -> int:
    used = chunk.resources
    return used.stack_bytes or max(used.spill_store_bytes, used.spill_load_bytes) if used else 0


class _Attempt(NamedTuple):
    size: int
    chunks: tuple[Chunk, ...]
    scratch: dict[str, int]

    @property
    def stack_bytes(self) -> int:
        return max(map(_stack_bytes, self.chunks))


class _Search:
    def __init__(
        self,
        chunker: Chunker,
        options: Options,
        executor: Executor | None,
        meanwhile: list[Callable[[], object]],
    ) -> None:
        self._chunker = chunker
        self._builder = ChunkBuilder(options, executor)
        self._wave = executor.count if isinstance(executor, Workers) else 0
        self._name = chunker.name
        self._meanwhile = meanwhile

    def attempt(self, size: int, most_stack_bytes: int | None) -> _Attempt:
        """Builds the chunks of one size, up to the first that has more stack than is allowed."""
        started: list[Chunk] = []
        built: list[Chunk] = []
        try:
            with stage("cut"):
                cut = self._chunker.cut(size)
                last_wave = range(max(self._wave, cut.length - self._wave), cut.length)
                for chunk in cut.chunks:
                    self._builder.start(chunk, in_two_jobs=len(started) in last_wave)
                    started.append(chunk)
            for action in self._meanwhile:
                action()
            for chunk in started:
                _show_progress(f"{self._name}, chunks of {size}: {len(built)} of {cut.length} built")
                built.append(self._builder.finish(chunk))
                if most_stack_bytes is not None and _stack_bytes(built[-1]) > most_stack_bytes:
                    break
        finally:
            self._builder.cancel()
            _show_progress("")
        attempt = _Attempt(size, tuple(built), cut.scratch)
        logger.info("chunks of %d: %d bytes of stack", size, attempt.stack_bytes)
        return attempt

    def largest_without_stack(self, sizes: tuple[int, ...]) -> _Attempt:
        for size in sizes:
            if not (attempt := self.attempt(size, 0)).stack_bytes:
                return attempt
        best = self.attempt(sizes[-1], None)
        for size in reversed(sizes[:-1]):
            best = min(self.attempt(size, best.stack_bytes), best, key=lambda found: found.stack_bytes)
        message = (
            f"no chunk size from {sizes[0]} down to {sizes[-1]} was found at which `{self._name}` has no "
            f"stack and no spill; the best was {best.size}, with {best.stack_bytes} bytes of stack"
        )
        fix = (
            f"accept it with --chunk {best.size} (chunk={best.size} in Python), allow more registers, or "
            "split large functions, since a call is never cut"
        )
        raise ValidationError([Finding("spills", message, fix)])


def _show_progress(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        if sys.stderr.isatty():
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
