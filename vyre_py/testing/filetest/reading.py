"""The text of a file test to a `FileTest`."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from vyre_py.errors import ParseError, Source, Span
from vyre_py.front.files import normalise, read_text
from vyre_py.ir.config import DispatchConfig
from vyre_py.testing.filetest.launches import Array, Fault, Launch, Options
from vyre_py.testing.filetest.running import FileTest

_TEXT = r'"(?:[^"\\]|\\.)*"'
_OPTION = re.compile(rf"\s*(-D\s*)?(\w+)=({_TEXT}|\S+)")
_ARGUMENT = re.compile(r"(\w+)\s*(?:=(.*?))?(?:->(.*))?")
_MARK = re.compile(r"#!((?: +[a-z-]+)+) *$")


def load(path: str | os.PathLike[str]) -> FileTest:
    return read(read_text(path), os.fsdecode(path))


def read(text: str, name: str = "<file test>") -> FileTest:
    test = FileTest(Source(name, normalise(text)), [], [], [])
    for number, line in enumerate(test.source.text.split("\n"), 1):
        if line.lstrip().startswith("#:"):
            try:
                _read_directive(test, line.strip()[2:].strip(), number)
            except (ValueError, TypeError, IndexError):
                fix = "see `python -m pydoc vyre_py.testing.filetest` for the format"
                span = Span(test.source, number, 1)
                raise ParseError("this line of a file test cannot be read", fix, span) from None
        elif mark := _MARK.search(line):
            test.findings.extend((number, code) for code in mark[1].split())
    if test.findings and not test.refusals:
        test.refusals.append(Options())
    if bool(test.findings) != bool(test.refusals) or not (test.launches or test.findings):
        fix = "add a launch under `#: run KERNEL`, or mark a refused line with `#! CODE`"
        raise ParseError(f"{name} does not say what is expected", fix)
    return test


def _read_directive(test: FileTest, text: str, line: int) -> None:
    argument = _ARGUMENT.fullmatch(text)
    word, _, rest = text.partition(" ")
    first, _, others = rest.strip().partition(" ")
    if argument and argument.lastindex != 1:
        launch = test.launches[-1]
        for values, words in ((launch.given, argument[2]), (launch.expected, argument[3])):
            if words is not None:
                values.setdefault(argument[1], []).extend(words.split())
    elif word == "run":
        named = _read_options(others)
        grid, only = _read_numbers(named.pop("grid", None)), named.pop("only", None)
        devices = tuple(only.split(",")) if only else ()
        if not first or not {*devices} <= {"reference", "sim", "cpu", "cuda"}:
            raise ValueError(text)
        test.launches.append(Launch(first, _combinations(named), grid, only=devices, line=line))
    elif word == "refuse":
        test.refusals.extend(_combinations(_read_options(rest)))
    elif word == "array":
        named = _read_options(others)
        shape, offset = _read_numbers(named.pop("shape", "")) or (), int(named.pop("offset", 0))
        strides = [_read_numbers(each) or () for each in named.pop("strides", "").split("|") if each]
        if named or min(*shape, offset) < 0 or any(len(each) != len(shape) for each in strides):
            raise ValueError(text)
        test.launches[-1].arrays[first] = Array(shape, tuple(strides), offset)
    elif word == "prints":
        test.launches[-1].prints.append(str(json.loads(rest)))
    elif word == "fault":
        named = _read_options(others)
        thread = _read_numbers(named.pop("thread", None))
        test.launches[-1].fault = Fault(first, thread=thread, **named)
    else:
        raise ValueError(text)


def _read_options(text: str) -> dict[str, str]:
    """By name; those of constants start with -D."""
    if _OPTION.sub("", text).strip():
        raise ValueError(text)
    return {
        ("-D" if define else "") + name: json.loads(value) if value.startswith('"') else value
        for define, name, value in _OPTION.findall(text)
    }


def _read_numbers(text: str | None) -> tuple[int, ...] | None:
    return None if text is None else tuple(map(int, text.split(",")))


def _combinations(named: Mapping[str, str]) -> list[Options]:
    combinations = []
    for values in itertools.product(*(value.split("|") for value in named.values())):
        rest = dict(zip(named, values, strict=True))
        constants = {key[2:]: _read_constant(rest.pop(key)) for key in named if key.startswith("-D")}
        budget = int(rest.pop("ulp_budget")) if "ulp_budget" in rest else None
        config = DispatchConfig(budget, rest.pop("bounds", "zero"), constants)
        combinations.append(Options(config, rest.pop("sm", None), int(rest.pop("subgroup", 32))))
        if rest:
            raise ValueError(rest)
    return combinations


def _read_constant(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
