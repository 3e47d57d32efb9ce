"""What the comments of a file test say."""

from __future__ import annotations

import json

import attrs

from vyre_py.ir.config import DispatchConfig


@attrs.frozen
class Options:
    """What a program is compiled for. With no `sm`, the device decides."""

    config: DispatchConfig = attrs.field(factory=DispatchConfig)
    sm: str | None = None
    subgroup_size: int = 32

    def __str__(self) -> str:
        budget, bounds = self.config.ulp_budget, self.config.bounds
        named = {"sm": self.sm, "subgroup": self.subgroup_size, "ulp_budget": budget, "bounds": bounds}
        words = [f"{key}={value}" for key, value in named.items() if value not in (None, "zero")]
        for name, value in self.config.constants.items():
            spelt = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
            words.append(f"-D {name}={spelt}")
        return " ".join(words)


@attrs.frozen
class Fault:
    """An expected fault. What is None is not compared."""

    kind: str
    on: str | None = None
    thread: tuple[int, ...] | None = None
    text: str | None = None


@attrs.frozen
class Array:
    """How the values of an N-d array lie in memory. With no `strides`, in C order."""

    shape: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...] = ()
    """Alternatives."""
    offset: int = 0


@attrs.define
class Launch:
    """One run of a kernel under each of `options`. Values are kept as words, as their types may vary."""

    kernel: str
    options: list[Options] = attrs.field(factory=lambda: [Options()])
    grid: tuple[int, ...] | None = None
    given: dict[str, list[str]] = attrs.field(factory=dict)
    expected: dict[str, list[str]] = attrs.field(factory=dict)
    prints: list[str] = attrs.field(factory=list)
    fault: Fault | None = None
    only: tuple[str, ...] = ()
    arrays: dict[str, Array] = attrs.field(factory=dict)
    line: int = attrs.field(default=0, eq=False)
