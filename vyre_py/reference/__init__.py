"""The reference interpreter: runs a checked program as written, on NumPy, and names its faults."""

from vyre_py.reference.launch import run

__all__ = ["run"]
