"""Barriers, and the operations of a subgroup or a workgroup.

A subgroup narrower than a warp names only its own lanes in each instruction, so that the subgroups of one
warp may go different ways. In a kernel that can trap, each of these first counts who arrived: a thread
that has ended does not hold the others up, and they end too when they miss it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from vyre_py.emit import memory
from vyre_py.emit.arithmetic import apply
from vyre_py.emit.conversions import as_parts, convert, from_parts, lanes, ptx_type
from vyre_py.emit.integers import binary, compare, resize, select
from vyre_py.emit.reports import Reports
from vyre_py.emit.threads import Threads
from vyre_py.emit.values import TRUE, Operand, Value, constant, gather
from vyre_py.emit.writer import Writer
from vyre_py.ir.types import BOOL, I32, U8, U16, U32, U64, ValueType

_WARP = 32
# A vote among part of a warp splits the warp, and ptxas joins it again only if the result is used.
# Only a profiler sees these uses.
_USE_VOTE = " @$0 pmevent 0;"
_USE_BALLOT = " { .reg .pred %none; setp.eq.b32 %none, $0, 0; @%none pmevent 0; }"
_Result = TypeVar("_Result")


class Collectives:
    def __init__(
        self, w: Writer, threads: Threads, reports: Reports, staging: Callable[[ValueType], memory.View]
    ):
        self._w = w
        self._threads = threads
        self._reports = reports
        self._staging = staging
        self._width = threads.subgroup_size

    def workgroup_barrier(self) -> None:
        if self._reports.can_trap:
            (arrived,) = self._w.asm("barrier.red.popc.u32 $0, 0, $1;", [U32], TRUE, effects=True)
            self._reports.stop_unless(compare(self._w, "eq", arrived, self._threads.count))
        else:
            self._w.asm("bar.sync 0;", [], effects=True)

    def subgroup_barrier(self) -> None:
        self.meet_subgroup()
        self._w.asm("bar.warp.sync $0;", [], self._members(), effects=True)

    def meet_subgroup(self) -> None:
        """Comes before every instruction that needs all the lanes of the subgroup."""
        if self._reports.can_trap:
            self._reports.stop_unless(compare(self._w, "eq", self._ballot(TRUE), (1 << self._width) - 1))

    def operation(self, name: str, args: list[Operand]) -> Operand:
        if name.startswith("workgroup_"):
            if self._reports.can_trap:
                self.workgroup_barrier()
        else:
            self.meet_subgroup()
        if name in WHOLE_LOWERINGS:
            return WHOLE_LOWERINGS[name](self, *args)
        results = [LANE_LOWERINGS[name](self, lane) for lane in lanes(self._w, args[0])]
        return gather(results[0].type.with_lanes(len(results)), results)

    def _first_lane(self) -> Value:
        """Where the subgroup starts in its warp."""
        return binary(self._w, "and", self._threads.index(), _WARP - self._width)

    def _members(self) -> Value:
        return binary(self._w, "shl", constant(U32, (1 << self._width) - 1), self._first_lane())

    def _vote(self, mode: str, truth: Value) -> Value:
        text = f"vote.sync.{mode}.pred $0, $1, $2;" + _USE_VOTE * (self._width < _WARP)
        return self._w.asm(text, [BOOL], truth, self._members(), effects=True)[0]

    def _ballot(self, truth: Value) -> Value:
        w = self._w
        text = "vote.sync.ballot.b32 $0, $1, $2;" + _USE_BALLOT * (self._width < _WARP)
        (in_warp,) = w.asm(text, [U32], truth, self._members(), effects=True)
        return binary(w, "and", binary(w, "shr", in_warp, self._first_lane()), (1 << self._width) - 1)

    def _exchange(self, mode: str, operand: Operand, lane: Value) -> Operand:
        """`shfl`, on a value of any type."""
        w, type = self._w, operand.type
        if type.element is BOOL:
            return convert(
                w, self._exchange(mode, convert(w, operand, U8.with_lanes(type.lanes)), lane), type
            )
        segment = (_WARP - self._width) << 8 | (0 if mode == "up" else _WARP - 1)
        text = f"shfl.sync.{mode}.b32 $0, $1, $2, {segment}, $3;"
        part = U32 if type.size >= 4 else U16 if type.size == 2 else U8
        words = [resize(w, piece, U32) for piece in as_parts(w, operand, part)]
        moved = [w.asm(text, [U32], word, lane, self._members(), effects=True)[0] for word in words]
        return from_parts(w, [resize(w, word, part) for word in moved], type)

    def _reduce(self, name: str, value: Value) -> Value:
        w, type = self._w, value.type
        if type is BOOL and name == "xor":
            return compare(w, "ne", binary(w, "and", apply(w, "popcount", self._ballot(value)), 1), 0)
        if type is BOOL:
            return self._vote("all" if name == "and" else "any", value)
        if type.is_integer and type.bits <= 32 and self._width == _WARP and w.target.has_redux:
            word = resize(w, value, I32 if type.is_signed else U32)
            suffix = ptx_type(word.type) if name in ("add", "min", "max") else "b32"
            (total,) = w.asm(f"redux.sync.{name}.{suffix} $0, $1, -1;", [word.type], word, effects=True)
            return resize(w, total, type)
        for distance in self._distances()[::-1]:
            value = apply(w, name, value, self._scalar_from("bfly", value, distance))
        return value

    def _scan(self, value: Value) -> Value:
        w = self._w
        for distance in self._distances():
            total = apply(w, "add", value, self._scalar_from("up", value, distance))
            value = select(w, compare(w, "ge", self._threads.lane(), distance), total, value)
        return value

    def _distances(self) -> list[int]:
        return [1 << power for power in range(self._width.bit_length() - 1)]

    def _scalar_from(self, mode: str, value: Value, distance: int) -> Value:
        return lanes(self._w, self._exchange(mode, value, constant(U32, distance)))[0]

    def _shuffle(self, mode: str, operand: Operand, lane: Value) -> Operand:
        return self._exchange(
            mode, operand, binary(self._w, "and", resize(self._w, lane, U32), self._width - 1)
        )

    def _shift(self, mode: str, operand: Operand, distance: Value) -> Operand:
        w = self._w
        if distance.facts.within(0, _WARP - 1):
            return self._exchange(mode, operand, resize(w, distance, U32))
        # The instruction reads only five bits of a distance. Any from 32 up, either way, is past the edge.
        near = binary(w, "min", distance, _WARP)
        near = resize(w, binary(w, "max", near, -_WARP) if near.type.is_signed else near, U32)
        own = self._threads.lane()
        source = binary(w, "sub" if mode == "up" else "add", own, near)
        return self._exchange("idx", operand, select(w, compare(w, "lt", source, self._width), source, own))

    def _workgroup_vote(self, mode: str, truth: Value) -> Value:
        instruction = "barrier" if self._reports.can_trap else "bar"
        return self._w.asm(f"{instruction}.red.{mode}.pred $0, 0, $1;", [BOOL], truth, effects=True)[0]

    def _broadcast(self, operand: Operand) -> Operand:
        w, staging, start = self._w, self._staging(operand.type), constant(U64, 0)
        with w.when(compare(w, "eq", self._threads.index(), 0)):
            memory.store(w, staging, start, operand, checked=False)
        self.workgroup_barrier()
        result = memory.load(w, staging, start, operand, checked=False)
        self.workgroup_barrier()
        return result


def _with(method: Callable[..., _Result], mode: str) -> Callable[..., _Result]:
    return lambda collectives, *args: method(collectives, mode, *args)


LANE_LOWERINGS: dict[str, Callable[..., Value]] = {
    **{
        f"subgroup_{name}": _with(Collectives._reduce, name)
        for name in ("add", "min", "max", "and", "or", "xor")
    },
    "subgroup_any": _with(Collectives._vote, "any"),
    "subgroup_all": _with(Collectives._vote, "all"),
    "subgroup_ballot": Collectives._ballot,
    "subgroup_scan_add": Collectives._scan,
    "workgroup_any": _with(Collectives._workgroup_vote, "or"),
    "workgroup_all": _with(Collectives._workgroup_vote, "and"),
}
"""Those that take a vector one lane at a time."""

WHOLE_LOWERINGS: dict[str, Callable[..., Operand]] = {
    "shuffle": _with(Collectives._shuffle, "idx"),
    "shuffle_xor": _with(Collectives._shuffle, "bfly"),
    "shuffle_up": _with(Collectives._shift, "up"),
    "shuffle_down": _with(Collectives._shift, "down"),
    "workgroup_broadcast": Collectives._broadcast,
}
