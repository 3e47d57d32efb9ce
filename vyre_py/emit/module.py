"""The text of an LLVM module: its globals, its metadata and its functions."""

from __future__ import annotations

from collections.abc import Callable

from vyre_py.gate.kernels import ARRAY_ALIGNMENT
from vyre_py.ir import typed as t
from vyre_py.ir.numbers import to_bits

_ATTRIBUTES = (
    "attributes #0 = { nounwind willreturn memory(none) }",
    "attributes #1 = { nounwind convergent }",
    "attributes #2 = { nounwind willreturn memory(inaccessiblemem: readwrite) }",
    "!0 = !{}",
    '!1 = !{!"llvm.loop.unroll.disable"}',
)


class ModuleWriter:
    def __init__(self, triple: str) -> None:
        self.triple = triple
        self._globals: dict[object, str] = {}
        self._declarations: list[str] = []

    def declare(self, text: str) -> None:
        self._declarations.append(text)

    def global_for(self, key: object, definition: Callable[[str], str]) -> str:
        """The name of the global that stands for `key`, which is defined once. No kernel has such a name."""
        if key not in self._globals:
            self._globals[key] = name = f"@__vyre_{len(self._globals)}"
            self.declare(definition(name))
        return self._globals[key]

    def table(self, table: t.Storage, space: str = "") -> str:
        def definition(name: str) -> str:
            element = table.type.element
            data = b"".join(
                to_bits(element, value).to_bytes(element.size, "little") for value in table.values
            )
            content = f'[{len(data)} x i8] c"\\{data.hex(chr(92))}"'
            return f"{name} = internal {space} constant {content}, align {ARRAY_ALIGNMENT}"

        return self.global_for(table, definition)

    def rolled_loop(self) -> str:
        """New metadata for a loop that neither LLVM nor ptxas may unroll."""
        return self.metadata(f"distinct !{{{self._next_metadata()}, !1}}")

    def metadata(self, node: str) -> str:
        name = self._next_metadata()
        self.declare(f"{name} = {node}")
        return name

    def _next_metadata(self) -> str:
        return f"!{2 + len(self._declarations)}"  # !0 and !1 are in _ATTRIBUTES.

    def text(self) -> str:
        return "\n".join([f'target triple = "{self.triple}"', "", *self._declarations, "", *_ATTRIBUTES, ""])
