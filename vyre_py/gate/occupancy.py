"""How many workgroups one multiprocessor holds, by the allocation rules of NVIDIA's cuda_occupancy.h."""

from __future__ import annotations

from typing import NamedTuple

from vyre_py.gate.targets import Target
from vyre_py.ir.intrinsics import WARP
from vyre_py.ir.numbers import ceil_div, round_up
from vyre_py.ir.registers import warps_that_fit


class Occupancy(NamedTuple):
    workgroups: int
    warps: int
    most_warps: int
    limits: dict[str, int]
    """The workgroups that each resource would allow. One that is unused or unknown is left out."""

    @property
    def fraction(self) -> float:
        return self.warps / self.most_warps

    @property
    def limited_by(self) -> list[str]:
        return [name for name, workgroups in self.limits.items() if workgroups == self.workgroups]


def occupancy(target: Target, threads: int, registers: int | None, shared_bytes: int) -> Occupancy:
    warps, most_warps = ceil_div(threads, WARP), target.threads_per_sm // WARP
    limits = {"threads": most_warps // warps, "workgroups": target.workgroups_per_sm}
    if registers:
        limits["registers"] = warps_that_fit(registers) // warps
    if shared_bytes:
        unit = _shared_unit(target)
        allocated = round_up(shared_bytes + target.reserved_shared_bytes, unit)
        limits["shared"] = target.shared_bytes_per_sm // allocated
    workgroups = min(limits.values())
    return Occupancy(workgroups, workgroups * warps, most_warps, limits)


def shared_bytes_that_fit(target: Target, workgroups: int) -> int:
    unit = _shared_unit(target)
    return target.shared_bytes_per_sm // workgroups // unit * unit - target.reserved_shared_bytes


def _shared_unit(target: Target) -> int:
    return 128 if target.sm >= 80 else 256
