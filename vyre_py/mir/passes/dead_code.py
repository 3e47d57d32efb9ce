"""Removes what nothing uses: instructions, the results of blocks, and what loops carry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from vyre_py.mir.nodes import Function, Instruction, Value, walk
from vyre_py.mir.opcodes import REMOVABLE


def remove_dead_code(function: Function) -> Function:
    """Works in place, on a function that has no `for`."""
    function.body = _swept(function.body, live_values(function), None)
    return function


def live_values(function: Function) -> set[Value]:
    needs: dict[Value, list[Value]] = defaultdict(list)
    pending = list(function.results)
    for instruction in walk(function.body):
        if instruction.op == "exit":
            _flows_into(instruction.data.results, instruction.args, needs)
        elif instruction.op == "loop":
            _flows_into(instruction.parameters, instruction.args, needs)
            if instruction.body and instruction.body[-1].op == "next":
                _flows_into(instruction.parameters, instruction.body[-1].args, needs)
        elif instruction.op not in REMOVABLE and instruction.op != "next":
            pending += instruction.args
    live: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += value.source.args if value.source and value.source.body is None else needs[value]
    return live


def _flows_into(targets: Sequence[Value], args: Sequence[Value], needs: dict[Value, list[Value]]) -> None:
    for target, arg in zip(targets, args, strict=True):
        needs[target].append(arg)


def _for_live(values: Sequence[Value], targets: Sequence[Value], live: set[Value]) -> list[Value]:
    return [value for value, target in zip(values, targets, strict=True) if target in live]


def _swept(body: list[Instruction], live: set[Value], loop: Instruction | None) -> list[Instruction]:
    kept = []
    for instruction in body:
        if instruction.op in REMOVABLE:
            if live.isdisjoint(instruction.results):
                continue
        elif instruction.op == "exit":
            instruction.args = _for_live(instruction.args, instruction.data.results, live)
        elif instruction.op == "next" and loop:
            instruction.args = _for_live(instruction.args, loop.parameters, live)
        elif instruction.body is not None:
            instruction.body = _swept(instruction.body, live, instruction)
            if instruction.op == "loop":
                instruction.args = _for_live(instruction.args, instruction.parameters, live)
            instruction.parameters = [value for value in instruction.parameters if value in live]
            instruction.results = [value for value in instruction.results if value in live]
        kept.append(instruction)
    return kept
