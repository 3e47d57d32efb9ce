"""Checks calls of the asynchronous and tensor-core builtins."""

from __future__ import annotations

from collections.abc import Callable

from vyre_py.gate import fixes
from vyre_py.gate.arguments import addressed, memory_argument, require_arguments
from vyre_py.gate.expressions import Expressions, require_elements, require_readable, require_writable
from vyre_py.gate.findings import refuse
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import FRAGMENT, FRAGMENT_LANES, INTRINSICS
from vyre_py.ir.types import BF16, BOOL, F16, F32, U64, Layout, ValueType

_COPY_BYTES = (4, 8, 16)
_MOST_PENDING = 63
_REGISTER_COUNTS = range(24, 257, 8)
_RANKS: dict[Layout, int] = {"tile": 2, "accumulator": 2, "phase_barrier": 1}


def check_intrinsic(checker: Expressions, node: n.Call) -> t.Special:
    intrinsic = INTRINSICS[node.name]
    require_arguments(node, len(intrinsic.usage.split()), usage=intrinsic.usage)
    special = t.Special(node.span, BOOL, intrinsic, ())
    if node.args:
        _RULES[node.name](checker, node, special)
    return special


def _async_copy(checker: Expressions, node: n.Call, special: t.Special) -> None:
    target, source = (addressed(checker, node, node.args[k : k + 2])[0] for k in (0, 2))
    require_writable(target)
    element = target.storage.type.element
    if source.storage.type.element is not element or element is BOOL:
        message = f"`async_copy` cannot copy {source.storage.type.element} to {element}"
        raise refuse("type-mismatch", message, "give both the same number type", node.span)
    special.args = (target, source)
    special.count = checker.constant_size(node.args[4], "the number of elements")
    if special.count * element.size not in _COPY_BYTES:
        message = f"{special.count} of {element} are {special.count * element.size} bytes"
        raise refuse("bad-type", message, "copy 4, 8 or 16 bytes at a time", node.span)


def _prefetch(checker: Expressions, node: n.Call, special: t.Special) -> None:
    special.args = (addressed(checker, node, node.args)[0],)


def _counted_wait(checker: Expressions, node: n.Call, special: t.Special) -> None:
    special.count = checker.constant_size(node.args[0], f"the count of `{node.name}`", least=0)
    most = 7 if node.name == "mma_wait" else _MOST_PENDING
    if special.count > most:
        raise refuse("bad-type", f"`{node.name}` can leave at most {most} pending", "lower it", node.span)


def _untransposed(checker: Expressions, node: n.Expr) -> tuple[n.Expr, bool]:
    if (
        isinstance(node, n.Call)
        and node.name == "transposed"
        and not checker.scope.find(node.name, node.span)
    ):
        require_arguments(node, 1, 2, usage="array")
        flags = [checker.coerce(value, BOOL, "the flag") for value in checker.values(node.args[1:])]
        return node.args[0], all(checker.constant(flag, "the flag of `transposed`") for flag in flags)
    return node, False


def _block_at(checker: Expressions, node: n.Call, array: n.Expr) -> t.Reference:
    whole = memory_argument(checker.check(array), array)
    require_elements(whole)
    if whole.type.rank != 2 or whole.type.element is BOOL:
        message = f"`{node.name}` works on a shared array of numbers with two axes, not on {whole.type}"
        raise refuse("wrong-kind", message, "copy the data to one, or index its outer axes", array.span)
    corner = [checker.integer(value, "an index") for value in checker.values(node.args[1:3])]
    return t.Reference(node.span, whole.storage, (*whole.indices, *corner))


def _load_fragment(checker: Expressions, node: n.Call, special: t.Special) -> None:
    array, is_transposed = _untransposed(checker, node.args[0])
    block = _block_at(checker, node, array)
    require_readable(block)
    special.args, special.transposed = (block,), (is_transposed,)
    special.type = block.storage.type.element.with_lanes(FRAGMENT_LANES)


def _store_fragment(checker: Expressions, node: n.Call, special: t.Special) -> None:
    block = _block_at(checker, node, node.args[0])
    require_writable(block)
    type = block.storage.type.element.with_lanes(FRAGMENT_LANES)
    special.args = (block, checker.coerce(checker.value(node.args[3]), type, "the fragment"))


def _require_factor(type: ValueType, node: n.Call) -> None:
    if type not in (F16, BF16):
        fix = f"convert the factors: {fixes.conversion([type], BF16, node.span)}"
        raise refuse("type-mismatch", f"`{node.name}` multiplies f16 or bf16, not {type}", fix, node.span)


def _mma(checker: Expressions, node: n.Call, special: t.Special) -> None:
    a, b, c = checker.values(node.args)
    factor = checker.unify([a, b]).element
    _require_factor(factor, node)
    special.type = F32.with_lanes(FRAGMENT_LANES)
    factors = [checker.coerce(x, factor.with_lanes(FRAGMENT_LANES), "a factor of `mma`") for x in (a, b)]
    special.args = (*factors, checker.coerce(c, special.type, "the sum of `mma`"))


