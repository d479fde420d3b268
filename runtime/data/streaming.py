"""Corpora that do not fit in memory: shards that can be read apart, and batches of bounded size."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fgc.base import files, limits
from fgc.base.errors import DataError, OptionError
from fgc.compiler.batch import Batch
from fgc.compiler.schema import Domains, Schema
from fgc.runtime.core.reading import ReadOptions
from fgc.runtime.data.cells import Place
from fgc.runtime.data.delimited import NO_CELLS, OPEN_QUOTE
from fgc.runtime.data.fasta import SEQUENCES
from fgc.runtime.data.grouping import comes_back
from fgc.runtime.data.merging import check_paired, overlapping
from fgc.runtime.data.parts import SourcePart, added, checked
from fgc.runtime.data.records import meanings
from fgc.runtime.data.scalars import text as spelt
from fgc.runtime.data.sources import (
    LINE_FORMATS,
    NO_DOMAINS,
    Reader,
    is_path,
    listed,
    matches,
    named_files,
    not_empty,
    stem,
    within_memory,
)

BLOCK = 2**20  # bytes of a file that are read at a time


class Shard(NamedTuple):
    """The arguments of `read` for some of the examples."""

    sources: Any
    named: Mapping[str, Any]


def shards(
    schema: Schema, sources: Any, named: Mapping[str, Any] = {}, *, most: int | None = None, **options: Any
) -> list[Shard]:
    """Splits the sources so that reading the shards in turn gives the same examples in the same order.

    A shard is a file, a mapping or a frame, or the files that share a stem; with `most`, neighbours are put together
    until there are no more shards than that. Sources that merge in any other way stay together as one shard.
    """
    if isinstance(sources, Batch):
        runs = _runs(sources.count, most or 1)
        return [Shard(sources.take(np.arange(run.start, run.stop)), {}) for run in runs]
    reader = Reader(schema, ReadOptions.of(**options))
    sources, named = _normal(reader, sources, named)
    found = [matches(source) if is_path(source) else None for source in sources]
    firsts = [paths[0] if paths else source for source, paths in zip(sources, found, strict=True)]
    if not named and _hold_the_same(reader, firsts):
        units = [unit for source, paths in zip(sources, found, strict=True) for unit in paths or [source]]
        return [Shard(units[run], {}) for run in _runs(len(units), most)] or [Shard([], {})]
    for key, value in named.items():
        paths = named_files(reader.fields[meanings(schema, reader.fields, key)[0]], value)
        found.append(matches(paths[0]) if len(paths) == 1 else None)
    if not all(found) or not _hold_different(reader, firsts, named):
        return [Shard(sources, named)]
    globs = _paired([paths for paths in found if paths])
    return [
        Shard(
            [path for paths in globs[: len(sources)] for path in paths[run]],
            {key: [Path(path) for path in paths[run]] for key, paths in zip(named, globs[len(sources) :], strict=True)},
        )
        for run in _runs(len(globs[0]), most)
    ]


def _normal(reader: Reader, sources: Any, named: Mapping[str, Any]) -> Shard:
    """With a list of sources. Mappings at its end that only name files, each for another name, become `named`."""
    sources, fields = listed(sources), reader.fields
    rest, lifted = len(sources), dict(named)
    while rest and isinstance(last := sources[rest - 1], Mapping):
        if not last or not all(key in fields and named_files(fields[key], value) for key, value in last.items()):
            break
        if not lifted.keys().isdisjoint(last):
            return Shard(sources, named)
        rest, lifted = rest - 1, {**last, **lifted}
    return Shard(sources[:rest], lifted)


def _runs(count: int, most: int | None) -> list[slice]:
    pieces = min(count, most or count)
    return [slice(count * k // pieces, count * (k + 1) // pieces) for k in range(pieces)]


def _paired(globs: Sequence[list[str]]) -> list[list[str]]:
    """Each glob's files in the order in which their stems come in the first."""
    stems = [list(map(stem, paths)) for paths in globs]
    check_paired(*zip(stems, (partial(_file_at, paths) for paths in globs), strict=True))
    rank = np.argsort(np.argsort(stems[0], kind="stable"))
    return [[paths[k] for k in np.argsort(own, kind="stable")[rank]] for own, paths in zip(stems, globs, strict=True)]


def _file_at(paths: Sequence[str], index: int) -> Place:
    return Place(paths[index])


def _held(reader: Reader, source: Any) -> set[str]:
    """The names that a source holds; of a file, no more is read than is needed to tell."""
    if isinstance(source, Mapping):
        return {key for key in source if key in reader.schema.fields}
    with closing(_parts(reader, Shard([source], {}))) as parts:
        return {name for name in next(parts).values if name in reader.schema.fields}


def _hold_the_same(reader: Reader, sources: Sequence[Any]) -> bool:
    if len(sources) < 2:
        return True
    if all(isinstance(source, Mapping) for source in sources):
        data = {name for name, field in reader.schema.fields.items() if field.role == "data"}
        return all(data <= source.keys() for source in sources)
    return len(overlapping(_held(reader, source) for source in sources)) == 1


