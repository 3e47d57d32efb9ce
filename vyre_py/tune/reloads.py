"""Chooses which loaded values a chunk lets go of and loads again, so that they do not fill its registers."""

from __future__ import annotations

from collections import defaultdict

from vyre_py.lower.steps import Step, Value

MOST_HELD_WORDS = 64


class Reloads:
    def __init__(self, redone: set[Step]) -> None:
        self._redone = redone
        self._loads: dict[Value, Value | None] = {}

    def load_of(self, value: Value) -> Value | None:
        """The load that can be made again which this value is, or which it is cheaply computed from."""
        step = value.step
        if step is None or step not in self._redone:
            return None
        if value not in self._loads:
            if step.is_load:
                # A wide load would lose what is known of its alignment, and a constant index its value.
                is_plain = step.template.endswith("[{0}]") and step.args[0].step and not step.guard
                self._loads[value] = value if is_plain else None
            else:
                self._loads[value] = next(filter(None, map(self.load_of, step.inputs)), None)
        return self._loads[value]

    def dropped_after(self, steps: list[Step]) -> dict[Step, list[Value]]:
        """What to let go of after each step, by Belady's rule: first the load whose next use is furthest."""
        used = [dict.fromkeys(filter(None, map(self.load_of, step.inputs))) for step in steps]
        positions: dict[Value, list[int]] = defaultdict(list)
        for position in reversed(range(len(steps))):
            for load in used[position]:
                positions[load].append(position)
        dropped: dict[Step, list[Value]] = defaultdict(list)
        last_user: dict[Value, Step] = {}
        held_words = 0
        for step, loads in zip(steps, used, strict=True):
            for load in loads:
                positions[load].pop()
                if last_user.pop(load, None):
                    held_words -= load.words
                if positions[load]:
                    last_user[load] = step
                    held_words += load.words
            while held_words > MOST_HELD_WORDS:
                furthest = max(last_user, key=lambda load: positions[load][-1])
                dropped[last_user.pop(furthest)].append(furthest)
                held_words -= furthest.words
        return dropped
