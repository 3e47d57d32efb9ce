"""The packed video instructions, in their plain form: without selectors or a write mask."""

from __future__ import annotations

import numpy as np

from vyre_py.simulator.decoding.opcodes import Binder, Compute, Opcode, family, pure
from vyre_py.simulator.scalars import U32, Array

_OPERATIONS: dict[str, Compute] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vavrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
}


@family(*(f"{name}{lanes}" for name in _OPERATIONS for lanes in (2, 4)))
def _packed(op: Opcode) -> Binder:
    operation, bits = _OPERATIONS[op.name[:-1]], 32 // int(op.name[-1])
    result, a_type, b_type = (op.type("u32", "s32") for _ in range(3))
    ending = op.take("sat", "add")
    least = -(2 ** (bits - 1)) if result.signed else 0

    def field(word: Array, start: int) -> Array:
        return (word << (32 - bits - start) >> (32 - bits)).astype(np.int32)

    def compute(a: Array, b: Array, c: Array) -> Array:
        total = c if ending == "add" else np.zeros(1, np.uint32)
        for start in range(0, 32, bits):
            lane = operation(field(a, start), field(b, start))
            if ending == "sat":
                lane = np.clip(lane, least, least + 2**bits - 1)
            word = lane.view(np.uint32)
            total = total + (word if ending == "add" else (word & 2**bits - 1) << start)
        return total

    return pure(compute, U32, a_type, b_type, U32)
