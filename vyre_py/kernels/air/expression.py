"""A constraint expression as a graph, read from either of its file forms."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from vyre_py import ParseError
from vyre_py.kernels.goldilocks import P

FilePath = str | os.PathLike[str]

COLUMNS = {"cm": "cmPolsMap", "const": "constPolsMap"}
INPUTS = {
    "challenge": "challenges",
    "public": "publics",
    "airvalue": "airvalues",
    "airgroupvalue": "airgroupvalues",
}
"""The operands that are the same on every row, and the keywords that give them."""

_OPERANDS = {"add": 2, "sub": 2, "mul": 2, "copy": 1}
_DECIMAL = re.compile(r"-?[0-9]{1,200}")
_MOST_ID = 2**32


@attrs.frozen(eq=False)
class Node:
    """An operation on `args`, or an operand: a number's value or another's id is in `id`."""

    kind: str
    dim: int
    is_uniform: bool
    """Whether it is the same on every row."""
    id: int = 0
    prime: int = 0
    args: tuple[Node, ...] = attrs.field(default=(), repr=False)


class Column(NamedTuple):
    dim: int
    stage: int | None
    position: int | None
    """Its first column in its stage's section."""


class Expression(NamedTuple):
    nodes: list[Node]
    """What the result needs, each once and after its operands. The last is the result."""
    operations: int
    columns: dict[str, list[Column]]
    n_bits: int | None
    blowup_bits: int | None


class _Malformed(Exception):
    """Something is wrong in a file, and the first argument says what."""


def read_expression(path: FilePath, starkinfo: FilePath | None) -> Expression:
    content = _read_json(path)
    if starkinfo is None and "code" not in content and "expressionsCode" in content:
        beside = Path(path).with_name(Path(path).name.replace("expressionsinfo", "starkinfo"))
        if beside == Path(path) or not beside.is_file():
            raise ParseError(f"{path} is an expressionsinfo file", "pass its starkinfo file as starkinfo=")
        starkinfo = beside
    maps = content if starkinfo is None else _read_json(starkinfo)
    where = str(starkinfo or path)
    try:
        columns = {
            kind: [_column(entry) for entry in _list(maps, name, [])] for kind, name in COLUMNS.items()
        }
        sizes = _field(maps, "starkStruct", {})
        n_bits, extended = (_whole(sizes, name) if sizes else None for name in ("nBits", "nBitsExt"))
        blowup_bits = None if n_bits is None or extended is None else extended - n_bits
        wanted = None if "code" in content or starkinfo is None else _whole(maps, "cExpId")
        where = str(path)
        code = _list(content if wanted is None else _entry(content, wanted), "code")
        return Expression(_Reader(columns).read(code), len(code), columns, n_bits, blowup_bits)
    except _Malformed as error:
        fix = error.args[1] if len(error.args) > 1 else "export the file again, whole, from the prover"
        raise ParseError(f"{where}: {error.args[0]}", fix) from None


def _read_json(path: FilePath) -> dict[str, Any]:
    if not isinstance(path, (str, os.PathLike)):
        raise ParseError(f"expected the path of a file, not a {type(path).__name__}", "give a str or a Path")
    try:
        data = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ParseError(f"cannot read {path}: {reason}", "check the path and its permissions") from None
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ParseError(
            f"{path} is cut short, or is not JSON: {error}", "copy the whole file again"
        ) from None
    if not isinstance(content, dict):
        raise ParseError(f"{path} does not hold a JSON object", "name the file of a constraint expression")
    return content


def _field(owner: object, name: str, default: Any = None) -> Any:
    if not isinstance(owner, dict):
        raise _Malformed(f"expected an object with `{name}`, but found {owner!r:.60}")
    if (found := owner.get(name, default)) is None:
        raise _Malformed(f"`{name}` is missing")
    return found


def _list(owner: object, name: str, default: list[Any] | None = None) -> list[Any]:
    if not isinstance(found := _field(owner, name, default), list):
        raise _Malformed(f"`{name}` is not a list")
    return found


def _whole(owner: object, name: str, default: int | None = None, least: int = 0) -> int:
    if type(found := _field(owner, name, default)) is not int or not least <= found < _MOST_ID:
        raise _Malformed(f"`{name}` cannot be {found!r:.60}")
    return found


def _dim(owner: object, default: int = 1) -> int:
    if (dim := _whole(owner, "dim", default)) not in (1, 3):
        raise _Malformed(f"`dim` is {dim}, not 1 or 3")
    return dim


