"""Puts lark's syntax errors into a person's words."""

from __future__ import annotations

import re
import unicodedata
from itertools import takewhile

from lark import Token
from lark.exceptions import UnexpectedCharacters, UnexpectedToken

from vyre_py.errors import ParseError, Source, Span, nearest, printable
from vyre_py.ir.nodes import KEYWORDS

_PUNCTUATION = {
    "SEMICOLON": ";",
    "RPAR": ")",
    "RSQB": "]",
    "LBRACE": "{",
    "RBRACE": "}",
    "COMMA": ",",
    "COLON": ":",
    "EQUALS": "=",
    "OPEN": "(",
    "IN": "in",
    "FOR": "for",
    "IF": "if",
}
_FOREIGN_WORDS = {
    "def": "start a function with `fn`, and a kernel with `kernel`",
    "elif": "write `else if`",
    "and": "write `&&`",
    "or": "write `||`",
    "not": "write `!`",
    "as": "convert with the type's name, as in f32(x)",
    "mut": "declare a variable that changes with `var`",
}
_DECLARATION = "declare a variable as in `let x: f32 = 1.0;`, or with `var` if it changes"
_KERNEL = "declare a kernel as in `kernel k(n: u64, x: in f32[], y: out f32[]) workgroup(256) { }`"
IMPORT = 'write `import std.random;` or `import "file.vyre" as f with (N = 4);`, outside any function'
_HABITS = {
    r'^import($| ("|std\b))|^(from|use|include) ("|std\b)': IMPORT,
    r"^(import|from) \w+$": 'this looks like Python: run it with `python`, or write `import "file.vyre";`',
    r"^fn \w+ <$": "write a generic function as `fn twice[T](x: T) -> T { }`",
    r"^kernel \w+ [<[]$": "a kernel is not generic: declare `type T = f32;` at the top, which -D overrides",
    r"\w \[ [^][]* \] \($": "a call infers what is between [ ]: write f(x), and pass the rest as arguments",
    r"^struct \w+$": "declare it as in `struct P { x: f32; }`; a struct has no type parameters",
    r"( =|^return) (\w+ \. )?\w+ \{$": "make a struct from its fields in order, as in P(1.0, 2.0)",
    r"^else const$": "write `else if`: every condition after a `const if` is constant",
    r"^\w+ \. vyre $": "this looks like a path: read a file with vy.load",
    r"^(__global__|extern) ": _KERNEL + ", or load CUDA C++ from a .cu file or with vy.load_cuda",
    r"^(__shared__ |shared \w+ \w+$)": "declare it as in `shared tile: f32[64];`",
    r"^(kernel|fn) \w+ \((.* ,)? (\w+ [^:]\S*|\w+ : [*&])$": (
        "write a parameter as `n: u64`, or a buffer as `x: in f32[]`, `out` or `inout`"
    ),
    r"^(int|long|half|[iuf]\d+) \w+$": _DECLARATION,
    r"^(do|loop) \{$": "write `while true { }`, and leave it with `break;`",
    r"^(switch|match) (\w+|\(.*\) \{)$": "write `if`, `else if` and `else`",
    r"^for .* \.\. =$": "a range leaves out its end: write `a..b + 1`",
    r"^(else )?(if|while) \(.*\) (?!(and|or|as)$)\w+$": "put the body between `{` and `}`",
    r"[=(,] if$": "choose between values with select(condition, a, b)",
    r"\( (int|float|double|[iuf]\d+) \) \w+$": _FOREIGN_WORDS["as"],
    r"\bstd \. \w+ \. \w+ \($": "write `import std.random as r;` at the top, and then r.f(x)",
    r"\w \. \w+ \($": "there are no methods: write exp(x) or len(b)",
    r"[(,] &$": "there are no pointers: pass a buffer and an index, as in atomic_add(b, i, 1)",
    r"\w \[ [^][]*(:|\.\.)$": "there are no slices: move a vector with load(b, i, 4) and store(b, i, v)",
    r"^\w+ : \w+ ,$": "end each field of a struct with `;`",
    r"\b0[xX]\w+ \. \w+$": "write a float in decimal, or give its bits: bitcast(f32, 0x3fc00000u32)",
    r": \[$": "write an array's type as f32[64]",
    r"^(let|var) \w+ ,$": "declare one name at a time, or take a call's results with `let (a, b) = f(x);`",
    r"^;$": "remove this `;`",
}
"""Habits from other languages. A pattern sees a statement's tokens, spaced, up to the unexpected one."""
_LONGEST_HABIT = 60


