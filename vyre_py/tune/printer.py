"""Writes steps as `.vyre` text."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.ir import nodes as n
from vyre_py.ir import typed as t
from vyre_py.ir.builtins import BUILTINS
from vyre_py.ir.numbers import Number
from vyre_py.ir.ops import AXIS_BUILTINS, NAMED_OPS, OPS, PLAIN_BUILTINS
from vyre_py.ir.types import BOOL, ValueType
from vyre_py.mir.nodes import Value
from vyre_py.mir.opcodes import Place
from vyre_py.mir.traits import GRID_IDS
from vyre_py.tune.dependences import Step

_BUILTIN_NAMES = {*BUILTINS, *NAMED_OPS, *AXIS_BUILTINS, *PLAIN_BUILTINS}


def literal(type: ValueType, value: Number) -> str:
    """A constant as text that has exactly this type and value."""
    if type.lanes > 1:
        return f"{type}({literal(type.element, value)})"
    if type is BOOL:
        return "true" if value else "false"
    if math.isnan(value):
        return f"{type}.NAN"
    if math.isinf(value):
        return f"{'-' * (value < 0)}{type}.INF"
    return f"{type}({float(value) if type.is_float else int(value)!r})"


def table_text(name: str, table: t.Storage) -> str:
    items = [literal(table.type.element, value) for value in table.values]
    for extent in reversed(table.type.shape or ()):
        items = [f"[{', '.join(items[start : start + extent])}]" for start in range(0, len(items), extent)]
    return f"const {name}: {table.type} = {items[0]};"


class StepPrinter:
    """New names start with `prefix`. The parameters, functions and tables that a text needs join `names`.

    The steps may run as a part of the grid: they take its first workgroup and the whole grid's size from the
    `u32` parameters `first_x` and `grid_x`, and so for y and z.
    """

    def __init__(
        self, kernel: CheckedKernel, scalars: list[Value], prefix: str, name_of: Callable[[t.Function], str]
    ) -> None:
        self._name_of = name_of
        self.prefix = prefix
        self.tables: dict[t.Storage, str] = {}
        self._kernel = kernel
        declared, values = kernel.function.parameters, iter(scalars)
        self.parameters = [prefix * (each.name in _BUILTIN_NAMES) + each.name for each in declared]
        keys = [next(values) if isinstance(each, t.Variable) else each for each in declared]
        self._names = dict(zip(keys, self.parameters, strict=True))

    def given(self, value: Value, names: set[str]) -> str:
        """A constant or a parameter."""
        if value.constant is not None:
            return literal(value.type, value.constant)
        names.add(self._names[value])
        return self._names[value]

    def step(self, step: Step, args: list[str], names: set[str]) -> str:
        """An expression, or a statement without its semicolon."""
        if step.op == "call":
            names.add(callee := self._name_of(step.data.source))
            given = iter(args)
            operands = [
                self._place(each.storage, [*itertools.islice(given, len(each.guards))], names)
                if isinstance(each, Place)
                else next(given)
                for each in step.data.layout
            ]
            return f"{callee}({', '.join(operands)})"
        if op := OPS.get(step.op):
            if op.symbol is None:
                return f"{op.name}({', '.join(args)})"
            return f" {op.symbol} ".join(args) if len(args) == 2 else f"{op.symbol}({args[0]})"
        match step.op:
            case "load" | "store":
                return self._access(step, args, names)
            case "builtin":
                return self._builtin(step.data[0], step.data[1], names)
            case "length":
                return f"len({self._place(step.data, [], names)})"
            case "convert" | "vector":
                return f"{step.result.type}({', '.join(args)})"
            case "bitcast":
                return f"bitcast({step.result.type}, {args[0]})"
            case "lane":
                return f"({args[0]})[{args[1]}]"
            case "assert":
                site = self._kernel.all_sites[step.data]
                text = n.Text(site.texts[0])
                return f"trap({text})" if site.kind == "trap" else f"assert({args[0]}, {text})"
        pieces = [piece.replace("{", "{{").replace("}", "}}") for piece in step.data.node.pieces]
        return f"print({', '.join([str(n.Text('{}'.join(pieces))), *args])})"

    def _place(self, storage: t.Storage, indices: list[str], names: set[str]) -> str:
        name = self._names.get(storage)
        name = name or self.tables.setdefault(storage, f"{self.prefix}{len(self.tables)}_{storage.name}")
        names.add(name)
        return name + "".join(f"[{index}]" for index in indices)

    def _access(self, step: Step, args: list[str], names: set[str]) -> str:
        *outer, index, value = args
        row, lanes = self._place(step.data.layout[0].storage, outer, names), step.args[-1].type.lanes
        if step.op == "store":
            return f"store({row}, {index}, {value})" if lanes > 1 else f"{row}[{index}] = {value}"
        if step.data.node.fill:
            return f"load_or({row}, {index}, {value})"
        return f"load({row}, {index}, {lanes})" if lanes > 1 else f"{row}[{index}]"

    def _builtin(self, name: str, axis: int, names: set[str]) -> str:
        letter = "xyz"[axis]
        if name not in GRID_IDS:
            return f"{name}.{letter}" if name in AXIS_BUILTINS else name
        names.add(parameter := f"{self.prefix}{'grid' if name == 'num_workgroups' else 'first'}_{letter}")
        if name == "num_workgroups":
            return f"u64({parameter})"
        workgroup, extent = (
            f"u64({parameter} + u32(workgroup_id.{letter}))",
            self._kernel.signature.workgroup[axis],
        )
        return f"{workgroup} * {extent} + local_id.{letter}" if name == "global_id" else workgroup
