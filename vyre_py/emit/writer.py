"""Writes the text of an LLVM module and of its functions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from vyre_py.emit.values import LLVM_TYPES, Value
from vyre_py.gate.targets import Target
from vyre_py.ir.types import ValueType
from vyre_py.lower.facts import Facts

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
_ATTRIBUTES = (
    "attributes #0 = { nounwind willreturn memory(none) }",
    "attributes #1 = { nounwind convergent }",
    "attributes #2 = { nounwind willreturn memory(inaccessiblemem: readwrite) }",
    "!0 = !{}",
    '!1 = !{!"llvm.loop.unroll.disable"}',
)


class ModuleWriter:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.ptx_version = target.ptx_version
        self.has_rolled_private_access = False
        """Whether some `var` array is indexed by a run-time value, which more passes may make constant."""
        self.branches: dict[str, int] = {}
        """The conditional branches in each kernel."""
        self._globals: dict[object, str] = {}
        self._declarations: dict[str, None] = {}
        self._functions: list[str] = []

    def require_ptx(self, version: tuple[int, int]) -> None:
        self.ptx_version = max(self.ptx_version, version)

    def declare(self, line: str) -> None:
        self._declarations[line] = None

    def global_for(self, key: object, definition: Callable[[], str]) -> str:
        """The name of the global that stands for `key`. No kernel's name can start like it."""
        if key not in self._globals:
            self._globals[key] = f"@__vyre_{len(self._globals)}"
            self.declare(f"{self._globals[key]} = {definition()}")
        return self._globals[key]

    def rolled_loop(self) -> str:
        """New metadata for a loop that neither LLVM nor ptxas may unroll."""
        return self.metadata(f"distinct !{{{self._next_metadata()}, !1}}")

    def metadata(self, node: str) -> str:
        name = self._next_metadata()
        self.declare(f"{name} = {node}")
        return name

    def _next_metadata(self) -> str:
        return f"!{2 + len(self._declarations)}"  # !0 and !1 are in _ATTRIBUTES.

    def add_function(self, text: str) -> None:
        self._functions.append(text)

    def text(self) -> str:
        triple = 'target triple = "nvptx64-nvidia-cuda"'
        return "\n\n".join(
            [triple, "\n".join(self._declarations), *self._functions, "\n".join(_ATTRIBUTES), ""]
        )


