"""The passes that every target runs, in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.gate.targets import Target
from vyre_py.ir.limits import deep_recursion
from vyre_py.ir.widening import Fit, Widening, may_widen
from vyre_py.mir.nodes import Function
from vyre_py.mir.passes.axes import drop_known_checks
from vyre_py.mir.passes.bounds import check_bounds
from vyre_py.mir.passes.inline import inline_calls
from vyre_py.mir.passes.loops import unroll_loops
from vyre_py.mir.passes.vectors import split_vectors
from vyre_py.mir.passes.widen import MOST_COST, choose_widening, widen
from vyre_py.mir.printer import print_function
from vyre_py.mir.translate import translate
from vyre_py.mir.verifier import verify
from vyre_py.stages import TRACE, logger

Pass = Callable[[Function], Function]

_is_verifying = ContextVar("is_verifying", default=False)


@contextmanager
def verifying() -> Iterator[None]:
    """In its body, what each pass makes is verified."""
    token = _is_verifying.set(True)
    try:
        yield
    finally:
        _is_verifying.reset(token)


def run_passes(function: Function, passes: Mapping[str, Pass]) -> Function:
    """At the logger's `TRACE` level, what they start from and what each makes is logged and verified."""
    _inspect(function, "before", next(iter(passes)))
    for name, run in passes.items():
        function = run(function)
        _inspect(function, "after", name)
    return function


def _inspect(function: Function, when: str, name: str) -> None:
    if is_tracing := logger.isEnabledFor(TRACE):
        logger.log(TRACE, "%s the pass `%s`:\n%s", when, name, print_function(function))
    if is_tracing or _is_verifying.get():
        verify(function)


def common_passes(kernel: CheckedKernel, is_gpu: bool, keep_chains: bool) -> dict[str, Pass]:
    """Each also folds constants and narrows ranges, since the builder does."""
    return {
        "vectors": split_vectors,
        "inline": partial(inline_calls, keep_chains=keep_chains and not kernel.widening),
        **({"widen": partial(widen, kernel=kernel)} if kernel.widening else {}),
        "axes": partial(drop_known_checks, kernel=kernel),
        "loops": unroll_loops,
        "bounds": partial(check_bounds, kernel=kernel, is_gpu=is_gpu),
    }


def widening_for(kernel: CheckedKernel, target: Target, fit: Fit) -> Widening | None:
    """How a large launch of a kernel is widened, if it is."""
    if not may_widen(kernel.signature) or kernel.operations > 4 * MOST_COST or kernel.shared_bytes:
        return None
    kernel = kernel.widened(Widening(1, 1, fit.is_small))
    with deep_recursion():
        function = inline_calls(split_vectors(translate(kernel, traps=False)), keep_chains=False)
        return choose_widening(function, kernel, target, fit)
