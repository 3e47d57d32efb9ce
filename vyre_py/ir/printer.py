"""Prints syntax nodes as `.vyre` text."""

from __future__ import annotations

from collections.abc import Sequence

from vyre_py.ir import nodes as n
from vyre_py.ir.ops import PRECEDENCE

INDENT = "    "
ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "r": "\r", "t": "\t"}
"""What may follow a backslash in a text, besides `u{hex}`."""

_ESCAPED = {character: "\\" + letter for letter, character in ESCAPES.items()}
_COMPARISON = PRECEDENCE["=="]
_PREFIX = max(PRECEDENCE.values()) + 1
_ATOM = _PREFIX + 1

_Piece = str | n.Node
Line = tuple[str, n.Node | None]
"""With the statement that starts on it; for an arm of an `if`, the condition."""


def print_node(root: n.Node) -> str:
    if isinstance(root, n.Program):
        return _program(root)
    if isinstance(root, (n.Stmt, n.Function, n.Kernel, n.Import)):
        return "\n".join(text for text, _ in print_lines(root))
    text: list[str] = []
    pending: list[_Piece] = [root]
    while pending:
        piece = pending.pop()
        if isinstance(piece, str):
            text.append(piece)
        else:
            pending += _pieces(piece)[::-1]
    return "".join(text)


def _program(program: n.Program) -> str:
    lines: list[str] = []
    after_definition = False
    for item in program.items:
        is_definition = isinstance(item, (n.Function, n.Kernel))
        if lines and (is_definition or after_definition):
            lines.append("")
        lines.append(print_node(item))
        after_definition = is_definition
    return "".join(line + "\n" for line in lines)


def print_lines(node: n.Node, indent: str = "") -> list[Line]:
    blocks = _blocks(node)
    if isinstance(node, n.TypeAlias) and isinstance(node.type, n.Struct):
        return [(f"{indent}{node.type}", node)]
    if not blocks:
        return [(f"{indent}{_simple_statement(node)};", node)]
    lines: list[Line] = []
    for position, (head, start, body) in enumerate(blocks):
        lines.append((f"{indent}{'} ' if position else ''}{head} {{", start))
        for statement in body:
            lines += print_lines(statement, indent + INDENT)
    return [*lines, (indent + "}", None)]


def _blocks(node: n.Node) -> list[tuple[str, n.Node | None, n.Block]]:
    """For each block of a compound statement: its heading, the node of that line, and its body."""
    match node:
        case n.If(arms, otherwise):
            first = "const " * node.is_const
            blocks = [
                (f"{'else ' if k else first}if {arm.condition}", arm.condition, arm.body)
                for k, arm in enumerate(arms)
            ]
            return [*blocks, ("else", None, otherwise)] if otherwise else [*blocks]
        case n.For(name, start, stop, step, unroll, body):
            prefix = f"unroll({unroll}) " if isinstance(unroll, n.Expr) else "unroll " * unroll
            return [(f"{prefix}for {name} in {start}..{stop}{_after(' step ', step)}", node, body)]
        case n.While(condition, body):
            return [(f"while {condition}", node, body)]
        case n.Function(name, parameters, results, body):
            arrow = f" -> {_group(results)}" if results else ""
            inferred = f"[{_list(node.inferred)}]" if node.inferred else ""
            return [(f"fn {name}{inferred}({_list(parameters)}){arrow}", None, body)]
        case n.Kernel(name, parameters, attributes, body):
            declared = _list([_kernel_parameter(parameter) for parameter in parameters])
            return [(" ".join([f"kernel {name}({declared})", *map(str, attributes)]), None, body)]
    return []


def _kernel_parameter(node: n.Parameter) -> str:
    """An N-d array's axes stand in one pair of brackets."""
    type = node.type
    if len(type.extents) < 2 or any(extent is None for extent in type.extents):
        return str(node)
    return str(node).replace(str(type), f"{n.TypeName(type.name, type.args)}[{_list(type.extents)}]", 1)


