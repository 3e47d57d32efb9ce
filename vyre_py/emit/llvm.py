"""Runs LLVM on the text of a module: some passes, and a code generator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from vyre_py.errors import CompilerBug
from vyre_py.forks import Lock
from vyre_py.stages import stage

_MOST_TEXT_FOR_THIS_THREAD = 100_000
"""LLVM is done with less in a moment, and starting a thread would only add to that."""
_DISABLED_PASSES = "slsr,nary-reassociate"
"""They take quadratic time or worse. They stay off for the whole process, but only GPU targets run them."""

_Result = TypeVar("_Result")
_lock = Lock()


class Machine(NamedTuple):
    """What to generate code for, and how hard to try, from 0 to 3."""

    triple: str
    cpu: str
    features: str
    level: int
    sinks: bool = True
    """Whether instructions move down to their uses, past one branch at a time, which takes quadratic time."""


def generate(text: str, passes: Sequence[str], machine: Machine, as_object: bool = False) -> Any:
    """Assembly text, or the bytes of an object file."""
    work = partial(_generate, text, passes, machine, as_object)
    return work() if len(text) <= _MOST_TEXT_FOR_THIS_THREAD else _interruptibly(work)


def _interruptibly(work: Callable[[], _Result]) -> _Result:
    """Python handles Ctrl-C only between calls of LLVM. After one, the thread runs on unheeded."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="vyre-llvm", daemon=True).start()
    return outcome.result()


@cache
def _start() -> Any:
    """Sets LLVM up, and gives a context that has run passes before any was turned off.

    Only in such a context does a run not leak the 52 KB of names that it takes to look those up.
    """
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    context = llvm.create_context()
    with llvm.parse_assembly("", context) as module:
        _run_passes(module, (), _target_machine(Machine("nvptx64-nvidia-cuda", "", "", 0)))
    llvm.set_option("vyre", f"--opt-disable={_DISABLED_PASSES}")
    # So that a module gives the same code whether or not it has moved from that context.
    llvm.set_option("vyre", "--preserve-bc-uselistorder")
    return context


@cache
def _target_machine(machine: Machine) -> Any:
    import llvmlite.binding as llvm

    options = {"cpu": machine.cpu, "features": machine.features, "opt": machine.level}
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        **options, reloc="pic", codemodel="default"
    )


def _generate(text: str, passes: Sequence[str], machine: Machine, as_object: bool) -> Any:
    with _lock, ExitStack() as owned:
        import llvmlite.binding as llvm

        lasting, generator = _start(), _target_machine(machine)
        if not machine.sinks:
            owned.callback(_set_sinking, True)
            _set_sinking(False)
        own = owned.enter_context(llvm.create_context())
        # A context keeps every constant and line number that it has seen, so large modules stay out.
        context = (
            lasting if passes and len(text) <= _MOST_TEXT_FOR_THIS_THREAD and "!dbg" not in text else own
        )
        with stage("llvm passes"):
            try:
                module = owned.enter_context(llvm.parse_assembly(text, context))
                module.verify()
            except RuntimeError as error:
                raise CompilerBug(f"LLVM refused the emitted IR: {str(error)[:2000]}") from None
            if passes:
                _run_passes(module, passes, generator)
            if context is lasting:  # There the code generator would run the passes that are off.
                module = owned.enter_context(llvm.parse_bitcode(module.as_bitcode(), own))
        with stage("llvm codegen") as sizes:
            code = generator.emit_object(module) if as_object else generator.emit_assembly(module)
            sizes["bytes of machine code" if as_object else "bytes of PTX"] = len(code)
        return code


def _set_sinking(is_on: bool) -> None:
    import llvmlite.binding as llvm

    llvm.set_option("vyre", f"--instcombine-code-sinking={is_on}")
    llvm.set_option("vyre", f"--disable-machine-sink={not is_on}")


def _run_passes(module: Any, passes: Sequence[str], generator: Any) -> None:
    import llvmlite.binding as llvm

    manager = llvm.create_new_module_pass_manager()
    try:
        for name in passes:
            getattr(manager, f"add_{name}_pass")()
        # A builder leaks 1.5 KB inside llvmlite. It cannot be kept, since a run leaves dead pointers in it.
        with llvm.PipelineTuningOptions() as tuning, llvm.create_pass_builder(generator, tuning) as builder:
            manager.run(module, builder)
    finally:
        # Its close() frees nothing: another base class hides this method.
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
