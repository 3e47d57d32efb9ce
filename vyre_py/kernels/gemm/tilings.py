"""The kernels to choose from, and which is quickest for a shape. No choice here changes a single bit."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple, Protocol

from vyre_py.kernels.launching import ceil_div, round_up
from vyre_py.runtime import find_device

BYTES = {"f32": 4, "bf16": 2, "f16": 2}
PANEL_BYTES = 128
_BARRIER_BYTES = 1024
_PLAIN_PADDING = 4
_CPU_WORKERS = 8
"""About as many tiles as keep a CPU's cores busy."""


class Target(Protocol):
    """What is used of a device's `target`."""

    @property
    def name(self) -> str: ...
    @property
    def has_tensor_cores(self) -> bool: ...
    @property
    def has_hopper_instructions(self) -> bool: ...
    @property
    def max_shared_bytes(self) -> int: ...


class Machine(NamedTuple):
    target: Target
    multiprocessors: int
    is_cpu: bool = False


@cache
def machine(device: str) -> Machine:
    found = find_device(device)
    is_cpu = found.kind == "cpu"
    return Machine(found.target, _CPU_WORKERS if is_cpu else found.multiprocessors, is_cpu)


class Variant(NamedTuple):
    """All that a product's kernel depends on, besides its tiling."""

    type: str
    bias_type: str
    out_type: str
    a_along_k: bool
    b_along_k: bool
    a_is_aligned: bool
    """Whether every row starts at a multiple of 16 bytes."""
    b_is_aligned: bool
    c_is_aligned: bool
    accumulate: bool
    is_batched: bool = False


