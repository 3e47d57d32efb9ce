"""Numbers and constant expressions in PTX text."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vyre_py.simulator.decoding.errors import malformed, quoted
from vyre_py.simulator.scalars import WARP_SIZE, Type

_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9][0-9]{0,19})(U?)")
_HEX_FLOAT = re.compile(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
_DECIMAL_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_EXPRESSION = re.compile(r"[\w\s()+\-*/<>&|^~]{1,200}", re.ASCII)
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.LShift: lambda a, b: a << b % 64,
    ast.RShift: lambda a, b: a >> b % 64,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


class _Integer(NamedTuple):
    """A constant has 64 bits. Whether it is unsigned decides how it is divided and shifted."""

    bits: int
    unsigned: bool

    def read(self, unsigned: bool) -> int:
        bits = self.bits % 2**64
        return bits if unsigned or bits < 2**63 else bits - 2**64


def integer(text: str) -> int:
    """The value of an integer literal or of a constant expression."""
    text = text.strip()
    try:
        if literal := _literal(text.removeprefix("-")):
            return -literal.bits if text[0] == "-" else literal.bits
        if _EXPRESSION.fullmatch(text):
            # Python's operators bind as PTX's do. Its literals differ, so each is made a name.
            python = re.sub(r"\w+", r"_\g<0>", " ".join(text.split()))
            return _evaluate(ast.parse(python, mode="eval").body).read(unsigned=False)
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        pass
    raise malformed(f"{quoted(text)} is not an integer of at most 64 bits")


def _literal(text: str) -> _Integer | None:
    if text == "WARP_SZ":
        return _Integer(WARP_SIZE, unsigned=False)
    if not (match := _INTEGER.fullmatch(text)):
        return None
    digits, suffix = match.groups()
    value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    return _Integer(value, bool(suffix) or value >= 2**63) if value < 2**64 else None


def _evaluate(node: ast.expr) -> _Integer:
    if isinstance(node, ast.BinOp):
        left, right = _evaluate(node.left), _evaluate(node.right)
        is_shift = isinstance(node.op, ast.LShift | ast.RShift)
        unsigned = left.unsigned or (right.unsigned and not is_shift)
        return _Integer(_OPERATORS[type(node.op)](left.read(unsigned), right.read(unsigned)), unsigned)
    if isinstance(node, ast.UnaryOp):
        operand = _evaluate(node.operand)
        unsigned = operand.unsigned or isinstance(node.op, ast.Invert)
        return _Integer(_OPERATORS[type(node.op)](operand.bits), unsigned)
    if isinstance(node, ast.Name) and (literal := _literal(node.id[1:])):
        return literal
    raise ValueError(node)


def literal_bits(text: str, type: Type) -> int:
    """The bits of the literal `text` where a value of `type` is wanted."""
    if match := _HEX_FLOAT.fullmatch(text):
        digits = match[2] or match[3]
        width = len(digits) * 4
        bits = int(digits, 16) ^ (bool(match[1]) << (width - 1))
        if width == type.bits and type.kind in ("f", "b"):
            return bits
        return _float_bits(np.array(bits, f"u{width // 8}").view(f"f{width // 8}").item(), text, type)
    if _DECIMAL_FLOAT.fullmatch(text):
        return _float_bits(float(text), text, type)
    value = integer(text)
    if type.name in ("f32", "f64") and value:
        raise malformed(f"{quoted(text)} is an integer, where .{type.name} is wanted", "write it as a float")
    return int(value != 0) if type.kind == "pred" else value % 2**type.bits


def _float_bits(value: float, text: str, type: Type) -> int:
    if type.name not in ("f32", "f64", "b32", "b64"):
        raise malformed(f"{quoted(text)} is a float, where .{type.name} is wanted")
    with np.errstate(all="ignore"):
        return int(np.array(value).astype(f"f{type.size}").view(type.storage))
