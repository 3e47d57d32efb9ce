"""Lays out `.vyre` text. Only white space changes.

Spaces and indentation are the formatter's. Line breaks inside a statement, single blank lines, blocks on one
line and the columns of trailing comments are the author's.
"""

from __future__ import annotations

from typing import NamedTuple

import attrs

from vyre_py.errors import CompilerBug, Source
from vyre_py.front import parser
from vyre_py.ir.printer import INDENT

_WIDTH = 110
_COMMENT_GAP = 2
_DEEPEST_CONTINUATION = 60
_TIGHT_AFTER = frozenset(["(", "[", ".", ".."])
_TIGHT_BEFORE = frozenset([")", "]", ".", "..", ",", ";", ":"])
_NEVER_FIRST = frozenset(["{", ";", ",", "else"])


class _Word(NamedTuple):
    text: str
    line: int
    spaced: bool
    """Whether a space parts it from the word before."""
    column: int = 0
    gap: int = 0
    """For a comment, where its author put it, and how far from the code."""

    @property
    def is_comment(self) -> bool:
        return self.text[0] == "#"


@attrs.define
class _Line:
    indent: int = 0
    parts: list[str] = attrs.Factory(list)
    width: int = 0
    comment: _Word | None = None
    trailing: bool = False
    """Whether the comment follows code, or continues one that does."""


def format_source(text: str, name: str = "<string>") -> str:
    """`text` laid out in the standard way. Errors call it `name`."""
    source = parser.as_source(text, name)
    program, text = parser.parse_alone(source), source.text
    formatted = _join(_Layout(_words(text)).run())
    if formatted != text and parser.parse_alone(Source(name, formatted)) != program:
        raise CompilerBug("formatting would change the meaning of this program", program.span)
    return formatted


def _words(text: str) -> list[_Word]:
    source_lines = text.split("\n")
    words = []
    previous = ""
    after_operand = after_prefix = in_range = in_import = False
    for token in parser.tokens(text):
        word, line = str(token), token.line or 0
        if token.type == "COMMENT":
            before = source_lines[line - 1][: -len(word)].expandtabs(len(INDENT))
            words.append(
                _Word(word.rstrip(" \t"), line, True, len(before), len(before) - len(before.rstrip()))
            )
        elif token.type != "SPACE":
            is_with = in_import and previous == "with"
            applies = word in ("(", "[") and (after_operand or previous == "unroll") and not is_with
            tight = applies or after_prefix or previous in _TIGHT_AFTER or word in _TIGHT_BEFORE
            words.append(_Word(word, line, not tight and (previous, word) != ("{", "}")))
            is_step = in_range and after_operand and word == "step"
            is_atom = token.type in ("NAME", "NUMBER", "TEXT", "TRUE", "FALSE") or previous == "."
            after_prefix = word in ("-", "!", "~") and not after_operand
            after_operand = (is_atom and not is_step) or word in (")", "]")
            in_range = word == ".." or (in_range and word != "{")
            in_import = token.type == "IMPORT" or (in_import and word != ";")
            previous = word
    return words


