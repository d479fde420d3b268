"""Reading and writing files, with errors that name them.

Every file of a user's is read and written here. So this is also where a command is kept from replacing its inputs.
"""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import secrets
import shutil
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from fgc.base import limits
from fgc.base.errors import DataError, LimitError, OptionError

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]
_SMALL = 2**24  # bytes that may be unpacked before it is known how many follow
PACKINGS: dict[str, tuple[Callable[..., Any], Callable[[bytes], bytes]]] = {  # how to open one, and how to pack
    ".gz": (gzip.open, partial(gzip.compress, compresslevel=6, mtime=0)),
    ".xz": (lzma.open, lzma.compress),
    ".bz2": (bz2.open, bz2.compress),
}


def _packing(path: PathLike) -> str:
    return next(filter(os.fspath(path).lower().endswith, PACKINGS), "")


def is_packed(path: PathLike) -> bool:
    return bool(_packing(path))


def unpacked_name(path: PathLike) -> str:
    """`A.CSV` for `A.CSV.gz`."""
    return os.fspath(path)[: -len(_packing(path)) or None]


def suffix(path: PathLike) -> str:
    """The ending that tells a file's format: `.csv` for `A.CSV.gz`."""
    return Path(unpacked_name(path)).suffix.lower()


@dataclass
class _Command:
    """The files of one command. An input is known by its device and inode, and so under any path or link."""

    outputs: list[PathLike] = field(default_factory=list)
    inputs: dict[tuple[int, int], PathLike] = field(default_factory=dict)
    renewable: set[PathLike] = field(default_factory=set)

    def check(self, output: PathLike) -> None:
        read = self.inputs.get(identity) if (identity := _identity(output)) else None
        if read is not None and not (read in self.renewable and suffix(output) == suffix(read)):
            alias = "" if os.fspath(read) == os.fspath(output) else f", `{os.fspath(read)}`"
            message = f"`{os.fspath(output)}` is one of the inputs{alias}, and would be overwritten"
            raise OptionError(message, hint="name another")


_command: ContextVar[_Command | None] = ContextVar("command", default=None)


def _identity(path: PathLike) -> tuple[int, int] | None:
    """None unless it is a regular file: a terminal may be both read and written."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Within this block and thread, no file that was read is replaced. Outside, nothing is noted."""
    token = _command.set(_Command())
    try:
        yield
    finally:
        _command.reset(token)


def note_input(path: PathLike, *, renewable: bool = False) -> None:
    """Protects a file, as reading it here does. One that is `renewable` may give way to another of its format."""
    if (command := _command.get()) and (identity := _identity(path)) and identity not in command.inputs:
        command.inputs[identity] = path
        command.renewable.update([path] * renewable)
        for output in command.outputs:
            command.check(output)


def note_output(path: PathLike) -> None:
    """Names a file that will be written, so that a clash stops the command before its work and not after."""
    if command := _command.get():
        command.check(path)
        if os.path.realpath(path) in map(os.path.realpath, command.outputs):
            raise OptionError(f"`{os.fspath(path)}` is named for two outputs", hint="name another")
        command.outputs.append(path)


@contextmanager
def opened(path: PathLike) -> Iterator[io.BufferedIOBase]:
    """A file to read bytes from, which are unpacked if its name ends in .gz, .xz or .bz2."""
    note_input(path)
    try:
        with PACKINGS[_packing(path)][0](path) if is_packed(path) else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"cannot be read: {getattr(error, 'strerror', None) or error}", file=os.fspath(path)) from None


def read_bytes(path: PathLike) -> bytes:
    """A file's content, unpacked if its name ends in .gz, .xz or .bz2."""
    with opened(path) as file:
        if is_packed(path):
            if len(content := file.read(_SMALL)) < _SMALL:
                return content
            # Measured before it is kept, so that a refusal takes little memory.
            while file.read(2**20):
                if file.tell() > limits.EXPANDED_BYTES:
                    raise too_large(path, "unpack it first")
            file.seek(0)
        return file.read()


