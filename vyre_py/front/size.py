"""Refuses a text with too many syntax nodes in seconds, where parsing it would take minutes."""

from __future__ import annotations

import re

from vyre_py.errors import ParseError, Source, Span
from vyre_py.ir.limits import MAX_NODES

_GAP = r"(?>[\s\ufeff]|\#[^\n]*+)*+"
_TEXT = r'"(?>[^"\\\n]|\\.)*+"?'
_NO_NODE = rf"""
    [\s\ufeff]++ | \#[^\n]*+ | [(),\]}}] | \.\. | \.{_GAP}\w++
  | (?: : | -> | type\b {_GAP} \w* {_GAP} = )                                # types, whose `[` is no index
    (?> [=!<>]= | \#[^\n]*+ | {_TEXT} | [^=;{{] )*+
  | (?: let | var | shared ) \b {_GAP} \( (?> {_GAP} [\w,] )*+               # the `;` stands for these
  | (?: let | var | shared | const | fn | kernel | for ) \b {_GAP} \w*+      # or the `{{` does
  | else {_GAP} (?: \{{ | if\b {_GAP} -? )
  | (?: return | break | continue | while | unroll | in | step ) \b {_GAP} -?
  | (?: [-+*/%&|^] | << | >> )? = (?!=)
  | (?<![\w)\]]) (?<![\w)\]]\ ) - (?={_GAP}[0-9])                            # the sign of a number
"""
_NODE = rf"""
    if\b {_GAP} -? | [0-9] (?> [eE][+-][0-9] | \w | \.(?!\.) )*+ | \w++ | {_TEXT}
  | \|\| | && | [=!<>]= | << | >> | .
"""


def node_start(text: str, position: int) -> int | None:
    """Where the token is that makes that node. Types and parameters make a few nodes more."""
    skip = f"(?> {_NO_NODE} )*+"
    match = re.match(rf"(?x) (?> {skip} (?: {_NODE} ) ){{{position}}}+ {skip} (?=.)", text)
    return match.end() if match else None


def check_nodes(source: Source) -> None:
    text = source.text
    if len(text) > MAX_NODES and (start := node_start(text, MAX_NODES)):
        span = Span(source, text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start))
        message = f"the program has more than {MAX_NODES:,} nodes"
        raise ParseError(message, "name repeated parts with `let`, or split the program", span)
