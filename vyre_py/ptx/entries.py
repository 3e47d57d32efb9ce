"""The kernels of a module and their parameters, read from PTX without parsing its code."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from vyre_py.errors import ParseError
from vyre_py.ir.registers import registers_that_fit
from vyre_py.ir.signature import Signature, read_signatures
from vyre_py.ir.structs import scalars_of
from vyre_py.ptx.syntax import COMMENT_OR_STRING, IDENTIFIER, INTEGER, integer, only_code

Extent = tuple[int, int, int]

TENSOR_MAP_BYTES = 128

_DIRECTIVES = r"(?>\.pragma[\s\",]*;|[^{}();])*+"
_ENTRY = re.compile(rf"\.entry\s+({IDENTIFIER})\s*(?:\(([^(){{}}]*)\))?({_DIRECTIVES})(\{{)?")
_PARAMETER_TYPE = re.compile(r"\.((?:[busf]|bf)(8|16|32|64|128)(x2)?)\b")
_PARAMETER_NAME = re.compile(rf"(?<![\w$.])({IDENTIFIER})\s*(?:\[\s*(\w+)\s*\])?\s*$")


class RawParameter(NamedTuple):
    """A parameter as the hardware sees it."""

    name: str
    size: int
    type: str | None = None
    """Its PTX type, such as "u32", "f32" or "b64"; None for a structure, and in a cubin."""


class Entry(NamedTuple):
    name: str
    parameters: tuple[RawParameter, ...]
    signature: Signature | None = None
    required_block: Extent | None = None
    max_threads: int = 1024
    required_cluster: Extent | None = None
    max_cluster: int | None = None
    needs_cluster: bool = False


def raw_parameters(signature: Signature) -> tuple[RawParameter, ...]:
    """What the hardware is passed for a kernel that vyre compiled."""
    raw = []
    for parameter in signature.parameters:
        if parameter.shape:
            axes = [f"_{what}{k}" for what in ("extent", "stride") for k in range(len(parameter.shape))]
            raw += [RawParameter(parameter.name + suffix, 8) for suffix in ("", *axes)]
        elif parameter.access:
            raw += [RawParameter(parameter.name, 8), RawParameter(f"{parameter.name}_count", 8)]
        else:
            raw += [RawParameter(parameter.name + s.path, s.type.size) for s in scalars_of(parameter.type)]
    raw += [RawParameter(name, 8) for name in signature.hidden]
    raw += [RawParameter(f"map{k}", TENSOR_MAP_BYTES) for k in range(len(signature.tensor_maps))]
    return tuple(raw)


def ptx_text(given: object) -> str:
    """`given` as text that a C library reads to its end."""
    if isinstance(given, (bytes, bytearray)):
        given = given.decode("utf-8", "replace")
    if not isinstance(given, str):
        raise ParseError(f"the PTX is a {type(given).__name__}", "pass the text of the PTX, not its path")
    text = given.removeprefix("\ufeff")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        message = f"line {line} of the PTX has a NUL byte, at which the driver would stop reading"
        raise ParseError(message, "remove it; if this is a cubin, load it with load_cubin")
    return text


def ascii_bytes(ptx: str) -> bytes:
    """What an assembler is given. It refuses other characters even in a comment, where they mean nothing."""
    return ptx.encode("ascii", "replace") + b"\0"


def _first(pattern: str, ptx: str) -> re.Match[str] | None:
    """The first match outside comments and strings, which is its group 1. What follows it is not read."""
    matches = re.finditer(f"{COMMENT_OR_STRING}|({pattern})", ptx)
    return next((match for match in matches if match[1]), None)


def has_word(ptx: str, word: str) -> bool:
    """Whether an instruction or a directive of this name is used."""
    return word in ptx and re.search(rf"{re.escape(word)}\b", only_code(ptx)) is not None


def has_line_table(ptx: str) -> bool:
    """Whether PTX has source lines, which an assembler drops unless it is told to keep them."""
    return has_word(ptx, ".loc")


def ptx_version(ptx: str) -> tuple[int, int] | None:
    match = _first(r"\.version\s+([0-9]{1,9})\.([0-9]{1,9})", ptx)
    return (int(match[2]), int(match[3])) if match else None


def ptx_target(ptx: str) -> str | None:
    match = _first(r"\.target\s+(sm_\w+)", ptx)
    return match[2] if match else None


def up_to_first_body(ptx: str) -> str:
    """All that `read_entries` needs of a module with one kernel, whose body may be long to search."""
    match = _first(r"\.entry\b[^{]*\{?", ptx)
    return ptx[: match.end()] if match else ptx


def read_entries(ptx: str) -> dict[str, Entry]:
    if ptx_version(ptx) is None:
        fix = "pass the text of a PTX module, which starts with .version; for .vyre source use vy.compile"
        raise ParseError("this is not PTX: it has no .version directive", fix)
    signatures = read_signatures(ptx)
    entries = {}
    for name, parameters, directives, body in _ENTRY.findall(only_code(ptx)):
        if not body:
            continue
        declared = tuple(_parameter(name, text) for text in parameters.split(",") if text.strip())
        most = math.prod(_extent("maxntid", directives) or (1024,))
        entries[name] = Entry(
            name,
            declared,
            signatures.get(name),
            _extent("reqntid", directives),
            most,
            required_cluster=_extent("reqnctapercluster", directives),
            max_cluster=(_extent("maxclusterrank", directives) or [None])[0],
            needs_cluster=".explicitcluster" in directives,
        )
        _check_signature(entries[name])
    return entries


def variable_names(ptx: str) -> list[str]:
    """Those that are defined in global or constant memory."""
    declaration = (
        rf"(?<![\w.])\.(?:global|const)\s(?>[\s\d]|\.\w+(?:\([^)]*\))?)*+({IDENTIFIER})[\s\w\[\]]*+[=;]"
    )
    return list(dict.fromkeys(re.findall(declaration, only_code(ptx))))


def with_register_limit(ptx: str, most: int) -> str:
    """Gives each kernel a .maxnreg, since the assembler's own option yields to .reqntid and .maxntid.

    The directive overrides those, so it is never more than the kernel can be launched with.
    """
    pieces, done = [], 0
    for entry in _ENTRY.finditer(only_code(ptx)):
        if not entry[4]:
            continue
        start = end = entry.start(4)
        limit = min(most, _registers_at_launch(entry[3]))
        if own := re.search(rf"\.maxnreg\s+({INTEGER})", entry[3]):
            start, end = entry.start(3) + own.start(), entry.start(3) + own.end()
            limit = min(limit, integer(own[1]) or 0)
        pieces += [ptx[done:start], f" .maxnreg {limit} "]
        done = end
    return "".join([*pieces, ptx[done:]])


def _registers_at_launch(directives: str) -> int:
    threads = math.prod(_extent("reqntid", directives) or _extent("maxntid", directives) or (1,))
    workgroups = math.prod(_extent("minnctapersm", directives) or (1,))
    # No multiprocessor holds so many threads that each has fewer than 32.
    return max(registers_that_fit(threads or 1, workgroups or 1), 32)


def _parameter(kernel: str, text: str) -> RawParameter:
    type, name = _PARAMETER_TYPE.search(text), _PARAMETER_NAME.search(text)
    count = integer(name[2] or "1") if name else None
    if not type or not name or count is None:
        message = f"cannot read the parameter {' '.join(text.split())[:80]!r} of the kernel {kernel}"
        raise ParseError(message, "declare it as in `.param .u64 x`; textures and surfaces are not supported")
    size = int(type[2]) // 8 * (2 if type[3] else 1)
    if name[2]:
        return RawParameter(name[1], size * count)
    return RawParameter(name[1], size, type[1])


def _extent(directive: str, text: str) -> Extent | None:
    match = re.search(rf"\.{directive}\s+(\w+)(?:\s*,\s*(\w+))?(?:\s*,\s*(\w+))?", text)
    if not match:
        return None
    x, y, z = (integer(size) or 0 for size in match.groups("1"))
    return x, y, z


def _check_signature(entry: Entry) -> None:
    signature = entry.signature
    if signature is None:
        return
    if unknown := set(signature.hidden) - {"status"}:
        message = (
            f"the kernel {entry.name} has a hidden parameter {min(unknown)!r} that this vyre cannot pass"
        )
        raise ParseError(message, "upgrade vyre-py, or compile the program again")
    if [p.size for p in raw_parameters(signature)] != [p.size for p in entry.parameters]:
        message = f"the parameters of the kernel {entry.name} are not those of its vyre-signature comment"
        raise ParseError(message, "compile the program again, or delete the comment to pass raw arguments")
