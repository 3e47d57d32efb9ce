"""Chooses which loaded values a chunk lets go of and loads again, so that they do not fill its registers."""

from __future__ import annotations

from collections import defaultdict

from vyre_py.mir.nodes import Value
from vyre_py.tune.dependences import Step, registers

MOST_HELD_REGISTERS = 64


class Reloads:
    def __init__(self, rematerialized: set[Step]) -> None:
        self._rematerialized = rematerialized
        self._loads: dict[Step, Value | None] = {}

    def load_of(self, step: Step) -> Value | None:
        """The load that can be made again which this step is, or which it cheaply computes from."""
        if step not in self._rematerialized:
            return None
        if step not in self._loads:
            if step.op == "load":
                # A wide load would lose what is known of its alignment, and a constant index its value.
                is_plain = not step.operations and len(step.args) == 2 and step.args[0].constant is None
                self._loads[step] = step.results[0] if is_plain and not step.guard else None
            else:
                self._loads[step] = next(filter(None, map(self.load_of, step.inputs.values())), None)
        return self._loads[step]

    def dropped_after(self, steps: list[Step]) -> dict[Step, list[Value]]:
        """What to let go of after each step, by Belady's rule: first the load whose next use is furthest."""
        used = [dict.fromkeys(filter(None, map(self.load_of, step.inputs.values()))) for step in steps]
        positions: dict[Value, list[int]] = defaultdict(list)
        for position in reversed(range(len(steps))):
            for load in used[position]:
                positions[load].append(position)
        dropped: dict[Step, list[Value]] = defaultdict(list)
        last_user: dict[Value, Step] = {}
        held_registers = 0
        for step, loads in zip(steps, used, strict=True):
            for load in loads:
                positions[load].pop()
                if last_user.pop(load, None):
                    held_registers -= registers(load)
                if positions[load]:
                    last_user[load] = step
                    held_registers += registers(load)
            while held_registers > MOST_HELD_REGISTERS:
                furthest = max(last_user, key=lambda load: positions[load][-1])
                dropped[last_user.pop(furthest)].append(furthest)
                held_registers -= registers(furthest)
        return dropped
