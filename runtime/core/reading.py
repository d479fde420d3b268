"""The options that say how files and labels are read. Every call and command that reads examples takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from fgc.base import files
from fgc.base.errors import OptionError
from fgc.compiler.schema import Schema, spelling
from fgc.runtime.core.options import Reader, checked, one_of

T = TypeVar("T")
ALL = ""  # stands for every variable, in an option that may be given by name

# Each format, with the endings that mean it besides its own name.
_ALIASES = {
    "csv": (),
    "tsv": ("tab",),
    "conll": (
        *("txt", "dat", "train", "dev", "valid", "test", "testa", "testb", "annotated"),
        *("iob", "iob1", "iob2", "bio", "bioes", "iobes", "bilou", "bmes", "conll03", "conll2003"),
    ),
    "conllu": (),
    "json": (),
    "jsonl": ("ndjson",),
    "fasta": ("fa", "fas", "faa", "fna", "afa", "mfa"),
    "a3m": ("a2m",),
    "aln": (),
    "npy": (),
    "npz": (),
    "parquet": (),
    "xlsx": ("xlsm",),
    "image": ("png", "jpg", "jpeg", "bmp", "gif", "tif", "tiff", "pbm", "pgm", "ppm", "pnm", "webp"),
}
FORMATS = {ending: name for name, others in _ALIASES.items() for ending in (name, *others)}
BINARY = ("npy", "npz", "parquet", "xlsx", "image")


@dataclass(frozen=True)
class ReadOptions:
    """Values from a user go through `ReadOptions.of`. Labels are held as their spellings."""

    encoding: str | None = None
    format: str | None = None
    header: bool | None = None
    missing: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by variable, or for ALL
    sets: bool | None = None
    label_names: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # likewise
    sheet: str | None = None
    regroup: bool = False
    drop_incomplete: bool = False

    @classmethod
    def of(cls, /, **given: Any) -> ReadOptions:
        return cls(**checked(given, READERS))


def format_of(path: files.PathLike) -> str | None:
    """The format that a file's ending stands for."""
    return FORMATS.get(files.suffix(path)[1:])


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(the options of reading, as they were given; all the others). The former are checked."""
    own = {name: value for name, value in options.items() if name in READERS}
    checked(own, READERS)
    return own, {name: value for name, value in options.items() if name not in own}


def keywords(schema: Schema, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(values for the model's names, options of reading). A name of the model's hides the option of that name."""
    own = {*READERS} - {*schema.fields, *schema.sizes, *schema.sizes.values()}
    values = {name: value for name, value in given.items() if name not in own}
    return values, {name: value for name, value in given.items() if name in own}


def _format(name: str, value: Any) -> str:
    word = str(value).strip().lower().removeprefix(".")
    return FORMATS.get(word) or one_of(*_ALIASES)(name, word)


def _truth(name: str, value: Any) -> bool:
    return bool(one_of("true", "false")(name, spelling(value)) == "true")


def _label(name: str, value: Any) -> str:
    if not isinstance(value, str | int | float | np.generic):
        raise OptionError(f"`{name}` takes labels, not `{value}`")
    return spelling(int(value) if isinstance(value, float | np.floating) and float(value).is_integer() else value)


def _items(value: Any) -> Iterable[Any]:
    return value if np.iterable(value) and not isinstance(value, str) else [value]


def _missing(name: str, value: Any) -> frozenset[str]:
    return frozenset(_label(name, each) for each in _items(value) if each is not None)


def _names(name: str, value: Any) -> dict[str, str]:
    """A list in the order of the numbers, or a mapping from them."""
    pairs = value.items() if isinstance(value, Mapping) else enumerate(_items(value))
    names = {_label(name, number): _label(name, label) for number, label in pairs}
    if isinstance(value, str | set | frozenset) or not all(map(_is_integer, names)):
        raise OptionError(f"`{name}` must be a list of names, or a mapping from integers to names, not `{value}`")
    return names


def _is_integer(key: Any) -> bool:
    return str(key).removeprefix("-").isdecimal()


def _by_variable(read: Callable[[str, Any], T]) -> Reader:
    def each(name: str, value: Any) -> dict[str, T]:
        if isinstance(value, Mapping) and not any(map(_is_integer, value)):
            return {str(key): read(name, own) for key, own in value.items()}
        return {ALL: read(name, value)}

    return each


READERS: Mapping[str, Reader] = {
    "encoding": lambda _, value: str(value),
    "format": _format,
    "header": _truth,
    "missing": _by_variable(_missing),
    "sets": _truth,
    "label_names": _by_variable(_names),
    "sheet": _label,
    "regroup": _truth,
    "drop_incomplete": _truth,
}
