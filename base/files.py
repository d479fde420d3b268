"""Reading and writing whole files, with errors that name them."""

from __future__ import annotations

import gzip
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fgc.base import limits
from fgc.base.errors import DataError, LimitError, OptionError

PathLike = str | os.PathLike[str]


def suffix(path: PathLike) -> str:
    """The ending that tells a file's format: `.csv` for `A.CSV.gz`."""
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix


def read_bytes(path: PathLike) -> bytes:
    """A file's content, unpacked if its name ends in .gz."""
    name = os.fspath(path)
    try:
        if not name.lower().endswith(".gz"):
            return Path(name).read_bytes()
        with gzip.open(name) as packed:
            # Measured before it is kept, so that a refusal takes no memory.
            if packed.seek(limits.EXPANDED_BYTES + 1) > limits.EXPANDED_BYTES:
                raise LimitError(
                    f"{name} unpacks to more than {limits.EXPANDED_BYTES >> 20} MB", hint="unpack it first"
                )
            packed.rewind()
            return packed.read()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"cannot be read: {getattr(error, 'strerror', None) or error}", file=name) from None


def read_text(path: PathLike, encoding: str | None = None) -> str:
    """A file's text, with every line end as a newline. The default encoding is UTF-8, with or without its mark."""
    content, name = read_bytes(path), os.fspath(path)
    hint = "name the file's encoding with the `encoding` option, such as cp1252 or utf-16"
    try:
        text = content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise OptionError(f"unknown encoding `{encoding}`") from None
    except UnicodeError as error:
        row = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(f"is not {encoding or 'UTF-8'} text", hint=hint, file=name, row=row) from None
    if "\0" in text:
        raise DataError(f"is not {encoding or 'UTF-8'} text", hint=hint, file=name)
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole; after any failure the old one is still there."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise DataError(f"cannot be written: {error.strerror or error}", file=os.fspath(path)) from None
    finally:
        if os.path.exists(draft):
            draft.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Saves UTF-8 text atomically, packed if the name ends in .gz."""
    content = text.encode()
    with replacing(path) as file:
        file.write(gzip.compress(content, mtime=0) if os.fspath(path).lower().endswith(".gz") else content)
