"""Reads and writes files and streams. A file is written whole or not at all."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal, TextIO

from vyre_py.errors import VyreError, printable

STDOUT = "-"

_FIXES = {
    errno.ENOENT: "check the path: its folder must exist",
    errno.EISDIR: "name a file, not a folder",
    errno.ENOSPC: "free some space, or write elsewhere",
}


@contextmanager
def _reporting(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        fix = _FIXES.get(getattr(error, "errno", 0)) if verb == "write" else None
        message = f"cannot {verb} {printable(path[:200])}: {reason}"
        raise VyreError(message, fix or "check the path and its permissions") from None


def read_bytes(path: str, limit: int = -1) -> bytes:
    with _reporting("read", path), open(path, "rb") as file:
        return file.read(limit)


def show(text: str) -> None:
    """Prints a result."""
    _send(sys.stdout, (text + "\n").encode(errors="backslashreplace"))


def complain(text: str) -> None:
    """Prints anything else."""
    with suppress(VyreError, BrokenPipeError):
        _send(sys.stderr, (text + "\n").encode(errors="backslashreplace"))


def _send(stream: TextIO | None, data: bytes) -> None:
    with _reporting("write", "the standard output"):
        if stream is None:
            raise OSError(errno.EBADF, "it is closed")
        if not hasattr(stream, "buffer"):
            stream.write(data.decode(errors="replace"))
            return
        try:
            stream.flush()
            # An unbuffered stream may take only a part.
            rest = memoryview(data)
            while rest:
                rest = rest[stream.buffer.write(rest) :]
            stream.flush()
        except OSError:
            # Python would try again at exit, and print its own complaint.
            with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
            raise


def file_id(path: str, dash: Literal["stdin", "stdout"] | None = None) -> object:
    """Equal for all names of one file or pipe, which need not exist yet. `dash` is what `-` stands for."""
    stream = dash if path == STDOUT else None
    try:
        status = os.stat(getattr(sys, stream).fileno() if stream else path)
    except (OSError, ValueError, AttributeError):
        return object() if stream or "\0" in path else os.path.realpath(path)
    may_be_shared = not stat.S_ISREG(status.st_mode) and not stat.S_ISFIFO(status.st_mode)
    return object() if may_be_shared else (status.st_dev, status.st_ino)


def is_opened_by_the_shell(path: str) -> bool:
    """Whether a path leads to a descriptor of this process. Such a file is added to, never replaced."""
    return bool(_own_stream(path)) or os.path.abspath(path).startswith("/dev/fd/")


def write_all(contents: Mapping[str, bytes], result: str | None = None) -> None:
    """Writes every file beside its place, and only then moves them in. Pipes and devices are written to.

    `result` is shown before the move, so that no file has changed if showing it fails.
    """
    staged: dict[str, str] = {}
    try:
        for path, data in contents.items():
            with _reporting("write", path):
                if _is_replaced(path):
                    folder = os.path.dirname(os.path.realpath(path))
                    staged[path] = os.path.join(folder, f".vyre-{os.urandom(8).hex()}.partial")
                    _stage(staged[path], path, data)
        for path, data in contents.items():
            if path not in staged:
                _write_through(path, data)
        if result is not None:
            show(result)
        for path, partial in staged.items():
            with _reporting("write", path):
                os.replace(partial, os.path.realpath(path))
    finally:
        for partial in staged.values():
            with suppress(OSError):
                os.unlink(partial)


def _own_stream(path: str) -> TextIO | None:
    """The stream that a path such as /dev/stdout leads to. It may be a file that the shell appends to."""
    if path == STDOUT:
        return sys.stdout
    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(number)):
                return stream
    return None


def _is_replaced(path: str) -> bool:
    if path == STDOUT or _own_stream(path):
        return False
    if not os.path.basename(path) or os.path.isdir(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    try:
        is_ordinary = stat.S_ISREG(os.stat(path).st_mode)
    except FileNotFoundError:
        return True
    if not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return is_ordinary and not is_opened_by_the_shell(path)


def _stage(partial: str, path: str, data: bytes) -> None:
    with open(partial, "xb") as file:
        with suppress(FileNotFoundError):
            old = os.stat(path)
            with suppress(OSError, AttributeError):
                os.chown(partial, old.st_uid, old.st_gid)
            with suppress(PermissionError):
                os.chmod(partial, stat.S_IMODE(old.st_mode))
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _write_through(path: str, data: bytes) -> None:
    if (stream := _own_stream(path)) or path == STDOUT:
        _send(stream, data)
        return
    with _reporting("write", path), open(path, "ab") as file:
        file.write(data)
