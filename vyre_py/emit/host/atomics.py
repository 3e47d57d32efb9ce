"""Atomics, fences and prints. Each has the strongest order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vyre_py.emit.host.instructions import Llvm, ambient, element_at, load, store
from vyre_py.emit.host.layout import LaunchWord
from vyre_py.emit.host.rewriter import HostRewriter
from vyre_py.ir import status
from vyre_py.ir.types import U64, ValueType
from vyre_py.mir.bits import bits_of, from_bits
from vyre_py.mir.nodes import Instruction, Value, constant
from vyre_py.mir.rewriter import Rules
from vyre_py.mir.status import printed_words

_POINTER = "inttoptr {0} to ptr\n"
_SWAP = Llvm(_POINTER + "cmpxchg ptr {last}, {1}, {2} seq_cst seq_cst\nextractvalue {{{type}, i1}} {last}, 0")


def _load(b: HostRewriter, address: Value, type: ValueType) -> Value:
    text = _POINTER + f"load atomic {{type}}, ptr {{last}} seq_cst, align {type.size}"
    return b.emit("target_effect", (address,), (type,), Llvm(text))[0]


def _update(b: HostRewriter, address: Value, type: ValueType, change: Callable[[Value], Value]) -> Value:
    """Swaps until no other worker came between, and gives the old value."""
    with b.block([type]) as done, b.loop([_load(b, address, type.unsigned)]) as (expected,):
        old = from_bits(b, expected, type)
        (found,) = b.emit(
            "target_effect", (address, expected, bits_of(b, change(old))), (expected.type,), _SWAP
        )
        b.exit_unless(b.op("ne", found, expected), done, [old])
        b.next([found])
    return done.results[0]


def _atomic(b: HostRewriter, atomic: Instruction) -> Sequence[Value]:
    (offset, guard, *operands), (storage, node) = atomic.args, atomic.data
    type, name = node.type, node.op.name.removeprefix("atomic_")

    def act(address: Value, *args: Value) -> Sequence[Value]:
        def change(old: Value) -> Value:
            if name == "cas":
                return b.select(b.op("eq", old, args[0]), args[1], old)
            return args[0] if name in ("exchange", "store") else b.op(name, old, args[0])

        if storage.space != "shared":
            return [_update(b, address, type, change) if args else _load(b, address, type)]
        old = load(b, address, type)  # One worker runs the whole workgroup.
        if args:
            store(b, address, change(old))
        return [old]

    args = [b.address(storage, offset), *operands]
    old = b.either(guard, [type], lambda: b.one_by_one(args, [type], act), lambda: [constant(type, 0)])
    return old[: len(atomic.results)]


def _print(b: HostRewriter, instruction: Instruction) -> Sequence[Value]:
    record = ambient(b, LaunchWord.STATUS, U64)

    def act(*words: Value) -> Sequence[Value]:
        used = b.op("add", record, status.PRINT_USED)
        start = _update(b, used, U64, lambda old: b.op("add", old, len(words)))
        capacity = load(b, b.op("add", record, status.PRINT_CAPACITY), U64)
        first = element_at(b, b.op("add", record, status.HEADER_BYTES), start, U64)
        with b.when(b.op("le", b.op("add", start, len(words)), capacity)):
            for position, word in enumerate(words):
                store(b, element_at(b, first, position, U64), word)
        return ()

    return b.one_by_one(printed_words(b, instruction), (), act)


RULES: Rules = {
    "atomic": _atomic,
    "fence": lambda b, _: b.emit("target_effect", data=Llvm("fence seq_cst")),
    "print": _print,
}
