"""The disk cache: checksummed entries, published by rename, that any number of processes may share."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vyre_py.errors import DeviceError
from vyre_py.version import __version__

DEFAULT_LIMIT_BYTES = 512 << 20

_MAGIC = b"vyre-cache 1\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.vyre-(?:(?P<entry>entry)|[0-9a-f]{16}\.partial)")
_ABANDONED_SECONDS = 3600
# Whoever sets VYRE_CACHE to one of these means no folder of that name.
_OFF = ("0", "off", "false", "no")
_ON = ("", "1", "on", "true", "yes")
_BINARY = getattr(os, "O_BINARY", 0)

_log = logging.getLogger("vyre_py")
_room: dict[tuple[Path, int], int] = {}
"""By folder and limit, the bytes that this process may still write before it measures the folder again."""


class CacheInfo(NamedTuple):
    folder: Path | None
    """None if the cache is off."""
    entries: int
    bytes: int
    limit_bytes: int


class _Folder(NamedTuple):
    path: Path
    named: bool
    """Whether VYRE_CACHE names it, which vouches for everyone who can write there."""


def make_key(*parts: object) -> str:
    """A SHA-256 of this compiler's version and `parts`: bytes, text, or values with a stable repr."""
    digest = hashlib.sha256()
    for part in (__version__, *parts):
        if not isinstance(part, bytes):
            part = (part if isinstance(part, str) else repr(part)).encode("utf-8", "surrogatepass")
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return digest.hexdigest()


def is_on() -> bool:
    return _setting() not in _OFF


def _setting() -> str:
    return os.environ.get("VYRE_CACHE", "").strip().lower()


def fetch(key: str) -> bytes | None:
    """What was stored under `key`. A damaged entry is deleted, and counts as missing."""
    folder = _find_folder()
    if folder is None:
        return None
    path = _entry_path(folder, key)
    try:
        # Without O_NONBLOCK, a pipe of this name would block for ever.
        with open(os.open(path, os.O_RDONLY | _BINARY | getattr(os, "O_NONBLOCK", 0)), "rb") as file:
            facts = os.fstat(file.fileno())
            usable = stat.S_ISREG(facts.st_mode) and (folder.named or _is_private(facts))
            header, payload = (file.read(_HEADER_BYTES), file.read()) if usable else (b"", b"")
    except OSError:
        return None
    if header != _header(key, payload):
        _log.info("cache: dropping the damaged entry %s", path)
        discard(key)
        return None
    with suppress(OSError):
        os.utime(path)
    return payload


def store(key: str, payload: bytes) -> None:
    """Publishes an entry, if the disk allows it."""
    folder = _find_folder()
    limit, size = _limit_bytes(), _HEADER_BYTES + len(payload)
    if folder is None or size > limit:
        return
    partial = folder.path / f"{key}.vyre-{os.urandom(8).hex()}.partial"
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
        with open(os.open(partial, flags, 0o666 if folder.named else 0o600), "wb") as file:
            file.write(_header(key, payload))
            file.write(payload)
        os.replace(partial, _entry_path(folder, key))
    except OSError as error:
        _log.info("cache: cannot write to %s: %s", folder.path, error)
        return
    finally:
        with suppress(OSError):
            partial.unlink()
    room = _room.get((folder.path, limit), 0) - size
    _room[folder.path, limit] = room if room >= 0 else _evict(folder.path, limit)


def discard(key: str) -> None:
    if folder := _find_folder():
        with suppress(OSError):
            _entry_path(folder, key).unlink()


def cache_info() -> CacheInfo:
    """Where the cache is, and what it holds."""
    folder = _find_folder()
    if folder is None:
        return CacheInfo(None, 0, 0, _limit_bytes())
    sizes = [facts.st_size for _, facts, is_entry in _own_files(folder.path) if is_entry]
    return CacheInfo(folder.path, len(sizes), sum(sizes), _limit_bytes())


