"""Rewrites an expression as a few sums of products, each of which is reduced once.

Additions, subtractions and products with row-independent values are multiplied out from the top, so a Horner
chain becomes a sum over powers of its challenge. What is used twice, and each side of a product of two
row-dependent values, is a sum of its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from vyre_py.kernels.air.expression import Node
from vyre_py.kernels.air.table import Entry, Table
from vyre_py.kernels.goldilocks import P

Monomial = tuple[tuple[Entry, int], ...]
"""A product of powers of row-independent values."""
Factors = tuple[Node, ...]
"""One row-dependent value, or two to be multiplied."""

_MOST_BASES = 2


class Sum(NamedTuple):
    constant: Entry
    groups: dict[Entry, dict[Factors, int]]
    """Under each coefficient, the terms that share it, with the integer that multiplies each."""


def as_sums(nodes: list[Node], table: Table) -> dict[Node, Sum]:
    """The result and the operations that it needs as values, each after those that it uses."""
    expander = _Expander(nodes, table)
    sums, wanted = {}, {nodes[-1]}
    for node in reversed(nodes):
        if node in wanted and (node.args or node is nodes[-1]):
            sums[node] = expander.expand(node)
            wanted.update(factor for terms in sums[node].groups.values() for term in terms for factor in term)
    return dict(reversed(sums.items()))


def _is_integer_multiple(node: Node) -> bool:
    return node.kind == "mul" and any(arg.kind == "number" for arg in node.args)


class _Expander:
    def __init__(self, nodes: list[Node], table: Table) -> None:
        self._table = table
        self._entries: dict[Node, Entry] = {}
        for node in nodes:
            if node.is_uniform:
                self._entries[node] = self._entry(node)
        # An integer multiple costs nothing inside a sum, so each of its users takes the operand instead.
        self._uses = Counter({nodes[-1]: 1})
        for node in reversed(nodes):
            for arg in node.args:
                self._uses[arg] += self._uses[node] if _is_integer_multiple(node) else 1

    def _entry(self, node: Node) -> Entry:
        table = self._table
        if not node.args:
            return table.operand(node)
        a, b = (self._entries[arg] for arg in node.args)
        if node.kind == "mul":
            return table.product(a, b)
        return table.product(b, table.number(1 if node.kind == "add" else -1), a)

    def expand(self, root: Node) -> Sum:
        table = self._table
        constants: list[Entry] = []
        groups: dict[Entry, dict[Factors, int]] = defaultdict(dict)
        pending: list[tuple[Node, int, Monomial]] = [(root, 1, ())]
        while pending:
            node, integer, monomial = pending.pop()
            is_open = node is root or self._uses[node] == 1 or _is_integer_multiple(node)
            if node.is_uniform:
                scaled = table.product(table.number(integer), self._entries[node])
                constants.append(table.product(scaled, self._value(monomial)))
            elif is_open and node.kind in ("add", "sub"):
                pending.append((node.args[1], integer if node.kind == "add" else -integer, monomial))
                pending.append((node.args[0], integer, monomial))
            elif is_open and any(arg.is_uniform for arg in node.args):
                rest, scale = sorted(node.args, key=lambda arg: arg.is_uniform)
                entry = self._entries[scale]
                if entry.number is None:
                    pending.append((rest, integer, self._times(monomial, entry)))
                else:
                    pending.append((rest, integer * entry.number % P, monomial))
            else:
                terms = groups[self._value(monomial)]
                factors = node.args if is_open and node.args else (node,)
                terms[factors] = (terms.get(factors, 0) + integer) % P
        kept = {key: {term: k for term, k in terms.items() if k} for key, terms in groups.items()}
        return Sum(table.sum(constants), {key: terms for key, terms in kept.items() if terms})

    def _times(self, monomial: Monomial, base: Entry) -> Monomial:
        powers = dict(monomial)
        if base not in powers and len(powers) == _MOST_BASES:
            powers = {self._value(monomial): 1}
        powers[base] = powers.get(base, 0) + 1
        return tuple(powers.items())

    def _value(self, monomial: Monomial) -> Entry:
        value = self._table.one
        for base, exponent in monomial:
            value = self._table.product(value, self._table.power(base, exponent))
        return value
