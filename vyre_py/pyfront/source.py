"""A decorated function's syntax tree, and what the names in it refer to."""

from __future__ import annotations

import ast
import builtins
import linecache
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import FrameType, FunctionType
from typing import Any, TypeVar

from vyre_py.errors import Finding, Source, Span, ValidationError, shown
from vyre_py.front.builder.caller import span_at

MISSING: Any = object()
_Function = TypeVar("_Function", bound=Callable[..., Any])
_MARK = "__vyre_definition__"


def refusal(message: str, fix: str, span: Span | None) -> ValidationError:
    return ValidationError([Finding("python-syntax", message, fix, span)])


class Definition:
    """The source is read at once, since the file may be edited later."""

    def __init__(self, function: object, frame: FrameType) -> None:
        if not isinstance(function, FunctionType) or function.__code__.co_name == "<lambda>":
            fix = "put the decorator directly on a `def`, and give its options by name"
            raise refusal(f"{shown(function)} is not a function made by `def`", fix, None)
        self.function = function
        code = function.__code__
        self.source, self.tree = _find(function)
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # Python evaluates a header once, and keeps no cell for a name that only the header uses.
        in_body = {name for statement in self.tree.body for name in _names_in(statement)}
        in_header = {name for part in (self.tree.args, *self.tree.decorator_list) for name in _names_in(part)}
        live = {*self._cells, *(in_body & set(code.co_names)), *(set(code.co_varnames) - in_header)}
        outer = _defining_frame(frame, function)
        visible = ChainMap(dict(outer.f_locals) if outer else {}, function.__globals__)
        self._header = {name: visible[name] for name in set(_names_in(self.tree)) - live if name in visible}

    def span(self, node: ast.AST) -> Span:
        return span_at(self.source, getattr(node, "lineno", self.tree.lineno), getattr(node, "col_offset", 0))

    def reader(self, name: str) -> Callable[[], Any]:
        """Gives the present value of a name from outside the function, or MISSING."""
        if name in self._cells:
            return partial(_contents, self._cells[name])
        if name in self._header:
            return partial(self._header.get, name)
        builtin = getattr(builtins, name, MISSING)
        return partial(self.function.__globals__.get, name, builtin)

    def outer_names(self) -> list[str]:
        return [*self._cells, *self._header, *self.function.__globals__]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _defining_frame(frame: FrameType | None, function: FunctionType) -> FrameType | None:
    while frame and not any(constant is function.__code__ for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return frame


def _names_in(root: ast.AST) -> Iterator[str]:
    for node in ast.walk(root):
        if isinstance(node, ast.Name):
            yield node.id
        for quoted in (getattr(node, "annotation", None), getattr(node, "returns", None)):
            if isinstance(quoted, ast.Constant) and isinstance(quoted.value, str):
                with suppress(SyntaxError, ValueError):
                    yield from _names_in(ast.parse(quoted.value.strip()))


@lru_cache(maxsize=8)
def _definitions(name: str, text: str) -> tuple[Source, dict[int, ast.FunctionDef]]:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError):
        nodes = []
    found = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return Source(name, text), {
        min([node.lineno, *(d.lineno for d in node.decorator_list)]): node for node in found
    }


def _find(function: FunctionType) -> tuple[Source, ast.FunctionDef]:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines and code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        lines = sys.orig_argv[-len(sys.argv)].splitlines()
    text = "".join(line.removesuffix("\n") + "\n" for line in lines)
    source, definitions = _definitions(code.co_filename, text)
    tree = definitions.get(code.co_firstlineno)
    if tree is not None and tree.name == code.co_name:
        return source, tree
    if lines:
        message = f"`{code.co_name}` is no plain `def` at line {code.co_firstlineno} of {code.co_filename}"
        raise refusal(message, "remove `async`; if the file was edited, import it again", None)
    fix = "define it in a file, a notebook or IPython; for `exec`, write the text to a file and import that"
    raise refusal(f"Python kept no source for `{code.co_name}`", fix, None)


def function(definition: _Function, /) -> _Function:
    """Lets kernels call this function, which is inlined. Python can still call it too."""
    found = Definition(definition, sys._getframe(1))
    setattr(definition, _MARK, found)
    return definition


def definition_of(value: object) -> Definition | None:
    """The definition of a function under `@vy.function`. A wrapper that copied its attributes has none."""
    if not isinstance(value, FunctionType):
        return None
    found = vars(value).get(_MARK)
    return found if isinstance(found, Definition) and found.function.__code__ is value.__code__ else None