def clear_cache() -> int:
    """Removes the cache's entries, and nothing else in its folder. Returns how many there were."""
    folder = _find_folder()
    removed = 0
    for path, _, is_entry in _own_files(folder.path) if folder else ():
        try:
            os.unlink(path)
        except FileNotFoundError:
            continue
        except OSError as error:
            message = f"cannot remove the cache entry {path}: {error.strerror}"
            raise DeviceError(message, "make the folder writable, or name another in VYRE_CACHE") from None
        removed += is_entry
    return removed


def _entry_path(folder: _Folder, key: str) -> Path:
    return folder.path / f"{key}.vyre-entry"


def _header(key: str, payload: bytes) -> bytes:
    # The key is in the checksum, so that an entry under the wrong name is a damaged one.
    digest = hashlib.sha256(key.encode())
    digest.update(payload)
    return _MAGIC + digest.digest()


def _limit_bytes() -> int:
    given = os.environ.get("VYRE_CACHE_SIZE", "").strip()
    if match := re.fullmatch(r"([0-9]{1,18}) ?([KMG]?)(?:I?B)?", given.upper()):
        return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]
    if given:
        _log.warning("VYRE_CACHE_SIZE=%r is ignored. Fix: give a size such as 500M or 2G", given)
    return DEFAULT_LIMIT_BYTES


def _is_private(facts: os.stat_result) -> bool:
    if sys.platform == "win32":  # Its access lists are not in `stat`; the profile's folders are private.
        return True
    return facts.st_uid == os.geteuid() and not facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _user_cache_home() -> Path | None:
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA") if sys.platform == "win32" else ("XDG_CACHE_HOME",):
        if os.path.isabs(os.environ.get(variable, "")):
            return Path(os.environ[variable])
    home = os.path.expanduser("~")
    if not os.path.isabs(home) or not os.path.isdir(home) or home == "/":
        return None
    return Path(home, "Library/Caches" if sys.platform == "darwin" else ".cache")


def _claim(path: Path, *, follow_link: bool) -> _Folder | None:
    with suppress(OSError):
        path.mkdir(0o700, parents=True, exist_ok=True)
        facts = os.stat(path, follow_symlinks=follow_link)
        if stat.S_ISDIR(facts.st_mode) and _is_private(facts):
            return _Folder(path, named=False)
        _log.info("cache: %s is not used, since another user owns it or may write to it", path)
    return None


def _find_folder() -> _Folder | None:
    if not is_on():
        return None
    if _setting() not in _ON:
        return _Folder(Path(os.path.expanduser(os.environ["VYRE_CACHE"])), named=True)
    home = _user_cache_home()
    if home and (folder := _claim(home / "vyre-py", follow_link=True)):
        return folder
    name = "vyre-py" if sys.platform == "win32" else f"vyre-py-{os.geteuid()}"
    try:
        return _claim(Path(tempfile.gettempdir(), name), follow_link=False)
    except OSError:
        return None


def _own_files(folder: Path) -> Iterator[tuple[str, os.stat_result, bool]]:
    """The path and facts of each file that the cache wrote, and whether it is a finished entry."""
    try:
        items = list(os.scandir(folder))
    except OSError:
        return
    for item in items:
        if match := _OWN_FILE.fullmatch(item.name):
            try:
                facts = item.stat(follow_symlinks=False)
            except OSError:
                continue
            if not stat.S_ISDIR(facts.st_mode):
                yield item.path, facts, bool(match["entry"])


def _evict(folder: Path, limit: int) -> int:
    """Brings the folder under its limit, oldest use first. Returns what may be written until next time."""
    entries = []
    for path, facts, is_entry in _own_files(folder):
        if is_entry:
            entries.append((facts.st_mtime_ns, facts.st_size, path))
        elif time.time() - facts.st_mtime > _ABANDONED_SECONDS:
            with suppress(OSError):
                os.unlink(path)
    total = sum(size for _, size, _ in entries)
    if total > limit:
        for _, size, path in sorted(entries)[:-1]:
            with suppress(OSError):
                os.unlink(path)
            total -= size
            if total <= limit - limit // 8:
                break
    # Others write here too, so take only a share of what is free.
    return max(0, limit - total) // 16
