"""Compiles and assembles chunks, in parallel."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import contextmanager
from typing import NamedTuple

import attrs

from vyre_py.errors import DeviceError, VyreError
from vyre_py.ir.config import DispatchConfig
from vyre_py.ir.registers import MOST_REGISTERS
from vyre_py.ptx.entries import with_register_limit
from vyre_py.runtime.compiling.assembler import Resources, assemble
from vyre_py.stages import without_collection
from vyre_py.tune.chunks import Chunk


class Options(NamedTuple):
    config: DispatchConfig
    sm: str
    subgroup_size: int
    max_registers: int | None
    assembles: bool


class Built(NamedTuple):
    ptx: str
    cubin: bytes | None = None
    resources: Resources | None = None


def warm_up(sm: str, assembles: bool) -> None:
    """Loads the compiler and the assembler into a worker that has no chunk yet."""
    source = "kernel k(y: inout u64[]) workgroup(1) { y[0] *= y[1]; }"
    build_chunk(Chunk("k", source, (), (), {}), Options(DispatchConfig(), sm, 32, None, assembles))


@without_collection()
def build_chunk(chunk: Chunk, options: Options) -> Built:
    """Runs in a worker, which may be on another machine."""
    from vyre_py.emit.pipeline import descriptor_to_ptx
    from vyre_py.gate import check

    descriptor = check(chunk.program, chunk.config(options.config), options.sm, options.subgroup_size)
    ptx = descriptor_to_ptx(descriptor, is_chunk=True)
    # With no budget in the text, ptxas and the driver choose a smaller one than nvJitLink, and may spill.
    ptx = with_register_limit(ptx, options.max_registers or MOST_REGISTERS)
    return _assembled(ptx, chunk.name, options.sm) if options.assembles else Built(ptx)


def _assembled(ptx: str, name: str, sm: str) -> Built:
    assembly = assemble(ptx, sm)
    return Built(ptx, assembly.cubin, assembly.kernels[name])


class ChunkBuilder:
    """Builds no source twice. With no executor it works in this process, when a result is asked for."""

    def __init__(self, options: Options, executor: Executor | None) -> None:
        self._options = options
        self._executor = executor
        self._built: dict[str, Built] = {}
        self._futures: dict[str, Future[Built]] = {}
        self._unassembled: dict[Future[Built], Chunk] = {}

    def start(self, chunk: Chunk, in_two_jobs: bool) -> None:
        """Compiling and assembling as two jobs keeps all workers busy to the end of the last wave."""
        if not self._executor or chunk.source in self._built:
            return
        options = self._options._replace(assembles=False) if in_two_jobs else self._options
        with _blaming(chunk):
            future = self._executor.submit(build_chunk, attrs.evolve(chunk, origins={}), options)
        self._futures[chunk.source] = future
        if in_two_jobs and self._options.assembles:
            self._unassembled[future] = chunk

    def finish(self, chunk: Chunk) -> Chunk:
        """The chunk with its code."""
        if chunk.source not in self._built:
            with _blaming(chunk):
                built = self._wait_for(chunk) if self._executor else build_chunk(chunk, self._options)
            self._built[chunk.source] = built
        return attrs.evolve(chunk, **self._built[chunk.source]._asdict())

    def cancel(self) -> None:
        """Drops the work that has not started."""
        for future in self._futures.values():
            future.cancel()
        self._futures, self._unassembled = {}, {}

    def _wait_for(self, wanted: Chunk) -> Built:
        assert self._executor
        while self._unassembled:
            awaited = self._futures[wanted.source]
            done = wait({awaited, *self._unassembled}, return_when=FIRST_COMPLETED).done
            for future in done.intersection(self._unassembled):
                chunk = self._unassembled.pop(future)
                if not future.exception():
                    job = future.result().ptx, chunk.name, self._options.sm
                    self._futures[chunk.source] = self._executor.submit(_assembled, *job)
            if self._futures[wanted.source] in done:
                break
        return self._futures[wanted.source].result()


@contextmanager
def _blaming(chunk: Chunk) -> Iterator[None]:
    try:
        yield
    except VyreError as error:
        error.message = f"{chunk.name} failed to compile: {error.message}"
        raise
    except Exception as error:
        fix = "check that the workers are alive, have memory to spare, and run this version of vyre-py"
        raise DeviceError(f"{chunk.name} failed to compile: {error!r}", fix) from error
