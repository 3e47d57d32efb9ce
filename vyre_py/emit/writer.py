"""Writes a function of the middle IR as LLVM text, once a target has lowered it."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from vyre_py.emit.module import ModuleWriter
from vyre_py.ir.numbers import to_bits
from vyre_py.ir.types import BOOL, F32, F64, SCALARS, ValueType
from vyre_py.mir.fold import never_wraps
from vyre_py.mir.nodes import Function, Instruction, Value

# The narrow floats travel as bits, so that LLVM has no conversions of its own to round twice in.
LLVM_TYPES = {type: f"i{type.bits}" for type in SCALARS} | {BOOL: "i1", F32: "float", F64: "double"}

# Each is for unsigned integers and `bool`, for signed integers, and for floats.
INSTRUCTIONS = {
    **{name: (name, name, f"f{name}") for name in ("add", "sub", "mul")},
    **{name: (name, name, "") for name in ("and", "or", "xor", "shl")},
    "div": ("udiv", "sdiv", "fdiv"),
    "rem": ("urem", "srem", ""),
    "shr": ("lshr", "ashr", ""),
    "eq": ("icmp eq", "icmp eq", "fcmp oeq"),
    "ne": ("icmp ne", "icmp ne", "fcmp une"),
    **{name: (f"icmp u{name}", f"icmp s{name}", f"fcmp o{name}") for name in ("lt", "le", "gt", "ge")},
}
INTRINSICS = {
    **{name: (f"u{name}", f"s{name}", "") for name in ("min", "max")},
    **{f"{name}_sat": (f"u{name}.sat", f"s{name}.sat", "") for name in ("add", "sub")},
    **{name: ("", "", name) for name in ("fma", "sqrt", "floor", "ceil", "trunc")},
    "round": ("", "", "roundeven"),
    "abs": ("", "abs", "fabs"),
    "popcount": ("ctpop", "ctpop", ""),
    "clz": ("ctlz", "ctlz", ""),
    "ctz": ("cttz", "cttz", ""),
    "reverse_bits": ("bitreverse", "bitreverse", ""),
    "rotl": ("fshl", "fshl", ""),
    "rotr": ("fshr", "fshr", ""),
}
_COLUMNS = {"bool": 0, "unsigned": 0, "signed": 1, "float": 2}
_TAKE_A_POISON_FLAG = ("abs", "ctlz", "cttz")

_Edge = tuple[str, list[str]]
"""The block that a jump comes from, and the values that it brings."""


def spell(value: Value) -> str:
    assert value.constant is not None
    if value.type is F32 or value.type is F64:
        return f"0x{struct.pack('>d', value.constant).hex()}"
    return str(to_bits(value.type, value.constant) if value.type.is_float else value.constant)


class FunctionWriter:
    """An instruction `x` is written by the method `write_x`. A target's own are written by their data."""

    def __init__(self, module: ModuleWriter) -> None:
        self.module = module
        self.lines: list[str] = []
        self.prologue: list[str] = []
        """Lines that go first, such as those of stack slots."""
        self.names: dict[Value, str] = {}
        self.types: dict[Value, str] = {}
        """The LLVM types that are not those of `LLVM_TYPES`."""
        self.location = ""
        """What follows each instruction: its source position, or nothing."""
        self.branches = 0
        self.label = "entry"
        self._count = 0
        self._edges: dict[Instruction, tuple[str, list[_Edge]]] = {}
        self._loop: Instruction | None = None

    def text(self, header: str) -> str:
        return "\n".join(["", f"{header} {{", "entry:", *self.prologue, *self.lines, "}"])

    def routine(self, name: str, function: Function, attribute: str) -> str:
        """The definition of a function that a kernel calls."""
        self.names.update({parameter: self.new_name() for parameter in function.parameters})
        self.write_body(function.body)
        return self.returning(function.results, f"{name}({self.typed(*function.parameters)}) {attribute}")

    def returning(self, results: Sequence[Value], heading: str) -> str:
        """Ends such a function, and gives its text."""
        type = self._returned(results)
        value = self.typed(*results) if len(results) < 2 else f"{type} poison"
        for position, result in enumerate(results if len(results) > 1 else ()):
            value = f"{type} " + self.assign(f"insertvalue {value}, {self.typed(result)}, {position}")
        self.do(f"ret {value or type}")
        return self.text(f"define internal {type} {heading} nounwind")

    def _returned(self, results: Sequence[Value]) -> str:
        types = [self.type(result) for result in results]
        return f"{{{', '.join(types)}}}" if len(types) > 1 else types[0] if types else "void"

    def new_name(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}{self.location}")

    def assign(self, instruction: str) -> str:
        self._count += 1
        self.lines.append(f"  %v{self._count} = {instruction}{self.location}")
        return f"%v{self._count}"

    def define(self, instruction: Instruction, text: str) -> None:
        self.names[instruction.results[0]] = self.assign(text)

    def define_all(self, results: Sequence[Value], call: str) -> None:
        """`call` has {} for the type that it returns."""
        returned = self._returned(results)
        call = call.replace("{}", returned, 1)
        if not results:
            self.do(call)
        elif len(results) == 1:
            self.names[results[0]] = self.assign(call)
        else:
            whole = self.assign(call)
            for position, result in enumerate(results):
                self.names[result] = self.assign(f"extractvalue {returned} {whole}, {position}")

    def name(self, value: Value) -> str:
        return self.names[value] if value.number else spell(value)

    def type(self, value: Value) -> str:
        return self.types.get(value) or LLVM_TYPES[value.type]

    def typed(self, *values: Value) -> str:
        if len(values) == 1:
            return f"{self.type(values[0])} {self.name(values[0])}"
        return ", ".join([f"{self.type(value)} {self.name(value)}" for value in values])

    def shaped(self, scalar: str, like: Value) -> str:
        """The LLVM type of as many `scalar`s as `like` has elements."""
        return scalar

    def write_body(self, body: Sequence[Instruction] | None) -> None:
        for instruction in body or ():
            self.write(instruction)

    def write(self, instruction: Instruction) -> None:
        if instruction.op in INSTRUCTIONS:
            self._write_binary(instruction)
        elif instruction.op in INTRINSICS:
            self._write_intrinsic(instruction)
        elif instruction.op.startswith("target_"):
            instruction.data.write(self, instruction)
        else:
            getattr(self, f"write_{instruction.op}")(instruction)

    def enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def _edge_to(self, target: Instruction, values: Sequence[Value]) -> str:
        label, edges = self._edges[target]
        names = [self.name(value) for value in values]
        edges.append((self.label, names))
        return f"label %{label}"

    def _phis(self, target: Instruction, values: Sequence[Value]) -> list[str]:
        _, edges = self._edges.pop(target)
        return [
            f"  {self.names[value]} = phi {self.type(value)} "
            + ", ".join([f"[{names[position]}, %{source}]" for source, names in edges])
            for position, value in enumerate(values)
        ]

    def write_block(self, block: Instruction) -> None:
        self._edges[block] = (after := self.new_name("b")), []
        self.write_body(block.body)
        self.enter(after)
        self.names.update({result: self.new_name() for result in block.results})
        self.lines += self._phis(block, block.results)

    def write_exit(self, exit: Instruction) -> None:
        self.do(f"br {self._edge_to(exit.data, exit.args)}")

    def _branch(self, condition: Value, taken: str, otherwise: str) -> str:
        if negation := condition.made_by("not"):
            return self._branch(negation.args[0], otherwise, taken)
        return f"br i1 {self.name(condition)}, {taken}, {otherwise}"

    def write_if(self, branch: Instruction) -> None:
        body, after = branch.body, self.new_name("b")
        if not body:
            return
        self.branches += 1
        is_jump = body[0].op == "exit"
        taken = self._edge_to(body[0].data, body[0].args) if is_jump else f"label %{after}.then"
        self.do(self._branch(branch.args[0], taken, f"label %{after}"))
        if not is_jump:
            self.enter(f"{after}.then")
            self.write_body(body)
            if body[-1].op not in ("exit", "loop"):
                self.do(f"br label %{after}")
        self.enter(after)

    def write_loop(self, loop: Instruction) -> None:
        self._edges[loop] = (head := self.new_name("b")), []
        self.do(f"br {self._edge_to(loop, loop.args)}")
        self.enter(head)
        self.names.update({parameter: self.new_name() for parameter in loop.parameters})
        position, outer, self._loop = len(self.lines), self._loop, loop
        self.lines.append("")
        self.begin_iteration(loop)
        self.write_iteration(loop.body or [])
        self.lines[position], self._loop = "\n".join(self._phis(loop, loop.parameters)), outer

    def begin_iteration(self, loop: Instruction) -> None:
        """Lets a subclass act once the parameters have their values."""

    def write_iteration(self, body: Sequence[Instruction]) -> None:
        self.write_body(body)

    def write_next(self, next: Instruction, test: Instruction | None = None) -> None:
        """`test` is an `if` just before it, whose body is an `exit`."""
        assert self._loop
        hint = f", !llvm.loop {self.module.rolled_loop()}" if next.data else ""
        again = self._edge_to(self._loop, next.args)
        if test and test.body:
            self.branches += 1
            self.do(
                self._branch(test.args[0], self._edge_to(test.body[0].data, test.body[0].args), again) + hint
            )
        else:
            self.do(f"br {again}{hint}")

    def wrap_flag(self, instruction: Instruction) -> str:
        return "" if not never_wraps(instruction) else " nsw" if instruction.result.type.is_signed else " nuw"

    def _write_binary(self, instruction: Instruction) -> None:
        a, b = instruction.args
        opcode = INSTRUCTIONS[instruction.op][_COLUMNS[a.type.kind]] + self.wrap_flag(instruction)
        self.define(instruction, f"{opcode} {self.type(a)} {self.name(a)}, {self.name(b)}")

    def _write_intrinsic(self, instruction: Instruction) -> None:
        args = instruction.args
        name = INTRINSICS[instruction.op][_COLUMNS[args[0].type.kind]]
        given = self.typed(*args[: name.startswith("fsh")], *args) + ", i1 false" * (
            name in _TAKE_A_POISON_FLAG
        )
        self.define(instruction, f"call {self.type(args[0])} @llvm.{name}({given})")

    def write_neg(self, instruction: Instruction) -> None:
        self.define(instruction, f"fneg {self.typed(*instruction.args)}")

    def write_not(self, instruction: Instruction) -> None:
        (truth,) = instruction.args
        self.define(instruction, f"icmp eq {self.typed(truth)}, zeroinitializer")

    def write_select(self, instruction: Instruction) -> None:
        self.define(instruction, f"select {self.typed(*instruction.args)}")

    def write_assume(self, instruction: Instruction) -> None:
        self.names[instruction.result] = self.name(instruction.args[0])

    def write_mul_hi(self, instruction: Instruction) -> None:
        result, bits = instruction.result, instruction.result.type.bits
        wide, extend = self.shaped(f"i{2 * bits}", result), "sext" if result.type.is_signed else "zext"
        x, y = (self.assign(f"{extend} {self.typed(arg)} to {wide}") for arg in instruction.args)
        count = f"splat (i{2 * bits} {bits})" if wide.startswith("<") else bits
        high = self.assign(f"lshr {wide} {self.assign(f'mul {wide} {x}, {y}')}, {count}")
        self.define(instruction, f"trunc {wide} {high} to {self.type(result)}")

    def _cast(self, how: str, instruction: Instruction) -> None:
        (value,), type = instruction.args, self.type(instruction.result)
        if self.type(value) == type:
            self.write_assume(instruction)
        else:
            self.define(instruction, f"{how} {self.typed(value)} to {type}")

    def write_bitcast(self, instruction: Instruction) -> None:
        self._cast("bitcast", instruction)

    def write_convert(self, instruction: Instruction) -> None:
        source, type = instruction.args[0].type.element, instruction.result.type.element
        if source.is_float and type.is_integer:
            name = "fptosi" if type.is_signed else "fptoui"
            self.define_all(
                instruction.results, f"call {{}} @llvm.{name}.sat({self.typed(*instruction.args)})"
            )
        else:
            self._cast(_cast_between(source, type), instruction)


def _cast_between(source: ValueType, type: ValueType) -> str:
    if source.is_float:
        return "fpext" if type.bits > source.bits else "fptrunc"
    if type.is_float:
        return "sitofp" if source.is_signed else "uitofp"
    if source is not BOOL and type.bits < source.bits:
        return "trunc"
    return "sext" if source.is_signed else "zext"