def too_large(path: PathLike, hint: str) -> LimitError:
    return LimitError(f"{os.fspath(path)} unpacks to more than {limits.EXPANDED_BYTES >> 20} MB", hint=hint)


def read_text(path: PathLike, encoding: str | None = None) -> str:
    """A file's text, with every line end as a newline. The default encoding is UTF-8, with or without its mark."""
    return "".join(_decoded([read_bytes(path)], path, encoding))


def read_pieces(path: PathLike, encoding: str | None, size: int) -> Iterator[str]:
    """A file's text, as `read_text` gives it, from `size` bytes at a time. A piece may end anywhere in a line."""

    def contents() -> Iterator[bytes]:
        with opened(path) as file:
            yield from iter(lambda: file.read(size), b"")

    return _decoded(contents(), path, encoding)


def _decoded(contents: Iterable[bytes], path: PathLike, encoding: str | None) -> Iterator[str]:
    try:
        b"\0\0\0\0".decode(encoding or "utf-8", "ignore")  # refuses codecs that do not make text, such as `hex`
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding or "utf-8")(), translate=True)
    except (LookupError, TypeError, ValueError):
        raise OptionError(f"unknown encoding `{encoding}`") from None
    hint = "name the file's encoding with the `encoding` option, such as cp1252 or utf-16"
    wrong = DataError(f"is not {encoding or 'UTF-8'} text", hint=hint, file=os.fspath(path))
    lines, begun = 0, False
    for content in chain(filter(None, contents), [b""]):
        try:
            text = decoder.decode(content, final=not content)
        except UnicodeError as error:
            wrong.row = lines + content.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise wrong from None
        if "\0" in text:
            raise wrong
        if text:
            yield text if begun else text.removeprefix("\ufeff")
            lines, begun = lines + text.count("\n"), True


@contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole; after any failure the old one is still there.

    A `durable` one is on the disk before that, and clears away the drafts of saves to `path` that were killed.
    """
    if command := _command.get():
        command.check(path)
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe is written to, never replaced
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        if durable:
            _clear_drafts(target)
        with _draft(target) as file:
            with suppress(OSError):
                shutil.copymode(target, file.name)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if sys.platform == "win32":  # which renames no open file
                file.close()
            os.replace(file.name, target)
    except OSError as error:
        raise DataError(f"cannot be written: {error.strerror or error}", file=os.fspath(path)) from None


@contextmanager
def _draft(target: Path) -> Iterator[BinaryIO]:
    """A new file beside the target. It is locked while it is open, and the lock ends with the process."""
    while True:
        draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
        try:
            with draft.open("xb") as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # a file system without locks, where no draft is cleared
                        fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # or another save cleared it before it was locked
                    yield file
                    return
        finally:
            if os.path.exists(draft):
                draft.unlink()


def _clear_drafts(target: Path) -> None:
    """Removes the target's drafts that no process is writing."""
    is_draft = re.compile(re.escape(f".{target.name[:50]}.") + r"[0-9a-f]{8}\.tmp").fullmatch
    with suppress(OSError):
        for draft in filter(_identity, map(target.with_name, filter(is_draft, os.listdir(target.parent)))):
            with suppress(OSError):
                if sys.platform == "win32":  # which removes no open file
                    draft.unlink()
                else:
                    with draft.open("rb") as file:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        draft.unlink()


def write_pieces(path: PathLike, pieces: Iterable[bytes]) -> None:
    """Saves atomically, packed if the name ends in .gz, .xz or .bz2. Each piece is let go before the next is made."""
    with replacing(path) as file:
        file.writelines(map(PACKINGS[_packing(path)][1], pieces) if is_packed(path) else pieces)


def write_bytes(path: PathLike, content: bytes) -> None:
    write_pieces(path, [content])


def write_text(path: PathLike, text: str) -> None:
    """Saves UTF-8 text, as `write_pieces` does."""
    write_bytes(path, text.encode(errors="backslashreplace"))
