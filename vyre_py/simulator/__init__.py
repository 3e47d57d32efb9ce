"""Runs PTX on the CPU, vectorised over threads, with every address and rendezvous checked."""

from vyre_py.simulator.launcher import launch
from vyre_py.simulator.loading.loader import parse_ptx
from vyre_py.simulator.machine.memory import Memory
from vyre_py.simulator.machine.tensor_map import encode_tensor_map

__all__ = ["Memory", "encode_tensor_map", "launch", "parse_ptx"]
