"""PTX text to declarations and statements, by way of `grammar/ptx.lark`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken

from vyre_py.errors import ParseError, Source, Span
from vyre_py.grammars import read_grammar
from vyre_py.simulator.decoding.errors import quoted

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.DOTALL)
_INSTRUCTION = re.compile(r"([^;]*;)(\s*)")
_WORDS = {
    "VERSION": "`.version`",
    "TARGET": "`.target`",
    "INSTRUCTIONS": "an instruction that ends in `;`",
    "KIND": "`.entry` or `.func`",
    "SPACE": "a declaration",
    "ATTRIBUTE": "a type",
    "NAME": "a name",
    "SEMICOLON": "`;`",
    "COMMA": "`,`",
    "LPAR": "`(`",
    "RPAR": "`)`",
    "LBRACE": "`{`",
    "RBRACE": "`}`",
}


class Declaration(NamedTuple):
    """One variable, parameter or run of registers, with its parts still as text."""

    external: bool
    space: str
    attributes: list[Token]
    name: Token
    run: Token | None
    dimensions: Token | None
    initialiser: Token | None


class Body(NamedTuple):
    """A `{ }` scope. A token among its statements is an INSTRUCTION, a LABEL or a TABLE."""

    opening: Token
    declarations: list[Declaration]
    statements: list[Token | Body]


class Definition(NamedTuple):
    is_entry: bool
    name: Token
    results: list[Declaration]
    parameters: list[Declaration]
    tuning: list[Token]
    body: Body | None


class Unit(NamedTuple):
    version: Token
    target: Token
    address_size: Token | None
    declarations: list[Declaration]
    definitions: list[Definition]
    aliases: list[Token]


_Children: TypeAlias = list[Any]


class _Builder(Transformer[Token, Unit]):
    """Called by the parser at each reduction, so that no tree is built."""

    def start(self, children: _Children) -> Unit:
        version, target, address_size, *items = children
        declarations = [one for item in items if isinstance(item, list) for one in item]
        definitions = [item for item in items if isinstance(item, Definition)]
        aliases = [item for item in items if isinstance(item, Token)]
        return Unit(version, target, address_size, declarations, definitions, aliases)

    def function(self, children: _Children) -> Definition:
        _, kind, results, name, parameters, tuning, *body = children
        return Definition(
            kind == ".entry", name, results or [], parameters or [], tuning, body[0] if body else None
        )

    def parameter(self, children: _Children) -> Declaration:
        space, attributes, declarator = children
        return Declaration(False, space[1:], attributes, *declarator)

    def variables(self, children: _Children) -> list[Declaration]:
        linkage, space, attributes, *declarators = children
        return [Declaration(".extern" in linkage, space[1:], attributes, *each) for each in declarators]

    def body(self, children: _Children) -> Body:
        opening, *contents = children
        body = Body(opening, [], [])
        for child in contents:
            if isinstance(child, list):
                body.declarations.extend(child)
            elif isinstance(child, Token) and child.type == "INSTRUCTIONS":
                body.statements.extend(_instructions(child))
            else:
                body.statements.append(child)
        return body

    def _keep(self, children: _Children) -> _Children:
        return children

    parameters = tuning = linkage = attributes = declarator = _keep


def _instructions(run: Token) -> Iterator[Token]:
    line, column = run.line or 1, run.column or 1
    for text, space in _INSTRUCTION.findall(run):
        yield Token("INSTRUCTION", text, None, line, column)
        whole = text + space
        last_break = whole.rfind("\n")
        line += whole.count("\n")
        column = column + len(whole) if last_break < 0 else len(whole) - last_break


@cache
def _parser() -> Lark:
    return Lark(read_grammar("ptx.lark"), parser="lalr", transformer=_Builder(), g_regex_flags=re.ASCII)


def _blank(match: re.Match[str]) -> str:
    text = match[0]
    if text[0] == '"':
        return text
    return "" if text[1] == "/" else re.sub(r"[^\n]", " ", text)


def position(source: Source, token: Token) -> Span:
    return Span(source, token.line or 1, token.column or 1)


def parse(source: Source) -> Unit:
    text = _COMMENT_OR_STRING.sub(_blank, source.text)
    try:
        unit: Any = _parser().parse(text)
    except UnexpectedInput as error:
        raise _syntax_error(error, source, text) from None
    assert isinstance(unit, Unit)
    return unit


def _syntax_error(error: UnexpectedInput, source: Source, text: str) -> ParseError:
    names = getattr(error, "expected", None) or getattr(error, "allowed", None) or ()
    expected = " or ".join(word for name, word in _WORDS.items() if name in names) or "a directive"
    if isinstance(error, UnexpectedToken) and error.token.type == "$END":
        found, span = "the end of the text", Span(source, text.rstrip().count("\n") + 1, 1)
    else:
        start = error.pos_in_stream or 0
        found = quoted("".join(text[start : start + 100].split()[:1]))
        span = Span(source, error.line, error.column)
    return ParseError(f"this is not PTX: found {found}", f"write {expected} here", span)