class Tiling(NamedTuple):
    """The constants of one kernel; `family` names its `.vyre` file."""

    family: str
    rows: int
    cols: int
    depth: int
    threads: int
    own: tuple[int, int] | None
    """The sums of one thread in the plain tier, and of one subgroup that uses `mma`."""
    stages: int
    resident: int
    rate: float
    """Roughly TFLOP/s on a Hopper GPU. This and `overhead` are fitted so that `cost` ranks as timings do."""
    overhead: int
    """What it costs to start and to store a tile, in steps of k."""
    band: int = 16
    takes_any_alignment: bool = False
    """Fetching element by element takes registers, which the large tiles do not have to spare."""
    ahead: int = 0
    """The steps of k for which b is prefetched while the previous kernel ends."""
    buffers: int = 2
    """In "hopper", the panels of shared memory through which each warp's results leave."""
    held: int = 0
    """And the most panels that wait in registers, to leave during the next tile."""

    @property
    def is_plain(self) -> bool:
        return self.family.endswith("plain")

    @property
    def uses_copy_engine(self) -> bool:
        return self.family.startswith("hopper")

    @property
    def pads_columns(self) -> bool:
        """Whether its tiles of b can be wider than `cols`, to have rows of whole panels."""
        return self.family == "mma" or (self.family == "hopper" and self.cols > PANEL_BYTES)

    def shared_bytes(self) -> int:
        """At most."""
        size = 4 if self.is_plain else 2
        if self.family == "plain":
            across = self.rows + self.cols + 2 * _PLAIN_PADDING
        else:
            across = self.rows + round_up(self.cols, PANEL_BYTES // size if self.pads_columns else 1)
        leaving = self.rows * self.buffers * PANEL_BYTES if self.family == "hopper" else 0
        return self.stages * self.depth * across * size + leaving + _BARRIER_BYTES * self.uses_copy_engine

    def runs_on(self, target: Target) -> bool:
        has_instructions = (self.is_plain or target.has_tensor_cores) and (
            target.has_hopper_instructions or not self.uses_copy_engine
        )
        return has_instructions and self.shared_bytes() <= target.max_shared_bytes

    def suits(self, variant: Variant) -> bool:
        if not self.takes_any_alignment and not (variant.a_is_aligned and variant.b_is_aligned):
            return False
        if self.family == "hopper_slim" and not variant.a_along_k:
            return False
        # The rows of a swizzled tile are whole panels.
        panel = PANEL_BYTES // BYTES[variant.type]
        a_fits = (self.depth if variant.a_along_k else self.rows) % panel == 0
        b_fits = (self.depth if variant.b_along_k else self.cols) % panel == 0
        return self.family == "plain" or (a_fits and (b_fits or self.pads_columns))

    def cost(self, m: int, length: int, n: int, segments: int, multiprocessors: int) -> float:
        """A time, in no particular unit, for the multiprocessor that gets the most tiles."""
        tiles = ceil_div(ceil_div(m, self.rows) * ceil_div(n, self.cols) * segments, multiprocessors)
        unfilled = -tiles % self.resident
        weight = _UNEVEN_LAST_WAVE if tiles > self.resident else _IDLE / self.resident
        steps = round_up(length, self.depth) + self.overhead
        return (tiles + weight * unfilled) * self.rows * self.cols * steps / self.rate

    def cpu_cost(self, m: int, length: int, n: int, segments: int) -> float:
        """The same for a CPU that imitates tensor cores. It pays for every term, the padding's too."""
        tiles = ceil_div(ceil_div(m, self.rows) * ceil_div(n, self.cols) * segments, _CPU_WORKERS)
        terms = self.rows * (self.cols + _CPU_ROW_START) * round_up(length, self.depth)
        return tiles * terms / _CPU_RATES[self.family]


_CPU_RATES = {"hopper": 13.0, "mma": 10.0}
"""Roughly, terms in a nanosecond on two cores with AVX-512."""
_CPU_ROW_START = 16
"""What it costs to unpack a row of a, in columns."""
_IDLE = 0.6
"""How much slower a workgroup is without the neighbours that it was made to have."""
_UNEVEN_LAST_WAVE = 0.3
"""The cost of an empty place in the last wave, whose tiles crowd where there is room first."""

TILINGS = (
    # family, rows, cols, depth, threads, own, stages, resident, rate, overhead
    Tiling("plain", 128, 128, 16, 256, (8, 8), 2, 2, 49.3, 32),
    Tiling("plain", 128, 64, 16, 128, (8, 8), 2, 3, 46.9, 32),
    Tiling("plain", 64, 96, 16, 128, (4, 12), 2, 3, 44.0, 32),
    Tiling("plain", 64, 64, 16, 128, (8, 4), 2, 4, 42.0, 32, takes_any_alignment=True),
    Tiling("plain", 32, 32, 32, 128, (4, 2), 2, 4, 26.0, 32, takes_any_alignment=True),
    Tiling("plain", 16, 32, 128, 256, (2, 2), 2, 1, 12.8, 32, takes_any_alignment=True),
    Tiling("plain", 1, 16, 256, 128, (1, 1), 2, 2, 1.26, 32),
    Tiling("hopper_plain", 128, 128, 32, 256, (8, 8), 3, 2, 57.5, 80),
    Tiling("hopper_plain", 64, 128, 32, 128, (8, 8), 3, 3, 55.5, 110),
    Tiling("hopper_plain", 96, 64, 32, 128, (12, 4), 3, 3, 51.8, 101),
    Tiling("hopper_plain", 64, 64, 32, 128, (4, 8), 3, 4, 48.7, 64),
    Tiling("hopper_plain", 32, 128, 16, 128, (4, 8), 2, 5, 45.3, 54),
    Tiling("hopper_plain", 32, 64, 64, 128, (4, 4), 3, 3, 44.9, 89),
    Tiling("hopper_plain", 16, 32, 128, 128, (2, 2), 4, 2, 26.5, 152),
    Tiling("hopper_plain", 8, 32, 128, 128, (1, 2), 4, 2, 15.5, 4),
    Tiling("mma", 128, 256, 64, 256, (64, 64), 4, 1, 437, 256),
    Tiling("mma", 128, 128, 64, 128, (64, 64), 3, 2, 420, 256),
    Tiling("mma", 64, 64, 64, 128, (32, 32), 4, 2, 261, 256, takes_any_alignment=True),
    Tiling("mma", 16, 64, 256, 256, (16, 16), 4, 1, 95, 256),
    Tiling("mma", 16, 32, 128, 128, (16, 16), 4, 1, 42.8, 256, takes_any_alignment=True),
    Tiling("hopper", 192, 192, 64, 512, None, 4, 1, 816, 225, buffers=1, held=2),
    Tiling("hopper", 128, 256, 64, 384, None, 4, 1, 816, 211, held=5),
    Tiling("hopper", 128, 224, 64, 384, None, 4, 1, 807, 232, held=5),
    Tiling("hopper", 128, 192, 64, 384, None, 4, 1, 819, 229, buffers=4, held=6),
    Tiling("hopper", 128, 160, 64, 384, None, 4, 1, 772, 301, buffers=4, held=5),
    Tiling("hopper", 128, 128, 64, 384, None, 6, 1, 797, 310, held=4),
    Tiling("hopper", 64, 192, 64, 256, None, 6, 1, 599, 309, buffers=4, held=6),
    Tiling("hopper", 64, 160, 64, 256, None, 6, 1, 565, 236, buffers=4, held=5),
    Tiling("hopper", 64, 128, 64, 256, None, 8, 1, 525, 247, buffers=4, held=4),
    Tiling("hopper", 64, 64, 128, 256, None, 6, 1, 450, 179, ahead=512),
    Tiling("hopper", 64, 64, 32, 256, None, 4, 3, 325, 0, band=1, buffers=4),
    Tiling("hopper", 64, 32, 256, 256, None, 4, 1, 302, 590, ahead=1024),
    Tiling("hopper_slim", 32, 64, 256, 256, (32, 16), 4, 1, 301, 587, ahead=512),
    Tiling("hopper_slim", 32, 32, 256, 256, (16, 16), 6, 1, 175, 857, ahead=1024),
    Tiling("hopper_slim", 16, 64, 128, 256, (16, 16), 5, 1, 177, 1063),
    Tiling("hopper_slim", 16, 64, 256, 256, (16, 16), 5, 1, 175, 991, ahead=512),
    Tiling("hopper_slim", 16, 32, 256, 128, (16, 16), 8, 1, 110, 1196, ahead=1024),
    Tiling("hopper_slim", 16, 16, 256, 128, (16, 16), 6, 1, 90, 1699),
)


def candidates(families: Iterable[str], variant: Variant, target: Target) -> list[Tiling]:
    return [t for t in TILINGS if t.family in families and t.suits(variant) and t.runs_on(target)]
