"""A plan as files: in a folder, or packed for the cache."""

from __future__ import annotations

import glob
import hashlib
import io
import json
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import attrs

from vyre_py.errors import ParseError, VyreError, printable
from vyre_py.gate.targets import find_target
from vyre_py.ir.config import DispatchConfig, bad_option
from vyre_py.ir.signature import read_signatures
from vyre_py.ir.types import VALUE_TYPES
from vyre_py.runtime.compiling.assembler import Resources
from vyre_py.stages import logger
from vyre_py.tune.chunks import GRID_ARGUMENTS, Chunk, Origin, PlanContents, scratch_argument
from vyre_py.tune.consistency import check_against_chunks

FORMAT = "vyre-plan"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"

# A file's name holds a digest of its content, so that two plans written to one folder never mix.
_FILE_NAME = re.compile(r"\w+-([0-9a-f]{16})\.(?:vyre|ptx|cubin)")
_NAME_LENGTH = 100


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _manifest_digest(manifest: dict[str, Any]) -> str:
    """Of the fields, however the JSON is laid out."""
    fields = {name: value for name, value in manifest.items() if name != "digest"}
    return _digest(json.dumps(fields, sort_keys=True).encode())


def _files(plan: PlanContents) -> dict[str, bytes]:
    """By name, the manifest last."""
    files, chunks = {}, []
    for chunk in plan.chunks:
        names = {}
        for kind, content in (
            ("vyre", chunk.source.encode()),
            ("ptx", chunk.ptx.encode()),
            ("cubin", chunk.cubin),
        ):
            if content is not None:
                names[kind] = f"{chunk.name[-_NAME_LENGTH:]}-{_digest(content)}.{kind}"
                files[names[kind]] = content
        chunks.append(
            {
                "name": chunk.name,
                "files": names,
                "arguments": chunk.arguments,
                "constants": chunk.constants,
                "resources": chunk.resources and chunk.resources._asdict(),
                "origins": chunk.origins,
            }
        )
    manifest = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "signature": plan.signature.comment(),
        "config": attrs.asdict(plan.config, recurse=False) | {"constants": dict(plan.config.constants)},
        "sm": plan.sm,
        "chunk": plan.chunk,
        "scratch": plan.scratch,
        "chunks": chunks,
    }
    manifest["digest"] = _manifest_digest(json.loads(json.dumps(manifest)))
    return files | {MANIFEST: json.dumps(manifest).encode() + b"\n"}


def _plan(read: Callable[[str], bytes], where: str) -> PlanContents:
    try:
        manifest = json.loads(read(MANIFEST))
        if manifest["format"] != FORMAT:
            raise ValueError("it is of another format")
        if manifest["version"] != FORMAT_VERSION:
            message = (
                f"{where} holds a plan of version {manifest['version']!r}; this vyre reads {FORMAT_VERSION}"
            )
            raise ParseError(message, "upgrade vyre-py, or tune the kernel again")
        if "digest" in manifest and manifest["digest"] != _manifest_digest(manifest):
            raise ValueError(f"{MANIFEST} is not what was written")
        (signature,) = read_signatures(manifest["signature"]).values()
        scratch = {VALUE_TYPES[type].name: int(count) for type, count in manifest["scratch"].items()}
        chunks = tuple(_chunk(fields, read) for fields in manifest["chunks"])
        config = DispatchConfig(**manifest["config"])
        known = {*(p.name for p in signature.parameters), *GRID_ARGUMENTS, *map(scratch_argument, scratch)}
        for chunk in chunks:
            if not known.issuperset(chunk.arguments) or not set(chunk.constants) <= set(config.constants):
                raise ValueError(f"{chunk.name} takes what the plan does not have")
        if not chunks or min(scratch.values(), default=1) < 1:
            raise ValueError("it has no chunks, or an empty scratch buffer")
        plan = PlanContents(
            signature, config, find_target(manifest["sm"]).name, int(manifest["chunk"]), chunks, scratch
        )
        if "digest" not in manifest:
            check_against_chunks(plan)
        return plan
    except OSError as error:
        message = f"cannot read {printable(str(error.filename or where))}: {error.strerror}"
        raise ParseError(message, "name a folder that `vyre-ptx tune` or plan.save wrote") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ParseError(f"the plan in {where} is damaged ({error!r})", "tune the kernel again") from None


