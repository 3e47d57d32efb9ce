"""Assembles PTX with nvJitLink, which needs no GPU, and reads each kernel's use of resources."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vyre_py.errors import DeviceError
from vyre_py.forks import delaying_forks
from vyre_py.gate.targets import Target, find_target
from vyre_py.ir.config import whole_number
from vyre_py.ptx.entries import (
    ascii_bytes,
    has_line_table,
    ptx_target,
    ptx_text,
    ptx_version,
    read_entries,
    with_register_limit,
)
from vyre_py.runtime.compiling import cache, toolkit
from vyre_py.runtime.compiling.cubin import linked_use
from vyre_py.runtime.compiling.jit import dump, newest_ptx
from vyre_py.runtime.cuda import driver
from vyre_py.stages import stage

_FIRST_WITH_CACHE = (12, 5)


class Resources(NamedTuple):
    """What one kernel uses: for each thread, but `shared_bytes` for each workgroup."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    shared_bytes: int
    """Static shared memory, and the dynamic that a vyre signature asks for."""


class Assembly(NamedTuple):
    cubin: bytes
    kernels: Mapping[str, Resources]


@delaying_forks()
def _nvjitlink() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvjitlink

        toolkit.load_library("nvJitLink")
    except (ImportError, RuntimeError, OSError) as error:
        fix = toolkit.install_command("nvJitLink", options=driver.BINDINGS)
        raise DeviceError("the assembler, nvJitLink, is not installed", fix) from error
    try:
        major, minor = nvjitlink.version()
    except Exception as error:  # The bindings have several errors, of no common kind.
        # Those of 12.8 need a driver even to assemble, and nvJitLink tells its version from 12.3 on.
        fix = toolkit.install_command("nvJitLink", options='"cuda-bindings>=12.9,<13"')
        raise DeviceError(f"the assembler, nvJitLink, does not start: {error}", fix) from error
    return nvjitlink, (major, minor)


def assembler_version() -> tuple[int, int]:
    return _nvjitlink()[1]


def identify_assembler(target: Target) -> object:
    """What tells one assembler from another. Raises DeviceError if there is none for this target."""
    version = assembler_version()
    if target.dropped_by_cuda_13 and version >= (13, 0):
        message = f"CUDA 13's assembler makes no machine code for {target.name}"
        raise DeviceError(message, "give the PTX to that card's driver, or choose another target")
    toolkit.check_new_enough("nvJitLink", version, target)
    return version, toolkit.library_fingerprint("nvJitLink")


def _how_to_upgrade(ptx_version: tuple[int, int] = (0, 0)) -> str:
    return toolkit.how_to_upgrade("nvJitLink", assembler_version()[0], ptx_version)


@delaying_forks()
def assemble(ptx: str, sm: int | str, max_registers: int | None = None) -> Assembly:
    """The machine code of PTX for a target, and what each kernel uses, from the disk cache if it is there."""
    ptx, target = ptx_text(ptx), find_target(sm)
    tool = identify_assembler(target)
    options = [f"-arch={target.name}", "-Xptxas=-v"]
    if assembler_version() >= _FIRST_WITH_CACHE:
        options.append("-no-cache")  # A hit in its cache would leave no log.
    if has_line_table(ptx):
        options.append("-lineinfo")
    if max_registers is not None:
        most = whole_number("max_registers", max_registers, 16, 255)
        options.append(f"-maxrregcount={most}")
        ptx = with_register_limit(ptx, most)
    entries = read_entries(ptx)
    key = cache.make_key("nvJitLink cubin", ptx, options, tool)
    stored = cache.fetch(key)
    if stored is None:
        with stage("assemble"):
            cubin, log = _run(ptx, options)
    else:
        header, _, cubin = stored.partition(b"\n")
        log = json.loads(header)
    figures, linked = _read_log(log), linked_use(cubin)
    kernels = {}
    for name, entry in entries.items():
        if name not in figures:
            raise DeviceError(f"nvJitLink did not report what {name} uses", _how_to_upgrade())
        dynamic = entry.signature.dynamic_shared_bytes if entry.signature else 0
        shared_bytes = figures[name].shared_bytes + dynamic
        kernels[name] = figures[name]._replace(shared_bytes=shared_bytes, **linked.get(name, {}))
    if stored is None:
        cache.store(key, json.dumps(log).encode() + b"\n" + cubin)
    return Assembly(cubin, kernels)


def _run(ptx: str, options: list[str]) -> tuple[bytes, str]:
    nvjitlink, version = _nvjitlink()
    try:
        handle = nvjitlink.create(len(options), options)
    except nvjitlink.nvJitLinkError as error:
        message = f"nvJitLink {version[0]}.{version[1]} refuses {' '.join(options)}: {error}"
        raise DeviceError(message, f"choose another target, or {_how_to_upgrade()}") from None
    try:
        image = ascii_bytes(ptx)
        try:
            nvjitlink.add_data(handle, nvjitlink.InputType.PTX, image, len(image), "ptx")
            nvjitlink.complete(handle)
            cubin = _output(handle, nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        except nvjitlink.nvJitLinkError as error:
            log = _text(_output(handle, nvjitlink.get_error_log_size, nvjitlink.get_error_log))
            raise _refusal(ptx, log or str(error), version) from None
        return cubin, _text(_output(handle, nvjitlink.get_info_log_size, nvjitlink.get_info_log))
    finally:
        nvjitlink.destroy(handle)


def _output(handle: int, size_of: Callable[[int], int], read: Callable[[int, bytearray], None]) -> bytes:
    size = size_of(handle)
    data = bytearray(size + 1)
    read(handle, data)
    return bytes(data[:size])


def _text(log: bytes) -> str:
    return log.replace(b"\0", b"").decode("utf-8", "replace").strip()


def _refusal(ptx: str, log: str, version: tuple[int, int]) -> DeviceError:
    fix = "correct the PTX as the log says; if vyre made it, please report that with the saved file"
    if (needed := ptx_version(ptx) or (0, 0)) > newest_ptx(version):
        fix = f"this PTX is newer than the assembler, so {_how_to_upgrade(needed)}"
    elif "specified by .target" in log:
        fix = f"assemble it for {ptx_target(ptx)}, or make the PTX for this target"
    elif version < (12, 9) and "ptxas" not in log:
        log += "\nThis nvJitLink prints a linker's errors on standard error."
    return DeviceError(f"the assembler refuses this PTX:\n{log}\n{dump(ptx)}", fix)


def _read_log(log: str) -> dict[str, Resources]:
    figures = {}
    sections = re.split(r"Compiling entry function '([^']+)'", log)
    for name, section in zip(sections[1::2], sections[2::2], strict=True):
        own = re.search(
            r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", section
        )
        used = re.search(r"Used (\d+) registers([^\n]*)", section)
        if own and used:
            shared = re.search(r"(\d+) bytes smem", used[2])
            stack, stores, loads = map(int, own.groups())
            figures[name] = Resources(int(used[1]), stack, stores, loads, int(shared[1]) if shared else 0)
    return figures
