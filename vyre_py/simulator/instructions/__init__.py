"""The instruction families. Importing a module registers its families in `opcodes`."""

from vyre_py.simulator.instructions import (  # noqa: F401
    async_copy,
    atomics,
    barriers,
    bits,
    compare,
    convert,
    floats,
    integers,
    matrix,
    mbarrier,
    movement,
    tensor_copy,
    warp,
    warpgroup,
)
