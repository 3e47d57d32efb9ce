"""Cuts a huge kernel into several that do not spill registers."""

from vyre_py.tune.chunks import Chunk
from vyre_py.tune.plan import Plan, read_plan
from vyre_py.tune.tuner import tune_chunks

__all__ = ["Chunk", "Plan", "read_plan", "tune_chunks"]
