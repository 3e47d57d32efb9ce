"""Remembers what a translation read from Python, to tell cheaply when it is out of date."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from vyre_py.pyfront.builtins import Type

_COMPARED = frozenset({int, str, range, Type})


class Captures:
    def __init__(self) -> None:
        self._read: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._contents: dict[int, tuple[Any, object]] = {}

    def read(self, key: Hashable, reader: Callable[[], Any]) -> Any:
        if key not in self._read:
            self._read[key] = reader, reader()
        return self._read[key][1]

    def watch(self, table: Any) -> None:
        """A list or array can change while its name does not."""
        if isinstance(table, (list, np.ndarray)):
            self._contents[id(table)] = table, _content(table)
        if isinstance(table, (list, tuple)):
            for row in table:
                self.watch(row)

    def are_current(self) -> bool:
        for reader, value in self._read.values():
            now = reader()
            if now is not value and fingerprint(now) != fingerprint(value):
                return False
        return not self._contents or all(_content(table) == then for table, then in self._contents.values())


def fingerprint(value: object) -> Hashable:
    """Equal for what a kernel cannot tell apart. Python itself takes 0.0 and -0.0 for equal."""
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if type(value) is float:
        return float, value.hex()
    if type(value) is complex:
        return complex, repr(value)
    if isinstance(value, tuple) and not hasattr(value, "__dict__"):
        return type(value), *map(fingerprint, value)
    return type(value), value if type(value) in _COMPARED else id(value)


def _content(table: Any) -> object:
    if isinstance(table, np.ndarray):
        return table.dtype, table.shape, table.tobytes()
    # The copy keeps the items alive, so that their identities stay theirs.
    return list(map(id, table)), table.copy()
