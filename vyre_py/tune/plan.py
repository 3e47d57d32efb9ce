"""The plan that users hold: its figures, and how it is loaded, saved and read."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import attrs

from vyre_py.tune import storage
from vyre_py.tune.chunks import PlanContents

if TYPE_CHECKING:
    from vyre_py.tune.launch import ChunkedKernel

DEFAULT_SCRATCH_BYTES = 256 << 20


@attrs.frozen(repr=False)
class Plan(PlanContents):
    """The chunks of a kernel, each of at most `chunk` operations, built for the target `sm`."""

    @property
    def scratch_slots(self) -> int:
        return sum(self.scratch.values())

    @property
    def registers(self) -> int | None:
        """The most that any chunk uses; None if no assembler has said."""
        return max((chunk.resources.registers for chunk in self.chunks if chunk.resources), default=None)

    @property
    def stack_bytes(self) -> int | None:
        """The most that any chunk uses, spills included; None if no assembler has said."""
        return max((chunk.resources.stack_bytes for chunk in self.chunks if chunk.resources), default=None)

    def summary(self) -> dict[str, int | None]:
        return {
            "chunk": self.chunk,
            "chunks": len(self.chunks),
            "stack_bytes": self.stack_bytes,
            "registers": self.registers,
            "scratch_slots": self.scratch_slots,
        }

    def load(self, device: str = "auto", *, scratch_bytes: int = DEFAULT_SCRATCH_BYTES) -> ChunkedKernel:
        """The plan on a device, to be called like the kernel that it came from.

        A launch takes at most `scratch_bytes` of scratch memory, or what one workgroup needs if that is more.
        """
        from vyre_py.tune.launch import load_plan

        return load_plan(self, device, scratch_bytes)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes each chunk's source, PTX and cubin, and a manifest, for `read_plan`."""
        storage.write_plan(self, folder)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value}" for name, value in self.summary().items())
        return f"<Plan of {self.signature.name} for {self.sm}: {figures}>"


def read_plan(folder: str | os.PathLike[str]) -> Plan:
    """The plan that `vyre-ptx tune` or `Plan.save` wrote to a folder."""
    return plan_of(storage.read_folder(folder))


def plan_of(contents: PlanContents) -> Plan:
    return Plan(**attrs.asdict(contents, recurse=False))
