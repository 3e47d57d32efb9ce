"""Generates generic functions, `const if` and imports.

Every device shares the gate, so comparing them cannot show that it bound a name wrongly. A body therefore
keeps its concrete types, and asserts what it was given: the gate refuses the program if it has anything else.
"""

from __future__ import annotations

import attrs

from vyre_py.ir.types import U64, ValueType
from vyre_py.testing.fuzzing import values
from vyre_py.testing.fuzzing.draft import Draft, Varies
from vyre_py.testing.fuzzing.expressions import any_type, expression

DEAD = "undeclared(1 + true);"
"""What only the dead arm of a `const if` can hold."""


@attrs.define
class Header:
    """Spells a function's types, some of them by names that a call infers."""

    d: Draft
    percent: int
    inferred: dict[str, object] = attrs.Factory(dict)
    checks: list[str] = attrs.Factory(list)

    def spell(self, meaning: ValueType | int) -> str:
        if not self.d.choose.chance(self.percent):
            return str(meaning)
        known = [name for name, other in self.inferred.items() if other == meaning]
        name = self.d.choose.pick([*known, self.d.fresh("G")])
        if name not in known:
            self.inferred[name] = meaning
            self.checks.append(f"{name} == {meaning}")
        return name

    def value_type(self, type: ValueType) -> str:
        if self.d.choose.chance(self.percent // 2):
            return f"vec({self.spell(type.element)}, {self.spell(type.lanes)})"
        return self.spell(type)

    def compile_time(self) -> list[tuple[str, str]]:
        """Some parameters, each with its argument."""
        d, pairs = self.d, []
        while d.choose.chance(self.percent // 2):
            name, number = d.fresh("G"), d.choose.below(9)
            kind, argument, check = d.choose.pick(
                [
                    ("const", f"{number} + 1", f"{name} == {number + 1}"),
                    ("const", f'"{number}"', f'{name} == "{number}" && {name} != ""'),
                    ("type", type := str(any_type(d)), f"{name} == {type}"),
                    ("fn", "min", f"{name}({number}, 9) == {number}"),
                ]
            )
            pairs.append((f"{name}: {kind}", argument))
            self.checks.append(check)
        return pairs

    def names(self) -> str:
        return f"[{', '.join(self.inferred)}]" if self.inferred else ""

    def assertions(self) -> list[str]:
        return [f'    static_assert({check}, "it is bound wrongly");' for check in self.checks]


def const_if_head(d: Draft) -> str:
    """Up to the arm that is taken."""
    type = any_type(d)
    truth = d.choose.pick(
        [f"{type}.LANES == {type.lanes}", f"{type} == {type}", f"subgroup_size == {d.options.subgroup_size}"]
    )
    dead = f"const if !({truth}) {{ {DEAD} }} else"
    return d.choose.pick([f"const if {truth}", dead, f"{dead} if {truth}"])


def imported_call(d: Draft) -> None:
    """Of the standard library, as it is or with a function replaced."""
    word, values_given = d.choose.pick([("field", ""), ("altered", " with (gl_canonical = reverse_bits)")])
    name = f"{d.name}_{word}"
    d.items[name] = f"import std.goldilocks as {name}{values_given};"
    operands = [expression(d, U64, Varies.BY_LANE, 0) for _ in range(2)]
    d.spend(20)
    values.bind(d, f"{name}.{d.choose.pick(('gl_add', 'gl_sub', 'gl_mul'))}({', '.join(operands)})", U64)
