"""Reading and writing files, with errors that name them."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from fgc.base import limits
from fgc.base.errors import DataError, LimitError, OptionError

PathLike = str | os.PathLike[str]
_SMALL = 2**24  # bytes that may be unpacked before it is known how many follow


def suffix(path: PathLike) -> str:
    """The ending that tells a file's format: `.csv` for `A.CSV.gz`."""
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix


def _is_packed(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".gz")


@contextmanager
def _opened(path: PathLike) -> Iterator[io.BufferedIOBase]:
    try:
        with gzip.open(path) if _is_packed(path) else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"cannot be read: {getattr(error, 'strerror', None) or error}", file=os.fspath(path)) from None


def read_bytes(path: PathLike) -> bytes:
    """A file's content, unpacked if its name ends in .gz."""
    with _opened(path) as file:
        if _is_packed(path):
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
    """The same text as `read_text`, from `size` bytes at a time. A piece may end anywhere in a line."""

    def contents() -> Iterator[bytes]:
        with _opened(path) as file:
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
    """A file that takes the place of `path` once it is whole; after any failure the old one is still there."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe is written to, never replaced
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(4)}.tmp")
        try:
            with draft.open("xb") as file:
                with suppress(OSError):
                    shutil.copymode(target, draft)
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            if os.path.exists(draft):
                draft.unlink()
    except OSError as error:
        raise DataError(f"cannot be written: {error.strerror or error}", file=os.fspath(path)) from None


def write_bytes(path: PathLike, content: bytes) -> None:
    """Saves atomically, packed if the name ends in .gz."""
    with replacing(path) as file:
        file.write(gzip.compress(content, 6, mtime=0) if _is_packed(path) else content)


def write_text(path: PathLike, text: str) -> None:
    """Saves UTF-8 text, as `write_bytes` does."""
    write_bytes(path, text.encode(errors="backslashreplace"))
