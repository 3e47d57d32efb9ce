"""Where a library's kernels run."""

from __future__ import annotations

from typing import Any

from vyre_py.runtime import device_of, find_device


def place(device: str, values: tuple[Any, ...]) -> str:
    """The device's full name. "auto" is where the first array that has a device lives."""
    name = device_of(values) if device == "auto" else str(device)
    return name if name[-1:].isdigit() and name.startswith("cuda:") else find_device(name).name
