"""The per-user folder of emitted modules and machine code.

An entry is named by a digest of all that it depends on, written atomically and never changed, so processes need no
lock. Nothing here may fail a query: without a usable folder fgc only compiles more often.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import platformdirs

from fgc.base.errors import DataError
from fgc.base.files import replacing

F = TypeVar("F", bound=Callable[..., Any])

MOST_BYTES = 512 * 2**20
_ENTRIES = "*fgc_*"  # drafts included


def folder() -> Path:
    return Path(os.environ.get("FGC_CACHE_DIR") or platformdirs.user_cache_dir("fgc"))


def entry(stem: str, *depends_on: object, ending: str) -> Path:
    digest = hashlib.sha256(repr(depends_on).encode()).hexdigest()[:24]
    return folder() / f"fgc_{stem}_{digest}{ending}"


def write(path: Path, content: bytes) -> None:
    with suppress(OSError, DataError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(content)
        if path.stem.endswith("0"):  # one digest in sixteen: listing the folder costs more than a write
            trim(MOST_BYTES)


def store(path: Path, content: bytes) -> None:
    """Writes content behind its checksum, for `fetch`."""
    write(path, hashlib.sha256(content).digest() + content)


def fetch(path: Path) -> bytes | None:
    """What `store` wrote, unless it is absent or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None


def remembered(function: F) -> F:
    """Caches on disk a function from numbers and tuples to JSON values. It must use no other file of fgc."""

    @functools.lru_cache(1024)
    def recalled(*arguments: object) -> Any:
        path = entry(function.__name__, Path(function.__code__.co_filename).read_bytes(), arguments, ending=".bin")
        if (content := fetch(path)) is None:
            store(path, content := json.dumps(function(*arguments)).encode())
        return json.loads(content)

    return cast(F, recalled)


def size() -> int:
    return sum(length for _, length, _ in _entries())


def trim(most_bytes: int) -> None:
    """Removes entries, those longest unused first, until the rest fit."""
    kept = 0
    for _, length, path in sorted(_entries(), reverse=True):
        kept += max(length, 1)
        if kept > most_bytes:
            with suppress(OSError):
                path.unlink()


def _entries() -> list[tuple[float, int, Path]]:
    found = []
    for path in folder().glob(_ENTRIES):
        with suppress(OSError):  # another process may be trimming too
            status = path.stat()
            found.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    return found
