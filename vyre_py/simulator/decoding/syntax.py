"""Sorts the statements that `vyre_py.ptx.syntax` reads into declarations, functions and scopes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vyre_py.errors import ParseError, Source, Span
from vyre_py.ptx.syntax import IDENTIFIER, only_code, read_statements
from vyre_py.simulator.decoding.errors import quoted

_LINKAGE = r"((?>\.(?:visible|extern|weak|common)\b\s*)*+)"
_ATTRIBUTE = r"\.align\s+\w+|\.attribute\s*\([^()]*\)|\.\w+"
_SPACE = r"\.(reg|param|local|shared|global|const)\b"
_VARIABLES = re.compile(rf"(?s){_LINKAGE}{_SPACE}((?>\s*(?:{_ATTRIBUTE}))++)(.*);")
_RUN, _DIMENSIONS, _INITIALISER = r"<\s*\w+\s*>", r"(?>\s*\[[^\[\]]*\])*+", r"=\s*\{[^=]*\}|=[^,]+"
_DECLARATOR = re.compile(rf"\s*({IDENTIFIER})\s*({_RUN})?({_DIMENSIONS})\s*({_INITIALISER})?\s*(?![^,])")
_LIST = r"\s*(?:\(([^()]*)\))?\s*"
_PRAGMA = r'\.pragma\s*" *"(?:\s*,\s*" *")*\s*;'
_TUNING = r"\.(?!pragma)\w+(?:\s+[0-9]\w*(?:\s*,\s*[0-9]\w*)*)?"
_TAIL = rf"((?>\s*(?:{_PRAGMA}|{_TUNING}))*+)\s*(;?)"
_FUNCTION = re.compile(rf"{_LINKAGE}\.(entry|func)\b{_LIST}({IDENTIFIER}){_LIST}{_TAIL}")
TABLES = (".branchtargets", ".calltargets", ".callprototype")
_NO_EFFECT = re.compile(rf"(?s)\.loc(\s+\w+){{3}}.*|\.file\s+[0-9].*|{_PRAGMA}")
_MOST_NESTING = 100


class Statement(NamedTuple):
    """The fields are those of the reader's statement, without comments."""

    span: Span
    text: str
    label: str = ""
    guard: str = ""
    opcode: str = ""
    rest: str = ""


class Declaration(NamedTuple):
    """One variable, parameter or run of registers, with its parts still as text."""

    statement: Statement
    external: bool
    space: str
    attributes: list[str]
    name: str
    run: str
    dimensions: str
    initialiser: str


class Body(NamedTuple):
    """A `{ }` scope. Its statements are instructions, labels and `TABLES`."""

    declarations: list[Declaration]
    statements: list[Statement | Body]


class Definition(NamedTuple):
    statement: Statement
    is_entry: bool
    name: str
    results: list[Declaration]
    parameters: list[Declaration]
    tuning: list[str]
    body: Body | None


class Module(NamedTuple):
    directives: list[Statement]
    """`.target`, and then any `.address_size` and `.alias`."""
    declarations: list[Declaration]
    definitions: list[Definition]


def parse(source: Source) -> Module:
    statements = _statements(source)
    _expect(next(statements), r"\.version\s+[0-9]{1,3}\.[0-9]{1,3}", "`.version`")
    module = Module([_expect(next(statements), r"\.target\s+\w+(\s*,\s*\w+)*", "`.target`")], [], [])
    while (statement := next(statements)).text:
        if re.fullmatch(r"\.address_size\s+\w+|\.alias\s+[\w$%]+\s*,\s*[\w$%]+\s*;", statement.text):
            module.directives.append(statement)
        elif re.fullmatch(r"\.section\s+[\w.]+\s*", statement.text):
            while (statement := next(statements)).text not in ("}", ""):
                pass
            _expect(statement, "}", "`}`")
        elif header := _FUNCTION.fullmatch(statement.text):
            module.definitions.append(_function(statement, header, statements))
        else:
            module.declarations.extend(_variables(statement, "`.entry`, `.func` or a declaration"))
    return module


def names_as_values(
    declarations: Iterable[Declaration], statements: Iterable[Statement | Body]
) -> Iterator[str]:
    """The words of initial values and of operands, but for those of calls."""
    for declaration in declarations:
        yield from re.findall(IDENTIFIER, declaration.initialiser)
    for statement in statements:
        if isinstance(statement, Body):
            yield from names_as_values(*statement)
        elif not statement.opcode.startswith("call"):
            yield from re.findall(IDENTIFIER, statement.rest)


def _statements(source: Source) -> Iterator[Statement]:
    """The last is empty."""
    code = only_code(source.text).rstrip()
    line, column = 1, 1
    for lead, text, label, guard, opcode, rest in read_statements(code):
        line += lead.count("\n")
        column = len(lead) - lead.rfind("\n") if "\n" in lead else column + len(lead)
        if not (opcode.startswith(".") and _NO_EFFECT.fullmatch(text)):
            yield Statement(Span(source, line, column), text, label, guard, opcode, rest)
        line += text.count("\n")
        column = len(text) - text.rfind("\n") if "\n" in text else column + len(text)


def _not_ptx(statement: Statement, expected: str) -> ParseError:
    found = quoted(statement.text) if statement.text else "the end of the text"
    return ParseError(f"this is not PTX: found {found}", f"write {expected} here", statement.span)


def _expect(statement: Statement, pattern: str, expected: str) -> Statement:
    if not re.fullmatch(pattern, statement.text):
        raise _not_ptx(statement, expected)
    return statement


def _function(statement: Statement, header: re.Match[str], following: Iterator[Statement]) -> Definition:
    _, kind, result_list, name, parameter_list, tail, semicolon = header.groups("")
    results, parameters = _parameters(statement, result_list), _parameters(statement, parameter_list)
    body = None
    if not semicolon:
        _expect(next(following), "{", "`{` or `;`")
        body = _body(following, 0)
    return Definition(statement, kind == "entry", name, results, parameters, re.findall(_TUNING, tail), body)


def _parameters(header: Statement, text: str) -> list[Declaration]:
    parts = [header._replace(text=f"{part.strip()};") for part in text.split(",")] if text.strip() else []
    return [parameter for part in parts for parameter in _variables(part, "a parameter")]


def _body(statements: Iterator[Statement], depth: int) -> Body:
    body = Body([], [])
    while (statement := next(statements)).text != "}":
        is_instruction = statement.opcode[:1].isalpha() or statement.opcode in TABLES
        if statement.label or (is_instruction and statement.text[-1] == ";"):
            body.statements.append(statement)
        elif statement.text != "{":
            body.declarations.extend(_variables(statement, "`}`, or an instruction that ends in `;`"))
        elif depth < _MOST_NESTING:
            body.statements.append(_body(statements, depth + 1))
        else:
            raise ParseError(f"scopes are nested over {depth} deep", "remove some braces", statement.span)
    return body


def _variables(statement: Statement, expected: str) -> Iterator[Declaration]:
    if not (match := _VARIABLES.fullmatch(statement.text)):
        raise _not_ptx(statement, expected)
    linkage, space, attribute_list, names = match.groups()
    attributes, start = re.findall(_ATTRIBUTE, attribute_list), 0
    while start <= len(names):
        if not (declarator := _DECLARATOR.match(names, start)):
            raise _not_ptx(statement, "names that commas separate, and then `;`")
        yield Declaration(statement, ".extern" in linkage, space, attributes, *declarator.groups(""))
        start = declarator.end() + 1