class Label:
    __slots__ = ("is_named", "is_reached", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_named = False
        self.is_reached = False


class Writer:
    """One function. Values that cross blocks go through stack slots, which LLVM turns into registers."""

    def __init__(self, module: ModuleWriter) -> None:
        self.module = module
        self.target = module.target
        self.is_reachable = True
        self.products: dict[str, tuple[str, Value, Value, range]] = {}
        """The values that are the "lo" or "hi" half of a product, which a carry chain can multiply itself."""
        self.spare: dict[str, range] = {}
        """The lines that make a value, which are left out if nothing uses it."""
        self.carry_flag: dict[str, str] = {}
        """The values and slots that equal the hardware's carry flag here, each with "add" or "sub"."""
        self.addresses: dict[object, str] = {}
        """What this block has computed of shared addresses."""
        self.branches = 0
        self.location = ""
        """What follows each instruction: its source position, or nothing."""
        self._slots: list[str] = []
        self._scratch: dict[tuple[ValueType, int], Value] = {}
        self._lines: list[str] = []
        self._count = 0

    @property
    def position(self) -> int:
        return len(self._lines)

    def body(self) -> str:
        return "\n".join([*self._slots, *self.needed_lines()])

    def needed_lines(self, kept: Sequence[str] = ()) -> list[str]:
        """The lines so far, less those that make a spare value which is neither used nor `kept`."""
        if not self.spare:
            return self._lines
        mentions = Counter([*kept, *re.findall(r"%v\d+", "\n".join(self._lines))])
        unused = {line for ref, lines in self.spare.items() if mentions[ref] == 1 for line in lines}
        return [text for line, text in enumerate(self._lines) if line not in unused]

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Starts with no lines, and drops those that are written inside. They must not branch."""
        held = self._lines, self.products, self.spare, self.carry_flag
        self._lines, self.products, self.spare, self.carry_flag = [], {}, {}, {}
        yield
        self._lines, self.products, self.spare, self.carry_flag = held

    def paste(self, lines: str) -> None:
        """Adds lines that were written aside, and may change the carry flag."""
        self._lines.append(lines)
        self.carry_flag = {}

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}{self.location}")

    def assign(self, instruction: str) -> str:
        self._count += 1
        self._lines.append(f"  %v{self._count} = {instruction}{self.location}")
        return f"%v{self._count}"

    def value(self, type: ValueType, instruction: str, facts: Facts | None = None) -> Value:
        return Value(self.assign(instruction), type, facts)

    def cast(self, how: str, value: Value, type: ValueType, facts: Facts | None = None) -> Value:
        """`value` as `type`, through the cast `how` unless LLVM has one type for both."""
        if LLVM_TYPES[value.type] == LLVM_TYPES[type]:
            return Value(value.ref, type, facts)
        return self.value(type, f"{how} {value} to {LLVM_TYPES[type]}", facts)

    def intrinsic(self, name: str, type: ValueType, *args: Value, facts: Facts | None = None) -> Value:
        """Calls `llvm.<name>`, which is overloaded on its result."""
        result = LLVM_TYPES[type]
        name += "." + _suffix(type) + (f".{_suffix(args[0].type)}" if name.startswith("fpto") else "")
        self.module.declare(f"declare {result} @llvm.{name}({', '.join(LLVM_TYPES[a.type] for a in args)})")
        return self.value(type, f"call {result} @llvm.{name}({', '.join(map(str, args))})", facts)

    def asm(
        self,
        text: str,
        results: Sequence[ValueType],
        *args: Value | str,
        effects: bool = False,
        ordered: bool = False,
        in_place: int = 0,
    ) -> list[Value]:
        """Inline PTX over $0, $1, ...: first the results, then `args`, of which a str is a typed pointer.

        With `effects` it is neither moved past memory accesses, nor removed, nor put under a branch.
        With `ordered` it only keeps its place among others of its kind.
        The first `in_place` of `args` share their registers with the results.
        """
        types = [LLVM_TYPES[type] for type in results]
        inputs = ["l" if isinstance(arg, str) else _CONSTRAINTS[LLVM_TYPES[arg.type]] for arg in args]
        inputs[:in_place] = map(str, range(in_place))
        constraints = ["=" + _CONSTRAINTS[type] for type in types] + inputs + ["~{memory}"] * effects
        returned = f"{{{', '.join(types)}}}" if len(types) > 1 else types[0] if types else "void"
        call = (
            f'call {returned} asm {"sideeffect " * (effects or ordered)}"{text}", "{",".join(constraints)}"'
            f"({', '.join(map(str, args))}) #{2 if ordered else int(effects)}"
        )
        if not results:
            self.do(call)
            return []
        ref = self.assign(call)
        if len(results) == 1:
            return [Value(ref, results[0])]
        return [self.value(type, f"extractvalue {returned} {ref}, {k}") for k, type in enumerate(results)]

    def allocate(self, llvm_type: str, align: int) -> str:
        self._count += 1
        self._slots.append(f"  %s{self._count} = alloca {llvm_type}, align {align}")
        return f"%s{self._count}"

    def slot(self, type: ValueType) -> Value:
        """A place for one scalar: its address, with the type of its content."""
        return Value(self.allocate(LLVM_TYPES[type], type.size), type)

    def scratch(self, type: ValueType, part: int = 0) -> Value:
        """The slot that carries a result out of a branch. Set it last on each path, and get it at once.

        All results of a type share it, because LLVM's time grows with slots times branches.
        """
        if (type, part) not in self._scratch:
            self._scratch[type, part] = self.slot(type)
        return self._scratch[type, part]

    def get(self, slot: Value, facts: Facts | None = None) -> Value:
        value = self.value(slot.type, f"load {LLVM_TYPES[slot.type]}, ptr {slot.ref}", facts)
        self._copied(slot, value)
        return value

    def set(self, slot: Value, value: Value) -> None:
        self.do(f"store {value}, ptr {slot.ref}")
        self._copied(value, slot)

    def _copied(self, source: Value, target: Value) -> None:
        if source.ref in self.carry_flag:
            self.carry_flag[target.ref] = self.carry_flag[source.ref]
        else:
            self.carry_flag.pop(target.ref, None)

    def label(self) -> Label:
        self._count += 1
        return Label(f"b{self._count}")

    def jump(self, label: Label, keep_rolled: bool = False) -> None:
        self._end_block(f"br {self._target(label)}{self._loop_hint(keep_rolled)}")

    def _loop_hint(self, keep_rolled: bool) -> str:
        return f", !llvm.loop {self.module.rolled_loop()}" if keep_rolled else ""

    def branch(self, condition: Value, if_true: Label, if_false: Label, keep_rolled: bool = False) -> None:
        if condition.known is not None:
            self.jump(if_true if condition.known else if_false)
            return
        self.branches += 1
        hint = self._loop_hint(keep_rolled)
        self._end_block(f"br {condition}, {self._target(if_true)}, {self._target(if_false)}{hint}")

    def leave_unless(self, condition: Value, exit: Label) -> None:
        if condition.known != 1:
            stay = self.label()
            self.branch(condition, stay, exit)
            self.enter(stay)

    def enter(self, label: Label) -> None:
        """Starts the block `label`, which the block before it runs into."""
        if self._is_block_open():
            self.jump(label)
        self._lines.append(f"{label.name}:")
        self.is_reachable = label.is_reached
        self.addresses = {}
        self.carry_flag = {}

    def resume(self, label: Label) -> None:
        """Enters `label` if anything has jumped to it."""
        if label.is_named:
            self.enter(label)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self.label()
        self.leave_unless(condition, after)
        yield
        if condition.known != 1:
            self.enter(after)

    def either(self, condition: Value, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
        if condition.known is not None:
            (if_true if condition.known else if_false)()
            return
        after = self.label()
        with self.when(condition):
            if_true()
            self.jump(after)
        if_false()
        self.enter(after)

    def _target(self, label: Label) -> str:
        label.is_named = True
        label.is_reached |= self.is_reachable
        return f"label %{label.name}"

    def _is_block_open(self) -> bool:
        return not self._lines or not self._lines[-1].startswith("  br ")

    def _end_block(self, terminator: str) -> None:
        # Whatever follows starts a block without a name, which nothing reaches and LLVM removes.
        self.do(terminator)
        self.is_reachable = False


def _suffix(type: ValueType) -> str:
    return f"{'f' if type.is_float else 'i'}{type.bits}"