def _simple_statement(node: n.Node) -> str:
    match node:
        case n.Declare(keyword, names, type, value):
            return f"{keyword} {_group(names)}{_after(': ', type)}{_after(' = ', value)}"
        case n.Assign(target, symbol, value):
            return f"{target} {symbol or ''}= {value}"
        case n.Evaluate(value):
            return str(value)
        case n.Const(name, type, value):
            return f"const {name}{_after(': ', type)} = {value}"
        case n.TypeAlias(name, type):
            return f"type {name} = {type}"
        case n.Import(target, name, bindings):
            return (
                f"import {target}"
                + f" as {name}" * bool(name)
                + f" with ({_list(bindings)})" * bool(bindings)
            )
        case n.Return(values):
            return f"return {_group(values)}" if values else "return"
    return "break" if isinstance(node, n.Break) else "continue"


def _after(prefix: str, node: n.Node | None) -> str:
    return "" if node is None else f"{prefix}{node}"


def _list(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def _group(items: Sequence[object]) -> str:
    return str(items[0]) if len(items) == 1 else f"({_list(items)})"


def _pieces(node: n.Node) -> list[_Piece]:
    match node:
        case n.Name(name):
            return [name]
        case n.Binary(symbol, left, right):
            level = PRECEDENCE[symbol]
            return [*_bound(left, level + (level == _COMPARISON)), f" {symbol} ", *_bound(right, level + 1)]
        case n.Literal(value, suffix):
            return [_number(value) + (suffix or "")]
        case n.Call(name, args):
            return [name + "(", *_commas(args), ")"]
        case n.Index(base, index):
            return [*_bound(base, _ATOM), "[", index, "]"]
        case n.Member(owner, name):
            return [f"{owner}.{name}"]
        case n.Field(base, name):
            # A point after a number would become a part of it.
            return [*_bound(base, _ATOM + isinstance(base, n.Literal)), f".{name}"]
        case n.Struct(name, fields, is_packed):
            return [f"struct {name}{' packed' * is_packed} {{ ", *[f"{field}; " for field in fields], "}"]
        case n.Unary(symbol, operand):
            # A minus directly before a literal would become a part of it.
            joins = symbol == "-" and isinstance(operand, n.Literal)
            return [symbol, *_bound(operand, _ATOM + 1 if joins else _PREFIX)]
        case n.Text(value):
            return [
                '"',
                *(_ESCAPED.get(c, c if c.isprintable() else f"\\u{{{ord(c):x}}}") for c in value),
                '"',
            ]
        case n.Binding(name, value):
            return [f"{name} = ", value]
        case n.Table(items):
            return ["[", *_commas(items), "]"]
        case n.TypeName(name, args, extents):
            head = n.Call(name, args) if args else name
            return [head, *("[]" if extent is None else f"[{extent}]" for extent in extents)]
        case n.Parameter(name, access, type, facts):
            stated = [str(fact) if fact.args else fact.name for fact in facts]
            return [" ".join(filter(None, [f"{name}:", access, str(type), *stated]))]
    return [str(n.If((node,)))] if isinstance(node, n.Arm) else []


def _number(value: bool | int | float) -> str:
    if isinstance(value, int) and value.bit_length() > 64:
        return hex(value)
    return repr(value).lower()


def _bound(node: n.Expr, level: int) -> list[_Piece]:
    """`node`, in brackets if it binds less tightly than `level`."""
    if isinstance(node, n.Binary):
        own = PRECEDENCE[node.symbol]
    else:
        is_negative = isinstance(node, n.Literal) and _number(node.value).startswith("-")
        own = _PREFIX if is_negative or isinstance(node, n.Unary) else _ATOM
    return ["(", node, ")"] if own < level else [node]


def _commas(items: Sequence[n.Expr]) -> list[_Piece]:
    pieces: list[_Piece] = [piece for item in items for piece in (", ", item)]
    return pieces[1:]