class _Layout:
    """Puts words on lines."""

    def __init__(self, words: list[_Word]) -> None:
        self.words = words
        self.lines: list[_Line] = []
        self.depth = 0
        self.brackets: list[tuple[int, int]] = []
        """For each open bracket, the indentation of a line inside it and of one that starts by closing it."""
        self.in_statement = False
        self.before_else = False
        self.wants_blank = False

    def run(self) -> list[_Line]:
        position = 0
        while position < len(self.words):
            word = self.words[position]
            if word.is_comment:
                self._comment(position)
            elif word.text == "}":
                self._close_block(position)
            elif self.in_statement:
                self._continue_statement(position)
            else:
                position = self._start_statement(position)
            position += 1
        return self.lines

    def _start_statement(self, position: int) -> int:
        """Returns the position of the last word that it took."""
        end = self._end_on_one_line(position)
        self._keep_blank(position)
        if end is None and self.words[position].text in ("fn", "kernel"):
            self._set_apart()
        self._new_line(self._margin)
        if end is None:
            self.in_statement = True
            self._place(position)
            return position
        for word in self.words[position : end + 1]:
            self._append(word)
        return end

    def _end_on_one_line(self, start: int) -> int | None:
        """Where the statement ends, if it was written on one line and fits on one."""
        width, depth = self._margin - self.words[start].spaced, 0
        for position in range(start, len(self.words)):
            word = self.words[position]
            width += word.spaced + len(word.text)
            if word.is_comment or word.line != self.words[start].line or width > _WIDTH:
                break
            depth += (word.text == "{") - (word.text == "}")
            if depth == 0 and word.text in (";", "}") and not self._else_follows(position):
                return position
        return None

    def _continue_statement(self, position: int) -> None:
        word, previous = self.words[position], self.words[position - 1]
        if previous.is_comment or (word.line != previous.line and word.text not in _NEVER_FIRST):
            if word.text in (")", "]"):
                self._new_line(self.brackets[-1][1])
            elif word.text in ("{", "else"):
                self._new_line(self._margin)
            else:
                self._keep_blank(position)
                self._new_line(self._continuation)
        self._place(position)

    def _place(self, position: int) -> None:
        word, line = self.words[position], self.lines[-1]
        self._append(word)
        self.before_else = False
        if word.text in ("(", "["):
            following = self.words[position + 1]
            hangs = following.is_comment or following.line != word.line
            inside = line.indent + len(INDENT) if hangs else line.width
            self.brackets.append((min(inside, self._margin + _DEEPEST_CONTINUATION), line.indent))
        elif word.text in (")", "]"):
            self.brackets.pop()
        elif word.text in ("{", ";"):
            self.depth += word.text == "{"
            self.in_statement = False

    def _close_block(self, position: int) -> None:
        self.depth -= 1
        self._new_line(self._margin)
        self._append(self.words[position])
        self.in_statement = self.before_else = self._else_follows(position)
        self.wants_blank = self.depth == 0

    def _comment(self, position: int) -> None:
        word = self.words[position]
        if not position or self.words[position - 1].line != word.line:
            above = self.lines[-1].comment if self.lines and self.lines[-1].trailing else None
            if not above or (above.line + 1, above.column) != (word.line, word.column):
                self._keep_blank(position)
                is_inner = self.in_statement and not self.before_else
                indent = self._continuation if is_inner else self._margin
                self.lines.append(_Line(indent, comment=word))
                return
            self.lines.append(_Line())
        self.lines[-1].comment = word
        self.lines[-1].trailing = True

    def _keep_blank(self, position: int) -> None:
        previous = self.words[max(0, position - 1)]
        had_blank = self.words[position].line > previous.line + 1 and previous.text not in ("{", "(", "[")
        if had_blank or self.wants_blank:
            self.lines.append(_Line())
        self.wants_blank = False

    def _set_apart(self) -> None:
        """Puts a blank line before a definition and the comments on it."""
        for position in range(len(self.lines), 0, -1):
            above = self.lines[position - 1]
            if above.parts or above.trailing:
                self.lines.insert(position, _Line())
            if above.trailing or not above.comment:
                return

    def _else_follows(self, position: int) -> bool:
        following = (self.words[k] for k in range(position + 1, len(self.words)))
        return next((word.text for word in following if not word.is_comment), "") == "else"

    @property
    def _margin(self) -> int:
        return self.depth * len(INDENT)

    @property
    def _continuation(self) -> int:
        return self.brackets[-1][0] if self.brackets else self._margin + len(INDENT)

    def _new_line(self, indent: int) -> None:
        self.lines.append(_Line(indent, width=indent))

    def _append(self, word: _Word) -> None:
        line = self.lines[-1]
        line.parts.append(" " + word.text if word.spaced and line.parts else word.text)
        line.width += len(line.parts[-1])


def _join(lines: list[_Line]) -> str:
    texts = [" " * line.indent + "".join(line.parts) for line in lines]
    aligned: list[list[tuple[int, _Word]]] = []
    for number, line in enumerate(lines):
        if line.comment and not line.trailing:
            texts[number] += line.comment.text
        elif line.comment:
            above = lines[number - 1].comment if number and lines[number - 1].trailing else None
            if not above or above.column != line.comment.column:
                aligned.append([])
            aligned[-1].append((number, line.comment))
    for group in aligned:
        column = max(len(texts[number]) for number, _ in group) + _COMMENT_GAP
        if all(comment.gap > _COMMENT_GAP for _, comment in group):
            column = max(column, group[0][1].column)
        for number, comment in group:
            texts[number] = texts[number].ljust(column) + comment.text
    return "".join(text + "\n" for text in texts)
