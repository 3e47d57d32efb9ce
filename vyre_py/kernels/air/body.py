"""A long run of `let` statements, made as text and as syntax at once: parsing the text would take seconds."""

from __future__ import annotations

from pathlib import Path

from vyre_py import Program, parse
from vyre_py.errors import Source
from vyre_py.ir import nodes as n

_NAME = str(Path(__file__).with_name("<air>"))
"""Its imports start from this folder."""


class Body:
    """An operand is a name, a number, or in a call `buffer[operand]`. Equal statements are made once."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._statements: list[n.Stmt] = []
        self._names: dict[str, tuple[str, ...]] = {}
        self._operands = _Operands()

    def call(self, function: str, *args: str, count: int = 1) -> tuple[str, ...]:
        args = tuple([self._loaded(arg) if arg[-1] == "]" else arg for arg in args])
        text = f"{function}({', '.join(args)})"
        if text not in self._names:
            self._let(text, n.Call(function, tuple([self._operands[arg] for arg in args])), count)
        return self._names[text]

    def operator(self, symbol: str, left: str, right: str) -> str:
        text = f"{left} {symbol} {right}"
        if text not in self._names:
            self._let(text, n.Binary(symbol, self._operands[left], self._operands[right]), 1)
        return self._names[text][0]

    def between(self, head: str, tail: str) -> Program:
        """The program whose first kernel has these statements after its first, at which `head` ends."""
        kernel, *rest = parse(head + tail, _NAME).items
        assert isinstance(kernel, n.Kernel)
        body = (kernel.body[0], *self._statements, *kernel.body[1:])
        kernel = n.Kernel(kernel.name, kernel.parameters, kernel.attributes, body)
        return Program.parsed_from(Source(_NAME, head + "".join(self._lines) + tail), (kernel, *rest))

    def _loaded(self, text: str) -> str:
        if text not in self._names:
            buffer, _, index = text.removesuffix("]").partition("[")
            self._let(text, n.Index(self._operands[buffer], self._operands[index]), 1)
        return self._names[text][0]

    def _let(self, text: str, value: n.Expr, count: int) -> None:
        self._names[text] = names = tuple([f"v{len(self._lines)}_{k}" for k in range(count)])
        declared = names[0] if count == 1 else f"({', '.join(names)})"
        self._lines.append(f"    let {declared} = {text};\n")
        self._statements.append(n.Declare("let", names, None, value))


class _Operands(dict[str, n.Expr]):
    def __missing__(self, text: str) -> n.Expr:
        self[text] = operand = n.Literal(int(text)) if text.isdigit() else n.Name(text)
        return operand
