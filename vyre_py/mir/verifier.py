"""Holds a function to the rules of the middle IR."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

from vyre_py.errors import CompilerBug
from vyre_py.ir.ops import LIBRARY_OPS, OPS, role_type
from vyre_py.ir.types import BOOL, U64, ValueType
from vyre_py.mir.nodes import Function, Instruction, Value, callees
from vyre_py.mir.opcodes import OPCODES

_OPERATIONS = {
    name: op for name, op in (OPS | LIBRARY_OPS).items() if op.group not in ("atomic", "workgroup")
}
_WITH_BODIES = ("block", "if", "loop", "for")
_type_of = attrgetter("type")


def verify(function: Function) -> None:
    """Raises a `CompilerBug` unless it is well formed, with all that it calls."""
    verifier = _Verifier(function)
    verifier.body(function.body, function.parameters, None, function.results)
    for callee in callees(function):
        verify(callee)


def _types(values: Sequence[Value]) -> tuple[ValueType, ...]:
    return tuple(map(_type_of, values))


class _Verifier:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._visible: set[Value | Instruction] = set()
        self._defined: set[Value] = set()

    def _require(self, holds: object, problem: str, instruction: Instruction | None = None) -> None:
        if not holds:
            where = f"`{instruction.op}` in " if instruction else ""
            raise CompilerBug(f"{where}the middle IR of `{self._function.name}` {problem}")

    def _define(self, values: Sequence[Value]) -> None:
        self._require(self._defined.isdisjoint(values), "defines a value twice")
        self._defined.update(values)
        self._visible.update(values)

    def _use(self, values: Sequence[Value], user: Instruction | None) -> None:
        for value in values:
            if value.constant is None and value not in self._visible:
                self._require(False, "uses a value out of scope", user)

    def body(
        self,
        body: list[Instruction],
        parameters: Sequence[Value],
        owner: Instruction | None,
        results: Sequence[Value] = (),
    ) -> None:
        self._define(parameters)
        for instruction in body:
            self._require(instruction.op in OPCODES, "is no opcode", instruction)
            self._require(
                instruction.op in self._function.ops, "is not among its function's opcodes", instruction
            )
            self._use(instruction.args, instruction)
            has_body = instruction.op in _WITH_BODIES
            self._require((instruction.body is not None) == has_body, "has the wrong body", instruction)
            self._check_types(instruction, owner)
            if instruction.op in ("exit", "next", "loop"):
                self._require(instruction is body[-1], "is followed by what nothing reaches", instruction)
            if instruction.body is not None:
                self._visible.add(instruction)
                self.body(instruction.body, instruction.parameters, instruction)
                self._visible.remove(instruction)
            self._define(instruction.results)
            for result in instruction.results:
                self._require(result.source is instruction, "is not the source of its results", instruction)
        self._use(results, None)
        if owner and owner.op != "if":
            self._require(body and body[-1].op in ("exit", "next", "loop"), "can run off its end", owner)
        self._visible.difference_update(parameters, *[instruction.results for instruction in body])

    def _check_types(self, instruction: Instruction, owner: Instruction | None) -> None:
        op, args, results = instruction.op, _types(instruction.args), _types(instruction.results)
        if op == "exit":
            self._require(instruction.data in self._visible, "leaves a block that it is not in", instruction)
            fits = args == _types(instruction.data.results)
        elif op == "next":
            fits = bool(
                owner
                and owner.op in ("loop", "for")
                and args == _types(owner.parameters)[owner.op == "for" :]
            )
        elif op == "loop":
            fits = args == _types(instruction.parameters)
        elif op == "for":
            variable = _types(instruction.parameters[:1])
            fits = args == variable * 3 + results and _types(instruction.parameters[1:]) == results
        elif op in ("if", "assert"):
            fits = args[:1] == (BOOL,)
        elif op in ("bitcast", "pack"):
            fits = len(results) == 1 and sum(arg.size for arg in args) == results[0].size
        elif op == "convert":
            fits = len(args) == len(results) == 1 and args[0].lanes == results[0].lanes
        elif op in ("read", "write", "atomic"):
            fits = args[:2] == (U64, BOOL) and (op != "read" or args[2:] == results)
        elif op == "call":
            fits = (args, results) == (
                _types(instruction.data.function.parameters),
                _types(instruction.data.function.results),
            )
        else:
            fits = op not in _OPERATIONS or _fits_its_row(op, args, results)
        self._require(fits, "has the wrong types", instruction)


@lru_cache(maxsize=4096)
def _fits_its_row(name: str, args: tuple[ValueType, ...], results: tuple[ValueType, ...]) -> bool:
    op = _OPERATIONS[name]
    if len(args) != len(op.operands):
        return False
    type = args[op.operands.index("T")]
    return results == tuple(op.result_types(type)) and all(
        arg.element is BOOL
        if role == "C"
        else arg.is_integer
        if role in "NL"
        else arg is role_type(role, type)
        for role, arg in zip(op.operands, args, strict=True)
    )
