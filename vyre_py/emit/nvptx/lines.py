"""Source positions, as the debug metadata from which LLVM writes `.file` and `.loc`, and nothing else."""

from __future__ import annotations

from vyre_py.emit.module import ModuleWriter
from vyre_py.errors import Span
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


def _file(span: Span | None) -> str:
    name = file_name(span.source.name) if span else NO_FILE
    return f'!DIFile(filename: "{name}", directory: "")'
