"""Struct types, laid out as C and NumPy lay them out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import attrs

from vyre_py.ir.numbers import round_up
from vyre_py.ir.types import F32, F64, ValueType

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_SCALARS = 256
_WIDEST_ACCESS = 16


class Field(NamedTuple):
    name: str
    type: ValueType
    offset: int
    first: int
    """Its first scalar, among those of the struct."""


class Scalar(NamedTuple):
    """A scalar field at any depth, or one lane of a vector field."""

    type: ValueType
    offset: int = 0
    path: str = ""
    """As it is written after the struct: `.pos[1]`."""

    def within(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view of this scalar in each element."""
        import numpy as np

        layout: Any = {"names": ["it"], "formats": [self.type.dtype], "offsets": [self.offset]}
        view: NDArray[Any] = array.view(np.dtype(layout | {"itemsize": array.itemsize}))["it"]
        return view


@attrs.frozen(eq=False, repr=False, kw_only=True)
class StructType(ValueType):
    """Made by `struct_type`, so that those with the same name and fields are one instance."""

    fields: tuple[Field, ...]
    scalars: tuple[Scalar, ...]
    is_packed: bool
    field_alignment: int
    """Divides its offset in a struct that is not packed."""

    @property
    def alignment(self) -> int:
        # More than C asks for, but every slice of an allocation has it, and it allows wide accesses.
        return min(self.size & -self.size, _WIDEST_ACCESS)

    @property
    def is_complex(self) -> bool:
        named = [field[:2] for field in self.fields]
        return any(named == [("real", part), ("imag", part)] for part in (F32, F64))

    @property
    def dtype(self) -> np.dtype[Any]:
        import numpy as np

        if self.is_complex:
            return np.dtype(f"c{self.size}")
        formats = [(name, type.dtype, (type.lanes,) * (type.lanes > 1)) for name, type, *_ in self.fields]
        return np.dtype(formats, align=not self.is_packed)

    def __reduce__(self) -> tuple[Any, ...]:
        return struct_type, (self.name, [field[:2] for field in self.fields], self.is_packed)


def scalars_of(type: ValueType) -> tuple[Scalar, ...]:
    if isinstance(type, StructType):
        return type.scalars
    if type.lanes == 1:
        return (Scalar(type),)
    return tuple([Scalar(type.element, k * type.element.size, f"[{k}]") for k in range(type.lanes)])


_known: WeakValueDictionary[object, StructType] = WeakValueDictionary()


def struct_type(name: str, members: Iterable[tuple[str, ValueType]], is_packed: bool = False) -> StructType:
    members = tuple(members)
    fields: list[Field] = []
    scalars: list[Scalar] = []
    end, widest = 0, 1
    for member, type in members:
        natural = type.field_alignment if isinstance(type, StructType) else type.element.size
        alignment = 1 if is_packed else natural
        offset = round_up(end, alignment)
        fields.append(Field(member, type, offset, len(scalars)))
        scalars += [Scalar(s.type, offset + s.offset, f".{member}{s.path}") for s in scalars_of(type)]
        end, widest = offset + type.size, max(widest, alignment)
    made = StructType(
        name,
        "struct",
        8 * round_up(end, widest),
        fields=tuple(fields),
        scalars=tuple(scalars),
        is_packed=is_packed,
        field_alignment=widest,
    )
    return _known.setdefault((name, members, is_packed), made)


COMPLEX = {
    part: struct_type(f"complex{2 * part.bits}", [("real", part), ("imag", part)]) for part in (F32, F64)
}
"""By the type of their parts."""
