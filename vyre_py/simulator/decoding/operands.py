"""Binds the operands of one instruction to slots, and notes what the instruction reads and writes."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import attrs
import numpy as np

from vyre_py.forks import cached_property
from vyre_py.simulator.decoding.control_flow import postorder
from vyre_py.simulator.decoding.errors import malformed, quoted, unsupported
from vyre_py.simulator.decoding.literals import integer, literal_bits
from vyre_py.simulator.decoding.symbols import Scope, Variable, undeclared
from vyre_py.simulator.machine.clusters import require_own
from vyre_py.simulator.machine.special_registers import CLOCKS, SPECIAL
from vyre_py.simulator.machine.state import FRAME, Reader, Slot, Step, Threads, constant, register
from vyre_py.simulator.observing import Access, Kind, Touch
from vyre_py.simulator.scalars import PRED, TYPES, U64, Array, DType, Type

_OPERAND = re.compile(r"((?>[^,{}\[\]()]|\{[^{}]*\}|\[[^\[\]]*\]|\((?:[^()]|\([^()]*\))*\))++)(?:,(?!\Z)|\Z)")
_NAME_AND_OFFSET = re.compile(r"([A-Za-z_$%][\w$.]*)\s*(?:\[([^\]]*)\]|([-+].*))?", re.DOTALL)
_OTHER_SPECIAL = re.compile(r"%(pm\d|envreg|clock|globaltimer|reserved_smem|aggr_smem|current_graph)")
_CLOCK_TICK = 1000
RESERVED_SHARED = Variable("%reserved_smem_offset_1", "shared", U64, (36,), U64.size)
"""The part of the system's shared memory through which cooperative groups' tiles wider than a warp meet."""


def split(text: str) -> list[str]:
    """The operands in `text`, which commas outside brackets separate."""
    if "{" not in text and "(" not in text and "]" not in text:
        return [part.strip() for part in text.split(",")] if text.strip() else []
    parts, start = [], 0
    while start < len(text):
        match = _OPERAND.match(text, start)
        if not match:
            raise malformed(f"cannot read the operands {quoted(text)}", "check the brackets, commas and `;`")
        parts.append(match[1].strip())
        start = match.end()
    return parts


@attrs.define(eq=False)
class Usage:
    """What the instructions of one function use."""

    is_entry: bool
    is_observed: bool
    variables: dict[Variable, None] = attrs.Factory(dict)
    registers_read: set[Slot] = attrs.Factory(set)
    moves: list[tuple[Slot, Slot]] = attrs.Factory(list)
    accumulators: set[Slot] = attrs.Factory(set)
    literals: set[Slot] = attrs.Factory(set)
    times_written: Counter[Slot] = attrs.Factory(Counter)

    @cached_property
    def constants(self) -> set[Slot]:
        """The literals, and the registers that one `mov` alone gives one. Ask once the function is bound."""
        found = set(self.literals)
        for source, target in self.moves:
            if source in found and source.dtype is target.dtype and self.times_written[target] == 1:
                found.add(target)
        return found

    def accumulators_and_copies(self) -> list[Slot]:
        """The accumulators of `wgmma`, and every register that `mov` can bring one to."""
        copies = defaultdict(list)
        for source, target in self.moves:
            copies[source].append(target)
        return postorder(self.accumulators, copies.__getitem__)


class Address(NamedTuple):
    space: str
    value: Reader


@attrs.define(eq=False)
class Instruction:
    """One instruction, while it is being bound.

    A family sets `blocks` if its step may return a mask of threads that have to wait; the step is then
    run again for them later. It sets `polls` if a loop round it may be waiting for another thread,
    and also `tests_phase` if it only asks an mbarrier.
    """

    texts: list[str]
    scope: Scope
    usage: Usage
    card: int
    """The compute capability of the card that is simulated."""
    reads: list[Slot] = attrs.Factory(list)
    writes: list[Slot] = attrs.Factory(list)
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    touches: tuple[Touch, ...] = ()
    blocks: bool = False
    polls: bool = False
    contends: bool = False
    tests_phase: bool = False

    def operands(self, least: int, most: int | None = None) -> list[str]:
        if not least <= len(self.texts) <= (most or least):
            wanted = f"{least} to {most}" if most else str(least)
            raise malformed(f"this instruction takes {wanted} operands, not {len(self.texts)}")
        return self.texts

    def source(self, text: str, type: Type, wider: bool = False) -> Slot:
        """The slot to read `text` from. `wider` allows a larger register, whose low bits are taken."""
        slot = self.scope.find(text)
        if isinstance(slot, Slot):
            self.reads.append(slot)
        elif text in SPECIAL:
            slot, wider = SPECIAL[text], True
        else:
            return self._value(text, type)
        if slot.dtype is type.storage:
            return slot
        self._check_width(text, slot.dtype, type, wider)
        whole = slot
        return self.computed(type, lambda threads: threads[whole].astype(type.storage))

    def destination(self, text: str, type: Type, wider: bool = False) -> Slot:
        """The slot to write `text` through. `wider` allows a larger register, which is extended into."""
        slot = register(type.storage) if text == "_" else self.scope.find(text)
        if not isinstance(slot, Slot):
            raise malformed(f"{quoted(text)} is not a declared register", "declare it with .reg")
        self.writes.append(slot)
        if slot.dtype is type.storage:
            return slot
        self._check_width(text, slot.dtype, type, wider)
        whole, narrow = slot, register(type.storage)

        def extend(threads: Threads) -> None:
            threads[whole] = threads.pop(narrow).view(type.dtype).astype(whole.dtype)

        self.after += (extend,)
        return narrow

    def pair(self, text: str, first: Type, second: Type) -> tuple[Slot, Slot | None]:
        """The destinations `d` or `d|p`."""
        head, bar, tail = text.partition("|")
        return self.destination(head.strip(), first), self.destination(tail.strip(), second) if bar else None

    def elements(self, text: str, count: int | None = None) -> list[str]:
        """The elements of `{a, b}` or of a vector register. Anything else is one element."""
        if text[:1] == "{" and text[-1] == "}":
            parts = split(text[1:-1])
        elif isinstance(lanes := self.scope.find(text), tuple):
            parts = [f"{text}.{letter}" for letter in "xyzw"[: len(lanes)]]
        else:
            parts = [text]
        if count is not None and len(parts) != count:
            raise malformed(f"{quoted(text)} has {len(parts)} elements, where {count} are wanted")
        return parts

    def sources(self, text: str, type: Type, count: int, wider: bool = False) -> list[Slot]:
        return [self.source(part, type, wider) for part in self.elements(text, count)]

    def destinations(self, text: str, type: Type, count: int, wider: bool = False) -> list[Slot]:
        return [self.destination(part, type, wider) for part in self.elements(text, count)]

    def address(self, text: str, space: str) -> Address:
        """The operand `[base+offset]` of an access to `space`. Plain `shared` is the block's own."""
        found = self._address(text, space.partition("::")[0])
        if space not in ("shared", "shared::cta"):
            return found
        return Address("shared", lambda threads: require_own(threads, found.value(threads)))

    def _address(self, text: str, space: str) -> Address:
        if text[:1] == "[" and text[-1] == "]":
            inner = text[1:-1].strip()
        elif text[-1:] == "]":
            inner = text
        elif text.endswith("].unified"):
            inner = text[1 : text.rindex("]")].strip()
        else:
            raise malformed(f"{quoted(text)} is not an address", "write it as [register+offset]")
        symbol, offset = self._name_and_offset(inner)
        if isinstance(symbol, Variable):
            allowed = ("generic", "local", "param") if symbol.space == "local" else ("generic", symbol.space)
            if space not in allowed or symbol.space == "code":
                raise malformed(f"{quoted(symbol.name)} is not in {space} memory", "name its own state space")
            return Address(symbol.space, self._variable_address(symbol, offset))
        if symbol.dtype.itemsize < 4:
            raise malformed(f"{quoted(text)} needs a register of 32 or 64 bits")
        self.reads.append(symbol)
        # The parameters of a function, unlike those of a kernel, live in its frame.
        is_in_frame = space == "param" and not self.usage.is_entry
        return Address("local" if is_in_frame else space, _sum(symbol, offset))

    def touch(self, kind: Kind, address: Address, size: int, takes_part: Reader | None = None) -> None:
        """Declares an access, for an observer."""
        if self.usage.is_observed:
            self.touches += (Touch(Access(kind, address.space, size), address.value, takes_part),)

    def _name_and_offset(self, text: str) -> tuple[Slot | Variable, int]:
        match = _NAME_AND_OFFSET.fullmatch(text)
        if not match or match[1] == "WARP_SZ":
            return constant(0, U64.storage), integer(text)
        name, element, offset = match.groups()
        symbol = RESERVED_SHARED if name == RESERVED_SHARED.name else self.scope.find(name)
        if isinstance(symbol, Variable) and element is not None:
            return symbol, integer(element) * symbol.type.size
        if not isinstance(symbol, Slot | Variable) or element is not None:
            if _OTHER_SPECIAL.match(name):
                raise unsupported(f"the special register {quoted(name)}")
            if re.search(r"\.[bh]\d+$", name):
                raise unsupported(f"the selector in {quoted(name)}")
            raise undeclared(name)
        return symbol, integer(offset.removeprefix("+")) if offset else 0

    def _variable_address(self, variable: Variable, offset: int) -> Reader:
        if variable.space == "local":
            return _sum(FRAME, variable.offset + offset)
        self.usage.variables[variable] = None
        return _sum(variable.address, offset)

    def _value(self, text: str, type: Type) -> Slot:
        """An operand that is not a plain register."""
        if text[:1] == "!" and type is PRED:
            predicate = self.source(text.lstrip("! \t"), PRED)
            is_negated = text.count("!") % 2
            return self.computed(PRED, lambda threads: ~threads[predicate]) if is_negated else predicate
        if text in CLOCKS:
            self._check_width(text, TYPES[f"u{CLOCKS[text]}"].storage, type, wider=False)
            self.polls = True
            return self.computed(type, lambda threads: _tick(threads).astype(type.storage))
        if not _NAME_AND_OFFSET.fullmatch(text) or text.startswith("WARP_SZ"):
            self.usage.literals.add(literal := constant(literal_bits(text, type), type.storage))
            return literal
        symbol, offset = self._name_and_offset(text)
        if type.bits < 32 or type.kind == "f":
            raise malformed(f"the address {quoted(text)} cannot be of type .{type.name}")
        if isinstance(symbol, Slot):
            self._check_width(text, symbol.dtype, type, wider=False)
            self.reads.append(symbol)
        value = _sum(symbol, offset) if isinstance(symbol, Slot) else self._variable_address(symbol, offset)
        return self.computed(type, lambda threads: value(threads).astype(type.storage))

    def computed(self, type: Type, compute: Reader) -> Slot:
        slot = register(type.storage)

        def prepare(threads: Threads) -> None:
            threads[slot] = compute(threads)

        self.before += (prepare,)
        self.writes.append(slot)
        return slot

    @staticmethod
    def _check_width(text: str, held: DType, type: Type, wider: bool) -> None:
        if held == type.storage:
            return
        if not wider or type is PRED or held.itemsize <= type.size:
            what = "a predicate" if held.kind == "b" else f"{8 * held.itemsize} bits wide"
            raise malformed(
                f"{quoted(text)} is {what}, where .{type.name} is wanted", "use a register of that size"
            )

    def finish(self, step: Step) -> Step:
        """`step`, with the conversions that its operands need."""
        before, after = self.before, self.after
        if not before and not after:
            return step

        def whole(threads: Threads) -> Array | None:
            for prepare in before:
                prepare(threads)
            waiting = step(threads)
            for conclude in after:
                conclude(threads)
            return waiting

        return whole


def _sum(base: Slot, offset: int) -> Reader:
    """A 32-bit address wraps at 32 bits, before it is widened."""
    amount = base.dtype.type(offset % 2 ** (8 * base.dtype.itemsize))
    if base.dtype != U64.storage:
        return lambda threads: (threads[base] + amount).astype(np.uint64)
    return (lambda threads: threads[base] + amount) if offset else (lambda threads: threads[base])


def _tick(threads: Threads) -> Array:
    threads.batch.grid.clock += _CLOCK_TICK
    return np.array([threads.batch.grid.clock], np.uint64)