def _chunk(fields: dict[str, Any], read: Callable[[str], bytes]) -> Chunk:
    contents = {}
    for kind, name in fields["files"].items():
        match = _FILE_NAME.fullmatch(name)
        contents[kind] = read(name) if match else b""
        if name.rpartition("-")[0] != fields["name"][-_NAME_LENGTH:]:
            raise ValueError(f"{name} is not a file of {fields['name']}")
        if not match or _digest(contents[kind]) != match[1]:
            raise ValueError(f"{name} is not the file that was written")
    return Chunk(
        str(fields["name"]),
        contents["vyre"].decode(),
        tuple(fields["arguments"]),
        tuple(fields["constants"]),
        {int(line): Origin(*origin) for line, origin in fields["origins"].items()},
        contents["ptx"].decode(),
        contents.get("cubin"),
        Resources(**fields["resources"]) if fields["resources"] else None,
    )


def pack(plan: PlanContents) -> bytes:
    """zipfile would compress on one core, so it stores what threads have compressed."""
    files = _files(plan)
    with ThreadPoolExecutor() as threads, zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        compressed = threads.map(lambda content: zlib.compress(content, 1), files.values())
        for name, content in zip(files, compressed, strict=True):
            archive.writestr(name, content)
    return packed.getvalue()


def unpack(packed: bytes) -> PlanContents:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        return _plan(lambda name: zlib.decompress(archive.read(name)), "the cache")


def _path(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, (str, os.PathLike)) or "\0" in os.fsdecode(folder) or not os.fsdecode(folder):
        raise bad_option(f"{repr(folder)[:80]} is not the path of a folder", "give a str or a Path")
    return Path(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps others out, where folders can be locked, since a writer removes the old plan's files."""
    with ExitStack() as cleanup:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                cleanup.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def read_folder(folder: str | os.PathLike[str]) -> PlanContents:
    path = _path(folder)
    with _locked(path):
        plan = _plan(lambda name: (path / name).read_bytes(), printable(str(path)))
        # Without a digest, only its files tell of a lost last chunk that is passed no values.
        stem = plan.chunks[-1].name.rstrip("_").rstrip("0123456789")
        for stray in path.glob(f"{glob.escape(stem)}{len(plan.chunks)}-*.vyre"):
            message = "%s is not in the manifest. Fix: remove it if it is another plan's, or else tune again"
            logger.warning(message, printable(str(stray)))
        return plan


def check_folder(folder: str | os.PathLike[str]) -> set[str]:
    """Refuses a place where a plan cannot go. Returns the files of the plan that is there now."""
    path = _path(folder)
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] == FORMAT:
            names = [name for chunk in manifest["chunks"] for name in chunk["files"].values()]
            return set(filter(_FILE_NAME.fullmatch, names))
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise _unwritable(path, error) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    message = f"{printable(str(path / MANIFEST))} is not a plan's manifest, and would be replaced"
    raise VyreError(message, "remove it, or name another folder")


def write_plan(plan: PlanContents, folder: str | os.PathLike[str]) -> None:
    """The manifest goes last, so a reader finds the old plan or the new. A failure takes back its files."""
    path, files, lock = _path(folder), _files(plan), ExitStack()
    new_folders = [parent for parent in (path, *path.parents) if not os.path.lexists(parent)]
    partial, leftovers = path / f".vyre-{os.urandom(8).hex()}.partial", set[str]()
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.enter_context(_locked(path))
        replaced = check_folder(path)
        for name, content in files.items():
            if name != MANIFEST and not (path / name).exists():
                leftovers.add(name)
            partial.write_bytes(content)
            partial.replace(path / name)
        leftovers, new_folders = replaced - files.keys(), []
    except OSError as error:
        raise _unwritable(path, error) from None
    finally:
        with lock:
            for name in (partial.name, *leftovers):
                with suppress(OSError):
                    (path / name).unlink()
            for made in new_folders:
                with suppress(OSError):
                    made.rmdir()


def _unwritable(path: Path, error: OSError) -> VyreError:
    message = f"cannot write a plan to {printable(str(path))}: {error.strerror}"
    return VyreError(message, "name a folder that you can write to, with room on its disk")
