"""How a multiprocessor shares out its registers, by the rules of NVIDIA's cuda_occupancy.h."""

from vyre_py.ir.intrinsics import WARP
from vyre_py.ir.numbers import ceil_div, round_up

MOST_REGISTERS = 255
"""Of one thread."""

_UNIT = 8
"""A thread's share of the 256 registers that a warp is given at a time."""
_PARTITIONS = 4
"""Each has a quarter of the registers, and a warp lives in one."""
_PER_PARTITION = 65536 // _PARTITIONS


def registers_that_fit(threads: int, workgroups: int) -> int:
    """The most registers a thread with which so many workgroups are resident. It may be above 255."""
    warps = ceil_div(workgroups * ceil_div(threads, WARP), _PARTITIONS)
    return _PER_PARTITION // (warps * WARP) // _UNIT * _UNIT


def warps_that_fit(registers: int) -> int:
    return _PER_PARTITION // (round_up(registers, _UNIT) * WARP) * _PARTITIONS
