"""A decorated function's syntax tree, and what the names in it refer to."""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import dis
import inspect
import linecache
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from vyre_py.errors import Finding, Source, Span, ValidationError, shown
from vyre_py.front.builder.caller import span_at

MISSING: Any = object()
_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAY_IMPORT = (ast.Import, ast.ImportFrom, ast.If, ast.Try, ast.With)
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
        self.code = code = function.__code__
        self.source, self.tree = _find(function)
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # Python evaluates a header once, and keeps no cell for a name that only the header uses.
        in_body = {name for statement in self.tree.body for name in _names_in(statement)}
        in_header = {name for part in (self.tree.args, *self.tree.decorator_list) for name in _names_in(part)}
        live = {*self._cells, *(in_body & set(code.co_names)), *(set(code.co_varnames) - in_header)}
        outer = _defining_frame(frame, function)
        visible = ChainMap(dict(outer.f_locals) if outer else {}, function.__globals__)
        self._header = {name: visible[name] for name in set(_names_in(self.tree)) - live if name in visible}
        if not _has_annotations_of(function, self.tree, visible):
            raise _edited(code)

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
def _parsed(name: str, text: str) -> tuple[Source, list[ast.stmt]]:
    with suppress(SyntaxError, ValueError):
        return Source(name, text, "python"), ast.parse(text).body
    return Source(name, text, "python"), []


def _find(function: FunctionType) -> tuple[Source, ast.FunctionDef]:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)
    if not lines and code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        lines = sys.orig_argv[-len(sys.argv)].splitlines()
    if not lines:
        fix = (
            "define it in a file, a notebook or IPython; for `exec`, write the text to a file and import that"
        )
        raise refusal(f"Python kept no source for `{code.co_name}`", fix, None)
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise refusal(f"`{code.co_name}` is no plain `def`", "remove `async`", None)
    source, module = _parsed(code.co_filename, "".join(line.removesuffix("\n") + "\n" for line in lines))
    line = code.co_firstlineno
    enclosing = [statement for statement in module if line <= (statement.end_lineno or 0)][:1]
    # Imports change how a call is compiled. A notebook compiles each statement without them.
    others = [statement for statement in module if isinstance(statement, _MAY_IMPORT)]
    for tree in (node for root in enclosing for node in ast.walk(root) if isinstance(node, ast.FunctionDef)):
        if line == (tree.decorator_list[0] if tree.decorator_list else tree).lineno:
            compiled = (_compiled(statements, code) for statements in (others + enclosing, enclosing))
            if any(_is_among(code, each, tree) for each in compiled):
                return source, tree
    raise _edited(code)


def _edited(code: CodeType) -> ValidationError:
    message = f"the text of `{code.co_name}` in {code.co_filename} has changed since Python compiled it"
    return refusal(message, "reload the module, or run the program or the cell again", None)


def _compiled(statements: list[ast.stmt], like: CodeType) -> CodeType:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | like.co_flags & __future__.annotations.compiler_flag
    statements = [each for each in statements if getattr(each, "module", None) != "__future__"]
    try:
        compiled: CodeType = compile(ast.Module(statements, []), like.co_filename, "exec", flags, True)
    except SyntaxError:
        raise _edited(like) from None
    return compiled


def _is_among(code: CodeType, compiled: CodeType, tree: ast.FunctionDef) -> bool:
    """Whether `compiled` defines the function that Python has as `code`."""
    if (compiled.co_name, compiled.co_firstlineno) != (code.co_name, code.co_firstlineno):
        return any(_is_among(code, each, tree) for each in compiled.co_consts if isinstance(each, CodeType))
    if "@pytest_ar" not in code.co_names:
        return compiled.replace(co_linetable=code.co_linetable) == code
    # pytest rewrites each `assert`, so only the other lines can be compared.
    asserts = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    ours, theirs = (
        {step for step in _steps(each) if step[0].lineno not in skipped} for each in (compiled, code)
    )
    return ours == theirs


def _steps(code: CodeType) -> Iterator[tuple[dis.Positions, str]]:
    for step in dis.get_instructions(code):
        if step.positions and step.argval is not None and step.argrepr and step.opcode not in dis.hasjrel:
            yield step.positions, step.argrepr


def _has_annotations_of(function: FunctionType, tree: ast.FunctionDef, names: Mapping[str, Any]) -> bool:
    """They are not part of its code, so those in the text are evaluated again."""
    header = copy.copy(tree)
    header.args = ast.arguments(tree.args.posonlyargs, tree.args.args, None, [], [], None, [])
    header.body, header.decorator_list = [ast.copy_location(ast.Pass(), tree)], []
    defined: dict[str, Any] = {}
    try:
        exec(_compiled([header], function.__code__), dict(names), defined)
        return all(
            function.__annotations__.get(name) == each
            for name, each in defined[tree.name].__annotations__.items()
        )
    except (NameError, AttributeError):  # Translating it names what is missing.
        return True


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
    return found if isinstance(found, Definition) and found.code is value.__code__ else None
