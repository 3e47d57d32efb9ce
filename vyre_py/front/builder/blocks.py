"""What `with` enters: branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Generic, NoReturn, TypeVar

from vyre_py.errors import Span
from vyre_py.front.builder.caller import misuse
from vyre_py.front.builder.trace import Block, Branch, Step, Test, Trace
from vyre_py.front.builder.values import Value, operand
from vyre_py.ir.limits import MAX_BLOCK_DEPTH

_Given = TypeVar("_Given")


class With(Generic[_Given]):
    """Runs a generator to its `yield` on entry and on from there at exit. It must be entered."""

    def __init__(self, trace: Trace, steps: Generator[_Given, None, None]) -> None:
        trace.expect_entered()
        self._trace = trace
        self._steps = steps
        self._span = trace.unentered = trace.here()
        self._was_entered = False

    def __enter__(self) -> _Given:
        if self._was_entered or self._trace.unentered is not self._span:
            raise misuse("a block is entered once, where it is made", "write `with b.if_(...):` in one piece")
        self._was_entered, self._trace.unentered = True, None
        return next(self._steps)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self._steps.close()
        else:
            next(self._steps, None)

    def __bool__(self) -> NoReturn:
        self._trace.unentered = None
        raise misuse(
            "a block is entered by `with`", 'write `with b.for_("i", 0, n) as i:` or `with b.if_(c):`'
        )

    __iter__ = __bool__


@contextmanager
def opened(trace: Trace, *, nests: bool = True) -> Iterator[Block]:
    """A new block. If Python leaves it by an exception, what it holds is forgotten."""
    logged, block = len(trace.log), trace.open()
    trace.nesting += nests
    try:
        yield block
        trace.expect_entered()
    except BaseException:
        del trace.log[logged:]
        trace.unentered = None
        raise
    finally:
        trace.nesting -= nests
        trace.close(block)


def expect_body(trace: Trace, what: str) -> None:
    if trace.block is trace.top:
        raise misuse(f"{what} is outside any kernel or function", "move it into `with b.kernel(...):`")


def expect_room(trace: Trace, what: str) -> None:
    expect_body(trace, what)
    if trace.nesting > MAX_BLOCK_DEPTH:
        fix = "move the inner part into a function, or use b.elif_"
        raise misuse(f"blocks are nested more than {MAX_BLOCK_DEPTH} deep", fix)


def first_arm(
    trace: Trace, condition: Step, span: Span, is_const: bool = False
) -> Generator[None, None, None]:
    trace.use((condition,))
    with opened(trace) as body:
        yield
    trace.block.entries.append(Branch([Test(Block(), condition, body, span)], None, is_const))


def next_arm(trace: Trace, condition: Step, span: Span) -> Generator[None, None, None]:
    branch, steps = _open_branch(trace, "b.elif_")
    if not condition.has_effects:
        _expect_no_effects(steps)
    # Python made the condition after the arms above; it is to run only when none of them does.
    stretch = trace.stretch
    del trace.block.entries[len(trace.block.entries) - len(steps) :]
    with opened(trace, nests=False) as prelude:
        trace.stretch = stretch
        for step in steps:
            step.scope = prelude
            prelude.entries.append(step)
        trace.use((condition,))
        with opened(trace) as body:
            yield
    branch.tests.append(Test(prelude, condition, body, span))


def last_arm(trace: Trace) -> Generator[None, None, None]:
    branch, steps = _open_branch(trace, "b.else_")
    if steps:
        fix = "compute it before the b.if_, or inside the b.else_"
        raise misuse(f"the value made at {steps[0].span} comes between a b.if_ and its b.else_", fix)
    with opened(trace) as body:
        yield
    branch.otherwise = body


def _open_branch(trace: Trace, what: str) -> tuple[Branch, list[Step]]:
    """The branch that has just ended, and the steps made since."""
    steps: list[Step] = []
    for entry in reversed(trace.block.entries):
        if isinstance(entry, Branch) and entry.otherwise is None:
            return entry, steps[::-1]
        if not isinstance(entry, Step):
            break
        steps.append(entry)
    raise misuse(f"{what} has no b.if_", "put it directly after a b.if_ or b.elif_ block, at the same level")


def _expect_no_effects(steps: list[Step]) -> None:
    if effect := next((step for step in steps if step.nature == "effect"), None):
        message = f"`{effect.word}` comes between a b.if_ and its b.elif_"
        raise misuse(message, "move it before the b.if_, or into an arm", effect.span)


def while_loop(
    trace: Trace, test: Callable[[], object], frame: FrameType, span: Span
) -> Generator[None, None, None]:
    trace.use(())
    with loop_guard(trace, frame, span), opened(trace, nests=False) as prelude:
        condition = operand(trace, test())
        trace.use((condition,))
        with opened(trace) as body:
            yield
    trace.block.entries.append(Test(prelude, condition, body, span))


@contextmanager
def loop_guard(trace: Trace, frame: FrameType, span: Span) -> Iterator[None]:
    """Refuses `x = x + 1` in a loop: Python runs the body once, so no iteration would see the new `x`."""
    before: dict[str, Any] = {k: v for k, v in frame.f_locals.items() if isinstance(v, Value)}
    trace.clock += 1
    start = trace.clock
    yield
    after = frame.f_locals
    for name, old in before.items():
        if old._step.last_use >= start and after.get(name, old) is not old:
            message = f"this loop reads `{name}` and renames it, which its next iteration would not see"
            fix = f"make `{name}` a b.var and set it with b.assign or +=, or give the new value another name"
            raise misuse(message, fix, span)
