"""Runs a function of the math library, with a thread of its own for each lane."""

from __future__ import annotations

from typing import Any

import numpy as np

from vyre_py.reference.arithmetic.conversions import convert
from vyre_py.reference.kernel.code import Code
from vyre_py.reference.kernel.threads import Geometry, Threads
from vyre_py.reference.scheduling.batch import Batch
from vyre_py.reference.scheduling.scheduler import Scheduler
from vyre_py.reference.values import Array, spread


def apply_library(code: Code, dtype: np.dtype[Any], caller: Batch, *operands: Array) -> Array:
    """`dtype` is the type that the function takes and gives."""
    width = max(operand.shape[-1] for operand in operands)
    arguments = [convert(dtype, spread(operand, width)).ravel() for operand in operands]
    count = len(arguments[0])
    threads = Threads(Geometry((1, 1, 1), (count, 1, 1), 1), np.zeros(1, np.int64))
    batch = Batch(code, threads, {})
    (result,) = Scheduler(code, batch, arguments).run()
    caller.work += batch.work
    return convert(operands[0].dtype, spread(result, count)).reshape(*operands[0].shape[:-1], width)
