"""PTX as a list of statements, from which the same text can be written again.

Nothing is refused here: judging the text is the assembler's job.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

COMMENT_OR_STRING = r'//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*"?'
IDENTIFIER = r"[A-Za-z_$%][\w$]*+"
INTEGER = r"(?:0[xX][0-9a-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9][0-9]{0,19})U?\b"
_SIGNED_INTEGER = re.compile(rf"(-?)\s*({INTEGER})")

# These are compiled when they are first used, since a process that loads cached PTX needs none of them.
_STATEMENT = rf"""(?x) \s*+ (?P<text>
    (?P<label>{IDENTIFIER}) \s*+ :(?!:)
  | (?: @ \s*+ (?P<guard>!? \s*+ {IDENTIFIER}) \s*+ )?
    (?P<opcode>[a-z][\w.:]*+) (?P<operands>[^;]*+) ;?
  | (?P<unterminated>\.(?:loc|file|version|target|address_size)\b)
    (?P<words>(?> \s*+ (?: [0-9][\w.]* | "\ *" | (?:sm|compute)_\w+
                        | [,+] \s*+ (?:function_name\s+)? [\w$.]+ ) )*+)
  | (?P<directive>\.\w+)
    (?P<declared>(?> \.pragma[\s",]*+; | [^;{{}}=] )*+) (?: =[^;]*+ )? ;?
  | . | \Z
)"""
_OPERAND = r"(?>[^,{\[(]++|\{[^}]*+|\[[^\]]*+|\([^)]*+)++"


class Statement(NamedTuple):
    """An instruction, a directive, a label or a brace. A function's header is one directive."""

    lead: str
    """The white space and comments before it."""
    text: str
    label: str
    guard: str
    """The predicate of an instruction, with `!` if it is negated."""
    opcode: str
    """An instruction's name with its modifiers, such as "add.cc.u32", or a directive's, such as ".reg"."""
    rest: str
    """What follows the opcode, without comments, initialiser or semicolon."""

    @property
    def operands(self) -> list[str]:
        """A vector or an address is one operand."""
        return [operand.strip() for operand in re.findall(_OPERAND, self.rest.strip())]

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def type(self) -> str:
        """The last modifier, which for a conversion is the source's type."""
        return self.opcode.rpartition(".")[2]


def read_statements(ptx: str) -> list[Statement]:
    """The last is empty, and holds what follows the others."""
    statements, done = [], 0
    for match in re.finditer(_STATEMENT, only_code(ptx)):
        _, label, guard, opcode, operands, unterminated, words, directive, declared = match.groups("")
        start, end = match.span("text")
        opcode, rest = opcode or unterminated or directive, operands or words or declared
        statements.append(Statement(ptx[done:start], ptx[start:end], label, guard, opcode, rest))
        done = end
    return statements


def write_statements(statements: Iterable[Statement]) -> str:
    return "".join([statement.lead + statement.text for statement in statements])


def only_code(ptx: str) -> str:
    """PTX with spaces for its comments and for what its strings hold, and all else where it was."""
    return re.sub(COMMENT_OR_STRING, _blank, ptx)


def _blank(match: re.Match[str]) -> str:
    text = match[0]
    return f'"{" " * (len(text) - 2)}"' if text[0] == '"' and len(text) > 1 else " " * len(text)


def integer(operand: str) -> int | None:
    """The value of an integer literal, and None for anything else."""
    if not (match := _SIGNED_INTEGER.fullmatch(operand)):
        return None
    digits = match[2].removesuffix("U")
    return int(match[1] + digits, 8 if digits[0] == "0" and digits.isdigit() else 0)


def is_register(operand: str) -> bool:
    """In LLVM's PTX, where the name of each starts so."""
    return operand.startswith("%")


def words(text: str) -> list[str]:
    """The names and numbers in some operands."""
    return re.findall(r"[\w$%-]+", text)


def address(operand: str) -> tuple[str, int]:
    """The base and the offset of `[base+offset]`."""
    base, _, offset = operand.strip("[]").partition("+")
    return base.strip(), integer(offset.strip()) or 0