def _column(entry: Any) -> Column:
    dim = _dim(entry)
    stage, position = (_whole(entry, name) if name in entry else None for name in ("stage", "stagePos"))
    return Column(dim, stage, position)


def _entry(content: dict[str, Any], wanted: int) -> object:
    for entry in _list(content, "expressionsCode"):
        if _field(entry, "expId") == wanted:
            return entry
    raise _Malformed(f"no expression has the `cExpId` {wanted}", "pass the two files of one AIR")


class _Reader:
    def __init__(self, columns: dict[str, list[Column]]) -> None:
        self._columns = columns
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._temporaries: dict[int, Node] = {}

    def read(self, code: list[Any]) -> list[Node]:
        result = None
        for position, entry in enumerate(code):
            try:
                node, destination = self._operation(entry), _field(entry, "dest")
                kind = _field(destination, "type")
                if kind not in ("tmp", "q"):
                    raise _Malformed(
                        f"the destination {kind!r:.60} is unknown", "write to `tmp`, and last to `q`"
                    )
                if kind == "tmp":
                    self._temporaries[_whole(destination, "id")] = node
                result = node if kind == "q" else None
            except _Malformed as error:
                raise _Malformed(f"operation {position}: {error.args[0]}", *error.args[1:]) from None
        if result is None:
            raise _Malformed("the code is cut short: its last operation does not write `q`")
        needed = {result}
        for node in reversed(self._nodes.values()):
            if node in needed:
                needed.update(node.args)
        return [node for node in self._nodes.values() if node in needed]

    def _node(self, *fields: Any) -> Node:
        if fields not in self._nodes:
            self._nodes[fields] = Node(*fields)
        return self._nodes[fields]

    def _operation(self, entry: object) -> Node:
        op, sources = _field(entry, "op"), _list(entry, "src")
        if not isinstance(op, str) or op not in _OPERANDS:
            raise _Malformed(f"the operation {op!r:.60} is unknown", f"use {', '.join(_OPERANDS)}")
        if len(sources) != _OPERANDS[op]:
            raise _Malformed(f"`{op}` has {len(sources)} operands, not {_OPERANDS[op]}")
        if op == "copy":
            return self._operand(sources[0])
        a, b = self._operand(sources[0]), self._operand(sources[1])
        if a.kind == b.kind == "number":
            value = a.id * b.id if op == "mul" else a.id + b.id if op == "add" else a.id - b.id
            return self._node("number", 1, True, value % P)
        common = op, max(a.dim, b.dim), a.is_uniform and b.is_uniform, 0, 0
        swapped = self._nodes.get((*common, (b, a))) if op != "sub" else None
        return swapped or self._node(*common, (a, b))

    def _operand(self, source: Any) -> Node:
        kind = str(_field(source, "type"))
        if kind == "tmp":
            if (id := _whole(source, "id")) not in self._temporaries:
                raise _Malformed(f"`tmp` {id} is read before it is written")
            return self._temporaries[id]
        if kind == "number":
            value = _field(source, "value")
            if type(value) is not int and not (isinstance(value, str) and _DECIMAL.fullmatch(value)):
                raise _Malformed(f"the number {value!r:.60} is not a decimal integer")
            return self._node("number", 1, True, int(value) % P)
        if kind in COLUMNS:
            id, columns = _whole(source, "id"), self._columns[kind]
            if id >= len(columns):
                raise _Malformed(
                    f"`{kind}` {id} is not among the {len(columns)} entries of `{COLUMNS[kind]}`"
                )
            if (dim := _dim(source, columns[id].dim)) != columns[id].dim:
                raise _Malformed(f"`{kind}` {id} has `dim` {dim}, and {columns[id].dim} in `{COLUMNS[kind]}`")
            return self._node(kind, dim, False, id, _whole(source, "prime", 0, -_MOST_ID))
        if kind in INPUTS:
            return self._node(kind, _dim(source), True, _whole(source, "id"))
        if kind == "Zi":
            if boundary := _whole(source, "boundaryId", 0):
                raise _Malformed(f"`Zi` has the `boundaryId` {boundary}", "use the one boundary, every row")
            return self._node(kind, 1, False)
        known = ", ".join(["tmp", "number", *COLUMNS, *INPUTS, "Zi"])
        raise _Malformed(f"the operand type {kind!r:.60} is unknown", f"use only {known}")
