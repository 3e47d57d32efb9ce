"""CUDA C++ to PTX with NVRTC, through the cache."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from vyre_py.errors import DeviceError, ParseError, Source, Span
from vyre_py.forks import delaying_forks
from vyre_py.gate.targets import find_target
from vyre_py.ir.config import bad_option
from vyre_py.runtime.compiling import cache, toolkit
from vyre_py.runtime.compiling.includes import included_files
from vyre_py.runtime.cuda import driver
from vyre_py.stages import stage


@delaying_forks()
def _nvrtc() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc

        toolkit.load_library("nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        fix = toolkit.install_command("nvrtc", "headers")
        raise DeviceError("NVRTC, which compiles CUDA C++, is not installed", fix) from error
    return nvrtc, (major, minor)


def nvrtc_version() -> tuple[int, int]:
    return _nvrtc()[1]


def how_to_get_headers() -> str:
    major = nvrtc_version()[0]
    return f"{toolkit.install_command('headers', major=major)}, or set CUDA_HOME to a CUDA {major} toolkit"


def for_cuda_12() -> str:
    command = toolkit.install_command("nvrtc", "headers", "nvJitLink", major=12)
    return f"update the NVIDIA driver to release 580 or newer, or {command}"


@delaying_forks()
def cuda_to_ptx(
    source: str, sm: int | str = 80, *, options: Iterable[str] = (), name: str = "kernel.cu"
) -> str:
    """The PTX of CUDA C++, from the disk cache if it is there. `name` is the source's path."""
    if not isinstance(source, str):
        raise ParseError(f"the CUDA source is a {type(source).__name__}", "pass its text")
    if "\0" in source:
        raise ParseError("the CUDA source has a NUL byte, at which NVRTC would stop reading", "remove it")
    given = list(options) if isinstance(options, Iterable) and not isinstance(options, str) else [None]
    flags = [flag for flag in given if isinstance(flag, str) and "\0" not in flag]
    if len(flags) != len(given):
        raise bad_option("options must be a list of strings", 'write options=["-DN=4", "--fmad=false"]')
    source, name = source.removeprefix("\ufeff"), str(name)
    if not any(flag.startswith(("-arch", "--gpu-architecture")) for flag in flags):
        target = find_target(sm)
        toolkit.check_new_enough("nvrtc", nvrtc_version(), target)
        if target.dropped_by_cuda_13 and nvrtc_version() >= (13, 0):
            command = toolkit.install_command("nvrtc", "headers", major=12, options=driver.BINDINGS_12)
            fix = f"choose another target, or {command}"
            raise DeviceError(f"CUDA 13's NVRTC makes no PTX for {target.name}", fix)
        flags.append("--gpu-architecture=" + target.name.replace("sm_", "compute_"))
    system = toolkit.header_folders(nvrtc_version()[0])
    flags += [f"--include-path={folder}" for folder in system]
    tool = nvrtc_version(), toolkit.library_fingerprint("nvrtc")

    headers = included_files(source, name, flags, system) if cache.is_on() else None
    key = cache.make_key("NVRTC PTX", source, name, flags, tool, headers)
    if headers is not None and (stored := cache.fetch(key)) is not None:
        return stored.decode()
    with stage("nvrtc"):
        ptx = _compile(source, name, flags)
    # A header that was edited meanwhile would leave this PTX under the wrong key.
    if headers is not None and headers == included_files(source, name, flags, system):
        cache.store(key, ptx.encode())
    return ptx


def _compile(source: str, name: str, flags: list[str]) -> str:
    nvrtc, version = _nvrtc()
    result, program = nvrtc.nvrtcCreateProgram(
        source.encode("utf-8", "replace"), os.fsencode(name), 0, [], []
    )
    if result:
        raise DeviceError(
            f"NVRTC does not start ({result.name})", toolkit.reinstall_command("nvrtc", version[0])
        )
    try:
        (result,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
        if not result:
            if ptx := _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX):
                return ptx
            raise bad_option("NVRTC makes no PTX with these options", "leave out -dlto and its like")
        log = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).strip()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if result.name == "NVRTC_ERROR_INVALID_OPTION":
        raise bad_option(f"NVRTC refuses an option: {log}", "give options that NVRTC's manual lists")
    if result.name != "NVRTC_ERROR_COMPILATION":
        raise DeviceError(
            f"NVRTC failed ({result.name}): {log}", toolkit.reinstall_command("nvrtc", version[0])
        )
    fix = "correct the source as the log says"
    if "open source file" in log:
        fix = 'name the header\'s folder, as in options=["-Ifolder"]'
        fix += f"; for CUDA's own, {how_to_get_headers()}"
    place = re.search(rf"^{re.escape(name)}\((\d+)\): (?:catastrophic )?error", log, re.MULTILINE)
    span = Span(Source(name, source), int(place[1]), 1) if place else None
    raise ParseError(f"NVRTC cannot compile this CUDA C++:\n{log}", fix, span)


def _output(program: Any, size_of: Any, read: Any) -> str:
    _, size = size_of(program)
    if not size:
        return ""
    data: bytes = b" " * (size + 1)  # The bindings write into a bytes object, which must not be a shared one.
    read(program, data)
    return data[:size].rstrip(b"\0").decode("utf-8", "replace")
