"""Every kind of source as parts, and `read`, which makes one batch of them."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from fgc.base import files
from fgc.base.errors import DataError, LimitError, listing
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Axis, Domains, Field, Schema
from fgc.runtime.core.reading import BINARY, ReadOptions, format_of
from fgc.runtime.data import binary, conll, delimited, fasta, frames, images, records, workbooks
from fgc.runtime.data.alignment import Aligner
from fgc.runtime.data.assembly import assemble
from fgc.runtime.data.bags import compacted
from fgc.runtime.data.cells import Given, Place
from fgc.runtime.data.cleaning import missing_for
from fgc.runtime.data.joining import join
from fgc.runtime.data.layout import RowLayout, check_header, grid_part, layout_of, table_part
from fgc.runtime.data.lists import is_letters
from fgc.runtime.data.merging import combined
from fgc.runtime.data.parts import SourcePart, added, checked, inputs, numbered
from fgc.runtime.data.tables import Table, nothing_wanted, wanted_columns

DELIMITED = {"csv": ",", "tsv": "\t"}
TEXT_TABLES = (*DELIMITED, "conll", "conllu")
LINE_FORMATS = (*TEXT_TABLES, "jsonl", *fasta.SEQUENCES)
_BARE = ("npy", "image", *fasta.SEQUENCES)  # formats that do not say which name they hold
_NAMED_FORMATS = (".npy", ".npz", ".png", ".jpg", ".fasta", ".json", ".csv", ".txt")
_NUMBERS = (int, float, bool)
_FOREIGN = {  # the call that reads each format of other programs
    ".dta": "pandas.read_stata({})",
    **dict.fromkeys((".sav", ".zsav"), "pandas.read_spss({})"),
    **dict.fromkeys((".sas7bdat", ".xpt"), "pandas.read_sas({})"),
    **dict.fromkeys((".rds", ".rda", ".rdata"), "pyreadr.read_r({}).popitem()[1]"),
    **dict.fromkeys((".xls", ".xlsb", ".ods"), "pandas.read_excel({})"),
    **dict.fromkeys((".feather", ".arrow"), "pandas.read_feather({})"),
}
NO_DOMAINS: Domains = MappingProxyType({})


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise LimitError("the examples do not fit in memory", hint="split them into several files") from None


@within_memory()
def read(
    schema: Schema,
    sources: Any,
    named: Mapping[str, Any] = {},
    *,
    domains: Domains = NO_DOMAINS,
    grow: bool = False,
    sizes: Mapping[str, int] = {},
    **options: Any,
) -> Batch:
    """The examples that the sources hold.

    `sources` is a path or glob, a frame, a mapping, or a list of those; `named` gives a file, glob or array for
    single names. With `grow`, open domains gain the labels that are found; without, those labels are UNSEEN.
    """
    if isinstance(sources, Batch):
        return sources
    if isinstance(sources := frames.eager(sources), Iterator):
        sources = compacted(sources, [name for name, field in schema.fields.items() if field.type == "bag"])
    sources, reader = listed(sources), Reader(schema, ReadOptions.of(**options))
    if sources and all(isinstance(source, Batch) for source in sources):
        return join(schema, sources)
    return reader.batch(reader.part(sources, named), domains, grow, sizes)


def rereadable(sources: Any) -> Any:
    """The sources in a form that can be read twice: an iterator as a list, and a lazy frame computed."""
    if type(sources) in (dict, list):
        return sources
    sources = frames.eager(sources)
    return list(sources) if isinstance(sources, Iterator) else sources


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def listed(sources: Any) -> list[Any]:
    """One source or several, as a list."""
    if is_path(sources) or isinstance(sources, Mapping | np.ndarray | bytes | Overlay) or frames.is_frame(sources):
        return [sources]
    return [] if sources is None else list(sources) if np.iterable(sources) else [sources]


def matches(path: files.PathLike) -> list[str] | None:
    """The files that a glob finds, in order; None for an ordinary path."""
    name = os.fspath(path)
    if os.path.exists(name) or not any(mark in name for mark in "*?[") or "\0" in name:
        return None
    found = sorted(filter(os.path.isfile, glob.glob(name, recursive=True)))
    if not found:
        raise DataError("no file matches this pattern", file=name)
    return found


def stem(file: str) -> str:
    return Path(files.unpacked_name(file)).stem


def not_empty(text: str, file: str) -> str:
    if not text or text.isspace():
        raise Place(file).error("is empty")
    return text


def named_files(field: Field, value: object) -> list[files.PathLike]:
    """The files or globs that a value names, if any.

    A string alone is a file if the name has axes, unless it can be a string of letters and cannot be a file.
    Otherwise, and in a list, it is one only if it ends as arrays' do.
    """
    if isinstance(value, str) and field.axes:
        marks = set("./\\") - set(field.type.labels or () if isinstance(field.type, Axis) else ())
        is_name = not is_letters(field, value) or any(mark in value for mark in marks) or os.path.exists(value)
        return [value] * is_name
    paths: list[Any] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        ends_so = (
            isinstance(item, str)
            and field.type not in ("text", "bag")
            and "." in item
            and format_of(item) in (*_BARE, "npz")
        )
        if not (ends_so or isinstance(item, os.PathLike)):
            return []
        paths.append(item)
    return paths


@dataclass(frozen=True)
class Excerpt:
    """Consecutive examples of a file, which have been parsed. It is a source, as the file is."""

    file: str
    part: SourcePart
    lines: Sequence[str] = ()  # of a text file, those that hold the examples
    first: int = 1  # the number of the first of them
    is_last: bool = True


class Overlay:
    """Sources with other values for some variables, such as simulated ones. It is a source itself."""

    _sources: Any
    _reading: Mapping[str, Any]  # the options that those are read with

    @property
    def _values(self) -> Mapping[str, Given]:
        raise NotImplementedError


@dataclass(frozen=True)
class Reader:
    """Reads sources for one schema."""

    schema: Schema
    options: ReadOptions

    @cached_property
    def fields(self) -> dict[str, Field]:
        return inputs(self.schema)

    @cached_property
    def aligner(self) -> Aligner:
        return Aligner(self.schema)

    def batch(self, part: SourcePart, domains: Domains, grow: bool, sizes: Mapping[str, int]) -> Batch:
        """The examples of a part that this reader made."""
        batch = assemble(self.schema, self.fields, part, domains, grow, sizes, self.options)
        self.aligner.check(batch.domains)
        return batch

    def part(self, sources: Any, named: Mapping[str, Any] = {}) -> SourcePart:
        """All the sources, added and merged."""
        parts = [*self.parts(listed(sources)), *self.named_parts(self.aligner.mapping(named))]
        if not parts:
            raise DataError("no examples are given")
        return combined(self.schema, parts)

    def parts(self, sources: Sequence[Any]) -> Iterator[SourcePart]:
        done = 0
        aligned = (self.aligner.mapping(source) if isinstance(source, Mapping) else source for source in sources)
        for kind, run in groupby(aligned, self._kind):
            group = list(run)
            if kind is None:
                yield from chain.from_iterable(map(self._source, group))
            else:
                keys = dict.fromkeys(chain.from_iterable(group))
                found = {name: key for key in keys for name in records.meanings(self.schema, self.fields, key)}
                yield records.records_part(self.fields, group, found, numbered(None, len(sources), done))
            done += len(group)

    @cached_property
    def _data(self) -> frozenset[str]:
        return frozenset(name for name, field in self.schema.fields.items() if field.role == "data")

    @cached_property
    def _wanted(self) -> list[str]:
        return wanted_columns(self.schema, self.fields)

    def _kind(self, source: Any) -> frozenset[str] | None:
        """Mappings of one example each are read together while they hold the same data; None for other sources."""
        if not isinstance(source, Mapping) or self._group_key(source) is not None:
            return None
        for key, value in source.items():
            if type(value) in _NUMBERS:
                continue
            if (field := self.fields.get(key)) and (named_files(field, value) or records.has_many(field, value)):
                return None
        return self._data.intersection(source)

    def _group_key(self, arrays: Mapping[Any, Any]) -> str | None:
        """The key of the column to group by, where a mapping is a table of rows."""
        key = self.schema.group_by
        if not isinstance(key, str) or key not in arrays:
            return None
        return None if key in self.fields and not records.has_many(self.fields[key], arrays[key]) else key

    def table(self, source: Any) -> Table | None:
        """A source's table, if it is one."""
        if frames.is_frame(source):
            return frames.frame_table(source)
        file = os.fspath(source) if is_path(source) else "the mapping"
        kind = self.format(file) if is_path(source) else None
        if kind in TEXT_TABLES:
            text = self.text(file)
            return None if self._is_alignment(text, file) else self.text_table(text, file)
        if kind == "parquet":
            return frames.parquet_table(file)
        if kind == "xlsx":
            return self.text_table(not_empty(workbooks.sheet_text(file, self.options.sheet, self._wanted), file), file)
        arrays = binary.Archive(file) if kind == "npz" and isinstance(self.schema.group_by, str) else source
        key = self._group_key(arrays) if isinstance(arrays, Mapping) else None
        return None if key is None else frames.arrays_table(arrays, key, file)

    def _source(self, source: Any) -> Iterator[SourcePart]:
        if is_path(source):
            yield from self._files(source, None)
        elif isinstance(source, Excerpt):
            yield replace(source.part, values=dict(source.part.values))  # which `batch` changes
        elif isinstance(source, Overlay):
            yield self._overlaid(source)
        elif (table := self.table(source)) is not None:
            yield checked(self.table_part(table))
        elif isinstance(source, Mapping):
            yield combined(self.schema, list(self.named_parts(source)))
        else:
            raise DataError(
                f"a source of examples cannot be of type `{type(source).__name__}`",
                hint="give a path, a data frame, a mapping from names to values, or a list of those",
            )

    def _overlaid(self, source: Overlay) -> SourcePart:
        part = Reader(self.schema, ReadOptions.of(**source._reading)).part(source._sources)
        values = {name: given for name, given in source._values.items() if name in self.schema.fields}
        if any(given.shapes.shape != (part.count, len(self.fields[name].axes)) for name, given in values.items()):
            hint = "give it their `to_frame()`"
            raise DataError("this model divides the examples otherwise than the one that simulated them", hint=hint)
        return replace(part, values={**part.values, **values}, layout=None)

    def named_parts(self, named: Mapping[str, Any]) -> Iterator[SourcePart]:
        for key, value in named.items():
            for name in records.meanings(self.schema, self.fields, key):
                field = self.fields[name]
                if paths := named_files(field, value):
                    yield added([part for path in paths for part in self._files(path, name)])
                else:
                    yield self._value_part(name, value)

    def table_part(self, table: Table) -> SourcePart:
        return table_part(self.fields, self.layout(table))

    def layout(self, table: Table) -> RowLayout:
        layout = layout_of(self.schema, self.fields, table, regroup=self.options.regroup)
        if table.delimiter and self.options.header is None:
            check_header(self.fields, layout)
        return layout

    def _value_part(self, name: str, value: Any, file: str | None = None) -> SourcePart:
        field = self.fields[name]
        part, shape = records.value_part(name, field, value, file), getattr(value, "shape", ())
        is_column = part.count > 1 and shape == (part.count, 1) and not hasattr(value, "detach")
        if is_column and len(field.axes) == 1 and field.axes[0].sizes and field.type != "bag":
            hidden = (other for other in self.schema.fields.values() if other.role == "var")
            if any(field.axes[0] in other.axes for other in hidden):
                Place(file).warn(
                    f"`{name}` is one column of {part.count:,} rows, which is read as that many examples of length 1",
                    "for one sequence, give a flat array, as `.ravel()` makes it",
                )
        return part

    def _files(self, path: files.PathLike, name: str | None) -> Iterator[SourcePart]:
        found = matches(path)
        for file in found or [os.fspath(path)]:
            part = checked(self.file_part(file, name))
            yield replace(part, stems=[stem(file)] * part.count) if found else part

    def text(self, file: str) -> str:
        return not_empty(files.read_text(file, self.options.encoding), file)

    def format(self, file: str) -> str | None:
        """The option `format` says what a file is, unless its ending is that of a binary format."""
        own = format_of(file)
        return own if own in BINARY else self.options.format or own

    def file_part(self, file: str, name: str | None = None) -> SourcePart:
        """The examples of one file; with `name`, the file is that name's array."""
        kind = self.format(file)
        if kind in _BARE:
            name = name or self._only_name(file)
        if kind in (*LINE_FORMATS, "json"):
            return self.text_part(self.text(file), file, name)
        if name is not None:
            return self._value_part(name, self._array(file, self.fields[name]), file)
        if (table := self.table(file)) is not None:
            return self.table_part(table)
        if kind != "npz":
            raise _unknown_format(
                file, [".csv", ".tsv", ".conll", ".conllu", ".json", ".jsonl", ".fasta", ".npz", ".parquet", ".xlsx"]
            )
        archive = binary.Archive(file)
        keys = records.file_meanings(self.schema, self.fields, archive, file)
        if not keys:
            raise nothing_wanted(self.schema, Place(file), list(archive))
        parts = [self._value_part(name, archive[key], file) for name, key in keys.items()]
        return replace(combined(self.schema, parts), unused=[key for key in archive if key not in keys.values()])

    def text_part(self, text: str, file: str, name: str | None = None, skipped: int = 0) -> SourcePart:
        """The examples in a file's text, which may lack `skipped` of the lines before them."""
        kind = "aln" if name is None and self._is_alignment(text, file) else self.format(file)
        if kind in fasta.SEQUENCES:
            name = name or self._only_name(file)
            return fasta.sequences_part(name, self.fields[name], text, file, kind, skipped)
        if name is not None and kind == "json":
            return records.value_part(name, self.fields[name], records.parse_json(text, file), file)
        if name is not None and kind in (*DELIMITED, "conll"):
            return grid_part(name, self.fields[name], self.text_table(text, file, grid=True))
        if name is not None:
            raise _unknown_format(file, _NAMED_FORMATS)
        if kind in ("json", "jsonl"):
            found, place = records.json_records(text, file, kind == "jsonl", skipped)
            return records.json_part(self.schema, self.fields, found, place, file)
        table = self.text_table(text, file, skipped)
        if not (table.delimiter or len(table.rows)):
            return SourcePart(0, {}, numbered(file, 0))
        return self.table_part(table)

    def _is_alignment(self, text: str, file: str) -> bool:
        """A .txt file has columns, unless the model is one sequence that names none."""
        axes = [axis for field in self.schema.fields.values() for axis in field.axes]
        by_number = any(isinstance(field.column, int) for field in self.fields.values())
        return len(axes) == 1 and not by_number and self.format(file) == "conll" and fasta.is_alignment(text)

    def has_header(self, text: str, file: str) -> bool:
        """Whether a file has a header.

        Without the option: a .txt file has one if it names the model's columns, which then have no numbers.
        """
        kind = self.format(file)
        if self.options.header is not None or kind not in ("tsv", "conll"):
            return self.options.header is not False
        if kind == "tsv":
            return conll.has_header(conll.without_comments(text[: 2**18], "\t"), self.fields.values())
        by_number = any(isinstance(field.column, int) for field in self.fields.values())
        return not by_number and delimited.dialect(text, " ", self._wanted).found > 0

    def text_table(self, text: str, file: str, skipped: int = 0, *, grid: bool = False) -> Table:
        """A `grid` is one name's array, which has no header unless the option says so."""
        kind = str(self.format(file))
        if kind == "conllu":
            return conll.conllu_table(text, file, skipped)
        headed = self.options.header if grid else self.has_header(text, file)
        if kind == "conll" and not headed:
            return conll.conll_table(text, file, skipped)
        if kind == "tsv" and any(field.type in ("text", "bag") for field in self.schema.fields.values()):
            text = conll.without_comments(text, "\t")
        if not (headed or grid or skipped) and self.options.header is None:
            conll.check_title(text, file)
        default = " " if kind == "conll" else DELIMITED.get(kind, ",")
        return delimited.csv_table(text, file, default, self._wanted if headed else None, skipped)

    def _array(self, file: str, field: Field) -> Any:
        kind = self.format(file)
        if kind == "npy":
            return binary.npy_array(files.read_bytes(file), file)
        if kind == "image":
            return images.image_array(file, field, missing_for(field, self.options))
        if kind != "npz":
            raise _unknown_format(file, _NAMED_FORMATS, f"`{field.name}` has axes, so a string names its file")
        archive = binary.Archive(file)
        if field.name not in archive and len(archive) != 1:
            raise Place(file).error(f"has no array named `{field.name}`", f"it holds {listing(archive)}")
        return archive[field.name if field.name in archive else next(iter(archive))]

    def _only_name(self, file: str) -> str:
        names = [name for name, field in self.schema.fields.items() if field.axes]
        if len(names) != 1:
            raise Place(file).error("does not say which name it holds", f"give it as {[*names, 'NAME'][0]}={file}")
        return names[0]


def _unknown_format(file: str, known: Sequence[str], why: str | None = None) -> DataError:
    if os.path.isdir(file):
        return Place(file).error("is a folder", f"name its files with a glob, such as {os.path.join(file, '*.csv')}")
    if call := _FOREIGN.get(files.suffix(file)):
        hint = f"in Python, give fgc the frame `{call.format(repr(file))}`, or save that with `.to_csv`"
        return Place(file).error("is in a format that fgc does not read", hint)
    hint = f"a file's name must end in one of {', '.join(known)}, or the option `format` must say what it is"
    return Place(file).error("is not in a known format", f"{why}; {hint}" if why else hint)
