"""Source positions, as the debug metadata from which LLVM writes `.file` and `.loc`, and nothing else."""

from __future__ import annotations

from vyre_py.emit.kernel import KernelWriter
from vyre_py.emit.values import Operand, Value
from vyre_py.emit.writer import ModuleWriter
from vyre_py.errors import Span
from vyre_py.gate.descriptor import CheckedKernel
from vyre_py.ir import typed as t
from vyre_py.ptx.lines import NO_FILE, file_name

_LAST_COLUMN = 65535


class LineTable:
    def __init__(self, module: ModuleWriter, first: Span | None) -> None:
        self._module = module
        self._unit = module.metadata(
            f"distinct !DICompileUnit(language: DW_LANG_C, file: {_file(first)}, "
            "isOptimized: true, emissionKind: DebugDirectivesOnly)"
        )
        version = module.metadata('!{i32 2, !"Debug Info Version", i32 3}')
        module.declare(f"!llvm.dbg.cu = !{{{self._unit}}}")
        module.declare(f"!llvm.module.flags = !{{{version}}}")
        self._scopes: dict[tuple[str, str], str] = {}

    def function(self, name: str, span: Span | None) -> str:
        line = span.line if span else 0
        return self._module.metadata(
            f'distinct !DISubprogram(name: "{name}", file: {_file(span)}, line: {line}, scopeLine: {line}, '
            f"type: !DISubroutineType(types: !0), spFlags: DISPFlagDefinition, unit: {self._unit})"
        )

    def location(self, function: str, span: Span) -> str:
        """What follows an instruction of `function`. A function inlined there may be from any file."""
        key = function, span.source.name
        if key not in self._scopes:
            scope = f"!DILexicalBlockFile(scope: {function}, file: {_file(span)}, discriminator: 0)"
            self._scopes[key] = self._module.metadata(scope)
        column = span.column if span.column <= _LAST_COLUMN else 0
        return f", !dbg !DILocation(line: {span.line}, column: {column}, scope: {self._scopes[key]})"


class LocatingWriter(KernelWriter):
    """Writes the same instructions, each with the position of the innermost node that it comes from."""

    def __init__(self, module: ModuleWriter, kernel: CheckedKernel, bounds: str, lines: LineTable) -> None:
        super().__init__(module, kernel, bounds)
        self.lines = lines
        self.stencils = None  # A stencil has one position for many steps.
        self.scope = lines.function(kernel.function.name, kernel.function.span)
        self.is_in_library = False
        self.move_to(kernel.function.span)

    def move_to(self, span: Span | None) -> str:
        """Returns the location that is left."""
        left = self.w.location
        if span and not self.is_in_library:
            self.w.location = self.lines.location(self.scope, span)
        return left

    def header(self) -> str:
        return f"{super().header()} !dbg {self.scope}"

    def block(self, body: t.Block) -> None:
        for statement in body:
            outer = self.move_to(statement.span)
            super().block((statement,))
            self.w.location = outer

    def operand(self, node: t.Expr) -> Operand:
        outer = self.move_to(node.span)
        result = super().operand(node)
        self.w.location = outer
        return result

    def results(self, node: t.Expr) -> list[Operand]:
        outer = self.move_to(node.span)
        results = super().results(node)
        self.w.location = outer
        return results

    def condition(self, arm: t.Arm) -> Value:
        self.move_to(arm.condition.span)  # Not undone: the branch that follows is the arm's too.
        return super().condition(arm)

    def library_call(self, function: t.Function, args: tuple[Value, ...]) -> Value:
        outer, self.is_in_library = self.is_in_library, True
        result = super().library_call(function, args)
        self.is_in_library = outer
        return result


def _file(span: Span | None) -> str:
    name = file_name(span.source.name) if span else NO_FILE
    return f'!DIFile(filename: "{name}", directory: "")'