def unexpected_character(error: UnexpectedCharacters, source: Source) -> ParseError:
    span = Span(source, error.line, error.column)
    rest = source.text[error.pos_in_stream or 0 :][:2]
    if rest in ("//", "/*"):
        return ParseError(f"there is no `{rest}` in vyre", "start a comment with #, and divide with /", span)
    if rest[0] == '"':
        return ParseError("this text does not end on its line", 'close it with "', span)
    if rest[0] == "\0":
        return ParseError("found a NUL byte, so this is not source text", "give a .vyre text file", span)
    if not rest[0].isascii():
        name = unicodedata.name(rest[0], f"U+{ord(rest[0]):04X}").lower()
        message = f"found `{printable(rest[0])}` ({name}), but only comments and texts may go beyond ASCII"
        return ParseError(message, "retype it in ASCII", span)
    fixes = {"?": "choose between values with select(condition, a, b)", "'": 'quote a text with "'}
    return ParseError(f"`{printable(rest[0])}` means nothing here", fixes.get(rest[0], "remove it"), span)


def unexpected_token(error: UnexpectedToken, before: list[Token], source: Source) -> ParseError:
    """`before` holds the tokens that came before the unexpected one."""
    token = error.token
    accepted = set(error.accepts or error.expected)
    at_end = token.type == "$END"
    found = "the end of the file" if at_end else f"`{printable(token[:40])}`"
    span = Span(source, token.line or 1, token.column or 1)
    last = before[-1] if before else None
    after_last = Span(source, last.end_line or 1, last.end_column or 1) if last else span
    if at_end:
        span = after_last
        if "RBRACE" in accepted and (brace := _unclosed_brace(before)):
            message = f"the file ends before the `{{` on line {brace.line} is closed"
            return ParseError(message, "add the missing `}`", span)
    expected = _expected(accepted, last)
    fix = _habit(before, token) or _known_mistake(before, token, accepted)
    if fix is None and "SEMICOLON" in accepted and (at_end or token == "}" or span.line > after_last.line):
        return ParseError(f"expected `;` before {found}", "end the statement with `;`", after_last)
    return ParseError(f"expected {expected}, but found {found}", fix or f"write {expected} here", span)


def _unclosed_brace(tokens: list[Token]) -> Token | None:
    open_braces: list[Token] = []
    for token in tokens:
        if token.type == "LBRACE":
            open_braces.append(token)
        elif token.type == "RBRACE":
            open_braces.pop()
    return open_braces[-1] if open_braces else None


def _expected(accepted: set[str], last: Token | None) -> str:
    if "KERNEL" in accepted:
        return "`kernel`, `fn`, `const` or `type`"
    if "LET" in accepted:
        return "a statement or `}`"
    if "NUMBER" in accepted:
        return "a value"
    if accepted == {"DOT"}:
        return "`.`"
    if "OPERATOR" in accepted:
        # What ends an expression says more than the many ways in which it could go on.
        accepted = accepted - {"OPEN", "NAME", "EQUALS"}
    choices = [f"`{text}`" for name, text in _PUNCTUATION.items() if name in accepted]
    if "NAME" in accepted:
        choices = ["a type"] if last in (":", "in", "->", "=") else [*choices, "a name"]
    return " or ".join(choices) or "`..` and the end of the range"


def _habit(before: list[Token], token: Token) -> str | None:
    recent = takewhile(lambda word: word not in (";", "{", "}"), reversed(before[-_LONGEST_HABIT:]))
    statement = " ".join(word[:40] for word in [*reversed(list(recent)), token])
    return next((fix for pattern, fix in _HABITS.items() if re.search(pattern, statement)), None)


def _known_mistake(before: list[Token], token: Token, accepted: set[str]) -> str | None:
    last = before[-1] if before else ""
    starts_statement = len(before) < 2 or before[-2] in (";", "{", "}")
    if (
        token in KEYWORDS
        and "NAME" in accepted
        and last in ("let", "var", "shared", "fn", "kernel", "(", ",")
    ):
        return f"`{token}` is a reserved word: choose another name"
    if fix := _FOREIGN_WORDS.get(token) or _FOREIGN_WORDS.get(last):
        return fix
    if starts_statement and re.fullmatch(r"[A-Za-z_]\w*", last) and last not in KEYWORDS:
        if token == "=":  # which only the top level refuses
            return f"declare a constant as in `const {last[:40]} = 4;`"
        if keyword := nearest(last, KEYWORDS):
            return f"did you mean `{keyword}` for `{last}`?"
        if token.type == "NAME":
            return _DECLARATION
    if token.type in ("EQUALS", "COLON") and "LBRACE" in accepted:
        return "compare with `==`" if token == "=" else "put the body between `{` and `}`"
    if token == last and token in ("*", "+"):
        return "raise to a power with pow(x, y)" if token == "*" else "add one with `+= 1`"
    if "for" in before[-12:] and ("range" in before[-9:] or last == "for"):
        return "write a loop as `for i in 0..n { }`"
    return "put a 0 before the point" if token == "." and "NUMBER" in accepted else None
