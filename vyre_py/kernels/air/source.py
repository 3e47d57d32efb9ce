"""Writes an expression as a vyre kernel with one thread for each row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from vyre_py import Program, load
from vyre_py.kernels.air.algebra import Factors, Sum, as_sums
from vyre_py.kernels.air.body import Body
from vyre_py.kernels.air.expression import COLUMNS, Node
from vyre_py.kernels.air.table import ENTRY_WORDS, Entry, Table
from vyre_py.kernels.goldilocks import P

THREADS = 128
MIN_WORKGROUPS = 1
"""Lets a thread have all 255 registers. With 3 it has 168, at the risk of a spill that no cut cures."""

Element = tuple[str, ...]
"""The expressions of a value's one or three coefficients, which need not be canonical."""


class RowKernel(NamedTuple):
    program: Program
    threads: int
    columns: list[tuple[str, int, int]]
    """The kind, id and dim of each buffer before `zi`, `table` and `q`."""
    table: Table


def table_kernel() -> Program:
    return load(Path(__file__).with_name("fill_table.vyre"))


def row_kernel(nodes: list[Node], n_bits: int, blowup_bits: int, algebra: bool) -> RowKernel:
    """For arrays of the right shapes every access is in range, so it needs no bounds checks."""
    rows = 1 << n_bits + blowup_bits
    writer = _Writer(rows, blowup_bits)
    result = writer.by_sums(nodes) if algebra else writer.as_written(nodes)
    columns = sorted({(node.kind, node.id, node.dim) for node in nodes if node.kind in COLUMNS})
    parameters = [f"{kind}_{id}: in u64[]" for kind, id, _ in columns]
    parameters += ["zi: in u64[]", "table: in u64[] align(16)", "q: out u64[]"]
    threads = min(rows, THREADS)
    head = f"kernel air({', '.join(parameters)}) workgroup({threads}) min_workgroups({MIN_WORKGROUPS}) {{"
    # From a 32-bit row, one instruction makes a column's address.
    head += "\n    let row = u64(u32(global_id.x));\n"
    stores = [
        f"    q[row + {k * rows}] = gl_canonical({c});\n" for k, c in enumerate((*result, "0", "0")[:3])
    ]
    tail = "".join(stores) + '}\n\nimport std.goldilocks;\nimport "table.vyre";\n'
    return RowKernel(writer.body.between(head, tail), threads, columns, writer.table)


