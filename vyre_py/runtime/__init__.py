"""Compiles, loads and launches kernels on a GPU, the simulator or the reference interpreter.

Each name is imported when it is first used, so that a process pays only for what it needs.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vyre_py.forks import delaying_forks

if TYPE_CHECKING:
    from vyre_py.runtime.assembler import assemble
    from vyre_py.runtime.cache import cache_info, clear_cache
    from vyre_py.runtime.compiler import compile_to_ptx
    from vyre_py.runtime.device_array import DeviceArray
    from vyre_py.runtime.devices import find_device
    from vyre_py.runtime.doctor import diagnose
    from vyre_py.runtime.driver import gpu_unavailable_reason
    from vyre_py.runtime.loading import compile, load_cubin, load_cuda, load_ptx
    from vyre_py.runtime.module import Kernel, Module
    from vyre_py.runtime.nvrtc import cuda_to_ptx
    from vyre_py.runtime.timing import GpuTimer

_HOMES = {
    "assembler": ("assemble",),
    "cache": ("cache_info", "clear_cache"),
    "compiler": ("compile_to_ptx",),
    "device_array": ("DeviceArray",),
    "devices": ("find_device",),
    "doctor": ("diagnose",),
    "driver": ("gpu_unavailable_reason",),
    "loading": ("compile", "load_cubin", "load_cuda", "load_ptx"),
    "module": ("Kernel", "Module"),
    "nvrtc": ("cuda_to_ptx",),
    "timing": ("GpuTimer",),
}

__all__ = [
    "DeviceArray",
    "GpuTimer",
    "Kernel",
    "Module",
    "assemble",
    "cache_info",
    "clear_cache",
    "compile",
    "compile_to_ptx",
    "cuda_to_ptx",
    "diagnose",
    "find_device",
    "gpu_unavailable_reason",
    "load_cubin",
    "load_cuda",
    "load_ptx",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            with delaying_forks():
                globals()[name] = value = getattr(import_module(f"{__name__}.{home}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
