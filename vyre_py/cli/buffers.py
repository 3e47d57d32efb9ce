"""Turns the arguments of a command line into a kernel's, and buffers back into files."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vyre_py.cli.arguments import Argument, File, Scalar
from vyre_py.cli.options import suffix
from vyre_py.cli.output import complain, read_bytes
from vyre_py.errors import LaunchError, printable
from vyre_py.ir.signature import Parameter, Signature
from vyre_py.ir.types import BF16, VALUE_TYPES, ValueType
from vyre_py.ptx.entries import RawParameter

_NPY_MAGIC = b"\x93NUMPY"
_ARCHIVES = (".npz", ".pt", ".pth", ".safetensors")
_TEXTS = (".csv", ".tsv", ".txt", ".json")


def for_signature(signature: Signature, given: Sequence[Argument]) -> list[Any]:
    _expect_count(signature.name, signature.parameters, given)
    values = []
    for parameter, argument in zip(signature.parameters, given, strict=True):
        if not _suits(parameter, argument):
            declared = f"{parameter.access} {parameter.type}[]" if parameter.access else parameter.type
            raise _mismatch(signature.name, signature.parameters, parameter, f"is `{declared}`", argument)
        values.append(argument.value if isinstance(argument, Scalar) else _read(argument, parameter.type))
    return values


def for_raw_kernel(name: str, parameters: Sequence[RawParameter], given: Sequence[Argument]) -> list[Any]:
    _expect_count(name, parameters, given)
    values = []
    for parameter, argument in zip(parameters, given, strict=True):
        type = VALUE_TYPES[argument.type if isinstance(argument, Scalar) else "u64"]
        kind = (parameter.type or "b")[0]
        # A 16-bit float has no PTX parameter type of its own.
        clashes = kind != "b" and type.size > 2 and type.is_float != (kind == "f")
        if type.size != parameter.size or clashes:
            declared = f"takes {parameter.size} bytes" + (f" (.{parameter.type})" if parameter.type else "")
            raise _mismatch(name, parameters, parameter, declared, argument)
        values.append(
            type.dtype.type(argument.value) if isinstance(argument, Scalar) else _read(argument, None)
        )
    return values


def _suits(parameter: Parameter, argument: Argument) -> bool:
    if isinstance(argument, File):
        return parameter.access is not None and argument.access != ("in" if parameter.is_written else "out")
    wanted, type = parameter.type, VALUE_TYPES[argument.type]
    same_width = wanted.is_integer and type.is_integer and wanted.bits == type.bits
    return parameter.access is None and (type is wanted or same_width)


def _expect_count(
    name: str, parameters: Sequence[Parameter | RawParameter], given: Sequence[Argument]
) -> None:
    if len(given) != len(parameters):
        takes = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
        raise LaunchError(f"{name} takes {takes}, and was given {len(given)}", _usage(parameters))


def _mismatch(
    name: str,
    parameters: Sequence[Parameter | RawParameter],
    parameter: Parameter | RawParameter,
    declared: str,
    argument: Argument,
) -> LaunchError:
    message = f"argument `{parameter.name}` of {name} {declared}, and was given {printable(str(argument))}"
    return LaunchError(message, _usage(parameters))


def _usage(parameters: Sequence[Parameter | RawParameter]) -> str:
    return f"give, in this order: {' '.join(map(_flag, parameters))}" if parameters else "give none"


def _flag(parameter: Parameter | RawParameter) -> str:
    if isinstance(parameter, Parameter):
        size = ":BYTES" if parameter.access == "out" else ""
        return f"--{parameter.access or parameter.type} {parameter.name.upper()}{size}"
    if parameter.type in ("f32", "f64"):
        return f"--{parameter.type} X"
    if parameter.size == 8:
        return "(a buffer or 64-bit scalar)"
    return f"--i{8 * parameter.size} N" if parameter.type else f"({parameter.size} bytes)"


def _is_npy(path: str) -> bool:
    return path.lower().endswith(".npy")


def _read(file: File, type: ValueType | None) -> NDArray[Any]:
    """The buffer's first content. Raw bytes take the declared `type`, if there is one."""
    dtype, name = type.dtype if type else np.dtype(np.uint8), printable(file.path)
    data = b"" if file.access == "out" else read_bytes(file.path)
    if file.access != "out" and _is_npy(file.path):
        return _from_npy(file, data, type)
    is_archive = data.startswith(_NPY_MAGIC) or suffix(file.path) in _ARCHIVES
    # A kernel on bytes may mean to read any format, and another compiler's may take bytes.
    if (is_archive and (type is None or type.size > 1)) or (
        suffix(file.path) in _TEXTS and dtype.itemsize > 1
    ):
        taken = f"{name} is taken as raw {f'{type} ' if type else ''}bytes, whatever format it has"
        _object(file, taken, "use a file of np.save's whose name ends in .npy, or name raw bytes .bin")
    size = file.size or len(data)
    if size % dtype.itemsize:
        message = f"{name} has {size} bytes, which is no whole number of {type}"
        raise LaunchError(message, f"give a multiple of {dtype.itemsize} bytes")
    return np.zeros(size // dtype.itemsize, dtype) if file.access == "out" else np.frombuffer(data, dtype)


def _object(file: File, message: str, fix: str) -> None:
    """To what is only read, a warning."""
    if file.access == "inout":
        raise LaunchError(f"{message}, so writing it back would lose data", fix)
    complain(f"vyre-ptx: {message}. Fix: {fix}")


def _from_npy(file: File, data: bytes, type: ValueType | None) -> NDArray[Any]:
    name, content = printable(file.path), io.BytesIO(data)
    try:
        array: NDArray[Any] = np.lib.format.read_array(content, allow_pickle=False)
    except Exception as error:  # NumPy's reader lets the errors of Python's tokenizer through.
        fix = "save an array of numbers with np.save, or give raw bytes another suffix"
        raise LaunchError(f"{name} is not a whole .npy file: {printable(str(error)[:200])}", fix) from None
    if rest := content.read():
        more = "a second array" if rest.startswith(_NPY_MAGIC) else f"{len(rest)} bytes after its array"
        _object(file, f"{name} has {more}, and only the first array is read", "save one array to each file")
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    if type is BF16 and array.dtype == np.dtype("V2"):
        # The format has no name for bfloat16, and keeps only its size.
        return array.view(type.dtype)
    if type and array.dtype != type.dtype:
        fix = f'save it converted: np.save(path, array.astype("{type.dtype}"))'
        raise LaunchError(f"{name} holds {array.dtype}, and the kernel declares {type}", fix)
    return array


def file_content(path: str, array: NDArray[Any]) -> bytes:
    if not _is_npy(path):
        return array.tobytes()
    content = io.BytesIO()
    np.save(content, array, allow_pickle=False)
    return content.getvalue()