def _one(checker: Expressions, node: n.Expr, layout: Layout) -> t.Reference:
    """A single tile, accumulator or phase barrier."""
    reference = memory_argument(checker.check(node), node)
    if reference.type.layout != layout or reference.type.rank != _RANKS[layout]:
        fix = f"declare it as {layout}(...), and index an array of them"
        raise refuse("wrong-kind", f"expected one {layout}, but found {reference.type}", fix, node.span)
    return reference


def _tensor_block(
    checker: Expressions, args: tuple[n.Expr, ...], tile: t.Reference, access: str
) -> tuple[t.Expr | t.Reference, ...]:
    tensor = memory_argument(checker.check(args[0]), args[0])
    storage = tensor.storage
    allowed = ("out", "inout") if access == "out" else ("in",)
    if storage.space != "global" or storage.type.access not in allowed:
        fix = f"name a parameter of the kernel, declared like `x: {access} bf16[] tensor(rows, cols)`"
        raise refuse("access", f"`{storage.name}` is not an `{access}` tensor", fix, tensor.span)
    if storage.type.element is not tile.type.element:
        message = f"the tensor holds {storage.type.element}, but the tile {tile.type.element}"
        raise refuse("type-mismatch", message, "give both the same type", tensor.span)
    corner = [checker.integer(value, "a row or column") for value in checker.values(args[1:])]
    for coordinate in corner:
        if coordinate.type.is_signed:
            fix = f"convert it: {fixes.conversion([coordinate.type], U64, coordinate.span)}"
            raise refuse("type-mismatch", "a row or column of a tensor is unsigned", fix, coordinate.span)
    return (tensor, *corner)


def _tile_load(checker: Expressions, node: n.Call, special: t.Special) -> None:
    tile = _one(checker, node.args[0], "tile")
    require_writable(tile)
    block = _tensor_block(checker, node.args[1:4], tile, "in")
    special.args = (tile, *block, _one(checker, node.args[4], "phase_barrier"))


def _tile_store(checker: Expressions, node: n.Call, special: t.Special) -> None:
    tile = _one(checker, node.args[3], "tile")
    require_readable(tile)
    special.args = (*_tensor_block(checker, node.args[:3], tile, "out"), tile)


def _on_barrier(checker: Expressions, node: n.Call, special: t.Special) -> None:
    phases = [checker.integer(value, "the number of phases") for value in checker.values(node.args[1:])]
    special.args = (_one(checker, node.args[0], "phase_barrier"), *phases)


def _mma_async(checker: Expressions, node: n.Call, special: t.Special) -> None:
    accumulator = _one(checker, node.args[0], "accumulator")
    require_readable(accumulator)
    require_writable(accumulator)
    tiles, flags, shapes = [], [], []
    for arg in node.args[1:]:
        written, is_transposed = _untransposed(checker, arg)
        tile = _one(checker, written, "tile")
        require_readable(tile)
        _require_factor(tile.type.element, node)
        tiles.append(tile)
        flags.append(is_transposed)
        shapes.append((tile.type.shape or ())[:: -1 if is_transposed else 1])
    (rows, depth), (b_depth, cols) = shapes
    wanted = (64, (accumulator.type.shape or (0,))[0] * FRAGMENT)
    if (rows, cols) != wanted or depth != b_depth or depth % FRAGMENT:
        message = f"{rows} x {depth} times {b_depth} x {cols} does not give {wanted[0]} x {wanted[1]}"
        fix = f"multiply 64 x K by K x {wanted[1]}, K a multiple of 16; transposed(tile) swaps a tile's axes"
        raise refuse("type-mismatch", message, fix, node.span)
    if tiles[0].type.element is not tiles[1].type.element:
        raise refuse("type-mismatch", "the two tiles differ in type", "give both the same one", node.span)
    special.args, special.transposed = (accumulator, *tiles), (False, *flags)


def _set_registers(checker: Expressions, node: n.Call, special: t.Special) -> None:
    special.count = checker.constant_size(node.args[0], "the number of registers")
    if special.count not in _REGISTER_COUNTS:
        fix = "give a multiple of 8 from 24 to 256"
        raise refuse("bad-type", f"a thread cannot have {special.count} registers", fix, node.span)


_RULES: dict[str, Callable[[Expressions, n.Call, t.Special], None]] = {
    "async_copy": _async_copy,
    "prefetch": _prefetch,
    "async_wait": _counted_wait,
    "load_fragment_a": _load_fragment,
    "load_fragment_b": _load_fragment,
    "store_fragment": _store_fragment,
    "mma": _mma,
    "tile_load": _tile_load,
    "tile_store": _tile_store,
    "tile_store_wait": _counted_wait,
    "arrive": _on_barrier,
    "wait": _on_barrier,
    "mma_async": _mma_async,
    "mma_wait": _counted_wait,
    "set_registers": _set_registers,
}
"""Each fills in the node of a builtin that has arguments."""
