"""The entries on disk. Every failure here is a miss.

An entry is one file, which appears whole or not at all: a line with the format's version, a
line with the SHA-256 of its key and the rest, a line of JSON, and then any bytes.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..environment import CACHE_DIR, CACHE_SIZE

FORMAT = 1
_FIRST_LINE = f"devkit cache {FORMAT}\n".encode()
_WHOLE, _PARTIAL = ".devkit-entry", ".devkit-partial"
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Entry:
    """One stored result. `facts` is its JSON, which always has a "kind" and a "name"."""

    facts: dict[str, Any]
    data: bytes = b""


def directory() -> Path:
    if chosen := CACHE_DIR.read():
        return chosen
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "devkit")


def size_cap() -> int:
    """Return the most bytes that the cache may hold. 0 means that the cache is off."""
    return CACHE_SIZE.read()


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode() + b"\n"


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user can have written the file, which holds code to be run."""
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o22)


def read(key: str, is_use: bool = True) -> Entry | None:
    """Return the key's entry, or None on a miss. With `is_use`, a hit delays its eviction."""
    path = directory() / (key + _WHOLE)
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if not _is_private(status) or file.readline(64) != _FIRST_LINE:
                return None
            checksum, body = file.readline(128), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, body):
        return None
    if is_use:
        with contextlib.suppress(OSError):
            os.utime(path)
    facts, _, data = body.partition(b"\n")
    return Entry(json.loads(facts), data)


@functools.cache
def _warn(folder: Path, reason: str | None) -> None:
    logging.getLogger("devkit").warning(
        "devkit: cannot write to the cache in %s: %s", folder, reason
    )


def write(key: str, entry: Entry) -> None:
    folder, body = directory(), json.dumps(entry.facts).encode() + b"\n" + entry.data
    content, partial = _FIRST_LINE + _checksum(key, body) + body, None
    if len(content) > (cap := size_cap()):
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _evict(cap - len(content))
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=folder)
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, folder / (key + _WHOLE))
    except OSError as error:
        _warn(folder, error.strerror)
        if partial:
            _remove(partial)


def _files(suffix: str) -> Iterator[tuple[Path, os.stat_result]]:
    with contextlib.suppress(OSError):
        for path in directory().glob("*" + suffix):
            with contextlib.suppress(OSError):  # Another process removed it.
                yield path, path.stat()


def _remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def listing() -> list[tuple[str, os.stat_result]]:
    """Return each key with its file's status, the most recently used first."""
    files = [(path.stem, status) for path, status in _files(_WHOLE)]
    return sorted(files, key=lambda file: -file[1].st_mtime_ns)


def _evict(room: int) -> None:
    for key, status in listing():
        if (room := room - status.st_size) < 0:
            _remove(directory() / (key + _WHOLE))
    for path, status in _files(_PARTIAL):
        if status.st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
            _remove(path)


def clear() -> None:
    """Remove every entry, and leave other files in the folder alone."""
    for path, _ in (*_files(_WHOLE), *_files(_PARTIAL)):
        path.unlink(missing_ok=True)