def _hold_different(reader: Reader, sources: Sequence[Any], named: Mapping[str, Any]) -> bool:
    held = [*(_held(reader, source) for source in sources), *({key} for key in named)]
    return len(overlapping(held)) == len(held)


def stream(
    schema: Schema,
    sources: Any,
    named: Mapping[str, Any] = {},
    *,
    examples: int = 1024,
    domains: Domains = NO_DOMAINS,
    grow: bool = False,
    sizes: Mapping[str, int] = {},
    **options: Any,
) -> Iterator[Batch]:
    """What `read` would give, in batches of `examples` examples, of which the last may have fewer.

    A file of lines is read a block at a time, and any other shard whole. With `grow`, each batch's domains hold the
    labels found so far.
    """
    if examples < 1:
        raise OptionError(f"a batch must hold at least one example, not {examples}")
    if isinstance(sources, Batch):
        for begin in range(0, sources.count, examples):
            yield sources.take(np.arange(begin, min(begin + examples, sources.count)))
        return
    reader = Reader(schema, ReadOptions.of(**options))
    sources, named = _normal(reader, sources, named)
    most = None if named or any(map(is_path, sources)) else -(-len(sources) // examples)
    with within_memory():
        parts = (
            part for shard in shards(schema, sources, named, most=most, **options) for part in _parts(reader, shard)
        )
        for part in _regrouped(parts, examples):
            batch = reader.batch(part, domains, grow, sizes)
            domains = batch.domains
            yield batch


def _regrouped(parts: Iterator[SourcePart], examples: int) -> Iterator[SourcePart]:
    waiting: list[SourcePart] = []
    room = examples
    for part in parts:
        begin = 0
        while begin < part.count:
            end = min(begin + room, part.count)
            waiting.append(part if end - begin == part.count else part.take(np.arange(begin, end)))
            room, begin = room - (end - begin), end
            if not room:
                yield added(waiting)
                waiting, room = [], examples
    if waiting:
        yield added(waiting)


def _parts(reader: Reader, shard: Shard) -> Generator[SourcePart, None, None]:
    """A shard's examples: block by block if it is one file of lines, and otherwise all at once."""
    paths: list[tuple[str | None, Any]] = [(None, source) for source in shard.sources]
    paths += [
        (key, value[0] if isinstance(value, list) and len(value) == 1 else value) for key, value in shard.named.items()
    ]
    name, path = paths[0] if len(paths) == 1 else (None, "")
    formats = SEQUENCES if name in reader.fields else () if name else LINE_FORMATS
    if is_path(path) and reader.format(os.fspath(path)) in formats and matches(path) is None:
        yield from _blocks(reader, os.fspath(path), name)
    else:
        yield reader.part(*shard)


def _blocks(reader: Reader, file: str, name: str | None) -> Iterator[SourcePart]:
    """The last example of a block may be unfinished, so its lines are read again with the next block.

    So are the lines before the file's first example, which hold a table's header.
    """
    head: list[str] | None = None
    first_id: str | None = None  # a table that is sorted by time comes back to it, if in a later block
    pieces: list[str] = []
    skipped = held = wanted = 0
    for piece in files.read_pieces(file, reader.options.encoding, BLOCK):
        pieces.append(piece)
        held += len(piece)
        if held > limits.EXPANDED_BYTES and files.is_packed(file):
            raise files.too_large(f"one example of {file}", "unpack it first")
        if held < max(wanted, BLOCK // 2):
            continue
        text = "".join(pieces)
        lines, _, rest = text.rpartition("\n")
        wanted, pieces = 2 * held, [text]  # unless this block ends an example: doubling keeps the work linear
        try:
            part = reader.text_part(lines + "\n", file, name, skipped) if lines.strip() else None
        except DataError as error:
            if error.message not in (OPEN_QUOTE, NO_CELLS):
                raise
            continue  # the block may end inside a quoted cell, or among the first comments
        if part is not None and part.count > 1:
            first, last = (int(part.place(example).row or 0) - 1 - skipped for example in (0, part.count - 1))
            each, ids = (
                lines.split("\n"),
                list(map(spelt, part.ids.cells.values)) if part.ids and part.spare and part.spare.axis else [],
            )
            if head is None:  # what the first block shows holds for the file
                head, first_id = each[:first], spelt(part.ids.cells[0]) if part.ids else None
                reader = replace(reader, options=replace(reader.options, header=reader.has_header(lines, file)))
            elif first_id in ids:
                Place(file).warn(*comes_back(first_id))
            pieces, skipped = ["\n".join([*head, *each[last:], rest])], skipped + last - len(head)
            held, wanted = len(pieces[0]), 0
            yield part.take(np.arange(part.count - 1))
    yield checked(reader.text_part(not_empty("".join(pieces), file), file, name, skipped))
