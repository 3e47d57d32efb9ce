"""The passes that every target runs, in their order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.mir.nodes import Function
from vyre_py.mir.passes.bounds import check_bounds
from vyre_py.mir.passes.inline import inline_calls
from vyre_py.mir.passes.loops import unroll_loops
from vyre_py.mir.passes.vectors import split_vectors
from vyre_py.mir.printer import print_function
from vyre_py.mir.verifier import verify
from vyre_py.stages import TRACE, logger

Pass = Callable[[Function], Function]


def run_passes(function: Function, passes: Mapping[str, Pass]) -> Function:
    """At the logger's `TRACE` level, what each pass makes is logged and verified."""
    for name, run in passes.items():
        function = run(function)
        if logger.isEnabledFor(TRACE):
            logger.log(TRACE, "after the pass `%s`:\n%s", name, print_function(function))
            verify(function)
    return function


def common_passes(kernel: CheckedKernel, is_gpu: bool, keep_chains: bool) -> dict[str, Pass]:
    """Each also folds constants and narrows ranges, since the builder does."""
    return {
        "vectors": split_vectors,
        "inline": partial(inline_calls, keep_chains=keep_chains),
        "loops": unroll_loops,
        "bounds": partial(check_bounds, kernel=kernel, is_gpu=is_gpu),
    }
