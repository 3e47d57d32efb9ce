"""A decorated function's syntax tree, and what the names in it refer to."""

from __future__ import annotations
import __future__

import ast
import builtins
import copy
import dis
import inspect
import linecache
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeVar

from vyre_py.errors import Finding, Source, Span, ValidationError, shown
from vyre_py.front.builder.caller import span_at
from vyre_py.pyfront import flow

MISSING: Any = object()
_Function = TypeVar("_Function", bound=Callable[..., Any])
MARK = "__vyre_definition__"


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
        annotated = [each for each in flow.statements(self.tree.body) if isinstance(each, ast.AnnAssign)]
        in_body = flow.read(self.tree.body) | _names_in([each.annotation for each in annotated])
        in_header = _names_in(_header_of(self.tree))
        live = {*self._cells, *(in_body & set(code.co_names)), *(set(code.co_varnames) - in_header)}
        outer = _defining_frame(frame, function)
        types = {each.__name__: each for each in getattr(function, "__type_params__", ())}
        visible = ChainMap(types, dict(outer.f_locals) if outer else {}, function.__globals__)
        self._header = {name: visible[name] for name in (in_header | in_body) - live if name in visible}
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

    def defaults(self) -> dict[str, Any]:
        values, end = self.function.__defaults__ or (), self.code.co_argcount
        return dict(zip(self.code.co_varnames[end - len(values) : end], values, strict=False))

    def outer_names(self) -> list[str]:
        return [*self._cells, *self._header, *self.function.__globals__]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _defining_frame(frame: FrameType | None, function: FunctionType) -> FrameType | None:
    while frame and not _defines(frame.f_code, function.__code__):
        frame = frame.f_back
    return frame


def _defines(outer: CodeType, code: CodeType) -> bool:
    """`def f[T]` stands in a scope of its own, which has no frame by now."""
    inner = [each for each in outer.co_consts if isinstance(each, CodeType)]
    return any(
        each is code or (each.co_name.startswith("<generic") and _defines(each, code)) for each in inner
    )


def _header_of(tree: ast.FunctionDef) -> list[ast.expr]:
    annotations = [argument.annotation for argument in flow.parameters(tree)]
    return [part for part in (*annotations, tree.returns, *tree.decorator_list) if part]


def _names_in(annotations: list[ast.expr]) -> set[str]:
    quoted = [unquoted(each.value) for each in annotations if isinstance(each, ast.Constant)]
    return flow.read([*annotations, *filter(None, quoted)])


def unquoted(annotation: object) -> ast.expr | None:
    with suppress(SyntaxError, ValueError):
        return ast.parse(annotation.strip(), mode="eval").body if isinstance(annotation, str) else None
    return None


@lru_cache(maxsize=8)
def _parsed(name: str, text: str) -> tuple[Source, tuple[ast.stmt, ...]]:
    with suppress(SyntaxError, ValueError):
        return Source(name, text, "python"), tuple(ast.parse(text).body)
    return Source(name, text, "python"), ()


def _find(function: FunctionType) -> tuple[Source, ast.FunctionDef]:
    code = function.__code__
    if os.path.isfile(code.co_filename):  # An edit may keep its size and time stamp.
        linecache.updatecache(code.co_filename)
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
    enclosing = tuple(statement for statement in module if line <= (statement.end_lineno or 0))[:1]
    # Imports change how a call is compiled, and a notebook compiles each statement without them.
    # The whole module is the slowest to try.
    imports = tuple(statement for statement in module if isinstance(statement, (ast.Import, ast.ImportFrom)))
    for tree in (each for each in flow.statements(enclosing) if isinstance(each, ast.FunctionDef)):
        if line == (tree.decorator_list[0] if tree.decorator_list else tree).lineno:
            compiled = (_compiled(each, code.co_flags) for each in (imports + enclosing, enclosing, module))
            if any(each and _is_among(code, each, tree) for each in compiled):
                return source, tree
    raise _edited(code)


def _edited(code: CodeType) -> ValidationError:
    message = f"the text of `{code.co_name}` in {code.co_filename} has changed since Python compiled it"
    return refusal(message, "reload the module, or run the program or the cell again", None)


@lru_cache(maxsize=8)
def _compiled(statements: tuple[ast.stmt, ...], flags: int) -> CodeType | None:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | flags & __future__.annotations.compiler_flag
    body = [each for each in statements if getattr(each, "module", None) != "__future__"]
    with suppress(SyntaxError):
        compiled: CodeType = compile(ast.Module(body, []), "<kernel>", "exec", flags, True)
        return compiled
    return None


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


def _has_annotations_of(function: FunctionType, tree: ast.FunctionDef, names: ChainMap[str, Any]) -> bool:
    """They are not part of its code, so those in the text are evaluated again."""
    header = copy.copy(tree)
    header.args = ast.arguments([], flow.parameters(tree), None, [], [], None, [])
    header.body, header.decorator_list = [ast.copy_location(ast.Pass(), tree)], []
    vars(header).update(type_params=[])
    scope = names.new_child()
    try:
        exec(_compiled((header,), function.__code__.co_flags) or "", function.__globals__, scope)
        return bool(scope[tree.name].__annotations__.items() <= function.__annotations__.items())
    except (NameError, AttributeError):  # Translating it names what is missing.
        return True


def function(definition: _Function, /) -> _Function:
    """Lets kernels call this function, which is inlined. Python can still call it too."""
    found = Definition(definition, sys._getframe(1))
    setattr(definition, MARK, found)
    return definition


def definition_of(value: object) -> Definition | None:
    """The definition of a function under `@vy.function`. A wrapper that copied its attributes has none."""
    if not isinstance(value, FunctionType):
        return None
    found = vars(value).get(MARK)
    return found if isinstance(found, Definition) and found.code is value.__code__ else None