class _Writer:
    def __init__(self, rows: int, blowup_bits: int) -> None:
        self.body = Body()
        self.table = Table()
        self._call = self.body.call
        self._rows = rows
        self._blowup_bits = blowup_bits
        self._values: dict[Node, Element] = {}

    def _value(self, node: Node) -> Element:
        if node not in self._values:
            self._values[node] = self._operand(node)
        return self._values[node]

    def _operand(self, node: Node) -> Element:
        if node.is_uniform:
            return self._constant(self.table.operand(node))
        if node.kind == "Zi":
            return ("zi[row]",)
        row, body = "row", self.body
        if shift := (node.prime << self._blowup_bits) % self._rows:
            row = body.operator("&", body.operator("+", row, str(shift)), str(self._rows - 1))
        indices = [body.operator("+", row, str(k * self._rows)) if k else row for k in range(node.dim)]
        return tuple(f"{node.kind}_{node.id}[{index}]" for index in indices)

    def _constant(self, entry: Entry) -> Element:
        if entry.number is not None:
            return (str(entry.number),)
        return tuple(f"table[{entry.position * ENTRY_WORDS + k}]" for k in range(entry.dim))

    def _combine(self, op: str, a: Element, b: Element) -> Element:
        """A sum or a difference."""
        if op == "add" and (len(a) < len(b) or (len(a) == len(b) and _is_canonical(a[0]))):
            a, b = b, a
        if len(a) == len(b) == 3 and not _is_canonical(b[0]):
            return self._call(f"gl3_{op}_loose", *a, *b, count=3)
        padded = (*a, "0", "0")[: max(len(a), len(b))]
        changed = [
            self._call(f"gl_{op}_{'bounded' if _is_canonical(y) else 'loose'}", x, y)[0]
            for x, y in zip(padded, b, strict=False)
        ]
        return (*changed, *padded[len(b) :])

    def as_written(self, nodes: list[Node]) -> Element:
        for node in nodes:
            if node.args:
                a, b = sorted(map(self._value, node.args), key=len, reverse=True)
                if node.kind != "mul":
                    self._values[node] = self._combine(node.kind, *map(self._value, node.args))
                elif len(b) == 3:
                    self._values[node] = self._call("gl3_mul_loose", *a, *b, count=3)
                else:
                    self._values[node] = tuple(self._call("gl_mul_loose", x, *b)[0] for x in a)
        return self._value(nodes[-1])

    def by_sums(self, nodes: list[Node]) -> Element:
        value: Element = ()
        for node, terms in as_sums(nodes, self.table).items():
            self._values[node] = value = self._sum(terms)
        return value

    def _sum(self, terms: Sum) -> Element:
        """Terms that share a coefficient are added first, and then the coefficients of each value."""
        table = self.table
        coefficients: dict[Element, list[Entry]] = defaultdict(list)
        products: list[tuple[Element, Element]] = []
        for coefficient, group in terms.groups.items():
            if coefficient is table.one:
                products, scaled = self._split(group, 1)
                for value, number in scaled:
                    coefficients[value].append(number)
                continue
            integer = _common_integer(group)
            value = self._accumulate(table.zero, *self._split(group, integer))
            coefficients[value].append(table.product(table.number(integer), coefficient))
        return self._accumulate(
            terms.constant, products, [(v, table.sum(c)) for v, c in coefficients.items()]
        )

    def _split(
        self, group: dict[Factors, int], divisor: int
    ) -> tuple[list[tuple[Element, Element]], list[tuple[Element, Entry]]]:
        """A group over `divisor`, as plain products and as values with their integers."""
        products, scaled, inverse = [], [], pow(divisor, -1, P)
        for factors, integer in group.items():
            values, integer = [self._value(factor) for factor in factors], integer * inverse % P
            if len(values) == 1:
                scaled.append((values[0], self.table.number(integer)))
            elif integer == 1:
                products.append((values[0], values[1]))
            else:
                product = self._delayed(("0",), [(values[0], values[1])], [])
                scaled.append((product, self.table.number(integer)))
        return products, scaled

    def _accumulate(
        self, constant: Entry, products: list[tuple[Element, Element]], scaled: list[tuple[Element, Entry]]
    ) -> Element:
        """The constant, plus the products, plus each value times its coefficient: reduced once."""
        added = [value for value, coefficient in scaled if coefficient.number == 1]
        taken = [value for value, coefficient in scaled if coefficient.number == P - 1]
        scaled = [
            (value, coefficient) for value, coefficient in scaled if coefficient.number not in (0, 1, P - 1)
        ]
        if constant.number != 0:
            added.append(self._constant(constant))
        added.sort(key=len, reverse=True)
        total = added.pop(0) if added else ("0",)
        if products or scaled:
            total = self._delayed(total, products, scaled)
        for op, values in ("add", added), ("sub", taken):
            for value in values:
                total = self._combine(op, total, value)
        return total

    def _delayed(
        self,
        start: Element,
        products: Sequence[tuple[Element, Element]],
        scaled: Iterable[tuple[Element, Entry]],
    ) -> Element:
        sums = tuple(self._call("gl_wide", value)[0] for value in (*start, "0", "0")[:3])
        untouched = sums[1:]
        for value, coefficient in scaled:
            if coefficient.dim == 1:
                sums = self._multiply_add(sums, value, self._constant(coefficient))
            else:
                function = "air_mac" if len(value) == 3 else "air_mac_base"
                sums = self._call(function, *sums, *value, "table", str(coefficient.position), count=3)
        for a, b in products:
            sums = self._multiply_add(sums, a, b)
        if sums[1:] == untouched:
            return (*self._call("gl_reduce_loose", sums[0]), *start[1:])
        return self._call("gl3_reduce_loose", *sums, count=3)

    def _multiply_add(self, sums: Element, a: Element, b: Element) -> Element:
        a, b = sorted((a, b), key=len, reverse=True)
        if len(a) == 1:
            return (*self._call("gl_mac", sums[0], *a, *b), *sums[1:])
        return self._call("gl3_mac" if len(b) == 3 else "gl3_mac_scaled", *sums, *a, *b, count=3)


def _is_canonical(text: str) -> bool:
    return text.isdigit() or text.startswith("table[")


def _common_integer(group: dict[Factors, int]) -> int:
    """What to move from a group to its coefficient: a lone term's integer, or the sign of its products."""
    first = max(group, key=len)
    return group[first] if len(group) == 1 or group[first] == P - 1 else 1
